//! What an allocation does when its shard has no block for it.
//!
//! In this order, it tries: blocks that other streams have finished with; other shards; blocks that wait
//! for this stream alone; waiting for a slow consumer; new pages; new pages in place of idle ones; and all that again after waiting for
//! the device's work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys::driver::CUdeviceptr;
use rustc_hash::FxHashMap;

use super::Cache;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::thread::this_thread;
use crate::base::time::{self, LONG_PATIENCE};
use crate::device::{Device, with_reclaim};
use crate::memory::pool::in_flight::Origin;
use crate::memory::pool::space::{Found, Growth, PageRun};
use crate::memory::pool::{Holder, Page, map_pages, shard};
use crate::memory::virtual_range::VirtualRange;
use crate::stream::Stream;
use crate::track::Timeline;

/// Before the cache grows, so many streams of a shard are asked how far they have come.
const STREAMS_TO_ASK: usize = 8;

/// The driver's side of what the shards' spaces describe. Both maps are by address.
#[derive(Default)]
pub(super) struct Mappings {
    pub(super) pages: FxHashMap<CUdeviceptr, Page>,
    pub(super) ranges: BTreeMap<CUdeviceptr, Arc<VirtualRange>>,
}

/// Keeps other threads' allocations waiting until it is dropped. Otherwise they would take the memory
/// that this thread has waited for.
struct ReclaimTurn<'a>(Option<&'a Cache>);

impl Drop for ReclaimTurn<'_> {
    fn drop(&mut self) {
        if let Some(cache) = self.0 {
            cache.reclaimer.store(0, Relaxed);
        }
    }
}

fn is_out_of_memory<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

impl Cache {
    /// Returns the shard's index too.
    #[cold]
    pub(super) fn find_or_grow(
        self: &Arc<Self>,
        stream: &Stream,
        call: &'static str,
        bytes: usize,
    ) -> Result<(usize, Found)> {
        let device = stream.device();
        let timeline = stream.queue().timeline();
        // Both waits for the turn are limited, since reclaiming can run a user's drop.
        let is_free_to_go = || [0, this_thread()].contains(&self.reclaimer.load(Relaxed));
        time::poll_until(LONG_PATIENCE, is_free_to_go);
        loop {
            if let Some(found) = self.find(timeline, bytes) {
                return Ok(found);
            }
            if !self.in_flight.wait_if_too_many(call, Origin::here(timeline)) {
                break;
            }
        }
        let grown = self.grow(device, call, timeline, bytes, Growth::options(bytes).take(1));
        if !is_out_of_memory(&grown) {
            return grown;
        }

        let _turn = self.take_reclaim_turn();
        with_reclaim(device, bytes, || {
            if let Some(found) = self.find(timeline, bytes) {
                return Ok(found);
            }
            self.release_for(bytes);
            self.grow(device, call, timeline, bytes, Growth::options(bytes))
        })
    }

    fn take_reclaim_turn(&self) -> ReclaimTurn<'_> {
        let try_take = |_| match self.reclaimer.compare_exchange(0, this_thread(), Relaxed, Relaxed)
        {
            Ok(_) => Some(true),
            Err(holder) => (holder == this_thread()).then_some(false),
        };
        let is_new = time::poll(LONG_PATIENCE, try_take).unwrap_or(false);
        ReclaimTurn(is_new.then_some(self))
    }

    /// Looks in every shard that no other thread is using, after asking how far other streams have come.
    fn find(&self, stream: &Arc<Timeline>, bytes: usize) -> Option<(usize, Found)> {
        self.collect(Timeline::has_reached);
        let home = shard::home();
        let last_uses = self.shard(home).lock().next_last_uses(STREAMS_TO_ASK);
        for last_use in last_uses {
            if !Arc::ptr_eq(&last_use.timeline, stream) && !last_use.is_reached() {
                last_use.timeline.refresh();
            }
        }
        let others = (0..shard::in_use()).filter(|&index| index != home);
        let in_heaps = [home].into_iter().chain(others).find_map(|index| {
            let lock = self.shard(index);
            let mut shard = if index == home { lock.lock() } else { lock.try_lock()? };
            let forgotten = shard.settle();
            let found = self.take_from(index, &mut shard, stream, bytes);
            drop(shard);
            drop(forgotten);
            found
        });
        in_heaps.or_else(|| self.take_as_consumer(stream, bytes))
    }

    /// Maps new pages in the first of `options` that there is memory for.
    fn grow(
        self: &Arc<Self>,
        device: &Device,
        call: &'static str,
        stream: &Timeline,
        bytes: usize,
        options: impl Iterator<Item = Growth>,
    ) -> Result<(usize, Found)> {
        let mut outcome = Err(Error::new(ErrorKind::OutOfMemory, call, "out of memory"));
        if bytes > self.device_bytes {
            return outcome;
        }
        let cache = Arc::downgrade(self);
        self.janitor.start(move || {
            if let Some(cache) = cache.upgrade() {
                cache.tick();
            }
        });
        for growth in options {
            outcome = self.grow_as(device, call, stream, bytes, growth);
            if !is_out_of_memory(&outcome) {
                break;
            }
        }
        outcome
    }

    fn grow_as(
        &self,
        device: &Device,
        call: &'static str,
        stream: &Timeline,
        bytes: usize,
        growth: Growth,
    ) -> Result<(usize, Found)> {
        let index = shard::home();
        let mut mappings = self.mappings.lock();
        loop {
            let planned = self.shard(index).lock().space.plan(growth, stream.id());
            let Some(run) = planned else {
                let range = self.reserve(device, call, growth)?;
                self.shard(index).lock().space.add_range(growth, range.start(), range.reserved());
                mappings.ranges.insert(range.start(), Arc::new(range));
                continue;
            };
            if let Err(error) = mappings.map(device, call, &run, growth.page_bytes()) {
                self.add_unmapped(&mut mappings, index, run);
                return Err(error);
            }
            self.change_retention(|retention| retention.note_taken(run.bytes()));
            let mut shard = self.shard(index).lock();
            if let Some(found) = shard.space.add_mapped(run, stream.id(), bytes) {
                shard.note_taken();
                self.ledger.add_buffer(index, bytes);
                return Ok((index, found));
            }
        }
    }

    /// Where addresses are scarce, as on Jetson, the range is no larger than it must be.
    fn reserve(&self, device: &Device, call: &'static str, growth: Growth) -> Result<VirtualRange> {
        let ample = growth.ample_range_bytes(self.device_bytes);
        VirtualRange::reserve_ample(device, call, growth.least_range_bytes(), ample)
    }

    /// Tells a shard that a run's pages are not mapped, and frees a range that has none left.
    pub(super) fn add_unmapped(&self, mappings: &mut Mappings, shard: usize, run: PageRun) {
        let emptied = self.shard(shard).lock().space.add_unmapped(run);
        if let Some(start) = emptied {
            mappings.ranges.remove(&start);
        }
    }
}

impl Mappings {
    /// Maps all of a run, or nothing.
    fn map(
        &mut self,
        device: &Device,
        call: &'static str,
        run: &PageRun,
        page_bytes: usize,
    ) -> Result<()> {
        let address = run.addresses.start;
        let (start, range) =
            self.ranges.range(..=address).next_back().expect("a run is in a range");
        let offset = (address - start) as usize;
        let offsets = offset..offset + run.bytes();
        let pages = map_pages(device, call, Holder::Cache, range, offsets, |_| page_bytes)?;
        self.pages.extend(pages.into_iter().map(|page| (page.address(), page)));
        Ok(())
    }
}
