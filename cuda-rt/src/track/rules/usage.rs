//! A resource's side of tracking: which streams have used it, and when. No FFI here.
//!
//! Most resources stay on one stream. That stream is the *owner*: it may use the whole resource
//! after one compare, with no [`Grant`]. All other uses are in an [`AccessTracker`].
//!
//! Invariant: a stream has a right, as owner or by a grant, only while it is ordered after every
//! conflicting use on other streams.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::access::{Access, AccessTracker, ByteRange, StreamUse};
use super::grant::{FINAL, Grant, GrantKey, LastUse, Progress, Stamp, Stamper};
use crate::base::sync::{AtomicU64, Mutex, Rank};

/// After another stream has had to follow a read, or a write, so many of the next ones get a
/// checkpoint. The limit spares a buffer that moved only once.
const CHECKPOINTS_AFTER_CROSSING: u32 = 256;
/// The fewest uses among which finished ones are looked for.
const FEWEST_TO_PRUNE: usize = 16;
/// With more uses than this, the grants of parts go too, once their work has ended.
const MOST_GRANTS: usize = 256;

const ACCESSES: [Access; 2] = [Access::Read, Access::Write];

/// Work on another stream that must end first. `T` is a timeline.
#[derive(Debug)]
pub(crate) struct Dependency<T> {
    pub(crate) timeline: Arc<T>,
    pub(crate) stamp: Stamp,
    /// Foreign work may use the resource too, so all that the stream has queued by now must end.
    pub(crate) to_tail: bool,
}

impl<T: AsRef<Progress>> Dependency<T> {
    /// Whether the host has seen it end.
    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        is_over(progress(&self.timeline), self.stamp, self.to_tail)
    }
}

#[inline]
fn is_over(progress: &Progress, stamp: Stamp, to_tail: bool) -> bool {
    progress.completed() >= if to_tail { FINAL } else { stamp }
}

#[inline]
fn progress<T: AsRef<Progress>>(timeline: &Arc<T>) -> &Progress {
    (**timeline).as_ref()
}

/// Leaves one dependency for each stream.
fn merge<T: AsRef<Progress>>(dependencies: &mut Vec<Dependency<T>>) {
    dependencies.sort_unstable_by_key(|dependency| progress(&dependency.timeline).id);
    dependencies.dedup_by(|next, kept| {
        let is_same = Arc::ptr_eq(&next.timeline, &kept.timeline);
        if is_same {
            kept.stamp = kept.stamp.max(next.stamp);
            kept.to_tail |= next.to_tail;
        }
        is_same
    });
}

/// The stream and the stamp of a tracked use.
#[derive(Debug)]
struct When<T> {
    timeline: Arc<T>,
    grant: Arc<Grant>,
    /// `Stream::hand_over` has said that no foreign work on the resource comes after the stamp.
    is_handed_over: bool,
}

impl<T: AsRef<Progress>> When<T> {
    fn at(timeline: Arc<T>, stamp: Stamp) -> Self {
        Self { timeline, grant: Grant::closed(stamp), is_handed_over: false }
    }

    fn to_tail(&self, is_foreign: bool) -> bool {
        !self.is_handed_over && (is_foreign || progress(&self.timeline).is_adopted)
    }

    /// While the grant is open, this can become false again.
    fn is_over(&self, is_foreign: bool) -> bool {
        is_over(progress(&self.timeline), self.grant.last.stamp(), self.to_tail(is_foreign))
    }

    /// Revokes the grant, and returns the work that may still run.
    fn close(&self, is_foreign: bool) -> Option<Dependency<T>> {
        progress(&self.timeline).revoke(&self.grant);
        (!self.is_over(is_foreign)).then(|| Dependency {
            timeline: self.timeline.clone(),
            stamp: self.grant.last.stamp(),
            to_tail: self.to_tail(is_foreign),
        })
    }
}

#[derive(Debug)]
pub(crate) struct Usage<T> {
    /// The id of the owner's timeline, or 0.
    owner: AtomicU64,
    /// The owner's last read and last write.
    owner_uses: [LastUse; 2],
    state: Mutex<State<T>>,
}

