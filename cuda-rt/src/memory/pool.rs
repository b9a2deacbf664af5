//! Where device buffers come from: our own stream-ordered pool, or plain allocations without one.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use cuda_sys::driver::{
    CUdeviceptr, CUmemAllocationType, CUmemLocationType, CUmemPool_attribute as Attr,
    CUmemPoolProps, CUmemoryPool,
};

use crate::device::obstacle::Quiet;
use crate::device::{Context, Device, DeviceAttribute, PerDevice, Slot, chores};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::ordering::{Backing, Resource};
use crate::process::{Raw, lock};
use crate::stream::{Queue, Stream, Turn};

/// The driver's threshold counts live memory too, so ours follows that, in steps of this size.
const STEP: usize = 64 << 20;
const DEFAULT_RETAINED: usize = 1 << 30;
/// A stream keeps spare blocks up to this share of the retained limit, and no more than by default.
const SPARE_SHARE: usize = 256;

pub(super) struct Pool {
    context: Context,
    /// `None` on a device without pools.
    pub(super) raw: Option<Raw<CUmemoryPool>>,
    used: Arc<AtomicUsize>,
    retained: Mutex<usize>,
    /// The most that one stream keeps in spare blocks, and the streams that may have some.
    spare_bytes: AtomicUsize,
    keepers: Mutex<Vec<Weak<Queue>>>,
    /// The ordinals of the devices whose kernels may use this one's memory.
    pub(super) peers: Mutex<Vec<usize>>,
}

impl PerDevice for Pool {
    const SLOT: Slot = Slot::Pool;

    fn new(device: &Device) -> Result<Self> {
        let _current = device.context().enter("MemoryPool")?;
        let mut pool = Self {
            context: device.context().clone(),
            raw: None,
            used: Arc::default(),
            retained: Mutex::new(DEFAULT_RETAINED.min(device.memory()?.total / 8)),
            spare_bytes: AtomicUsize::new(0),
            keepers: Mutex::default(),
            peers: Mutex::default(),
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
}

impl Pool {
    fn set_threshold(&self) -> Result<()> {
        let Some(raw) = self.raw else { return Ok(()) };
        let retained = lock(&self.retained);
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

    /// Frees the streams' spare blocks. The context must be current.
    fn collect_spares(&self) {
        let keepers: Vec<_> = lock(&self.keepers).iter().filter_map(Weak::upgrade).collect();
        for queue in keepers {
            if let Some(mut turn) = queue.prompt_turn().filter(|turn| !turn.is_captured()) {
                // SAFETY: they are this stream's, which is not being captured.
                unsafe { turn.spares().free_all(queue.raw()) };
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

fn free(
    device: &Device,
    home: &Arc<Queue>,
    turn: &mut Turn<'_>,
    address: CUdeviceptr,
    bytes: usize,
) {
    let Ok(pool) = device.cache::<Pool>() else { return };
    let spares = turn.spares();
    let most = if home.device() == device { pool.spare_bytes.load(Relaxed) } else { 0 };
    if bytes <= most && !std::mem::replace(&mut spares.listed, true) {
        let mut keepers = lock(&pool.keepers);
        keepers.retain(|keeper| keeper.strong_count() > 0);
        keepers.push(Arc::downgrade(home));
    }
    // SAFETY: the stream is ordered after every use of the block, and is not being captured.
    unsafe { spares.put(home.raw(), address, bytes, most) };
    let before = pool.used.fetch_sub(bytes, Relaxed);
    pool.follow(before, before - bytes);
}

/// Allocates `bytes`, which is not 0, in the order of `stream`.
#[inline]
pub(super) fn allocate(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    let device = stream.device();
    let _current = device.context().enter(call)?;
    let pool = device.cache::<Pool>()?;
    let Some(raw) = pool.raw else {
        chores::run();
        let (mut memory, address) = allocate_plain(device, call, bytes, |address| {
            // SAFETY: `address` is writable.
            unsafe { driver!(cuMemAlloc_v2(address, bytes)) }
        })?;
        pool.used.fetch_add(bytes, Relaxed);
        memory.counted = Some((pool.used.clone(), bytes));
        return Ok((Arc::new(Resource::owning(device, memory)), address));
    };
    let mut address = 0;
    with_reclaim(device, bytes, || {
        let mut turn = stream.queue().turn(call)?;
        if let Some(spare) = turn.spares().take(bytes) {
            address = spare;
            return Ok(());
        }
        // SAFETY: the pool and the stream are alive, and `address` is writable.
        unsafe { driver!(cuMemAllocFromPoolAsync(&mut address, bytes, raw.get(), turn.raw())) }
    })?;
    let before = pool.used.fetch_add(bytes, Relaxed);
    pool.follow(before, before + bytes);
    Ok((
        Arc::new(Resource::new(
            device,
            Some(stream.queue()),
            Backing::Pooled { address, bytes, free },
        )),
        address,
    ))
}

/// Memory that goes back through `cuMemFree`.
#[derive(Debug)]
pub(crate) struct Plain {
    context: Context,
    address: CUdeviceptr,
    counted: Option<(Arc<AtomicUsize>, usize)>,
}

impl Drop for Plain {
    fn drop(&mut self) {
        let (address, counted) = (self.address, self.counted.take());
        self.context.free(move || {
            counted.into_iter().for_each(|(used, bytes)| _ = used.fetch_sub(bytes, Relaxed));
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
    Ok((Plain { context: device.context().clone(), address, counted: None }, address))
}

#[inline]
fn with_reclaim(
    device: &Device,
    bytes: usize,
    mut allocate: impl FnMut() -> Result<()>,
) -> Result<()> {
    match allocate() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            reclaim_and_retry(device, bytes, &mut allocate)
        }
        result => result,
    }
}

#[cold]
fn reclaim_and_retry(
    device: &Device,
    bytes: usize,
    allocate: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    reclaim(device)?;
    allocate().map_err(|error: Error| match device.memory() {
        Ok(memory) if error.kind() == ErrorKind::OutOfMemory => error.with_detail(format_args!(
            "asked for {bytes} bytes, with {} of {} free",
            memory.free, memory.total
        )),
        _ => error,
    })
}

/// Gives back all that is freed, waiting for queued frees if that wait is sure to end.
fn reclaim(device: &Device) -> Result<()> {
    let pool = device.cache::<Pool>()?;
    // A parked buffer is freed by the chores, in stream order, so the device is drained again.
    for _ in 0..2 {
        pool.collect_spares();
        if let Some(_quiet) = Quiet::try_new() {
            // SAFETY: it takes no argument.
            unsafe { driver!(cuCtxSynchronize()) }?;
        }
        chores::run();
    }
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
        f(self.0.cache()?)
    }

    /// What the pool holds now.
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn usage(self) -> Result<PoolUsage> {
        self.with("MemoryPool::usage", |pool| {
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

    /// Gives freed memory back to the device. It waits for the device's work first, unless a gate,
    /// a signal wait, a callback or a capture is pending.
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
        self.with("MemoryPool::retained_limit", |pool| Ok(*lock(&pool.retained)))
    }

    /// Sets [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolSetAttribute", alias = "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD")]
    pub fn set_retained_limit(self, bytes: usize) -> Result<()> {
        self.with("MemoryPool::set_retained_limit", |pool| {
            *lock(&pool.retained) = bytes;
            pool.set_threshold().map(|()| pool.collect_spares())
        })
    }
}
