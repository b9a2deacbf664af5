//! Splits segments of memory into blocks, and joins freed ones. No FFI here.
//!
//! A freed block may still be in use on one stream, its *owner*. Only that stream gets it again,
//! until [`Heap::transfer`] says that another, or every stream, is ordered after that use.

mod classes;
#[cfg(test)]
mod tests;

use std::ops::Range;

use classes::{Classes, class_of};
use rustc_hash::FxHashMap;

use crate::track::Stamp;

/// Blocks are multiples of this, as the driver's allocations are.
pub(crate) const GRANULE: usize = 512;

/// So many blocks of about the wanted size are compared, before a larger one is split.
const MOST_COMPARED: usize = 8;

/// Names a block for as long as it is allocated.
pub(crate) type BlockId = usize;

/// The last use of a free block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LastUse {
    /// A number for the stream, other than 0.
    pub(crate) owner: u64,
    pub(crate) stamp: Stamp,
}

impl LastUse {
    /// Every stream may have the block.
    pub(crate) const NONE: Self = Self { owner: 0, stamp: 0 };
}

/// A block that has left the free list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Taken {
    pub(crate) id: BlockId,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) last_use: LastUse,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    address: u64,
    bytes: usize,
    /// The neighbours within the segment.
    before: Option<BlockId>,
    after: Option<BlockId>,
    /// `None` unless it is free.
    last_use: Option<LastUse>,
    /// While it is free: the previous and the next block of its owner and class.
    links: [Option<BlockId>; 2],
    /// Its place in `Heap::unused_segments`, while it is there.
    unused_at: usize,
}

