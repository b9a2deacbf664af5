//! What a resource has besides if it was allocated in a capture. `stream::capture` has the rules.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cuda_sys::driver::CUdeviceptr;

use super::Resource;

/// No real work has used the buffer, and no graph writes it.
const UNUSED: u8 = 0;
/// Only graphs write the buffer, and none has run. It may be written, but not read.
const AWAITS_REPLAY: u8 = 1;
/// As [`AWAITS_REPLAY`], but the first captured write sets all of it, as `zeros` and `upload` do. Later
/// code relies on those values, so it may not be updated or written in part either.
const AWAITS_SET_UP: u8 = 2;
/// Real work has used the buffer. This is final, so a stream whose use has been checked once may
/// repeat that use unchecked.
const IN_REAL_USE: u8 = 3;

pub(crate) struct BufferState {
    /// [`UNUSED`], [`AWAITS_REPLAY`], [`AWAITS_SET_UP`] or [`IN_REAL_USE`].
    stage: AtomicU8,
    /// Its bytes hold its contents only while its graph runs, so no real work may use it. That is so
    /// in a pool, and for a buffer of a conditional's body until it has outlived the capture.
    is_confined: AtomicBool,
    /// Where it has gone when its capture in a pool ended, and what that adds to its address.
    moved: OnceLock<(Arc<Resource>, u64)>,
}

impl BufferState {
    pub(crate) fn new(is_confined: bool) -> Arc<Self> {
        Arc::new(Self {
            stage: AtomicU8::new(UNUSED),
            is_confined: is_confined.into(),
            moved: OnceLock::new(),
        })
    }

    pub(crate) fn is_in_real_use(&self) -> bool {
        self.stage.load(Relaxed) == IN_REAL_USE
    }

    pub(crate) fn note_real_use(&self) {
        self.stage.store(IN_REAL_USE, Relaxed);
    }

    pub(crate) fn awaits_replay(&self) -> bool {
        matches!(self.stage.load(Relaxed), AWAITS_REPLAY | AWAITS_SET_UP)
    }

    pub(crate) fn awaits_set_up(&self) -> bool {
        self.stage.load(Relaxed) == AWAITS_SET_UP
    }

    /// Returns whether this is the buffer's first write of any kind.
    pub(crate) fn note_captured_write(&self, overwrites_all: bool) -> bool {
        let stage = if overwrites_all { AWAITS_SET_UP } else { AWAITS_REPLAY };
        self.stage.compare_exchange(UNUSED, stage, Relaxed, Relaxed).is_ok()
    }

    /// The state of the memory that this buffer moves to out of a pool, which its graph writes.
    pub(crate) fn for_new_place(&self) -> Arc<Self> {
        let state = Self::new(false);
        state.note_captured_write(self.awaits_set_up());
        state
    }

    pub(crate) fn is_confined(&self) -> bool {
        self.is_confined.load(Relaxed)
    }

    pub(crate) fn end_confinement(&self) {
        self.is_confined.store(false, Relaxed);
    }

    pub(crate) fn move_to(&self, resource: Arc<Resource>, offset: u64) {
        self.moved.get_or_init(|| (resource, offset));
    }

    /// Where the byte that was at `address` is now, if the buffer has moved.
    #[inline]
    pub(crate) fn new_place(&self, address: CUdeviceptr) -> Option<(&Arc<Resource>, CUdeviceptr)> {
        let (resource, offset) = self.moved.get()?;
        Some((resource, address.wrapping_add(*offset)))
    }
}
