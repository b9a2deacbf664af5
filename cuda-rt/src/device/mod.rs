//! Devices, and the life of their primary contexts.

mod context;
mod event;
mod green;
mod l2;
mod profiler;
mod properties;
mod reserve;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

pub(crate) use context::{
    Context, ContextGuard, ContextId, RelaxedCaptureMode, all_streams_are_idle,
};
use cuda_sys::driver::{CUcontext, CUdevice};
pub(crate) use event::RawEvent;
pub(crate) use green::Green;
use properties::Identity;
pub use properties::{DeviceAttribute, MemoryInfo, PeerAttribute};
pub(crate) use reserve::{Slots, StreamReserve};

use crate::cleanup::blocker;
use crate::cleanup::deferred::{self, Collect};
use crate::copy::StagingPool;
use crate::error::{Error, ErrorKind, Result, driver};
use crate::graph::{ConditionSetter, NodeTable};
use crate::memory::{PinnedPool, Pool, with_reclaim};
use crate::process::{self, lock};
use crate::signal::{MissingMemOps, WordPool};
use crate::stream::{QueueHandle, Stream};
use crate::taint::WaitTaints;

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

/// The open devices, by ordinal.
static OPEN: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

struct Shared {
    context: Context,
    identity: Identity,
    parts: Parts,
    taints: WaitTaints,
    /// Dropped last.
    _closer: Closer,
}

/// What other modules keep for each device. None of it holds a `Device`.
pub(crate) struct Parts {
    pub(crate) pool: OnceLock<Arc<Pool>>,
    pub(crate) pinned: Arc<PinnedPool>,
    pub(crate) staging: Arc<StagingPool>,
    pub(crate) words: WordPool,
    pub(crate) missing_mem_ops: OnceLock<MissingMemOps>,
    pub(crate) condition_setter: OnceLock<ConditionSetter>,
    #[cfg(feature = "scatter")]
    pub(crate) tile_copier: OnceLock<crate::scatter::TileCopier>,
    pub(crate) node_table: Arc<NodeTable>,
    #[cfg(feature = "cublas")]
    pub(crate) blas: OnceLock<Arc<crate::cublas::Shared>>,
    /// See [`Device::internal_stream`].
    pub(crate) internal_stream: QueueHandle,
}

/// Finishes the device's clean-up when the last handle has gone.
struct Closer(Context);

impl Drop for Closer {
    fn drop(&mut self) {
        if process::in_callback() {
            let closer = Self(self.0.clone());
            deferred::retry(move || drop(closer));
        } else if !process::forked() {
            deferred::close_device(self.0.ordinal());
        }
    }
}

/// How long a reset waits for callbacks and signal waits, which may never pass.
const RESET_PATIENCE: Duration = Duration::from_secs(10);

/// The value of `cell`, made by `make` if there is none. If another thread wins the race to set it,
/// ours is dropped.
#[inline]
pub(crate) fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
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
    deferred::finish(None, RESET_PATIENCE);
    context::while_released(ordinal, reset).unwrap_or_else(|| {
        let why = format!("handles on device {ordinal} are alive; drop them all before a reset");
        Err(Error::new(ErrorKind::InUse, call, why))
    })
}

impl Device {
    /// How many devices this process can see. A driver with none gives 0.
    ///
    /// # Errors
    /// [`LibraryNotFound`](ErrorKind::LibraryNotFound) with no driver, and
    /// [`NoDevice`](ErrorKind::NoDevice) with one that does not match the kernel module.
    #[doc(alias = "cuDeviceGetCount", alias = "cuInit")]
    pub fn count() -> Result<usize> {
        match init("Device::count") {
            Err(error) if error.is(cuda_sys::driver::CUresult::CUDA_ERROR_NO_DEVICE) => Ok(0),
            started => started.and_then(|()| count()),
        }
    }

    /// Opens a device by its ordinal, counted from 0.
    ///
    /// # Errors
    /// [`LibraryNotFound`](ErrorKind::LibraryNotFound) with no driver,
    /// [`NoDevice`](ErrorKind::NoDevice) with no device of that ordinal, and
    /// [`InUse`](ErrorKind::InUse) if another process has it for itself.
    #[doc(alias = "cuDeviceGet", alias = "cuDevicePrimaryCtxRetain")]
    pub fn new(ordinal: usize) -> Result<Self> {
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
        let parts = Parts {
            pool: OnceLock::new(),
            pinned: Arc::new(PinnedPool::new()),
            staging: Arc::new(StagingPool::new()),
            words: WordPool::new(),
            missing_mem_ops: OnceLock::new(),
            condition_setter: OnceLock::new(),
            #[cfg(feature = "scatter")]
            tile_copier: OnceLock::new(),
            node_table: Arc::new(NodeTable::new()),
            #[cfg(feature = "cublas")]
            blas: OnceLock::new(),
            internal_stream: QueueHandle::create(&context, "Device::new", 0)?,
        };
        let closer = Closer(context.clone());
        let taints = WaitTaints::new();
        let shared = Arc::new(Shared { context, identity, parts, taints, _closer: closer });
        open[ordinal] = Arc::downgrade(&shared);
        Ok(Self(shared))
    }

