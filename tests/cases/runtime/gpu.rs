//! The runtime calls and the rules of the limits, with libcudart 12 and then 13.

use std::ffi::CStr;

use cuda_rt::runtime::*;
use cuda_rt::{CacheConfig, Device, ErrorCode, ErrorKind, Limit, Stream};
use cuda_sys::Library;
use cuda_tests::{Case, Outcome, cache, cases};

use crate::sys::gpu::spine::{launch, load_kernel};

pub fn cases() -> Vec<Case> {
    with_each_runtime(cases![
        the_runtime_and_the_driver_see_the_same_devices,
        the_last_error_outlives_a_success_and_belongs_to_its_thread,
        the_driver_rounds_a_limit,
        every_limit_reads_as_it_does_through_the_driver,
        the_fifo_is_fixed_once_a_kernel_has_printed.plants_faults(),
        the_heap_is_fixed_once_a_kernel_has_allocated.plants_faults(),
        an_unsupported_limit_has_its_own_error.needs_hardware(lacks_sync_depth),
        a_call_returns_the_error_of_an_earlier_launch.plants_faults(),
        each_cache_config_reads_back_under_both_names,
        a_reset_is_refused_while_a_handle_lives_and_then_restores_limits,
        waits_for_the_device_are_refused_behind_a_gate_and_in_a_capture,
        a_call_inside_a_stream_callback_is_refused,
    ])
}

/// Each case once for each major version of libcudart.
pub fn with_each_runtime(cases: Vec<Case>) -> Vec<Case> {
    let runs = [("12.9", 12), ("13.0", 13)].into_iter().flat_map(|(toolkit, major)| {
        let file = cache().join(format!("cuda/{toolkit}/lib/libcudart.so.{major}"));
        cases.iter().cloned().map(move |case| {
            case.variant(format!("cudart{major}")).env("CUDA_SYS_RUNTIME", &file).needs_file(&file)
        })
    });
    runs.collect()
}

fn lacks_sync_depth() -> Result<(), String> {
    use cuda_sys::driver::CUdevice_attribute;
    let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    match cuda_tests::raw_new!(cuDeviceGetAttribute(major, 0)) {
        9i32.. => Ok(()),
        _ => Err("needs compute capability 9.0".into()),
    }
}

/// Queues one thread of a kernel whose parameter is a null pointer.
fn start_kernel(source: &CStr) {
    let [stream, _] = cuda_tests::raw::start();
    launch(load_kernel(source), 1, stream, 0);
}

fn the_runtime_and_the_driver_see_the_same_devices() -> Outcome {
    let runtime = Library::Runtime.load()?;
    let major = runtime.version().ok_or("no version")?.major;
    assert!(runtime.path().ends_with(format!("libcudart.so.{major}")));

    let count = cudaGetDeviceCount()?;
    assert_eq!(count, Device::count()?);
    assert_eq!(cudaGetDevice()?, 0);
    cudaSetDevice(count - 1)?;
    for ordinal in [count, 1 << 32, usize::MAX] {
        assert_eq!(cudaSetDevice(ordinal).unwrap_err().kind(), ErrorKind::NoDevice);
    }
    assert_eq!(cudaGetDevice()?, count - 1);
    Ok(())
}

fn the_last_error_outlives_a_success_and_belongs_to_its_thread() -> Outcome {
    let code = Some(ErrorCode::Runtime(cudaError_t::cudaErrorInvalidDevice));
    assert_eq!(cudaSetDevice(9999).unwrap_err().code(), code);
    cudaDeviceSynchronize()?;
    std::thread::spawn(cudaGetLastError).join().unwrap()?;
    assert_eq!(cudaPeekAtLastError().unwrap_err().code(), code);
    assert_eq!(cudaGetLastError().unwrap_err().code(), code);
    Ok(cudaPeekAtLastError()?)
}

fn the_driver_rounds_a_limit() -> Outcome {
    for (limit, asked) in [
        (Limit::StackSize, 1025),
        (Limit::PrintfFifoSize, 1_000_001),
        (Limit::MallocHeapSize, 1_000_001),
    ] {
        cudaDeviceSetLimit(limit, asked)?;
        let granted = cudaDeviceGetLimit(limit)?;
        assert!(granted > asked && granted < 8 * asked, "{limit:?}: {asked} became {granted}");
    }
    Ok(())
}

fn every_limit_reads_as_it_does_through_the_driver() -> Outcome {
    let device = Device::new(0)?;
    device.set_limit(Limit::StackSize, 3072)?;
    for limit in [
        Limit::StackSize,
        Limit::PrintfFifoSize,
        Limit::MallocHeapSize,
        Limit::DevRuntimeSyncDepth,
        Limit::DevRuntimePendingLaunchCount,
        Limit::MaxL2FetchGranularity,
        Limit::PersistingL2CacheSize,
    ] {
        let [ours, theirs] = [cudaDeviceGetLimit(limit), device.limit(limit)]
            .map(|it| it.map_err(|error| error.kind()));
        assert_eq!(ours, theirs, "{limit:?}");
    }
    assert_eq!(cudaDeviceGetLimit(Limit::StackSize)?, 3072);
    Ok(())
}

