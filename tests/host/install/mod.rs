//! Depending on the crates from outside: by git, twice over, and with the `toolkit` and `nvcc` features.
//!
//! `xtask/tests/package.rs` does so from a registry.

mod prebuilt;
mod project;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cuda_tests::{Case, Outcome, cache, cases};
use project::{Project, checkout, run};

const PROGRAM: &str = r#"
fn main() {
    assert_eq!(same_commit::Device::count().is_ok(), cuda_rt::Device::count().is_ok());
    assert_eq!(other_commit::Library::Driver.load().is_ok(), cuda_sys::Library::Driver.load().is_ok());
    match cuda_rt::Device::count() {
        Ok(count) => println!("{count} devices"),
        Err(error) => println!("{error}"),
    }
}
"#;

pub fn cases() -> Vec<Case> {
    let cases = cases![
        several_copies_by_git_share_a_build.needs_program("git").needs(may_use_the_registry),
        each_old_name_warns_and_names_its_successor,
        what_a_header_deprecates_warns,
        each_misuse_fails_to_compile_for_its_own_reason,
        the_toolkit_feature_links_what_it_finds_and_tells_dependants
            .needs_program("pkg-config")
            .needs_file(cache().join("cuda/12.9/lib/libcudart.so.12"))
            .needs_file(cache().join("cuda/13.0/lib/libcudart.so.13")),
    ];
    let refine = |case: Case| case.limit(Duration::from_secs(400)).needs_program("cc");
    cases.into_iter().chain(prebuilt::cases()).map(refine).collect()
}

/// Cargo has no offline mode that still clones a local repository.
fn may_use_the_registry() -> Result<(), String> {
    match std::env::var("CUDA_TESTS_REQUIRE").as_deref() {
        Ok("1") => Ok(()),
        _ => Err("needs the network, so runs only with CUDA_TESTS_REQUIRE=1".into()),
    }
}

/// With no driver, even a program that aborts on a panic gets an error, and a quiet one.
fn builds_and_runs(project: &Project) -> Outcome {
    let build = run(&mut project.cargo(&["build", "--offline"]))?;
    let log = String::from_utf8(build.stderr)?;
    assert!(!log.contains("warning"), "{log}");
    let output = run(&mut Command::new(project.path("target/debug/user")))?;
    assert_eq!(String::from_utf8(output.stderr)?, "");
    let expected = match cuda_sys::Library::Driver.load() {
        Ok(_) => "devices",
        Err(_) => "cannot load the CUDA driver library",
    };
    let printed = String::from_utf8(output.stdout)?;
    assert!(printed.contains(expected), "{printed}");
    Ok(())
}

/// What `cargo check` says of a program that uses the checkout, and whether it passed.
fn check(source: &str) -> Result<(String, bool), Box<dyn std::error::Error>> {
    let manifest = format!(
        "cuda-rt.path = '{0}/cuda-rt'\ncuda-sys.path = '{0}/cuda-sys'",
        checkout().display()
    );
    let project = Project::new(&manifest, source)?;
    let mut cargo = project.cargo(&["check", "--offline", "--message-format=short"]);
    // One folder for all, so that cuda-rt is checked once.
    cargo.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("checks"));
    let output = cargo.output()?;
    Ok((String::from_utf8(output.stderr)?, output.status.success()))
}

fn several_copies_by_git_share_a_build() -> Outcome {
    // A snapshot of the files as they are now. Its place and date are fixed, so that Cargo's cache
    // gains a copy only when they change.
    let repository = Path::new(env!("CARGO_TARGET_TMPDIR")).join("snapshot.git");
    let _ = std::fs::remove_dir_all(&repository);
    for arguments in [
        &["init", "-q"][..],
        &["add", "-A"],
        &["commit", "-qm", "Snapshot"],
        &["tag", "earlier"],
        &["commit", "-qm", "Later", "--allow-empty"],
        &["tag", "later"],
    ] {
        let mut git = Command::new("git");
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", checkout()).current_dir(checkout());
        git.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|it| (it, "2020-01-01T00:00:00Z")));
        run(git.args(["-c", "user.name=tests", "-c", "user.email="]).args(arguments))?;
    }
    // To Cargo each spelling of the source is another package, even at one commit.
    let git = format!("git = 'file://{}'", repository.display());
    let manifest = format!(
        "cuda-rt = {{ {git} }}\n\
         cuda-sys = {{ {git} }}\n\
         same_commit = {{ package = 'cuda-rt', {git}, tag = 'later' }}\n\
         other_commit = {{ package = 'cuda-sys', {git}, tag = 'earlier' }}"
    );
    let project = Project::new(&manifest, PROGRAM)?;
    project.allow("git")?;
    run(&mut project.cargo(&["fetch"]))?;
    builds_and_runs(&project)
}