#[derive(Debug)]
struct State<T> {
    owner: Option<Arc<T>>,
    tracker: AccessTracker<When<T>>,
    prune_at: usize,
    /// For reads and for writes: see [`CHECKPOINTS_AFTER_CROSSING`].
    checkpoints: [u32; 2],
    /// Another library uses the memory too.
    is_foreign: bool,
    /// The host is using the memory, so the device may not.
    is_mapped: bool,
}

/// One use that a piece of work makes.
pub(crate) struct Request<'a, T> {
    pub(crate) usage: &'a Usage<T>,
    pub(crate) range: ByteRange,
    pub(crate) access: Access,
}

impl<T> Request<'_, T> {
    #[inline]
    fn key(&self) -> GrantKey {
        let usage = ptr::from_ref(self.usage).addr();
        GrantKey::Range { usage, range: self.range, access: self.access }
    }

    /// Stamps the use, if the stream has the right to it.
    #[inline(always)]
    pub(crate) fn try_repeat(&self, stamper: &mut Stamper<'_>) -> bool {
        if self.range.is_all() && self.usage.owner.load(Relaxed) == stamper.id {
            stamper.repeat(&self.usage.owner_uses[self.access as usize]);
            return true;
        }
        stamper.try_repeat(self.key())
    }
}

/// What [`acquire`] asks of the stream.
pub(crate) struct Acquired<T> {
    /// To be waited for before the work. If that fails, see [`Usage::add_unordered`].
    pub(crate) dependencies: Vec<Dependency<T>>,
    /// As [`Stamper::wants_checkpoint`].
    pub(crate) wants_checkpoint: bool,
}

