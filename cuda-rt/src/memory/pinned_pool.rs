//! Pinned memory that is kept for reuse, since pinning is slow and unpinning waits for the device.
//!
//! A slab can only be unpinned as a whole, so a small buffer must not come to lie in a large one.
//! Each doubling of size therefore has slabs of its own, a *band*, and a buffer keeps at most about
//! twice its size pinned. The lowest band also has all the small buffers, several to a slab.
//!
//! Limit: unused slabs beyond [`RETAINED`] stay until the device is idle. Meanwhile they are reused.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Pages;
use super::slabs::{Part, Slabs};
use crate::base::error::{ErrorKind, Result};
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Local};
use crate::track::deferred::{self, Collect, When, defer};

/// The most memory that a device keeps in unused slabs.
const RETAINED: usize = 256 << 20;
const SMALLEST_SLAB: usize = 64 << 10;

struct PinnedPool(Mutex<Bands>);

#[derive(Default)]
struct Bands {
    /// By the binary logarithm of their slabs' size.
    slabs: FxHashMap<u32, Slabs<Slab>>,
    /// Counts the parts that have come back.
    clock: u64,
    /// A deferred job will unpin what is over [`RETAINED`].
    is_trim_pending: bool,
}

struct Slab {
    pages: Pages,
    /// [`Bands::clock`] when a part last came back.
    last_freed: u64,
}

impl Bands {
    fn unused_bytes(&self) -> usize {
        let unused = self.slabs.values().flat_map(Slabs::unused);
        unused.map(|(_, slab)| slab.pages.size()).sum()
    }

    fn has_surplus(&self) -> bool {
        // The first sum is the quicker one, and never the smaller.
        self.slabs.values().map(Slabs::free_bytes).sum::<usize>() > RETAINED
            && self.unused_bytes() > RETAINED
    }

    /// Takes out unused slabs, oldest first, until they have at most `kept_bytes`.
    fn remove_surplus(&mut self, kept_bytes: usize) -> Vec<Slab> {
        let mut candidates = Vec::new();
        for (&band, slabs) in &self.slabs {
            for (unused, slab) in slabs.unused() {
                // A slab that can never be kept is the first to go.
                let turn = if slab.pages.size() > RETAINED { 0 } else { slab.last_freed };
                candidates.push((turn, band, unused));
            }
        }
        candidates.sort_unstable_by_key(|&(turn, ..)| turn);

        let mut unused_bytes = self.unused_bytes();
        let mut surplus = Vec::new();
        for (_, band, unused) in candidates {
            if unused_bytes > kept_bytes
                && let Some(slab) = self.slabs.entry(band).or_default().remove(unused)
            {
                unused_bytes -= slab.pages.size();
                surplus.push(slab);
            }
        }
        surplus
    }
}

impl Local for Arc<PinnedPool> {
    fn new(_: &Device) -> Result<Self> {
        Ok(Arc::new(PinnedPool(Mutex::new(Rank::Leaf, Bands::default()))))
    }
}

impl PinnedPool {
    /// A part that is pinned already, and its start.
    fn reuse(&self, band: u32, bytes: usize) -> Option<(Part, *mut u8)> {
        let mut bands = self.0.lock();
        let (part, slab) = bands.slabs.get_mut(&band)?.take(bytes)?;
        Some((part, slab.pages.start().wrapping_add(part.offset)))
    }

    fn put_back(self: &Arc<Self>, band: u32, part: Part) {
        let mut bands = self.0.lock();
        bands.clock += 1;
        let now = bands.clock;
        let slabs = bands.slabs.entry(band).or_default();
        slabs.free(part);
        if let Some(slab) = slabs.slab_of(part) {
            slab.last_freed = now;
        }
        if bands.is_trim_pending || !bands.has_surplus() {
            return;
        }
        bands.is_trim_pending = true;
        drop(bands);

        let pool = Arc::downgrade(self);
        defer(When::DeviceIdle { bytes: 0 }, move || {
            if let Some(pool) = pool.upgrade() {
                pool.0.lock().is_trim_pending = false;
                pool.shrink_to(RETAINED);
            }
        });
    }

    fn shrink_to(&self, kept_bytes: usize) {
        let surplus = self.0.lock().remove_surplus(kept_bytes);
        // Unpinning waits for the device, so it comes after the lock.
        drop(surplus);
    }
}

/// Runs `pin`, and if no more can be pinned, once more after unpinning all that is unused. No lock
/// may be held.
///
/// This is `with_reclaim` for host memory. Emptying the device's caches would not help here.
pub(crate) fn with_unpinning<T>(device: &Device, pin: impl Fn() -> Result<T>) -> Result<T> {
    match pin() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
        outcome => return outcome,
    }
    // Dropped buffers whose work has ended come back to the pool first.
    deferred::collect(Collect::NonBlocking);
    if let Some(pool) = device.existing_local::<Arc<PinnedPool>>() {
        pool.shrink_to(0);
    }
    deferred::collect(Collect::All);
    pin()
}

/// New, zeroed pages, for which the pool makes room if it must. No lock may be held.
pub(crate) fn pin_pages(device: &Device, call: &'static str, bytes: usize) -> Result<Pages> {
    with_unpinning(device, || Pages::new(device.context(), call, bytes))
}

/// Initialised, pinned bytes that go back to their pool when dropped. They do not keep their device open.
pub(crate) struct PooledMemory {
    pool: Arc<PinnedPool>,
    band: u32,
    part: Part,
    start: Raw<*mut u8>,
    is_new: bool,
}

impl PooledMemory {
    /// `bytes` is from 1 to `isize::MAX`.
    pub(crate) fn new(device: &Device, call: &'static str, bytes: usize) -> Result<Self> {
        let pool = device.local::<Arc<PinnedPool>>()?.clone();
        let part_bytes = Pages::size_for(bytes);
        let slab_bytes = bytes.max(SMALLEST_SLAB);
        let band = Pages::size_for(slab_bytes).ilog2();

        let mut reused = pool.reuse(band, part_bytes);
        if reused.is_none() {
            deferred::collect(Collect::NonBlocking);
            reused = pool.reuse(band, part_bytes);
        }
        if let Some((part, start)) = reused {
            return Ok(Self { pool, band, part, start: Raw::new(start), is_new: false });
        }

        let pages = pin_pages(device, call, slab_bytes)?;
        let start = Raw::new(pages.start());
        let size = pages.size();
        let slab = Slab { pages, last_freed: 0 };
        let part =
            pool.0.lock().slabs.entry(band).or_default().add_and_take(slab, size, part_bytes);
        Ok(Self { pool, band, part, start, is_new: true })
    }

    /// It is the start of a page.
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.get()
    }

    /// Whether the bytes were pinned for this value, and so came zeroed.
    pub(super) fn is_new(&self) -> bool {
        self.is_new
    }
}

impl Drop for PooledMemory {
    fn drop(&mut self) {
        if !process::forked() {
            self.pool.put_back(self.band, self.part);
        }
    }
}
