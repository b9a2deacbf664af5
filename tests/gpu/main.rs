//! Cases that need a real GPU. Without one they are reported as not run.

use std::time::Duration;

fn main() -> std::process::ExitCode {
    cuda_tests::Suite::new([
        // One line for each topic.
    ])
    .limit(Duration::from_secs(20))
    .needs_gpu(find_gpu)
    .run()
}

fn find_gpu() -> Result<(), String> {
    match std::path::Path::new("/dev/nvidiactl").exists() {
        true => Ok(()),
        false => Err("there is no /dev/nvidiactl".into()),
    }
}
