//! What a capture uses, and the order of those uses inside the graph.
//!
//! Captured work runs only at a replay, so it leaves the resources' own records alone. Each resource
//! gets a second tracker here, whose waits become edges of the graph.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::state::{Fills, overwrites_all};
use super::streams::Streams;
use crate::base::error::Result;
use crate::device::{KeptUse, Resource, Use};
use crate::stream::{Effect, Operation};
use crate::track::{Access, AccessTracker, ByteRange};

/// With more uses of one resource than this, each stream's are merged, which keeps a capture's time
/// in proportion to its length.
const MOST_TRACKED: usize = 1024;

/// An operation of one of the capture's streams.
#[derive(Clone, Copy)]
pub(crate) struct When {
    pub(crate) member: usize,
    pub(crate) operation: usize,
}

struct Entry {
    /// `None` for a temporary, which the user may drop. The graph keeps its arena instead.
    resource: Option<Arc<Resource>>,
    bytes: usize,
    tracker: AccessTracker<When>,
    /// The value of `Uses::switches` that `tracker` belongs to.
    switches: u64,
    /// The calls that use it, as indices into `Uses::steps`.
    steps: Vec<usize>,
}

/// One captured call.
struct Step {
    /// Each has an index into `Uses::entries`.
    uses: Vec<(usize, ByteRange, Access)>,
    /// Its place among the user's launches, if it is one.
    launch: Option<usize>,
    /// Every replay sets all the bytes that this call writes, and reads none of them.
    overwrites: bool,
}

impl Step {
    fn uses_of(&self, entry: usize) -> impl Iterator<Item = (ByteRange, Access)> {
        let of_entry = self.uses.iter().filter(move |&&(used, ..)| used == entry);
        of_entry.map(|&(_, range, access)| (range, access))
    }
}

/// How far a capture had come.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    steps: usize,
    entries: usize,
}

#[derive(Default)]
pub(crate) struct Uses {
    entries: Vec<Entry>,
    index: FxHashMap<*const Resource, usize>,
    steps: Vec<Step>,
    launch_count: usize,
    pub(crate) fills: Fills,
    /// What this thread's real work has used during the capture. These are only compared.
    set_up: FxHashSet<*const Resource>,
    /// The value of `switches` at which the current conditional body began, or 0 outside one.
    scope: u64,
    /// How often the scope has changed.
    switches: u64,
}

