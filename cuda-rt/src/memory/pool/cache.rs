//! Freed blocks that are reused with no driver call. No FFI here.
//!
//! The cache takes *segments* from the driver's pool and splits them. A block goes back to the stream
//! that used it last, and to all others once the host has seen that use end.

use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;

use super::footprint::Footprint;
use super::{Origin, PoolBlock};
use crate::memory::heap::{GRANULE, Heap, LastUse, Taken};
use crate::track::{Position, Stamp, Timeline};

/// Blocks up to this size have segments of their own, so that they keep no large one alive.
const SMALL: usize = 1 << 20;
/// Segments are multiples of this.
const SEGMENT_STEP: usize = 2 << 20;
/// A segment is at most this share of the retained limit. Larger buffers come from the driver.
const LIMIT_SHARE: usize = 8;

/// A segment that has left the cache, and its last use if that may be unfinished.
pub(super) type Segment = (PoolBlock, Option<Position>);

/// A stream that has, or had, free blocks.
struct Owner {
    id: u64,
    /// The latest of their last uses.
    last_use: Position,
    /// It has no block with a stamp up to this.
    settled: Stamp,
}

#[derive(Default)]
pub(super) struct Cache {
    /// For small blocks, and for large ones.
    heaps: [Heap; 2],
    footprint: Footprint,
    /// Sorted by their timelines' ids.
    owners: Vec<Owner>,
    /// The place at which [`Self::next_owners`] goes on.
    next_owner: usize,
    prune_at: usize,
    /// The most free bytes to keep.
    pub(super) limit: usize,
}

impl Cache {
    #[inline]
    fn heap(&mut self, bytes: usize) -> &mut Heap {
        &mut self.heaps[usize::from(bytes > SMALL)]
    }

    #[inline]
    fn free_bytes(&self) -> usize {
        self.heaps[0].free_bytes() + self.heaps[1].free_bytes()
    }

    #[inline]
    pub(super) fn exceeds_limit(&self) -> bool {
        self.free_bytes() > self.limit
    }

    /// Whether a buffer of this size may come from here.
    #[inline]
    pub(super) fn serves(&self, bytes: usize) -> bool {
        bytes.max(SEGMENT_STEP) <= self.limit / LIMIT_SHARE
    }

    /// A block for a stream, and the stamp of that stream at which its last use ends.
    #[inline]
    pub(super) fn take(&mut self, stream: &Timeline, bytes: usize) -> Option<(PoolBlock, Stamp)> {
        let taken = self.serves(bytes).then(|| self.heap(bytes).take(stream.id(), bytes))??;
        let block = PoolBlock { address: taken.address, bytes, origin: Origin::Cache(taken.id) };
        Some((block, taken.last_use.stamp))
    }

    /// Takes back what [`Self::take`] gave. All its uses end at `stamp` of `stream`.
    #[inline]
    pub(super) fn put(&mut self, block: PoolBlock, stream: &Arc<Timeline>, stamp: Stamp) {
        let Origin::Cache(id) = block.origin else { return };
        let is_over = stream.progress().completed() >= stamp;
        let last_use = match is_over && !self.heap(block.bytes).touches(id, stream.id()) {
            true => LastUse::NONE,
            false => self.note_use(stream, stamp),
        };
        self.heap(block.bytes).free(id, last_use);
    }

    #[inline]
    fn find_owner(&self, id: u64) -> Result<usize, usize> {
        self.owners.binary_search_by_key(&id, |owner| owner.id)
    }

    #[inline]
    fn note_use(&mut self, stream: &Arc<Timeline>, stamp: Stamp) -> LastUse {
        let at = self.find_owner(stream.id()).unwrap_or_else(|at| {
            let last_use = Position { timeline: stream.clone(), stamp };
            self.owners.insert(at, Owner { id: stream.id(), last_use, settled: 0 });
            at
        });
        let owner = &mut self.owners[at];
        owner.last_use.stamp = owner.last_use.stamp.max(stamp);
        LastUse { owner: stream.id(), stamp }
    }

    /// The size of the segment to add for a block of `bytes`. `None` if it should not be cached.
    pub(super) fn segment_bytes(&self, bytes: usize) -> Option<usize> {
        let segment = self.serves(bytes).then(|| bytes.next_multiple_of(SEGMENT_STEP))?;
        let rest = segment - bytes.next_multiple_of(GRANULE);
        (self.free_bytes() + rest <= self.limit).then_some(segment)
    }

