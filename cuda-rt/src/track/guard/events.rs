//! Recording checkpoints on a stream, and making it wait for other streams' checkpoints.

use std::sync::Arc;

use cuda_sys::driver as sys;

use super::StreamGuard;
use crate::base::error::{Result, driver, finished};
use crate::driver::RawEvent;
use crate::track::{Checkpoint, Dependency, FINAL, Stamp, TrackedEvent};

/// Passed checkpoints are looked for each time that so many more are pending.
const REFRESH_EVERY: usize = 64;

impl StreamGuard<'_> {
    /// Records an event that is no checkpoint: one for a capture.
    pub(crate) fn record_event(&self, is_timed: bool) -> Result<TrackedEvent> {
        // SAFETY: the stream is alive, and its context is current.
        let raw = unsafe { RawEvent::record(self.queue.context(), self.raw(), is_timed) }?;
        let gates = self.state.gates.clone();
        Ok(TrackedEvent::new(raw, gates, self.state.last_wait, self.may_be_held()))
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
        self.refuse_foreign_capture(call)?;
        let event = self.record_event(is_timed)?;
        // Such a capture may have begun just now, and a query of the event would break it.
        if let Err(error) = self.refuse_foreign_capture(call) {
            drop(event.never_reused());
            return Err(error);
        }
        let (event, stamp) = (Arc::new(event), self.state.last_stamp);
        (self.state.last_checkpoint, self.state.is_checkpoint_due) = (stamp, false);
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
        let is_covered = self.state.last_checkpoint.max(self.completed()) >= self.state.last_stamp;
        let is_due = self.state.is_checkpoint_due && self.completed() < self.state.last_work.max(1)
            || may_wait
            || self.ends_period(stamps);
        self.state.is_checkpoint_due = false;
        if (is_due && !is_covered || self.queue.timeline().wants_checkpoint())
            && !self.is_captured_by_others()
        {
            self.record_checkpoint(call, false)?;
        }
        Ok(())
    }

    /// Orders later work after `event`.
    pub(crate) fn wait(&mut self, call: &'static str, event: &TrackedEvent) -> Result<()> {
        let is_gated = !self.is_captured() && event.gates().any_closed();
        if is_gated || event.may_be_held && !self.is_captured() {
            self.checkpoint_if_due(call, 0, true)?;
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
    /// is refused behind a gate of this thread.
    pub(crate) fn follow(
        &mut self,
        call: &'static str,
        dependency: &Dependency,
        awaits: bool,
    ) -> Result<()> {
        let id = dependency.timeline.id();
        let place = id as usize % self.state.followed.len();
        let (last_id, last_stamp) = self.state.followed[place];
        if last_id == id && last_stamp >= dependency.stamp && !dependency.to_tail {
            return Ok(());
        }
        self.refuse_foreign_capture(call)?;
        // The thread that has the other stream may be waiting for a checkpoint on this one.
        let serve_others = || match self.queue.timeline().wants_checkpoint() {
            true => self.record_checkpoint(call, false).map(drop),
            false => Ok(()),
        };
        if let Some((stamp, event)) = dependency.checkpoint(call, serve_others)? {
            if awaits {
                event.gates().check(call)?;
            }
            self.wait(call, &event)?;
            self.state.followed[place] = (id, stamp);
        }
        Ok(())
    }

    /// Whether all that is in the driver's queue has ended. The stream must not be in a capture of ours.
    pub(crate) fn has_ended(&self, call: &'static str) -> Result<bool> {
        self.refuse_foreign_capture(call)?;
        crate::base::process::guarded!(Driver, "cuStreamQuery", {
            // SAFETY: the stream is alive.
            finished("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw()) })
        })
    }

    /// Sends on the work that the driver has held back. See `Device::holds_work_back`.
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
        let timeline = self.queue.timeline();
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
