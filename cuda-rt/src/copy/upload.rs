//! Copies from ordinary slices.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bytemuck::Pod;
use cuda_sys::driver::CUresult;

use super::staging::{MOST_BYTES, StagingBuffer, most_threads};
use super::thread_pool::with_helpers;
use super::workers::{Plan, SharedCopy};
use super::{check_lengths, host_copy, send, uncached, unstaged, wait_for_turn};
use crate::base::error::Result;
use crate::base::process::Raw;
use crate::device::check_reach;
use crate::memory::{DeviceBuffer, Region, ViewMut};
use crate::stream::{Operation, Stream, capture, submit, submit_unlocked};
use crate::track::StreamGuard;
use crate::track::blocker::{self, Scope};

/// The driver function that may be given the user's slice.
const SEND: &str = "cuMemcpyHtoDAsync_v2";
/// Up to this size, staging is as fast as the driver's own call even on an idle stream.
const TINY: usize = 64 << 10;
/// In [`upload_while_staging`], the bytes that a thread stages at a time, and the fewest in one copy.
const PART: usize = 64 << 10;
const FEWEST_SENT: usize = 256 << 10;

impl Stream {
    /// A new buffer with a copy of `from`. See [`Stream::upload_into`].
    ///
    /// # Errors
    /// Those of [`Stream::alloc`] and [`Stream::upload_into`].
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
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lengths differ,
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) if it must wait behind a gate of this
    /// thread, and those of [queued work](crate::Error#errors-of-queued-work).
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
    match try_upload(stream, call, to, from) {
        Err(error) if error.is(CUresult::CUDA_ERROR_INVALID_VALUE) && error.call() == SEND => {
            unstaged::copy_in_parts(from.len(), |offset, part| {
                part.copy_from_slice(&from[offset..][..part.len()]);
                try_upload(stream, call, to.part(offset, part.len()), part)
            })
        }
        outcome => outcome,
    }
}

/// Like [`upload`], but the driver may refuse `from`.
fn try_upload(stream: &Stream, call: &'static str, to: Region<'_>, from: &[u8]) -> Result<()> {
    if from.is_empty() {
        return Ok(());
    }
    if to.resource.is_on_host() {
        // See `via_device`.
        return super::on_device::copy(stream, call, to, stream.upload(from)?.view().region());
    }
    let device = stream.device();
    let _current = device.context().enter(call)?;
    if capture::is_active() {
        check_reach(call, device, &to.resource.device)?;
        capture::admit(stream, call)?;
        let constant = capture::eagerly(device, |internal| internal.upload(from))?;
        return super::on_device::copy(stream, call, to, constant.view().region());
    }
    let is_large = from.len() > MOST_BYTES;
    if is_large {
        // Its workers cannot see this thread's gates.
        wait_for_turn(stream, call, to.write())?;
    }
    // SAFETY: the calls of `unstaged` return only when the copy has ended.
    let straight = |guard: &StreamGuard<'_>| unsafe { send(guard, to, from.as_ptr()) };
    let plan = Plan::new(stream, from.len());
    // Even an idle stream can stall while another is held, if they share a hardware queue.
    let is_clear = from.len() > TINY && blocker::is_clear(Scope::Device(device.ordinal()));
    // One thread stages no faster than the driver.
    if is_clear && plan.threads == 1 && unstaged::copy_if_idle(stream, call, to.write(), &straight)?
    {
        return Ok(());
    }
    match StagingBuffer::take(device, from.len().min(MOST_BYTES)) {
        Some(buffer) if is_large => upload_in_chunks(stream, call, plan, buffer, to, from),
        // Behind a gate it stays one entry of the queue.
        Some(buffer) if is_clear && plan.threads > 1 => {
            upload_while_staging(stream, call, buffer, to, from)
        }
        Some(buffer) => upload_at_once(stream, call, buffer, to, from),
        None => unstaged::copy(stream, call, to.write(), &straight),
    }
}

