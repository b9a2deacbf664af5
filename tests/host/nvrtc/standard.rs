//! The standard headers.

use std::fs;

use cuda_rt::ErrorKind;
use cuda_rt::nvrtc::Program;
use cuda_tests::{Case, Outcome, again, cache, case, cases, role, with_each_nvrtc};

use super::{STORE, assert_error, ptx, put, search, stored, text};

const OWN: &str = include_str!("../../harness/device/own.cu");
const FORWARDED: &str = include_str!("../../harness/device/forwarded.cu");
const TOOLKIT: &str = "
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <cooperative_groups.h>
#include <cub/block/block_reduce.cuh>
#include <cuda/std/cassert>
#include <cuda/std/cfloat>
#include <cuda/std/cmath>
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
";

pub fn cases() -> Vec<Case> {
    let mut cases = with_each_nvrtc(cases![
        our_own_hold_the_right_values_in_every_dialect,
        all_compile_after_the_toolkits,
        all_compile_before_the_toolkits,
        none_takes_effect_unless_it_is_included,
        assert_follows_ndebug,
        the_users_own_header_of_that_name_wins,
        a_macro_or_an_option_may_name_one,
        what_nvcc_includes_unasked_is_there,
    ]);
    let bundling = cache().join("cuda/13.5/lib/libnvrtc.so.13");
    cases.push(case!(a_recent_nvrtc_alone_has_the_toolkits_headers).needs_file(bundling));
    cases
}

fn value_of(program: Program) -> cuda_rt::Result<i64> {
    Ok(stored(&program.compile("compute_80")?))
}

fn our_own_hold_the_right_values_in_every_dialect() -> Outcome {
    for dialect in ["--std=c++11", "--std=c++17", "--std=c++20"] {
        let compiled = Program::new(OWN).option(dialect).compile("compute_80")?;
        assert_eq!(compiled.log(), "", "{dialect}");
    }
    use std::f64::consts::{E, FRAC_2_SQRT_PI, LOG10_E, PI};
    let single = [f32::MAX, f32::MIN_POSITIVE, f32::EPSILON, f32::from_bits(1), f32::INFINITY];
    let double = [f64::MAX, f64::MIN_POSITIVE, f64::EPSILON, PI, E, FRAC_2_SQRT_PI, LOG10_E];
    let ptx = ptx(&Program::new(OWN))?;
    for value in single.map(f64::from).into_iter().chain(double) {
        let bits = value.to_bits();
        let is_there = ptx.contains(&bits.to_string()) || ptx.contains(&format!("{bits:016X}"));
        assert!(is_there, "the kernel does not store {value:e}");
    }
    Ok(())
}

fn compiles_silently(parts: [&str; 3], dialect: &str) -> Outcome {
    let compiled = Program::new(&parts.concat()).option(dialect).compile("compute_80")?;
    assert_eq!(compiled.log(), "");
    assert!(text(&compiled).contains(".entry forwarded_headers"));
    Ok(())
}

fn all_compile_after_the_toolkits() -> Outcome {
    compiles_silently([TOOLKIT, OWN, FORWARDED], "--std=c++17")
}

fn all_compile_before_the_toolkits() -> Outcome {
    compiles_silently([OWN, FORWARDED, TOOLKIT], "--std=c++20")
}

fn none_takes_effect_unless_it_is_included() -> Outcome {
    let own = "typedef long int64_t;\n#define INFINITY 7\n#define VALUE int64_t(INFINITY)";
    let dead = "\n#ifndef __CUDACC_RTC__\n#include <stdint.h>\n#include <math.h>\n#endif";
    assert_eq!(value_of(Program::new(&[own, dead, STORE].concat()))?, 7);
    let twice =
        Program::new("#include <stdint.h>\n#define A 1\n#define A 2").compile("compute_80")?;
    assert!(twice.log().contains("redefinition"), "{twice:?}");
    Ok(())
}

fn assert_follows_ndebug() -> Outcome {
    for (start, option, is_checked) in [
        ("", "-DA", true),
        ("", "-DNDEBUG", false),
        ("#include <assert.h>\n#define NDEBUG", "-DA", false),
        ("#undef NDEBUG", "-DNDEBUG", true),
    ] {
        let source =
            format!("{start}\n#include <cassert>\n__global__ void k(int n) {{ assert(n); }}");
        let ptx = ptx(&Program::new(&source).option(option))?;
        assert_eq!(ptx.contains("__assertfail"), is_checked, "{start} {option}");
    }
    Ok(())
}

