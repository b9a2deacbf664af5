//! Memory that another program shares with `cudaIpcGetMemHandle`.

use std::sync::Arc;

use cuda_sys::driver::{CUdeviceptr, CUipcMem_flags, CUipcMemHandle};

use crate::cleanup::deferred;
use crate::device::{Context, Device};
use crate::error::{Result, driver};
use crate::memory::DeviceBuffer;
use crate::track::Resource;

/// Whoever drops it has seen the last use of the memory end.
struct Opened(Context, CUdeviceptr);

impl Drop for Opened {
    fn drop(&mut self) {
        let address = self.1;
        // SAFETY: this balances the opening.
        self.0.free(0, move || unsafe { driver!(cuIpcCloseMemHandle(address)) });
    }
}

/// Maps the whole allocation behind a `cudaIpcMemHandle_t`, which is how PyTorch and CuPy share
/// memory. Their tensors lie at an offset within it, so slice the result.
///
/// # Errors
/// The driver's, if the handle is damaged, is this process's own, or is for a device out of reach.
///
/// # Safety
/// As for [`Handle::import_buffer`](super::Handle::import_buffer). Unlike there, the exporter must
/// also live and keep the memory until we have closed the handle. To be sure of that, drop the buffer
/// and call [`Device::synchronize`] while no gate, callback, signal wait or capture is open.
#[doc(alias = "cuIpcOpenMemHandle", alias = "cudaIpcOpenMemHandle")]
pub unsafe fn import_legacy(device: &Device, handle: &[u8; 64]) -> Result<DeviceBuffer<u8>> {
    let _current = device.context().enter("ipc::import_legacy")?;
    deferred::limit_backlog();
    let handle = CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
    let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.0 as _;
    let (mut address, mut base, mut size) = (0, 0, 0);
    // SAFETY: the caller's promise, and `address` is writable.
    unsafe { driver!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
    let opened = Opened(device.context().clone(), address);
    // SAFETY: both outputs are writable.
    unsafe { driver!(cuMemGetAddressRange_v2(&mut base, &mut size, address)) }?;
    // CUDA does not promise that the mapping starts at the address.
    let bytes = size.saturating_sub(address.wrapping_sub(base) as usize);
    Ok(DeviceBuffer::new(Arc::new(Resource::owning(device, bytes, opened)), address, bytes))
}
