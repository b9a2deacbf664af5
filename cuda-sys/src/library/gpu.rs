//! Asks the driver whether a GPU is too old for CUDA 13.

use super::Version;
use crate::driver::{self, CUdevice_attribute};

/// CUDA 13 neither compiles for, nor has kernels for, a GPU before Turing.
const OLDEST_FOR_CUDA_13: Version = Version::new(7, 5);

/// The compute capability of a GPU that CUDA 13 has dropped, if there is one. Initialises CUDA.
pub(super) fn dropped_by_cuda_13() -> Option<Version> {
    let mut count = 0;
    // SAFETY: the only pointer is to a live integer.
    unsafe {
        driver::cuInit(0).result().ok()?;
        driver::cuDeviceGetCount(&mut count).result().ok()?;
    }
    (0..count).filter_map(capability).find(|capability| *capability < OLDEST_FOR_CUDA_13)
}

fn capability(ordinal: i32) -> Option<Version> {
    const MAJOR: CUdevice_attribute =
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    const MINOR: CUdevice_attribute =
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
    let (mut device, mut major, mut minor) = (0, 0, 0);
    // SAFETY: each pointer is to a live integer.
    unsafe {
        driver::cuDeviceGet(&mut device, ordinal).result().ok()?;
        driver::cuDeviceGetAttribute(&mut major, MAJOR, device).result().ok()?;
        driver::cuDeviceGetAttribute(&mut minor, MINOR, device).result().ok()?;
    }
    Some(Version::new(major.try_into().ok()?, minor.try_into().ok()?))
}
