//! The record of a resource's uses, which lies under the resource's lock.
//!
//! Each use adds an entry, so the ledger prunes itself: finished uses are forgotten, and those that can
//! never be seen to finish are joined.

use std::sync::Arc;

use super::dependency::{Dependency, is_over, merge, progress};
use crate::track::rules::access::{Access, AccessTracker, ByteRange, StreamUse};
use crate::track::rules::grant::{FINAL, Grant, GrantKey, Progress, Stamp};

/// After another stream has had to follow a read, or a write, so many of the next ones get a
/// checkpoint. The limit spares a buffer that moved only once.
const CHECKPOINTS_AFTER_CROSSING: u32 = 256;
/// The fewest uses among which finished ones are looked for.
const FEWEST_TO_PRUNE: usize = 16;
/// With more uses than this, pruning also revokes the grants for parts whose work has ended.
const MOST_GRANTS: usize = 256;

/// The stream and the stamp of a tracked use.
#[derive(Debug)]
pub(super) struct UseTime<T> {
    pub(super) timeline: Arc<T>,
    /// Holds the stamp, which moves on while the grant is open.
    pub(super) grant: Arc<Grant>,
    /// `Stream::hand_over` has said that no foreign work on the resource comes after the stamp.
    is_handed_over: bool,
}

impl<T: AsRef<Progress>> UseTime<T> {
    pub(super) fn new(timeline: Arc<T>, grant: Arc<Grant>) -> Self {
        Self { timeline, grant, is_handed_over: false }
    }

    /// A use that the stream has no right to repeat.
    pub(super) fn at(timeline: Arc<T>, stamp: Stamp) -> Self {
        Self::new(timeline, Grant::closed(stamp))
    }

    fn stamp(&self) -> Stamp {
        self.grant.last.stamp()
    }

    /// See [`Dependency::to_tail`], and for the argument [`Ledger::is_foreign`].
    fn lasts_to_tail(&self, is_foreign: bool) -> bool {
        !self.is_handed_over && (is_foreign || progress(&self.timeline).is_adopted)
    }

    /// While the grant is open, this can become false again.
    fn is_over(&self, is_foreign: bool) -> bool {
        is_over(progress(&self.timeline), self.stamp(), self.lasts_to_tail(is_foreign))
    }

    pub(super) fn revoke(&self) {
        progress(&self.timeline).revoke(&self.grant);
    }

    /// Revokes the grant, and returns the work that may still run.
    fn close(&self, is_foreign: bool) -> Option<Dependency<T>> {
        self.revoke();
        if self.is_over(is_foreign) {
            return None;
        }
        let to_tail = self.lasts_to_tail(is_foreign);
        Some(Dependency { timeline: self.timeline.clone(), stamp: self.stamp(), to_tail })
    }
}

#[derive(Debug)]
pub(super) struct Ledger<T> {
    /// The timeline that `Usage::owner` names.
    pub(super) owner: Option<Arc<T>>,
    /// All uses but the owner's.
    pub(super) tracker: AccessTracker<UseTime<T>>,
    /// The number of uses at which [`Self::prune`] next does its work.
    prune_at: usize,
    /// By [`Access`]: how many more uses get a checkpoint. See [`CHECKPOINTS_AFTER_CROSSING`].
    pub(super) checkpoints: [u32; 2],
    /// Another library uses the memory too.
    pub(super) is_foreign: bool,
    /// The host is using the memory, so the device may not.
    pub(super) is_mapped: bool,
}

impl<T: AsRef<Progress>> Ledger<T> {
    #[inline]
    pub(super) fn new(owner: Option<Arc<T>>) -> Self {
        Self {
            owner,
            tracker: AccessTracker::default(),
            prune_at: FEWEST_TO_PRUNE,
            checkpoints: [0; 2],
            is_foreign: false,
            is_mapped: false,
        }
    }

    /// Revokes what conflicts with a use on `timeline`, and adds it to `dependencies`.
    pub(super) fn order(
        &mut self,
        timeline: &Arc<T>,
        range: ByteRange,
        access: Access,
        dependencies: &mut Vec<Dependency<T>>,
    ) {
        self.tracker.order(range, access, |earlier, earlier_access| {
            if Arc::ptr_eq(&earlier.timeline, timeline) {
                // The stream's own order covers the earlier use, unless it may be repeated.
                return !earlier.grant.is_open();
            }
            self.checkpoints[earlier_access as usize] = CHECKPOINTS_AFTER_CROSSING;
            dependencies.extend(earlier.close(self.is_foreign));
            true
        });
    }

    /// Lets the first reader of a finished upload become its owner. True if no use is left.
    pub(super) fn clear_if_only_finished_writes(&mut self) -> bool {
        let is_finished =
            |when: &UseTime<T>| !when.grant.is_open() && when.is_over(self.is_foreign);
        let is_clear = self.tracker.list(Access::Read).len() == 0
            && self.tracker.iter().all(|write| is_finished(&write.when));
        if is_clear {
            self.tracker = AccessTracker::default();
        }
        is_clear
    }

