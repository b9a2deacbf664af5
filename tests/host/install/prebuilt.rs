//! Kernels that a build script compiles with `cuda_sys::Nvcc`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use cuda_sys::{Library, Nvcc, NvccError};
use cuda_tests::nvcc::{as_build_script, enter_package};
use cuda_tests::{Case, Outcome, cache, cases};
use tempfile::TempDir;

use super::project::{checkout, run};

/// Each of these characters means something to a shell or to nvcc.
const AWKWARD: &str = r#"a b,c'd"e$HOME`true`;\é"#;

pub fn cases() -> Vec<Case> {
    let cases = cases![
        the_client_starts_with_no_driver_and_follows_its_headers.needs_hardware(has_no_driver),
        paths_and_macros_stay_text,
        bad_input_is_refused_by_name,
        a_toolkit_with_no_nvcc_is_named.needs_file(cache().join("cuda/13.0/lib/libcudart.so.13")),
    ];
    cases.into_iter().map(as_build_script).collect()
}

fn has_no_driver() -> Result<(), String> {
    match Library::Driver.load() {
        Ok(_) => Err("needs a machine with no driver".into()),
        Err(_) => Ok(()),
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, NvccError>, words: &str) {
    let error = outcome.expect_err(words).to_string();
    assert!(error.contains(words), "{error}");
}

fn copy_folder(from: &Path, to: &Path) -> Outcome {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        fs::copy(entry.path(), to.join(entry.file_name()))?;
    }
    Ok(())
}

fn the_client_starts_with_no_driver_and_follows_its_headers() -> Outcome {
    let client = checkout().join("tests/clients/prebuilt-kernels");
    let copy = TempDir::with_prefix(r#"a b,c'd"e$f"#)?;
    let copy = copy.path();
    copy_folder(&client.join("src"), &copy.join("src"))?;
    copy_folder(&client.join("include"), &copy.join("include"))?;
    fs::copy(client.join("build.rs"), copy.join("build.rs"))?;
    // The versions that are downloaded already.
    fs::copy(checkout().join("Cargo.lock"), copy.join("Cargo.lock"))?;
    let manifest = fs::read_to_string(client.join("Cargo.toml"))?;
    fs::write(
        copy.join("Cargo.toml"),
        manifest.replace("../../..", &checkout().to_string_lossy()),
    )?;

    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("prebuilt");
    let has_to_build = || {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--offline", "--color=never"]).current_dir(copy);
        cargo.env("CARGO_TARGET_DIR", &target).env("CARGO_PROFILE_DEV_DEBUG", "0");
        let log = String::from_utf8(run(cargo.env("CARGO_INCREMENTAL", "0"))?.stderr)?;
        assert!(!log.contains("warning"), "{log}");
        Ok::<_, Box<dyn std::error::Error>>(log.contains("Compiling prebuilt-kernels"))
    };
    let starts_with_offset = |offset: u32| -> Outcome {
        let output = Command::new(target.join("debug/prebuilt-kernels")).env_clear().output()?;
        assert_eq!(String::from_utf8(output.stderr)?, "");
        let printed = String::from_utf8(output.stdout)?;
        assert!(printed.starts_with(&format!("started, with an offset of {offset};")), "{printed}");
        assert!(printed.contains("cudaErrorInsufficientDriver"), "{printed}");
        assert!(printed.contains("cannot load the CUDA driver library"), "{printed}");
        assert_eq!(output.status.code(), Some(2));
        Ok(())
    };

    assert!(has_to_build()?);
    starts_with_offset(100)?;
    assert!(!has_to_build()?, "nothing has changed");
    fs::write(copy.join("include/offset.h"), "constexpr float OFFSET = 7;")?;
    assert!(has_to_build()?, "a header has changed");
    starts_with_offset(7)
}

fn paths_and_macros_stay_text() -> Outcome {
    // SAFETY: the case has started no thread.
    let _package = unsafe { enter_package(AWKWARD) }?;
    fs::create_dir(AWKWARD)?;
    let source = format!("{AWKWARD}.cu");
    let code = format!(
        r#"#include "beside.h"
        #include <apart.h>
        constexpr bool same(const char *a, const char *b) {{
            return *a == *b && (!*a || same(a + 1, b + 1));
        }}
        static_assert(same(TEXT, R"({AWKWARD})"), "the macro has changed");
        extern "C" __global__ void fill(Beside *x, Apart value) {{ *x = value; }}"#
    );
    fs::write(&source, code)?;
    fs::write("beside.h", "typedef double Beside;")?;
    fs::write(Path::new(AWKWARD).join("apart.h"), "typedef float Apart;")?;
    let nvcc = Nvcc::new(["sm_90"]).include(AWKWARD).define("TEXT", &format!("R\"({AWKWARD})\""));
    assert_refused(nvcc.clone().option("-lineinfo").fatbin("kernels", &source), "double quote");

    let fatbin = fs::read(nvcc.fatbin("kernels", &source)?)?;
    let (_, trailer) = cuda_sys::signatures::split(&fatbin).ok_or("there are no signatures")?;
    assert!(trailer.contains("vPdfE"), "`void(double *, float)` is not in {trailer}");
    nvcc.library("launchers", [&source])?;
    assert!(Path::new("liblaunchers.a").is_file());
    Ok(())
}

fn bad_input_is_refused_by_name() -> Outcome {
    // SAFETY: the case has started no thread.
    let _package = unsafe { enter_package("package") }?;
    fs::write("wrong.cu", "\n__global__ void k() { undeclared(); }")?;
    let build = |nvcc: Nvcc| nvcc.fatbin("kernels", "wrong.cu");
    let nvcc = || Nvcc::new(["sm_90"]);
    assert_refused(build(nvcc()), "wrong.cu(2): error");
    assert_refused(build(Nvcc::new([""; 0])), "an architecture");
    assert_refused(build(Nvcc::new(["90"])), "\"90\" is no architecture");
    assert_refused(build(Nvcc::new(["sm_11"])), "compute_11");
    assert_refused(build(nvcc().option("-arch=sm_80")), "Nvcc::new");
    assert_refused(build(nvcc().option("-rdc=true")), "not linked");
    assert_refused(build(nvcc().option("-Iinclude")), "Nvcc::include");
    assert_refused(build(nvcc().option("-DA=$HOME")), "shell");
    assert_refused(build(nvcc().define("A", "1\n2")), "one line");
    assert_refused(build(nvcc().include("gone")), "no folder of headers");
    assert_refused(nvcc().fatbin("../kernels", "wrong.cu"), "must start with a letter");
    assert_refused(nvcc().fatbin("kernels", "gone.cu"), "no source file");
    assert_refused(nvcc().library("launchers", [""; 0]), "no sources");
    assert!(!Path::new("nvcc-0").exists(), "the scratch folder was left behind");
    Ok(())
}

fn a_toolkit_with_no_nvcc_is_named() -> Outcome {
    let toolkit = cache().join("cuda/13.0");
    // SAFETY: the case has started no thread.
    let _package = unsafe {
        env::set_var("CUDA_HOME", &toolkit);
        enter_package("package")?
    };
    let words = format!("no nvcc was found: the toolkit at {} has none", toolkit.display());
    assert_refused(Nvcc::new(["sm_90"]).fatbin("kernels", "kernels.cu"), &words);
    Ok(())
}
