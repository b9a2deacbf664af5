//! Cases that need a real GPU. Without one they are reported as not run.

mod compiling;
mod devices;
mod faults;
mod foreign;
#[cfg(unix)]
mod fork;
mod futures;
mod gates;
mod graphs;
mod images;
mod kernels;
mod libraries;
mod memory;
mod opencl;
mod ordering;
mod partitions;
mod pool;
mod runtime;
mod sequences;
#[cfg(target_os = "linux")]
mod sharing;
mod signals;
mod slices;
mod spine;
mod status;
mod streams;
mod support;
mod tensor_maps;
mod textures;
mod threads;
mod transfers;
mod tuning;

use std::time::Duration;

fn main() -> std::process::ExitCode {
    cuda_tests::Suite::new([
        // One line for each topic.
        cuda_tests::arguments::cases(),
        cuda_tests::typed::cases(),
        cuda_tests::facts::cases(),
        cuda_tests::server::cases(),
        cuda_tests::soak::cases(|| ()),
        compiling::cases(),
        devices::cases(),
        faults::cases(),
        foreign::cases(),
        #[cfg(unix)]
        fork::cases(),
        futures::cases(),
        gates::cases(),
        graphs::cases(),
        images::cases(),
        kernels::cases(),
        libraries::cases(),
        memory::cases(),
        opencl::cases(),
        ordering::cases(),
        partitions::cases(),
        pool::cases(),
        runtime::cases(),
        sequences::cases(),
        #[cfg(target_os = "linux")]
        sharing::cases(),
        signals::cases(),
        slices::cases(),
        spine::cases(),
        status::cases(),
        streams::cases(),
        tensor_maps::cases(),
        textures::cases(),
        threads::cases(),
        transfers::cases(),
        tuning::cases(),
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
