//! Cases that need no GPU: the loader, the real libcudart, NVRTC and PoCL, and rustc.

mod calls;
#[cfg(target_os = "linux")]
mod exit;
mod harness;
#[cfg(target_os = "linux")]
mod install;
mod layers;
mod libraries;
mod loader;
mod manual;
mod nvrtc;
mod opencl;
mod runtime;
mod types;

fn main() -> std::process::ExitCode {
    cuda_tests::Suite::new([
        // One line for each topic.
        calls::cases(),
        #[cfg(target_os = "linux")]
        exit::cases(),
        harness::cases(),
        #[cfg(target_os = "linux")]
        install::cases(),
        layers::cases(),
        libraries::cases(),
        loader::cases(),
        manual::cases(),
        nvrtc::cases(),
        opencl::cases(),
        runtime::cases(),
        types::cases(),
    ])
    .run()
}
