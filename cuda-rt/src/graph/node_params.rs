//! The parameters of a kernel node.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use cuda_sys::driver::{CUDA_KERNEL_NODE_PARAMS, CUgraphNode};

use crate::base::error::{Result, driver};
use crate::kernel::{Argument, Kernel, Shape};

/// The parameters for a launch of `kernel`. They point to `pointers`.
pub(super) fn new(
    kernel: &Kernel,
    shape: &Shape,
    pointers: &mut [*mut c_void],
) -> CUDA_KERNEL_NODE_PARAMS {
    CUDA_KERNEL_NODE_PARAMS {
        func: kernel.as_raw(),
        gridDimX: shape.grid[0],
        gridDimY: shape.grid[1],
        gridDimZ: shape.grid[2],
        blockDimX: shape.block[0],
        blockDimY: shape.block[1],
        blockDimZ: shape.block[2],
        sharedMemBytes: shape.shared_bytes,
        kernelParams: pointers.as_mut_ptr(),
        ..Default::default()
    }
}

/// The parameters that `node` has. They point into the node, until it is changed.
///
/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
pub(super) unsafe fn of(node: CUgraphNode) -> Result<CUDA_KERNEL_NODE_PARAMS> {
    let mut params = CUDA_KERNEL_NODE_PARAMS::default();
    // SAFETY: the caller's promise, and `params` is writable.
    unsafe { driver!(cuGraphKernelNodeGetParams_v2(node, &mut params)) }?;
    Ok(params)
}

/// A node's parameters with a copy of its arguments, so that a change of the node can be undone.
pub(super) struct Saved {
    params: CUDA_KERNEL_NODE_PARAMS,
    arguments: Vec<Vec<MaybeUninit<u8>>>,
}

impl Saved {
    /// # Safety
    /// As for [`of`]. The node was launched with arguments of the same sizes as `like`.
    pub(super) unsafe fn read(node: CUgraphNode, like: &[Argument<'_>]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let params = unsafe { of(node) }?;
        let mut arguments = Vec::with_capacity(like.len());
        for (index, argument) in like.iter().enumerate() {
            // SAFETY: the node has a pointer for each argument.
            let start = unsafe { params.kernelParams.add(index).read() };
            // SAFETY: it points to the node's copy of that argument, which has this size.
            let bytes = unsafe { slice::from_raw_parts(start.cast(), argument.size) };
            arguments.push(bytes.to_vec());
        }
        Ok(Self { params, arguments })
    }

    /// Calls `set` with the saved parameters, whose pointers are valid during that call.
    pub(super) fn restore(
        mut self,
        set: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> Result<()>,
    ) -> Result<()> {
        let mut pointers: Vec<*mut c_void> =
            self.arguments.iter_mut().map(|bytes| bytes.as_mut_ptr().cast()).collect();
        self.params.kernelParams = pointers.as_mut_ptr();
        set(&self.params)
    }
}
