//! The right to add work to a stream.
//!
//! Invariant: work and checkpoints are added only under a [`StreamGuard`], so a checkpoint follows
//! all work with a lower stamp. A thread never waits for a second guard while it has one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_sys::driver::{self as sys, CUresult, CUstream, CUstreamCaptureStatus};

use super::load::STAMPS_PER_ENTRY;
use super::spares::Spares;
use super::{Checkpoint, GateState, PendingGates, Position, Queue, QueueLoad};
use crate::capture;
use crate::device::{ContextGuard, RawEvent};
use crate::error::{Result, driver, finished};
use crate::sync::MutexGuard;
use crate::track::{Dependency, FINAL, FIRST, Stamp, Stamper};

/// The most work between two checkpoints. Their cost cannot be measured at this distance.
const CHECKPOINT_PERIOD: Stamp = 128 * STAMPS_PER_ENTRY;
/// The most unfinished work that a stream takes. It is checked once in each period, so that the
/// driver's queue never fills.
const MOST_UNFINISHED: Stamp = 832 * STAMPS_PER_ENTRY;
/// How long clean-up tries for a stream that another thread is launching on.
const CLEANUP_PATIENCE: Duration = Duration::from_micros(50);
/// Passed checkpoints are looked for each time that so many more are pending.
const REFRESH_EVERY: usize = 64;

#[derive(Debug)]
pub(super) struct State {
    /// The end of all that has been submitted.
    last_stamp: Stamp,
    /// The start of the last work that runs on the device, as opposed to an event or an allocation.
    last_work: Stamp,
    last_checkpoint: Stamp,
    /// The last work should be followed by a checkpoint. That is recorded before the next work, or
    /// by whoever needs it sooner, so it costs nothing if the host waits for the stream instead.
    is_checkpoint_due: bool,
    /// The last work is a host function, which the next has to wait for.
    ends_in_host_function: bool,
    /// One of our captures has the stream.
    is_captured: bool,
    /// It has no handle left, and its last checkpoint has been recorded.
    is_finished: bool,
    gates: PendingGates,
    /// How many [`CaptureBlock`]s there are, and how many of them are for loans.
    capture_blocks: usize,
    loans: usize,
    /// The stream stood still for long before this stamp, so it is not throttled until it is there.
    stalled_before: Stamp,
    /// The last checkpoint that was waited for, of a few other timelines, by their ids.
    followed: [(u64, Stamp); 8],
    spares: Spares,
}

impl State {
    pub(super) fn new() -> Self {
        Self {
            last_stamp: FIRST,
            last_work: 0,
            last_checkpoint: 0,
            is_checkpoint_due: false,
            ends_in_host_function: false,
            is_captured: false,
            gates: PendingGates::default(),
            is_finished: false,
            capture_blocks: 0,
            loans: 0,
            stalled_before: 0,
            followed: [(0, 0); 8],
            spares: Spares::default(),
        }
    }
}

/// The right to add work to a stream, whose context is current meanwhile.
pub(crate) struct StreamGuard<'a> {
    queue: &'a Queue,
    state: MutexGuard<'a, State>,
    current: ContextGuard,
}

/// Keeps our captures off a stream, while its raw handle is used with no guard or a copy is under
/// way in several parts. The stream's context is current meanwhile.
pub(crate) struct CaptureBlock<'a> {
    queue: &'a Queue,
    is_loan: bool,
    _current: ContextGuard,
}

impl CaptureBlock<'_> {
    /// Keeps clean-up off the stream too, since foreign code may be blocked in the driver on it.
    pub(crate) fn for_loan(mut self) -> Self {
        self.queue.state.lock().loans += 1;
        self.is_loan = true;
        self
    }
}

impl Drop for CaptureBlock<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.capture_blocks -= 1;
        state.loans -= usize::from(self.is_loan);
    }
}

