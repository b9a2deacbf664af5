//! The thread that watches a communicator, and in the end aborts or destroys it.
//!
//! A collective whose peer is gone spins on the device until `ncclCommAbort`, and then ends as if it
//! had succeeded. So the failure is published first, and the device's waits ask [`check`] for it.
//! Aborting and destroying can each block without limit, on a graph or a peer, so no other thread
//! does either.
//!
//! Invariant: NCCL is called on a communicator only under [`State::raw`], or after it is taken out.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cuda_sys::nccl::{self as sys, ncclComm_t, ncclResult_t};

use crate::cleanup::blocker::{Scope, SyncPermit};
use crate::cleanup::deferred::{self, Collect};
use crate::device::{Context, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::library;
use crate::process::{Raw, lock};
use crate::stream::{Position, StreamGuard};
use crate::submit::Operation;
use crate::track::{Resource, Use};
use crate::wait::Backoff;

/// How often the communicator is looked at.
const TICK: Duration = Duration::from_millis(20);
/// How long an abort, which waits for the whole device, is put off for closed gates.
const GATE_PATIENCE: Duration = Duration::from_secs(1);
/// How long a drop waits for NCCL to shut down. A process should not exit in the middle of that.
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);

/// Each communicator that may have work, or a failure to report.
static WATCHED: Mutex<Vec<(Weak<Resource>, Arc<State>)>> = Mutex::new(Vec::new());
/// How many of them have failed.
static FAILED: AtomicUsize = AtomicUsize::new(0);

pub(super) struct State {
    /// `None` until NCCL has made it, and once the watchdog has taken it.
    pub(super) raw: Mutex<Option<Raw<ncclComm_t>>>,
    pub(super) timeout: Mutex<Duration>,
    ordinal: usize,
    failure: OnceLock<Error>,
    /// The end of each unfinished collective or replay, oldest first.
    pending: Mutex<VecDeque<Position>>,
    /// What a call that we gave up on may touch until the abort has stopped it.
    pub(super) kept: Mutex<Vec<Box<dyn Send>>>,
    pub(super) was_captured: AtomicBool,
    /// The user's `Communicator` is alive.
    pub(super) is_held: AtomicBool,
    /// Some call has returned the failure, or no work was harmed by it.
    is_reported: AtomicBool,
    /// No handle, graph or work is left.
    is_released: AtomicBool,
}

impl State {
    /// Fails if the communicator has.
    pub(super) fn check(&self) -> Result<()> {
        let Some(failure) = self.failure.get() else { return Ok(()) };
        self.is_reported.store(true, SeqCst);
        Err(failure.clone())
    }

    /// The watchdog aborts the communicator after this.
    pub(super) fn fail(&self, error: Error) {
        let _listed = lock(&WATCHED);
        if self.failure.set(error).is_ok() {
            self.is_reported.fetch_or(lock(&self.pending).is_empty(), SeqCst);
            FAILED.fetch_add(1, SeqCst);
        }
    }

    pub(super) fn timeout(&self) -> Duration {
        *lock(&self.timeout)
    }

    pub(super) fn timed_out(&self, call: &'static str) -> Error {
        let why = format!("a peer has not taken part within {:?}", self.timeout());
        Error::new(ErrorKind::PeerLost, call, why).with_detail("the communicator is aborted")
    }

    /// Whether its failure should fail a wait: while the user has it, and at least once.
    fn is_loud(&self) -> bool {
        self.failure.get().is_some()
            && (self.is_held.load(SeqCst) || !self.is_reported.load(SeqCst))
    }

    /// Forgets the work that has ended. `true` if some has, or there is none.
    fn makes_progress(&self) -> bool {
        let mut has_advanced = false;
        loop {
            let Some(oldest) = lock(&self.pending).front().cloned() else { return true };
            if !oldest.is_reached() {
                return has_advanced;
            }
            lock(&self.pending).pop_front();
            has_advanced = true;
        }
    }

