//! Telling the host which collective the device is in.
//!
//! The time limit is for peers, so it must not count this rank's own work before a collective. Events
//! cannot mark a place inside a graph. So the device writes the collective's number to pinned memory
//! when it gets there, and 0 when it has passed. A communicator's collectives take turns, so one word
//! serves for all.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cuda_sys::driver::CUstream;

use crate::device::Device;
use crate::error::Result;
use crate::signal::Flag;

pub(super) struct Beacon {
    flag: Flag,
    last_number: AtomicU32,
}

impl Beacon {
    /// The entries of a stream's queue that marking one collective takes.
    pub(super) const QUEUE_ENTRIES: usize = 2;

    pub(super) fn new(device: &Device, call: &'static str) -> Result<Self> {
        Ok(Self { flag: Flag::new(device, call)?, last_number: AtomicU32::new(0) })
    }

    /// The number of the collective that the device is in. Each replay of a graph repeats its numbers.
    pub(super) fn running(&self) -> Option<NonZeroU32> {
        NonZeroU32::new(self.flag.word().load(Relaxed))
    }

    /// Queues the mark before a collective.
    ///
    /// # Safety
    /// `stream` is alive, its context is current, and the beacon outlives the work that is queued on it.
    pub(super) unsafe fn mark_start(&self, stream: CUstream) -> Result<()> {
        let number = self.last_number.fetch_add(1, Relaxed).wrapping_add(1).max(1);
        // SAFETY: the caller's promise.
        unsafe { self.flag.queue_write(stream, number) }
    }

    /// Queues the mark after a collective.
    ///
    /// # Safety
    /// As for [`Self::mark_start`].
    pub(super) unsafe fn mark_end(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.flag.queue_write(stream, 0) }
    }
}
