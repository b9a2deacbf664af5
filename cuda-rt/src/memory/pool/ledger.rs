//! Counting the bytes that are used and reserved, and the hard limit on them. No FFI here.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::shard::SHARDS;
use crate::base::error::{Error, ErrorKind, Result};

/// How many bytes a [`MemoryPool`](crate::MemoryPool) holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// In buffers, growable ones too, and set aside for graphs' temporaries.
    pub used: usize,
    /// Taken from the device: used, or kept for reuse.
    pub reserved: usize,
    /// The most that `used` has been, since [`reset_peaks`](crate::MemoryPool::reset_peaks). While
    /// many threads allocate at once it is sampled, and can miss a brief peak.
    pub peak_used: usize,
    /// The most that `reserved` has been since then.
    pub peak_reserved: usize,
}

/// What has some reserved memory. Only the cache's can be unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Cache,
    /// Buffers that come straight from the driver.
    Uncached,
    Graphs,
    Growable,
}

const ALWAYS_USED: [Holder; 3] = [Holder::Uncached, Holder::Graphs, Holder::Growable];

/// The bytes in one shard's buffers. It has a cache line to itself, so that threads on different
/// shards write no shared memory.
#[derive(Debug, Default)]
#[repr(align(128))]
struct ShardCount {
    used: AtomicUsize,
    /// Until `used` passes this, the shard cannot have made a new peak by itself.
    highest: AtomicUsize,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    in_shards: [ShardCount; SHARDS],
    /// By [`Holder`].
    held: [AtomicUsize; 4],
    /// The sum of `held`.
    reserved: AtomicUsize,
    /// `usize::MAX` if there is none.
    hard_limit: AtomicUsize,
    peak_used: AtomicUsize,
    peak_reserved: AtomicUsize,
}

impl Ledger {
    pub(super) fn hard_limit(&self) -> Option<usize> {
        Some(self.hard_limit.load(Relaxed)).filter(|&limit| limit != usize::MAX)
    }

    pub(super) fn set_hard_limit(&self, limit: Option<usize>) {
        self.hard_limit.store(limit.unwrap_or(usize::MAX), Relaxed);
    }

    /// Counts a buffer of the cache. The caller has that shard's lock.
    #[inline]
    pub(super) fn add_buffer(&self, shard: usize, bytes: usize) {
        let count = &self.in_shards[shard];
        let used = count.used.load(Relaxed) + bytes;
        count.used.store(used, Relaxed);
        if used > count.highest.load(Relaxed) {
            count.highest.store(used, Relaxed);
            self.peak_used.fetch_max(self.used(), Relaxed);
        }
    }

    /// The caller has that shard's lock.
    #[inline]
    pub(super) fn remove_buffer(&self, shard: usize, bytes: usize) {
        let count = &self.in_shards[shard];
        count.used.store(count.used.load(Relaxed) - bytes, Relaxed);
    }

    #[inline]
    pub(super) fn held_by(&self, holder: Holder) -> usize {
        self.held[holder as usize].load(Relaxed)
    }

    fn used_in_cache(&self) -> usize {
        self.in_shards.iter().map(|count| count.used.load(Relaxed)).sum()
    }

    /// The cache's bytes that no buffer has.
    pub(super) fn unused(&self) -> usize {
        self.held_by(Holder::Cache).saturating_sub(self.used_in_cache())
    }

    fn used(&self) -> usize {
        self.used_in_cache() + ALWAYS_USED.map(|holder| self.held_by(holder)).iter().sum::<usize>()
    }

    /// Counts `bytes` that are about to be taken from the device, unless that passes the hard limit.
    pub(super) fn charge(
        self: &Arc<Self>,
        call: &'static str,
        holder: Holder,
        bytes: usize,
    ) -> Result<Charge> {
        let limit = self.hard_limit.load(Relaxed);
        let add = |reserved: usize| reserved.checked_add(bytes).filter(|&total| total <= limit);
        if self.reserved.fetch_update(Relaxed, Relaxed, add).is_err() {
            let why = format!("this would pass the hard limit of {limit} bytes");
            return Err(Error::new(ErrorKind::OutOfMemory, call, why));
        }
        self.held[holder as usize].fetch_add(bytes, Relaxed);
        Ok(Charge { ledger: self.clone(), holder, bytes })
    }

    /// Called once the memory of a [`Charge`] has been had, so that a failed attempt makes no peak.
    pub(super) fn note_peaks(&self) {
        self.peak_reserved.fetch_max(self.reserved.load(Relaxed), Relaxed);
        self.peak_used.fetch_max(self.used(), Relaxed);
        self.forget_highest();
    }

    fn forget_highest(&self) {
        for count in &self.in_shards {
            count.highest.store(0, Relaxed);
        }
    }

    pub(super) fn read(&self) -> PoolUsage {
        let used = self.used();
        PoolUsage {
            used,
            reserved: self.reserved.load(Relaxed).max(used),
            peak_used: self.peak_used.load(Relaxed).max(used),
            peak_reserved: self.peak_reserved.load(Relaxed),
        }
    }

    pub(super) fn reset_peaks(&self) {
        self.peak_used.store(0, Relaxed);
        self.peak_reserved.store(0, Relaxed);
        self.note_peaks();
    }

    /// Says what holds the memory, for an `OutOfMemory` error.
    pub(super) fn describe(&self) -> String {
        let PoolUsage { used, reserved, .. } = self.read();
        let graphs = self.held_by(Holder::Graphs);
        let growable = self.held_by(Holder::Growable);
        format!(
            "the pool has {reserved} reserved and {used} used, of which graphs use {graphs} and \
             growable buffers {growable}; its other {} share pages with live buffers, or wait for \
             work that is held. What is neither free nor reserved is held by modules, libraries, \
             other kinds of memory and other processes",
            reserved - used
        )
    }
}

/// Keeps some reserved bytes counted until it is dropped.
#[derive(Debug)]
pub(super) struct Charge {
    ledger: Arc<Ledger>,
    holder: Holder,
    bytes: usize,
}

impl Charge {
    /// Moves `bytes` into a charge of their own.
    pub(super) fn split_off(&mut self, bytes: usize) -> Self {
        self.bytes -= bytes;
        Self { ledger: self.ledger.clone(), holder: self.holder, bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.ledger.held[self.holder as usize].fetch_sub(self.bytes, Relaxed);
        self.ledger.reserved.fetch_sub(self.bytes, Relaxed);
    }
}
