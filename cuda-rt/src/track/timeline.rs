//! A stream's timeline: its checkpoints, and how far the host has seen its work end.
//!
//! A *checkpoint* is an event that was recorded at a known stamp. To wait for a stamp is to wait for
//! the first checkpoint at or after it, and one is recorded only if there is none.
//!
//! Invariant: only success or a fatal error proves that work has ended.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::deferred::{When, defer};
use super::taint::WaitTaints;
use super::{Dependency, FINAL, Progress, Queue, Stamp, TrackedEvent};
use crate::base::error::{Error, Result};
use crate::base::sync::{self, Mutex, Rank};
use crate::base::time;
use crate::base::wait::Forecast;

/// After another stream has had to wait for more than it needed, so many submissions each get a
/// checkpoint. That serves pipelines whose buffers are new in each round, and so have no history.
const CHECKPOINTS_AFTER_A_MISS: u32 = 1024;

/// All that is left of a stream once it has been dropped and its work has ended.
#[derive(Debug)]
pub(crate) struct Timeline {
    progress: Progress,
    ordinal: usize,
    /// Another library has the raw handle, so it may add work to the stream or capture it.
    is_exposed: AtomicBool,
    /// So many of the stream's next submissions should record a checkpoint first.
    checkpoints_wanted: AtomicU32,
    /// Set if work counts as completed only because the device has faulted.
    fault: OnceLock<Error>,
    pub(crate) forecast: Forecast,
    pub(crate) taints: WaitTaints,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// Those that are not known to be complete, oldest first.
    checkpoints: VecDeque<Entry>,
    /// How many there have been.
    recorded: u64,
    /// `None` once there is a checkpoint at [`FINAL`], and so no need to record another.
    queue: Option<Arc<Queue>>,
}

#[derive(Clone, Debug)]
struct Entry {
    stamp: Stamp,
    /// The stamp of the last launch, copy or the like before it.
    last_work: Stamp,
    event: Arc<TrackedEvent>,
}

enum Lookup {
    Completed,
    Found(Entry),
    /// There is none yet, and another thread has the stream.
    Busy,
}

/// Why a checkpoint is looked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// To wait for it.
    Wait,
    /// To wait for foreign work too: it must not be among the first so many that were recorded.
    WaitForTail { after: u64 },
    /// To clean up, which must neither block nor disturb whoever is using the stream.
    Cleanup,
}

impl AsRef<Progress> for Timeline {
    #[inline]
    fn as_ref(&self) -> &Progress {
        &self.progress
    }
}

impl Timeline {
    pub(super) fn new(ordinal: usize, is_adopted: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let state = State { checkpoints: VecDeque::new(), recorded: 0, queue: None };
        Self {
            progress: Progress::new(NEXT_ID.fetch_add(1, Relaxed), is_adopted),
            ordinal,
            is_exposed: AtomicBool::new(is_adopted),
            checkpoints_wanted: AtomicU32::new(0),
            fault: OnceLock::new(),
            forecast: Forecast::default(),
            taints: WaitTaints::new(),
            state: Mutex::new(Rank::Timeline, state),
        }
    }

    #[inline]
    pub(crate) fn progress(&self) -> &Progress {
        &self.progress
    }

