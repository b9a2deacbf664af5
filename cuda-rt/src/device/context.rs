//! A retained primary context, and making it current.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cuda_sys::driver::{self as sys, CUcontext, CUdevice, CUevent, CUevent_flags};

use super::chores;
use crate::error::log::Listener;
use crate::error::{Result, driver};
use crate::process::{self, Raw, lock};

/// One entry, its ordinal, for each retain of ours.
static RETAINED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Keeps a primary context alive. Clean-up that outlives the user's handles holds one of these.
#[derive(Clone, Debug)]
pub(crate) struct Context(Arc<Primary>);

#[derive(Debug)]
struct Primary {
    raw: Raw<CUcontext>,
    handle: CUdevice,
    ordinal: usize,
    /// Spare events: untimed, then timed.
    events: Mutex<[Vec<Raw<CUevent>>; 2]>,
    /// Never recorded, so a query of it reports only the context's health.
    probe: Mutex<Option<Raw<CUevent>>>,
    _log: Option<Arc<Listener>>,
}

/// Puts back the context that was current before.
#[must_use]
pub(crate) struct Current {
    pushed: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: pops what `enter` pushed on this thread.
            let _ = unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}

impl Primary {
    #[inline]
    fn enter(&self, call: &'static str) -> Result<Current> {
        process::check(call)?;
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        unsafe { driver!(cuCtxGetCurrent(&mut current)) }?;
        let pushed = current != self.raw.get() && self.switch_from(current)?;
        Ok(Current { pushed, _this_thread: PhantomData })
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
        let (events, probe) = Default::default();
        Ok(Self(Arc::new(Primary {
            raw: Raw::new(raw),
            handle,
            ordinal,
            events,
            probe,
            _log: log,
        })))
    }

    /// Makes the context current until the result is dropped.
    #[inline]
    pub(crate) fn enter(&self, call: &'static str) -> Result<Current> {
        self.0.enter(call)
    }

    /// Whether this thread may call CUDA, and needs no [`Self::enter`].
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        process::may_call()
            && unsafe { sys::cuCtxGetCurrent(&mut current) } == sys::CUresult::CUDA_SUCCESS
            && current == self.raw()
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

    /// Fails if the device has faulted. It neither blocks nor disturbs a capture.
    pub(crate) fn health(&self, call: &'static str) -> Result<()> {
        let _current = self.enter(call)?;
        let mut probe = lock(&self.0.probe);
        let event = match *probe {
            Some(event) => event,
            None => *probe.insert(create_event(false)?),
        };
        // SAFETY: the event lives as long as the context.
        unsafe { driver!(cuEventQuery(event.get())) }
    }

    /// The context must be current.
    pub(super) fn take_event(&self, timed: bool) -> Result<Raw<CUevent>> {
        let spare = lock(&self.0.events)[usize::from(timed)].pop();
        spare.map_or_else(|| create_event(timed), Ok)
    }

    /// A pending event may be reused: waits already queued keep the record that they saw.
    pub(super) fn return_event(&self, event: Raw<CUevent>, timed: bool) {
        if !process::forked() {
            lock(&self.0.events)[usize::from(timed)].push(event);
        }
    }

    /// Runs a destroying call that does not block, as soon as this thread may call CUDA.
    pub(crate) fn destroy(&self, destroy: impl FnOnce() -> Result<()> + Send + 'static) {
        if process::in_callback() {
            let context = self.clone();
            chores::retry(move || context.destroy(destroy));
        } else if let Ok(_current) = self.enter("drop") {
            let _ = destroy();
        }
    }

    /// Runs a freeing call that waits for the whole device, once nothing can stall it.
    pub(crate) fn free(&self, free: impl FnOnce() -> Result<()> + Send + 'static) {
        let context = self.clone();
        chores::blocking(move || context.destroy(free));
    }
}

fn create_event(timed: bool) -> Result<Raw<CUevent>> {
    let flags = if timed {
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
        if let Ok(_current) = self.enter("drop") {
            let spare = std::mem::take(&mut *lock(&self.events));
            for event in spare.into_iter().flatten().chain(lock(&self.probe).take()) {
                // SAFETY: nothing else refers to a spare event.
                let _ = unsafe { driver!(cuEventDestroy_v2(event.get())) };
            }
        }
        let mut retained = lock(&RETAINED);
        // SAFETY: balances the retain in `Context::retain`.
        let _ = unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.handle)) };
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
