//! Cases that need no GPU: the loader, the real libcudart, NVRTC and PoCL, and rustc.

mod harness;
mod loader;

fn main() -> std::process::ExitCode {
    cuda_tests::Suite::new([
        // One line for each topic.
        harness::cases(),
        loader::cases(),
    ])
    .run()
}
