//! How long a new process takes to get a CUB kernel, with the cache empty and with it filled.

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use cuda_rt::Device;
use cuda_rt::nvrtc::Program;

use crate::All;
use crate::measure::compare;

/// The argument that makes this program one such process.
pub const CHILD: &str = "--compile-cached";

/// Prints the seconds that it took, which include loading NVRTC.
pub fn child() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::new(0)?;
    let start = Instant::now();
    Program::new(include_str!("../../harness/device/sort.cu")).cached().compile(&device)?;
    print!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

fn start_with(cache: &Path) -> f64 {
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.arg(CHILD).env("CUDA_RT_CACHE", cache).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().parse().unwrap()
}

pub fn run(_: &All) {
    let cache = env::temp_dir().join(format!("cuda-rt-bench-{}", std::process::id()));
    // The first round starts with this, and each leaves the cache filled.
    let cold = || {
        _ = fs::remove_dir_all(&cache);
        start_with(&cache)
    };
    let warm = || start_with(&cache);
    compare(
        "a CUB kernel in a new process",
        3,
        None,
        vec![("cold", Box::new(cold)), ("warm", Box::new(warm))],
    );
    _ = fs::remove_dir_all(&cache);
}
