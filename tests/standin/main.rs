//! Cases that run against the stand-in driver.

fn main() -> std::process::ExitCode {
    cuda_tests::Suite::new([
        // One line for each topic.
    ])
    .run()
}
