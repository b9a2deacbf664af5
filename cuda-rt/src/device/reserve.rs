//! Making streams without blocking behind a gate.
//!
//! The driver keeps streams in a table. When that is full, at about every 43rd, it waits for the
//! whole device before it grows the table. Executable graphs take slots in it too, one for each
//! branch. So we keep some unused streams, and while a device-wide wait might never end, destroy
//! one of those for each slot that we need. Each partition has a table of its own.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUstream, CUstream_flags};

use super::Context;
use crate::cleanup::blocker::{self, Kind, Scope, SyncBlocker, SyncPermit};
use crate::error::{ErrorKind, Result, driver};
use crate::process::Raw;
use crate::sync::{Mutex, Rank};

/// Of the primary context. Each takes 0.55 MiB of the device.
const RESERVED_STREAMS: usize = 64;
/// One reserved stream in so many is kept for threads that have made a closed gate. Those cannot
/// wait for the blockers to go: the gate may belong to a task that needs the thread.
const SHARE_FOR_GATE_MAKERS: usize = 4;

/// Makes a stream with some flags and a priority.
type Create = dyn Fn(&mut CUstream, u32, i32) -> Result<()> + Send + Sync;

/// The unused streams of one table.
pub(crate) struct StreamReserve {
    size: usize,
    create: Box<Create>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    streams: Vec<Raw<CUstream>>,
    /// Counts the calls that took slots without destroying a reserved stream for each.
    generation: u64,
}

/// The slots that a stream or an executable graph has, for [`Context::release_slots`].
#[derive(Clone, Debug)]
pub(crate) struct Slots {
    /// A graph's is an upper bound. What it did not use stays free while the generation lasts.
    count: usize,
    /// The reserve of each table that they are in, and its generation if they were drawn from it.
    tables: Vec<(Arc<StreamReserve>, Option<u64>)>,
}

fn destroy_unused(streams: Vec<Raw<CUstream>>) {
    for stream in streams {
        // SAFETY: it is ours, and was never used.
        let _ = unsafe { driver!(cuStreamDestroy_v2(stream.get())) };
    }
}

impl StreamReserve {
    pub(crate) fn new(size: usize, create: Box<Create>) -> Self {
        Self { size, create, state: Mutex::new(Rank::Leaf, State::default()) }
    }

    pub(super) fn primary() -> Self {
        // SAFETY: `raw` is writable.
        let create = |raw: &mut _, flags, priority| unsafe {
            driver!(cuStreamCreateWithPriority(raw, flags, priority))
        };
        Self::new(RESERVED_STREAMS, Box::new(create))
    }

    /// The primary context must be current, and there must be a slot.
    pub(crate) fn create_stream(&self, priority: i32) -> Result<Raw<CUstream>> {
        let (mut raw, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING.0 as _);
        (self.create)(&mut raw, flags, priority).map(|()| Raw::new(raw))
    }

    fn missing(&self) -> usize {
        self.size.saturating_sub(self.state.lock().streams.len())
    }

    /// Adds up to `most` streams. The context must be current.
    pub(crate) fn refill(&self, most: usize) {
        for stream in (0..self.missing().min(most)).map_while(|_| self.create_stream(0).ok()) {
            self.state.lock().streams.push(stream);
        }
    }

    /// Frees `count` slots, if there are enough streams, and returns the generation. The context
    /// must be current.
    fn draw(&self, count: usize) -> Option<u64> {
        let least = if blocker::has_closed_gate() { 0 } else { self.size / SHARE_FOR_GATE_MAKERS };
        let mut state = self.state.lock();
        let kept = state.streams.len().checked_sub(count).filter(|&kept| kept >= least)?;
        let (drawn, generation) = (state.streams.split_off(kept), state.generation);
        drop(state);
        destroy_unused(drawn);
        Some(generation)
    }

    /// The context must be current.
    pub(crate) fn clear(&self) {
        let streams = std::mem::take(&mut self.state.lock().streams);
        destroy_unused(streams);
    }
}

impl std::fmt::Debug for StreamReserve {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StreamReserve").field("size", &self.size).finish_non_exhaustive()
    }
}

impl Context {
    /// Runs `create`, which takes at most `count` slots in the table of each of `reserves`, with the
    /// context current.
    ///
    /// If a reserve is too small, this waits until no work waits for the host, and is refused
    /// behind a gate of this thread.
    pub(crate) fn with_slots<T>(
        &self,
        call: &'static str,
        reserves: &[&Arc<StreamReserve>],
        count: usize,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Slots)> {
        let (_current, ordinal) = (self.enter(call)?, self.ordinal());
        let permit = SyncPermit::try_new(Scope::Device(ordinal));
        if permit.is_none() {
            let _blocker = SyncBlocker::raise(ordinal, call, Kind::Reserve)?;
            let draw = |&reserve: &&Arc<StreamReserve>| {
                Some((reserve.clone(), Some(reserve.draw(count)?)))
            };
            let tables = Vec::from_iter(reserves.iter().map_while(draw));
            let drawn = &reserves[..tables.len()];
            let put_back = || drawn.iter().for_each(|reserve| reserve.refill(count));
            if drawn.len() == reserves.len() {
                return create()
                    .map(|made| (made, Slots { count, tables }))
                    .inspect_err(|_| put_back());
            }
            put_back();
        }
        let grow = || {
            reserves.iter().for_each(|reserve| reserve.state.lock().generation += 1);
            let made = create()?;
            if let Some(_permit) = SyncPermit::try_new(Scope::Device(ordinal)) {
                reserves.iter().for_each(|reserve| reserve.refill(usize::MAX));
            }
            let tables = reserves.iter().map(|&reserve| (reserve.clone(), None)).collect();
            Ok((made, Slots { count, tables }))
        };
        if permit.is_some() {
            return grow();
        }
        let size = reserves.iter().map(|reserve| reserve.size).min().unwrap_or(0);
        blocker::with_device_stalled(ordinal, call, grow).map_err(|error| match error.kind() {
            ErrorKind::WouldDeadlock => error.with_detail(format_args!(
                "about {size} streams and graph branches can be made while a stream is held"
            )),
            _ => error,
        })
    }

    /// Runs `destroy`, which frees `slots`, as [`Context::destroy`] does. The reserves take them.
    pub(crate) fn release_slots(
        &self,
        slots: Slots,
        destroy: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let ordinal = self.ordinal();
        self.destroy(move || {
            // Without a blocker, a thread with a permit could take the slots before we do.
            let is_short = slots.tables.iter().any(|(reserve, _)| reserve.missing() > 0);
            let blocker = is_short.then(|| SyncBlocker::try_raise(ordinal, Kind::Reserve));
            destroy()?;
            if let Some(Some(_blocker)) = blocker {
                // In each of several tables, a graph may have had no slot at all.
                let least = slots.count.min(usize::from(slots.tables.len() == 1));
                for (reserve, generation) in &slots.tables {
                    let is_exact = *generation == Some(reserve.state.lock().generation);
                    reserve.refill(if is_exact { slots.count } else { least });
                }
            }
            Ok(())
        });
    }
}