fn the_users_own_header_of_that_name_wins() -> Outcome {
    let source = format!("#include <limits.h>\n#include <climits>{STORE}");
    let theirs = "#define VALUE 100 + CHAR_BIT";
    assert_eq!(value_of(Program::new(&source).header("limits.h", theirs))?, 108);

    let folder = tempfile::tempdir()?;
    put(&folder, "theirs/limits.h", theirs)?;
    let path = folder.path().join("theirs").display().to_string();
    for options in [
        vec![format!("-I{path}")],
        vec![format!(" -I {path}")],
        vec![format!("--include-path={path}")],
        vec!["-I".into(), path],
    ] {
        let program = options.iter().fold(Program::new(&source), Program::option);
        assert_eq!(value_of(program)?, 108, "{options:?}");
    }

    // Beside the including file it wins only when quoted, so it can wrap the standard one.
    put(&folder, "lib/api.h", "#include \"limits.h\"")?;
    put(&folder, "lib/limits.h", "#include <limits.h>\n#define VALUE 200 + CHAR_BIT")?;
    put(&folder, "lib/main.cu", format!("#include \"limits.h\"{STORE}"))?;
    assert_eq!(value_of(Program::from_file(folder.path().join("lib/main.cu"))?)?, 208);
    let indirect = Program::new(&format!("#include <lib/api.h>{STORE}"));
    assert_eq!(value_of(indirect.option(search(&folder, "")))?, 208);
    let by_macro = Program::new(&format!("#define API <lib/api.h>\n#include API{STORE}"));
    put(&folder, "lib/limits.h", "#define VALUE 300")?;
    assert_eq!(value_of(by_macro.option(search(&folder, "")))?, 300);
    Ok(())
}

fn a_macro_or_an_option_may_name_one() -> Outcome {
    let source =
        format!("#include FIRST\n#include SECOND\n#define VALUE CHAR_BIT * INT8_MAX{STORE}");
    let program = Program::new(&source).option("-DFIRST=<climits>").option("-DSECOND=\"stdint.h\"");
    assert_eq!(value_of(program)?, 8 * 127);
    let program = Program::new(STORE).option("-include=stdint.h").option("-DVALUE=INT16_MAX");
    assert_eq!(value_of(program)?, 32767);
    Ok(())
}

fn what_nvcc_includes_unasked_is_there() -> Outcome {
    for (value, expected) in [
        ("sizeof(uint16_t) * CHAR_BIT", 16),
        ("int(M_PI * 100) + (INFINITY > FLT_MAX)", 315),
        ("std::max(3, 7) * std::numeric_limits<short>::digits", 105),
        ("sizeof(sqrt(4)) + sizeof(std::void_t<int> *) + sizeof(std::pair<int, int>)", 24),
    ] {
        let program = Program::new(&format!("#define VALUE {value}{STORE}"));
        assert_eq!(value_of(program)?, expected, "{value}");
    }
    assert_error(ptx(&Program::new("uint33_t a; uint8_t b;")), ErrorKind::Compile, "uint33_t");
    Ok(())
}

fn a_recent_nvrtc_alone_has_the_toolkits_headers() -> Outcome {
    if role().is_some() {
        let source = "#include <cuda_fp16.h>\n#include <ratio>\n#define VALUE sizeof(__half) * std::ratio<6, 2>::num";
        assert_eq!(value_of(Program::new(&[source, STORE].concat()))?, 6);
        // This unpacks them even on a machine that has a toolkit.
        assert_error(
            ptx(&Program::new("#include <cuda_fp17.h>")),
            ErrorKind::Compile,
            "headers-13.5",
        );
        return Ok(());
    }
    // Inside the cache, so that the libraries can be hard-linked.
    let folder = tempfile::tempdir_in(cache())?;
    for library in fs::read_dir(cache().join("cuda/13.5/lib"))? {
        let library = library?;
        fs::hard_link(library.path(), folder.path().join(library.file_name()))?;
    }
    let mut child = again("user")?;
    child.env("CUDA_SYS_NVRTC", folder.path().join("libnvrtc.so.13"));
    assert!(child.env("CUDA_RT_CACHE", folder.path().join("cache")).status()?.success());
    assert!(folder.path().join("cache/headers-13.5/mma.h").exists());
    Ok(())
}