impl Block {
    fn is_segment(&self) -> bool {
        self.before.is_none() && self.after.is_none()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Heap {
    blocks: Vec<Block>,
    /// Entries of `blocks` that stand for nothing.
    vacant: Vec<BlockId>,
    /// The free blocks, by owner.
    free: FxHashMap<u64, Classes>,
    /// The free blocks that are whole segments.
    unused_segments: Vec<BlockId>,
    free_bytes: usize,
}

impl Heap {
    pub(crate) fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    /// Adds a segment, whose size is a multiple of [`GRANULE`].
    pub(crate) fn add_segment(&mut self, address: u64, bytes: usize, last_use: LastUse) -> BlockId {
        let id = self.create(address, bytes, None, None);
        self.list(id, last_use);
        id
    }

    /// Adds unused bytes to the segment that ends at `address`, or else as a new one. They join a
    /// free block of `owner` there.
    pub(crate) fn extend(&mut self, address: u64, bytes: usize, owner: u64) {
        let last = self.ending_at(address);
        // Its segment stops being one block.
        let last_use = last.filter(|&last| self.owner_of(last).is_some()).map(|it| self.unlist(it));
        let id = self.create(address, bytes, last, None);
        if let Some(last) = last {
            self.blocks[last].after = Some(id);
            last_use.into_iter().for_each(|last_use| self.list(last, last_use));
        }
        self.free(id, LastUse { owner: if self.touches(id, owner) { owner } else { 0 }, stamp: 0 });
    }

    /// How many bytes `owner` may have at the end of the segment that ends at `address`.
    pub(crate) fn room_at_end(&self, address: u64, owner: u64) -> usize {
        let is_usable = |id: &BlockId| self.owner_of(*id).is_some_and(|it| it == 0 || it == owner);
        self.ending_at(address).filter(is_usable).map_or(0, |last| self.blocks[last].bytes)
    }

    fn ending_at(&self, address: u64) -> Option<BlockId> {
        self.blocks.iter().position(|block| {
            block.bytes > 0
                && block.after.is_none()
                && block.address + block.bytes as u64 == address
        })
    }

    /// The start of about the smallest block that has `bytes`, and that `owner` may use.
    #[inline]
    pub(crate) fn take(&mut self, owner: u64, bytes: usize) -> Option<Taken> {
        let bytes = bytes.checked_next_multiple_of(GRANULE)?;
        let size = |id: BlockId| self.blocks[id].bytes;
        let id = match (self.best_fit(owner, bytes), self.best_fit(0, bytes)) {
            (Some(own), Some(idle)) if size(idle) < size(own) => idle,
            (own, idle) => own.or(idle)?,
        };
        Some(self.take_from(id, bytes))
    }

    #[inline]
    fn best_fit(&self, owner: u64, bytes: usize) -> Option<BlockId> {
        let (classes, class) = (self.free.get(&owner)?, class_of(bytes));
        let (mut next, mut best) = (classes.first(class), (usize::MAX, None));
        for _ in 0..MOST_COMPARED {
            let Some(id) = next.filter(|_| best.0 != bytes) else { break };
            let block = &self.blocks[id];
            if (bytes..best.0).contains(&block.bytes) {
                best = (block.bytes, next);
            }
            next = block.links[1];
        }
        best.1.or_else(|| classes.first_above(class))
    }

    /// The start of a free block that has `bytes`.
    #[inline]
    pub(crate) fn take_from(&mut self, id: BlockId, bytes: usize) -> Taken {
        let (bytes, last_use) = (bytes.next_multiple_of(GRANULE), self.unlist(id));
        let Block { address, bytes: whole, after, .. } = self.blocks[id];
        if whole > bytes {
            let rest = self.create(address + bytes as u64, whole - bytes, Some(id), after);
            after.into_iter().for_each(|after| self.blocks[after].before = Some(rest));
            (self.blocks[id].bytes, self.blocks[id].after) = (bytes, Some(rest));
            self.list(rest, last_use);
        }
        Taken { id, address, bytes, last_use }
    }

    /// Takes a block back, and joins it with the neighbours that its owner may use.
    #[inline]
    pub(crate) fn free(&mut self, mut id: BlockId, mut last_use: LastUse) {
        let Block { before, after, .. } = self.blocks[id];
        for (neighbour, is_before) in [(after, false), (before, true)] {
            let owner = neighbour.and_then(|neighbour| self.owner_of(neighbour));
            if let Some(neighbour) = neighbour
                && owner.is_some_and(|owner| owner == 0 || owner == last_use.owner)
            {
                last_use.stamp = last_use.stamp.max(self.unlist(neighbour).stamp);
                id = if is_before { self.join(neighbour, id) } else { self.join(id, neighbour) };
            }
        }
        self.list(id, last_use);
    }

    /// Whether a block lies next to a free one of `owner`.
    #[inline]
    pub(crate) fn touches(&self, id: BlockId, owner: u64) -> bool {
        let Block { before, after, .. } = self.blocks[id];
        [before, after].into_iter().flatten().any(|other| self.owner_of(other) == Some(owner))
    }

    /// Gives a new last use to the blocks of `up_to.owner` whose own is no later than `up_to`.
    pub(crate) fn transfer(&mut self, up_to: LastUse, to: LastUse) {
        let mut due = Vec::new();
        for mut next in self.free.get(&up_to.owner).map_or(&[][..], Classes::firsts).iter().copied()
        {
            while let Some(id) = next {
                let block = &self.blocks[id];
                due.extend(
                    next.filter(|_| block.last_use.is_some_and(|it| it.stamp <= up_to.stamp)),
                );
                next = block.links[1];
            }
        }
        due.iter().for_each(|&id| _ = self.unlist(id));
        due.into_iter().for_each(|id| self.free(id, to));
    }

    /// Forgets an owner, unless it has a free block. True if it has none.
    pub(crate) fn forget(&mut self, owner: u64) -> bool {
        let has_none = self.free.get(&owner).is_none_or(Classes::is_empty);
        if has_none {
            self.free.remove(&owner);
        }
        has_none
    }

    /// Takes out a segment that is one free block, and whose owner `accepts` takes.
    pub(crate) fn remove_segment(&mut self, accepts: impl Fn(u64) -> bool) -> Option<Taken> {
        let is_accepted = |id: &BlockId| self.owner_of(*id).is_some_and(&accepts);
        let id = self.unused_segments.iter().copied().rfind(is_accepted)?;
        Some(self.remove_unused(id))
    }

    /// The segments that are one free block each, with their addresses.
    pub(crate) fn unused(&self) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        let range = |Block { address, bytes, .. }| address..address + bytes as u64;
        self.unused_segments.iter().map(move |&id| (id, range(self.blocks[id])))
    }

    /// Takes out one of [`Self::unused`].
    pub(crate) fn remove_unused(&mut self, id: BlockId) -> Taken {
        let (last_use, Block { address, bytes, .. }) = (self.unlist(id), self.blocks[id]);
        self.vacate(id);
        Taken { id, address, bytes, last_use }
    }

    /// The address of each segment.
    pub(crate) fn segments(&self) -> impl Iterator<Item = u64> {
        let firsts = self.blocks.iter().filter(|block| block.bytes > 0 && block.before.is_none());
        firsts.map(|block| block.address)
    }

    #[inline]
    fn owner_of(&self, id: BlockId) -> Option<u64> {
        self.blocks[id].last_use.map(|last_use| last_use.owner)
    }

    #[inline]
    fn create(
        &mut self,
        address: u64,
        bytes: usize,
        before: Option<BlockId>,
        after: Option<BlockId>,
    ) -> BlockId {
        let block =
            Block { address, bytes, before, after, last_use: None, links: [None; 2], unused_at: 0 };
        let id = self.vacant.pop().unwrap_or(self.blocks.len());
        match self.blocks.get_mut(id) {
            Some(entry) => *entry = block,
            None => self.blocks.push(block),
        }
        id
    }

    #[inline]
    fn vacate(&mut self, id: BlockId) {
        self.blocks[id].bytes = 0;
        self.vacant.push(id);
    }

    /// Makes one block of two neighbours that are not listed.
    #[inline]
    fn join(&mut self, first: BlockId, second: BlockId) -> BlockId {
        let Block { bytes, after, .. } = self.blocks[second];
        self.blocks[first].bytes += bytes;
        self.blocks[first].after = after;
        after.into_iter().for_each(|after| self.blocks[after].before = Some(first));
        self.vacate(second);
        first
    }

    #[inline]
    fn list(&mut self, id: BlockId, last_use: LastUse) {
        let block = &mut self.blocks[id];
        block.last_use = Some(last_use);
        let classes = self.free.entry(last_use.owner).or_default();
        let next = classes.set_first(class_of(block.bytes), Some(id));
        block.links = [None, next];
        self.free_bytes += block.bytes;
        if block.is_segment() {
            block.unused_at = self.unused_segments.len();
            self.unused_segments.push(id);
        }
        if let Some(next) = next {
            self.blocks[next].links[0] = Some(id);
        }
    }

    #[inline]
    fn unlist(&mut self, id: BlockId) -> LastUse {
        let last_use = self.blocks[id].last_use.take().unwrap_or(LastUse::NONE);
        let block = self.blocks[id];
        let [previous, next] = block.links;
        if let Some(previous) = previous {
            self.blocks[previous].links[1] = next;
        } else if let Some(classes) = self.free.get_mut(&last_use.owner) {
            classes.set_first(class_of(block.bytes), next);
        }
        if let Some(next) = next {
            self.blocks[next].links[0] = previous;
        }
        self.free_bytes -= block.bytes;
        if block.is_segment() {
            self.unused_segments.swap_remove(block.unused_at);
            if let Some(&moved) = self.unused_segments.get(block.unused_at) {
                self.blocks[moved].unused_at = block.unused_at;
            }
        }
        last_use
    }
}