    pub(crate) fn id(&self) -> u64 {
        self.progress.id
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub(super) fn expose(&self) {
        if !self.is_exposed() {
            self.is_exposed.store(true, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.is_exposed.load(Relaxed)
    }

    /// The stamp of the last pending checkpoint, or 0.
    pub(super) fn last_checkpoint(&self) -> Stamp {
        self.state.lock().checkpoints.back().map_or(0, |entry| entry.stamp)
    }

    /// The checkpoints before and after the next unfinished work that may wait for the host or a peer.
    /// They are [`FINAL`] if there is no such work.
    pub(super) fn next_hold(&self) -> [Stamp; 2] {
        let (checkpoints, completed) = (&self.state.lock().checkpoints, self.progress.completed());
        let at = checkpoints.partition_point(|entry| entry.event.last_wait <= completed);
        let Some(after) = checkpoints.get(at) else { return [FINAL; 2] };
        [at.checked_sub(1).map_or(0, |before| checkpoints[before].stamp), after.stamp]
    }

    /// The stream, unless it has been dropped.
    #[inline]
    pub(crate) fn queue(&self) -> Option<Arc<Queue>> {
        self.state.lock().queue.clone()
    }

    pub(super) fn set_queue(&self, queue: Option<Arc<Queue>>) {
        let _dropped_unlocked = std::mem::replace(&mut self.state.lock().queue, queue);
    }

    #[inline]
    pub(super) fn wants_checkpoint(&self) -> bool {
        self.checkpoints_wanted.load(Relaxed) > 0
    }

    /// Only a `StreamGuard` calls this, so the stamps never decrease. Returns how many are pending.
    pub(super) fn add_checkpoint(
        &self,
        stamp: Stamp,
        last_work: Stamp,
        event: Arc<TrackedEvent>,
    ) -> usize {
        let _ = self.checkpoints_wanted.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        let mut state = self.state.lock();
        state.recorded += 1;
        state.checkpoints.push_back(Entry { stamp, last_work, event });
        state.checkpoints.len()
    }

    /// Notes that the host has seen all work up to `stamp` end.
    pub(crate) fn complete(&self, stamp: Stamp) {
        self.progress.advance_completed(stamp);
        let mut state = self.state.lock();
        while state.checkpoints.front().is_some_and(|oldest| oldest.stamp <= stamp) {
            state.checkpoints.pop_front();
        }
        if stamp == FINAL {
            state.checkpoints.shrink_to_fit();
        }
    }

    /// Notes the outcome of a query or a wait for `stamp`, and passes it on.
    pub(crate) fn observe(&self, stamp: Stamp, has_ended: Result<bool>) -> Result<bool> {
        match &has_ended {
            Ok(true) => self.complete(stamp),
            Err(error) if error.is_fatal() => {
                self.fault.get_or_init(|| error.clone());
                self.complete(stamp);
            }
            _ => {}
        }
        has_ended
    }

    /// Forgets many of the checkpoints that the device has passed, with three queries at most.
    pub(crate) fn refresh(&self) {
        for eighths in [7, 4, 1] {
            let state = self.state.lock();
            let entry = state.checkpoints.get(state.checkpoints.len() * eighths / 8).cloned();
            drop(state);
            if entry.is_none_or(|entry| self.query(&entry, "Stream").unwrap_or(true)) {
                return;
            }
        }
    }

    fn query(&self, entry: &Entry, call: &'static str) -> Result<bool> {
        self.observe(entry.stamp, entry.event.query(call))
    }

    fn find(&self, stamp: Stamp, purpose: Purpose) -> Result<Lookup, Option<Arc<Queue>>> {
        let state = self.state.lock();
        let first_serial = state.recorded - state.checkpoints.len() as u64;
        let (needed, too_old) = match purpose {
            Purpose::WaitForTail { .. } if state.queue.is_none() => (FINAL, 0),
            Purpose::WaitForTail { after } => (stamp, after.saturating_sub(first_serial)),
            Purpose::Wait | Purpose::Cleanup => (stamp, 0),
        };
        let is_final = needed == FINAL || !matches!(purpose, Purpose::WaitForTail { .. });
        if is_final && self.progress.completed() >= needed {
            return Ok(Lookup::Completed);
        }
        let at = state.checkpoints.partition_point(|entry| entry.stamp < needed);
        let entry = state.checkpoints.get(at.max(too_old as usize));
        entry.cloned().map(Lookup::Found).ok_or_else(|| state.queue.clone())
    }

    /// The first checkpoint at or after `stamp`. It records one if there is none, but never waits.
    fn lookup(&self, call: &'static str, stamp: Stamp, purpose: Purpose) -> Result<Lookup> {
        let queue = match self.find(stamp, purpose) {
            Ok(found) => return Ok(found),
            Err(queue) => queue,
        };
        let found = self.record(call, queue.as_deref(), stamp, purpose);
        // The stream may have been dropped meanwhile, and the caller may hold another's lock.
        if let Some(last_reference) = queue.and_then(Arc::into_inner) {
            defer(When::Soon, move || drop(last_reference));
        }
        found
    }

    /// The part of [`Self::lookup`] that needs the stream.
    fn record(
        &self,
        call: &'static str,
        queue: Option<&Queue>,
        stamp: Stamp,
        purpose: Purpose,
    ) -> Result<Lookup> {
        let guard = match (queue, purpose) {
            (Some(queue), Purpose::Cleanup) => queue.try_lock_for_cleanup(),
            (Some(queue), _) => queue.try_lock(call, Duration::ZERO)?,
            (None, _) => None,
        };
        let Some(mut guard) = guard else {
            self.checkpoints_wanted.fetch_max(1, Relaxed);
            return Ok(Lookup::Busy);
        };
        if guard.last_checkpoint() >= stamp
            && let Ok(just_recorded) = self.find(stamp, purpose)
        {
            return Ok(just_recorded);
        }
        if guard.is_captured() {
            // The checkpoint that the capture began with follows all real work.
            return Ok(self.find(guard.last_stamp(), Purpose::Wait).unwrap_or(Lookup::Busy));
        }
        if purpose == Purpose::Cleanup && guard.is_idle(call)? {
            return Ok(self.find(stamp, purpose).unwrap_or(Lookup::Busy));
        }
        let event = guard.record_checkpoint(call, false)?;
        Ok(Lookup::Found(Entry { stamp: guard.last_stamp(), last_work: guard.last_work(), event }))
    }

    /// Like [`Self::lookup`], but waits for a thread that is in the middle of a submission. It
    /// calls `meanwhile` between tries.
    fn await_lookup(
        &self,
        call: &'static str,
        stamp: Stamp,
        to_tail: bool,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<Option<Entry>> {
        let purpose = match to_tail {
            true => Purpose::WaitForTail { after: self.state.lock().recorded },
            false => Purpose::Wait,
        };
        time::poll_for_ever(|_| match self.lookup(call, stamp, purpose) {
            Ok(Lookup::Completed) => Some(self.fault.get().cloned().map_or(Ok(None), Err)),
            Ok(Lookup::Found(entry)) => Some(Ok(Some(entry))),
            Ok(Lookup::Busy) => meanwhile().err().map(Err),
            Err(error) => Some(Err(error)),
        })
    }

    /// Whether the device will touch nothing more before `stamp`. It never blocks, and says false
    /// when it cannot tell.
    pub(crate) fn has_reached(self: &Arc<Self>, stamp: Stamp) -> bool {
        if self.progress.completed() < stamp {
            let _ = match self.lookup("drop", stamp, Purpose::Cleanup) {
                Ok(Lookup::Found(entry)) if !entry.event.gates().any_closed() => {
                    self.query(&entry, "drop")
                }
                Ok(_) => Ok(false),
                Err(error) => self.observe(stamp, Err(error)),
            };
        }
        self.progress.completed() >= stamp
    }

    /// A stamp that comes after all that is queued now, foreign work included. `None` if another
    /// thread has the stream.
    pub(crate) fn try_stamp_tail(&self) -> Option<Stamp> {
        let Some(queue) = self.queue() else { return Some(FINAL) };
        Some(queue.try_lock("drop", Duration::ZERO).ok()??.stamp_tail())
    }
}

impl Dependency {
    /// Replaces "to the tail" with the stamp that the tail has now. False if another thread has the stream.
    pub(crate) fn try_fix_tail(&mut self) -> bool {
        if self.to_tail {
            let Some(tail) = self.timeline.try_stamp_tail() else { return false };
            self.stamp = tail;
            self.to_tail = false;
        }
        true
    }

    /// The checkpoint that another stream should wait for, unless the work is known to have ended.
    pub(super) fn checkpoint(
        &self,
        call: &'static str,
        meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<Option<(Stamp, Arc<TrackedEvent>)>> {
        let entry = self.timeline.await_lookup(call, self.stamp, self.to_tail, meanwhile)?;
        if !self.to_tail && entry.as_ref().is_some_and(|entry| entry.last_work > self.stamp) {
            self.timeline.checkpoints_wanted.store(CHECKPOINTS_AFTER_A_MISS, Relaxed);
        }
        Ok(entry.map(|entry| (entry.stamp, entry.event)))
    }

    /// Blocks until the work has ended.
    pub(crate) fn wait(&self, call: &'static str) -> Result<()> {
        let entry = self.timeline.await_lookup(call, self.stamp, self.to_tail, || Ok(()))?;
        let wait = |entry: Entry| {
            self.timeline.observe(entry.stamp, entry.event.wait(call).map(|()| true))
        };
        entry.map(wait).transpose().map(drop)
    }
}

/// A stamp of a timeline.
#[derive(Clone, Debug)]
pub(crate) struct Position {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) stamp: Stamp,
}

impl Position {
    /// Whether the host has seen the device get here.
    pub(crate) fn is_known_reached(&self) -> bool {
        self.timeline.progress.completed() >= self.stamp
    }

    /// See [`Timeline::has_reached`].
    pub(crate) fn is_reached(&self) -> bool {
        self.timeline.has_reached(self.stamp)
    }

    /// Blocks in the driver, which spins, until the device gets here.
    pub(crate) fn wait(&self, call: &'static str) -> Result<()> {
        Dependency::from(self.clone()).wait(call)
    }

    /// Like [`Self::wait`], but sleeps between queries. False if `gives_up`, which is told how long
    /// the wait has lasted, comes first.
    pub(crate) fn poll(
        &self,
        call: &'static str,
        gives_up: impl Fn(Duration) -> bool,
    ) -> Result<bool> {
        sync::assert_unlocked();
        let Some(entry) = self.timeline.await_lookup(call, self.stamp, false, || Ok(()))? else {
            return Ok(true);
        };
        entry.event.gates().check(call)?;
        time::poll_for_ever(|waited| match self.timeline.query(&entry, call) {
            Ok(false) if !gives_up(waited) => None,
            outcome => Some(outcome),
        })
    }
}

impl From<Position> for Dependency {
    fn from(Position { timeline, stamp }: Position) -> Self {
        Self { timeline, stamp, to_tail: false }
    }
}

/// An event, and the position at which it was recorded.
#[derive(Clone, Debug)]
pub(crate) struct Checkpoint {
    pub(crate) position: Position,
    pub(crate) event: Arc<TrackedEvent>,
}

impl Checkpoint {
    /// Blocks in the driver, which spins, until the device gets here.
    pub(crate) fn wait(&self, call: &'static str) -> Result<()> {
        let Position { timeline, stamp } = &self.position;
        timeline.observe(*stamp, self.event.wait(call).map(|()| true)).map(drop)
    }
}
