//! The thread that watches a communicator, and in the end aborts or destroys it.
//!
//! A collective whose peer is gone spins on the device until `ncclCommAbort`, and then ends as if it
//! had succeeded. So the failure is published first, in the communicator's [`TaintSource`], whose taints
//! carry it to all that depends on the lost work. Aborting and destroying can each block without
//! limit, on a graph or a peer, so no other thread does either.
//!
//! Invariant: NCCL is called on a communicator only under [`Watched::raw`], or after it is taken out.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cuda_sys::nccl::{self as sys, ncclComm_t};

use super::beacon::Beacon;
use super::status;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::process::{Raw, lock};
use crate::base::time;
use crate::device::{Device, Resource};
use crate::driver::Context;
use crate::features::library;
use crate::track::blocker::{Permit, Scope};
use crate::track::deferred::{self, Collect};
use crate::track::taint::TaintSource;

/// How often the communicator is looked at.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// How long an abort, which waits for the whole device, is put off for closed gates.
const GATE_PATIENCE: Duration = Duration::from_secs(1);
/// How long an abort is put off for the communicators that would pass its lost data on.
const HEAD_START: Duration = Duration::from_millis(500);
/// How long a drop waits for NCCL to shut down. A process should not exit in the middle of that.
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);

/// What a communicator shares with its watchdog.
pub(super) struct Watched {
    /// `None` until NCCL has made it, and once the watchdog has taken it.
    pub(super) raw: Mutex<Option<Raw<ncclComm_t>>>,
    pub(super) timeout: Mutex<Duration>,
    pub(super) source: Arc<TaintSource>,
    pub(super) beacon: Beacon,
    /// What a call that we gave up on may touch until the abort has stopped it.
    pub(super) kept: Mutex<Vec<Box<dyn Send>>>,
    pub(super) was_captured: AtomicBool,
    /// No handle, graph or work is left.
    is_released: AtomicBool,
}

impl Watched {
    pub(super) fn timeout(&self) -> Duration {
        *lock(&self.timeout)
    }

    pub(super) fn timed_out(&self, call: &'static str) -> Error {
        let why = format!("a peer has not taken part within {:?}", self.timeout());
        Error::new(ErrorKind::PeerLost, call, why).with_detail("the communicator is aborted")
    }

    /// Returns when the communicator has failed, or is released.
    fn watch(&self, context: &Context) {
        let mut last_progress = Instant::now();
        while !self.source.has_failed() && !self.is_released.load(SeqCst) {
            self.source.refresh();
            if !self.beacon.is_in_same_collective() {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > self.timeout() {
                self.source.fail(library::or_fault(context, self.timed_out("Communicator::run")));
            }
            if let Err(error) = self.ask_nccl() {
                self.source.fail(library::or_fault(context, error));
            }
            thread::park_timeout(TICK);
        }
    }

    /// Fails if NCCL has met an error in the background.
    fn ask_nccl(&self) -> Result<()> {
        let locked = match self.raw.try_lock() {
            Ok(locked) => locked,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            // A thread that has the lock asks for itself.
            Err(TryLockError::WouldBlock) => return Ok(()),
        };
        let Some(raw) = *locked else { return Ok(()) };
        // SAFETY: the communicator is locked.
        unsafe { status::progress(raw.get()) }.map(drop)
    }

    fn close(&self, context: &Context) {
        let _current = context.enter("drop");
        let raw = lock(&self.raw).take();
        let has_closed_well = self.source.close_well();
        match raw.map(Raw::get) {
            None => {}
            Some(raw) if has_closed_well => {
                // SAFETY: it is ours alone now. Unlike an abort, this still sends what peers await.
                let _ = status::call("ncclCommDestroy", || unsafe { sys::ncclCommDestroy(raw) });
            }
            // SAFETY: it is ours alone now.
            Some(raw) => unsafe { self.abort(context, raw) },
        }
        if !has_closed_well {
            self.source.note_aborted();
        }
        let _dropped_unlocked = std::mem::take(&mut *lock(&self.kept));
    }

    /// # Safety
    /// `raw` is this communicator, and nothing else will use it.
    unsafe fn abort(&self, context: &Context, raw: ncclComm_t) {
        // An abort lasts as long as a graph does, which is too long to keep gates out.
        let _permit = Permit::wait_for(Scope::Gates(context.ordinal()), GATE_PATIENCE)
            .filter(|_| !self.was_captured.load(SeqCst));
        if !self.source.senders_of_lost_data().is_empty() {
            // This abort lets their work run. Their own aborts wait for that, so we cannot wait for those.
            thread::sleep(HEAD_START);
        }
        // SAFETY: the caller's promise.
        let _ = status::call("ncclCommAbort", || unsafe { sys::ncclCommAbort(raw) });
    }
}

/// Starts watching a communicator that is yet to be made. Its work writes the resource, whose release
/// closes it.
pub(super) fn start(
    device: &Device,
    call: &'static str,
    timeout: Duration,
) -> Result<(Arc<Watched>, Arc<Resource>)> {
    let watched = Arc::new(Watched {
        raw: Mutex::new(None),
        timeout: Mutex::new(timeout),
        beacon: Beacon::new(device, call)?,
        source: TaintSource::new(),
        kept: Mutex::default(),
        was_captured: AtomicBool::new(false),
        is_released: AtomicBool::new(false),
    });
    let on_thread = watched.clone();
    let context = device.context().clone();
    let thread = thread::Builder::new().name("cuda-rt-nccl".into()).spawn(move || {
        on_thread.watch(&context);
        on_thread.close(&context);
    });
    let thread =
        thread.map_err(|why| Error::new(ErrorKind::Other, call, format!("no thread: {why}")))?;
    let released = watched.clone();
    let resource = library::resource(device, move || {
        release(&released, thread);
        Ok(())
    });
    resource.taints.set_source(watched.source.clone());
    Ok((watched, resource))
}

/// This runs with a permit, which so covers the frees in NCCL's shutdown.
fn release(watched: &Watched, watchdog: JoinHandle<()>) {
    watched.is_released.store(true, SeqCst);
    watchdog.thread().unpark();
    let has_finished = time::poll_until(CLOSE_PATIENCE, || {
        // NCCL waits for its graphs to be destroyed, which may have been put off until now.
        deferred::collect(Collect::NonBlocking);
        deferred::run_frees();
        watchdog.is_finished()
    });
    if has_finished {
        // The thread may still be in the driver's thread-local destructors.
        let _ = watchdog.join();
    }
}
