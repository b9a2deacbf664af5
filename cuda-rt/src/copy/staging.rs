//! The pinned memory that copies of ordinary slices pass through.
//!
//! The device never sees the user's slice, so the slice is free when a call returns, however the
//! call ends. Invariant: a staging buffer is reused or freed only once the host has seen its last
//! copy end.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::free_list::FreeList;
use crate::base::error::Result;
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Local};
use crate::memory::{Pages, PinnedPool};
use crate::track::deferred::{self, Collect, When, defer};
use crate::track::{Position, StreamGuard};

/// The largest staging buffer.
pub(super) const MOST_BYTES: usize = Class::Large.slab_bytes();
/// Staging buffers start on cache lines.
const ALIGNMENT: usize = 64;

/// How copies of ordinary slices are staged through pinned memory, on one device.
///
/// Threads start with the first copy of 2 MiB, and end after a second without one. Where pinned
/// memory or threads cannot be had, a copy does with fewer, down to the driver's plain call.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// let mut staging = device.staging()?;
/// staging.max_threads = 4;
/// device.set_staging(staging)?;
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Staging {
    /// The most pinned memory held for staging: at first 64 MiB. 0 turns staging off. An eighth of it
    /// is for copies of up to 128 KiB. A queued upload takes its own size, until it has run.
    pub max_bytes: usize,
    /// The most threads that work on one copy, the caller's included: at first 12. No more are used
    /// than the process has CPUs.
    pub max_threads: usize,
}

/// Small and large buffers come from separate slabs, so that neither can starve the other.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Small,
    Large,
}

impl Class {
    const fn slab_bytes(self) -> usize {
        match self {
            Self::Small => 128 << 10,
            Self::Large => 4 << 20,
        }
    }

    fn most_slabs(self, staging: Staging) -> usize {
        let eighth = staging.max_bytes / 8;
        (if self == Self::Small { eighth } else { staging.max_bytes - eighth }) / self.slab_bytes()
    }
}

struct Slab {
    pages: Pages,
    free: FreeList,
}

#[derive(Default)]
struct Slabs {
    all: Vec<Slab>,
    /// How many more are being pinned.
    coming: usize,
}

struct State {
    settings: Staging,
    /// For each [`Class`].
    slabs: [Slabs; 2],
}

/// A device's staging memory. Its slabs come from the pool that `PinnedBuffer`s come from.
struct StagingPool(Mutex<State>);

/// Some bytes of a slab.
struct Part {
    class: Class,
    slab_start: Raw<*mut u8>,
    range: Range<usize>,
}

impl Local for Arc<StagingPool> {
    fn new(_: &Device) -> Result<Self> {
        let settings = Staging { max_bytes: 64 << 20, max_threads: 12 };
        let state = State { settings, slabs: Default::default() };
        Ok(Arc::new(StagingPool(Mutex::new(Rank::Leaf, state))))
    }
}

impl StagingPool {
    fn of(device: &Device) -> Result<&Arc<Self>> {
        device.local()
    }

    fn take_free(&self, class: Class, bytes: usize) -> Option<Part> {
        let mut state = self.0.lock();
        let most = class.most_slabs(state.settings);
        state.slabs[class as usize].all.iter_mut().take(most).find_map(|slab| {
            Some(Part {
                class,
                range: slab.free.take(bytes)?,
                slab_start: Raw::new(slab.pages.start()),
            })
        })
    }

    fn take_new(&self, device: &Device, class: Class, bytes: usize) -> Option<Part> {
        let mut state = self.0.lock();
        let most = class.most_slabs(state.settings);
        let slabs = &mut state.slabs[class as usize];
        if slabs.all.len() + slabs.coming >= most {
            return None;
        }
        slabs.coming += 1;
        drop(state);
        let pages = PinnedPool::of(device)
            .and_then(|pool| pool.take(device, "Staging", class.slab_bytes()));
        let slabs = &mut self.0.lock().slabs[class as usize];
        slabs.coming -= 1;
        let (pages, mut free) = (pages.ok()?.0, FreeList::new(class.slab_bytes()));
        let part = free.take(bytes).map(|range| Part {
            class,
            slab_start: Raw::new(pages.start()),
            range,
        });
        slabs.all.push(Slab { pages, free });
        part
    }

