//! The handles of cuBLAS, cuDNN, cuSOLVER and cuSPARSE, which are reused until their device is closed.
//!
//! Making a handle waits for the device. Destroying one synchronises the device, which would break any
//! capture of another library, and frees memory that a graph may still use.

use std::ptr::null_mut;
use std::sync::Arc;

use crate::base::error::Result;
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Local};
use crate::driver::Context;
use crate::track::blocker::DeviceWait;
use crate::track::deferred;

/// The C struct that a library's handle points to.
pub(crate) trait Object: Sized + 'static {
    /// Whether captured work may use device memory that belongs to the handle.
    const IS_USED_BY_GRAPHS: bool;

    /// Makes a handle in the current context.
    fn create(raw: &mut *mut Self) -> Result<()>;

    /// # Safety
    /// The handle is live, and nothing uses it afterwards.
    unsafe fn destroy(raw: *mut Self) -> Result<()>;
}

/// A device's handles that are not in use.
struct Spares<T: Object> {
    ready: Mutex<Vec<Raw<*mut T>>>,
    /// Handles with unknown settings, which are only kept for the graphs that may use them.
    retired: Mutex<Vec<Raw<*mut T>>>,
    context: Context,
}

impl<T: Object> Spares<T> {
    /// # Safety
    /// Nothing else uses or destroys the handle, and no graph needs it.
    unsafe fn destroy(&self, raw: Raw<*mut T>) {
        // SAFETY: the caller's promise, and the device has ended the handle's work by then.
        deferred::free_when_idle(&self.context, 0, move || unsafe { T::destroy(raw.get()) });
    }
}

impl<T: Object> Local for Arc<Spares<T>> {
    fn new(device: &Device) -> Result<Self> {
        Ok(Arc::new(Spares {
            ready: Mutex::new(Rank::Leaf, Vec::new()),
            retired: Mutex::new(Rank::Leaf, Vec::new()),
            context: device.context().clone(),
        }))
    }
}

impl<T: Object> Drop for Spares<T> {
    fn drop(&mut self) {
        let mut handles = std::mem::take(self.ready.get_mut());
        handles.append(self.retired.get_mut());
        for raw in handles {
            // SAFETY: the lists owned the handle. The device is closing, so it has no graphs.
            unsafe { self.destroy(raw) };
        }
    }
}

/// A handle that is in use. Dropping it makes it a spare.
pub(crate) struct Handle<T: Object> {
    raw: Raw<*mut T>,
    spares: Arc<Spares<T>>,
}

impl<T: Object> Handle<T> {
    /// Takes a spare handle. If there is none it makes one, which waits for the device.
    pub(crate) fn take(device: &Device, call: &'static str) -> Result<Self> {
        let spares = device.local::<Arc<Spares<T>>>()?.clone();
        let spare = spares.ready.lock().pop();
        if let Some(raw) = spare {
            return Ok(Self { raw, spares });
        }
        let mut raw = null_mut();
        super::set_up(device, call, DeviceWait::Load, || T::create(&mut raw))?;
        Ok(Self { raw: Raw::new(raw), spares })
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut T {
        self.raw.get()
    }
}

impl<T: Object> Drop for Handle<T> {
    fn drop(&mut self) {
        if process::forked() {
            return;
        }
        // After a panic the handle is not reused: a borrower may not have put its settings back.
        if !std::thread::panicking() {
            self.spares.ready.lock().push(self.raw);
        } else if T::IS_USED_BY_GRAPHS {
            self.spares.retired.lock().push(self.raw);
        } else {
            // SAFETY: `self` owns the handle, and graphs do not use it.
            unsafe { self.spares.destroy(self.raw) };
        }
    }
}
