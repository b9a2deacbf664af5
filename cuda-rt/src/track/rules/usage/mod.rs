//! A resource's side of tracking: which streams have used it, and when. No FFI here.
//!
//! Every launch has to know what its buffers conflict with, and cannot afford a lock for each. But most
//! resources stay on one stream. That stream is the *owner*: it may use the whole resource after one
//! compare. All other uses are in the resource's [`Ledger`], each with a grant to repeat it.
//!
//! Invariant: a stream has a right, as owner or by a grant, only while it is ordered after every
//! conflicting use on other streams.
//!
//! Limit: another library's work has no stamps. Where there may be some, a use is taken to last until
//! the tail of its stream.

mod dependency;
mod ledger;
mod request;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use dependency::{Dependency, LastUses};
use dependency::{merge, progress};
use ledger::{Ledger, UseTime};
pub(crate) use request::{Request, acquire};

use super::access::{Access, ByteRange};
use super::grant::{GrantKey, LastUse, Progress, Stamp};
use crate::base::sync::{AtomicU64, Mutex, Rank};

/// No timeline has this id.
const NO_OWNER: u64 = 0;

/// The uses of one resource. `T` is a timeline.
#[derive(Debug)]
pub(crate) struct Usage<T> {
    /// The id of the owner's timeline. It changes only under the ledger's lock.
    owner: AtomicU64,
    /// By [`Access`]: the owner's last read and last write.
    owner_uses: [LastUse; 2],
    ledger: Mutex<Ledger<T>>,
}

/// The stamps of an owner's last read and last write. Each is 0 if there was none.
struct OwnerStamps {
    read: Stamp,
    write: Stamp,
}

impl<T: AsRef<Progress>> Usage<T> {
    /// `made` is the work that creates the resource, if any. It counts as a write.
    #[inline]
    pub(crate) fn new(made: Option<(Arc<T>, Stamp)>) -> Self {
        let (owner, stamp) = made.unzip();
        Self {
            owner: AtomicU64::new(owner.as_ref().map_or(NO_OWNER, |owner| progress(owner).id)),
            owner_uses: [LastUse::new(0, 0), LastUse::new(stamp.unwrap_or(0), 0)],
            ledger: Mutex::new(Rank::Resource, Ledger::new(owner)),
        }
    }

    /// Makes `timeline` the owner, with one use at `stamp`.
    fn set_owner(&self, ledger: &mut Ledger<T>, timeline: &Arc<T>, access: Access, stamp: Stamp) {
        for kind in Access::BOTH {
            let stamp = if kind == access { stamp } else { 0 };
            self.owner_uses[kind as usize].set(stamp, ledger.checkpoints[kind as usize]);
        }
        self.owner.store(progress(timeline).id, Relaxed);
        ledger.owner = Some(timeline.clone());
    }

    #[inline]
    fn owner_stamps(&self) -> OwnerStamps {
        OwnerStamps {
            read: self.owner_uses[Access::Read as usize].stamp(),
            write: self.owner_uses[Access::Write as usize].stamp(),
        }
    }

    /// Takes the owner's right away. The stamps that this returns are final.
    fn stop_owner(&self, owner: &Arc<T>) -> OwnerStamps {
        self.owner.store(NO_OWNER, Relaxed);
        progress(owner).await_stampers();
        self.owner_stamps()
    }

    /// Takes the owner's right away, and moves its uses into the ledger.
    fn revoke_owner(&self, ledger: &mut Ledger<T>) {
        let Some(owner) = ledger.owner.take() else { return };
        let OwnerStamps { read, write } = self.stop_owner(&owner);
        if write > 0 {
            ledger.tracker.add(ByteRange::ALL, Access::Write, UseTime::at(owner.clone(), write));
        }
        if read > write {
            ledger.tracker.add(ByteRange::ALL, Access::Read, UseTime::at(owner, read));
        }
    }

