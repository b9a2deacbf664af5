//! Which real work may use a buffer that was allocated in a capture.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cuda_sys::driver::CUdeviceptr;

use super::{eager, error, is_open};
use crate::error::Result;
use crate::submit::{Effect, Operation};
use crate::track::{Access, ByteRange, Resource, Use};

/// No real work has used the buffer, and no graph writes it.
const UNUSED: u8 = 0;
/// Only a graph writes the buffer, and that graph has never run.
const AWAITS_REPLAY: u8 = 1;
/// Real work has used the buffer. This is final, so a stream that has passed [`check_real_use`] once
/// may repeat its use unchecked.
const IN_REAL_USE: u8 = 2;

/// What a [`Resource`] has besides if it was allocated in a capture.
pub(crate) struct BufferState {
    /// [`UNUSED`], [`AWAITS_REPLAY`] or [`IN_REAL_USE`].
    stage: AtomicU8,
    /// Its bytes hold its contents only while its graph runs, so no real work may use it. That is so
    /// in a pool, and for a buffer of a conditional's body until it has outlived the capture.
    is_confined: AtomicBool,
    /// Where it has gone when its capture in a pool ended, and what that adds to its address.
    moved: OnceLock<(Arc<Resource>, u64)>,
}

impl BufferState {
    pub(super) fn new(is_confined: bool) -> Arc<Self> {
        Arc::new(Self {
            stage: AtomicU8::new(UNUSED),
            is_confined: is_confined.into(),
            moved: OnceLock::new(),
        })
    }

    pub(super) fn is_in_real_use(&self) -> bool {
        self.stage.load(Relaxed) == IN_REAL_USE
    }

    pub(super) fn awaits_replay(&self) -> bool {
        self.stage.load(Relaxed) == AWAITS_REPLAY
    }

    pub(super) fn note_captured_write(&self) {
        let _ = self.stage.compare_exchange(UNUSED, AWAITS_REPLAY, Relaxed, Relaxed);
    }

    pub(super) fn end_confinement(&self) {
        self.is_confined.store(false, Relaxed);
    }

    pub(super) fn move_to(&self, resource: Arc<Resource>, offset: u64) {
        self.moved.get_or_init(|| (resource, offset));
    }

    /// Where the byte that was at `address` is now, if the buffer has moved.
    #[inline]
    pub(crate) fn new_place(&self, address: CUdeviceptr) -> Option<(&Arc<Resource>, CUdeviceptr)> {
        let (resource, offset) = self.moved.get()?;
        Some((resource, address.wrapping_add(*offset)))
    }

    fn check(&self, operation: &Operation, real: Use<'_>) -> Result<()> {
        if self.is_confined.load(Relaxed) {
            let why = "a buffer that this uses was allocated in a graph pool or a conditional's \
                body, where only its own capture may use it; for set-up, allocate it inside \
                `Stream::eagerly`, and take views of a result after its capture has ended well";
            return Err(error(operation.call, why));
        }
        if self.awaits_replay() && !gives_contents(operation, real) {
            let why = "this uses a buffer that was allocated and filled in a capture, whose graph \
                has never run; replay that graph first, overwrite the whole buffer with a fill or \
                a copy, or set it up with `Stream::eagerly`";
            return Err(error(operation.call, why));
        }
        Ok(())
    }
}

/// Whether a use gives contents to a buffer that has none yet.
fn gives_contents(operation: &Operation, real: Use<'_>) -> bool {
    let writes = real.access_to_data() == Some(Access::Write);
    if operation.graph.is_some() {
        // An `Unordered` argument counts as a read, but its kernel may write.
        return writes || real.range == ByteRange::NO_PART;
    }
    // A fill or an upload in several parts begins with a marker that writes the whole.
    let reads_output = !matches!(operation.effect, Effect::Replaces | Effect::Nothing);
    writes && real.range.is_all() && !reads_output
}

/// Refuses a use by work that is not captured, if a capture would make it give a wrong result.
#[inline]
pub(crate) fn check_real_use(operation: &Operation, real: Use<'_>) -> Result<()> {
    if is_open() {
        eager::check_order(operation.call, real)?;
    }
    match &real.resource.captured {
        Some(state) => state.check(operation, real),
        None => Ok(()),
    }
}

/// Records a use that has passed [`check_real_use`] and every other check.
#[inline]
pub(crate) fn note_real_use(real: Use<'_>) {
    if let Some(state) = &real.resource.captured {
        state.stage.store(IN_REAL_USE, Relaxed);
    }
}
