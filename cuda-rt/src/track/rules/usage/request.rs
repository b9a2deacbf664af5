//! Recording the uses that one piece of work makes.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Usage;
use super::dependency::{Dependency, merge, progress};
use super::ledger::{Ledger, UseTime};
use crate::track::rules::access::{Access, ByteRange};
use crate::track::rules::grant::{Grant, GrantKey, Progress, Stamp, Stamper};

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
    let mut locked: Vec<_> = by_resource.map(|uses| (uses, uses[0].usage.ledger.lock())).collect();
    if locked.iter().any(|(_, ledger)| ledger.is_mapped) {
        return None;
    }
    let grant_graph = |version| progress(timeline).grant(GrantKey::Graph(version), stamp, 0);
    let mut work =
        Work { timeline, stamp, graph_grant: graph.map(grant_graph), dependencies: Vec::new() };
    let mut most_checkpoints = 0;
    for (requests, ledger) in &mut locked {
        for request in *requests {
            most_checkpoints = most_checkpoints.max(work.record(request, ledger));
        }
    }
    if let Some(grant) = &work.graph_grant {
        grant.last.set(stamp, most_checkpoints);
    }
    drop(locked);
    merge(&mut work.dependencies);
    Some(Acquired { dependencies: work.dependencies, wants_checkpoint: most_checkpoints > 0 })
}

/// The piece of work that [`acquire`] is recording.
struct Work<'a, T> {
    timeline: &'a Arc<T>,
    stamp: Stamp,
    /// The one grant for all its uses, if it is a graph.
    graph_grant: Option<Arc<Grant>>,
    dependencies: Vec<Dependency<T>>,
}

impl<T: AsRef<Progress>> Work<'_, T> {
    /// Records one use. Returns how many of its repetitions want a checkpoint, this one included.
    fn record(&mut self, request: &Request<'_, T>, ledger: &mut Ledger<T>) -> u32 {
        let &Request { usage, range, access } = request;
        let stream = progress(self.timeline);
        if self.graph_grant.is_none() {
            let mut stamper = stream.stamper(self.stamp);
            if request.try_repeat(&mut stamper) {
                return stamper.wants_checkpoint.into();
            }
        }
        if usage.owner.load(Relaxed) != stream.id {
            usage.revoke_owner(ledger);
        }
        ledger.order(self.timeline, range, access, &mut self.dependencies);
        let checkpoints = ledger.take_checkpoints(access);

        let may_own = self.graph_grant.is_none() && range.is_all();
        if may_own && (access == Access::Write || ledger.clear_if_only_finished_writes()) {
            usage.set_owner(ledger, self.timeline, access, self.stamp);
            return checkpoints;
        }
        let grant = match &self.graph_grant {
            Some(grant) => grant.clone(),
            None => stream.grant(request.key(), self.stamp, checkpoints),
        };
        ledger.prune();
        ledger.tracker.add(range, access, UseTime::new(self.timeline.clone(), grant));
        checkpoints
    }
}
