//! Where device buffers come from: our own stream-ordered pool, or plain allocations without one.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_sys::driver::{
    CUdeviceptr, CUmemAllocationType, CUmemLocationType, CUmemPool_attribute as Attr,
    CUmemPoolProps, CUmemoryPool,
};

use crate::cleanup::blocker::{self, Scope};
use crate::cleanup::deferred::{self, Collect};
use crate::device::{Context, ContextId, Device, DeviceAttribute, get_or_make};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::process::Raw;
use crate::stream::{Position, Queue, QueueHandle, Stream, StreamGuard, Timeline};
use crate::submit::{Operation, submit};
use crate::sync::{Mutex, Rank};
use crate::track::{Backing, FINAL, Resource, Stamp};

/// The driver's threshold counts live memory too, so ours follows that, in steps of this size.
const STEP: usize = 64 << 20;
const DEFAULT_RETAINED: usize = 1 << 30;
/// A stream keeps spare blocks up to this share of the retained limit, and no more than by default.
const SPARE_SHARE: usize = 256;

/// An allocation from a [`Pool`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolBlock {
    pub(crate) address: CUdeviceptr,
    pub(crate) bytes: usize,
}

pub(crate) struct Pool {
    context: Context,
    /// `None` on a device without pools.
    pub(super) raw: Option<Raw<CUmemoryPool>>,
    used: Arc<AtomicUsize>,
    retained: Mutex<usize>,
    /// The most that one stream keeps in spare blocks.
    spare_bytes: AtomicUsize,
    /// The contexts whose kernels may use this device's memory.
    pub(super) peers: Mutex<Vec<ContextId>>,
    /// Frees the blocks that no other stream can.
    internal_stream: QueueHandle,
}

impl Device {
    #[inline]
    pub(super) fn open_pool(&self) -> Result<&Arc<Pool>> {
        get_or_make(&self.parts().pool, || Pool::new(self).map(Arc::new))
    }

    #[inline]
    pub(crate) fn existing_pool(&self) -> Option<&Arc<Pool>> {
        self.parts().pool.get()
    }
}

impl Pool {
    #[cold]
    fn new(device: &Device) -> Result<Self> {
        let _current = device.context().enter("MemoryPool")?;
        let mut pool = Self {
            context: device.context().clone(),
            raw: None,
            used: Arc::default(),
            retained: Mutex::new(Rank::Leaf, DEFAULT_RETAINED.min(device.memory()?.total / 8)),
            spare_bytes: AtomicUsize::new(0),
            peers: Mutex::new(Rank::Leaf, Vec::new()),
            internal_stream: device.parts().internal_stream.clone(),
        };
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

    fn set_threshold(&self) -> Result<()> {
        let Some(raw) = self.raw else { return Ok(()) };
        let retained = self.retained.lock();
        self.spare_bytes.store(DEFAULT_RETAINED.min(*retained) / SPARE_SHARE, Relaxed);
        let mut threshold =
            (self.used.load(Relaxed) / STEP * STEP).saturating_add(*retained) as u64;
        let which = Attr::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: this attribute is 64 bits wide.
        unsafe { driver!(cuMemPoolSetAttribute(raw.get(), which, (&raw mut threshold).cast())) }
    }

    #[inline]
    fn follow(&self, before: usize, after: usize) {
        if before / STEP != after / STEP {
            // A stale threshold only keeps more memory, or less.
            let _ = self.set_threshold();
        }
    }

    /// Frees the streams' spare blocks.
    fn collect_spares(&self) {
        for queue in self.context.streams().all() {
            if let Some(mut guard) = queue.try_lock_for_cleanup() {
                // SAFETY: they are this stream's, which is not being captured.
                unsafe { guard.spares().free_all(queue.raw()) };
            }
        }
    }

    /// Frees a block in the order of a stream. False if that stream has been dropped, or is in use
    /// in a way that a drop must not wait for.
    ///
    /// # Safety
    /// The block is ours, and every unfinished use of it ends at `last_use` of `timeline`.
    #[inline]
    pub(crate) unsafe fn try_free(
        &self,
        block: PoolBlock,
        timeline: &Timeline,
        last_use: Stamp,
    ) -> bool {
        let Some(queue) = timeline.queue() else { return false };
        let Some(mut guard) = queue.try_lock_for_cleanup() else { return false };
        let is_same_device = timeline.ordinal() == self.context.ordinal();
        let most = if is_same_device { self.spare_bytes.load(Relaxed) } else { 0 };
        let last_use = if queue.is_exposed() { guard.stamp_tail() } else { last_use };
        // SAFETY: the caller's promise, and a guard for clean-up is never for a captured stream.
        unsafe { guard.spares().put(queue.raw(), block, last_use, most) };
        let before = self.used.fetch_sub(block.bytes, Relaxed);
        self.follow(before, before - block.bytes);
        true
    }

    /// # Safety
    /// The block is ours, and the host has seen every use of it end.
    pub(crate) unsafe fn free_unused(self: Arc<Self>, block: PoolBlock) {
        // SAFETY: the caller's promise, for now and for later.
        unsafe {
            if !self.try_free(block, self.internal_stream.timeline(), 0) {
                deferred::retry(move || self.free_unused(block));
            }
        }
    }

    fn trim(&self) -> Result<()> {
        // SAFETY: the pool is alive.
        self.raw.map_or(Ok(()), |raw| unsafe { driver!(cuMemPoolTrimTo(raw.get(), 0)) })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Some(raw) = self.raw {
            // SAFETY: nothing allocates from it again, and the driver waits for pending frees.
            self.context.destroy(move || unsafe { driver!(cuMemPoolDestroy(raw.get())) });
        }
    }
}

/// Allocates `bytes`, which is not 0, in the order of `stream`.
#[inline]
pub(super) fn allocate(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    let device = stream.device();
    let pool = device.open_pool()?;
    let Some(raw) = pool.raw else { return allocate_without_pool(device, pool, call, bytes) };
    let spare = stream.queue().lock_if_warm(0).and_then(|mut guard| guard.spares().take(bytes));
    let (address, stamp) = match spare {
        Some(spare) => spare,
        None => allocate_in_order(stream, call, raw, bytes)?,
    };
    let before = pool.used.fetch_add(bytes, Relaxed);
    pool.follow(before, before + bytes);
    let made = Position { timeline: stream.queue().timeline().clone(), stamp };
    let backing = Backing::Pooled(PoolBlock { address, bytes });
    Ok((Arc::new(Resource::new(device, bytes, Some(made), backing)), address))
}

/// Returns the address, and the stamp after which the memory is the caller's.
fn allocate_in_order(
    stream: &Stream,
    call: &'static str,
    pool: Raw<CUmemoryPool>,
    bytes: usize,
) -> Result<(CUdeviceptr, Stamp)> {
    // An allocation may stand between a kernel and its programmatic dependent.
    let operation = Operation { follows_directly: true, ..Operation::marker(call) };
    let allocate = |guard: &mut StreamGuard<'_>| {
        if let Some(spare) = guard.spares().take(bytes) {
            return Ok(spare);
        }
        let mut address = 0;
        // SAFETY: the pool and the stream are alive, and `address` is writable.
        unsafe { driver!(cuMemAllocFromPoolAsync(&mut address, bytes, pool.get(), guard.raw())) }?;
        Ok((address, guard.stamp_tail()))
    };
    with_reclaim(stream.device(), bytes, || submit(stream, operation, [], allocate))
}

