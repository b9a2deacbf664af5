//! What a cached program depends on: headers that macros name, and the toolkit.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cuda_rt::nvrtc::Program;
use cuda_tests::{Case, Outcome, again, cache, cases, role, with_each_nvrtc};

use super::cache::{compile, entries, expect, expect_new, including, scratch};
use super::{STORE, put};

const CUTE: &str = "#include <cute/layout.hpp>\n#include <cutlass/array.h>
    #define VALUE cute::size(cute::Layout<cute::Shape<cute::_4, cute::_8>>{})";

pub fn cases() -> Vec<Case> {
    let cases = cases![
        a_header_that_a_macro_names_is_followed,
        a_question_through_a_macro_is_followed,
        a_copy_of_the_toolkit_hits_until_it_changes,
        a_toolkit_that_the_program_names_does_not_move,
        a_cub_entry_lists_every_header_that_nvrtc_opens,
        a_cutlass_entry_lists_every_header_that_nvrtc_opens.needs_file(cutlass()),
    ];
    with_each_nvrtc(cases.into_iter().map(|case| case.limit(Duration::from_secs(120))).collect())
}

fn cutlass() -> PathBuf {
    cache().join("tools/cutlass_library/source/include")
}

fn a_header_that_a_macro_names_is_followed() -> Outcome {
    let _folder = scratch()?;
    let by_version = "#if __CUDACC_VER_MAJOR__ < 12\n#define LIB(name) <old/name>\n\
                      #else\n#define LIB(name) \\\n  <new/name>\n#endif";
    put("lib", "config.h", by_version)?;
    put("lib", "old/a.h", "#error not in force")?;
    put("lib", "new/next.h", "#define NEXT LIB(a.h)")?;
    let programs = [
        including("<config.h>\n#include LIB(a.h)"),
        including("<config.h>\n#include LIB(next.h)\n#include NEXT"),
        including("NAME").option("-DNAME=\"new/a.h\""),
        including("/* the */ <new/a.h>"),
    ];
    // The last is found before the others.
    for (value, folder) in [(1, "lib"), (2, "lib"), (3, "first")] {
        put(folder, "new/a.h", format!("#define VALUE {value}"))?;
        for program in &programs {
            expect_new(&program.clone().option("-Ifirst").option("-Ilib"), value);
        }
    }
    Ok(())
}

fn a_question_through_a_macro_is_followed() -> Outcome {
    let _folder = scratch()?;
    let asking = "#define HAS(name) __has_include(name)\n\
                  #if HAS(<b.h>)\n#define VALUE 5\n#else\n#define VALUE 4\n#endif";
    let program = Program::new(&[asking, STORE].concat()).option("-Ilib");
    expect_new(&program, 4);
    put("lib", "b.h", "")?;
    expect_new(&program, 5);
    Ok(())
}

/// Installs a copy of NVRTC in `root`, with headers of our own. As in Thrust, one is named through
/// macros. As in older versions of libcu++, its `limits` is not the standard one.
fn install_toolkit(root: &str, value: i64) -> io::Result<PathBuf> {
    let include = Path::new(root).join("include");
    put(&include, "nvrtc.h", "")?;
    put(&include, "thrust/pick.h", "#include <limits>\n#include \"limits\"\n#include SYSTEM")?;
    put(&include, "thrust/limits", "#define SYSTEM <thrust/system/cuda/a.h>")?;
    put(&include, "thrust/system/cuda/a.h", "#include <value.h>")?;
    put(&include, "value.h", format!("#define VALUE {value}"))?;

    let real = PathBuf::from(env::var_os("CUDA_SYS_NVRTC").unwrap());
    let library = std::path::absolute(root)?.join("lib").join(real.file_name().unwrap());
    fs::create_dir(library.with_file_name(""))?;
    for file in fs::read_dir(real.with_file_name(""))? {
        let file = file?;
        fs::copy(file.path(), library.with_file_name(file.file_name()))?;
    }
    Ok(library)
}

/// Has another process compile with this NVRTC. `role` is the cache's outcome and the value.
fn run_with(library: &Path, role: &str) -> Outcome {
    assert!(again(role)?.env("CUDA_SYS_NVRTC", library).status()?.success(), "{role}");
    Ok(())
}

fn expect_role(program: &Program, role: &str) -> Outcome {
    let (outcome, value) = role.split_once(' ').ok_or("the role has no value")?;
    expect(program, outcome, value.parse()?);
    Ok(())
}

fn a_copy_of_the_toolkit_hits_until_it_changes() -> Outcome {
    if let Some(role) = role() {
        return expect_role(&including("<thrust/pick.h>\n#include <stdint.h>"), &role);
    }
    let _folder = scratch()?;
    let original = install_toolkit("original", 1)?;
    run_with(&original, "stored 1")?;
    run_with(&original, "hit 1")?;

    // An image has the same bytes with other times, in the same place or in another.
    fs::remove_dir_all("original")?;
    run_with(&install_toolkit("original", 1)?, "hit 1")?;
    let copy = install_toolkit("copy", 1)?;
    File::options().append(true).open(&copy)?.set_modified(SystemTime::UNIX_EPOCH)?;
    run_with(&copy, "hit 1")?;

    put("copy/include", "value.h", "#define VALUE 2")?;
    run_with(&copy, "stored 2")?;
    File::options().append(true).open(&copy)?.write_all(b"another build")?;
    run_with(&copy, "stored 2")?;
    run_with(&copy, "hit 2")
}

fn a_toolkit_that_the_program_names_does_not_move() -> Outcome {
    if let Some(role) = role() {
        let header = std::path::absolute("original/include/value.h")?;
        return expect_role(&including(&format!("\"{}\"", header.display())), &role);
    }
    let _folder = scratch()?;
    run_with(&install_toolkit("original", 1)?, "stored 1")?;
    let copy = install_toolkit("copy", 1)?;
    put("original/include", "value.h", "#define VALUE 2")?;
    run_with(&copy, "stored 2")
}

fn a_cub_entry_lists_every_header_that_nvrtc_opens() -> Outcome {
    entry_lists_every_header(Program::new(include_str!("../../harness/device/sort.cu")))
}

fn a_cutlass_entry_lists_every_header_that_nvrtc_opens() -> Outcome {
    let program = Program::new(&[CUTE, STORE].concat()).option("-default-device");
    entry_lists_every_header(program.option(format!("-I{}", cutlass().display())))
}

fn entry_lists_every_header(program: Program) -> Outcome {
    if role().is_some() {
        // The front end then prints the name of each file that it reads.
        program.option("-Xcudafe=-H").compile("compute_80")?;
        return Ok(());
    }
    let _folder = scratch()?;
    compile(&program, "compute_80", "stored");
    compile(&program, "compute_80", "hit");
    let entry = fs::read(&entries()?[0])?;
    let entry = String::from_utf8_lossy(&entry);
    let opened = String::from_utf8(again("tracer")?.output()?.stderr)?;
    let opened: Vec<_> = opened
        .lines()
        .map(|line| Path::new(line.trim()))
        .filter(|path| path.is_absolute())
        .collect();
    assert!(opened.len() > 100, "{opened:?}");
    let toolkit = cuda_sys::include_dirs();
    for path in opened {
        let relative = toolkit.iter().find_map(|root| path.strip_prefix(root).ok());
        assert!(entry.contains(&*relative.unwrap_or(path).to_string_lossy()), "{path:?}");
    }
    Ok(())
}
