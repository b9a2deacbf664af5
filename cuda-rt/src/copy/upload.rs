//! Copies from ordinary slices.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::Pod;

use super::staging::{Piece, Size};
use super::workers::{Plan, share};
use super::{check_lengths, directly, idle_turn, send};
use crate::device::Fence;
use crate::error::Result;
use crate::memory::{DeviceBuffer, Region, ViewMut, check_reach};
use crate::ordering::{self, recording};
use crate::stream::{Stream, Turn, capture};

/// Up to this size, staging is as fast as the driver's own call even on an idle stream.
const TINY: usize = 64 << 10;

/// A stream's current small piece, and how much of it is spent. Small uploads share it, and so need
/// no fence of their own.
struct Current {
    piece: Piece,
    spent: usize,
}

impl Stream {
    /// A new buffer with a copy of `from`. See [`Stream::upload_into`].
    #[doc(alias = "clone_htod")]
    pub fn upload<T: Pod>(&self, from: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(from.len())?;
        self.upload_into(&mut buffer, from)?;
        Ok(buffer)
    }

    /// Copies a slice to the device, in stream order.
    ///
    /// The slice has been read when this returns. Behind other work, a copy of up to 4 MiB is only
    /// queued, as long as [staging](crate::Staging) memory lasts. A larger one waits for the stream,
    /// and so may one of more than 64 KiB that finds the stream idle. In a capture, every replay
    /// writes the values that the slice has now.
    #[doc(alias = "cuMemcpyHtoD", alias = "cudaMemcpy", alias = "memcpy_htod")]
    pub fn upload_into<'a, T: Pod>(&self, to: impl Into<ViewMut<'a, T>>, from: &[T]) -> Result<()> {
        const CALL: &str = "Stream::upload_into";
        let to = to.into();
        check_lengths(CALL, to.len(), from.len())?;
        upload(self, CALL, to.region(), super::as_bytes(from))
    }
}

/// `to` and `from` have the same length.
pub(super) fn upload(
    stream: &Stream,
    call: &'static str,
    to: Region<'_>,
    from: &[u8],
) -> Result<()> {
    if from.is_empty() {
        return Ok(());
    }
    check_reach(call, stream.device(), &to.resource.device)?;
    let _current = stream.queue().context().enter(call)?;
    if capture::is_active() {
        let constant = recording::aside(stream, call, |side| side.upload(from))?;
        return super::on_device::copy(stream, call, to, constant.view().region());
    }
    // SAFETY: `directly` returns only when the copy has ended.
    let plain = |turn: &Turn<'_>| unsafe { send(turn, to, from.as_ptr()) };
    let mut plan = Plan::new(stream, from.len());
    if from.len() <= Size::Large.bytes() {
        plan.threads = 1;
    } else {
        // Workers would spin while they wait for earlier work, and cannot see this thread's gates.
        drop(idle_turn(stream, call, to.write())?);
    }
    if from.len() > TINY {
        let turn = ordering::order(stream, call, [to.write()])?;
        if plan.threads == 1 && turn.is_idle()? {
            // One thread stages no faster than the driver, and there is nothing else to wait for.
            return directly(turn, call, plain);
        }
    }
    if from.len() <= Size::Small.bytes() && upload_small(stream, call, to, from)? {
        return Ok(());
    }
    let Some(piece) = Piece::take(stream.device(), Size::Large) else {
        return directly(idle_turn(stream, call, to.write())?, call, plain);
    };
    let _no_capture_halfway = stream.queue().turn(call)?.into_borrow();
    let claims = from.chunks(plan.chunk).zip((0..).step_by(plan.chunk));
    share(stream, plan, piece, claims, |piece, team| {
        let chunks = std::iter::from_fn(|| team.claim());
        let places = (0..Size::Large.bytes()).step_by(plan.chunk);
        let mut in_flight = VecDeque::<Arc<Fence>>::new();
        for ((chunk, offset), place) in chunks.zip(places.clone().cycle()) {
            if in_flight.len() == places.len() {
                in_flight.pop_front().map_or(Ok(()), |oldest| oldest.wait(call))?;
            }
            let staged = piece.start().wrapping_add(place);
            // SAFETY: this part of the piece is ours, and its last copy has ended.
            unsafe { staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len()) };
            let queue = |turn: &mut Turn<'_>| {
                // SAFETY: the fence keeps the piece from reuse until the copy ends.
                unsafe { send(turn, to.part(offset, chunk.len()), staged) }?;
                piece.guard(stream, turn)
            };
            in_flight.push_back(
                team.one_at_a_time(|| ordering::enqueue(stream, call, [to.write()], queue))?,
            );
        }
        Ok(())
    })
}

/// False if no piece could be had.
fn upload_small(stream: &Stream, call: &'static str, to: Region<'_>, from: &[u8]) -> Result<bool> {
    let mut fresh = None;
    loop {
        let mut turn = ordering::order(stream, call, [to.write()])?;
        let attachment = turn.attachment();
        if attachment.is_none() {
            *attachment = fresh.take().map(|piece| Box::new(Current { piece, spent: 0 }) as _);
        }
        let current = attachment.as_mut().and_then(|current| current.downcast_mut::<Current>());
        if let Some(current) =
            current.filter(|current| current.spent + from.len() <= Size::Small.bytes())
        {
            let staged = current.piece.start().wrapping_add(current.spent);
            current.spent += from.len().next_multiple_of(64);
            turn.occupy(call, 1)?;
            // SAFETY: these bytes of the piece are used once, and the stream keeps the piece until
            // its work ends or a fence takes over.
            return unsafe {
                staged.copy_from_nonoverlapping(from.as_ptr(), from.len());
                send(&turn, to, staged).map(|()| true)
            };
        }
        // Dropping a piece may free it, which no turn may wait for.
        let full = turn.detach()?;
        drop(turn);
        if let Some((full, behind)) = full
            && let Ok(mut full) = full.downcast::<Current>()
        {
            full.piece.busy_until = Some(behind);
        }
        fresh = fresh.or_else(|| Piece::take(stream.device(), Size::Small));
        if fresh.is_none() {
            return Ok(false);
        }
    }
}