#[cold]
fn allocate_without_pool(
    device: &Device,
    pool: &Pool,
    call: &'static str,
    bytes: usize,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    deferred::collect(Collect::Most);
    deferred::limit_backlog();
    let (mut memory, address) = allocate_plain(device, call, bytes, |address| {
        // SAFETY: `address` is writable.
        unsafe { driver!(cuMemAlloc_v2(address, bytes)) }
    })?;
    pool.used.fetch_add(bytes, Relaxed);
    memory.counted_in = Some(pool.used.clone());
    Ok((Arc::new(Resource::owning(device, bytes, memory)), address))
}

/// Memory that goes back through `cuMemFree`.
#[derive(Debug)]
pub(crate) struct Plain {
    context: Context,
    address: CUdeviceptr,
    bytes: usize,
    counted_in: Option<Arc<AtomicUsize>>,
}

impl Drop for Plain {
    fn drop(&mut self) {
        let (address, bytes, counted_in) = (self.address, self.bytes, self.counted_in.take());
        self.context.free(bytes, move || {
            counted_in.into_iter().for_each(|used| _ = used.fetch_sub(bytes, Relaxed));
            // SAFETY: it is ours, and its holder has seen its last use end.
            unsafe { driver!(cuMemFree_v2(address)) }
        });
    }
}

/// Allocates outside the pool, with a call whose memory `cuMemFree` frees.
pub(crate) fn allocate_plain(
    device: &Device,
    call: &'static str,
    bytes: usize,
    allocate: impl Fn(&mut CUdeviceptr) -> Result<()>,
) -> Result<(Plain, CUdeviceptr)> {
    let _current = device.context().enter(call)?;
    let mut address = 0;
    with_reclaim(device, bytes, || allocate(&mut address))?;
    Ok((Plain { context: device.context().clone(), address, bytes, counted_in: None }, address))
}