impl Queue {
    /// A guard whether or not the stream is being captured.
    pub(crate) fn lock_any(&self, call: &'static str) -> Result<StreamGuard<'_>> {
        let current = self.context().enter(call)?;
        Ok(StreamGuard { queue: self, state: self.state.lock(), current })
    }

    /// A guard for real work.
    pub(crate) fn lock(&self, call: &'static str) -> Result<StreamGuard<'_>> {
        let guard = self.lock_any(call)?;
        if guard.is_captured() {
            let why = "another thread is capturing this stream; use another stream, or wait for the capture to end";
            return Err(capture::error(call, why));
        }
        Ok(guard)
    }

    /// Like [`Self::lock_any`], but `None` if another thread keeps its guard for longer than
    /// `patience`, or the stream is finished.
    #[inline]
    pub(super) fn try_lock(
        &self,
        call: &'static str,
        patience: Duration,
    ) -> Result<Option<StreamGuard<'_>>> {
        let current = self.context().enter(call)?;
        let state = self.state.try_lock().or_else(|| {
            let start = Instant::now();
            std::iter::repeat_with(|| self.state.try_lock())
                .take_while(|_| start.elapsed() < patience)
                .flatten()
                .next()
        });
        Ok(state.filter(|state| !state.is_finished).map(|state| StreamGuard {
            queue: self,
            state,
            current,
        }))
    }

    /// A guard for real work, unless the stream is in use in a way that could make a call block or
    /// break a capture.
    #[inline]
    pub(crate) fn try_lock_for_cleanup(&self) -> Option<StreamGuard<'_>> {
        self.try_lock("drop", CLEANUP_PATIENCE).ok()?.filter(|guard| {
            !guard.is_captured() && guard.state.loans == 0 && !guard.is_captured_by_others()
        })
    }

    /// A guard under which work of `stamps` needs nothing but its stamps: no change of context,
    /// capture, gate or checkpoint is involved. It serves only for calls that
    /// `Context::enter_to_launch` allows.
    #[inline(always)]
    pub(crate) fn lock_if_warm(&self, stamps: Stamp) -> Option<StreamGuard<'_>> {
        if capture::is_active() {
            return None;
        }
        let current = self.context().enter_to_launch()?;
        let guard = StreamGuard { queue: self, state: self.state.lock(), current };
        let state = &*guard.state;
        let is_warm = !(state.is_captured
            | state.is_checkpoint_due
            | state.ends_in_host_function
            | self.timeline().wants_checkpoint())
            && state.gates.is_empty()
            && !guard.ends_period(stamps);
        is_warm.then_some(guard)
    }

    /// Gives the stream back after a capture. It makes no driver call, so it cannot fail.
    pub(crate) fn end_capture(&self) {
        self.state.lock().is_captured = false;
    }
}

impl<'a> StreamGuard<'a> {
    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.queue.raw()
    }

    #[inline]
    pub(crate) fn is_captured(&self) -> bool {
        self.state.is_captured
    }

    pub(crate) fn blocks_captures(&self) -> bool {
        self.state.capture_blocks > 0
    }

    /// Whether another library is capturing the stream. An event, a query or a free of ours would
    /// end up in that capture, or break it.
    pub(crate) fn is_captured_by_others(&self) -> bool {
        if !self.queue.is_exposed() || self.is_captured() {
            return false;
        }
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and `status` is writable.
        let code = unsafe { sys::cuStreamIsCapturing(self.raw(), &mut status) };
        code == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
            || status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }

    pub(crate) fn refuse_foreign_capture(&self, call: &'static str) -> Result<()> {
        if self.is_captured_by_others() {
            let why =
                "another library is capturing a stream that this needs; call it after that capture";
            return Err(capture::error(call, why));
        }
        Ok(())
    }

    /// Takes the stream into one of our captures, behind a checkpoint that stands for all real work.
    pub(crate) fn begin_capture(&mut self, call: &'static str) -> Result<()> {
        self.checkpoint(call)?;
        self.state.is_captured = true;
        Ok(())
    }

    pub(crate) fn into_capture_block(mut self) -> CaptureBlock<'a> {
        self.state.capture_blocks += 1;
        CaptureBlock { queue: self.queue, is_loan: false, _current: self.current }
    }

    pub(crate) fn gates(&self) -> &PendingGates {
        &self.state.gates
    }

    pub(crate) fn add_gate(&mut self, gate: &GateState) {
        self.state.gates.add(gate);
    }

    pub(crate) fn note_host_function(&mut self) {
        self.state.ends_in_host_function = true;
    }

    /// What work takes of the queue here. It has `branches` that each wait for a host function, if
    /// one comes right before.
    pub(crate) fn load_here(&self, load: QueueLoad, branches: usize) -> QueueLoad {
        load + QueueLoad::host_waits(if self.state.ends_in_host_function { branches } else { 0 })
    }

    /// Counts the result of [`Self::load_here`]. See [`PendingGates::admit`].
    pub(crate) fn admit(
        &mut self,
        call: &'static str,
        load: QueueLoad,
    ) -> Result<Option<GateState>> {
        let full_gate = self.state.gates.admit(call, load)?;
        self.state.ends_in_host_function &= full_gate.is_some() || load.host_waits == 0;
        Ok(full_gate)
    }

    #[inline]
    pub(crate) fn spares(&mut self) -> &mut Spares {
        &mut self.state.spares
    }
}

