//! cuBLAS's handles, which are reused until their device is closed.
//!
//! Destroying a handle synchronises the device, which would break any capture of another library.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::cublas::{self as sys, cublasHandle_t, cublasPointerMode_t as PointerMode};
use cuda_sys::cublaslt::cublasLtHandle_t;

use crate::base::error::Result;
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Local};
use crate::driver::Context;
use crate::features::library::{self, Binding, library};
use crate::track::blocker::DeviceWait;
use crate::track::deferred;

/// A device's handles that are not in use.
struct Spares {
    handles: Mutex<Vec<Raw<cublasHandle_t>>>,
    context: Context,
}

impl Local for Arc<Spares> {
    fn new(device: &Device) -> Result<Self> {
        let handles = Mutex::new(Rank::Leaf, Vec::new());
        Ok(Arc::new(Spares { handles, context: device.context().clone() }))
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        for raw in self.handles.get_mut().drain(..) {
            // SAFETY: the list owned the handle.
            unsafe { destroy(&self.context, raw) };
        }
    }
}

/// A handle that is in use. Dropping it makes it a spare.
pub(super) struct Handle {
    raw: Raw<cublasHandle_t>,
    spares: Arc<Spares>,
}

impl Handle {
    /// Takes a spare handle. If there is none it makes one, which waits for the device.
    pub(super) fn take(device: &Device, call: &'static str) -> Result<Self> {
        let spares = device.local::<Arc<Spares>>()?.clone();
        let spare = spares.handles.lock().pop();
        if let Some(raw) = spare {
            return Ok(Self { raw, spares });
        }
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        let create = || unsafe { library!(cublasCreate_v2(&mut raw)) };
        library::set_up(device, call, DeviceWait::Load, create)?;
        Ok(Self { raw: Raw::new(raw), spares })
    }

    pub(super) fn as_lt(&self) -> cublasLtHandle_t {
        self.raw.get().cast()
    }

    /// Prepares for one call. Without our workspace, cuBLAS would add allocations to a graph.
    ///
    /// # Safety
    /// The workspace is ordered for work on the stream. Until that call ends, other threads use the
    /// handle only through [`Self::as_lt`].
    pub(super) unsafe fn bind(
        &self,
        binding: Binding,
        mode: PointerMode,
    ) -> Result<cublasHandle_t> {
        let raw = self.raw.get();
        // SAFETY: the caller's promise. Setting the stream resets the workspace, so that comes first.
        unsafe {
            library!(cublasSetStream_v2(raw, binding.stream))?;
            library!(cublasSetWorkspace_v2(raw, binding.workspace as _, binding.workspace_bytes))?;
            library!(cublasSetPointerMode_v2(raw, mode))?;
        }
        Ok(raw)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if process::forked() {
            return;
        }
        if std::thread::panicking() {
            // A borrower may not have put its settings back.
            // SAFETY: `self` owns the handle.
            unsafe { destroy(&self.spares.context, self.raw) };
        } else {
            self.spares.handles.lock().push(self.raw);
        }
    }
}

/// # Safety
/// Nothing else uses or destroys the handle.
unsafe fn destroy(context: &Context, raw: Raw<cublasHandle_t>) {
    // SAFETY: the caller's promise. Graphs use our workspaces and not the handle's, and the call waits
    // for all other work.
    let destroy = move || unsafe { library!(cublasDestroy_v2(raw.get())) };
    deferred::free_when_idle(context, 0, destroy);
}