fn is_fixed_by(limit: Limit, source: &CStr) -> Outcome {
    cudaDeviceSetLimit(limit, 16 << 20)?;
    start_kernel(source);
    cudaDeviceSynchronize()?;
    let error = cudaDeviceSetLimit(limit, 32 << 20).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("before any kernel"), "{error}");
    assert_eq!(cudaDeviceGetLimit(limit)?, 16 << 20);
    Ok(())
}

fn the_fifo_is_fixed_once_a_kernel_has_printed() -> Outcome {
    is_fixed_by(
        Limit::PrintfFifoSize,
        cr#"extern "C" __global__ void kernel(void *p) { printf("%p\n", p); }"#,
    )
}

fn the_heap_is_fixed_once_a_kernel_has_allocated() -> Outcome {
    is_fixed_by(
        Limit::MallocHeapSize,
        cr#"__device__ void *kept; extern "C" __global__ void kernel(void *) { kept = malloc(64); }"#,
    )
}

fn an_unsupported_limit_has_its_own_error() -> Outcome {
    let error = cudaDeviceSetLimit(Limit::DevRuntimeSyncDepth, 4).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnsupportedLimit);
    assert_eq!(error.code(), Some(ErrorCode::Runtime(cudaError_t::cudaErrorUnsupportedLimit)));
    Ok(())
}

fn a_call_returns_the_error_of_an_earlier_launch() -> Outcome {
    cudaSetDevice(0)?;
    start_kernel(cr#"extern "C" __global__ void kernel(int *p) { *p = 1; }"#);
    let code = Some(ErrorCode::Runtime(cudaError_t::cudaErrorIllegalAddress));
    assert_eq!(cudaDeviceSynchronize().unwrap_err().code(), code);
    assert_eq!(cudaGetLastError().unwrap_err().code(), code);
    let error = cudaDeviceSetLimit(Limit::StackSize, 2048).unwrap_err();
    assert!(error.is_fatal() && error.code() == code, "{error}");
    Ok(())
}

#[expect(deprecated)]
fn each_cache_config_reads_back_under_both_names() -> Outcome {
    use CacheConfig::*;
    for (first, second) in [(PreferShared, PreferL1), (PreferEqual, PreferNone)] {
        cudaDeviceSetCacheConfig(first)?;
        assert_eq!(cudaThreadGetCacheConfig()?, first);
        cudaThreadSetCacheConfig(second)?;
        assert_eq!(cudaDeviceGetCacheConfig()?, second);
    }
    Ok(cudaThreadSynchronize()?)
}

#[expect(deprecated)]
fn a_reset_is_refused_while_a_handle_lives_and_then_restores_limits() -> Outcome {
    let default = cudaDeviceGetLimit(Limit::StackSize)?;
    for reset in [cudaDeviceReset, cudaThreadExit] {
        cudaDeviceSetLimit(Limit::StackSize, default + 1024)?;
        let device = Device::new(0)?;
        // SAFETY: nothing else in this process uses the device.
        let reset = || unsafe { reset() };
        assert_eq!(reset().unwrap_err().kind(), ErrorKind::InUse);
        assert_eq!(device.limit(Limit::StackSize)?, default + 1024);
        drop(device);
        reset()?;
        assert_eq!(cudaDeviceGetLimit(Limit::StackSize)?, default);
    }
    Ok(())
}

fn waits_for_the_device_are_refused_behind_a_gate_and_in_a_capture() -> Outcome {
    let all_fail_with = |kind| {
        for outcome in [
            cudaDeviceSynchronize(),
            cudaDeviceSetLimit(Limit::StackSize, 2048),
            cudaDeviceSetCacheConfig(CacheConfig::PreferL1),
        ] {
            assert_eq!(outcome.unwrap_err().kind(), kind);
        }
    };
    let stream = Stream::new(&Device::new(0)?)?;
    let gate = stream.gate()?;
    all_fail_with(ErrorKind::WouldDeadlock);
    gate.open();
    cudaDeviceSynchronize()?;
    stream.capture(|_| {
        all_fail_with(ErrorKind::Capture);
        Ok(())
    })?;
    Ok(cudaGetLastError()?)
}

fn a_call_inside_a_stream_callback_is_refused() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let (sender, receiver) = std::sync::mpsc::channel();
    stream.callback(move || sender.send(cudaDeviceSynchronize()).unwrap())?;
    stream.synchronize()?;
    assert_eq!(receiver.recv()?.unwrap_err().kind(), ErrorKind::WouldDeadlock);
    Ok(())
}
