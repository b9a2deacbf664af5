//! Splits segments of memory into blocks, and joins freed ones. No FFI here.
//!
//! A freed block may still be in use on one stream, its *owner*. Only that stream gets it again,
//! until [`Heap::transfer`] says that another, or every stream, is ordered after that use.

mod classes;
mod in_use;
#[cfg(test)]
mod tests;

use std::ops::Range;

use classes::{Classes, class_of};
use in_use::Hull;
use rustc_hash::FxHashMap;

use crate::track::Stamp;

/// Blocks are multiples of this, as the driver's allocations are.
pub(crate) const GRANULE: usize = 512;

/// The owner of a free block that every stream may have.
pub(crate) const NO_OWNER: u64 = 0;

/// So many blocks of about the wanted size are compared, before a larger one is split.
const MOST_COMPARED: usize = 8;

/// Names a block for as long as it is taken.
pub(crate) type BlockId = usize;

/// The last use of a free block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LastUse {
    /// A number for the stream, or [`NO_OWNER`].
    pub(crate) owner: u64,
    pub(crate) stamp: Stamp,
}

impl LastUse {
    /// Every stream may have the block.
    pub(crate) const NONE: Self = Self { owner: NO_OWNER, stamp: 0 };
}

/// A block that has left the free list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Taken {
    pub(crate) id: BlockId,
    pub(crate) address: u64,
    pub(crate) last_use: LastUse,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Block {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    /// The neighbours within the segment.
    pub(crate) before: Option<BlockId>,
    pub(crate) after: Option<BlockId>,
    /// `None` unless it is free.
    last_use: Option<LastUse>,
    /// While it is free: the addresses that its last use may touch. They can reach beyond the block.
    in_use: Hull,
    /// While it is free: its neighbours in the list of its owner and size class.
    previous_free: Option<BlockId>,
    next_free: Option<BlockId>,
    /// Its index in `Heap::unused_segments`, while it is there.
    unused_index: usize,
}

impl Block {
    pub(crate) fn end(&self) -> u64 {
        self.address + self.bytes as u64
    }

    pub(crate) fn is_segment(&self) -> bool {
        self.before.is_none() && self.after.is_none()
    }

    /// Whether it is free, and `owner` may have it.
    #[inline]
    fn is_free_for(&self, owner: u64) -> bool {
        self.last_use.is_some_and(|last| last.owner == NO_OWNER || last.owner == owner)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Heap {
    blocks: Vec<Block>,
    /// Entries of `blocks` that stand for nothing.
    vacant: Vec<BlockId>,
    /// The free blocks that have no owner.
    idle: Classes,
    /// The other free blocks, by owner.
    owned: FxHashMap<u64, Classes>,
    /// The free blocks that are whole segments.
    unused_segments: Vec<BlockId>,
    free_bytes: usize,
}

impl Heap {
    #[inline]
    pub(crate) fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    #[inline]
    pub(crate) fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id]
    }

    /// Adds a free segment, whose size is a multiple of [`GRANULE`].
    pub(crate) fn add_segment(&mut self, address: u64, bytes: usize, last_use: LastUse) -> BlockId {
        let id = self.create(Block { address, bytes, ..Block::default() });
        self.blocks[id].in_use = Hull::of(&self.blocks[id], last_use);
        self.list(id, last_use);
        id
    }

    /// Adds unused bytes to the segment that ends at `address`, or else as a new one. They join a
    /// free block of `owner` there.
    pub(crate) fn extend(&mut self, address: u64, bytes: usize, owner: u64) {
        let before = self.ending_at(address);
        let id = self.create(Block { address, bytes, before, ..Block::default() });
        if let Some(before) = before {
            // A free block is listed again, since it may have been a whole segment.
            let last_use = self.blocks[before].last_use.map(|_| self.unlist(before));
            self.blocks[before].after = Some(id);
            if let Some(last_use) = last_use {
                self.list(before, last_use);
            }
        }
        self.free_unused(id, owner);
    }

    /// How many bytes `owner` may have at the end of the segment that ends at `address`.
    pub(crate) fn room_at_end(&self, address: u64, owner: u64) -> usize {
        self.room_in(self.ending_at(address), owner)
    }

    /// The size of a block if it is free for `owner`, and otherwise 0.
    pub(crate) fn room_in(&self, id: Option<BlockId>, owner: u64) -> usize {
        let block = id.map(|id| &self.blocks[id]);
        block.filter(|block| block.is_free_for(owner)).map_or(0, |block| block.bytes)
    }

