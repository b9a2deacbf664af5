//! NCCL's communicator, and the rules for calling it.
//!
//! NCCL allows one caller at a time, and the watchdog may abort the communicator at any moment. So NCCL
//! is called on it only during [`Handle::turn`], or after [`Handle::take`] has taken it out.
//!
//! The communicator is non-blocking: a call returns at once, and goes on in a thread of NCCL's. The
//! caller polls until that has ended, and so can give up on a peer. Between two polls it leaves the turn
//! to the watchdog, since it may block in the driver there.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::time::{Duration, Instant};

use cuda_sys::nccl::{ncclComm, ncclComm_t, ncclResult_t};

use super::beacon::Beacon;
use super::status::{self, Progress};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::{Mutex, Rank, Turn};
use crate::base::time::{self, WATCHDOG_TICK};
use crate::device::Device;
use crate::driver::Context;
use crate::features::library;
use crate::track::ends_of_own_work;
use crate::track::taint::TaintSource;

/// What a communicator shares with its watchdog.
pub(super) struct Handle {
    /// Null until NCCL has made the communicator, and once the watchdog has taken it.
    raw: AtomicPtr<ncclComm>,
    /// The right to use or change `raw`.
    turn: Turn,
    /// The right to start a call of NCCL. It is kept until that call has ended in the background.
    calling: Turn,
    timeout: Mutex<Duration>,
    /// What a call that we gave up on may touch, until the abort has stopped that call.
    kept: Mutex<Vec<Box<dyn Send>>>,
    pub(super) context: Context,
    /// Holds the communicator's failure, and carries it to all that depends on the lost work.
    pub(super) source: Arc<TaintSource>,
    pub(super) beacon: Beacon,
    pub(super) was_captured: AtomicBool,
    /// No `Communicator`, graph or work is left.
    pub(super) is_released: AtomicBool,
}

impl Handle {
    pub(super) fn new(device: &Device, call: &'static str, timeout: Duration) -> Result<Self> {
        Ok(Self {
            raw: AtomicPtr::new(null_mut()),
            turn: Turn::new(),
            calling: Turn::new(),
            timeout: Mutex::new(Rank::Leaf, timeout),
            kept: Mutex::new(Rank::Leaf, Vec::new()),
            context: device.context().clone(),
            beacon: Beacon::new(device, call)?,
            source: TaintSource::new(),
            was_captured: AtomicBool::new(false),
            is_released: AtomicBool::new(false),
        })
    }

    /// # Safety
    /// `raw` is a new communicator, which nothing else uses or closes.
    pub(super) unsafe fn adopt(&self, raw: ncclComm_t) {
        let _turn = self.turn.take();
        self.raw.store(raw, SeqCst);
    }

    /// Waits until no thread is in NCCL, and takes the communicator out to close it.
    pub(super) fn take(&self) -> Option<ncclComm_t> {
        let _turn = self.turn.take();
        let raw = self.raw.swap(null_mut(), SeqCst);
        (!raw.is_null()).then_some(raw)
    }

    /// Drops what failed calls have kept. The communicator must be closed.
    pub(super) fn drop_kept(&self) {
        let kept = std::mem::take(&mut *self.kept.lock());
        drop(kept);
    }

    pub(super) fn timeout(&self) -> Duration {
        *self.timeout.lock()
    }

    pub(super) fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
    }

    pub(super) fn timed_out(&self, call: &'static str) -> Error {
        let why = format!("a peer has not taken part within {:?}", self.timeout());
        Error::new(ErrorKind::PeerLost, call, why).with_detail("the communicator is aborted")
    }

    /// Fails the communicator, which the watchdog then aborts.
    pub(super) fn fail(&self, error: Error) {
        self.source.fail(library::or_fault(&self.context, error));
    }

    /// Gives the error that NCCL has met in the background, if any. It does not wait.
    pub(super) fn check_background(&self) -> Result<()> {
        // A thread that is in a call asks NCCL itself.
        let Some(_calling) = self.calling.try_take() else { return Ok(()) };
        self.progress().map(drop)
    }

    /// Gives `work` the communicator, during a turn. With no communicator, nothing is left to do.
    fn in_turn(&self, work: impl FnOnce(ncclComm_t) -> Result<Progress>) -> Result<Progress> {
        let _turn = self.turn.take();
        let raw = self.raw.load(SeqCst);
        if raw.is_null() {
            // The watchdog takes it only after a failure, or when no `Communicator` is left.
            self.source.check()?;
            return Ok(Progress::Done);
        }
        work(raw)
    }

    fn progress(&self) -> Result<Progress> {
        // SAFETY: the communicator is live, and it is this thread's turn.
        self.in_turn(|raw| unsafe { status::progress(raw) })
    }

    /// Gives `work` the communicator for one call of NCCL, and waits for the part of that call which runs
    /// in the background. Any error fails the communicator.
    pub(super) fn call(
        &self,
        call: &'static str,
        work: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        self.call_keeping(call, work, || Box::new(()))
    }

    /// Like [`Self::call`]. If the call fails, what `keep` gives lives until the abort has stopped it.
    pub(super) fn call_keeping(
        &self,
        call: &'static str,
        work: impl FnOnce(ncclComm_t) -> ncclResult_t,
        keep: impl FnOnce() -> Box<dyn Send>,
    ) -> Result<()> {
        let _calling = self.calling.take();
        self.source.check()?;
        let started = self.in_turn(|raw| status::call(call, || work(raw)));
        // Even after a success: `ncclCommSplit` returns that while it is still in progress.
        if let Err(error) = started.and_then(|_| self.await_background(call)) {
            let kept = keep();
            self.kept.lock().push(kept);
            self.fail(error);
        }
        self.source.check()
    }

    /// Waits until NCCL has finished the last call on the host, for at most the time limit.
    fn await_background(&self, call: &'static str) -> Result<()> {
        let mut waits_for_peers_since = Instant::now();
        let mut own_work = None;
        let mut has_ended = |waited| {
            if self.progress()? == Progress::Done {
                return Ok(true);
            }
            self.source.check()?;
            if waited > WATCHDOG_TICK {
                // NCCL may be waiting for this rank's own work, to load a kernel. The time limit is for
                // peers, so it starts when that work has ended.
                let ends = own_work.get_or_insert_with(|| ends_of_own_work(&self.context, call));
                if !ends.is_empty() {
                    ends.retain(|end| !end.is_reached());
                    waits_for_peers_since = Instant::now();
                }
                if waits_for_peers_since.elapsed() > self.timeout() {
                    return Err(self.timed_out(call));
                }
            }
            // NCCL's own thread does the work, and may need this core.
            std::thread::yield_now();
            Ok(false)
        };
        time::poll_for_ever(|waited| match has_ended(waited) {
            Ok(true) => Some(Ok(())),
            Ok(false) => None,
            Err(error) => Some(Err(error)),
        })
    }
}
