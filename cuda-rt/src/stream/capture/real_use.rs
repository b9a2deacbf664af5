//! Which real work, as opposed to captured work, may use a buffer that was allocated in a capture.
//!
//! The host has such a buffer at once, but its contents come only with a replay. Its [`BufferState`]
//! says how far it has come, and work that would see anything else than the eager code gives is refused.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{eager, is_open};
use crate::base::error::{Error, Result};
use crate::device::{BufferState, KeptUse, Use};
use crate::stream::{Effect, Operation};
use crate::track::{Access, ByteRange};

/// Refuses a real use of a buffer that was allocated in a capture, if its bytes do not hold its contents.
fn check_state(state: &BufferState, operation: &Operation, real: Use<'_>) -> Result<()> {
    if state.is_confined() {
        let why = "a buffer that this uses was allocated in a graph pool or a conditional's \
            body, where only its own capture may use it; for set-up, allocate it inside \
            `Stream::eagerly`, and take views of a result after its capture has ended well";
        return Err(Error::capture(operation.call, why));
    }
    // A replay has passed `Fills::check`.
    if operation.graph.is_some() || overwrites_all(operation, real) {
        return Ok(());
    }
    check_contents(state, operation.call, real)
}

/// Refuses a use that may rely on contents which a graph has yet to write.
fn check_contents(state: &BufferState, call: &'static str, real: Use<'_>) -> Result<()> {
    // An `Unordered` argument counts as a read, but its kernel may write.
    let only_reads = real.access == Access::Read && real.range != ByteRange::NO_PART;
    if state.awaits_set_up() || (state.awaits_replay() && only_reads) {
        let why = "this uses a buffer that was allocated and filled in a capture, whose graph \
            has never run; replay that graph first, overwrite the whole buffer with a fill or \
            a copy, or set it up with `Stream::eagerly`";
        return Err(Error::capture(call, why));
    }
    Ok(())
}

/// Whether `operation` sets every byte of the resource of `used`, and reads none.
pub(super) fn overwrites_all(operation: &Operation, used: Use<'_>) -> bool {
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
    pub(crate) fn add(&mut self, state: &Arc<BufferState>) {
        self.states.insert(Arc::as_ptr(state).addr(), state.clone());
    }

    pub(crate) fn add_all(&mut self, other: &Self) {
        for state in other.states.values() {
            self.add(state);
        }
    }

    /// Refuses the graph's replay if it uses a buffer that another graph has yet to fill.
    pub(crate) fn check(&self, call: &'static str, uses: &[KeptUse]) -> Result<()> {
        for used in uses.iter().map(KeptUse::as_use) {
            if let Some(state) = &used.resource.captured
                && !self.states.contains_key(&Arc::as_ptr(state).addr())
            {
                check_contents(state, call, used)?;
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
        Some(state) => check_state(state, operation, real),
        None => Ok(()),
    }
}

/// Records a use that has passed [`check_real_use`] and every other check.
#[inline]
pub(crate) fn note_real_use(real: Use<'_>) {
    if let Some(state) = &real.resource.captured {
        state.note_real_use();
    }
}
