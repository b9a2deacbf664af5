//! Allocating in a capture.

use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;

use super::Temporaries;
use crate::base::error::Result;
use crate::device::Resource;
use crate::memory::arena::Arena;
use crate::stream::{Stream, capture};

/// Whom an allocation is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The user, who may keep it past the capture.
    Buffer,
    /// One call of ours, such as a workspace or a table of addresses.
    Scratch,
}

/// The temporaries of one capture.
#[derive(Default)]
pub(crate) struct CaptureMemory {
    pub(crate) buffers: Temporaries,
    /// Our own temporaries, in a capture with no pool.
    pub(crate) scratch: Temporaries,
}

impl CaptureMemory {
    /// A loan of a surviving buffer can race with a replay. Scratch has an arena of its own, so that
    /// such a race cannot change the addresses in a table. Survivors leave a pool, so one arena does
    /// there.
    fn serving(&mut self, purpose: Purpose) -> &mut Temporaries {
        let is_apart = purpose == Purpose::Scratch && !self.buffers.is_shared;
        if is_apart { &mut self.scratch } else { &mut self.buffers }
    }
}

/// Memory for a buffer of `bytes`, which is not 0.
pub(crate) fn allocate(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
    purpose: Purpose,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    let member = capture::with(call, |session| session.streams.fork(stream, call))?;
    loop {
        let taken = capture::with(call, |session| {
            let temporaries = session.extras.get::<CaptureMemory>().serving(purpose);
            temporaries.take(call, &mut session.uses, &mut session.streams, member, bytes)
        })?;
        if let Some(taken) = taken {
            return Ok(taken);
        }
        grow(stream, call, bytes, purpose, member)?;
    }
}

/// Gives the capture more of its arena. The session is not borrowed meanwhile, since reclaiming memory
/// drops resources.
fn grow(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
    purpose: Purpose,
    member: usize,
) -> Result<()> {
    let (arena, source, known) = with_temporaries(call, purpose, |temporaries| {
        let arena =
            temporaries.arena.get_or_insert_with(|| Arc::new(Arena::new(stream.device()))).clone();
        (arena, temporaries.source_for(bytes), temporaries.chunks().len())
    })?;
    // Another capture in the same pool may have made the arena grow.
    if arena.chunk_count() == known {
        let room_at = |end| {
            with_temporaries(call, purpose, |temporaries| temporaries.room_at(end, member))
                .unwrap_or(0)
        };
        arena.grow(call, source, bytes, room_at)?;
    }
    let chunks = arena.chunks_after(known);
    with_temporaries(call, purpose, |temporaries| temporaries.add_chunks(chunks, bytes, member))
}

fn with_temporaries<T>(
    call: &'static str,
    purpose: Purpose,
    f: impl FnOnce(&mut Temporaries) -> T,
) -> Result<T> {
    capture::with(call, |session| Ok(f(session.extras.get::<CaptureMemory>().serving(purpose))))
}
