//! Device buffers paired with what they should hold, and shared between threads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use cuda_rt::DeviceBuffer;

#[derive(Debug)]
pub(super) struct Buffer {
    id: u64,
    pub(super) len: usize,
    pub(super) contents: RwLock<Contents>,
}

#[derive(Debug)]
pub(super) struct Contents {
    /// `None` once the user has dropped it. A graph may use the memory still, so the model stays.
    pub(super) device: Option<DeviceBuffer<u32>>,
    pub(super) model: Vec<u32>,
}

#[derive(Clone, Debug)]
pub(super) struct Part {
    pub(super) buffer: Arc<Buffer>,
    pub(super) start: usize,
}

impl Buffer {
    pub(super) fn new(device: DeviceBuffer<u32>, model: Vec<u32>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (id, len) = (NEXT.fetch_add(1, Relaxed), model.len());
        Arc::new(Self { id, len, contents: RwLock::new(Contents { device: Some(device), model }) })
    }
}

impl Contents {
    pub(super) fn on_device(&self) -> &DeviceBuffer<u32> {
        self.device.as_ref().expect("the buffer should not have been dropped")
    }

    pub(super) fn on_device_mut(&mut self) -> &mut DeviceBuffer<u32> {
        self.device.as_mut().expect("the buffer should not have been dropped")
    }
}

enum Guard<'a> {
    Read(RwLockReadGuard<'a, Contents>),
    Write(RwLockWriteGuard<'a, Contents>),
}

impl Guard<'_> {
    fn get(&self) -> &Contents {
        match self {
            Self::Read(guard) => guard,
            Self::Write(guard) => guard,
        }
    }
}

/// The buffers of some steps. Those that are only read are locked for reading, so that several
/// threads use them at once.
pub(super) struct Locked<'a>(Vec<(u64, Guard<'a>)>);

impl<'a> Locked<'a> {
    /// The first part of each three is written.
    pub(super) fn new(steps: impl IntoIterator<Item = &'a [Part; 3]>) -> Self {
        let mut uses: Vec<_> =
            steps.into_iter().flat_map(|parts| parts.iter().zip([true, false, false])).collect();
        uses.sort_by_key(|&(part, writes)| (part.buffer.id, !writes));
        uses.dedup_by_key(|(part, _)| part.buffer.id);
        let lock = |(part, writes): (&'a Part, bool)| match writes {
            true => (part.buffer.id, Guard::Write(part.buffer.contents.write().unwrap())),
            false => (part.buffer.id, Guard::Read(part.buffer.contents.read().unwrap())),
        };
        Self(uses.into_iter().map(lock).collect())
    }

    /// Whether another thread dropped one of them before they were locked.
    pub(super) fn any_dropped(&self) -> bool {
        self.0.iter().any(|(_, guard)| guard.get().device.is_none())
    }

    pub(super) fn three(&mut self, parts: &[Part; 3]) -> (&mut Contents, &Contents, &Contents) {
        let places = parts
            .each_ref()
            .map(|part| self.0.iter().position(|(id, _)| *id == part.buffer.id).unwrap());
        match self.0.get_disjoint_mut(places).unwrap() {
            [(_, Guard::Write(to)), (_, a), (_, b)] => (to, a.get(), b.get()),
            _ => unreachable!("the first part is locked for writing"),
        }
    }
}