/// Stamps.
impl StreamGuard<'_> {
    pub(super) fn last_stamp(&self) -> Stamp {
        self.state.last_stamp
    }

    pub(super) fn last_work(&self) -> Stamp {
        self.state.last_work
    }

    /// The end of all that has been submitted, the work in hand included.
    pub(crate) fn position(&self) -> Position {
        Position { timeline: self.queue.timeline().clone(), stamp: self.state.last_stamp }
    }

    /// The stamp of the next work. Once a use has it, [`Self::advance`] must follow.
    #[inline]
    pub(crate) fn next_stamp(&self) -> Stamp {
        self.state.last_stamp + 1
    }

    /// Moves the stream past the next work, whose load is `stamps`.
    #[inline]
    pub(crate) fn advance(&mut self, stamps: Stamp, wants_checkpoint: bool) {
        if stamps > 1 {
            self.state.last_work = self.next_stamp();
        }
        self.state.last_stamp += stamps;
        self.state.is_checkpoint_due |= wants_checkpoint;
    }

    /// Stamps the next work's uses through `repeat`, which says whether the stream has the right to
    /// all of them. If so, returns whether they want a checkpoint.
    #[inline(always)]
    pub(crate) fn try_repeat(
        &mut self,
        repeat: impl FnOnce(&mut Stamper<'_>) -> bool,
    ) -> Option<bool> {
        let mut stamper = self.queue.timeline().progress().stamper(self.next_stamp());
        if repeat(&mut stamper) {
            return Some(stamper.wants_checkpoint);
        }
        // Other threads may wait for the stamp that some uses got, while we wait for those threads.
        self.state.last_stamp += 1;
        None
    }

    /// A stamp that comes after all real work that is queued now, foreign work included.
    #[inline]
    pub(crate) fn stamp_tail(&mut self) -> Stamp {
        self.state.last_stamp += Stamp::from(!self.is_captured());
        self.state.last_stamp
    }

    #[inline]
    fn completed(&self) -> Stamp {
        self.queue.timeline().progress().completed()
    }

    /// Whether work of `stamps` would go past the period since the last checkpoint or host wait.
    #[inline]
    fn ends_period(&self, stamps: Stamp) -> bool {
        let start = self.state.last_checkpoint.max(self.completed());
        (self.state.last_stamp + stamps).saturating_sub(start) > CHECKPOINT_PERIOD
    }

    /// Where the device must be before work of `stamps` is added, so that the driver's queue does
    /// not fill. `None` if there is room, or the stream is held.
    pub(crate) fn throttle(&self, stamps: Stamp) -> Option<Position> {
        let last = self.state.last_stamp;
        let stamp = (last + stamps).saturating_sub(MOST_UNFINISHED).min(self.state.last_work);
        let is_held =
            || self.state.gates.any_closed() || self.completed() < self.state.stalled_before;
        (stamps > 1 && self.completed() < stamp && !is_held() && !self.is_captured_by_others())
            .then(|| Position { stamp, ..self.position() })
    }

    /// Stops throttling the stream until the device has reached `stamp`.
    pub(crate) fn note_stall(&mut self, stamp: Stamp) {
        self.state.stalled_before = stamp;
    }
}