    /// A short cut for [`acquire`] of one write of the whole at `stamp`, if the only uses are
    /// another owner's. Returns those uses, which the stream must then wait for.
    #[inline]
    pub(crate) fn try_take_over(&self, timeline: &Arc<T>, stamp: Stamp) -> Option<Dependency<T>> {
        let owner_id = self.owner.load(Relaxed);
        if owner_id == NO_OWNER || owner_id == progress(timeline).id {
            return None;
        }
        let ledger = &mut *self.ledger.lock();
        if ledger.tracker.len() > 0 {
            return None;
        }
        let earlier = ledger.owner.take_if(|owner| !Arc::ptr_eq(owner, timeline))?;
        let OwnerStamps { read, write } = self.stop_owner(&earlier);
        if read > write {
            ledger.want_checkpoints(Access::Read);
        }
        if write > 0 {
            ledger.want_checkpoints(Access::Write);
        }
        self.set_owner(ledger, timeline, Access::Write, stamp);
        let to_tail = ledger.is_foreign || progress(&earlier).is_adopted;
        Some(Dependency { timeline: earlier, stamp: read.max(write), to_tail })
    }

    /// Makes every later use follow `stamp`, for work that the recorded uses are not ordered after.
    pub(crate) fn add_unordered(&self, timeline: &Arc<T>, stamp: Stamp) {
        let mut ledger = self.ledger.lock();
        self.revoke_owner(&mut ledger);
        ledger.close_all();
        ledger.tracker.add(ByteRange::ALL, Access::Write, UseTime::at(timeline.clone(), stamp));
    }

    /// Revokes each stream's grant for a version of a graph that uses this resource.
    pub(crate) fn revoke_version(&self, version: u64) {
        for tracked in self.ledger.lock().tracker.iter() {
            if tracked.when.grant.key == Some(GrantKey::Graph(version)) {
                tracked.when.revoke();
            }
        }
    }

    #[cfg(test)]
    pub(super) fn tracked_uses(&self) -> usize {
        self.ledger.lock().tracker.len()
    }

    /// From now on a use lasts until the tail of its stream, since foreign work has no stamps.
    pub(crate) fn set_foreign(&self) {
        self.ledger.lock().is_foreign = true;
    }

    /// Says that the stream's uses so far, and any foreign work among them, end at `stamp`.
    pub(crate) fn hand_over(&self, timeline: &Arc<T>, stamp: Stamp) {
        let mut ledger = self.ledger.lock();
        if self.owner.load(Relaxed) == progress(timeline).id {
            self.revoke_owner(&mut ledger);
        }
        ledger.hand_over(timeline, stamp);
    }

    /// Keeps new work off the resource until [`Self::unmap`], and returns what is left on `range`.
    pub(crate) fn map(&self, range: ByteRange) -> Vec<Dependency<T>> {
        self.ledger.lock().is_mapped = true;
        self.unfinished(range)
    }

    pub(crate) fn unmap(&self) {
        self.ledger.lock().is_mapped = false;
    }

    /// The work so far that may still use `range`. This revokes every right.
    pub(crate) fn unfinished(&self, range: ByteRange) -> Vec<Dependency<T>> {
        let mut ledger = self.ledger.lock();
        self.revoke_owner(&mut ledger);
        // A buffer that was mapped or resized once usually is again.
        for access in Access::BOTH {
            ledger.want_checkpoints(access);
        }
        ledger.close_for_range(range)
    }

    /// Ends the tracking. This must come before the drop, since grants name `self` by its address.
    #[inline]
    pub(crate) fn finish(&mut self) -> LastUses<T> {
        let OwnerStamps { read, write } = self.owner_stamps();
        let ledger = self.ledger.get_mut();
        let owner = ledger.owner.take().map(|timeline| Dependency {
            to_tail: ledger.is_foreign || progress(&timeline).is_adopted,
            timeline,
            stamp: read.max(write),
        });
        match owner {
            Some(owner) if ledger.tracker.len() == 0 => LastUses::OneStream(owner),
            owner => Self::finish_tracked(ledger, owner),
        }
    }

    fn finish_tracked(ledger: &mut Ledger<T>, owner: Option<Dependency<T>>) -> LastUses<T> {
        let mut dependencies = ledger.close_all();
        dependencies.extend(owner);
        merge(&mut dependencies);
        if dependencies.is_empty()
            && let Some(write) = ledger.tracker.list(Access::Write).take().last()
        {
            let last_writer =
                Dependency { timeline: write.when.timeline, stamp: 0, to_tail: false };
            return LastUses::OneStream(last_writer);
        }
        match <[_; 1]>::try_from(dependencies) {
            Ok([only]) => LastUses::OneStream(only),
            Err(dependencies) => LastUses::Streams(dependencies),
        }
    }
}
