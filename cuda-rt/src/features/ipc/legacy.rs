//! Memory that another program shares with `cudaIpcGetMemHandle`.

use std::sync::Arc;

use cuda_sys::driver::{CUdeviceptr, CUipcMem_flags, CUipcMemHandle};

use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::device::{Device, Resource};
use crate::driver::Context;
use crate::memory::DeviceBuffer;
use crate::track::deferred;

const CALL: &str = "ipc::import_legacy";

/// An open handle. Whoever drops it has seen the last use of the memory end.
struct Opened {
    context: Context,
    address: CUdeviceptr,
}

impl Drop for Opened {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: this balances the opening.
        deferred::free_when_idle(&self.context, 0, move || unsafe {
            driver!(cuIpcCloseMemHandle(address))
        });
    }
}

/// Maps the whole allocation behind a `cudaIpcMemHandle_t`, which is how PyTorch and CuPy share
/// memory. Their tensors lie at an offset within it, so slice the result.
///
/// `handle` is the driver's 64 bytes, or the 66 that PyTorch's `_share_cuda_` gives.
///
/// # Errors
/// [`InvalidInput`](ErrorKind::InvalidInput) if `handle` has another form, and
/// [`Unsupported`](ErrorKind::Unsupported) if it is for one of PyTorch's expandable segments.
/// The driver's, if the handle is damaged, is this process's own, or is for a device out of reach.
///
/// # Safety
/// As for [`Handle::import_buffer`](super::Handle::import_buffer). Unlike there, the exporter must
/// also live and keep the memory until we have closed the handle. To be sure of that, drop the buffer
/// and call [`Device::synchronize`] while no gate, callback, signal wait or capture is open.
#[doc(alias = "cuIpcOpenMemHandle", alias = "cudaIpcOpenMemHandle")]
pub unsafe fn import_legacy(device: &Device, handle: &[u8]) -> Result<DeviceBuffer<u8>> {
    let handle = drivers_handle(handle)?;
    let _current = device.context().enter(CALL)?;
    deferred::limit_backlog();
    let handle = CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
    let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.0 as _;
    let mut address = 0;
    // SAFETY: the caller's promise, and `address` is writable.
    unsafe { driver!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
    let opened = Opened { context: device.context().clone(), address };
    let mut base = 0;
    let mut size = 0;
    // SAFETY: both outputs are writable.
    unsafe { driver!(cuMemGetAddressRange_v2(&mut base, &mut size, address)) }?;
    // CUDA does not promise that the mapping starts at the address.
    let bytes = size.saturating_sub(address.wrapping_sub(base) as usize);
    let resource = Arc::new(Resource::owning(device, bytes, opened));
    // SAFETY: the driver has mapped these bytes, and the resource keeps the handle open.
    Ok(unsafe { DeviceBuffer::new(resource, address, bytes) })
}

/// PyTorch 2.5 and later put two bytes first: their format's version, and a letter for the kind of
/// memory.
fn drivers_handle(bytes: &[u8]) -> Result<[u8; 64]> {
    if let Ok(handle) = bytes.try_into() {
        return Ok(handle);
    }
    let handle = match bytes {
        [_version, b'c', handle @ ..] => handle.try_into().ok(),
        [1..=9, b'e', ..] => {
            let why = "the handle is for one of PyTorch's expandable segments; start the exporter \
                       without `expandable_segments:True` in its allocator's settings";
            return Err(Error::new(ErrorKind::Unsupported, CALL, why));
        }
        _ => None,
    };
    handle.ok_or_else(|| {
        let len = bytes.len();
        let why =
            format!("these {len} bytes are neither a driver's handle of 64, nor PyTorch's of 66");
        Error::invalid(CALL, why)
    })
}
