//! Copies into ordinary slices.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use bytemuck::Pod;

use super::staging::{Piece, Size};
use super::workers::{Plan, share};
use super::{check_lengths, directly, fetch, idle_turn};
use crate::device::chores;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Region, View, advise_huge_pages, check_reach};
use crate::ordering;
use crate::stream::{Stream, Turn, capture};

impl Stream {
    /// Copies elements into a new `Vec`, after the stream's earlier work, and waits for them.
    #[doc(alias = "clone_dtoh")]
    pub fn download<'a, T: Pod>(&self, from: impl Into<View<'a, T>>) -> Result<Vec<T>> {
        const CALL: &str = "Stream::download";
        let from = from.into();
        let bytes = from.region().bytes;
        let mut to = Vec::<T>::new();
        to.try_reserve_exact(from.len()).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, CALL, format!("no host memory for {bytes} bytes"))
        })?;
        advise_huge_pages(to.as_mut_ptr().cast(), bytes);
        // SAFETY: the capacity covers these bytes. Once all are written they are valid elements.
        unsafe {
            download(
                self,
                CALL,
                std::slice::from_raw_parts_mut(to.as_mut_ptr().cast(), bytes),
                from.region(),
            )?;
            to.set_len(from.len());
        }
        Ok(to)
    }

    /// Copies elements into a slice, after the stream's earlier work, and waits for them.
    #[doc(alias = "cuMemcpyDtoH", alias = "cudaMemcpy", alias = "memcpy_dtoh")]
    pub fn download_into<'a, T: Pod>(
        &self,
        to: &mut [T],
        from: impl Into<View<'a, T>>,
    ) -> Result<()> {
        const CALL: &str = "Stream::download_into";
        let from = from.into();
        check_lengths(CALL, to.len(), from.len())?;
        // SAFETY: `download` writes only initialised bytes, and any bytes are valid elements.
        let to = unsafe { std::slice::from_raw_parts_mut(to.as_mut_ptr().cast(), size_of_val(to)) };
        download(self, CALL, to, from.region())
    }
}

/// `to` and `from` have the same length.
fn download(
    stream: &Stream,
    call: &'static str,
    to: &mut [MaybeUninit<u8>],
    from: Region<'_>,
) -> Result<()> {
    capture::refuse(call, "return the buffer from the closure, and download it after a replay")?;
    if to.is_empty() {
        return Ok(());
    }
    check_reach(call, stream.device(), &from.resource.device)?;
    let _current = stream.queue().context().enter(call)?;
    let size = if to.len() <= Size::Small.bytes() { Size::Small } else { Size::Large };
    let plan = Plan::new(stream, to.len());
    // Past the processor's cache, one thread stages more slowly than the driver.
    let staged = plan.threads > 1 || to.len() <= Size::Large.bytes() / 2;
    let piece = staged.then(|| Piece::take(stream.device(), size)).flatten();
    // Workers would spin while they wait for earlier work.
    let turn = if piece.is_none() || plan.threads > 1 {
        idle_turn(stream, call, from.read())?
    } else {
        ordering::order(stream, call, [from.read()])?
    };
    match piece {
        Some(piece) if size == Size::Large => {
            turn.holds().check(call)?;
            let _no_capture_halfway = turn.into_borrow();
            download_large(stream, call, plan, piece, to, from)?;
        }
        piece => {
            let target = piece.as_ref().map_or(to.as_mut_ptr().cast(), Piece::start);
            // SAFETY: `directly` returns only when the copy has ended.
            directly(turn, call, |turn: &Turn<'_>| unsafe { fetch(turn, target, from) })?;
            if piece.is_some() {
                // SAFETY: the piece holds that many bytes, and the device is done with it.
                unsafe { to.as_mut_ptr().copy_from_nonoverlapping(target.cast(), to.len()) };
            }
        }
    }
    chores::run();
    Ok(())
}

fn download_large(
    stream: &Stream,
    call: &'static str,
    plan: Plan,
    piece: Piece,
    to: &mut [MaybeUninit<u8>],
    from: Region<'_>,
) -> Result<()> {
    let claims = to.chunks_mut(plan.claim).zip((0..).step_by(plan.claim));
    share(stream, plan, piece, claims, |piece, team| {
        let chunks = std::iter::from_fn(|| team.claim()).flat_map(|(claim, start)| {
            claim.chunks_mut(plan.chunk).zip((start..).step_by(plan.chunk))
        });
        // Two chunks are on their way, each through its own half of the piece.
        let mut chunks = chunks.zip([0, plan.chunk].into_iter().cycle());
        let mut in_flight = VecDeque::with_capacity(2);
        loop {
            for ((chunk, offset), half) in chunks.by_ref().take(2 - in_flight.len()) {
                let staged = piece.start().wrapping_add(half);
                let queue = |turn: &mut Turn<'_>| {
                    // SAFETY: this half has been read out, and the fence keeps the piece from reuse.
                    unsafe { fetch(turn, staged, from.part(offset, chunk.len())) }?;
                    piece.guard(stream, turn)
                };
                let fence =
                    team.one_at_a_time(|| ordering::enqueue(stream, call, [from.read()], queue))?;
                in_flight.push_back((chunk, staged, fence));
            }
            let Some((chunk, staged, fence)) = in_flight.pop_front() else {
                piece.busy_until = None;
                return Ok(());
            };
            fence.wait(call)?;
            // SAFETY: the device has written that many bytes there.
            unsafe { chunk.as_mut_ptr().copy_from_nonoverlapping(staged.cast(), chunk.len()) };
        }
    })
}
