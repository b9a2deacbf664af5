//! What a capture uses, and the order of those uses inside the graph.
//!
//! Captured work runs only at a replay, so it leaves the resources' own records alone. Each resource
//! gets a second tracker here, whose waits become edges of the graph.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;
use rustc_hash::FxHashMap;

use super::streams::Streams;
use crate::error::Result;
use crate::kernel::CapturedLaunch;
use crate::track::{Access, AccessTracker, ByteRange, KeptUse, Resource, Use};

/// With more uses of one resource than this, each stream's are merged, which keeps a capture's time
/// in proportion to its length.
const MOST_TRACKED: usize = 1024;

/// An operation of one of the capture's streams.
#[derive(Clone, Copy)]
struct When {
    member: usize,
    operation: usize,
}

struct Entry {
    /// The only count that the session holds, so a count of 1 means that the user has dropped it.
    resource: Arc<Resource>,
    tracker: AccessTracker<When>,
    /// The value of `Uses::switches` that `tracker` belongs to.
    switches: u64,
}

/// One captured call.
struct Step {
    /// Each has an index into `Uses::entries`.
    uses: Vec<(usize, ByteRange, Access)>,
    launch: Option<CapturedLaunch>,
}

struct Temporary {
    entry: usize,
    address: CUdeviceptr,
    scope: u64,
}

#[derive(Default)]
pub(super) struct Uses {
    entries: Vec<Entry>,
    index: FxHashMap<*const Resource, usize>,
    steps: Vec<Step>,
    /// By size in bytes.
    temporaries: BTreeMap<usize, Vec<Temporary>>,
    /// The conditional body that is being captured, or 0 for the graph itself.
    scope: u64,
    /// How often the scope has changed.
    switches: u64,
}

impl Uses {
    fn entry(&mut self, resource: &Arc<Resource>) -> usize {
        let at = *self.index.entry(Arc::as_ptr(resource)).or_insert_with(|| {
            let (resource, tracker) = (resource.clone(), AccessTracker::default());
            self.entries.push(Entry { resource, tracker, switches: self.switches });
            self.entries.len() - 1
        });
        let entry = &mut self.entries[at];
        // All of an earlier segment comes before all of this one.
        if std::mem::replace(&mut entry.switches, self.switches) != self.switches {
            entry.tracker = AccessTracker::default();
        }
        at
    }

    /// Makes a member of `streams` wait for what conflicts with its next operation.
    pub(super) fn order(
        &mut self,
        streams: &mut Streams,
        member: usize,
        call: &'static str,
        uses: &[Use<'_>],
    ) -> Result<()> {
        // Otherwise a stream that needs an earlier part would wait for this one too.
        if uses.iter().any(|each| !each.range.is_all()) {
            streams.checkpoint(member, call)?;
        }
        let step: Vec<_> =
            uses.iter().map(|each| (self.entry(each.resource), each.range, each.access)).collect();
        let mut ordered = Ok(());
        for &(entry, range, access) in &step {
            self.entries[entry].tracker.order(range, access, |earlier, _| {
                if earlier.member != member && ordered.is_ok() {
                    ordered = streams.follow(member, earlier.member, earlier.operation, call);
                }
                ordered.is_ok()
            });
        }
        // Even after a failure, since it stands for the uses that it has replaced.
        let when = When { member, operation: streams.next_operation(member) };
        for &(entry, range, access) in &step {
            add(&mut self.entries[entry].tracker, range, access, when);
        }
        self.steps.push(Step { uses: step, launch: None });
        ordered
    }

    pub(super) fn note_launch(&mut self, launch: CapturedLaunch) {
        if let Some(step) = self.steps.last_mut() {
            step.launch = Some(launch);
        }
    }

    pub(super) fn take_steps(
        &mut self,
    ) -> impl Iterator<Item = (Option<CapturedLaunch>, Vec<KeptUse>)> {
        std::mem::take(&mut self.steps).into_iter().map(|step| {
            let keep = |(entry, range, access): (usize, _, _)| {
                Use { resource: &self.entries[entry].resource, range, access }.keep()
            };
            (step.launch, step.uses.into_iter().map(keep).collect())
        })
    }

    pub(super) fn in_body(&self) -> bool {
        self.scope != 0
    }

    /// Enters a new conditional body, or goes `back` to a scope. Returns the scope that it leaves.
    pub(super) fn switch_scope(&mut self, back: Option<u64>) -> u64 {
        self.switches += 1;
        std::mem::replace(&mut self.scope, back.unwrap_or(self.switches))
    }

    pub(super) fn add_temporary(&mut self, resource: &Arc<Resource>, address: CUdeviceptr) {
        let temporary = Temporary { entry: self.entry(resource), address, scope: self.scope };
        self.temporaries.entry(resource.bytes).or_default().push(temporary);
    }

    /// A temporary of about this size that the user has dropped.
    ///
    /// One is reused only on the stream that used it, so that branches stay independent, and only in
    /// the scope that made it, since a loop's next round may read what came from outside the loop.
    pub(super) fn reuse_temporary(
        &self,
        member: usize,
        bytes: usize,
    ) -> Option<(Arc<Resource>, CUdeviceptr)> {
        let fitting = self.temporaries.range(bytes..=bytes.saturating_mul(2));
        fitting.flat_map(|(_, temporaries)| temporaries).find_map(|temporary| {
            let Entry { resource, tracker, switches } = &self.entries[temporary.entry];
            let is_free = Arc::strong_count(resource) == 1
                && temporary.scope == self.scope
                && (*switches != self.switches
                    || tracker.iter().all(|each| each.when.member == member));
            is_free.then(|| (resource.clone(), temporary.address))
        })
    }
}

/// Adds a use in place of the same stream's earlier ones that it covers.
fn add(tracker: &mut AccessTracker<When>, mut range: ByteRange, access: Access, when: When) {
    let is_crowded = tracker.len() > MOST_TRACKED;
    tracker.list(access).retain(|earlier| {
        let is_replaced =
            earlier.when.member == when.member && (is_crowded || range.covers(earlier.range));
        if is_replaced {
            range = range.hull(earlier.range);
        }
        !is_replaced
    });
    tracker.add(range, access, when);
}
