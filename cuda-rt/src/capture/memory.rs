//! Allocating in a capture, and what becomes of the buffers that outlive it.

use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;

use super::{eagerly, error, with};
use crate::error::Result;
use crate::memory::View;
use crate::stream::Stream;
use crate::track::{Access, KeptUse, Resource, Use};

/// Memory for a buffer of `bytes`, which is not 0.
pub(crate) fn temporary(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    let member = with(call, |session| session.streams.fork(stream, call))?;
    loop {
        let taken =
            with(call, |it| Ok(it.temporaries.take(&mut it.uses, &it.streams, member, bytes)))?;
        if let Some(taken) = taken {
            return Ok(taken);
        }
        let (arena, known) =
            with(call, |it| Ok((it.temporaries.arena.clone(), it.temporaries.chunks().len())))?;
        let room_at = |end| with(call, |it| Ok(it.temporaries.room_at(end, member))).unwrap_or(0);
        let chunks = arena.more(call, known, bytes, room_at)?;
        with(call, |session| {
            session.temporaries.add_chunks(chunks, member);
            Ok(())
        })?;
    }
}

/// Ends the allocating. Returns the graph's uses of its arena, and the buffers that it moves out of
/// a shared one.
pub(super) fn finish(
    stream: &Stream,
    call: &'static str,
) -> Result<(Vec<KeptUse>, Vec<Arc<Resource>>)> {
    let write = |resource: &_| Use::whole(resource, Access::Write).keep();
    let (mut uses, survivors, is_shared) = with(call, |session| {
        let temporaries = &session.temporaries;
        if temporaries.chunks().any(|chunk| session.uses.has(chunk)) {
            let why = "it replays a graph of its own pool, which would overwrite its temporaries; give that graph another pool";
            return Err(error(call, why));
        }
        let uses: Vec<_> = temporaries.chunks().map(write).collect();
        Ok((uses, temporaries.survivors(), temporaries.is_shared))
    })?;
    if !is_shared {
        // Earlier temporaries may lie in the same bytes.
        uses.extend(survivors.iter().map(|(resource, _)| write(resource)));
        return Ok((uses, Vec::new()));
    }
    let mut results = Vec::new();
    for (resource, address) in &survivors {
        let mut own = eagerly(stream.device(), |internal| internal.alloc::<u8>(resource.bytes))?;
        stream.copy(&mut own, View::new(resource, *address, resource.bytes))?;
        let own = own.view().region();
        resource.move_to(own.resource.clone(), own.address.wrapping_sub(*address));
        results.push(own.resource.clone());
    }
    Ok((uses, results))
}
