//! Counting the pool's bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many bytes a [`MemoryPool`](crate::MemoryPool) holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// In buffers, and set aside for graphs' temporaries.
    pub used: usize,
    /// Taken from the device: used, or kept for reuse.
    pub reserved: usize,
    /// The most that `used` has been, since [`reset_peaks`](crate::MemoryPool::reset_peaks).
    pub peak_used: usize,
    /// The most that `reserved` has been since then.
    pub peak_reserved: usize,
}

#[derive(Debug, Default)]
pub(super) struct Counters {
    used: AtomicUsize,
    /// The part of `used` that is not from the driver's pool.
    outside: AtomicUsize,
    /// What the driver's pool had reserved when it was last asked.
    reserved: AtomicUsize,
    peak_used: AtomicUsize,
    peak_reserved: AtomicUsize,
}

impl Counters {
    #[inline]
    pub(super) fn add(&self, bytes: usize) {
        let used = self.used.fetch_add(bytes, Relaxed) + bytes;
        if used > self.peak_used.load(Relaxed) {
            self.peak_used.fetch_max(used, Relaxed);
        }
    }

    #[inline]
    pub(super) fn remove(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// The bytes of the driver's pool that are in buffers.
    #[inline]
    pub(super) fn used_in_pool(&self) -> usize {
        self.used.load(Relaxed).saturating_sub(self.outside.load(Relaxed))
    }

    /// Notes what the driver's pool has reserved now.
    pub(super) fn set_reserved(&self, bytes: usize) {
        self.reserved.store(bytes, Relaxed);
        self.peak_reserved.fetch_max(bytes + self.outside.load(Relaxed), Relaxed);
    }

    /// Counts memory that is not from the driver's pool.
    pub(super) fn count_outside(self: &Arc<Self>, bytes: usize) -> Counted {
        self.add(bytes);
        self.outside.fetch_add(bytes, Relaxed);
        self.set_reserved(self.reserved.load(Relaxed));
        Counted { counters: self.clone(), bytes }
    }

    pub(super) fn read(&self) -> PoolUsage {
        PoolUsage {
            used: self.used.load(Relaxed),
            reserved: self.reserved.load(Relaxed) + self.outside.load(Relaxed),
            peak_used: self.peak_used.load(Relaxed),
            peak_reserved: self.peak_reserved.load(Relaxed),
        }
    }

    pub(super) fn reset_peaks(&self) {
        let PoolUsage { used, reserved, .. } = self.read();
        self.peak_used.store(used, Relaxed);
        self.peak_reserved.store(reserved, Relaxed);
    }
}

/// Keeps some memory counted until it is dropped.
#[derive(Debug)]
pub(crate) struct Counted {
    counters: Arc<Counters>,
    bytes: usize,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.counters.outside.fetch_sub(self.bytes, Relaxed);
        self.counters.remove(self.bytes);
    }
}
