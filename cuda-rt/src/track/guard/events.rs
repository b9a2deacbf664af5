//! Recording checkpoints on a stream, and making it wait for other streams' checkpoints.

use std::sync::Arc;

use cuda_sys::driver as sys;

use super::{Followed, StreamGuard};
use crate::base::error::{Result, driver, finished};
use crate::base::process::guarded;
use crate::driver::RawEvent;
use crate::track::{Checkpoint, Dependency, FINAL, FIRST, Stamp, TrackedEvent};

/// Passed checkpoints are looked for each time that so many more are pending.
const REFRESH_EVERY: usize = 64;

impl StreamGuard<'_> {
    /// Records an event that is no checkpoint: one for a capture.
    pub(crate) fn record_event(&self, is_timed: bool) -> Result<TrackedEvent> {
        // SAFETY: the stream is alive, and its context is current.
        let raw = unsafe { RawEvent::record(self.queue.context(), self.raw(), is_timed) }?;
        let gates = self.state.gates.for_new_event(self.timeline().ordinal());
        Ok(TrackedEvent::new(raw, gates, self.state.last_wait, self.may_be_held()))
    }

    /// Records an event for the trace. `None` in any capture, or if the driver refuses.
    pub(crate) fn record_for_trace(&self, is_timed: bool) -> Option<Arc<RawEvent>> {
        let is_barred = self.queue.check_legacy_checkpoint("Trace").is_err();
        if is_barred || self.is_captured() || self.is_captured_by_others() {
            return None;
        }
        // SAFETY: the stream is alive, and its context is current.
        let mut event =
            unsafe { RawEvent::record(self.queue.context(), self.raw(), is_timed) }.ok()?;
        // Another library's capture may have begun just now, and a query of the event would break it.
        if self.is_captured_by_others() {
            event.forbid_reuse();
            return None;
        }
        Some(Arc::new(event))
    }

    pub(crate) fn checkpoint(&mut self, call: &'static str) -> Result<Checkpoint> {
        self.checkpoint_with(call, false)
    }

    pub(crate) fn checkpoint_with(
        &mut self,
        call: &'static str,
        is_timed: bool,
    ) -> Result<Checkpoint> {
        let event = self.record_checkpoint(call, is_timed)?;
        Ok(Checkpoint { position: self.position(), event })
    }

    /// Returns the event, which stands at [`Self::last_stamp`].
    pub(in crate::track) fn record_checkpoint(
        &mut self,
        call: &'static str,
        is_timed: bool,
    ) -> Result<Arc<TrackedEvent>> {
        self.queue.check_legacy_checkpoint(call)?;
        self.refuse_foreign_capture(call)?;
        let event = self.record_event(is_timed)?;
        // Such a capture may have begun just now, and a query of the event would break it.
        if let Err(error) = self.refuse_foreign_capture(call) {
            drop(event.never_reused());
            return Err(error);
        }
        let event = Arc::new(event);
        let stamp = self.state.last_stamp;
        self.state.last_checkpoint = stamp;
        self.state.is_checkpoint_due = false;
        let pending = self.timeline().add_checkpoint(stamp, self.last_work(), event.clone());
        if pending.is_multiple_of(REFRESH_EVERY) {
            self.timeline().refresh();
        }
        Ok(event)
    }

    pub(in crate::track) fn last_checkpoint(&self) -> Stamp {
        self.state.last_checkpoint
    }

    /// Records a checkpoint before work of `stamps`, if one is due or has been asked for. With
    /// `may_wait`, earlier work gets one anyway, so that nobody waits for it behind the new work.
    pub(crate) fn checkpoint_if_due(
        &mut self,
        call: &'static str,
        stamps: Stamp,
        may_wait: bool,
    ) -> Result<()> {
        let is_covered = self.covered() >= self.state.last_stamp;
        let is_last_work_pending = self.completed() < self.state.last_work.max(FIRST);
        let follows_last_work = self.state.is_checkpoint_due && is_last_work_pending;
        let is_due = !is_covered && (follows_last_work || may_wait || self.ends_period(stamps));
        self.state.is_checkpoint_due = false;
        if (is_due || self.timeline().wants_checkpoint()) && !self.is_captured_by_others() {
            self.record_checkpoint(call, false)?;
        }
        Ok(())
    }

    /// Gives the work so far a checkpoint, before the stream comes to be held.
    pub(super) fn checkpoint_before_hold(&mut self, call: &'static str) -> Result<()> {
        self.checkpoint_if_due(call, 0, true)
    }

    /// Orders later work after `event`.
    pub(crate) fn wait(&mut self, call: &'static str, event: &TrackedEvent) -> Result<()> {
        let is_real = !self.is_captured();
        let is_gated = is_real && event.gates().any_closed();
        if is_gated || (is_real && event.may_be_held) {
            self.checkpoint_before_hold(call)?;
            self.note_wait();
        }
        // SAFETY: the stream and the event are alive.
        unsafe { driver!(cuStreamWaitEvent(self.raw(), event.handle(), 0)) }?;
        if is_gated {
            self.inherit_gates(event.gates());
        }
        Ok(())
    }

    /// Whether unfinished work may wait for the host or a peer.
    pub(crate) fn may_be_held(&self) -> bool {
        self.completed() < self.state.last_wait
    }

    /// Notes that the next work may wait for the host or a peer.
    pub(crate) fn note_wait(&mut self) {
        self.state.last_wait = self.next_stamp();
    }

    /// Orders later work after work on another stream. If the caller `awaits` the later work, that
    /// is refused behind a gate of this thread. Returns whether a wait had to be queued.
    pub(crate) fn follow(
        &mut self,
        call: &'static str,
        dependency: &Dependency,
        awaits: bool,
    ) -> Result<bool> {
        let timeline_id = dependency.timeline.id();
        let slot = timeline_id as usize % self.state.followed.len();
        let last = self.state.followed[slot];
        if last.timeline_id == timeline_id && last.stamp >= dependency.stamp && !dependency.to_tail
        {
            return Ok(false);
        }
        self.refuse_foreign_capture(call)?;
        // The thread that has the other stream may be waiting for a checkpoint on this one.
        let serve_others = || {
            if self.timeline().wants_checkpoint() {
                self.record_checkpoint(call, false)?;
            }
            Ok(())
        };
        let Some((stamp, event)) = dependency.checkpoint(call, serve_others)? else {
            return Ok(false);
        };
        if awaits {
            event.gates().check(call)?;
        }
        self.wait(call, &event)?;
        self.state.followed[slot] = Followed { timeline_id, stamp };
        Ok(true)
    }

    /// Whether all that is in the driver's queue has ended. The stream must not be in a capture of ours.
    pub(crate) fn has_ended(&self, call: &'static str) -> Result<bool> {
        self.refuse_foreign_capture(call)?;
        guarded!(Driver, "cuStreamQuery", {
            // SAFETY: the stream is alive.
            finished("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw()) })
        })
    }

    /// Sends on the work that the driver has kept in its own buffer. See `Device::holds_work_back`.
    #[cold]
    pub(crate) fn flush(&self) {
        if !self.is_captured() {
            let _ = self.has_ended("Stream");
        }
    }

    /// Like [`Self::has_ended`], and notes the answer on the timeline. So it is not for the work
    /// closure of `submit`, where the timeline is ahead of the driver.
    pub(crate) fn is_idle(&self, call: &'static str) -> Result<bool> {
        self.queue.timeline().observe(self.state.last_stamp, self.has_ended(call))
    }

    /// Ends the timeline of a stream that has no handle left.
    pub(in crate::track) fn finish(mut self) -> Result<()> {
        let timeline = self.timeline();
        if let Err(error) = timeline.observe(FINAL, self.checkpoint_at_end())
            && !error.is_fatal()
        {
            return Err(error);
        }
        self.state.is_finished = true;
        timeline.set_queue(None);
        Ok(())
    }

    /// Returns whether the stream is idle. If not, it records the checkpoint at [`FINAL`].
    fn checkpoint_at_end(&self) -> Result<bool> {
        if self.is_idle("drop")? {
            return Ok(true);
        }
        let event = Arc::new(self.record_event(false)?);
        self.timeline().add_checkpoint(FINAL, self.last_work(), event);
        Ok(false)
    }
}
