//! Telling that a file holds host code, which NVRTC cannot compile.

use crate::nvrtc::job::Job;
use crate::nvrtc::log::Diagnostic;
use crate::nvrtc::options;

/// The cure for any file that NVRTC cannot compile.
pub(super) const USE_NVCC: &str = "build it with `cuda_sys::Nvcc` in a build script, or with `nvcc -cubin` or `-fatbin`, and give \
     the result to `Module::load_file`";

/// Standard and system headers with nothing for device code.
const HOST_HEADERS: &str = "any cctype cerrno clocale codecvt condition_variable csignal ctype.h \
    cwchar deque dirent.h dlfcn.h errno.h exception execution fcntl.h filesystem format forward_list \
    fstream future getopt.h iomanip ios iosfwd iostream istream list locale locale.h malloc.h map \
    mpi.h mutex omp.h ostream pthread.h Python.h queue regex set shared_mutex signal.h sstream stack \
    stdexcept streambuf string strings.h system_error thread typeindex typeinfo unistd.h \
    unordered_map unordered_set valarray vector wchar.h windows.h";

/// How the names of host libraries' headers start.
const HOST_LIBRARIES: &str = "ATen/ c10/ cublas.h cublas_ cublasLt cudnn cufft.h cufftXt cusolver \
    cusparse.h cusparse_ gtest/ nanobind/ nccl.h nvtx3/ nvToolsExt opencv2/ pybind11/ sys/ torch/";

/// Text that only host code has, unless kernels launch kernels.
const HOST_SOURCE: [&str; 5] =
    ["<<<", "int main(", "cudaMalloc(", "cudaMemcpy(", "PYBIND11_MODULE("];

/// Names of the C library that device code lacks.
const HOST_NAMES: [&str; 8] =
    ["exit", "abort", "FILE", "fopen", "fprintf", "rand", "stderr", "stdout"];

pub(super) fn is_host_header(header: &str) -> bool {
    HOST_HEADERS.split_whitespace().any(|name| name == header)
        || HOST_LIBRARIES.split_whitespace().any(|start| header.starts_with(start))
}

/// Whether `error` is about a function that is marked `__host__`.
pub(super) fn is_host_function(error: &Diagnostic) -> bool {
    error.message.contains("as a __host__ function")
}

pub(super) fn is_launch(error: &Diagnostic) -> bool {
    error.message.contains("kernel launch")
}

/// Whether `error` is what host code gives when it is compiled for the device.
pub(super) fn is_host_call(error: &Diagnostic) -> bool {
    let is_runtime = |name: &str| {
        name.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    is_launch(error)
        || error.undefined().is_some_and(|name| is_runtime(name) || HOST_NAMES.contains(&name))
}

/// The first line of the source that looks like host code, and the text that shows it. This is for
/// a compilation that stopped at a missing header, before the compiler could say.
pub(super) fn in_source(job: &Job) -> Option<(usize, &'static str)> {
    let source = String::from_utf8_lossy(&job.source);
    if source.contains("__CUDACC_RTC__") || options::asks_for_relocatable(&job.options) {
        return None;
    }
    for (line, number) in source.lines().zip(1..) {
        let code = line.split("//").next().unwrap_or_default();
        let is_block_comment = code.trim_start().starts_with(['*', '/']);
        if !is_block_comment
            && let Some(sign) = HOST_SOURCE.iter().find(|sign| code.contains(*sign))
        {
            return Some((number, sign));
        }
    }
    None
}

/// The advice for the user's own host code. `evidence` says where it is.
pub(super) fn advice(evidence: &str) -> String {
    format!(
        "{evidence}, and NVRTC compiles only device code. As it stands the file needs nvcc: \
         {USE_NVCC}. Or put the host code and its headers under `#ifndef __CUDACC_RTC__`"
    )
}
