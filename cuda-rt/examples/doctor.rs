//! Prints what this machine has of CUDA, and the next step for each problem.
//!
//! The exit status is 0 if a GPU can be used.

use std::process::ExitCode;

fn main() -> ExitCode {
    let report = cuda_rt::Report::collect_all();
    println!("{report}");
    if report.is_usable() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
