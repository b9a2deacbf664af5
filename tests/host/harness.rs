//! The harness itself: it must notice each way in which a case can go wrong.

use std::process::Command;
use std::time::Duration;

use cuda_tests::{Case, Outcome, cases};

/// Adds the cases that misbehave to this suite.
const PLANT: &str = "CUDA_TESTS_PLANT";

pub fn cases() -> Vec<Case> {
    if std::env::var_os(PLANT).is_some() {
        return planted();
    }
    cases![each_way_to_fail_is_a_failure, a_missing_prerequisite_is_reported_or_fails_when_required,]
}

fn planted() -> Vec<Case> {
    let hang = || loop {
        std::thread::park();
    };
    let talk = || {
        eprintln!("a stray line");
        Ok(())
    };
    vec![
        Case::new("planted::fails::error", || Err("a planted error".into())),
        Case::new("planted::fails::panic", || panic!("a planted panic")),
        Case::new("planted::fails::status", || std::process::exit(3)),
        Case::new("planted::fails::hang", hang).limit(Duration::from_millis(50)),
        Case::new("planted::fails::noise", talk).silent(),
        Case::new("planted::lacks::program", || Ok(())).needs_program("no-such-program"),
        Case::new("planted::lacks::hardware", || Ok(()))
            .needs_hardware(|| Err("needs more".into())),
    ]
}

fn run_planted(filter: &str, require: &str) -> std::io::Result<(bool, String)> {
    let output = Command::new(std::env::current_exe()?)
        .args([filter, "--color=never"])
        .envs([(PLANT, "1"), ("CUDA_TESTS_REQUIRE", require)])
        .output()?;
    Ok((output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned()))
}

fn each_way_to_fail_is_a_failure() -> Outcome {
    let (passed, report) = run_planted("planted::fails", "0")?;
    assert!(!passed, "{report}");
    for text in ["0 passed; 5 failed", "planted error", "planted panic", "after 50ms", "stray line"]
    {
        assert!(report.contains(text), "no {text:?} in {report}");
    }
    Ok(())
}

fn a_missing_prerequisite_is_reported_or_fails_when_required() -> Outcome {
    let (passed, report) = run_planted("planted::lacks", "0")?;
    assert!(passed && report.contains("0 passed; 0 failed; 2 ignored"), "{report}");
    assert!(report.contains("not run: needs no-such-program"), "{report}");
    let (passed, report) = run_planted("planted::lacks", "1")?;
    assert!(!passed && report.contains("0 passed; 1 failed; 1 ignored"), "{report}");
    Ok(())
}
