//! The `cudaThread*` names. CUDA 13 removed their symbols, so each calls its successor.

use super::device::*;
use crate::base::error::Result;
use crate::base::limits::{CacheConfig, Limit};

/// The old name of [`cudaDeviceReset`].
///
/// # Errors
/// As for [`cudaDeviceReset`].
///
/// # Safety
/// As for [`cudaDeviceReset`].
#[deprecated(note = "use `cudaDeviceReset`")]
pub unsafe fn cudaThreadExit() -> Result<()> {
    // SAFETY: the caller has made the same promise.
    unsafe { cudaDeviceReset() }
}

/// The old name of [`cudaDeviceSynchronize`].
///
/// # Errors
/// As for [`cudaDeviceSynchronize`].
#[deprecated(note = "use `cudaDeviceSynchronize`")]
pub fn cudaThreadSynchronize() -> Result<()> {
    cudaDeviceSynchronize()
}

/// The old name of [`cudaDeviceGetLimit`].
///
/// # Errors
/// As for [`cudaDeviceGetLimit`].
#[deprecated(note = "use `cudaDeviceGetLimit`")]
pub fn cudaThreadGetLimit(limit: Limit) -> Result<usize> {
    cudaDeviceGetLimit(limit)
}

/// The old name of [`cudaDeviceSetLimit`].
///
/// # Errors
/// As for [`cudaDeviceSetLimit`].
#[deprecated(note = "use `cudaDeviceSetLimit`")]
pub fn cudaThreadSetLimit(limit: Limit, value: usize) -> Result<()> {
    cudaDeviceSetLimit(limit, value)
}

/// The old name of [`cudaDeviceGetCacheConfig`].
///
/// # Errors
/// As for [`cudaDeviceGetCacheConfig`].
#[deprecated(note = "use `cudaDeviceGetCacheConfig`")]
pub fn cudaThreadGetCacheConfig() -> Result<CacheConfig> {
    cudaDeviceGetCacheConfig()
}

/// The old name of [`cudaDeviceSetCacheConfig`].
///
/// # Errors
/// As for [`cudaDeviceSetCacheConfig`].
#[deprecated(note = "use `cudaDeviceSetCacheConfig`")]
pub fn cudaThreadSetCacheConfig(config: CacheConfig) -> Result<()> {
    cudaDeviceSetCacheConfig(config)
}
