//! Allocating in a capture.

use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;

use super::streams::Streams;
use super::temporaries::Temporaries;
use super::uses::Uses;
use super::{CaptureSession, with};
use crate::error::Result;
use crate::stream::Stream;
use crate::track::Resource;

/// Whom an allocation is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The user, who may keep it past the capture.
    Buffer,
    /// One call of ours, such as a workspace or a table of addresses.
    Scratch,
}

impl CaptureSession {
    /// The temporaries that serve `purpose`, and what they need to find a place.
    ///
    /// A loan of a surviving buffer can race with a replay. Scratch has an arena of its own, so that
    /// such a race cannot change the addresses in a table. Survivors leave a pool, so one arena does
    /// there.
    fn allocator(&mut self, purpose: Purpose) -> (&mut Temporaries, &mut Uses, &mut Streams) {
        let is_apart = purpose == Purpose::Scratch && !self.temporaries.is_shared;
        let temporaries = if is_apart { &mut self.scratch } else { &mut self.temporaries };
        (temporaries, &mut self.uses, &mut self.streams)
    }
}

/// Memory for a buffer of `bytes`, which is not 0.
pub(crate) fn temporary(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
    purpose: Purpose,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    let member = with(call, |session| session.streams.fork(stream, call))?;
    loop {
        let taken = with(call, |session| {
            let (temporaries, uses, streams) = session.allocator(purpose);
            temporaries.take(call, uses, streams, member, bytes)
        })?;
        if let Some(taken) = taken {
            return Ok(taken);
        }
        grow(call, bytes, purpose, member)?;
    }
}

/// Gives the capture more of its arena. The session is not borrowed meanwhile, since reclaiming memory
/// drops resources.
fn grow(call: &'static str, bytes: usize, purpose: Purpose, member: usize) -> Result<()> {
    let (arena, known) = with_temporaries(call, purpose, |temporaries| {
        (temporaries.arena.clone(), temporaries.chunks().len())
    })?;
    let room_at = |end| {
        with_temporaries(call, purpose, |temporaries| temporaries.room_at(end, member)).unwrap_or(0)
    };
    let chunks = arena.more(call, known, bytes, room_at)?;
    with_temporaries(call, purpose, |temporaries| temporaries.add_chunks(chunks, member))
}

fn with_temporaries<T>(
    call: &'static str,
    purpose: Purpose,
    f: impl FnOnce(&mut Temporaries) -> T,
) -> Result<T> {
    with(call, |session| Ok(f(session.allocator(purpose).0)))
}
