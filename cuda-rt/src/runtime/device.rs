//! Choosing a device, waiting for it, and its settings.

use std::ffi::c_int;

use cuda_sys::runtime::{self as sys, cudaError_t, cudaFuncCache, cudaLimit};

use super::checked;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::limits::{CacheConfig, Limit};
use crate::device::{synchronize, while_unused};
use crate::track::blocker::{DeviceWait, with_device_wait};

/// How many devices this process can see.
///
/// # Errors
/// [`NoDevice`](ErrorKind::NoDevice) if there is none, as in C.
pub fn cudaGetDeviceCount() -> Result<usize> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    checked("cudaGetDeviceCount", || unsafe { sys::cudaGetDeviceCount(&mut count) })?;
    Ok(count.unsigned_abs() as usize)
}

/// The ordinal of this thread's current device, which is 0 until it is set.
///
/// # Errors
/// Those of [any runtime call](crate::runtime#errors).
pub fn cudaGetDevice() -> Result<usize> {
    current_device("cudaGetDevice")
}

/// Makes a device current for this thread's runtime calls, and starts it.
///
/// A [`Device`](crate::Device) and its handles belong to their own device, whichever is current.
///
/// # Errors
/// [`NoDevice`](ErrorKind::NoDevice) if there is none of that ordinal.
pub fn cudaSetDevice(ordinal: usize) -> Result<()> {
    // No machine has that many, so the runtime refuses it and sets the last error as usual.
    let raw = c_int::try_from(ordinal).unwrap_or(c_int::MAX);
    // SAFETY: the call takes no pointer.
    checked("cudaSetDevice", || unsafe { sys::cudaSetDevice(raw) })
        .map_err(|error| detail(error, format!("choosing device {ordinal}")))
}

/// Waits for all work on the current device, and returns the error of any that failed.
///
/// # Errors
/// [`WouldDeadlock`](ErrorKind::WouldDeadlock) behind a gate that only this thread can open, and
/// [`Capture`](ErrorKind::Capture) where it would break a capture of ours.
pub fn cudaDeviceSynchronize() -> Result<()> {
    const CALL: &str = "cudaDeviceSynchronize";
    // SAFETY: the call takes no argument.
    let wait = || checked(CALL, || unsafe { sys::cudaDeviceSynchronize() });
    synchronize(current_device(CALL)?, CALL, wait)
}

/// Destroys everything that the process has on the current device, and restores its settings. It
/// does not mend a device that has faulted.
///
/// # Errors
/// [`InUse`](ErrorKind::InUse) while any handle of this crate on that device lives.
///
/// # Safety
/// No other code may be using the device, nor use the memory or handles that it had there again.
/// That includes host memory from `cudaMallocHost`, which is unmapped.
pub unsafe fn cudaDeviceReset() -> Result<()> {
    const CALL: &str = "cudaDeviceReset";
    // SAFETY: we have nothing on the device, and the caller vouches for the others.
    let reset = || checked(CALL, || unsafe { sys::cudaDeviceReset() });
    while_unused(current_device(CALL)?, CALL, reset)
}

/// Reads a limit of the current device.
///
/// # Errors
/// [`UnsupportedLimit`](ErrorKind::UnsupportedLimit) if the device lacks it.
pub fn cudaDeviceGetLimit(limit: Limit) -> Result<usize> {
    let raw = cudaLimit(limit.raw());
    let mut value = 0;
    // SAFETY: `value` is writable.
    checked("cudaDeviceGetLimit", || unsafe { sys::cudaDeviceGetLimit(&mut value, raw) })
        .map_err(|error| detail(error, format!("reading {limit:?}")))?;
    Ok(value)
}

/// Sets a limit of the current device. It may wait as [`cudaDeviceSynchronize`] does.
///
/// The driver may round the value. [`cudaDeviceGetLimit`] tells what is in force.
///
/// # Errors
/// - [`Limit::PrintfFifoSize`] and [`Limit::MallocHeapSize`] fail with
///   [`ErrorKind::InvalidInput`] once a kernel has used `printf` or `malloc`. Set them first.
/// - A limit that the device lacks fails with [`ErrorKind::UnsupportedLimit`].
/// - The error may be that of an earlier asynchronous launch.
pub fn cudaDeviceSetLimit(limit: Limit, value: usize) -> Result<()> {
    let raw = cudaLimit(limit.raw());
    // SAFETY: the call takes no pointer.
    let set = || unsafe { sys::cudaDeviceSetLimit(raw, value) };
    change_setting("cudaDeviceSetLimit", set).map_err(|error| {
        let rule = match (error.kind(), limit) {
            (ErrorKind::InvalidInput, Limit::PrintfFifoSize) => {
                ", which must come before any kernel prints"
            }
            (ErrorKind::InvalidInput, Limit::MallocHeapSize) => {
                ", which must come before any kernel calls malloc"
            }
            _ => "",
        };
        detail(error, format!("setting {limit:?} to {value}{rule}"))
    })
}

/// The current device's preferred split between L1 cache and shared memory.
///
/// # Errors
/// Those of [any runtime call](crate::runtime#errors).
pub fn cudaDeviceGetCacheConfig() -> Result<CacheConfig> {
    let mut config = cudaFuncCache(0);
    // SAFETY: `config` is writable.
    checked("cudaDeviceGetCacheConfig", || unsafe { sys::cudaDeviceGetCacheConfig(&mut config) })?;
    Ok(CacheConfig::from_raw(config.0))
}

/// Sets the current device's preferred split between L1 cache and shared memory. It may wait as
/// [`cudaDeviceSynchronize`] does.
///
/// # Errors
/// Those of [`cudaDeviceSynchronize`].
pub fn cudaDeviceSetCacheConfig(config: CacheConfig) -> Result<()> {
    let raw = cudaFuncCache(config.raw());
    // SAFETY: the call takes no pointer.
    change_setting("cudaDeviceSetCacheConfig", || unsafe { sys::cudaDeviceSetCacheConfig(raw) })
}

fn current_device(call: &'static str) -> Result<usize> {
    let mut ordinal = 0;
    // SAFETY: `ordinal` is writable.
    checked(call, || unsafe { sys::cudaGetDevice(&mut ordinal) })?;
    Ok(ordinal.unsigned_abs() as usize)
}

/// Changes a setting of the current device, which may wait for all its work.
fn change_setting(call: &'static str, function: impl FnOnce() -> cudaError_t) -> Result<()> {
    with_device_wait(current_device(call)?, call, DeviceWait::Reconfigure, || {
        checked(call, function)
    })
}

/// Adds the arguments to an error, unless they had nothing to do with it.
fn detail(error: Error, arguments: String) -> Error {
    match error.kind() {
        ErrorKind::LibraryNotFound => error,
        _ => error.with_detail(arguments),
    }
}
