//! Devices, what other modules keep for each, and the resources that belong to one.

mod borrowers;
mod captured;
mod holders;
mod local;
mod peers;
mod profiler;
mod properties;
mod reclaim;
mod resource;
mod version;
mod waits;
mod watched;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

pub(crate) use captured::BufferState;
use cuda_sys::driver::{CUcontext, CUdevice};
use holders::Allocations;
pub use holders::MemoryHolder;
use local::Locals;
pub(crate) use local::{Local, PooledMemory};
pub(crate) use peers::{can_reach, check_reach};
use properties::Identity;
pub use properties::{DeviceAttribute, MemoryInfo, PeerAttribute};
pub(crate) use reclaim::{WhenHeld, with_reclaim};
pub(crate) use resource::{
    Backing, KeptUse, MOST_RANGES, Resource, ResourceKind, StaysMapped, Touch, Use, merge_uses,
};
use rustc_hash::{FxBuildHasher, FxHashMap};
pub(crate) use version::Version;
pub(crate) use waits::{Waited, synchronize};
pub(crate) use watched::{PADDING, QuietSince, Watched};

use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::source_line::SourceLine;
use crate::base::sync::{Mutex, Rank};
use crate::base::time::LONG_PATIENCE;
use crate::base::{modes, process};
use crate::driver::{Context, ContextId, while_released};
use crate::trace;
use crate::track::QueueHandle;
use crate::track::deferred::{self, When, defer};
use crate::track::taint::WaitTaints;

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
pub struct Device {
    /// A copy of the context's, so that comparing two handles follows no pointer.
    ordinal: usize,
    counter: Arc<Counter>,
}

/// Counts some of a device's handles. Each buffer holds one, so with a single count, threads that
/// allocate would all write one cache line.
#[repr(align(128))]
struct Counter(Arc<Shared>);

/// The open devices, by ordinal.
static OPEN: Mutex<FxHashMap<usize, Weak<Shared>>> =
    Mutex::new(Rank::Leaf, FxHashMap::with_hasher(FxBuildHasher));

struct Shared {
    context: Context,
    identity: Identity,
    locals: Locals,
    /// See [`Device::internal_queue`].
    internal_queue: QueueHandle,
    /// The contexts whose kernels may use this device's memory.
    peers: Mutex<Vec<ContextId>>,
    taints: WaitTaints,
    allocations: Allocations,
    /// Dropped last.
    _closer: Closer,
}

/// Finishes the device's clean-up when the last handle has gone.
struct Closer(Context);

impl Drop for Closer {
    fn drop(&mut self) {
        if process::in_callback() {
            let closer = Self(self.0.clone());
            defer(When::Soon, move || drop(closer));
        } else if !process::forked() {
            deferred::close_device(self.0.ordinal());
            trace::close_device(self.0.ordinal());
        }
    }
}

fn init(call: &'static str) -> Result<()> {
    process::check(call)?;
    process::watch_forks();
    modes::read_environment();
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
    deferred::finish(None, LONG_PATIENCE);
    while_released(ordinal, reset).unwrap_or_else(|| {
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
    /// [`Io`](ErrorKind::Io) if `CUDA_RT_TRACE` names a file that cannot be written.
    #[doc(alias = "cuDeviceGet", alias = "cuDevicePrimaryCtxRetain")]
    pub fn new(ordinal: usize) -> Result<Self> {
        const CALL: &str = "Device::new";
        let handle = handle(CALL, ordinal)?;
        trace::start_from_environment()?;
        if let Some(device) = Self::if_open(ordinal) {
            return Ok(device);
        }
        // Opening is slow, so no lock is held, and another thread may open the same device meanwhile.
        let identity = Identity::read(handle)?;
        let context = Context::retain(ordinal, handle)?;
        let internal_queue = QueueHandle::create(&context, None, CALL, 0)?;
        let mut open = OPEN.lock();
        if let Some(shared) = open.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(Self::from_shared(shared));
        }
        let shared = Arc::new(Shared {
            identity,
            locals: Locals::default(),
            internal_queue,
            peers: Mutex::new(Rank::Leaf, Vec::new()),
            taints: WaitTaints::new(),
            allocations: Allocations::new(),
            _closer: Closer(context.clone()),
            context,
        });
        open.insert(ordinal, Arc::downgrade(&shared));
        Ok(Self::from_shared(shared))
    }

    fn from_shared(shared: Arc<Shared>) -> Self {
        Self { ordinal: shared.context.ordinal(), counter: Arc::new(Counter(shared)) }
    }

    /// A handle whose clones have a count of their own. See [`Counter`].
    pub(crate) fn counted_apart(&self) -> Self {
        Self::from_shared(self.counter.0.clone())
    }

    #[inline]
    fn shared(&self) -> &Shared {
        &self.counter.0
    }

    fn if_open(ordinal: usize) -> Option<Self> {
        OPEN.lock().get(&ordinal).and_then(Weak::upgrade).map(Self::from_shared)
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
    #[inline]
    pub fn ordinal(&self) -> usize {
        self.ordinal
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
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        const CALL: &str = "Device::synchronize";
        let _line = SourceLine::enter();
        synchronize(self.ordinal(), CALL, || {
            let _current = self.context().enter(CALL)?;
            // SAFETY: it takes no argument.
            unsafe { driver!(cuCtxSynchronize()) }
        })
    }

    /// The taints of all work on the device.
    pub(crate) fn taints(&self) -> &WaitTaints {
        &self.shared().taints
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
        &self.shared().context
    }

    /// A stream that is never held or captured, for work that belongs to none of the user's: late
    /// frees, a signal's first value, and what a capture needs for real.
    pub(crate) fn internal_queue(&self) -> &QueueHandle {
        &self.shared().internal_queue
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        // While a handle lives, opening its device again gives the same state.
        self.ordinal == other.ordinal
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.ordinal().hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("ordinal", &self.ordinal())
            .field("name", &self.name())
            .finish()
    }
}

static_assertions::assert_impl_all!(Device: Send, Sync);
