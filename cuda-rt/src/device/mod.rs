//! Devices, and the life of their primary contexts.

pub(crate) mod chores;
mod context;
mod fence;
mod hold;
pub(crate) mod obstacle;
mod properties;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

pub(crate) use chores::Owner;
pub(crate) use context::{Context, Current};
use cuda_sys::driver::{CUcontext, CUdevice};
pub(crate) use fence::Fence;
pub(crate) use hold::{Hold, Holds};
pub(crate) use obstacle::while_drainable;
use properties::Identity;
pub use properties::{DeviceAttribute, MemoryInfo};

use crate::error::{Error, ErrorKind, Result, driver};
use crate::process::{self, lock};

/// A GPU, used through its primary context: the one that the CUDA runtime and PyTorch use too.
///
/// Clones are cheap, and every handle made from a device keeps it open. Opening the first takes
/// most of a second, and dropping the last waits for our queued work and frees our caches, so keep
/// one for as long as you use the GPU.
///
/// ```no_run
/// let device = cuda_rt::Device::new(0)?;
/// println!("{}: {} bytes free", device.name(), device.memory()?.free);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "CUdevice", alias = "CUcontext")]
pub struct Device(Arc<Shared>);

struct Shared {
    context: Context,
    identity: Identity,
    caches: [OnceLock<Box<dyn Any + Send + Sync>>; Slot::MemOps as usize + 1],
}

/// How long the last drop, and a reset, wait for callbacks and signal waits, which may never pass.
const DROP_PATIENCE: Duration = Duration::from_millis(200);
const RESET_PATIENCE: Duration = Duration::from_secs(10);

/// Where each [`PerDevice`] type is kept.
pub(crate) enum Slot {
    Pool,
    Pinned,
    Staging,
    Words,
    Setter,
    MemOps,
}

/// State that another module keeps for each device, made on first use. It must hold no `Device`.
pub(crate) trait PerDevice: Any + Send + Sync + Sized {
    const SLOT: Slot;

    fn new(device: &Device) -> Result<Self>;
}

fn init(call: &'static str) -> Result<()> {
    process::check(call)?;
    process::watch_forks();
    // SAFETY: it takes no pointer, and may be called again.
    unsafe { driver!(cuInit(0)) }
}

fn count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    unsafe { driver!(cuDeviceGetCount(&mut count)) }?;
    Ok(usize::try_from(count).unwrap_or(0))
}

fn handle(call: &'static str, ordinal: usize) -> Result<CUdevice> {
    init(call)?;
    let count = count()?;
    if ordinal >= count {
        let why = format!("there is no device {ordinal}; this process sees {count}");
        return Err(Error::new(ErrorKind::NoDevice, call, why));
    }
    let mut handle = 0;
    // SAFETY: `handle` is writable.
    unsafe { driver!(cuDeviceGet(&mut handle, ordinal as _)) }?;
    Ok(handle)
}

/// Runs `reset` while none of our handles on the device exists, or refuses.
pub(crate) fn while_unused<T>(
    ordinal: usize,
    call: &'static str,
    reset: impl FnOnce() -> Result<T>,
) -> Result<T> {
    process::check(call)?;
    chores::finish(ordinal, RESET_PATIENCE);
    context::while_released(ordinal, reset).unwrap_or_else(|| {
        let why = format!("handles on device {ordinal} are alive; drop them all before a reset");
        Err(Error::new(ErrorKind::InUse, call, why))
    })
}

impl Device {
    /// How many devices this process can see. A driver with none gives 0; no driver is an error.
    #[doc(alias = "cuDeviceGetCount", alias = "cuInit")]
    pub fn count() -> Result<usize> {
        match init("Device::count") {
            Err(error) if error.is(cuda_sys::driver::CUresult::CUDA_ERROR_NO_DEVICE) => Ok(0),
            started => started.and_then(|()| count()),
        }
    }

    /// Opens a device by its ordinal, counted from 0.
    #[doc(alias = "cuDeviceGet", alias = "cuDevicePrimaryCtxRetain")]
    pub fn new(ordinal: usize) -> Result<Self> {
        static OPEN: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());
        let handle = handle("Device::new", ordinal)?;
        let mut open = lock(&OPEN);
        if open.len() <= ordinal {
            open.resize(ordinal + 1, Weak::new());
        }
        if let Some(shared) = open[ordinal].upgrade() {
            return Ok(Self(shared));
        }
        let identity = Identity::read(handle)?;
        let context = Context::retain(ordinal, handle)?;
        let shared = Arc::new(Shared { context, identity, caches: Default::default() });
        open[ordinal] = Arc::downgrade(&shared);
        Ok(Self(shared))
    }

    /// Destroys everything that the process has on a device. It does not mend a dead context.
    ///
    /// Fails with [`ErrorKind::InUse`] while any handle of this crate on that device lives.
    ///
    /// # Safety
    /// No other library may use the memory or handles that it had on the device again.
    #[doc(alias = "cuDevicePrimaryCtxReset")]
    pub unsafe fn reset(ordinal: usize) -> Result<()> {
        let handle = handle("Device::reset", ordinal)?;
        // SAFETY: we have nothing on the device, and the caller vouches for the others.
        while_unused(ordinal, "Device::reset", || unsafe {
            driver!(cuDevicePrimaryCtxReset_v2(handle))
        })
    }

    /// The number that [`Device::new`] took.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    /// Waits for all work on the device, other libraries' included.
    #[doc(alias = "cuCtxSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        self.drain("Device::synchronize", || unsafe { driver!(cuCtxSynchronize()) })?;
        chores::run();
        Ok(())
    }

    /// The primary context, valid while the device is open.
    pub fn as_raw(&self) -> CUcontext {
        self.context().raw()
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    /// Makes a call that waits for the whole device.
    pub(crate) fn drain(
        &self,
        call: &'static str,
        drain: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _current = self.context().enter(call)?;
        while_drainable(self.ordinal(), call, drain)
    }

    #[inline]
    pub(crate) fn cache<T: PerDevice>(&self) -> Result<&T> {
        let slot = &self.0.caches[T::SLOT as usize];
        if slot.get().is_none() {
            // If another thread wins the race, ours is dropped.
            let _ = slot.set(Box::new(T::new(self)?));
        }
        let cache = slot.get().and_then(|cache| cache.downcast_ref());
        cache.ok_or_else(|| Error::new(ErrorKind::Other, "Device", "two caches share a slot"))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let caches = std::mem::take(&mut self.caches);
        if process::forked() {
            return std::mem::forget(caches);
        }
        drop(caches);
        if process::in_callback() {
            let context = self.context.clone();
            chores::retry(move || drop(context));
        }
        chores::finish(self.context.ordinal(), DROP_PATIENCE);
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("ordinal", &self.ordinal())
            .field("name", &self.name())
            .finish()
    }
}

static_assertions::assert_impl_all!(Device: Send, Sync);
