//! Finding the checkpoint for a stamp, or recording one.
//!
//! Recording needs the stream's guard, and the caller may have another stream's. So a lookup only tries
//! that lock. If it is taken, the lookup asks its holder for a checkpoint, and reports [`Lookup::Busy`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Checkpoints, Entry, Timeline};
use crate::base::error::Result;
use crate::base::time;
use crate::track::deferred::{When, defer};
use crate::track::{FINAL, Queue, Stamp};

enum Lookup {
    /// The host has seen the work end, so no checkpoint is needed.
    Completed,
    Found(Entry),
    /// There is no checkpoint yet, and none can be recorded now.
    Busy,
}

/// Why a checkpoint is looked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// To wait for it.
    Wait,
    /// To wait for foreign work too. That has no stamps, so the checkpoint has to be a new one: not among
    /// the first `recorded`.
    WaitForTail { recorded: u64 },
    /// To clean up, which must neither block nor disturb whoever is using the stream.
    Cleanup,
}

impl Timeline {
    /// What is known without recording a checkpoint.
    fn find_in(&self, checkpoints: &Checkpoints, stamp: Stamp, purpose: Purpose) -> Option<Lookup> {
        let Checkpoints { pending, recorded, queue } = checkpoints;
        let mut needed = stamp;
        let mut first_usable = 0;
        let mut trusts_stamps = true;
        if let Purpose::WaitForTail { recorded: too_old } = purpose {
            if queue.is_none() {
                needed = FINAL;
            } else {
                let forgotten = recorded - pending.len() as u64;
                first_usable = too_old.saturating_sub(forgotten) as usize;
            }
            trusts_stamps = needed == FINAL;
        }
        if trusts_stamps && self.progress.completed() >= needed {
            return Some(Lookup::Completed);
        }
        let index = pending.partition_point(|entry| entry.stamp < needed).max(first_usable);
        pending.get(index).cloned().map(Lookup::Found)
    }

    fn find(&self, stamp: Stamp, purpose: Purpose) -> Option<Lookup> {
        self.find_in(&self.checkpoints.lock(), stamp, purpose)
    }

    /// The first checkpoint at or after `stamp`. This records one if there is none, but never waits.
    fn lookup(&self, call: &'static str, stamp: Stamp, purpose: Purpose) -> Result<Lookup> {
        let checkpoints = self.checkpoints.lock();
        if let Some(found) = self.find_in(&checkpoints, stamp, purpose) {
            return Ok(found);
        }
        let queue = checkpoints.queue.clone();
        drop(checkpoints);
        let found = self.record(call, queue.as_deref(), stamp, purpose);
        // The stream may have been dropped meanwhile, and the caller may hold another stream's lock.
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
        let guard = match queue {
            Some(queue) if purpose == Purpose::Cleanup => queue.try_lock_for_cleanup(),
            Some(queue) => queue.try_lock(call, Duration::ZERO)?,
            None => None,
        };
        let Some(mut guard) = guard else {
            self.checkpoints_wanted.fetch_max(1, Relaxed);
            return Ok(Lookup::Busy);
        };
        if guard.last_checkpoint() >= stamp
            && let Some(just_recorded) = self.find(stamp, purpose)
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

    /// Like [`Self::lookup`], but waits for a thread that is in the middle of a submission, and calls
    /// `meanwhile` between tries. `None` if the work has ended well.
    pub(super) fn await_lookup(
        &self,
        call: &'static str,
        stamp: Stamp,
        to_tail: bool,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<Option<Entry>> {
        let purpose = if to_tail {
            Purpose::WaitForTail { recorded: self.checkpoints.lock().recorded }
        } else {
            Purpose::Wait
        };
        let found = time::poll_for_ever(|_| match self.lookup(call, stamp, purpose) {
            Ok(Lookup::Busy) => meanwhile().err().map(Err),
            outcome => Some(outcome),
        })?;
        if let Lookup::Found(entry) = found {
            return Ok(Some(entry));
        }
        match self.fault.get() {
            Some(fault) => Err(fault.clone()),
            None => Ok(None),
        }
    }

    /// Whether the device will touch nothing more before `stamp`. This never blocks, and says false
    /// when it cannot tell.
    pub(crate) fn has_reached(self: &Arc<Self>, stamp: Stamp) -> bool {
        if self.progress.completed() < stamp {
            // Both calls note their answer in `progress`.
            match self.lookup("drop", stamp, Purpose::Cleanup) {
                Ok(Lookup::Found(entry)) if !entry.event.gates().any_closed() => {
                    let _ = self.query(&entry, "drop");
                }
                Ok(_) => {}
                Err(error) => _ = self.observe(stamp, Err(error)),
            }
        }
        self.progress.completed() >= stamp
    }

    /// A stamp that comes after all that is queued now, foreign work included. `None` if another
    /// thread has the stream.
    pub(crate) fn try_stamp_tail(&self) -> Option<Stamp> {
        let Some(queue) = self.queue() else { return Some(FINAL) };
        let Ok(Some(mut guard)) = queue.try_lock("drop", Duration::ZERO) else { return None };
        Some(guard.stamp_tail())
    }
}
