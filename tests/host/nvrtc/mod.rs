//! Compiling with the real NVRTC of each major version, and no GPU.

mod advice;
mod cache;
mod cache_inputs;
mod cache_versions;
mod link;
mod parity;
mod standard;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cuda_rt::nvrtc::{Compiled, Program};
use cuda_rt::{Error, ErrorKind};
use cuda_tests::{Case, Outcome, case, cases, saved_forms, with_each_nvrtc};

const KERNEL: &str = "// größe\n#define VALUE \\\n  1234\n\
                      extern \"C\" __global__ void fill(int* out) { *out = VALUE; }\n";

pub fn cases() -> Vec<Case> {
    let mut cases = with_each_nvrtc(cases![
        the_target_chooses_cubin_or_ptx.silent(),
        a_target_that_nvrtc_lacks_is_refused,
        options_and_headers_reach_the_source,
        toolkit_headers_are_found,
        name_expressions_instantiate_templates,
        a_failure_carries_the_log.silent(),
        warnings_are_in_the_log,
        bad_inputs_are_named,
        invisible_characters_are_named,
        every_saved_form_compiles_alike,
        headers_beside_a_file_may_be_saved_in_any_form,
        headers_in_any_folder_may_be_saved_in_any_form,
        a_legacy_encoding_keeps_its_bytes_and_swallows_no_line,
        threads_compile_one_program_at_once,
    ]);
    cases.push(case!(unreadable_and_oversized_sources_are_refused));
    cases.push(case!(a_missing_library_is_an_error).env("CUDA_SYS_NVRTC", "no-such-nvrtc"));
    [
        cases,
        advice::cases(),
        cache::cases(),
        cache_inputs::cases(),
        cache_versions::cases(),
        link::cases(),
        parity::cases(),
        standard::cases(),
    ]
    .concat()
}

fn text(compiled: &Compiled) -> &str {
    str::from_utf8(compiled.as_ref()).unwrap()
}

fn ptx(program: &Program) -> Result<String, Error> {
    Ok(text(&program.compile("compute_80")?).into())
}

fn nvcc_path() -> PathBuf {
    cuda_tests::cache().join("tools/nvidia/cu13/bin/nvcc")
}

/// What nvcc makes of `source`.
fn nvcc(source: &str, options: &[&str]) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    put(&folder, "source.cu", source)?;
    let mut command = Command::new(nvcc_path());
    command.current_dir(&folder).args(["source.cu", "-o", "output"]);
    assert!(command.args(options).status()?.success(), "nvcc {options:?}");
    Ok(fs::read(folder.path().join("output"))?)
}

/// Writes a file, and makes its folder.
fn put(root: impl AsRef<Path>, file: &str, text: impl AsRef<[u8]>) -> std::io::Result<()> {
    let path = root.as_ref().join(file);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text)
}

/// The `-I` option for a folder.
fn search(root: impl AsRef<Path>, folder: &str) -> String {
    format!("-I{}", root.as_ref().join(folder).display())
}

/// A kernel that stores `VALUE`.
const STORE: &str = "\n__global__ void k(int* out) { *out = VALUE; }\n";

/// The constant that the PTX of [`STORE`] moves into a register.
#[track_caller]
fn stored(compiled: &Compiled) -> i64 {
    let moves = text(compiled).lines().filter(|line| line.trim_start().starts_with("mov."));
    let mut constants =
        moves.filter_map(|line| line.rsplit(' ').next()?.strip_suffix(';')?.parse().ok());
    constants.next().expect("the kernel should store a constant")
}

