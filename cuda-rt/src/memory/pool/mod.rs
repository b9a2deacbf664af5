//! Where device buffers come from: a cache over our own stream-ordered pool, or plain allocations on a
//! device without pools.

mod cache;
mod footprint;
mod frees;
mod handle;
mod limit;
mod plain;
mod reclaim;
mod usage;

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use cache::{Cache, Segment};
use cuda_sys::driver::{
    CUdeviceptr, CUmemAllocationType, CUmemLocationType, CUmemPool_attribute as Attr,
    CUmemPoolProps, CUmemoryPool,
};
use frees::QueuedFrees;
pub use handle::MemoryPool;
pub(crate) use plain::allocate_plain;
use reclaim::Visitors;
pub(crate) use usage::Counted;
use usage::Counters;
pub use usage::PoolUsage;

use super::heap::BlockId;
use crate::base::error::{Result, driver};
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Backing, Device, DeviceAttribute, Local, Resource, with_reclaim};
use crate::driver::Context;
use crate::stream::{Operation, Stream, submit};
use crate::track::deferred::{When, defer};
use crate::track::{
    Dependency, FIRST, LastUses, Position, QueueHandle, Stamp, StreamGuard, Timeline,
};

/// Before the cache grows, so many streams are asked how far they have come.
const OWNERS_TO_ASK: usize = 8;

/// An allocation from a [`Pool`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolBlock {
    address: CUdeviceptr,
    bytes: usize,
    origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    /// A buffer's memory, from the cache.
    Cache(BlockId),
    /// A buffer's memory, from the driver.
    Driver,
    /// The cache's memory, from the driver.
    Segment,
}

pub(crate) struct Pool {
    context: Context,
    /// `None` on a device without pools.
    pub(super) raw: Option<Raw<CUmemoryPool>>,
    cache: Mutex<Cache>,
    queued_frees: QueuedFrees,
    counters: Arc<Counters>,
    /// The usage that the driver's threshold was set for.
    threshold_step: AtomicUsize,
    may_exceed_limit: AtomicBool,
    visitors: Visitors,
    /// Frees the blocks that no other stream can.
    internal_stream: QueueHandle,
}

impl Device {
    #[inline]
    pub(super) fn open_pool(&self) -> Result<&Arc<Pool>> {
        self.local()
    }
}

impl Local for Arc<Pool> {
    fn new(device: &Device) -> Result<Self> {
        Pool::new(device).map(Arc::new)
    }

    fn after_wait(&self) {
        self.enforce_retained_limit();
    }

    fn give_back(&self, device: &Device) -> Result<()> {
        reclaim::reclaim(device, reclaim::Patience::Limited)
    }
}

/// A buffer's block.
struct Pooled {
    block: PoolBlock,
    is_address_taken: AtomicBool,
}

impl Backing for Pooled {
    fn release(self: Box<Self>, device: &Device, last_uses: LastUses) {
        let Some(pool) = device.existing_local::<Arc<Pool>>() else { return };
        let Self { block, is_address_taken } = *self;
        let only_unfinished = match last_uses {
            LastUses::OneStream(mut last) => {
                // Such memory is freed as `cuMemFreeAsync` would: after all that its stream has queued.
                last.to_tail |= is_address_taken.into_inner();
                Ok(last)
            }
            LastUses::Streams(mut all) => {
                all.retain(|last| last.to_tail || !last.timeline.has_reached(last.stamp));
                <[_; 1]>::try_from(all).map(|[last]| last)
            }
        };
        // SAFETY: the block's resource is gone, and those are its only unfinished uses.
        unsafe {
            match only_unfinished {
                Ok(last) => pool.free(block, last),
                Err(all) => pool.clone().free_later(block, all),
            }
        }
    }

    fn note_address_taken(&self) {
        self.is_address_taken.store(true, std::sync::atomic::Ordering::Relaxed);
    }
}

