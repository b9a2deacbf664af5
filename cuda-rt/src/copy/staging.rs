//! The pinned pieces that copies of ordinary slices pass through.
//!
//! The device never sees the user's slice, so the slice is free when a call returns, however the
//! call ends. Invariant: a piece is reused or freed only after the fence behind its last copy.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::device::{Device, Fence, PerDevice, Slot, chores};
use crate::error::Result;
use crate::memory::Pages;
use crate::ordering::drop_behind;
use crate::process::{self, lock};
use crate::stream::{Queue, Stream, Turn};

/// How copies of ordinary slices are staged through pinned memory, on one device.
///
/// Threads start with the first download of 2 MiB or upload of more than 4 MiB, and end after a second without one. Where pinned memory or threads cannot
/// be had, a copy does with fewer, down to the driver's plain call.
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
    /// is for small copies, and each stream that has made a small upload keeps 128 KiB of that.
    pub max_bytes: usize,
    /// The most threads that work on one copy, the caller's included: at first 12. No more are used
    /// than the process has CPUs.
    pub max_threads: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    Small,
    Large,
}

impl Size {
    pub(super) const fn bytes(self) -> usize {
        match self {
            Self::Small => 128 << 10,
            Self::Large => 4 << 20,
        }
    }

    /// Small pieces get an eighth of the budget, so that neither size can starve the other.
    fn most(self, staging: Staging) -> usize {
        let eighth = staging.max_bytes / 8;
        (if self == Self::Small { eighth } else { staging.max_bytes - eighth }) / self.bytes()
    }
}

#[derive(Default)]
struct Shelf {
    idle: VecDeque<(Pages, Option<Arc<Fence>>)>,
    /// Idle or in use.
    count: usize,
}

struct Store {
    settings: Staging,
    shelves: [Shelf; 2],
}

struct Cache(Arc<Mutex<Store>>);

impl PerDevice for Cache {
    const SLOT: Slot = Slot::Staging;

    fn new(_: &Device) -> Result<Self> {
        let settings = Staging { max_bytes: 64 << 20, max_threads: 12 };
        Ok(Self(Arc::new(Mutex::new(Store { settings, shelves: Default::default() }))))
    }
}

fn discard((pages, fence): (Pages, Option<Arc<Fence>>)) {
    chores::after(Vec::from_iter(fence), move || drop(pages));
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.idle.drain(..).for_each(discard);
    }
}

/// Pinned bytes for one user. They go back on the shelf when dropped.
pub(super) struct Piece {
    start: process::Raw<*mut u8>,
    pages: Option<Pages>,
    size: Size,
    /// Behind the last copy, if that may still run.
    pub(super) busy_until: Option<Arc<Fence>>,
    /// The stream of a copy behind which no fence could be recorded.
    unfenced: Option<Arc<Queue>>,
    store: Weak<Mutex<Store>>,
}

impl Piece {
    /// `None` if the budget is spent or the memory cannot be pinned.
    pub(super) fn take(device: &Device, size: Size) -> Option<Self> {
        let shared = &device.cache::<Cache>().ok()?.0;
        let mut store = lock(shared);
        let most = size.most(store.settings);
        let shelf = &mut store.shelves[size as usize];
        // The piece used last is warm in the cache, and the one used first is the likeliest to be done.
        let done = |(_, fence): &(Pages, Option<Arc<Fence>>)| {
            fence.as_ref().is_none_or(|fence| fence.is_over())
        };
        let found = if shelf.idle.back().is_some_and(done) {
            Some(shelf.idle.len() - 1)
        } else {
            shelf.idle.iter().position(done)
        };
        let pages = match found.and_then(|at| shelf.idle.remove(at)) {
            Some((pages, _)) => pages,
            None if shelf.count < most => {
                shelf.count += 1;
                drop(store);
                let pages = Pages::new(device.context(), "Staging", size.bytes());
                pages.inspect_err(|_| lock(shared).shelves[size as usize].count -= 1).ok()?
            }
            None => return None,
        };
        let start = process::Raw::new(pages.start());
        Some(Self {
            start,
            pages: Some(pages),
            size,
            busy_until: None,
            unfenced: None,
            store: Arc::downgrade(shared),
        })
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.start.get()
    }

    /// Records the fence behind a copy that was just queued. After an error, only drop the piece.
    pub(super) fn guard(&mut self, stream: &Stream, turn: &mut Turn<'_>) -> Result<Arc<Fence>> {
        let fence = turn.record(false);
        match &fence {
            Ok(fence) => self.busy_until = Some(fence.clone()),
            Err(error) if error.is_fatal() => {}
            Err(_) => self.unfenced = Some(stream.queue().clone()),
        }
        fence
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if let Some(queue) = self.unfenced.take() {
            drop_behind(&queue, self.pages.take());
        }
        let mut entry = self.pages.take().map(|pages| (pages, self.busy_until.take()));
        if let Some(store) = self.store.upgrade() {
            let mut store = lock(&store);
            let most = self.size.most(store.settings);
            let shelf = &mut store.shelves[self.size as usize];
            match entry.take_if(|_| shelf.count <= most) {
                Some(entry) => shelf.idle.push_back(entry),
                None => shelf.count -= 1,
            }
        }
        entry.into_iter().for_each(discard);
    }
}

/// How many threads may work on one copy.
pub(super) fn most_threads(device: &Device) -> usize {
    static CPUS: OnceLock<usize> = OnceLock::new();
    let cpus = *CPUS.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from));
    device
        .staging()
        .map_or(1, |staging| staging.max_threads.min(cpus).min(Size::Large.most(staging)).max(1))
}

impl Device {
    /// How copies of ordinary slices are staged.
    pub fn staging(&self) -> Result<Staging> {
        process::check("Device::staging")?;
        Ok(lock(&self.cache::<Cache>()?.0).settings)
    }

    /// Changes how copies of ordinary slices are staged. Pinned memory beyond a lower limit is
    /// freed as it falls idle.
    pub fn set_staging(&self, staging: Staging) -> Result<()> {
        process::check("Device::set_staging")?;
        let mut store = lock(&self.cache::<Cache>()?.0);
        store.settings = staging;
        let mut surplus = Vec::new();
        for (shelf, size) in store.shelves.iter_mut().zip([Size::Small, Size::Large]) {
            let over = shelf.count.saturating_sub(size.most(staging)).min(shelf.idle.len());
            shelf.count -= over;
            surplus.extend(shelf.idle.drain(..over));
        }
        drop(store);
        surplus.into_iter().for_each(discard);
        Ok(())
    }
}
