//! The taints of a resource's bytes.

use std::sync::{Arc, OnceLock};

use super::{Taint, TaintSource, Taints};
use crate::base::sync::{Mutex, Rank};
use crate::track::{ByteRange, StreamUse, UseSet};

/// The fewest marks among which those of ended work are looked for.
const FEWEST_TO_PRUNE: usize = 16;

/// What a resource has to do with taints. For most it stays empty.
#[derive(Debug, Default)]
pub(crate) struct ResourceTaints {
    /// Set if work that uses the resource can fail silently.
    source: OnceLock<Arc<TaintSource>>,
    marks: OnceLock<Arc<Mutex<Marks>>>,
}

#[derive(Debug, Default)]
struct Marks {
    by_range: UseSet<Mark>,
    prune_at: usize,
}

#[derive(Clone, Debug)]
struct Mark {
    taint: Taint,
    certainty: Certainty,
}

/// Whether tainted work is known to have been given the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Certainty {
    /// A tainted kernel has run, and may have written any global of its module.
    Possible,
    Declared,
}

impl Marks {
    fn add(&mut self, range: ByteRange, mark: Mark) {
        self.by_range.add(StreamUse { range, when: mark, is_followed: false });
    }

    /// Calls `visit` with each mark on `range`, and forgets those whose work has ended well.
    fn visit(&mut self, range: ByteRange, mut visit: impl FnMut(ByteRange, &mut Mark)) {
        self.by_range.retain_overlapping(range, |entry| {
            let is_live = !entry.when.taint.has_ended_well();
            if is_live {
                visit(entry.range, &mut entry.when);
            }
            is_live
        });
    }

    fn clear(&mut self, cleared: ByteRange) {
        let mut remainders = Vec::new();
        self.by_range.retain_overlapping(cleared, |entry| {
            let before = ByteRange { end: cleared.start, ..entry.range };
            let after = ByteRange { start: cleared.end, ..entry.range };
            for range in [before, after].into_iter().filter(|range| range.start < range.end) {
                remainders.push((range, entry.when.clone()));
            }
            false
        });
        for (range, mark) in remainders {
            self.add(range, mark);
        }
    }

    /// `ByteRange::ALL` goes beyond a resource at both ends. Once a gap as long as the resource has been
    /// cleared in such a mark, only those two ends are left, and they stand for nothing.
    fn clear_beyond(&mut self, resource_bytes: usize) {
        let mut gap_start = None;
        let mut gap_end = None::<u64>;
        self.visit(ByteRange { start: 0, end: 1 }, |range, _| {
            gap_start = gap_start.max(Some(range.end));
        });
        self.visit(ByteRange { start: u64::MAX - 1, end: u64::MAX }, |range, _| {
            gap_end = Some(gap_end.map_or(range.start, |end| end.min(range.start)));
        });
        if let (Some(start), Some(end)) = (gap_start, gap_end)
            && end.saturating_sub(start) >= resource_bytes as u64
        {
            self.by_range.retain(|entry| entry.range.start > 0 && entry.range.end < u64::MAX);
        }
    }
}

impl ResourceTaints {
    pub(crate) fn set_source(&self, source: Arc<TaintSource>) {
        self.source.get_or_init(|| source);
    }

    pub(crate) fn source(&self) -> Option<&Arc<TaintSource>> {
        self.source.get()
    }

    fn marks_or_new(&self) -> &Arc<Mutex<Marks>> {
        self.marks.get_or_init(|| Arc::new(Mutex::new(Rank::Resource, Marks::default())))
    }

    /// A second handle to the taints of the bytes, which sees later ones too.
    #[allow(dead_code, reason = "not every build has a use for it")]
    pub(crate) fn share(&self) -> Self {
        Self { source: OnceLock::new(), marks: OnceLock::from(self.marks_or_new().clone()) }
    }

    /// Whether work that was lost has written any of the bytes. This tells no thread of the failure.
    #[allow(dead_code, reason = "not every build has a use for it")]
    pub(crate) fn any_has_failed(&self) -> bool {
        let mut taints = Taints::default();
        self.collect(ByteRange::ALL, Certainty::Possible, &mut taints);
        taints.iter().any(Taint::has_failed)
    }

    /// Adds to `into` the taints of `range` that are at least so certain.
    pub(crate) fn collect(&self, range: ByteRange, least: Certainty, into: &mut Taints) {
        let Some(marks) = self.marks.get() else { return };
        marks.lock().visit(range, |_, mark| {
            if mark.certainty >= least {
                into.insert(mark.taint.clone());
            }
        });
    }

    pub(crate) fn add(&self, range: ByteRange, taints: &Taints, certainty: Certainty) {
        if taints.is_empty() {
            return;
        }
        let mut marks = self.marks_or_new().lock();
        for taint in taints.iter() {
            let mut is_absorbed = false;
            marks.visit(range, |marked, mark| {
                is_absorbed |=
                    marked == range && mark.certainty == certainty && mark.taint.absorb(taint);
            });
            if !is_absorbed {
                marks.add(range, Mark { taint: taint.clone(), certainty });
            }
        }
        if marks.by_range.len() >= marks.prune_at {
            marks.visit(ByteRange::ALL, |_, _| {});
            marks.prune_at = FEWEST_TO_PRUNE.max(2 * marks.by_range.len());
        }
    }

    /// Removes the taints of `range`. `resource_bytes` is 0 if the resource's size is not known.
    pub(crate) fn clear(&self, range: ByteRange, resource_bytes: usize) {
        let Some(marks) = self.marks.get() else { return };
        let mut marks = marks.lock();
        marks.clear(range);
        if resource_bytes > 0 {
            marks.clear_beyond(resource_bytes);
        }
    }
}
