//! The report on machines that have a driver.

use cuda_rt::{Device, DeviceAttribute, Report};
use cuda_sys::driver::CUresult;
use cuda_tests::{Case, Outcome, cache, cases};

use crate::driver;

pub fn cases() -> Vec<Case> {
    let runtime = cache().join("cuda/13.0/lib/libcudart.so.13");
    cases![
        a_device_is_described_and_closed_again,
        a_missing_library_is_a_problem_but_the_gpu_is_usable.env("CUDA_SYS_NVRTC", "/no/nvrtc.so"),
        a_runtime_too_new_for_the_driver_is_a_problem
            .env("CUDA_SYS_RUNTIME", &runtime)
            .needs_file(&runtime),
        a_hidden_device_is_traced_to_its_variable.env("CUDA_VISIBLE_DEVICES", ""),
        a_driver_that_does_not_start_is_a_problem,
        a_busy_device_is_a_problem,
        each_cause_of_a_failed_start_has_its_own_advice,
    ]
}

/// Collects a report, which must have a problem whose text holds both parts.
fn report_with(what: &str, next_step: &str) -> Report {
    let report = Report::collect();
    let mut problems = report.problems().iter();
    assert!(
        problems.any(|it| it.what.contains(what) && it.next_step.contains(next_step)),
        "{report}"
    );
    assert!(report.to_string().contains(next_step), "{report}");
    report
}

fn a_device_is_described_and_closed_again() -> Outcome {
    driver::attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR, 0);
    let before = driver::live();
    let report = Report::collect();
    assert_eq!(driver::live(), before);
    assert!(report.is_usable());

    let device = Device::new(0)?;
    let text = report.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "(CUDA_SYS_DRIVER)",
        &format!("Device 0: {}", device.name()),
        &format!("StackSize {}", device.limit(cuda_rt::Limit::StackSize)?),
        "64-bit values yes",
        "NOR waits no",
    ] {
        assert!(text.contains(part), "no {part:?} in {report}");
    }
    Ok(())
}

fn a_missing_library_is_a_problem_but_the_gpu_is_usable() -> Outcome {
    let report = report_with("no usable NVRTC", "CUDA_SYS_NVRTC");
    assert!(report.is_usable() && report.to_string().contains("/no/nvrtc.so"), "{report}");
    Ok(())
}

fn a_runtime_too_new_for_the_driver_is_a_problem() -> Outcome {
    driver::version(12020);
    assert!(report_with("is 13.0 and the driver supports 12.2", "of CUDA 12").is_usable());
    Ok(())
}

fn a_hidden_device_is_traced_to_its_variable() -> Outcome {
    driver::fail("cuInit", 1, CUresult::CUDA_ERROR_NO_DEVICE);
    assert!(!report_with("sees no device", "CUDA_VISIBLE_DEVICES is \"\"").is_usable());
    Ok(())
}

fn a_driver_that_does_not_start_is_a_problem() -> Outcome {
    driver::fail("cuInit", 1, CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
    assert!(!report_with("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot").is_usable());
    Ok(())
}

fn a_busy_device_is_a_problem() -> Outcome {
    driver::fail("cuDevicePrimaryCtxRetain", 1, CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE);
    let report = report_with("Device 0 cannot be used", "which process");
    assert!(report.to_string().contains("Device 0: cannot be used"), "{report}");
    Ok(())
}

fn each_cause_of_a_failed_start_has_its_own_advice() -> Outcome {
    for (code, advice) in [
        (CUresult::CUDA_ERROR_SYSTEM_NOT_READY, "nvidia-fabricmanager"),
        (CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE, "cuda-compat"),
    ] {
        driver::fail("cuInit", 1, code);
        assert!(!report_with(advice, advice).to_string().contains("reboot"));
    }
    Ok(())
}