impl Pool {
    #[cold]
    fn new(device: &Device) -> Result<Self> {
        let _current = device.context().enter("MemoryPool")?;
        let mut pool = Self {
            context: device.context().clone(),
            raw: None,
            cache: Mutex::new(Rank::Leaf, Cache::default()),
            queued_frees: QueuedFrees::new(),
            counters: Arc::default(),
            threshold_step: AtomicUsize::new(0),
            may_exceed_limit: AtomicBool::new(false),
            visitors: Visitors::new(),
            internal_stream: device.internal_queue().clone(),
        };
        pool.cache.get_mut().limit = limit::initial_limit(device)?;
        if device.capability(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0 {
            let mut properties = CUmemPoolProps {
                allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                ..Default::default()
            };
            properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = device.context().handle();
            let mut raw = null_mut();
            // SAFETY: `raw` is writable, and the reserved bytes of the properties are zero.
            unsafe { driver!(cuMemPoolCreate(&mut raw, &properties)) }?;
            pool.raw = Some(Raw::new(raw));
            // Otherwise an allocation could make its stream wait for one that a gate holds.
            let (hidden_waits, mut off) =
                (Attr::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0i32);
            // SAFETY: this attribute is an `int`.
            unsafe { driver!(cuMemPoolSetAttribute(raw, hidden_waits, (&raw mut off).cast())) }?;
            pool.set_threshold()?;
        }
        Ok(pool)
    }

    /// Counts a graph's memory, which is not from the driver's pool.
    pub(super) fn count_outside(&self, bytes: usize) -> Counted {
        let _ = self.read_reserved();
        self.counters.count_outside(bytes)
    }

    /// Returns the block, and the stamp after which it is the caller's.
    fn allocate_in_order(
        &self,
        raw: Raw<CUmemoryPool>,
        stream: &Stream,
        call: &'static str,
        bytes: usize,
    ) -> Result<(PoolBlock, Stamp)> {
        process::check(call)?;
        // An allocation may stand between a kernel and its programmatic dependent.
        let operation =
            Operation { follows_directly: true, is_retried: true, ..Operation::marker(call) };
        // In another library's capture the driver makes a node, whose memory that graph owns.
        let cached = |guard: &mut StreamGuard<'_>| match guard.is_captured_by_others() {
            true => None,
            false => self.cache.lock().take(guard.timeline(), bytes),
        };
        if self.cache.lock().serves(bytes) {
            if let Some(cached) = submit(stream, operation, [], |guard| Ok(cached(guard)))? {
                return Ok(cached);
            }
            self.settle_for(stream.queue().timeline());
        }
        let allocate = |guard: &mut StreamGuard<'_>| match cached(guard) {
            Some(cached) => Ok(cached),
            None => self.allocate_from_driver(raw, guard, bytes),
        };
        with_reclaim(stream.device(), bytes, || submit(stream, operation, [], allocate))
    }

    fn allocate_from_driver(
        &self,
        raw: Raw<CUmemoryPool>,
        guard: &mut StreamGuard<'_>,
        bytes: usize,
    ) -> Result<(PoolBlock, Stamp)> {
        let is_real = !guard.is_captured_by_others();
        // What the cache has is too small, and the driver can join it. But a free on a held
        // stream would put it out of everybody's reach.
        let (may_free, mut freed) = (is_real && !guard.may_be_held(), 0);
        while may_free && freed < bytes {
            let Some(segment) = self.cache.lock().remove_segment_for(guard.timeline()) else {
                break;
            };
            // SAFETY: its last use is on this stream, or has ended.
            unsafe { self.free_in_driver(segment, guard) };
            freed += segment.bytes;
        }
        let segment_bytes = self.cache.lock().segment_bytes(bytes).filter(|_| is_real);
        let (size, mut address) = (segment_bytes.unwrap_or(bytes), 0);
        // SAFETY: the pool and the stream are alive, and `address` is writable.
        unsafe { driver!(cuMemAllocFromPoolAsync(&mut address, size, raw.get(), guard.raw())) }?;
        let (_, stamp) = (self.read_reserved(), guard.stamp_tail());
        let block = PoolBlock { address, bytes: size, origin: Origin::Driver };
        Ok(match segment_bytes {
            Some(_) => (self.cache.lock().split(block, bytes, guard.timeline(), stamp), stamp),
            None => (block, stamp),
        })
    }

    /// Makes what other streams have finished with available to `stream`.
    fn settle_for(&self, stream: &Arc<Timeline>) {
        let owners = self.cache.lock().next_owners(OWNERS_TO_ASK);
        for last_use in owners.iter().filter(|it| !Arc::ptr_eq(&it.timeline, stream)) {
            if !last_use.is_reached() {
                last_use.timeline.refresh();
            }
        }
        let mut cache = self.cache.lock();
        owners.iter().for_each(|last_use| cache.settle(&last_use.timeline));
    }

    /// Like [`Self::settle_for`], for every stream, by what the host knows already.
    fn settle(&self) {
        let owners = self.cache.lock().next_owners(usize::MAX);
        let mut cache = self.cache.lock();
        owners.iter().for_each(|last_use| cache.settle(&last_use.timeline));
    }

    /// Frees a block in the order of the one stream that may still use it, or else later.
    ///
    /// # Safety
    /// The block is ours, and every unfinished use of it ends at `last`.
    #[inline]
    pub(crate) unsafe fn free(self: &Arc<Self>, block: PoolBlock, last: Dependency) {
        self.note_visitor(&last.timeline);
        // SAFETY: the caller's promise.
        unsafe {
            if !self.try_free(block, &last.timeline, last.stamp, last.to_tail) {
                self.clone().free_later(block, vec![last]);
            }
        }
    }

    /// # Safety
    /// The block is ours, and every unfinished use of it ends at one of `last_uses`.
    #[cold]
    pub(crate) unsafe fn free_later(self: Arc<Self>, block: PoolBlock, last_uses: Vec<Dependency>) {
        last_uses.iter().for_each(|last| self.note_visitor(&last.timeline));
        // SAFETY: the host has seen all its uses end by then.
        defer(When::After(last_uses), move || unsafe { self.free_unused(block) });
    }

    /// # Safety
    /// The block is ours, and the host has seen every use of it end.
    unsafe fn free_unused(self: Arc<Self>, block: PoolBlock) {
        // SAFETY: the caller's promise, for now and for later.
        unsafe {
            if !self.try_free(block, self.internal_stream.timeline(), 0, false) {
                defer(When::Soon, move || self.free_unused(block));
            }
        }
    }

    /// False if it needs the stream, and that has been dropped, or is in use in a way that a drop
    /// must not wait for.
    ///
    /// # Safety
    /// The block is ours, and every unfinished use of it ends at `stamp` of `timeline`, or with
    /// `to_tail` at that stream's tail.
    #[inline]
    unsafe fn try_free(
        self: &Arc<Self>,
        block: PoolBlock,
        timeline: &Arc<Timeline>,
        mut stamp: Stamp,
        to_tail: bool,
    ) -> bool {
        let is_cached = matches!(block.origin, Origin::Cache(_));
        if !is_cached || to_tail || timeline.is_exposed() {
            let Some(queue) = timeline.queue() else { return false };
            let Some(mut guard) = queue.try_lock_for_cleanup() else { return false };
            if !is_cached {
                // SAFETY: the caller's promise.
                unsafe { self.free_in_driver(block, &mut guard) };
                drop(guard);
                if self.queued_frees.is_crowded() {
                    self.queued_frees.observe();
                }
                return true;
            }
            // Foreign work on the stream may use the block too.
            stamp = guard.stamp_tail();
        }
        self.counters.remove(block.bytes);
        let mut cache = self.cache.lock();
        cache.put(block, timeline, stamp);
        let (excess, is_crowded) =
            (cache.exceeds_limit().then_some(cache.limit), cache.is_crowded());
        drop(cache);
        if is_crowded {
            self.settle();
        }
        if let Some(limit) = excess {
            self.free_segments_over(limit);
            self.note_excess();
        }
        true
    }

    /// # Safety
    /// The block is the driver's, and every unfinished use of it is on this stream, which is not
    /// being captured.
    unsafe fn free_in_driver(&self, block: PoolBlock, guard: &mut StreamGuard<'_>) {
        // SAFETY: the caller's promise.
        let _ = unsafe { driver!(cuMemFreeAsync(block.address, guard.raw())) };
        self.queued_frees.add(guard);
        if block.origin == Origin::Driver {
            self.counters.remove(block.bytes);
        }
        self.follow_usage();
        self.note_excess();
    }

    #[cold]
    fn free_segments_over(self: &Arc<Self>, keep: usize) {
        while let Some(segment) = { self.cache.lock().remove_segment_over(keep) } {
            self.free_segment(segment);
        }
    }

    fn free_segment(self: &Arc<Self>, (segment, last_use): Segment) {
        let internal = || Position { timeline: self.internal_stream.timeline().clone(), stamp: 0 };
        let Position { timeline, stamp } = last_use.unwrap_or_else(internal);
        // SAFETY: no buffer is in the segment, and that is its last use.
        unsafe { self.free(segment, Dependency { timeline, stamp, to_tail: false }) };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let Some(raw) = self.raw else { return };
        let (segments, last_uses) = std::mem::take(self.cache.get_mut()).into_segments();
        let (context, stream) = (self.context.clone(), self.internal_stream.clone());
        // SAFETY: the segments' uses have ended, nothing allocates from the pool again, and the
        // driver waits for pending frees.
        let destroy = move || unsafe {
            segments.into_iter().for_each(|at| _ = driver!(cuMemFreeAsync(at, stream.raw())));
            driver!(cuMemPoolDestroy(raw.get()))
        };
        let last_uses = last_uses.into_iter().map(Dependency::from).collect();
        defer(When::After(last_uses), move || context.destroy(destroy));
    }
}

