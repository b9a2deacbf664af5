//! Cases that need a real GPU. Without one they are reported as not run.

mod futures;
mod gates;
mod graphs;
mod images;
mod opencl;
mod runtime;
mod sequences;
mod signals;
mod spine;
mod status;
#[allow(dead_code)]
mod support;

use std::time::Duration;

fn main() -> std::process::ExitCode {
    cuda_tests::Suite::new([
        // One line for each topic.
        cuda_tests::facts::cases(),
        futures::cases(),
        gates::cases(),
        graphs::cases(),
        images::cases(),
        opencl::cases(),
        runtime::cases(),
        sequences::cases(),
        signals::cases(),
        spine::cases(),
        status::cases(),
    ])
    .limit(Duration::from_secs(20))
    .needs_gpu(find_gpu)
    .run()
}

fn find_gpu() -> Result<(), String> {
    // The whole search report would bury the test results.
    cuda_sys::Library::Driver.load().map_err(|_| "the CUDA driver could not be loaded")?;
    match cuda_tests::raw!(cuInit(0)) {
        cuda_sys::driver::CUresult::CUDA_SUCCESS => Ok(()),
        code => Err(format!("cuInit returned {code:?}")),
    }
}