    /// Notes that a use of this kind has been waited for, as the next ones then probably are.
    #[inline]
    pub(super) fn want_checkpoints(&mut self, access: Access) {
        self.checkpoints[access as usize] = CHECKPOINTS_AFTER_CROSSING;
    }

    /// How many uses of this kind get a checkpoint, from the one in hand on.
    pub(super) fn take_checkpoints(&mut self, access: Access) -> u32 {
        let left = self.checkpoints[access as usize];
        self.checkpoints[access as usize] = left.saturating_sub(1);
        left
    }

    /// Forgets finished uses, each time that their number has doubled.
    pub(super) fn prune(&mut self) {
        let len = self.tracker.len();
        if len < self.prune_at {
            return;
        }
        self.tracker.retain(|StreamUse { range, when, .. }| {
            // A stream has only one grant for the whole of each kind, and one for each live graph.
            let is_bounded = range.is_all() || matches!(when.grant.key, Some(GrantKey::Graph(_)));
            let may_repeat = when.grant.is_open() && progress(&when.timeline).completed() != FINAL;
            if may_repeat && (is_bounded || len <= MOST_GRANTS) {
                return true;
            }
            if when.lasts_to_tail(self.is_foreign) {
                // The use is over only when its stream is dropped. Revoked, it can be joined to others.
                when.revoke();
            }
            // The stream may repeat a finished use until `close` has revoked the grant.
            !when.is_over(self.is_foreign) || when.close(self.is_foreign).is_some()
        });
        for access in Access::BOTH {
            self.join_uses_to_tail(access);
        }
        self.prune_at = FEWEST_TO_PRUNE.max(self.tracker.len() * 2);
    }

    /// Joins the closed uses that last to the tail of one stream, where their ranges touch. Whoever
    /// follows any of them waits for that same tail, so this adds no wait.
    fn join_uses_to_tail(&mut self, access: Access) {
        let is_foreign = self.is_foreign;
        let can_join = |tracked: &StreamUse<UseTime<T>>| {
            tracked.when.lasts_to_tail(is_foreign) && !tracked.when.grant.is_open()
        };
        let list = self.tracker.list(access);
        if !list.iter().any(can_join) {
            return;
        }
        let (mut to_join, others): (Vec<_>, Vec<_>) = list.take().partition(can_join);
        to_join
            .sort_unstable_by_key(|tracked| (progress(&tracked.when.timeline).id, tracked.range));
        to_join.dedup_by(|next, kept| {
            let is_same_stream = Arc::ptr_eq(&next.when.timeline, &kept.when.timeline);
            let touches = is_same_stream && next.range.start <= kept.range.end;
            if touches {
                kept.range = kept.range.hull(next.range);
                kept.is_followed = false;
                if next.when.stamp() > kept.when.stamp() {
                    kept.when.grant = next.when.grant.clone();
                }
            }
            touches
        });
        for tracked in to_join.into_iter().chain(others) {
            list.add(tracked);
        }
    }

    /// See `Usage::hand_over`.
    pub(super) fn hand_over(&mut self, timeline: &Arc<T>, stamp: Stamp) {
        self.tracker.retain(|StreamUse { when, is_followed, .. }| {
            if Arc::ptr_eq(&when.timeline, timeline) && !when.is_handed_over {
                when.revoke();
                // A use that later work has followed ends at its own stamp, unless foreign work extends it.
                *is_followed &= !when.lasts_to_tail(self.is_foreign);
                let end = if *is_followed { when.stamp() } else { stamp };
                when.grant = Grant::closed(end);
                when.is_handed_over = true;
            }
            true
        });
    }

    /// Revokes every grant, and returns the work that must end before all uses have.
    pub(super) fn close_all(&self) -> Vec<Dependency<T>> {
        self.close_and_list(|tracked, work| work.to_tail || !tracked.is_followed)
    }

    /// Revokes every grant, and returns the work that may still use `range`.
    pub(super) fn close_for_range(&self, range: ByteRange) -> Vec<Dependency<T>> {
        self.close_and_list(|tracked, _| tracked.range.overlaps(range))
    }

    fn close_and_list(
        &self,
        is_wanted: impl Fn(&StreamUse<UseTime<T>>, &Dependency<T>) -> bool,
    ) -> Vec<Dependency<T>> {
        let mut dependencies = Vec::new();
        for tracked in self.tracker.iter() {
            if let Some(work) = tracked.when.close(self.is_foreign)
                && is_wanted(tracked, &work)
            {
                dependencies.push(work);
            }
        }
        merge(&mut dependencies);
        dependencies
    }
}