/// Records the uses of the work at `stamp`, and gives the stream the right to repeat them: each by
/// itself, or all together under the version of a `graph`. `None` if one resource is mapped.
///
/// `requests` is sorted by resource. All are locked at once, so that of two pieces of work only one
/// can depend on the other.
pub(crate) fn acquire<T: AsRef<Progress>>(
    timeline: &Arc<T>,
    stamp: Stamp,
    requests: &[Request<'_, T>],
    graph: Option<u64>,
) -> Option<Acquired<T>> {
    let by_resource = requests.chunk_by(|a, b| ptr::eq(a.usage, b.usage));
    let mut locked: Vec<_> = by_resource.map(|uses| (uses, uses[0].usage.state.lock())).collect();
    if locked.iter().any(|(_, state)| state.is_mapped) {
        return None;
    }
    let own = progress(timeline);
    let graph = graph.map(|version| own.grant(GrantKey::Graph(version), stamp, 0));
    let (mut dependencies, mut most_checkpoints) = (Vec::new(), 0);
    for (requests, state) in &mut locked {
        for request in *requests {
            let &Request { usage, range, access } = request;
            if graph.is_none() {
                let mut stamper = own.stamper(stamp);
                if request.try_repeat(&mut stamper) {
                    most_checkpoints = most_checkpoints.max(stamper.wants_checkpoint.into());
                    continue;
                }
            }
            if usage.owner.load(Relaxed) != own.id {
                usage.revoke_owner(state);
            }
            state.order(timeline, range, access, &mut dependencies);
            let checkpoints = state.take_checkpoints(access);
            most_checkpoints = most_checkpoints.max(checkpoints);
            if graph.is_none()
                && range.is_all()
                && (access == Access::Write || state.clear_if_only_finished_writes())
            {
                usage.set_owner(state, timeline, access, stamp);
            } else {
                let new = || own.grant(request.key(), stamp, checkpoints);
                let (timeline, grant) = (timeline.clone(), graph.clone().unwrap_or_else(new));
                state.prune();
                state.tracker.add(range, access, When { timeline, grant, is_handed_over: false });
            }
        }
    }
    if let Some(graph) = graph {
        graph.last.set(stamp, most_checkpoints);
    }
    drop(locked);
    merge(&mut dependencies);
    Some(Acquired { dependencies, wants_checkpoint: most_checkpoints > 0 })
}

impl<T: AsRef<Progress>> State<T> {
    /// Revokes what conflicts with a use on `timeline`, and adds it to `dependencies`.
    fn order(
        &mut self,
        timeline: &Arc<T>,
        range: ByteRange,
        access: Access,
        dependencies: &mut Vec<Dependency<T>>,
    ) {
        self.tracker.order(range, access, |earlier, earlier_access| {
            if Arc::ptr_eq(&earlier.timeline, timeline) {
                return !earlier.grant.is_open();
            }
            self.checkpoints[earlier_access as usize] = CHECKPOINTS_AFTER_CROSSING;
            dependencies.extend(earlier.close(self.is_foreign));
            true
        });
    }

    /// Lets the first reader of a finished upload become its owner. True if no use is left.
    fn clear_if_only_finished_writes(&mut self) -> bool {
        let is_finished = |when: &When<T>| !when.grant.is_open() && when.is_over(self.is_foreign);
        let is_clear = self.tracker.list(Access::Read).len() == 0
            && self.tracker.iter().all(|write| is_finished(&write.when));
        if is_clear {
            self.tracker = AccessTracker::default();
        }
        is_clear
    }

    fn take_checkpoints(&mut self, access: Access) -> u32 {
        let left = &mut self.checkpoints[access as usize];
        std::mem::replace(left, left.saturating_sub(1))
    }

    /// Forgets finished uses, each time that their number has doubled.
    fn prune(&mut self) {
        let len = self.tracker.len();
        if len < self.prune_at {
            return;
        }
        self.tracker.retain(|tracked| {
            let When { timeline, grant, .. } = &tracked.when;
            // A stream has only one grant for the whole of each kind, and one for each live graph.
            let is_bounded =
                tracked.range.is_all() || matches!(grant.key, Some(GrantKey::Graph(_)));
            let is_useful = grant.is_open()
                && progress(timeline).completed() != FINAL
                && (is_bounded || len <= MOST_GRANTS);
            if !is_useful && tracked.when.to_tail(self.is_foreign) {
                // It is over only when its stream is dropped. Closed, it can be joined to others.
                progress(timeline).revoke(grant);
            }
            is_useful
                || !tracked.when.is_over(self.is_foreign)
                || tracked.when.close(self.is_foreign).is_some()
        });
        for access in ACCESSES {
            self.join_uses_to_tail(access);
        }
        self.prune_at = FEWEST_TO_PRUNE.max(self.tracker.len() * 2);
    }

    /// Joins the closed uses that last to the tail of one stream, where their ranges touch. Whoever
    /// follows any of them waits for that same tail, so this adds no wait.
    fn join_uses_to_tail(&mut self, access: Access) {
        let is_foreign = self.is_foreign;
        let can_join =
            |each: &StreamUse<When<T>>| each.when.to_tail(is_foreign) && !each.when.grant.is_open();
        let list = self.tracker.list(access);
        if !list.iter().any(can_join) {
            return;
        }
        let (mut to_join, others): (Vec<_>, Vec<_>) = list.take().partition(can_join);
        to_join.sort_unstable_by_key(|each| (progress(&each.when.timeline).id, each.range));
        to_join.dedup_by(|next, kept| {
            let is_same_stream = Arc::ptr_eq(&next.when.timeline, &kept.when.timeline);
            let touches = is_same_stream && next.range.start <= kept.range.end;
            if touches {
                kept.range = kept.range.hull(next.range);
                kept.is_followed = false;
                if next.when.grant.last.stamp() > kept.when.grant.last.stamp() {
                    kept.when.grant = next.when.grant.clone();
                }
            }
            touches
        });
        for each in to_join.into_iter().chain(others) {
            list.add(each);
        }
    }

    /// Revokes every grant, and returns the work that must end before all uses have.
    fn close_all(&self) -> Vec<Dependency<T>> {
        let unfinished = self.tracker.iter().filter_map(|tracked| {
            let dependency = tracked.when.close(self.is_foreign)?;
            (dependency.to_tail || !tracked.is_followed).then_some(dependency)
        });
        let mut dependencies = unfinished.collect();
        merge(&mut dependencies);
        dependencies
    }
}

/// The work that a dropped resource must outlive.
pub(crate) enum LastUses<T> {
    /// Only this stream can have any, or it wrote the resource last and none is left.
    OneStream(Dependency<T>),
    /// Any other number of streams.
    Streams(Vec<Dependency<T>>),
}

impl<T> LastUses<T> {
    pub(crate) fn into_vec(self) -> Vec<Dependency<T>> {
        match self {
            Self::OneStream(last) => vec![last],
            Self::Streams(all) => all,
        }
    }
}

impl<T: AsRef<Progress>> Usage<T> {
    /// `made` is the work that creates the resource, if any. It counts as a write.
    #[inline]
    pub(crate) fn new(made: Option<(Arc<T>, Stamp)>) -> Self {
        let (owner, stamp) = made.unzip();
        Self {
            owner: AtomicU64::new(owner.as_ref().map_or(0, |owner| progress(owner).id)),
            owner_uses: [LastUse::new(0, 0), LastUse::new(stamp.unwrap_or(0), 0)],
            state: Mutex::new(
                Rank::Resource,
                State {
                    owner,
                    tracker: AccessTracker::default(),
                    prune_at: FEWEST_TO_PRUNE,
                    checkpoints: [0; 2],
                    is_foreign: false,
                    is_mapped: false,
                },
            ),
        }
    }

    fn set_owner(&self, state: &mut State<T>, timeline: &Arc<T>, access: Access, stamp: Stamp) {
        for kind in ACCESSES {
            let stamp = if kind == access { stamp } else { 0 };
            self.owner_uses[kind as usize].set(stamp, state.checkpoints[kind as usize]);
        }
        self.owner.store(progress(timeline).id, Relaxed);
        state.owner = Some(timeline.clone());
    }

    /// A short cut for [`acquire`] of one write of the whole at `stamp`, if the only uses are
    /// another owner's. Returns those, which the stream must then wait for.
    #[inline]
    pub(crate) fn try_take_over(&self, timeline: &Arc<T>, stamp: Stamp) -> Option<Dependency<T>> {
        if [0, progress(timeline).id].contains(&self.owner.load(Relaxed)) {
            return None;
        }
        let state = &mut *self.state.lock();
        let is_alone = state.tracker.len() == 0;
        let earlier = state.owner.take_if(|owner| is_alone && !Arc::ptr_eq(owner, timeline))?;
        let [read, write] = self.stop_owner(&earlier);
        for (kind, is_followed) in [(Access::Read, read > write), (Access::Write, write > 0)] {
            if is_followed {
                state.checkpoints[kind as usize] = CHECKPOINTS_AFTER_CROSSING;
            }
        }
        self.set_owner(state, timeline, Access::Write, stamp);
        let to_tail = state.is_foreign || progress(&earlier).is_adopted;
        Some(Dependency { timeline: earlier, stamp: read.max(write), to_tail })
    }

    /// Returns the stamps of the owner's last read and last write, which are final.
    fn stop_owner(&self, owner: &Arc<T>) -> [Stamp; 2] {
        self.owner.store(0, Relaxed);
        progress(owner).await_stampers();
        self.owner_uses.each_ref().map(LastUse::stamp)
    }

    /// Takes the owner's right away, and moves its uses into the tracker.
    fn revoke_owner(&self, state: &mut State<T>) {
        let Some(owner) = state.owner.take() else { return };
        let [read, write] = self.stop_owner(&owner);
        if write > 0 {
            state.tracker.add(ByteRange::ALL, Access::Write, When::at(owner.clone(), write));
        }
        if read > write {
            state.tracker.add(ByteRange::ALL, Access::Read, When::at(owner, read));
        }
    }

    /// Makes every later use follow `stamp`, for work that the recorded uses are not ordered after.
    pub(crate) fn add_unordered(&self, timeline: &Arc<T>, stamp: Stamp) {
        let mut state = self.state.lock();
        self.revoke_owner(&mut state);
        state.close_all();
        state.tracker.add(ByteRange::ALL, Access::Write, When::at(timeline.clone(), stamp));
    }

    /// Revokes each stream's grant for a version of a graph that uses this resource.
    pub(crate) fn revoke_version(&self, version: u64) {
        for tracked in self.state.lock().tracker.iter() {
            let When { timeline, grant, .. } = &tracked.when;
            if grant.key == Some(GrantKey::Graph(version)) {
                progress(timeline).revoke(grant);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn tracked_uses(&self) -> usize {
        self.state.lock().tracker.len()
    }

    /// From now on a use lasts until the tail of its stream, since foreign work has no stamps.
    pub(crate) fn set_foreign(&self) {
        self.state.lock().is_foreign = true;
    }

    /// Says that the stream's uses so far, and any foreign work among them, end at `stamp`.
    pub(crate) fn hand_over(&self, timeline: &Arc<T>, stamp: Stamp) {
        let mut state = self.state.lock();
        if self.owner.load(Relaxed) == progress(timeline).id {
            self.revoke_owner(&mut state);
        }
        let is_foreign = state.is_foreign;
        state.tracker.retain(|tracked| {
            if Arc::ptr_eq(&tracked.when.timeline, timeline) && !tracked.when.is_handed_over {
                progress(timeline).revoke(&tracked.when.grant);
                // Of our own uses, one that later work has followed is over where it was stamped.
                tracked.is_followed &= !tracked.when.to_tail(is_foreign);
                let stamp =
                    if tracked.is_followed { tracked.when.grant.last.stamp() } else { stamp };
                tracked.when = When { is_handed_over: true, ..When::at(timeline.clone(), stamp) };
            }
            true
        });
    }

    /// Keeps new work off the resource until [`Self::unmap`], and returns what is left on `range`.
    pub(crate) fn map(&self, range: ByteRange) -> Vec<Dependency<T>> {
        self.state.lock().is_mapped = true;
        self.unfinished(range)
    }

    /// The work so far that may still use `range`. It revokes every right.
    pub(crate) fn unfinished(&self, range: ByteRange) -> Vec<Dependency<T>> {
        let mut state = self.state.lock();
        self.revoke_owner(&mut state);
        // Asked once, it will be again.
        state.checkpoints = [CHECKPOINTS_AFTER_CROSSING; 2];
        let overlapping = state.tracker.iter().filter_map(|tracked| {
            tracked.when.close(state.is_foreign).filter(|_| tracked.range.overlaps(range))
        });
        let mut dependencies = overlapping.collect();
        merge(&mut dependencies);
        dependencies
    }

    pub(crate) fn unmap(&self) {
        self.state.lock().is_mapped = false;
    }

    /// Ends the tracking. This must come before the drop, since grants name `self` by its address.
    #[inline]
    pub(crate) fn finish(&mut self) -> LastUses<T> {
        let state = self.state.get_mut();
        let [read, write] = self.owner_uses.each_ref().map(LastUse::stamp);
        let owner = state.owner.take().map(|timeline| Dependency {
            to_tail: state.is_foreign || progress(&timeline).is_adopted,
            timeline,
            stamp: read.max(write),
        });
        match owner {
            Some(owner) if state.tracker.len() == 0 => LastUses::OneStream(owner),
            owner => Self::finish_tracked(state, owner),
        }
    }

    fn finish_tracked(state: &mut State<T>, owner: Option<Dependency<T>>) -> LastUses<T> {
        let mut dependencies = state.close_all();
        dependencies.extend(owner);
        merge(&mut dependencies);
        if dependencies.is_empty() {
            let last_writer = state.tracker.list(Access::Write).take().last();
            let done = |timeline| Dependency { timeline, stamp: 0, to_tail: false };
            dependencies.extend(last_writer.map(|write| done(write.when.timeline)));
        }
        match <[_; 1]>::try_from(dependencies) {
            Ok([only]) => LastUses::OneStream(only),
            Err(dependencies) => LastUses::Streams(dependencies),
        }
    }
}
