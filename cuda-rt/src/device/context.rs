//! A retained primary context, making it current, and its pool of events.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use cuda_sys::driver::{
    self as sys, CUcontext, CUdevice, CUevent, CUevent_flags, CUresult, CUstreamCaptureMode,
};

use super::reserve::StreamReserve;
use crate::cleanup::deferred;
use crate::error::log::Listener;
use crate::error::{Result, driver};
use crate::process::{self, Raw, lock};
use crate::stream::LiveStreams;
use crate::sync::{Mutex, Rank};

/// One entry, its ordinal, for each retain of ours.
static RETAINED: std::sync::Mutex<Vec<usize>> = std::sync::Mutex::new(Vec::new());

/// The contexts that we have retained, and some that have been released since.
static CONTEXTS: Mutex<Vec<Weak<Primary>>> = Mutex::new(Rank::Leaf, Vec::new());

/// Whether all work on our streams has ended, on every device. It does not block.
pub(crate) fn all_streams_are_idle() -> bool {
    let contexts = Vec::from_iter(CONTEXTS.lock().iter().filter_map(Weak::upgrade));
    contexts.iter().all(|context| context.streams.all().iter().all(|queue| queue.is_idle()))
}

/// Keeps a primary context alive. Clean-up that outlives the user's handles holds one of these.
#[derive(Clone, Debug)]
pub(crate) struct Context(Arc<Primary>);

/// Names one retain of a context, without keeping it.
#[derive(Debug)]
pub(crate) struct ContextId(Weak<Primary>);

#[derive(Debug)]
struct Primary {
    raw: Raw<CUcontext>,
    handle: CUdevice,
    ordinal: usize,
    /// Spare events: untimed, then timed.
    events: Mutex<[Vec<Raw<CUevent>>; 2]>,
    /// Never recorded, so a query of it or a wait for it reports only the context's health.
    probe: OnceLock<Raw<CUevent>>,
    healthy_until: Mutex<Option<Instant>>,
    reserve: Arc<StreamReserve>,
    streams: LiveStreams,
    #[cfg(feature = "partition")]
    green_contexts: crate::partition::GreenContexts,
    _log: Option<Arc<Listener>>,
}

/// Keeps this thread's calls from breaking another library's capture.
///
/// While any thread captures in global mode, as PyTorch does, the driver invalidates that capture
/// if a thread that is not relaxed queries, waits, allocates or frees.
#[must_use]
pub(crate) struct RelaxedCaptureMode {
    before: CUstreamCaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl RelaxedCaptureMode {
    const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    const UNCHANGED: Self = Self { before: Self::RELAXED, _this_thread: PhantomData };

    #[inline]
    pub(crate) fn enter() -> Self {
        let mut mode = Self::UNCHANGED;
        // SAFETY: the mode is writable. If this fails, so does the call that comes next.
        let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode.before) };
        mode
    }
}

impl Drop for RelaxedCaptureMode {
    #[inline]
    fn drop(&mut self) {
        if self.before != Self::RELAXED {
            // SAFETY: the mode is writable.
            let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.before) };
        }
    }
}

/// Proof that a context is current. Its drop puts back the context and the capture mode.
#[must_use]
pub(crate) struct ContextGuard {
    is_pushed: bool,
    _mode: RelaxedCaptureMode,
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        if self.is_pushed {
            // SAFETY: pops what `enter` pushed on this thread.
            let _ = unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}

impl Primary {
    #[inline]
    fn enter(&self, call: &'static str) -> Result<ContextGuard> {
        process::check(call)?;
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        unsafe { driver!(cuCtxGetCurrent(&mut current)) }?;
        let is_pushed = current != self.raw.get() && self.switch_from(current)?;
        Ok(ContextGuard { is_pushed, _mode: RelaxedCaptureMode::enter() })
    }