    /// Adds a segment that `stream` allocates at `stamp`, and takes its first `bytes`.
    pub(super) fn split(
        &mut self,
        segment: PoolBlock,
        bytes: usize,
        stream: &Arc<Timeline>,
        stamp: Stamp,
    ) -> PoolBlock {
        let last_use = self.note_use(stream, stamp);
        self.footprint.add(&(segment.address..segment.address + segment.bytes as u64));
        let heap = self.heap(bytes);
        let id = heap.add_segment(segment.address, segment.bytes, last_use);
        PoolBlock { bytes, origin: Origin::Cache(heap.take_from(id, bytes).id), ..segment }
    }

    /// Takes out a large, unused segment that a stream may free.
    pub(super) fn remove_segment_for(&mut self, stream: &Timeline) -> Option<PoolBlock> {
        let taken = self.heaps[1].remove_segment(|owner| owner == 0 || owner == stream.id())?;
        Some(self.let_go(taken).0)
    }

    /// Takes out an unused segment, if more than `keep` bytes are free.
    pub(super) fn remove_segment_over(&mut self, keep: usize) -> Option<Segment> {
        if self.free_bytes() <= keep {
            return None;
        }
        let taken = self.heaps.iter_mut().rev().find_map(|heap| heap.remove_segment(|_| true))?;
        Some(self.let_go(taken))
    }

    /// Takes out the unused segments that keep more of the driver's blocks than the limit has room for.
    pub(super) fn remove_scattered_segments(&mut self) -> Vec<Segment> {
        let unused = |at: usize| self.heaps[at].unused().map(move |(id, range)| ((at, id), range));
        let chosen = self.footprint.surplus(self.limit, unused(0).chain(unused(1)).collect());
        let remove = |(at, id): (usize, _)| {
            let taken = self.heaps[at].remove_unused(id);
            self.let_go(taken)
        };
        chosen.into_iter().map(remove).collect()
    }

    /// Follows a segment's removal from its heap.
    fn let_go(&mut self, Taken { address, bytes, last_use, .. }: Taken) -> Segment {
        self.footprint.remove(&(address..address + bytes as u64));
        let LastUse { owner, stamp } = last_use;
        let owner = self.find_owner(owner).ok().map(|at| &self.owners[at]);
        let last_use = owner.map(|it| Position { stamp, ..it.last_use.clone() });
        (PoolBlock { address, bytes, origin: Origin::Segment }, last_use)
    }

    /// The last uses of up to `most` owners. The next call goes on with others.
    pub(super) fn next_owners(&mut self, most: usize) -> Vec<Position> {
        let (count, start) = (self.owners.len(), self.next_owner);
        self.next_owner = (start + most.min(count)) % count.max(1);
        (start..start + most.min(count))
            .map(|at| self.owners[at % count].last_use.clone())
            .collect()
    }

    /// Lets every stream have those of a stream's blocks whose last use the host has seen end.
    ///
    /// The caller's count keeps the timeline from being dropped under the cache's lock.
    pub(super) fn settle(&mut self, stream: &Arc<Timeline>) {
        let (id, stamp) = (stream.id(), stream.progress().completed());
        let Ok(at) = self.find_owner(id) else { return };
        if std::mem::replace(&mut self.owners[at].settled, stamp) < stamp {
            let up_to = LastUse { owner: id, stamp };
            self.heaps.iter_mut().for_each(|heap| heap.transfer(up_to, LastUse::NONE));
        }
        if self.heaps.iter_mut().all(|heap| heap.forget(id)) {
            self.owners.remove(at);
        }
    }

    /// True each time that the owners have doubled in number, so that old ones should be settled.
    #[inline]
    pub(super) fn is_crowded(&mut self) -> bool {
        let is_crowded = self.owners.len() > self.prune_at + 64;
        self.prune_at = if is_crowded {
            self.owners.len() * 2
        } else {
            self.prune_at.min(self.owners.len() * 2)
        };
        is_crowded
    }

    /// Every segment, and the work that must end before they are freed.
    pub(super) fn into_segments(self) -> (Vec<CUdeviceptr>, Vec<Position>) {
        let segments = self.heaps.iter().flat_map(Heap::segments).collect();
        (segments, self.owners.into_iter().map(|owner| owner.last_use).collect())
    }
}