    fn ending_at(&self, address: u64) -> Option<BlockId> {
        let is_last = |block: &Block| block.bytes > 0 && block.after.is_none();
        self.blocks.iter().position(|block| is_last(block) && block.end() == address)
    }

    /// The start of about the smallest block that has `bytes`, and that `owner` may use.
    #[inline]
    pub(crate) fn take(&mut self, owner: u64, bytes: usize) -> Option<Taken> {
        let bytes = bytes.checked_next_multiple_of(GRANULE)?;
        let own = self.owned.get(&owner).and_then(|classes| self.best_fit(classes, bytes));
        let id = match (own, self.best_fit(&self.idle, bytes)) {
            (Some(own), Some(idle)) if self.blocks[idle].bytes < self.blocks[own].bytes => idle,
            (own, idle) => own.or(idle)?,
        };
        Some(self.take_from(id, bytes))
    }

    #[inline]
    fn best_fit(&self, classes: &Classes, bytes: usize) -> Option<BlockId> {
        let class = class_of(bytes);
        let mut best = None;
        let mut best_bytes = usize::MAX;
        for id in self.list_from(classes.first(class)).take(MOST_COMPARED) {
            let size = self.blocks[id].bytes;
            if size == bytes {
                return Some(id);
            }
            if bytes < size && size < best_bytes {
                best = Some(id);
                best_bytes = size;
            }
        }
        best.or_else(|| classes.first_above(class))
    }

    #[inline]
    fn list_from(&self, first: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        std::iter::successors(first, |&id| self.blocks[id].next_free)
    }

    /// The free blocks of one owner, about from the largest to the smallest.
    pub(crate) fn free_blocks(&self, owner: u64) -> impl Iterator<Item = BlockId> {
        let classes = if owner == NO_OWNER { Some(&self.idle) } else { self.owned.get(&owner) };
        let firsts = classes.map_or(&[][..], Classes::firsts);
        firsts.iter().rev().flat_map(|&first| self.list_from(first))
    }

    /// The start of a free block that has `bytes`.
    #[inline]
    pub(crate) fn take_from(&mut self, id: BlockId, bytes: usize) -> Taken {
        let bytes = bytes.next_multiple_of(GRANULE);
        let last_use = self.unlist(id);
        if self.blocks[id].bytes > bytes {
            let rest = self.split(id, bytes);
            self.list(rest, last_use);
        }
        Taken { id, address: self.blocks[id].address, last_use }
    }

    /// A part of a free block. What lies before and after that part stays free.
    pub(crate) fn take_part(&mut self, mut id: BlockId, part: Range<u64>) -> Taken {
        let bytes_before = (part.start - self.blocks[id].address) as usize;
        if bytes_before > 0 {
            let last_use = self.unlist(id);
            let rest = self.split(id, bytes_before);
            self.list(id, last_use);
            self.list(rest, last_use);
            id = rest;
        }
        self.take_from(id, (part.end - part.start) as usize)
    }

    /// Takes a block back, and joins it with the neighbours that its owner may use. Returns the result.
    #[inline]
    pub(crate) fn free(&mut self, mut id: BlockId, mut last_use: LastUse) -> BlockId {
        let Block { before, after, .. } = self.blocks[id];
        let mut in_use = Hull::of(&self.blocks[id], last_use);
        if let Some(after) = after.filter(|&after| self.blocks[after].is_free_for(last_use.owner)) {
            last_use.stamp = last_use.stamp.max(self.unlist(after).stamp);
            in_use.add(&self.blocks[after]);
            self.join(id, after);
        }
        if let Some(before) =
            before.filter(|&before| self.blocks[before].is_free_for(last_use.owner))
        {
            last_use.stamp = last_use.stamp.max(self.unlist(before).stamp);
            in_use.add(&self.blocks[before]);
            self.join(before, id);
            id = before;
        }
        self.blocks[id].in_use = in_use;
        self.list(id, last_use);
        id
    }

    /// Frees a block that no work uses. It has no owner, unless it joins a free block of `owner`.
    #[inline]
    pub(crate) fn free_unused(&mut self, id: BlockId, owner: u64) -> BlockId {
        let Block { before, after, .. } = self.blocks[id];
        let is_owners = |neighbour: BlockId| self.owner_of(neighbour) == Some(owner);
        let joins_owner = before.is_some_and(is_owners) || after.is_some_and(is_owners);
        self.free(id, if joins_owner { LastUse { owner, stamp: 0 } } else { LastUse::NONE })
    }

