//! Ranges of addresses that are mapped in pages of one size. No FFI here.
//!
//! Each range is a segment of a [`Heap`]. Addresses with no page behind them are *gaps*: blocks that
//! count as taken, so that no buffer gets them. To grow is to map a part of a gap and free it, and
//! to shrink is to take the whole pages out of a free block and make them a gap.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::memory::heap::{BlockId, Heap, LastUse};

/// How many of the largest gaps are compared, besides the smallest one that fits.
const GAPS_TO_COMPARE: usize = 8;

/// Gaps sort by lane, and then by size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Gap {
    lane: usize,
    bytes: usize,
    id: BlockId,
}

#[derive(Debug)]
pub(super) struct Region {
    pub(super) page_bytes: usize,
    pub(super) heap: Heap,
    gaps: BTreeSet<Gap>,
    /// The lane of each range, by its start.
    lanes: BTreeMap<u64, usize>,
}

impl Region {
    pub(super) fn new(page_bytes: usize) -> Self {
        Self { page_bytes, heap: Heap::default(), gaps: BTreeSet::new(), lanes: BTreeMap::new() }
    }

    /// Adds addresses that have no pages. `bytes` is a multiple of the page size.
    pub(super) fn add_range(&mut self, lane: usize, start: u64, bytes: usize) {
        let id = self.heap.add_segment(start, bytes, LastUse::NONE);
        self.heap.take_from(id, bytes);
        self.lanes.insert(start, lane);
        self.gaps.insert(Gap { lane, bytes, id });
    }

    /// The start and the lane of the range that holds `address`.
    fn range_of(&self, address: u64) -> (u64, usize) {
        let (&start, &lane) =
            self.lanes.range(..=address).next_back().expect("a block is in a range");
        (start, lane)
    }

    /// How much of a gap to map, so that `owner` gets a block of `bytes` with the gap's free neighbours.
    /// `None` if all of it would not do.
    fn missing_bytes(&self, gap: Gap, owner: u64, bytes: usize) -> Option<usize> {
        let block = self.heap.block(gap.id);
        let missing = bytes.saturating_sub(self.heap.room_in(block.before, owner)).max(1);
        if missing > gap.bytes + self.heap.room_in(block.after, owner) {
            return None;
        }
        Some(missing.next_multiple_of(self.page_bytes).min(gap.bytes))
    }

    /// Takes the fewest pages out of a lane's gaps that give `owner` a free block of `bytes`.
    pub(super) fn take_gap(&mut self, lane: usize, owner: u64, bytes: usize) -> Option<BlockId> {
        let from_size = |bytes| Gap { lane, bytes, id: 0 }..Gap { lane: lane + 1, bytes: 0, id: 0 };
        let smallest_fit = self.gaps.range(from_size(bytes)).take(1);
        let largest = self.gaps.range(from_size(0)).rev().take(GAPS_TO_COMPARE);
        let with_missing = |&gap: &Gap| Some((self.missing_bytes(gap, owner, bytes)?, gap));
        let (missing, gap) = smallest_fit.chain(largest).filter_map(with_missing).min()?;
        self.gaps.remove(&gap);
        if missing < gap.bytes {
            let id = self.heap.split(gap.id, missing);
            self.gaps.insert(Gap { lane, bytes: gap.bytes - missing, id });
        }
        Some(gap.id)
    }

    /// Makes a taken block a gap. If no page of its range is left, this forgets that range and
    /// returns its start.
    pub(super) fn add_gap(&mut self, mut id: BlockId) -> Option<u64> {
        let block = *self.heap.block(id);
        let (start, lane) = self.range_of(block.address);
        let as_gap = |heap: &Heap, id| Gap { lane, bytes: heap.block(id).bytes, id };
        if let Some(after) = block.after
            && self.gaps.remove(&as_gap(&self.heap, after))
        {
            self.heap.join(id, after);
        }
        if let Some(before) = block.before
            && self.gaps.remove(&as_gap(&self.heap, before))
        {
            self.heap.join(before, id);
            id = before;
        }
        if !self.heap.block(id).is_segment() {
            self.gaps.insert(as_gap(&self.heap, id));
            return None;
        }
        self.heap.free(id, LastUse::NONE);
        self.heap.remove_unused(id);
        self.lanes.remove(&start);
        Some(start)
    }

    /// Each free block of `owner` that holds whole pages, with their addresses. The largest come first.
    pub(super) fn free_pages(&self, owner: u64) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        let page = self.page_bytes as u64;
        let may_hold_a_page = |&id: &BlockId| self.heap.block(id).bytes >= self.page_bytes;
        self.heap.free_blocks(owner).take_while(may_hold_a_page).filter_map(move |id| {
            let block = self.heap.block(id);
            // A range need not start at a multiple of the page size.
            let (origin, _) = self.range_of(block.address);
            let start = origin + (block.address - origin).next_multiple_of(page);
            let end = origin + (block.end() - origin) / page * page;
            (start < end).then_some((id, start..end))
        })
    }
}
