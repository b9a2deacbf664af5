//! How much of a stream's queue in the driver each kind of work takes.
//!
//! A call blocks when the queue is full. The figures were measured behind a closed gate, on an H100
//! and an H200 with driver 580. The GPU suite fills the queue with each kind.

use std::ops::Add;

use crate::track::Stamp;

/// A stamp advances by this much for each entry, and by 1 for work that takes no room. So the
/// distance between two stamps tells how full the queue is.
pub(super) const STAMPS_PER_ENTRY: Stamp = 1 << 12;

/// The queue's three limits, or how much of each is taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueueLoad {
    /// One for a launch, a copy, a fill or a timed event. None for other events, waits for events,
    /// host functions, and stream-ordered allocations and frees.
    pub(crate) entries: usize,
    /// Of commands and kernel arguments.
    pub(crate) bytes: usize,
    /// Device work that waits for a host function takes one or more of these.
    pub(crate) host_waits: usize,
}

impl QueueLoad {
    pub(super) const CAPACITY: Self = Self { entries: 1020, bytes: 4 << 20, host_waits: 55 };

    pub(crate) const NONE: Self = Self { entries: 0, bytes: 0, host_waits: 0 };
    pub(crate) const ONE: Self = Self::entries(1);

    pub(crate) const fn entries(entries: usize) -> Self {
        Self { entries, bytes: entries * 1750, host_waits: 0 }
    }

    /// A copy between an array and memory off the device, which takes about 140 bytes for each slice.
    pub(crate) const fn slices(depth: usize) -> Self {
        Self::entries(1 + depth / 12)
    }

    pub(crate) const fn host_waits(host_waits: usize) -> Self {
        Self { host_waits, ..Self::NONE }
    }

    #[inline]
    pub(crate) fn launch(argument_bytes: usize) -> Self {
        Self { bytes: Self::ONE.bytes + argument_bytes, ..Self::ONE }
    }

    /// Whether this can be added to `queued`. Only the limits that it takes from are checked.
    pub(super) fn fits_after(self, queued: Self) -> bool {
        let fits = |of: fn(&Self) -> usize| {
            of(&self) == 0 || of(&queued) + of(&self) <= of(&Self::CAPACITY)
        };
        fits(|load| load.entries) && fits(|load| load.bytes) && fits(|load| load.host_waits)
    }

    /// How far the work advances its stream's stamp: by the greatest share that it takes of a limit.
    #[inline]
    pub(crate) fn stamps(self) -> Stamp {
        const BYTES: usize = QueueLoad::CAPACITY.bytes / QueueLoad::CAPACITY.entries;
        const ENTRIES: usize = QueueLoad::CAPACITY.entries.div_ceil(QueueLoad::CAPACITY.host_waits);
        let entries = self.entries.max(self.bytes.div_ceil(BYTES)).max(self.host_waits * ENTRIES);
        (entries as Stamp * STAMPS_PER_ENTRY).max(1)
    }
}

impl Add for QueueLoad {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            entries: self.entries + other.entries,
            bytes: self.bytes + other.bytes,
            host_waits: self.host_waits + other.host_waits,
        }
    }
}