    /// Gives a new last use to the blocks of `up_to.owner` whose own is no later than `up_to`.
    pub(crate) fn transfer(&mut self, up_to: LastUse, to: LastUse) {
        let is_due =
            |&id: &BlockId| self.blocks[id].last_use.is_some_and(|last| last.stamp <= up_to.stamp);
        let due = Vec::from_iter(self.free_blocks(up_to.owner).filter(is_due));
        // All leave the lists first, so that none is joined away before its turn.
        for &id in &due {
            self.unlist(id);
        }
        for id in due {
            self.free(id, to);
        }
    }

    /// Forgets an owner, unless it has a free block. True if it has none.
    pub(crate) fn forget(&mut self, owner: u64) -> bool {
        let has_none = self.owned.get(&owner).is_none_or(Classes::is_empty);
        if has_none {
            self.owned.remove(&owner);
        }
        has_none
    }

    /// The segments that are one free block each, with their addresses.
    pub(crate) fn unused(&self) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        self.unused_segments.iter().map(|&id| (id, self.blocks[id].address..self.blocks[id].end()))
    }

    /// Takes out one of [`Self::unused`].
    pub(crate) fn remove_unused(&mut self, id: BlockId) -> Taken {
        let taken = self.take_from(id, self.blocks[id].bytes);
        self.vacate(id);
        taken
    }

    /// `None` unless the block is free.
    #[inline]
    pub(crate) fn owner_of(&self, id: BlockId) -> Option<u64> {
        self.blocks[id].last_use.map(|last_use| last_use.owner)
    }

    /// Cuts a taken block after `bytes`. Returns the rest, which is taken too.
    #[inline]
    pub(crate) fn split(&mut self, id: BlockId, bytes: usize) -> BlockId {
        let whole = self.blocks[id];
        let rest = self.create(Block {
            address: whole.address + bytes as u64,
            bytes: whole.bytes - bytes,
            before: Some(id),
            after: whole.after,
            in_use: whole.in_use,
            ..Block::default()
        });
        if let Some(after) = whole.after {
            self.blocks[after].before = Some(rest);
        }
        self.blocks[id].bytes = bytes;
        self.blocks[id].after = Some(rest);
        rest
    }

    /// Adds a taken block to the taken one before it.
    #[inline]
    pub(crate) fn join(&mut self, first: BlockId, second: BlockId) {
        let Block { bytes, after, .. } = self.blocks[second];
        self.blocks[first].bytes += bytes;
        self.blocks[first].after = after;
        if let Some(after) = after {
            self.blocks[after].before = Some(first);
        }
        self.vacate(second);
    }

    #[inline]
    fn create(&mut self, block: Block) -> BlockId {
        if let Some(id) = self.vacant.pop() {
            self.blocks[id] = block;
            return id;
        }
        self.blocks.push(block);
        self.blocks.len() - 1
    }

    #[inline]
    fn vacate(&mut self, id: BlockId) {
        self.blocks[id].bytes = 0;
        self.vacant.push(id);
    }

    #[inline]
    fn classes_of(&mut self, owner: u64) -> &mut Classes {
        if owner == NO_OWNER { &mut self.idle } else { self.owned.entry(owner).or_default() }
    }

    /// Puts a block into its free list.
    #[inline]
    fn list(&mut self, id: BlockId, last_use: LastUse) {
        let class = class_of(self.blocks[id].bytes);
        let next = self.classes_of(last_use.owner).set_first(class, Some(id));
        let block = &mut self.blocks[id];
        block.last_use = Some(last_use);
        block.previous_free = None;
        block.next_free = next;
        self.free_bytes += block.bytes;
        if block.is_segment() {
            block.unused_index = self.unused_segments.len();
            self.unused_segments.push(id);
        }
        if let Some(next) = next {
            self.blocks[next].previous_free = Some(id);
        }
    }

    /// Takes a block out of its free list.
    #[inline]
    fn unlist(&mut self, id: BlockId) -> LastUse {
        let last_use = self.blocks[id].last_use.take().unwrap_or(LastUse::NONE);
        let block = self.blocks[id];
        if let Some(previous) = block.previous_free {
            self.blocks[previous].next_free = block.next_free;
        } else {
            self.classes_of(last_use.owner).set_first(class_of(block.bytes), block.next_free);
        }
        if let Some(next) = block.next_free {
            self.blocks[next].previous_free = block.previous_free;
        }
        self.free_bytes -= block.bytes;
        if block.is_segment() {
            self.unused_segments.swap_remove(block.unused_index);
            if let Some(&moved) = self.unused_segments.get(block.unused_index) {
                self.blocks[moved].unused_index = block.unused_index;
            }
        }
        last_use
    }
}
