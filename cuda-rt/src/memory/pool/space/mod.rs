//! Where buffers lie, and which pages to map and unmap for them. No FFI here.
//!
//! A page is mapped and unmapped only as a whole, and each costs about the same time whatever its
//! size. So large buffers want large pages. But a live buffer keeps every page that it touches, so a
//! small one must stay off large pages. Therefore:
//!
//! - A buffer below 2 MiB lies within one 2 MiB page, among others of its kind.
//! - New pages for a larger one are at most an eighth of it, and at least 2 MiB.
//! - It reuses free memory on any pages that are no larger than itself.
//! - Buffers of only a few pages grow in *lanes*: ranges of their own, one for each doubling of size. So
//!   those that outlive larger ones lie side by side, and share the pages at their ends.
//!
//! Free neighbours join, and a free block at the end of the mapped pages grows in place.

mod region;
#[cfg(test)]
mod tests;

use std::ops::Range;

use region::Region;
use rustc_hash::FxHashMap;

use crate::memory::heap::{BlockId, GRANULE, Heap, LastUse, NO_OWNER, Taken};
use crate::track::Stamp;

/// The smallest page.
pub(crate) const PAGE: usize = 2 << 20;

/// The page size of each region. The first only supplies the pages of small buffers.
const PAGE_BYTES: [usize; 4] = [PAGE, PAGE, 8 << 20, 64 << 20];
const FOR_SMALL: usize = 0;
const FINEST: usize = 1;
/// A buffer has at least so many pages, unless they are the smallest.
const LEAST_PAGES: usize = 8;

/// Names a buffer's memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    /// `None` for a small buffer.
    region: Option<usize>,
    id: BlockId,
}

/// Memory for a buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Found {
    pub(super) place: Place,
    pub(super) address: u64,
    /// The stamp at which its last use ends, on the stream that has asked.
    pub(super) last_use: Stamp,
}

impl Found {
    #[inline]
    fn new(region: Option<usize>, taken: Taken) -> Self {
        let place = Place { region, id: taken.id };
        Self { place, address: taken.address, last_use: taken.last_use.stamp }
    }
}

/// One way to get new pages for a buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    region: usize,
    lane: usize,
    buffer_bytes: usize,
}

impl Growth {
    /// The best way first. Smaller pages are slower to map, but may fit where memory is short.
    pub(super) fn options(buffer_bytes: usize) -> impl Iterator<Item = Self> {
        let regions = if is_small(buffer_bytes) {
            FOR_SMALL..=FOR_SMALL
        } else {
            FINEST..=region_for(buffer_bytes)
        };
        regions.rev().map(move |region| {
            let pages = (buffer_bytes / PAGE_BYTES[region]).clamp(1, LEAST_PAGES);
            Self { region, lane: pages.ilog2() as usize, buffer_bytes }
        })
    }

    pub(super) fn page_bytes(self) -> usize {
        PAGE_BYTES[self.region]
    }

    /// The fewest addresses that a new range must have.
    pub(super) fn least_range_bytes(self) -> usize {
        self.buffer_bytes.next_multiple_of(self.page_bytes())
    }

    /// How many addresses a new range should have. A free block cannot grow past its range's end.
    pub(super) fn ample_range_bytes(self, device_bytes: usize) -> usize {
        let ample = (64 * self.buffer_bytes.max(PAGE)).min(device_bytes);
        ample.max(self.buffer_bytes).next_multiple_of(self.page_bytes())
    }
}

/// Whole pages that are being mapped or unmapped. Meanwhile nothing else gets their addresses.
#[derive(Debug)]
#[must_use]
pub(super) struct PageRun {
    region: usize,
    id: BlockId,
    pub(super) addresses: Range<u64>,
}

impl PageRun {
    pub(super) fn bytes(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }
}

#[inline]
fn is_small(bytes: usize) -> bool {
    bytes < PAGE
}

/// The region whose pages suit a buffer that is not small.
#[inline]
fn region_for(bytes: usize) -> usize {
    let suits = |&region: &usize| PAGE_BYTES[region] * LEAST_PAGES <= bytes;
    (FINEST..PAGE_BYTES.len()).rfind(suits).unwrap_or(FINEST)
}

#[derive(Debug)]
pub(super) struct Space {
    /// Each of its segments is one page.
    small: Heap,
    /// The block that each of those pages is in its region, by address.
    small_pages: FxHashMap<u64, BlockId>,
    regions: [Region; PAGE_BYTES.len()],
}

impl Space {
    pub(super) fn new() -> Self {
        let regions = PAGE_BYTES.map(Region::new);
        Self { small: Heap::default(), small_pages: FxHashMap::default(), regions }
    }

    #[inline]
    fn heap(&mut self, place: Place) -> &mut Heap {
        match place.region {
            Some(region) => &mut self.regions[region].heap,
            None => &mut self.small,
        }
    }

    fn heaps(&mut self) -> impl Iterator<Item = &mut Heap> {
        self.regions.iter_mut().map(|region| &mut region.heap).chain([&mut self.small])
    }

    /// Mapped bytes that no buffer has, whether or not their last use has ended.
    #[inline]
    pub(super) fn free_bytes(&self) -> usize {
        let in_regions: usize = self.regions.iter().map(|region| region.heap.free_bytes()).sum();
        in_regions + self.small.free_bytes()
    }