fn each_old_name_warns_and_names_its_successor() -> Outcome {
    let names = [
        ("cudaThreadExit", "cudaDeviceReset"),
        ("cudaThreadSynchronize", "cudaDeviceSynchronize"),
        ("cudaThreadGetLimit", "cudaDeviceGetLimit"),
        ("cudaThreadSetLimit", "cudaDeviceSetLimit"),
        ("cudaThreadGetCacheConfig", "cudaDeviceGetCacheConfig"),
        ("cudaThreadSetCacheConfig", "cudaDeviceSetCacheConfig"),
    ];
    let uses = names.map(|(old, new)| {
        format!("_ = (cuda_rt::{old}, cuda_rt::runtime::{old}, cuda_rt::{new});\n")
    });
    let (log, has_passed) = check(&format!("fn main() {{\n{}}}", uses.concat()))?;
    assert!(has_passed, "{log}");
    for (old, new) in names {
        assert_eq!(log.matches(&format!("{old}`: use `{new}`")).count(), 2, "{log}");
    }
    assert_eq!(log.matches("deprecated").count(), 2 * names.len(), "{log}");
    Ok(())
}

fn what_a_header_deprecates_warns() -> Outcome {
    let source = "fn main() {
        use cuda_sys::{driver, runtime};
        _ = (driver::cuCtxAttach, runtime::v12::cudaThreadExit, driver::cuMemAlloc, runtime::cudaMalloc);
    }";
    let (log, has_passed) = check(source)?;
    assert!(has_passed, "{log}");
    assert!(log.contains("cuCtxAttach`: CUDA deprecates this"), "{log}");
    assert!(log.contains("cudaThreadExit`: CUDA deprecates this"), "{log}");
    assert_eq!(log.matches("use of deprecated").count(), 2, "{log}");
    Ok(())
}

fn each_misuse_fails_to_compile_for_its_own_reason() -> Outcome {
    let source = include_str!("misuse.rs");
    let (log, _) = check(source)?;
    let found = log.lines().filter_map(|line| {
        let (number, rest) = line.strip_prefix("src/main.rs:")?.split_once(':')?;
        // An error with no code stays whole, and so matches nothing.
        let error = rest.split_once(": error")?.1.trim_start_matches('[');
        Some((number.parse().ok()?, error.split(']').next()?))
    });
    let marked = (1..).zip(source.lines());
    let marked = marked.filter_map(|(number, line)| Some((number, line.split_once("; // ")?.1)));
    assert_eq!(BTreeSet::from_iter(found), BTreeSet::<(usize, _)>::from_iter(marked), "{log}");
    assert!(log.contains("`Vec<u8>` cannot be a kernel argument"), "{log}");
    Ok(())
}

fn the_toolkit_feature_links_what_it_finds_and_tells_dependants() -> Outcome {
    const BUILD: &str = r#"fn main() {
        for name in ["VERSION", "INCLUDE", "LIB"] {
            let value = std::env::var(format!("DEP_CUDA_SYS_TOOLKIT_{name}")).unwrap();
            println!("cargo::rustc-env={name}={value}");
        }
    }"#;
    const MAIN: &str = r#"unsafe extern "C" { fn cudaRuntimeGetVersion(version: *mut i32) -> i32; }
    fn main() {
        let mut linked = 0;
        unsafe { cudaRuntimeGetVersion(&mut linked) };
        let found_by = cuda_sys::Library::Runtime.load().unwrap().found_by();
        print!("{linked}, {found_by}, {}, {}, {}", env!("VERSION"), env!("INCLUDE"), env!("LIB"));
    }"#;
    let manifest = format!(
        "cuda-sys = {{ path = '{0}/cuda-sys', features = ['toolkit'] }}\n\
         cuda-sys-toolkit.path = '{0}/cuda-sys/toolkit'",
        checkout().display()
    );
    let project = Project::new(&manifest, MAIN)?;
    project.write("build.rs", BUILD)?;
    project.allow("pkg-config")?;
    let [v12, v13] = ["12.9", "13.0"].map(|it| cache().join("cuda").join(it).display().to_string());
    let cargo = |packages: &str| {
        let mut cargo = project.cargo(&["run", "--offline"]);
        cargo.env("CUDA_HOME", format!("\"{v12}/lib/\"")).env_remove("PKG_CONFIG_PATH");
        cargo.env("PKG_CONFIG_LIBDIR", project.path(packages));
        cargo
    };

    project.write(
        "stale/cudart-13.0.pc",
        "libdir=/gone/lib\nName: cudart\nDescription:\nVersion: 13.0\n",
    )?;
    let printed = String::from_utf8(run(&mut cargo("stale"))?.stdout)?;
    assert_eq!(printed, format!("12090, already loaded, 12.9, {v12}/include, {v12}/lib"));

    project.write(
        "good/cudart-13.0.pc",
        &format!("libdir={v13}/lib\nName: cudart\nDescription:\nVersion: 13.0\n"),
    )?;
    let printed = String::from_utf8(run(&mut cargo("good"))?.stdout)?;
    assert_eq!(
        printed,
        format!("13000, already loaded, 13.0, {v13}/include:{v13}/include/cccl, {v13}/lib")
    );

    let error = run(cargo("good").env("CUDA_SYS_RUNTIME", "/gone/libcudart.so")).unwrap_err();
    assert!(error.to_string().contains("CUDA_SYS_RUNTIME is /gone/libcudart.so, which"), "{error}");
    Ok(())
}