    fn put_back(&self, part: Part) {
        self.change(|state| {
            let mut slabs = state.slabs[part.class as usize].all.iter_mut();
            if let Some(slab) = slabs.find(|slab| slab.pages.start() == part.slab_start.get()) {
                slab.free.give_back(part.range);
            }
        });
    }

    /// Makes a change, and then frees the unused slabs that are over the limit.
    fn change(&self, change: impl FnOnce(&mut State)) {
        // Dropped after the lock, since that waits for the device.
        let mut surplus = Vec::new();
        let mut state = self.0.lock();
        change(&mut state);
        for class in [Class::Small, Class::Large] {
            let most = class.most_slabs(state.settings);
            let slabs = &mut state.slabs[class as usize].all;
            let over = most.min(slabs.len())..;
            surplus.extend(slabs.extract_if(over, |slab| slab.free.has(class.slab_bytes())));
        }
    }
}

/// Pinned bytes for one copy, or one thread's share of it. They go back to the pool when dropped.
pub(super) struct StagingBuffer {
    start: Raw<*mut u8>,
    /// `None` only during the drop.
    part: Option<(Arc<StagingPool>, Part)>,
    last_copy: Option<Position>,
}

impl StagingBuffer {
    /// `None` beyond [`MOST_BYTES`], if the budget is spent, or if the memory cannot be pinned.
    pub(super) fn take(device: &Device, bytes: usize) -> Option<Self> {
        let class =
            [Class::Small, Class::Large].into_iter().find(|class| bytes <= class.slab_bytes())?;
        let (pool, bytes) = (StagingPool::of(device).ok()?, bytes.next_multiple_of(ALIGNMENT));
        let take = |class| {
            let after_collecting = || {
                deferred::collect(Collect::NonBlocking);
                pool.take_free(class, bytes)
            };
            pool.take_free(class, bytes)
                .or_else(after_collecting)
                .or_else(|| pool.take_new(device, class, bytes))
        };
        let part =
            take(class).or_else(|| (class == Class::Small).then(|| take(Class::Large))?)?;
        let start = Raw::new(part.slab_start.get().wrapping_add(part.range.start));
        Some(Self { start, part: Some((pool.clone(), part)), last_copy: None })
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.start.get()
    }

    /// Keeps the bytes from reuse until the work that `guard` is about to queue has ended.
    pub(super) fn keep_for(&mut self, guard: &StreamGuard<'_>, call: &'static str) -> Result<()> {
        // A foreign graph would go on using them.
        guard.refuse_foreign_capture(call)?;
        self.last_copy = Some(guard.position());
        Ok(())
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        let Some((pool, part)) = self.part.take() else { return };
        match self.last_copy.as_ref().filter(|last| !last.is_known_reached()) {
            Some(last) => defer(When::AfterNewWork(last.clone()), move || pool.put_back(part)),
            None => pool.put_back(part),
        }
    }
}

/// How many threads may work on one copy.
pub(super) fn most_threads(device: &Device) -> usize {
    static CPUS: OnceLock<usize> = OnceLock::new();
    let cpus = *CPUS.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from));
    let most =
        |staging: Staging| staging.max_threads.min(cpus).min(Class::Large.most_slabs(staging));
    device.staging().map_or(1, most).max(1)
}

impl Device {
    /// How copies of ordinary slices are staged.
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked) after a fork, and
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) inside a stream callback.
    pub fn staging(&self) -> Result<Staging> {
        process::check("Device::staging")?;
        Ok(StagingPool::of(self)?.0.lock().settings)
    }

    /// Changes how copies of ordinary slices are staged. Pinned memory beyond a lower limit is
    /// freed as it falls idle.
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked) after a fork, and
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) inside a stream callback.
    pub fn set_staging(&self, staging: Staging) -> Result<()> {
        process::check("Device::set_staging")?;
        StagingPool::of(self)?.change(|state| state.settings = staging);
        Ok(())
    }
}
