//! The taints of a resource's bytes.

use std::sync::{Arc, OnceLock};

use super::{Source, Taint, Taints};
use crate::sync::{Mutex, Rank};
use crate::track::ByteRange;

/// Beyond this many marks, the marks of each source are joined into one that covers the gaps too.
const MOST_MARKS: usize = 256;

/// What a resource has to do with taints. For most it stays empty.
#[derive(Debug, Default)]
pub(crate) struct ResourceTaints {
    /// Set if work that uses the resource can fail silently.
    source: OnceLock<Arc<Source>>,
    marks: OnceLock<Box<Mutex<Vec<Mark>>>>,
}

#[derive(Clone, Debug)]
struct Mark {
    range: ByteRange,
    taint: Taint,
    /// A tainted kernel of this module has run, and only may have written a global. Such a mark keeps
    /// the globals from being read, but lets the module's kernels be launched after a recovery.
    is_guess: bool,
}

impl Mark {
    /// Makes `self` stand for `other` too, if they differ only in their numbers and ranges.
    fn absorb(&mut self, other: &Self) -> bool {
        let is_absorbed = self.is_guess == other.is_guess && self.taint.absorb(&other.taint);
        if is_absorbed {
            self.range = self.range.hull(other.range);
        }
        is_absorbed
    }
}

impl ResourceTaints {
    pub(crate) fn set_source(&self, source: Arc<Source>) {
        self.source.get_or_init(|| source);
    }

    pub(super) fn source(&self) -> Option<&Arc<Source>> {
        self.source.get()
    }

    /// Adds the taints of `range` to `into`.
    pub(super) fn collect(&self, range: ByteRange, with_guesses: bool, into: &mut Taints) {
        let Some(marks) = self.marks.get() else { return };
        let mut marks = marks.lock();
        marks.retain(|mark| !mark.taint.has_ended_well());
        for mark in marks.iter() {
            if mark.range.overlaps(range) && (with_guesses || !mark.is_guess) {
                into.insert(mark.taint.clone());
            }
        }
    }

    pub(super) fn add(&self, range: ByteRange, taints: &Taints, is_guess: bool) {
        if taints.is_empty() {
            return;
        }
        let marks = self.marks.get_or_init(|| Box::new(Mutex::new(Rank::Resource, Vec::new())));
        let mut marks = marks.lock();
        marks.retain(|mark| !mark.taint.has_ended_well());
        for taint in taints.iter() {
            let new = Mark { range, taint: taint.clone(), is_guess };
            if !marks.iter_mut().any(|mark| mark.range == range && mark.absorb(&new)) {
                marks.push(new);
            }
        }
        if marks.len() > MOST_MARKS {
            for mark in std::mem::take(&mut *marks) {
                if !marks.iter_mut().any(|joined| joined.absorb(&mark)) {
                    marks.push(mark);
                }
            }
        }
    }

    /// Removes the taints of `range`, in a resource of `resource_bytes`.
    pub(super) fn clear(&self, range: ByteRange, resource_bytes: usize) {
        let Some(marks) = self.marks.get() else { return };
        let mut marks = marks.lock();
        for mark in std::mem::take(&mut *marks) {
            let before = ByteRange { end: mark.range.end.min(range.start), ..mark.range };
            let after = ByteRange { start: mark.range.start.max(range.end), ..mark.range };
            for range in [before, after] {
                if range.start < range.end && !mark.taint.has_ended_well() {
                    marks.push(Mark { range, ..mark.clone() });
                }
            }
        }
        // `ByteRange::ALL` goes beyond the resource at both ends. Once parts have cleared a gap as long
        // as the resource, only those two ends are left.
        let is_outside = |mark: &Mark| mark.range.start == 0 || mark.range.is_all();
        let below = marks.iter().filter(|mark| mark.range.start == 0);
        let above = marks.iter().filter(|mark| mark.range.is_all());
        let gap_start = below.map(|mark| mark.range.end).max().unwrap_or(u64::MAX);
        let gap_end = above.map(|mark| mark.range.start).min().unwrap_or(0);
        if gap_end.saturating_sub(gap_start) >= resource_bytes as u64 {
            marks.retain(|mark| !is_outside(mark));
        }
    }
}