/// `buffer` is as long as `from`.
fn upload_at_once(
    stream: &Stream,
    call: &'static str,
    mut buffer: StagingBuffer,
    to: Region<'_>,
    from: &[u8],
) -> Result<()> {
    // SAFETY: the buffer has room for the slice, and nothing else uses it.
    unsafe { buffer.start().copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    submit(stream, Operation { wants_checkpoint: true, ..host_copy(call) }, [to.write()], |guard| {
        buffer.keep_for(guard, call)?;
        // SAFETY: the buffer is kept until the copy ends.
        unsafe { send(guard, to, buffer.start()) }
    })
}

/// Like [`upload_at_once`], with several threads that stage parts, while this one also sends those
/// that are ready. It never waits for the device.
fn upload_while_staging(
    stream: &Stream,
    call: &'static str,
    mut buffer: StagingBuffer,
    to: Region<'_>,
    from: &[u8],
) -> Result<()> {
    let _no_capture_halfway = submit_unlocked(stream, Operation::marker(call), [])?;
    // Each helper takes long to wake, so many are asked.
    let threads = most_threads(stream.device()).min(from.len() / FEWEST_SENT);
    let (start, next) = (Raw::new(buffer.start()), AtomicUsize::new(0));
    let is_staged = Vec::from_iter(from.chunks(PART).map(|_| AtomicBool::new(false)));
    let stage_one = || {
        let at = next.fetch_add(1, Relaxed);
        let Some(part) = from.chunks(PART).nth(at) else { return false };
        // SAFETY: the buffer is aligned and has room, and only this thread has taken this part of it.
        unsafe { uncached::copy(start.get().add(at * PART), part) };
        is_staged[at].store(true, Release);
        true
    };
    with_helpers(threads - 1, &|| while stage_one() {}, || {
        let mut sent = 0;
        while sent < from.len() {
            if !stage_one() {
                std::thread::yield_now();
            }
            let ready = is_staged.iter().take_while(|is| is.load(Acquire)).count();
            let end = from.len().min(ready * PART);
            let is_last = end == from.len();
            if is_last || end - sent >= FEWEST_SENT {
                let operation = Operation { wants_checkpoint: is_last, ..host_copy(call) };
                submit(stream, operation, [to.write()], |guard| {
                    buffer.keep_for(guard, call)?;
                    // SAFETY: these bytes are staged, and the buffer is kept until the copy ends.
                    unsafe { send(guard, to.part(sent, end - sent), start.get().add(sent)) }
                })?;
                sent = end;
            }
        }
        Ok(())
    })
}

/// `buffer` has [`MOST_BYTES`].
fn upload_in_chunks(
    stream: &Stream,
    call: &'static str,
    plan: Plan,
    buffer: StagingBuffer,
    to: Region<'_>,
    from: &[u8],
) -> Result<()> {
    let copy = SharedCopy::new(
        stream,
        call,
        to.write(),
        from.chunks(plan.chunk).zip((0..).step_by(plan.chunk)),
    );
    copy.run(plan, buffer, |buffer| {
        let chunks = std::iter::from_fn(|| copy.next_portion());
        let places = (0..MOST_BYTES).step_by(plan.chunk);
        let mut in_flight = VecDeque::new();
        for ((chunk, offset), place) in chunks.zip(places.clone().cycle()) {
            if in_flight.len() == places.len() {
                in_flight.pop_front().map_or(Ok(()), |oldest| copy.wait(&oldest))?;
            }
            let staged = buffer.start().wrapping_add(place);
            // SAFETY: this part of the buffer is ours, and its last copy has ended.
            unsafe { staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len()) };
            // SAFETY: the buffer is kept until the copy ends.
            let send = |guard: &StreamGuard<'_>| unsafe {
                send(guard, to.part(offset, chunk.len()), staged)
            };
            in_flight.push_back(copy.queue(buffer, send)?);
        }
        Ok(())
    })
}
