//! `cargo xtask quickstart`: runs the README's program, or what can be run without a GPU.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::support::root;
use crate::{fetch, verify};

pub fn run() -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(root());
    let cargo = std::env::var_os("CARGO").unwrap_or("cargo".into());
    let example =
        |name: &str| cmd!(shell, "{cargo} run --quiet --package cuda-rt --example {name}");

    cmd!(shell, "{cargo} build --package cuda-rt --example doctor --example quickstart")
        .quiet()
        .run()?;
    let doctor = example("doctor").ignore_status().output()?;
    let report = String::from_utf8_lossy(&doctor.stdout);
    if !doctor.status.success() {
        return run_without_gpu(&report);
    }
    let mut quickstart = example("quickstart").quiet();
    if lacks_nvrtc(&report) {
        ensure!(
            cfg!(target_os = "linux"),
            "there is no NVRTC; `pip install nvidia-cuda-nvrtc-cu12`"
        );
        quickstart = quickstart.env("CUDA_SYS_NVRTC", fetch::nvrtc::fetch()?);
    }
    Ok(quickstart.run()?)
}

fn lacks_nvrtc(report: &str) -> bool {
    report.lines().any(|line| line.split_whitespace().eq(["NVRTC", "none"]))
}

fn run_without_gpu(report: &str) -> Result<()> {
    println!("No GPU can be used here, so the quickstart cannot run.\n");
    // The other libraries' problems do not matter yet.
    let mut problems = report.split("\n\n").filter(|part| part.starts_with("Problem:"));
    let is_about_gpu =
        |problem: &&str| !problem.contains("NVRTC") && !problem.contains("runtime library");
    if let Some(problem) = problems.find(is_about_gpu) {
        println!("{problem}\n");
    }
    println!("`cargo run --example doctor` says more.\n");
    println!("With no GPU, kernels still compile and `ci/test` passes. The crates have just been");
    println!("built, and that asserted the size, alignment and offsets of each C type.\n");
    if !fetch::has_pip() {
        println!("With pip, `cargo xtask verify` proves those against NVIDIA's own headers.");
        return Ok(());
    }
    println!("This proves those against NVIDIA's own headers:\n");
    verify::run(&verify::Options::default())
}
