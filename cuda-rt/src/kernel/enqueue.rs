//! The driver's two calls that launch a kernel.

use std::ffi::c_void;
use std::ptr::null_mut;

use cuda_sys::driver::CUstream;

use super::config::Mode;
use super::{Kernel, Shape};
use crate::base::error::{Error, Result, driver};

/// Launches a kernel in any [`Mode`].
///
/// # Safety
/// `stream` is alive, its context is current, and it is ordered for the launch's uses. `pointers` lead
/// to arguments that keep the promises of [`Stream::launch`](crate::Stream::launch).
pub(super) unsafe fn enqueue(
    stream: CUstream,
    kernel: &Kernel,
    shape: &Shape,
    pointers: &mut [*mut c_void],
) -> Result<()> {
    if shape.mode == Mode::default() {
        // SAFETY: the caller's promise.
        return unsafe { enqueue_plain(stream, kernel, shape, pointers) };
    }
    let mut attributes = shape.attributes();
    let config = shape.as_raw(stream, &mut attributes);
    // SAFETY: the caller's promise, and `attributes` outlives the call.
    unsafe {
        driver!(cuLaunchKernelEx(&config, kernel.as_raw(), pointers.as_mut_ptr(), null_mut()))
    }
    .map_err(|error| describe(error, kernel, shape.grid, shape.block))
}

/// Launches a kernel in the default [`Mode`].
///
/// # Safety
/// As for [`enqueue`].
#[inline(always)]
pub(super) unsafe fn enqueue_plain(
    stream: CUstream,
    kernel: &Kernel,
    shape: &Shape,
    pointers: &mut [*mut c_void],
) -> Result<()> {
    let Shape { grid, block, shared_bytes, .. } = *shape;
    // SAFETY: the caller's promise.
    unsafe {
        driver!(cuLaunchKernel(
            kernel.as_raw(),
            grid[0],
            grid[1],
            grid[2],
            block[0],
            block[1],
            block[2],
            shared_bytes,
            stream,
            pointers.as_mut_ptr(),
            null_mut()
        ))
    }
    .map_err(|error| describe(error, kernel, grid, block))
}

#[cold]
fn describe(error: Error, kernel: &Kernel, grid: [u32; 3], block: [u32; 3]) -> Error {
    let name = kernel.name();
    error.with_detail(format_args!("launching `{name}` with grid {grid:?} and block {block:?}"))
}
