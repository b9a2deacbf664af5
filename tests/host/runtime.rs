//! The runtime calls with no driver: on the real libcudart 12 and 13, and with none.

use cuda_rt::runtime::*;
use cuda_rt::{CacheConfig, Error, ErrorCode, ErrorKind, Limit};
use cuda_sys::Library;
use cuda_tests::{Case, Outcome, cache, case, cases};

pub fn cases() -> Vec<Case> {
    let mut all = vec![
        case!(with_no_library_each_call_says_so)
            .env("CUDA_SYS_RUNTIME", "/no/libcudart.so")
            .silent(),
    ];
    #[cfg(unix)]
    all.push(case!(a_child_forked_after_a_call_is_refused));
    for (toolkit, major) in [("12.9", 12), ("13.0", 13)] {
        let file = cache().join(format!("cuda/{toolkit}/lib/libcudart.so.{major}"));
        let cases = cases![
            codes_have_names_and_descriptions,
            with_no_driver_each_call_says_so.needs_hardware(no_driver).silent(),
        ];
        all.extend(cases.into_iter().map(|case| {
            case.variant(format!("cudart{major}")).env("CUDA_SYS_RUNTIME", &file).needs_file(&file)
        }));
    }
    all
}

fn no_driver() -> Result<(), String> {
    match Library::Driver.load() {
        Ok(_) => Err("needs a machine with no driver".into()),
        Err(_) => Ok(()),
    }
}

/// The error of every call that needs a device, with the name that it should carry.
#[expect(deprecated)]
fn failures() -> [(&'static str, Error); 17] {
    let (limit, config) = (Limit::StackSize, CacheConfig::PreferL1);
    // SAFETY: there is no device, so nothing is on it.
    let [reset, exit] = unsafe { [cudaDeviceReset(), cudaThreadExit()] };
    [
        ("cudaDeviceReset", reset),
        ("cudaDeviceReset", exit),
        ("cudaGetDeviceCount", cudaGetDeviceCount().map(drop)),
        ("cudaGetDevice", cudaGetDevice().map(drop)),
        ("cudaSetDevice", cudaSetDevice(0)),
        ("cudaDeviceSynchronize", cudaDeviceSynchronize()),
        ("cudaDeviceSynchronize", cudaThreadSynchronize()),
        ("cudaDeviceGetLimit", cudaDeviceGetLimit(limit).map(drop)),
        ("cudaDeviceGetLimit", cudaThreadGetLimit(limit).map(drop)),
        ("cudaDeviceSetLimit", cudaDeviceSetLimit(limit, 1)),
        ("cudaDeviceSetLimit", cudaThreadSetLimit(limit, 1)),
        ("cudaDeviceGetCacheConfig", cudaDeviceGetCacheConfig().map(drop)),
        ("cudaDeviceGetCacheConfig", cudaThreadGetCacheConfig().map(drop)),
        ("cudaDeviceSetCacheConfig", cudaDeviceSetCacheConfig(config)),
        ("cudaDeviceSetCacheConfig", cudaThreadSetCacheConfig(config)),
        ("cudaPeekAtLastError", cudaPeekAtLastError()),
        ("cudaGetLastError", cudaGetLastError()),
    ]
    .map(|(call, result)| (call, result.expect_err(call)))
}

fn with_no_driver_each_call_says_so() -> Outcome {
    for (call, error) in failures() {
        assert_eq!((error.call(), error.kind()), (call, ErrorKind::NoDevice));
        assert_eq!(
            error.code(),
            Some(ErrorCode::Runtime(cudaError_t::cudaErrorInsufficientDriver))
        );
        assert!(error.to_string().contains("cudaErrorInsufficientDriver (35)"), "{error}");
    }
    Ok(())
}

fn with_no_library_each_call_says_so() -> Outcome {
    let describing = cudaGetErrorString(cudaError_t::cudaSuccess).unwrap_err();
    for (call, error) in failures().into_iter().chain([("cudaGetErrorString", describing)]) {
        assert_eq!((error.call(), error.kind()), (call, ErrorKind::LibraryNotFound));
        assert!(error.to_string().contains("/no/libcudart.so (CUDA_SYS_RUNTIME)"), "{error}");
    }
    assert_eq!(cudaGetErrorName(cudaError_t::cudaErrorInvalidValue)?, "cudaErrorInvalidValue");
    Ok(())
}

fn codes_have_names_and_descriptions() -> Outcome {
    assert_eq!(
        cudaGetErrorName(cudaError_t::cudaErrorUnsupportedLimit)?,
        "cudaErrorUnsupportedLimit"
    );
    assert_eq!(cudaGetErrorString(cudaError_t::cudaErrorInvalidValue)?, "invalid argument");
    assert_eq!(cudaGetErrorString(cudaError_t(123_456))?, "unrecognized error code");
    Ok(())
}

#[cfg(unix)]
fn a_child_forked_after_a_call_is_refused() -> Outcome {
    let forked = || cudaGetDevice().is_err_and(|error| error.kind() == ErrorKind::Forked);
    assert!(!forked());
    let mut status = -1;
    // SAFETY: no other thread holds a lock that the child needs, and `status` is writable.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!forked())),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(status, 0);
    Ok(())
}