/// Runs `allocate`, and if memory runs out, once more after giving back all that can be.
pub(crate) fn with_reclaim<T>(
    device: &Device,
    bytes: usize,
    mut allocate: impl FnMut() -> Result<T>,
) -> Result<T> {
    match allocate() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => reclaim(device)?,
        result => return result,
    }
    allocate().map_err(|error: Error| match device.memory() {
        Ok(memory) if error.kind() == ErrorKind::OutOfMemory => error.with_detail(format_args!(
            "asked for {bytes} bytes, with {} of {} free",
            memory.free, memory.total
        )),
        _ => error,
    })
}

/// Gives back all that is freed, waiting for queued frees if that wait is sure to end.
///
/// It waits for our own streams, since a wait for the whole device would break a foreign capture.
#[cold]
fn reclaim(device: &Device) -> Result<()> {
    const CALL: &str = "MemoryPool::trim";
    let pool = device.open_pool()?;
    // The deferred jobs queue more frees, so the streams are waited for again.
    for _ in 0..2 {
        pool.collect_spares();
        let end = |queue: Arc<Queue>| {
            let timeline = queue.timeline().clone();
            let checkpoint = queue.try_lock_for_cleanup().map(|mut guard| {
                guard.stamp_tail();
                guard.checkpoint(CALL)
            });
            match checkpoint {
                // Another library has begun to capture the stream.
                Some(Err(error)) if error.kind() == ErrorKind::Capture => None,
                Some(checkpoint) => Some(checkpoint.map(|checkpoint| checkpoint.position)),
                None => {
                    timeline.queue().is_none().then_some(Ok(Position { timeline, stamp: FINAL }))
                }
            }
        };
        let ends: Vec<_> =
            device.context().streams().all().into_iter().filter_map(end).collect::<Result<_>>()?;
        // A blocker that is raised from now on stands behind these checkpoints.
        if blocker::is_clear(Scope::Device(device.ordinal())) {
            ends.iter().try_for_each(|end| end.wait(CALL))?;
        }
        deferred::collect(Collect::All);
    }
    let _current = device.context().enter(CALL)?;
    pool.trim()
}

/// The pool that a device's buffers come from. It is this crate's own, so its settings affect no
/// other library.
///
/// It keeps freed memory for reuse, and gives that back before it reports running out. On a device
/// without pools, buffers are plain allocations and nothing is kept.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// device.pool().set_retained_limit(4 << 30)?;
/// println!("{:?}", device.pool().usage()?);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[doc(alias = "CUmemoryPool")]
pub struct MemoryPool<'a>(&'a Device);

/// How many bytes a [`MemoryPool`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// In buffers.
    pub used: usize,
    /// Taken from the device: in buffers, or kept for reuse.
    pub reserved: usize,
}

impl Device {
    /// The pool that this device's buffers come from.
    pub fn pool(&self) -> MemoryPool<'_> {
        MemoryPool(self)
    }
}

impl MemoryPool<'_> {
    fn with<T>(self, call: &'static str, f: impl FnOnce(&Pool) -> Result<T>) -> Result<T> {
        let _current = self.0.context().enter(call)?;
        f(self.0.open_pool()?)
    }

    /// What the pool holds now.
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn usage(self) -> Result<PoolUsage> {
        self.with("MemoryPool::usage", |pool| {
            deferred::collect(Collect::NonBlocking);
            pool.collect_spares();
            let read = |which| {
                let Some(raw) = pool.raw else { return Ok(pool.used.load(Relaxed)) };
                let mut bytes = 0u64;
                // SAFETY: both attributes are 64 bits wide.
                unsafe {
                    driver!(cuMemPoolGetAttribute(raw.get(), which, (&raw mut bytes).cast()))
                }?;
                Ok::<_, Error>(bytes as usize)
            };
            Ok(PoolUsage {
                used: read(Attr::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
                reserved: read(Attr::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            })
        })
    }

    /// Gives freed memory back to the device. It waits for our streams first, unless a gate, a
    /// signal wait or a callback is pending.
    #[doc(alias = "cuMemPoolTrimTo")]
    pub fn trim(self) -> Result<()> {
        self.with("MemoryPool::trim", |_| reclaim(self.0))
    }

    /// The most freed memory that is kept past a synchronisation, in bytes. At first it is 1 GiB,
    /// or an eighth of the device's memory if that is less.
    ///
    /// Besides, each stream keeps its last few small blocks: a 256th of this limit, and at most 4 MiB.
    /// So with 0, every drop reaches the driver, and compute-sanitizer sees any use after it.
    pub fn retained_limit(self) -> Result<usize> {
        self.with("MemoryPool::retained_limit", |pool| Ok(*pool.retained.lock()))
    }

    /// Sets [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolSetAttribute", alias = "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD")]
    pub fn set_retained_limit(self, bytes: usize) -> Result<()> {
        self.with("MemoryPool::set_retained_limit", |pool| {
            *pool.retained.lock() = bytes;
            pool.set_threshold().map(|()| pool.collect_spares())
        })
    }
}
