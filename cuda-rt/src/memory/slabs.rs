//! Parts of a few large allocations, handed out by a [`Heap`]. No FFI here.
//!
//! Pinned buffers, staging memory and signals all cut their memory from slabs. A part is freed only
//! once the host has seen its last use end, so the heap's record of streams is not needed.

use super::heap::{BlockId, GRANULE, Heap, LastUse};

/// Every part starts on a cache line of its slab, and shares no line with another.
pub(crate) const CACHE_LINE: usize = 64;
/// The heap deals in granules, which are larger than we need. So it is told of each cache line as
/// one granule, at addresses that exist only here.
const SCALE: usize = GRANULE / CACHE_LINE;

/// `S` owns one slab's memory.
#[derive(Debug)]
pub(crate) struct Slabs<S> {
    heap: Heap,
    /// In the order of their addresses.
    slabs: Vec<Placed<S>>,
    next_address: u64,
}

#[derive(Debug)]
struct Placed<S> {
    /// In the heap.
    address: u64,
    slab: S,
}

/// Some bytes of a slab. Unless they are [freed](Slabs::free), the slab stays in use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    block: BlockId,
    slab_address: u64,
    /// In bytes, from the start of the slab.
    pub(crate) offset: usize,
}

/// A slab of which no part is taken. It is valid until the next part is.
#[derive(Clone, Copy)]
pub(crate) struct UnusedSlab {
    block: BlockId,
    address: u64,
}

impl<S> Default for Slabs<S> {
    fn default() -> Self {
        Self { heap: Heap::default(), slabs: Vec::new(), next_address: 0 }
    }
}

impl<S> Slabs<S> {
    pub(crate) fn count(&self) -> usize {
        self.slabs.len()
    }

    /// The bytes that are in no part.
    pub(crate) fn free_bytes(&self) -> usize {
        self.heap.free_bytes() / SCALE
    }

    /// Adds a slab of whole cache lines, and takes its first `bytes`, which are not 0.
    pub(crate) fn add_and_take(&mut self, slab: S, slab_bytes: usize, bytes: usize) -> Part {
        debug_assert!(slab_bytes.is_multiple_of(CACHE_LINE) && (1..=slab_bytes).contains(&bytes));
        let slab_address = self.next_address;
        self.next_address += (slab_bytes * SCALE) as u64;
        self.slabs.push(Placed { address: slab_address, slab });
        let whole = self.heap.add_segment(slab_address, slab_bytes * SCALE, LastUse::NONE);
        let block = self.heap.take_from(whole, bytes * SCALE).id;
        Part { block, slab_address, offset: 0 }
    }

    /// A part of `bytes`, which are not 0, and the slab that it lies in.
    pub(crate) fn take(&mut self, bytes: usize) -> Option<(Part, &S)> {
        let taken = self.heap.take(LastUse::NONE.owner, bytes.checked_mul(SCALE)?)?;
        let placed = &self.slabs[self.index_of(taken.address)?];
        let offset = (taken.address - placed.address) as usize / SCALE;
        Some((Part { block: taken.id, slab_address: placed.address, offset }, &placed.slab))
    }

    /// The index of the slab in which an address of the heap lies.
    fn index_of(&self, address: u64) -> Option<usize> {
        self.slabs.partition_point(|placed| placed.address <= address).checked_sub(1)
    }

    /// Takes back a part that came from here. Each part is freed only once.
    pub(crate) fn free(&mut self, part: Part) {
        self.heap.free(part.block, LastUse::NONE);
    }

    pub(crate) fn slab_of(&mut self, part: Part) -> Option<&mut S> {
        let index = self.index_of(part.slab_address)?;
        Some(&mut self.slabs[index].slab)
    }

    pub(crate) fn unused(&self) -> impl Iterator<Item = (UnusedSlab, &S)> {
        self.heap.unused().filter_map(|(block, addresses)| {
            let address = addresses.start;
            Some((UnusedSlab { block, address }, &self.slabs[self.index_of(address)?].slab))
        })
    }

    pub(crate) fn remove(&mut self, unused: UnusedSlab) -> Option<S> {
        self.heap.remove_unused(unused.block);
        let index = self.index_of(unused.address)?;
        Some(self.slabs.remove(index).slab)
    }

    pub(crate) fn remove_any_unused(&mut self) -> Option<S> {
        let (unused, _) = self.unused().next()?;
        self.remove(unused)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_take_whole_cache_lines_of_one_slab() {
        let mut slabs = Slabs::default();
        slabs.add_and_take('a', 4 * CACHE_LINE, 1);
        slabs.add_and_take('b', 2 * CACHE_LINE, CACHE_LINE);
        let mut take = |bytes| slabs.take(bytes).map(|(part, &slab)| (slab, part.offset));
        assert_eq!(take(CACHE_LINE + 1), Some(('a', CACHE_LINE)));
        assert_eq!(take(CACHE_LINE + 1), None, "each slab has one line left");
        assert_eq!(take(usize::MAX), None);
        let mut rest = [take(1), take(1), take(1)];
        rest.sort();
        assert_eq!(rest, [None, Some(('a', 3 * CACHE_LINE)), Some(('b', CACHE_LINE))]);
    }

    #[test]
    fn a_slab_can_be_removed_once_its_last_part_is_freed() {
        let mut slabs = Slabs::default();
        let first = slabs.add_and_take('a', 4 * CACHE_LINE, 1);
        let (second, _) = slabs.take(1).unwrap();
        slabs.free(first);
        assert_eq!(slabs.remove_any_unused(), None);
        slabs.free(second);
        assert_eq!(slabs.free_bytes(), 4 * CACHE_LINE);
        assert_eq!(slabs.remove_any_unused(), Some('a'));
        assert_eq!((slabs.count(), slabs.free_bytes()), (0, 0));
    }
}
