//! A retained primary context, making it current, and the events and streams that it keeps for reuse.

use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use cuda_sys::driver::{self as sys, CUcontext, CUdevice, CUevent, CUevent_flags, CUresult};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Green, StreamSource};
use crate::base::error::log::Listener;
use crate::base::error::{Result, driver};
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::base::thread::RelaxedCaptureMode;
use crate::base::{later, time};

/// What we are doing with each device's primary context, by its ordinal.
static CLAIMS: Mutex<FxHashMap<usize, Claims>> =
    Mutex::new(Rank::Leaf, FxHashMap::with_hasher(FxBuildHasher));

#[derive(Default)]
struct Claims {
    retains: usize,
    is_being_reset: bool,
}

/// Counts a retain in [`CLAIMS`], and so keeps resets away.
#[derive(Debug)]
struct RetainClaim(usize);

impl RetainClaim {
    /// Waits for a reset that is under way.
    fn new(ordinal: usize) -> Self {
        time::poll_for_ever(|_| {
            let mut all = CLAIMS.lock();
            let claims = all.entry(ordinal).or_default();
            if claims.is_being_reset {
                return None;
            }
            claims.retains += 1;
            Some(Self(ordinal))
        })
    }
}

impl Drop for RetainClaim {
    fn drop(&mut self) {
        if !process::forked() {
            CLAIMS.lock().entry(self.0).or_default().retains -= 1;
        }
    }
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
    streams: StreamSource,
    /// Whether spare streams are made ahead of need.
    wants_spare_streams: AtomicBool,
    greens: Mutex<Vec<Arc<Green>>>,
    _claim: RetainClaim,
    _log: Option<Arc<Listener>>,
}

/// Proof that a context is current. Its drop puts back the context and the capture mode.
#[must_use]
pub(crate) struct ContextGuard {
    is_pushed: bool,
    _mode: RelaxedCaptureMode,
}

impl Drop for ContextGuard {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_pushed {
            pop_context();
        }
    }
}

/// Pops what `Primary::enter` has pushed on this thread. Out of line, it keeps each guard's drop small.
#[inline(never)]
fn pop_context() {
    // SAFETY: the output is writable.
    let _ = unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) };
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
    /// The first retain of a device takes most of a second.
    pub(crate) fn retain(ordinal: usize, handle: CUdevice) -> Result<Self> {
        let claim = RetainClaim::new(ordinal);
        let log = Listener::shared();
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut raw, handle)) }?;
        Ok(Self(Arc::new(Primary {
            raw: Raw::new(raw),
            handle,
            ordinal,
            events: Mutex::new(Rank::Leaf, Default::default()),
            probe: OnceLock::new(),
            healthy_until: Mutex::new(Rank::Leaf, None),
            streams: StreamSource::new(None),
            wants_spare_streams: AtomicBool::new(false),
            greens: Mutex::new(Rank::Leaf, Vec::new()),
            _claim: claim,
            _log: log,
        })))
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
    #[inline(always)]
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

    pub(crate) fn streams(&self) -> &StreamSource {
        &self.0.streams
    }

    /// From the most urgent to the least. The context must be current.
    pub(crate) fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let mut least_urgent = 0;
        let mut most_urgent = 0;
        // SAFETY: both outputs are writable.
        unsafe { driver!(cuCtxGetStreamPriorityRange(&mut least_urgent, &mut most_urgent)) }?;
        Ok(most_urgent..=least_urgent)
    }

    /// Whether [`Self::fill_spare_streams`] has ever been called.
    #[inline]
    pub(crate) fn wants_spare_streams(&self) -> bool {
        self.0.wants_spare_streams.load(Relaxed)
    }

    /// Makes the spare streams that are missing, in each partition too. This may wait for the whole device.
    pub(crate) fn fill_spare_streams(&self, call: &'static str) -> Result<()> {
        let _current = self.enter(call)?;
        self.0.wants_spare_streams.store(true, Relaxed);
        let priorities = self.stream_priorities()?;
        self.0.streams.fill(priorities.clone())?;
        let greens = self.0.greens.lock().clone();
        greens.iter().try_for_each(|green| green.streams.fill(priorities.clone()))
    }

    /// Keeps a green context until this context is released.
    pub(crate) fn add_green(&self, green: Arc<Green>) {
        self.0.greens.lock().push(green);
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
        *self.0.healthy_until.lock() = is_healthy.then(|| now + time::HEALTH_IS_FRESH);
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
            later::push(Box::new(move || context.destroy(destroy)));
        } else if let Ok(_current) = self.enter("drop") {
            let _ = destroy();
        }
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
            self.streams.destroy_spares();
            for green in self.greens.get_mut() {
                // SAFETY: each stream and graph held this context.
                unsafe { green.destroy() };
            }
        }
        // A CUDA 13.2 driver can hang for ever in releasing a context that died with callbacks queued.
        if !is_dead {
            // SAFETY: balances the retain in `Context::retain`.
            let _ = unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.handle)) };
        }
    }
}

/// Runs `reset` if we hold no retain on the device, and takes none meanwhile.
pub(crate) fn while_released<T>(ordinal: usize, reset: impl FnOnce() -> T) -> Option<T> {
    let is_released = time::poll_for_ever(|_| {
        let mut all = CLAIMS.lock();
        let claims = all.entry(ordinal).or_default();
        if claims.is_being_reset {
            return None;
        }
        claims.is_being_reset = claims.retains == 0;
        Some(claims.is_being_reset)
    });
    if !is_released {
        return None;
    }
    let outcome = reset();
    CLAIMS.lock().entry(ordinal).or_default().is_being_reset = false;
    Some(outcome)
}