    /// A thread with no context keeps device 0's, which the runtime would give it too. Keeping
    /// another would change the device of its later runtime calls.
    fn switch_from(&self, current: CUcontext) -> Result<bool> {
        // SAFETY: we hold a retain on the context.
        unsafe {
            if current.is_null() && self.ordinal == 0 {
                driver!(cuCtxSetCurrent(self.raw.get())).map(|()| false)
            } else {
                driver!(cuCtxPushCurrent_v2(self.raw.get())).map(|()| true)
            }
        }
    }
}

impl Context {
    pub(super) fn retain(ordinal: usize, handle: CUdevice) -> Result<Self> {
        let mut retained = lock(&RETAINED);
        let log = Listener::shared();
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut raw, handle)) }?;
        retained.push(ordinal);
        let primary = Arc::new(Primary {
            raw: Raw::new(raw),
            handle,
            ordinal,
            events: Mutex::new(Rank::Leaf, Default::default()),
            probe: OnceLock::new(),
            healthy_until: Mutex::new(Rank::Leaf, None),
            reserve: Arc::new(StreamReserve::primary()),
            streams: LiveStreams::new(),
            #[cfg(feature = "partition")]
            green_contexts: Default::default(),
            _log: log,
        });
        let mut contexts = CONTEXTS.lock();
        contexts.retain(|context| context.strong_count() > 0);
        contexts.push(Arc::downgrade(&primary));
        Ok(Self(primary))
    }

    /// Makes the context current, and the thread's capture mode relaxed, until the result is
    /// dropped. It is refused after a fork and inside a stream callback.
    #[inline]
    pub(crate) fn enter(&self, call: &'static str) -> Result<ContextGuard> {
        self.0.enter(call)
    }

    /// A cheaper [`Self::enter`], if the context is current already. It leaves the capture mode
    /// alone, so it serves only for launches, replays, and recording or waiting for events on a
    /// stream.
    #[inline]
    pub(crate) fn enter_to_launch(&self) -> Option<ContextGuard> {
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        let is_current = process::may_call()
            && unsafe { sys::cuCtxGetCurrent(&mut current) } == CUresult::CUDA_SUCCESS
            && current == self.raw();
        is_current
            .then_some(ContextGuard { is_pushed: false, _mode: RelaxedCaptureMode::UNCHANGED })
    }

    #[inline]
    pub(crate) fn raw(&self) -> CUcontext {
        self.0.raw.get()
    }

    pub(crate) fn handle(&self) -> CUdevice {
        self.0.handle
    }

    #[inline]
    pub(crate) fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    pub(crate) fn id(&self) -> ContextId {
        ContextId(Arc::downgrade(&self.0))
    }

    pub(crate) fn reserve(&self) -> &Arc<StreamReserve> {
        &self.0.reserve
    }

    pub(crate) fn streams(&self) -> &LiveStreams {
        &self.0.streams
    }

    #[cfg(feature = "partition")]
    pub(crate) fn green_contexts(&self) -> &crate::partition::GreenContexts {
        &self.0.green_contexts
    }

    /// The context must be current.
    fn probe(&self) -> Result<CUevent> {
        if let Some(probe) = self.0.probe.get() {
            return Ok(probe.get());
        }
        let new = create_event(false)?;
        let probe = *self.0.probe.get_or_init(|| new);
        if probe != new {
            self.return_event(new, false);
        }
        Ok(probe.get())
    }

    /// Fails if the device has faulted. It does not block.
    pub(crate) fn health(&self, call: &'static str) -> Result<()> {
        let _current = self.enter(call)?;
        // SAFETY: the event lives as long as the context.
        unsafe { driver!(cuEventQuery(self.probe()?)) }
    }

    /// Asks for [`Self::health`], and reuses a good answer for a millisecond, so that a thousand
    /// futures do not ask a thousand times.
    pub(crate) fn was_just_healthy(&self) -> bool {
        let now = Instant::now();
        if self.0.healthy_until.lock().is_some_and(|until| now < until) {
            return true;
        }
        let is_healthy = self.health("Completion::poll").is_ok();
        *self.0.healthy_until.lock() = is_healthy.then(|| now + Duration::from_millis(1));
        is_healthy
    }

    /// Prints what finished kernels have printed. The driver does so in any call that synchronises,
    /// but not in a query. It does not block.
    pub(crate) fn flush_printf(&self) {
        if let Ok(_current) = self.enter("printf") {
            // SAFETY: the event lives as long as the context.
            let _ = self.probe().and_then(|probe| unsafe { driver!(cuEventSynchronize(probe)) });
        }
    }

    /// The context must be current.
    pub(super) fn take_event(&self, is_timed: bool) -> Result<Raw<CUevent>> {
        let spare = self.0.events.lock()[usize::from(is_timed)].pop();
        spare.map_or_else(|| create_event(is_timed), Ok)
    }

    /// A pending event may be reused: waits already queued keep the record that they saw.
    pub(super) fn return_event(&self, event: Raw<CUevent>, is_timed: bool) {
        if !process::forked() {
            self.0.events.lock()[usize::from(is_timed)].push(event);
        }
    }

    /// Runs a destroying call that does not block, as soon as this thread may call CUDA.
    pub(crate) fn destroy(&self, destroy: impl FnOnce() -> Result<()> + Send + 'static) {
        if process::in_callback() {
            let context = self.clone();
            deferred::retry(move || context.destroy(destroy));
        } else if let Ok(_current) = self.enter("drop") {
            let _ = destroy();
        }
    }

    /// Runs a call that frees about `bytes` and waits for the whole device, once nothing can keep
    /// that wait from ending.
    pub(crate) fn free(&self, bytes: usize, free: impl FnOnce() -> Result<()> + Send + 'static) {
        let context = self.clone();
        deferred::free_when_unblocked(bytes, move || context.destroy(free));
    }
}