#[track_caller]
fn assert_error<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("it was accepted");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn the_target_chooses_cubin_or_ptx() -> Outcome {
    let program = Program::new(KERNEL);
    let ptx = program.compile("compute_90a")?;
    assert!(text(&ptx).contains(".target sm_90a") && !text(&ptx).contains('\0'));
    assert_eq!(ptx.log(), "");
    let (old, new) = (program.compile("sm_80")?, program.compile("sm_120")?);
    assert!(old.as_ref().starts_with(b"\x7fELF") && new.as_ref().starts_with(b"\x7fELF"));
    assert_ne!(old.as_ref(), new.as_ref());

    let hopper = Program::new(r#"__global__ void k() { asm("wgmma.fence.sync.aligned;"); }"#);
    assert!(hopper.compile("sm_90a").is_ok());
    assert_error(hopper.compile("sm_90"), ErrorKind::Compile, "wgmma");
    assert_error(hopper.compile("sm_90"), ErrorKind::Compile, "the target \"sm_90a\"");
    assert!(!hopper.compile("sm_80").unwrap_err().to_string().contains("the target"));
    Ok(())
}

fn a_target_that_nvrtc_lacks_is_refused() -> Outcome {
    let program = Program::new(KERNEL);
    for name in ["sm_35", "compute_990"] {
        assert_error(program.compile(name), ErrorKind::Unsupported, "75, 80");
    }
    for name in ["", "90", "9.0", "sm90", "sm_", "native", "sm_90 -G"] {
        assert_error(program.compile(name), ErrorKind::InvalidInput, "\"sm_90\"");
    }
    for name in ["sm_80a", "sm_90z"] {
        assert_error(program.compile(name), ErrorKind::Unsupported, "does not know");
    }
    Ok(())
}

fn options_and_headers_reach_the_source() -> Outcome {
    let source = "#include <a/b.h>\n__global__ void k(int* out) { *out = X * Y + Z; }";
    let program = Program::new(source)
        .option("-DX=arch")
        .option("-D")
        .option("arch=1000")
        .header("a/b.h", "#error replaced")
        .header("a/b.h", "\u{feff}#include \"c.h\"\r\n#define Y 7\r\n")
        .header("c.h", "#define Z 89");
    assert!(ptx(&program)?.contains("7089"));
    Ok(())
}

fn toolkit_headers_are_found() -> Outcome {
    let program = Program::new(
        "#include <cuda_fp16.h>\n__global__ void k(__half* x) { x[0] = __hadd(x[1], x[2]); }",
    );
    assert!(ptx(&program)?.contains("add.f16"));
    let missing = Program::new("#include <cuda_fp17.h>").compile("sm_80");
    assert_error(missing, ErrorKind::Compile, "headers were sought in");
    Ok(())
}

fn name_expressions_instantiate_templates() -> Outcome {
    let source = "namespace n { __device__ int table[4]; }
                  template <class T, int N> __global__ void add(T* x) { *x += N; }";
    let compiled = Program::new(source)
        .name_expression("add<float, 3>")
        .name_expression("&n::table")
        .compile("compute_80")?;
    assert_eq!(compiled.lowered_name("&n::table")?, "_ZN1n5tableE");
    let name = compiled.lowered_name("add<float, 3>")?;
    assert!(text(&compiled).contains(&format!(".entry {name}(")));

    let other = compiled.lowered_name("add<int, 3>");
    assert_error(other, ErrorKind::NotFound, "add<float, 3>");
    let unknown = Program::new(source).name_expression("sub<int>");
    assert_error(ptx(&unknown), ErrorKind::Compile, "sub<int>");
    Ok(())
}

fn a_failure_carries_the_log() -> Outcome {
    let error = ptx(&Program::new("\n\n__global__ void k() { oops; }")).unwrap_err();
    assert_eq!(error.call(), "nvrtcCompileProgram");
    assert_eq!(error.code().map(|code| code.value()), Some(6));
    assert!(error.log().is_some_and(|log| log.contains("program.cu(3)")));
    assert_error::<()>(Err(error), ErrorKind::Compile, "\"oops\" is undefined");
    Ok(())
}

fn warnings_are_in_the_log() -> Outcome {
    let compiled = Program::new("__global__ void k() { int idle; }").compile("sm_80")?;
    assert!(compiled.log().contains("idle"), "{compiled:?}");
    Ok(())
}

fn bad_inputs_are_named() -> Outcome {
    let good = || Program::new(KERNEL);
    for (program, words) in [
        (Program::new("int a;\n\0int b;"), "line 2 holds a NUL"),
        (good().header("a.h", "\0x"), "\"a.h\""),
        (good().header("a\0.h", ""), "header name"),
        (good().name_expression("fill\0"), "name expression"),
        (good().option("-DA\0"), "option \"-DA\\0\""),
        (good().option("--no-such-option"), "--no-such-option"),
        (good().option("-arch=sm_90"), "override the target"),
        (good().option("--gpu-architecture"), "override the target"),
        (good().option("-dlto"), "leave out `-dlto`"),
    ] {
        assert_error(program.compile("sm_80"), ErrorKind::InvalidInput, words);
    }
    Ok(())
}

fn invisible_characters_are_named() -> Outcome {
    assert_error(ptx(&Program::new("int\u{a0}a;")), ErrorKind::Compile, "no-break spaces");
    assert_error(ptx(&Program::new("\x1b[32mint\x1b[0m a;")), ErrorKind::Compile, "colour codes");
    assert_error(
        ptx(&Program::new("int a;\n\u{feff}#pragma once")),
        ErrorKind::Compile,
        "byte-order mark",
    );
    Ok(())
}

fn every_saved_form_compiles_alike() -> Outcome {
    let expected = ptx(&Program::new(KERNEL))?;
    assert!(expected.contains("1234"));
    let folder = tempfile::tempdir()?;
    for (form, bytes) in saved_forms(KERNEL) {
        let path = folder.path().join(format!("noyau é {form}.cu"));
        fs::write(&path, &bytes)?;
        assert_eq!(ptx(&Program::from_file(&path)?)?, expected, "{form}");
        if let Ok(text) = str::from_utf8(&bytes) {
            assert_eq!(ptx(&Program::new(text))?, expected, "{form}");
        }
    }
    Ok(())
}

fn headers_beside_a_file_may_be_saved_in_any_form() -> Outcome {
    let main = "#include \"a.h\"\n  #  include \"sub/b.h\" // b\n#include \"given.h\"\n\
                #if 0\n#include \"absent.h\"\n#endif\n\
                __global__ void k(int* out) { *out = outer + inner + GIVEN; }\n";
    let outer = "#pragma once\n#include \"a.h\"\nconst int outer = 5000;\n";
    let middle = "#include \"a.h\"\n#include \"../a.h\"\n";
    let inner = "// inner\nconst int inner = 600;\n";
    for (form, bytes) in saved_forms(inner) {
        let folder = tempfile::Builder::new().prefix("é d").tempdir()?;
        let at = |name| folder.path().join(name);
        fs::create_dir(at("sub"))?;
        fs::write(at("main.cu"), main)?;
        fs::write(at("a.h"), outer)?;
        fs::write(at("given.h"), "\u{feff}#error the one in memory wins")?;
        fs::write(at("sub/b.h"), middle)?;
        fs::write(at("sub/a.h"), bytes)?;
        let program = Program::from_file(at("main.cu"))?.header("given.h", "#define GIVEN 78");
        assert!(ptx(&program)?.contains("5678"), "{form}");
    }
    Ok(())
}

fn headers_in_any_folder_may_be_saved_in_any_form() -> Outcome {
    for (form, bytes) in saved_forms("#pragma once\nconst int inner = 600;\n") {
        let folder = tempfile::tempdir()?;
        put(&folder, "first/outer.h", "#include <sub/inner.h>\n#include \"plain.h\"")?;
        put(&folder, "first/plain.h", "#define VALUE inner + 78")?;
        put(&folder, "second/sub/inner.h", bytes)?;
        let program = Program::new(&format!("#include <outer.h>{STORE}"))
            .option(search(&folder, "first"))
            .option(search(&folder, "second"))
            .option("--pre-include=sub/inner.h");
        assert_eq!(stored(&program.compile("compute_80")?), 678, "{form}");
        let by_macro = "#define SUB(name) <sub/name>\n#include SUB(inner.h)\n#define VALUE inner";
        let program = Program::new(&[by_macro, STORE].concat()).option(search(&folder, "second"));
        assert_eq!(stored(&program.compile("compute_80")?), 600, "{form}");
    }
    Ok(())
}

fn a_legacy_encoding_keeps_its_bytes_and_swallows_no_line() -> Outcome {
    let folder = tempfile::tempdir()?;
    let compile = |source: &[u8]| {
        let path = folder.path().join("main.cu");
        fs::write(&path, [source, STORE.as_bytes()].concat()).unwrap();
        Program::from_file(path)?.compile("compute_80")
    };
    assert_eq!(
        stored(&compile(b"#define VALUE sizeof \"\xf6\" * 1000 + (\"\xf6\"[0] & 255)")?),
        2246
    );

    // In Shift JIS the comment is one character.
    let swallowing = b"#define VALUE 1\r\n// \x95\\\r\n#undef VALUE\r\n";
    assert_error(compile(swallowing), ErrorKind::InvalidInput, "line 2 ends in a backslash");
    put(&folder, "old.h", swallowing)?;
    for words in ["old.h", "line 2 ends in a backslash"] {
        assert_error(compile(b"#include \"old.h\""), ErrorKind::Compile, words);
    }
    assert_eq!(stored(&compile(b"#if 0\n#include \"old.h\"\n#endif\n#define VALUE 5")?), 5);
    Ok(())
}

fn threads_compile_one_program_at_once() -> Outcome {
    let program = Program::new("__global__ void k(int* out) { *out = N; }");
    std::thread::scope(|scope| {
        for n in 7770..7774 {
            let program = program.clone().option(format!("-DN={n}"));
            scope.spawn(move || assert!(ptx(&program).unwrap().contains(&n.to_string())));
        }
    });
    Ok(())
}

fn unreadable_and_oversized_sources_are_refused() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("kernel.cu");
    assert_error(Program::from_file(&path), ErrorKind::Io, "kernel.cu");
    assert_error(Program::from_file(&folder), ErrorKind::Io, "cannot read");

    fs::write(&path, b"i\0n\0t\0")?;
    assert_error(Program::from_file(&path), ErrorKind::InvalidInput, "UTF-8");

    let too_long = (64 << 20) + 1;
    fs::File::create(&path)?.set_len(too_long as u64)?;
    assert_error(Program::from_file(&path), ErrorKind::InvalidInput, "64 MiB");
    let program = Program::new(&" ".repeat(too_long));
    assert_error(ptx(&program), ErrorKind::InvalidInput, "64 MiB");
    Ok(())
}

fn a_missing_library_is_an_error() -> Outcome {
    let compiled = Program::new(KERNEL).compile("sm_80");
    assert_error(compiled, ErrorKind::LibraryNotFound, "no-such-nvrtc");
    Ok(())
}