impl Uses {
    fn entry(&mut self, resource: &Arc<Resource>) -> usize {
        let at = *self.index.entry(Arc::as_ptr(resource)).or_insert_with(|| {
            self.entries.push(Entry {
                resource: Some(resource.clone()),
                bytes: resource.bytes(),
                tracker: AccessTracker::default(),
                switches: self.switches,
                steps: Vec::new(),
            });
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
    pub(crate) fn order(
        &mut self,
        streams: &mut Streams,
        member: usize,
        operation: &Operation,
        uses: &[Use<'_>],
    ) -> Result<()> {
        let call = operation.call;
        // Otherwise a stream that needs an earlier part would wait for this one too.
        if uses.iter().any(|each| !each.range.is_all()) {
            streams.checkpoint(member, call)?;
        }
        uses.iter().for_each(|each| each.resource.note_kept(each.range));
        for each in uses.iter().filter(|each| each.access == Access::Write) {
            if let Some(state) = &each.resource.captured
                && state.note_captured_write(overwrites_all(operation, *each))
            {
                self.fills.add(state);
            }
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
            let steps = &mut self.entries[entry].steps;
            if steps.last() != Some(&self.steps.len()) {
                steps.push(self.steps.len());
            }
        }
        let has_empty_view = uses.iter().any(|each| each.access_to_data().is_none());
        let overwrites = operation.effect == Effect::Replaces && !has_empty_view && !self.in_body();
        self.steps.push(Step { uses: step, launch: None, overwrites });
        ordered
    }

    /// Says that the call captured last is a launch of the user's.
    pub(crate) fn note_launch(&mut self) {
        if let Some(step) = self.steps.last_mut() {
            step.launch = Some(self.launch_count);
            self.launch_count += 1;
        }
    }

    fn steps_of(&self, entry: usize) -> impl Iterator<Item = &Step> {
        self.entries[entry].steps.iter().map(|&step| &self.steps[step])
    }

    /// Whether the first use of an entry overwrites all of it.
    pub(crate) fn is_overwritten_first(&self, entry: usize) -> bool {
        self.steps_of(entry).next().is_some_and(|first| {
            first.overwrites && first.uses_of(entry).eq([(ByteRange::ALL, Access::Write)])
        })
    }

    /// Hands over [`Self::fills`], with the older buffers that are overwritten first.
    pub(crate) fn take_fills(&mut self) -> Fills {
        let mut fills = std::mem::take(&mut self.fills);
        for (at, entry) in self.entries.iter().enumerate() {
            if let Some(resource) = &entry.resource
                && let Some(state) = &resource.captured
                && self.is_overwritten_first(at)
            {
                fills.add(state);
            }
        }
        fills
    }

    /// The places among the launches of those that use an entry.
    pub(crate) fn launches_of(&self, entry: usize) -> Vec<usize> {
        self.steps_of(entry).filter_map(|step| step.launch).collect()
    }

    pub(crate) fn note_set_up(&mut self, resource: &Arc<Resource>) {
        self.set_up.insert(Arc::as_ptr(resource));
    }

    /// The sizes of the buffers from before the capture that it reads, and that nothing else has now.
    pub(crate) fn sizes_of_dropped_inputs(&self) -> FxHashSet<usize> {
        let read = (0..self.entries.len()).filter(|&entry| !self.is_overwritten_first(entry));
        let resources = read.filter_map(|entry| self.entries[entry].resource.as_ref());
        let dropped = resources.filter(|resource| Arc::strong_count(resource) == 1);
        let inputs = dropped.filter(|resource| !self.set_up.contains(&Arc::as_ptr(resource)));
        inputs.map(|resource| resource.bytes()).collect()
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark { steps: self.steps.len(), entries: self.entries.len() }
    }

    /// The sizes of the buffers that were used after `mark`, and neither allocated nor set up there.
    pub(crate) fn sizes_of_older_buffers_used(&self, mark: Mark) -> FxHashSet<usize> {
        let is_older = |&entry: &usize| {
            let is_input = |resource: &Arc<Resource>| !self.set_up.contains(&Arc::as_ptr(resource));
            entry < mark.entries || self.entries[entry].resource.as_ref().is_some_and(is_input)
        };
        let uses = self.steps[mark.steps..].iter().flat_map(|step| &step.uses);
        let used = uses.map(|&(entry, ..)| entry);
        used.filter(is_older).map(|entry| self.entries[entry].bytes).collect()
    }

    /// Whether a new use would have to follow one that has been captured.
    pub(crate) fn conflicts_with(&self, new: Use<'_>) -> bool {
        let Some(&entry) = self.index.get(&Arc::as_ptr(new.resource)) else { return false };
        let mut captured = self.steps_of(entry).flat_map(|step| step.uses_of(entry));
        captured.any(|(range, access)| {
            range.overlaps(new.range) && (access == Access::Write || new.access == Access::Write)
        })
    }

    /// What each of the user's launches uses, and what all other calls do.
    pub(crate) fn kept_uses(&self) -> (Vec<Vec<KeptUse>>, Vec<KeptUse>) {
        let keep = |&(entry, range, access): &(usize, _, _)| {
            Some(Use::new(self.entries[entry].resource.as_ref()?, range, access).keep())
        };
        let mut of_launches = Vec::new();
        let mut of_others = Vec::new();
        for step in &self.steps {
            let kept = step.uses.iter().filter_map(keep);
            if step.launch.is_some() {
                of_launches.push(kept.collect());
            } else {
                of_others.extend(kept);
            }
        }
        (of_launches, of_others)
    }

    pub(crate) fn in_body(&self) -> bool {
        self.scope != 0
    }

    /// Enters a new conditional body, or goes `back` to a scope. Returns the scope that it leaves.
    pub(crate) fn switch_scope(&mut self, back: Option<u64>) -> u64 {
        self.switches += 1;
        std::mem::replace(&mut self.scope, back.unwrap_or(self.switches))
    }

    pub(crate) fn scope(&self) -> u64 {
        self.scope
    }

    /// How often the scope has changed. All work before a change comes before all work after it.
    pub(crate) fn switches(&self) -> u64 {
        self.switches
    }

    pub(crate) fn has(&self, resource: &Arc<Resource>) -> bool {
        self.index.contains_key(&Arc::as_ptr(resource))
    }

    /// Adds an entry whose uses all follow `after`. The caller keeps the address of `resource` from
    /// being reused.
    pub(crate) fn add_temporary(&mut self, resource: &Arc<Resource>, after: Option<When>) -> usize {
        let mut tracker = AccessTracker::default();
        after.into_iter().for_each(|when| tracker.add(ByteRange::ALL, Access::Write, when));
        self.index.insert(Arc::as_ptr(resource), self.entries.len());
        self.entries.push(Entry {
            resource: None,
            bytes: resource.bytes(),
            tracker,
            switches: self.switches,
            steps: Vec::new(),
        });
        self.entries.len() - 1
    }

    /// The uses of an entry that later work is not sure to follow.
    pub(crate) fn last_uses(&self, entry: usize) -> impl Iterator<Item = When> {
        let Entry { tracker, switches, .. } = &self.entries[entry];
        tracker.iter().filter(move |_| *switches == self.switches).map(|each| each.when)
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
