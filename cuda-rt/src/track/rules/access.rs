//! Which earlier uses of a resource a new one conflicts with. No FFI here.
//!
//! Invariant: every unfinished use is in the tracker, or is ordered before a write that is there
//! and covers its bytes.

use super::ranges::UseSet;

/// How work uses a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    pub(super) const BOTH: [Self; 2] = [Self::Read, Self::Write];
}

/// The device addresses that work uses within a resource. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ByteRange {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl ByteRange {
    /// The whole resource, wherever it lies.
    pub(crate) const ALL: Self = Self { start: 0, end: u64::MAX };
    /// An address that no memory has, so that it overlaps only [`Self::ALL`].
    pub(crate) const NO_PART: Self = Self { start: 0, end: 1 };

    #[inline]
    pub(crate) fn is_all(self) -> bool {
        self.end == u64::MAX
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// The smallest range that covers both.
    pub(crate) fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// One stream's use of a range. `W` says which stream, and when.
#[derive(Debug)]
pub(crate) struct StreamUse<W> {
    pub(crate) range: ByteRange,
    pub(crate) when: W,
    /// A later use is ordered after this one, so whoever waits for all uses can skip it.
    pub(crate) is_followed: bool,
}

/// Reads are kept apart, so that a new read takes no longer when thousands of streams have read.
#[derive(Debug)]
pub(crate) struct AccessTracker<W> {
    writes: UseSet<W>,
    reads: UseSet<W>,
}

impl<W> Default for AccessTracker<W> {
    #[inline]
    fn default() -> Self {
        Self { writes: UseSet::default(), reads: UseSet::default() }
    }
}

impl<W> AccessTracker<W> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.writes.len() + self.reads.len()
    }

    /// Prepares for a new use, by calling `follow` with each earlier one that it conflicts with.
    ///
    /// `follow` returns false for a use that may go on after the new one, and so has to stay.
    pub(crate) fn order(
        &mut self,
        range: ByteRange,
        access: Access,
        mut follow: impl FnMut(&W, Access) -> bool,
    ) {
        let mut stays = |earlier: &mut StreamUse<W>, earlier_access| {
            let is_followed = follow(&earlier.when, earlier_access);
            earlier.is_followed |= is_followed;
            let is_replaced = is_followed && access == Access::Write && range.covers(earlier.range);
            !is_replaced
        };
        self.writes.retain_overlapping(range, |write| stays(write, Access::Write));
        if access == Access::Write {
            self.reads.retain_overlapping(range, |read| stays(read, Access::Read));
        }
    }

    pub(crate) fn add(&mut self, range: ByteRange, access: Access, when: W) {
        self.list(access).add(StreamUse { range, when, is_followed: false });
    }

    /// The uses of one kind.
    pub(crate) fn list(&mut self, access: Access) -> &mut UseSet<W> {
        match access {
            Access::Read => &mut self.reads,
            Access::Write => &mut self.writes,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &StreamUse<W>> {
        self.writes.iter().chain(self.reads.iter())
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&mut StreamUse<W>) -> bool) {
        self.writes.retain(&mut keep);
        self.reads.retain(keep);
    }
}