    /// Returns when the communicator has failed, or is released.
    fn watch(&self, context: &Context) {
        let mut last_progress = Instant::now();
        while self.failure.get().is_none() && !self.is_released.load(SeqCst) {
            if self.makes_progress() {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > self.timeout() {
                self.fail(self.timed_out("Communicator::run"));
            }
            // A thread that has the lock asks for itself.
            if let Ok(raw) = self.raw.try_lock()
                // SAFETY: the communicator is locked.
                && let Some(Err(error)) = raw.map(|raw| unsafe { progress(raw.get()) })
            {
                self.fail(library::or_fault(context, error));
            }
            thread::park_timeout(TICK);
        }
    }

    fn close(&self, context: &Context) {
        let _current = context.enter("drop");
        let raw = lock(&self.raw).take();
        if let Some(raw) = raw.map(Raw::get) {
            if self.failure.get().is_none() {
                // SAFETY: it is ours alone now. Unlike an abort, this still sends what peers await.
                let _ = unsafe { sys::ncclCommDestroy(raw) };
            } else {
                // An abort lasts as long as a graph does, which is too long to keep gates out.
                let _permit = SyncPermit::wait_for(Scope::Gates(self.ordinal), GATE_PATIENCE)
                    .filter(|_| !self.was_captured.load(SeqCst));
                // SAFETY: it is ours alone now.
                let _ = unsafe { sys::ncclCommAbort(raw) };
            }
        }
        lock(&self.pending).clear();
        let _dropped_unlocked = std::mem::take(&mut *lock(&self.kept));
    }
}

/// Whether the last call on a communicator has finished on the host.
///
/// # Safety
/// The communicator is locked.
pub(super) unsafe fn progress(raw: ncclComm_t) -> Result<bool> {
    let mut status = ncclResult_t::ncclSuccess;
    // SAFETY: the caller's promise, and `status` is writable.
    let asked = unsafe { sys::ncclCommGetAsyncError(raw, &mut status) };
    outcome("ncclCommGetAsyncError", asked.result().map_or(asked, |()| status))
}

/// A status of NCCL: `false` if the call goes on in the background.
pub(super) fn outcome(call: &'static str, status: ncclResult_t) -> Result<bool> {
    if status == ncclResult_t::ncclInProgress {
        return Ok(false);
    }
    library::check(call, status.result()).map(|()| true).map_err(|error| {
        if error.kind() == ErrorKind::LibraryNotFound {
            return error;
        }
        // SAFETY: the argument is unused, and the result is a static string with a NUL.
        let words = unsafe { CStr::from_ptr(sys::ncclGetLastError(std::ptr::null_mut())) };
        // NCCL's threads may write it at any time, so only a copy can be checked for UTF-8.
        let words = words.to_bytes().to_vec();
        let error = error.with_log(String::from_utf8_lossy(&words));
        match status {
            ncclResult_t::ncclRemoteError | ncclResult_t::ncclSystemError => {
                error.with_kind(ErrorKind::PeerLost)
            }
            _ => error,
        }
    })
}

/// Starts watching a communicator that is yet to be made. Its work writes the resource, whose release
/// closes it.
pub(super) fn start(
    device: &Device,
    call: &'static str,
    timeout: Duration,
) -> Result<(Arc<State>, Arc<Resource>)> {
    let state = Arc::new(State {
        raw: Mutex::new(None),
        timeout: Mutex::new(timeout),
        ordinal: device.ordinal(),
        failure: OnceLock::new(),
        pending: Mutex::default(),
        kept: Mutex::default(),
        was_captured: AtomicBool::new(false),
        is_held: AtomicBool::new(false),
        is_reported: AtomicBool::new(false),
        is_released: AtomicBool::new(false),
    });
    let (watched, context) = (state.clone(), device.context().clone());
    let thread = thread::Builder::new().name("cuda-rt-nccl".into()).spawn(move || {
        watched.watch(&context);
        watched.close(&context);
    });
    let thread =
        thread.map_err(|why| Error::new(ErrorKind::Other, call, format!("no thread: {why}")))?;
    let released = state.clone();
    let resource = library::resource(device, move || {
        release(&released, thread);
        Ok(())
    });
    lock(&WATCHED).push((Arc::downgrade(&resource), state.clone()));
    Ok((state, resource))
}

/// This runs with a permit, which so covers the frees in NCCL's shutdown.
fn release(state: &State, watchdog: JoinHandle<()>) {
    state.is_released.store(true, SeqCst);
    watchdog.thread().unpark();
    let backoff = Backoff::new();
    while !watchdog.is_finished() && backoff.elapsed() < CLOSE_PATIENCE {
        // NCCL waits for its graphs to be destroyed, which may have been put off until now.
        deferred::collect(Collect::NonBlocking);
        deferred::run_frees();
        backoff.pause();
    }
    if watchdog.is_finished() {
        // The thread may still be in the driver's thread-local destructors.
        let _ = watchdog.join();
    }
    prune(&mut lock(&WATCHED));
}

fn prune(watched: &mut Vec<(Weak<Resource>, Arc<State>)>) {
    watched.retain(|(_, state)| !state.is_released.load(SeqCst) || state.is_loud());
    FAILED.store(watched.iter().filter(|(_, state)| state.failure.get().is_some()).count(), SeqCst);
}

/// Whether an abort may be under way, on any device.
#[inline]
pub(crate) fn any_has_failed() -> bool {
    FAILED.load(SeqCst) > 0
}

/// Fails if a communicator of the device has, since any result may rest on an aborted collective.
#[inline]
pub(crate) fn check(ordinal: usize) -> Result<()> {
    if !any_has_failed() || crate::process::forked() {
        return Ok(());
    }
    let mut watched = lock(&WATCHED);
    prune(&mut watched);
    let mut loud = watched.iter().filter(|(_, state)| state.ordinal == ordinal && state.is_loud());
    loud.try_for_each(|(_, state)| state.check())
}

/// The communicators that a piece of work uses.
pub(crate) struct Watchers(Vec<Arc<State>>);

impl Watchers {
    /// Refuses the replay of a graph whose communicator has failed.
    #[inline]
    pub(crate) fn of<'u>(
        operation: &Operation,
        uses: impl FnOnce() -> Vec<Use<'u>>,
    ) -> Result<Self> {
        if !operation.may_wait || lock(&WATCHED).is_empty() {
            return Ok(Self(Vec::new()));
        }
        let uses = uses();
        let of = |(resource, state): &(Weak<Resource>, Arc<State>)| {
            let is_used = uses.iter().any(|each| Arc::as_ptr(each.resource) == resource.as_ptr());
            is_used.then(|| state.clone())
        };
        let states = Vec::from_iter(lock(&WATCHED).iter().filter_map(of));
        if operation.graph.is_some() {
            states.iter().try_for_each(|state| state.check())?;
        }
        Ok(Self(states))
    }

    /// Has each expect the device to reach the guard's position in time.
    #[inline]
    pub(crate) fn expect(self, guard: &StreamGuard<'_>) {
        self.0.iter().for_each(|state| lock(&state.pending).push_back(guard.position()));
    }
}