    /// Destroys everything that the process has on a device. It does not mend a dead context.
    ///
    /// # Errors
    /// [`InUse`](ErrorKind::InUse) while any handle of this crate on that device lives, and those
    /// of [`Device::new`].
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
    ///
    /// CUDA invalidates any capture that is open meanwhile. It is refused during ours, but another
    /// library's cannot be seen, so beside those wait for streams or events instead.
    ///
    /// # Errors
    /// [`Capture`](ErrorKind::Capture) during a capture of ours on the device, and
    /// [`WouldDeadlock`](ErrorKind::WouldDeadlock) behind a gate of this thread.
    #[doc(alias = "cuCtxSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        const CALL: &str = "Device::synchronize";
        synchronize(self.ordinal(), CALL, || {
            let _current = self.context().enter(CALL)?;
            // SAFETY: it takes no argument.
            unsafe { driver!(cuCtxSynchronize()) }
        })?;
        self.enforce_retained_limit();
        Ok(())
    }

    /// The taints of all work on the device.
    pub(crate) fn taints(&self) -> &WaitTaints {
        &self.0.taints
    }

    /// Calls `work` with the device's primary context current, for a library or a raw call that
    /// takes no stream. Another context that was current is put back, also after a panic.
    ///
    /// ```no_run
    /// # let device = cuda_rt::Device::new(0)?;
    /// let mut flags = 0;
    /// // SAFETY: `flags` is writable.
    /// device.with_context(|| unsafe { cuda_rt::sys::driver::cuCtxGetFlags(&mut flags) })?.result()?;
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// After a fork, and inside a stream callback. `work` is not called then.
    #[doc(alias = "cuCtxPushCurrent", alias = "cuCtxSetCurrent", alias = "bind_to_thread")]
    pub fn with_context<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        let _current = self.context().enter("Device::with_context")?;
        Ok(work())
    }

    /// The primary context, valid while the device is open.
    pub fn as_raw(&self) -> CUcontext {
        self.context().raw()
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    #[inline]
    pub(crate) fn parts(&self) -> &Parts {
        &self.0.parts
    }

    /// A stream that is never held or captured, for work that belongs to none of the user's: late
    /// frees, a signal's first value, and what a capture needs for real.
    pub(crate) fn internal_stream(&self) -> Stream {
        Stream::from_queue(self, self.parts().internal_stream.clone())
    }

    /// Changes a setting of the context. See [`reconfigure`].
    pub(crate) fn reconfigure(
        &self,
        call: &'static str,
        change: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let _current = self.context().enter(call)?;
        with_reclaim(self, 0, || reconfigure(self.ordinal(), call, &change))
    }
}

/// Makes a call that changes a setting of a device, for which the driver waits for all its work.
pub(crate) fn reconfigure(
    ordinal: usize,
    call: &'static str,
    change: impl FnOnce() -> Result<()>,
) -> Result<()> {
    blocker::check_device_wait(ordinal, call)?;
    blocker::without_captures(ordinal, call, || blocker::with_device_stalled(ordinal, call, change))
}

/// Makes a call that waits for all work on a device, and notes on each timeline that it has ended.
pub(crate) fn synchronize(
    ordinal: usize,
    call: &'static str,
    wait: impl FnOnce() -> Result<()>,
) -> Result<()> {
    blocker::check_device_wait(ordinal, call)?;
    let device = lock(&OPEN).get(ordinal).and_then(Weak::upgrade);
    let taints = device.as_ref().map(|device| device.taints.for_this_thread()).unwrap_or_default();
    let queues = device.map_or_else(Vec::new, |device| device.context.streams().all());
    let mut ends = Vec::new();
    for queue in queues {
        if let Ok(guard) = queue.lock(call) {
            // It may follow a gate on another device.
            guard.gates().check(call)?;
            ends.push(guard.position());
        }
    }
    // Most of the waiting is done first, while other threads can still capture and make gates.
    ends.iter().for_each(|end| _ = end.wait(call));
    blocker::without_captures(ordinal, call, wait)?;
    ends.iter().for_each(|end| end.timeline.complete(end.stamp));
    deferred::collect(Collect::All);
    taints.check()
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
