//! Telling the host whether the device is stuck in a collective.
//!
//! The time limit is for peers, so it must not count this rank's own work before a collective. Events
//! cannot stand inside a graph. So the device writes a pinned word when it enters a collective, and again
//! when it leaves. A communicator's collectives take turns, so one word serves for all.

use std::sync::atomic::Ordering::Relaxed;

use cuda_sys::driver::CUstream;

use crate::base::error::Result;
use crate::device::Device;
use crate::signal::Flag;

// The values of the word.
const OUTSIDE: u32 = 0;
const JUST_ENTERED: u32 = 1;
/// The host has replaced [`JUST_ENTERED`], so that it can tell the next collective from this one.
const SEEN_INSIDE: u32 = 2;

pub(super) struct Beacon(Flag);

/// Has the device leave the collective when it is dropped, also after an error or a panic.
pub(super) struct Entered<'a> {
    flag: &'a Flag,
    stream: CUstream,
}

impl Beacon {
    /// How many operations entering and leaving count as.
    pub(super) const OPERATIONS: usize = 2;

    pub(super) fn new(device: &Device, call: &'static str) -> Result<Self> {
        Flag::new(device, call).map(Self)
    }

    /// Whether the device is still in the collective that it was in at the last call.
    pub(super) fn is_in_same_collective(&self) -> bool {
        let seen = self.0.word().compare_exchange(JUST_ENTERED, SEEN_INSIDE, Relaxed, Relaxed);
        seen == Err(SEEN_INSIDE)
    }

    /// Queues the write that comes before a collective.
    ///
    /// # Safety
    /// While the result lives, `stream` is alive and its context is current. The beacon outlives the work
    /// that is queued on the stream.
    pub(super) unsafe fn enter(&self, stream: CUstream) -> Result<Entered<'_>> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue_write(stream, JUST_ENTERED) }?;
        Ok(Entered { flag: &self.0, stream })
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: the promise of `Beacon::enter`. If this fails, the communicator times out.
        let _ = unsafe { self.flag.queue_write(self.stream, OUTSIDE) };
    }
}