impl ContextId {
    /// False once the device has been closed, even if it is open again.
    pub(crate) fn is(&self, context: &Context) -> bool {
        std::ptr::eq(self.0.as_ptr(), Arc::as_ptr(&context.0))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.strong_count() > 0
    }
}

fn create_event(is_timed: bool) -> Result<Raw<CUevent>> {
    let flags = if is_timed {
        CUevent_flags::CU_EVENT_DEFAULT
    } else {
        CUevent_flags::CU_EVENT_DISABLE_TIMING
    };
    let mut event = null_mut();
    // SAFETY: `event` is writable.
    unsafe { driver!(cuEventCreate(&mut event, flags.0 as _)) }?;
    Ok(Raw::new(event))
}

impl Drop for Primary {
    fn drop(&mut self) {
        if !process::may_call() {
            return;
        }
        let mut is_dead = false;
        if let Ok(_current) = self.enter("drop") {
            // Every call fails on a dead context.
            match create_event(false) {
                Ok(event) => self.events.get_mut()[0].push(event),
                Err(error) => is_dead = error.is_fatal(),
            }
            let spare = std::mem::take(self.events.get_mut());
            for event in spare.into_iter().flatten().chain(self.probe.take()) {
                // SAFETY: nothing else refers to a spare event.
                let _ = unsafe { driver!(cuEventDestroy_v2(event.get())) };
            }
            self.reserve.clear();
            #[cfg(feature = "partition")]
            // SAFETY: each stream and graph held this context.
            unsafe {
                self.green_contexts.destroy_all();
            }
        }
        let mut retained = lock(&RETAINED);
        // A CUDA 13.2 driver can hang for ever in releasing a context that died with callbacks queued.
        if !is_dead {
            // SAFETY: balances the retain in `Context::retain`.
            let _ = unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.handle)) };
        }
        if let Some(at) = retained.iter().position(|&ordinal| ordinal == self.ordinal) {
            retained.swap_remove(at);
        }
    }
}

/// Runs `reset` if we hold no retain on the device, and takes none meanwhile.
pub(super) fn while_released<T>(ordinal: usize, reset: impl FnOnce() -> T) -> Option<T> {
    let retained = lock(&RETAINED);
    (!retained.contains(&ordinal)).then(reset)
}