/// Events.
impl StreamGuard<'_> {
    /// Records an event that is no checkpoint: one for a capture.
    pub(crate) fn record_event(&self, is_timed: bool) -> Result<RawEvent> {
        let gates = self.state.gates.clone();
        // SAFETY: the stream is alive, and its context is current.
        unsafe { RawEvent::record(self.queue.context(), self.raw(), is_timed, gates) }
    }

    pub(crate) fn checkpoint(&mut self, call: &'static str) -> Result<Checkpoint> {
        self.checkpoint_with(call, false)
    }

    pub(crate) fn checkpoint_with(
        &mut self,
        call: &'static str,
        is_timed: bool,
    ) -> Result<Checkpoint> {
        self.refuse_foreign_capture(call)?;
        let event = Arc::new(self.record_event(is_timed)?);
        let position = self.position();
        (self.state.last_checkpoint, self.state.is_checkpoint_due) = (position.stamp, false);
        let pending =
            position.timeline.add_checkpoint(position.stamp, self.last_work(), event.clone());
        if pending.is_multiple_of(REFRESH_EVERY) {
            position.timeline.refresh();
        }
        Ok(Checkpoint { position, event })
    }

    /// Records a checkpoint before work of `stamps`, if one is due or has been asked for. With
    /// `may_wait`, earlier work gets one anyway, so that nobody waits for it behind the new work.
    pub(crate) fn checkpoint_if_due(
        &mut self,
        call: &'static str,
        stamps: Stamp,
        may_wait: bool,
    ) -> Result<()> {
        let is_covered = self.state.last_checkpoint.max(self.completed()) >= self.state.last_stamp;
        let is_due = self.state.is_checkpoint_due && self.completed() < self.state.last_work.max(1)
            || may_wait
            || self.ends_period(stamps);
        self.state.is_checkpoint_due = false;
        if (is_due && !is_covered || self.queue.timeline().wants_checkpoint())
            && !self.is_captured_by_others()
        {
            self.checkpoint(call)?;
        }
        Ok(())
    }

    /// Orders later work after `event`.
    pub(crate) fn wait(&mut self, call: &'static str, event: &RawEvent) -> Result<()> {
        let is_gated = !self.is_captured() && event.gates().any_closed();
        if is_gated {
            self.checkpoint_if_due(call, 0, true)?;
            self.admit(call, self.load_here(QueueLoad::NONE, 1))?;
        }
        // SAFETY: the stream and the event are alive.
        unsafe { driver!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) }?;
        if is_gated {
            self.state.gates.inherit(event.gates());
        }
        Ok(())
    }

    /// Orders later work after work on another stream.
    pub(crate) fn follow(&mut self, call: &'static str, dependency: &Dependency) -> Result<()> {
        let id = dependency.timeline.id();
        let place = id as usize % self.state.followed.len();
        let (last_id, last_stamp) = self.state.followed[place];
        if last_id == id && last_stamp >= dependency.stamp && !dependency.to_tail {
            return Ok(());
        }
        self.refuse_foreign_capture(call)?;
        // The thread that has the other stream may be waiting for a checkpoint on this one.
        let serve_others = || match self.queue.timeline().wants_checkpoint() {
            true => self.checkpoint(call).map(drop),
            false => Ok(()),
        };
        if let Some((stamp, event)) = dependency.checkpoint(call, serve_others)? {
            self.wait(call, &event)?;
            self.state.followed[place] = (id, stamp);
        }
        Ok(())
    }

    /// Whether all that is in the driver's queue has ended. The stream must not be in a capture of ours.
    pub(crate) fn has_ended(&self, call: &'static str) -> Result<bool> {
        self.refuse_foreign_capture(call)?;
        // SAFETY: the stream is alive.
        finished("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw()) })
    }

    /// Like [`Self::has_ended`], and notes the answer on the timeline. So it is not for the work
    /// closure of `submit`, where the timeline is ahead of the driver.
    pub(super) fn is_idle(&self, call: &'static str) -> Result<bool> {
        self.queue.timeline().observe(self.state.last_stamp, self.has_ended(call))
    }

    /// Ends the timeline of a stream that has no handle left.
    pub(super) fn finish(mut self) -> Result<()> {
        let (raw, timeline) = (self.raw(), self.queue.timeline());
        // SAFETY: they are this stream's, and a guard for clean-up is never for a captured one.
        unsafe { self.state.spares.free_all(raw) };
        let ended = self.is_idle("drop").and_then(|is_idle| {
            if !is_idle {
                timeline.add_checkpoint(
                    FINAL,
                    self.last_work(),
                    Arc::new(self.record_event(false)?),
                );
            }
            Ok(is_idle)
        });
        match timeline.observe(FINAL, ended) {
            Err(error) if !error.is_fatal() => return Err(error),
            _ => self.state.is_finished = true,
        }
        timeline.set_queue(None);
        Ok(())
    }
}