/// Allocates `bytes`, which is not 0, in the order of `stream`.
#[inline]
pub(super) fn allocate(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    let (device, queue) = (stream.device(), stream.queue());
    let pool = device.open_pool()?;
    let Some(raw) = pool.raw else {
        return plain::allocate_without_pool(device, &pool.counters, call, bytes);
    };
    let is_warm = queue.lock_if_warm(0).is_some_and(|guard| !guard.is_captured_by_others());
    let (block, stamp) = match is_warm.then(|| pool.cache.lock().take(queue.timeline(), bytes)) {
        Some(Some(cached)) => cached,
        _ => pool.allocate_in_order(raw, stream, call, bytes)?,
    };
    pool.counters.add(bytes);
    if block.origin == Origin::Driver {
        let _current = device.context().enter(call);
        pool.follow_usage();
    }
    // Stamp 0 stands for no work, but on an adopted stream every use lasts to the tail.
    let stamp = if queue.timeline().progress().is_adopted { stamp.max(FIRST) } else { stamp };
    let made = Position { timeline: queue.timeline().clone(), stamp };
    let backing = Box::new(Pooled { block, is_address_taken: AtomicBool::new(false) });
    Ok((Arc::new(Resource::new(device, bytes, Some(made), Some(backing))), block.address))
}