    /// Mapped memory that the stream `owner` may use.
    #[inline]
    pub(super) fn take(&mut self, owner: u64, bytes: usize) -> Option<Found> {
        if is_small(bytes) {
            return Some(Found::new(None, self.small.take(owner, bytes)?));
        }
        let own = region_for(bytes);
        let finer = (FINEST..=own).rev();
        let coarser = (own + 1..PAGE_BYTES.len()).filter(|&region| PAGE_BYTES[region] <= bytes);
        finer.chain(coarser).find_map(|region| {
            Some(Found::new(Some(region), self.regions[region].heap.take(owner, bytes)?))
        })
    }

    /// Takes back memory whose last use may be unfinished.
    #[inline]
    pub(super) fn free(&mut self, place: Place, last_use: LastUse) {
        self.heap(place).free(place.id, last_use);
    }

    /// Takes back memory that no work uses. See [`Heap::free_unused`].
    #[inline]
    pub(super) fn free_unused(&mut self, place: Place, owner: u64) {
        self.heap(place).free_unused(place.id, owner);
    }

    /// Lets every stream have the blocks whose last use is no later than `ended`. True if its owner
    /// has no free block left.
    pub(super) fn settle(&mut self, ended: LastUse) -> bool {
        let mut has_none = true;
        for heap in self.heaps() {
            heap.transfer(ended, LastUse::NONE);
            has_none &= heap.forget(ended.owner);
        }
        has_none
    }

    /// See [`Heap::disown_idle_parts`].
    pub(super) fn disown_idle_parts(&mut self) {
        for heap in self.heaps() {
            heap.disown_idle_parts();
        }
    }

    pub(super) fn add_range(&mut self, growth: Growth, start: u64, bytes: usize) {
        self.regions[growth.region].add_range(growth.lane, start, bytes);
    }

    /// The pages to map for a buffer of `owner`. `None` if that needs [a new range](Self::add_range).
    pub(super) fn plan(&mut self, growth: Growth, owner: u64) -> Option<PageRun> {
        let region = &mut self.regions[growth.region];
        let bytes = growth.buffer_bytes.next_multiple_of(GRANULE);
        let id = region.take_gap(growth.lane, owner, bytes)?;
        let block = region.heap.block(id);
        Some(PageRun { region: growth.region, id, addresses: block.address..block.end() })
    }

    /// Adds pages that have been mapped, and takes the buffer that they were planned for. `None` if
    /// another buffer has taken the free memory beside them meanwhile.
    pub(super) fn add_mapped(&mut self, run: PageRun, owner: u64, bytes: usize) -> Option<Found> {
        if run.region == FOR_SMALL {
            self.small_pages.insert(run.addresses.start, run.id);
            let page = self.small.add_segment(run.addresses.start, PAGE, LastUse::NONE);
            return Some(Found::new(None, self.small.take_from(page, bytes)));
        }
        let heap = &mut self.regions[run.region].heap;
        let joined = heap.free_unused(run.id, owner);
        let fits = heap.block(joined).bytes >= bytes;
        fits.then(|| Found::new(Some(run.region), heap.take_from(joined, bytes)))
    }

    /// Takes back the addresses of pages that are not mapped. Returns the start of a range that has
    /// no page left, and that this space has now forgotten.
    pub(super) fn add_unmapped(&mut self, run: PageRun) -> Option<u64> {
        self.regions[run.region].add_gap(run.id)
    }

    /// How many bytes [`Self::take_idle_pages`] could give.
    pub(super) fn idle_page_bytes(&self) -> usize {
        let is_idle = |&(id, _): &(BlockId, _)| self.small.owner_of(id) == Some(NO_OWNER);
        let in_regions = self.regions.iter().flat_map(|region| region.free_pages(NO_OWNER));
        let all = in_regions.chain(self.small.unused().filter(is_idle));
        all.map(|(_, pages)| (pages.end - pages.start) as usize).sum()
    }

    /// Takes out pages that hold no buffer and that no work uses, until they come to `bytes`.
    pub(super) fn take_idle_pages(&mut self, bytes: usize) -> Vec<PageRun> {
        self.take_free_pages(NO_OWNER, bytes)
    }

    /// Takes out pages within the free blocks of `owner`, until they come to `bytes`.
    pub(super) fn take_free_pages(&mut self, owner: u64, mut bytes: usize) -> Vec<PageRun> {
        let mut runs = Vec::new();
        for (index, region) in self.regions.iter_mut().enumerate().rev() {
            for (id, pages) in Vec::from_iter(region.free_pages(owner)) {
                if bytes == 0 {
                    return runs;
                }
                let available = (pages.end - pages.start) as usize;
                let taken_bytes = bytes.min(available).next_multiple_of(region.page_bytes);
                // What is left at the block's start can grow back into the gap.
                let addresses = pages.end - taken_bytes as u64..pages.end;
                let id = region.heap.take_part(id, addresses.clone()).id;
                runs.push(PageRun { region: index, id, addresses });
                bytes = bytes.saturating_sub(taken_bytes);
            }
        }
        for (id, addresses) in Vec::from_iter(self.small.unused()) {
            if bytes > 0
                && self.small.owner_of(id) == Some(owner)
                && let Some(page) = self.small_pages.remove(&addresses.start)
            {
                self.small.remove_unused(id);
                runs.push(PageRun { region: FOR_SMALL, id: page, addresses });
                bytes = bytes.saturating_sub(PAGE);
            }
        }
        runs
    }
}
