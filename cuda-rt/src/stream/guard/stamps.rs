//! Numbering a stream's work, and keeping the host from running too far ahead of it.

use std::sync::Arc;

use super::StreamGuard;
use crate::stream::load::STAMPS_PER_ENTRY;
use crate::stream::{Position, Timeline};
use crate::track::{Stamp, Stamper};

/// The most work between two checkpoints. Their cost cannot be measured at this distance.
const CHECKPOINT_PERIOD: Stamp = 128 * STAMPS_PER_ENTRY;
/// A submission waits until no more work than this is unfinished. Warm ones may add one period to
/// it, which still leaves room in the driver's queue.
const MOST_UNFINISHED: Stamp = 832 * STAMPS_PER_ENTRY;

impl<'a> StreamGuard<'a> {
    pub(in crate::stream) fn last_stamp(&self) -> Stamp {
        self.state.last_stamp
    }

    pub(in crate::stream) fn last_work(&self) -> Stamp {
        self.state.last_work
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &'a Arc<Timeline> {
        self.queue.timeline()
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
    pub(super) fn completed(&self) -> Stamp {
        self.queue.timeline().progress().completed()
    }

    /// Whether work of `stamps` would go past the period since the last checkpoint or host wait.
    #[inline]
    pub(super) fn ends_period(&self, stamps: Stamp) -> bool {
        let start = self.state.last_checkpoint.max(self.completed());
        (self.state.last_stamp + stamps).saturating_sub(start) > CHECKPOINT_PERIOD
    }

    /// Whether even a programmatic launch must follow a checkpoint, and lose its overlap. A throttled
    /// thread waits for a checkpoint, so with fewer the device would run out of work meanwhile.
    pub(crate) fn is_checkpoint_overdue(&self) -> bool {
        let start = self.state.last_checkpoint.max(self.completed());
        self.state.last_stamp.saturating_sub(start) > 3 * CHECKPOINT_PERIOD
    }

    /// Whether a warm submission may add work of `stamps` without [`Self::throttle`].
    #[inline]
    pub(super) fn has_room(&self, stamps: Stamp) -> bool {
        let unfinished = (self.state.last_stamp + stamps).saturating_sub(self.completed());
        unfinished <= MOST_UNFINISHED + CHECKPOINT_PERIOD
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
