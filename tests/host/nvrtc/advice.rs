//! What an error adds to the compiler's log: it blames only what is at fault.

use std::time::Duration;

use cuda_rt::ErrorKind;
use cuda_rt::nvrtc::Program;
use cuda_tests::{Case, Outcome, cases, with_each_nvrtc};

const NEEDS_NVCC: &str = "needs nvcc";
const GUARD: &str = "#ifndef __CUDACC_RTC__";
const LAUNCHER: &str = "__global__ void k() {}\nvoid run() { k<<<1, 1>>>(); }";

pub fn cases() -> Vec<Case> {
    with_each_nvrtc(cases![
        a_missing_header_is_told_its_cure,
        a_file_with_host_code_is_told_that_it_needs_nvcc,
        a_mistake_in_device_code_is_not_blamed_on_host_code,
        host_code_in_the_toolkit_is_not_blamed_on_the_user.limit(Duration::from_secs(120)),
    ])
}

/// The advice for `source` has all of `said`, and none of `unsaid`.
#[track_caller]
fn assert_advice(source: &str, said: &[&str], unsaid: &[&str]) {
    let error = Program::new(source).compile("compute_80").expect_err(source);
    assert_eq!(error.kind(), ErrorKind::Compile, "{error}");
    let message = error.to_string();
    // The log follows the first line.
    let advice = message.lines().next().unwrap();
    assert!(said.iter().all(|words| advice.contains(words)), "{source}: {error}");
    assert!(!unsaid.iter().any(|words| advice.contains(words)), "{source}: {error}");
}

fn a_missing_header_is_told_its_cure() -> Outcome {
    let version = cuda_sys::Library::Nvrtc.load()?.version().ok_or("NVRTC has no version")?;
    let wheels = match version.major {
        12 => ["runtime-cu12==12.9.*", "nvcc-cu12==12.9.*", "cccl-cu12==12.9.*"],
        _ => ["runtime==13.0.*", "crt==13.0.*", "cccl==13.*"],
    };
    let wheels = wheels.map(|wheel| format!("\"nvidia-cuda-{wheel}\"")).join(" ");
    let install = format!("pip install {wheels} nvidia-curand");
    assert_advice("#include <curand_kernel.h>", &[&install], &[NEEDS_NVCC]);
    for installed in ["#include <cuda_fp17.h>", "#include <cub/none.cuh>"] {
        assert_advice(installed, &["misspelt or from another version"], &["pip install"]);
    }
    assert_advice("#include <chrono>", &["<cuda/std/chrono>"], &[NEEDS_NVCC]);
    assert_advice("#include \"mine.h\"\n// k<<<1, 1>>>", &["`-I` option"], &[NEEDS_NVCC]);
    Ok(())
}

fn a_file_with_host_code_is_told_that_it_needs_nvcc() -> Outcome {
    for (source, place) in [
        ("\n#include <vector>", "line 2 of program.cu"),
        ("#include <torch/extension.h>", "line 1 of program.cu"),
        (LAUNCHER, "line 2 of program.cu"),
        ("\n\n__host__ void prepare() {}", "line 3 of program.cu"),
        ("int main() {\n fprintf(stderr, \"no\"); }", "line 2 of program.cu"),
        (&format!("#include <chrono>\n{LAUNCHER}"), "line 3 of the source"),
        (&format!("#include \"helper.h\"\n{LAUNCHER}"), "line 3 of the source"),
    ] {
        assert_advice(source, &[place, NEEDS_NVCC, "Module::load_file", GUARD], &[]);
    }
    Ok(())
}

fn a_mistake_in_device_code_is_not_blamed_on_host_code() -> Outcome {
    let typo = "int plain() { return 1; }\n__host__ __device__ int both() { return cudaish; }";
    assert_advice(typo, &[], &[NEEDS_NVCC, GUARD]);
    let nested = "__global__ void child() {}\n__global__ void parent() { child<<<1, 1>>>(); }";
    assert_advice(nested, &["`Linker`"], &[NEEDS_NVCC, GUARD]);
    Ok(())
}

fn host_code_in_the_toolkit_is_not_blamed_on_the_user() -> Outcome {
    let unsaid = [GUARD, "<cuda/std/", "cuda_fp16.h"];
    let cub = ["<cub/cub.cuh>", NEEDS_NVCC, "<cub/block/block_reduce.cuh>"];
    assert_advice("#include <cub/cub.cuh>", &cub, &unsaid);
    for header in ["<thrust/complex.h>", "<thrust/random.h>"] {
        let source = format!("#include <cuda_fp16.h>\n#include {header}");
        assert_advice(&source, &[header, NEEDS_NVCC], &unsaid);
    }
    Ok(())
}
