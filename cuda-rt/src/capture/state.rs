//! Which real work may use a buffer that was allocated in a capture.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cuda_sys::driver::CUdeviceptr;
use rustc_hash::FxHashMap;

use super::{eager, error, is_open};
use crate::error::Result;
use crate::submit::{Effect, Operation};
use crate::track::{Access, ByteRange, KeptUse, Resource, Use};

/// No real work has used the buffer, and no graph writes it.
const UNUSED: u8 = 0;
/// Only graphs write the buffer, and none has run. It may be written, but not read.
const AWAITS_REPLAY: u8 = 1;
/// As [`AWAITS_REPLAY`], but the first captured write sets all of it, as `zeros` and `upload` do. Later
/// code relies on those values, so it may not be updated or written in part either.
const AWAITS_SET_UP: u8 = 2;
/// Real work has used the buffer. This is final, so a stream that has passed [`check_real_use`] once
/// may repeat its use unchecked.
const IN_REAL_USE: u8 = 3;

/// What a [`Resource`] has besides if it was allocated in a capture.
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
        matches!(self.stage.load(Relaxed), AWAITS_REPLAY | AWAITS_SET_UP)
    }

    /// Returns whether this is the buffer's first write of any kind.
    pub(super) fn note_captured_write(&self, operation: &Operation, write: Use<'_>) -> bool {
        let stage = if overwrites_all(operation, write) { AWAITS_SET_UP } else { AWAITS_REPLAY };
        self.stage.compare_exchange(UNUSED, stage, Relaxed, Relaxed).is_ok()
    }

    /// The state of the memory that this buffer moves to out of a pool, which its graph writes.
    pub(super) fn for_new_place(&self) -> Arc<Self> {
        let is_set_up = self.stage.load(Relaxed) == AWAITS_SET_UP;
        let state = Self::new(false);
        state.stage.store(if is_set_up { AWAITS_SET_UP } else { AWAITS_REPLAY }, Relaxed);
        state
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
        // A replay has passed `Fills::check`.
        if operation.graph.is_some() || overwrites_all(operation, real) {
            return Ok(());
        }
        self.check_contents(operation.call, real)
    }

    /// Refuses a use that may rely on contents which a graph has yet to write.
    fn check_contents(&self, call: &'static str, real: Use<'_>) -> Result<()> {
        // An `Unordered` argument counts as a read, but its kernel may write.
        let only_reads = real.access == Access::Read && real.range != ByteRange::NO_PART;
        let stage = self.stage.load(Relaxed);
        if stage == AWAITS_SET_UP || stage == AWAITS_REPLAY && only_reads {
            let why = "this uses a buffer that was allocated and filled in a capture, whose graph \
                has never run; replay that graph first, overwrite the whole buffer with a fill or \
                a copy, or set it up with `Stream::eagerly`";
            return Err(error(call, why));
        }
        Ok(())
    }
}

fn overwrites_all(operation: &Operation, used: Use<'_>) -> bool {
    let writes = used.access_to_data() == Some(Access::Write);
    // A fill or an upload in several parts begins with a marker that writes the whole.
    let reads_output = !matches!(operation.effect, Effect::Replaces | Effect::Nothing);
    writes && used.range.is_all() && !reads_output
}

/// The buffers from captures to which one graph gives their first contents. Its capture has
/// allocated them, was the first to write them, or overwrites them before any other use.
#[derive(Default)]
pub(crate) struct Fills {
    /// By the address of the state, which the `Arc` keeps from being reused.
    states: FxHashMap<usize, Arc<BufferState>>,
}

impl Fills {
    pub(super) fn add(&mut self, state: &Arc<BufferState>) {
        self.states.insert(Arc::as_ptr(state).addr(), state.clone());
    }

    pub(super) fn add_all(&mut self, other: &Self) {
        other.states.values().for_each(|state| self.add(state));
    }

    /// Refuses the graph's replay if it uses a buffer that another graph has yet to fill.
    pub(crate) fn check(&self, call: &'static str, uses: &[KeptUse]) -> Result<()> {
        for each in uses.iter().map(KeptUse::as_use) {
            if let Some(state) = &each.resource.captured
                && !self.states.contains_key(&Arc::as_ptr(state).addr())
            {
                state.check_contents(call, each)?;
            }
        }
        Ok(())
    }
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
