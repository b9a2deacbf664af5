//! Copies of pinned buffers that run while the host goes on.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;

use super::{check_lengths, fetch, host_copy, send};
use crate::base::error::{Error, ErrorWith, Result};
use crate::base::wait::Completion;
use crate::memory::{PinnedBuffer, Region, View, ViewMut};
use crate::stream::{Event, Operation, Stream, submit, taints};
use crate::track::deferred::{When, defer};
use crate::track::taint::Taints;
use crate::track::{Access, Position, StreamGuard};

/// A copy in progress, which owns its [`PinnedBuffer`] and gives it back at the end.
///
/// [`wait`](Self::wait) for it, or `.await` it. If it is dropped the copy still runs, and the
/// buffer is released afterwards.
///
/// ```no_run
/// # async fn demo(device: &cuda_rt::Device, stream: &cuda_rt::Stream) -> cuda_rt::Result<()> {
/// let on_device = stream.upload(&[1u8, 2, 3])?;
/// let transfer = stream.download_async(cuda_rt::PinnedBuffer::zeros(device, 3)?, &on_device)?;
/// assert_eq!(*transfer.await?, [1, 2, 3]);
/// # Ok(()) }
/// ```
#[must_use = "wait for it or await it, to get the buffer back"]
pub struct Transfer<T> {
    /// `None` once given back.
    buffer: Option<PinnedBuffer<T>>,
    end: Event,
    position: Position,
    completion: Completion,
}

impl Stream {
    /// Starts copying a pinned buffer to the device, and returns at once.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lengths differ or both sides are
    /// host memory, [`Capture`](crate::ErrorKind::Capture) in a capture, and those of [queued
    /// work](crate::Error#errors-of-queued-work).
    #[doc(alias = "cuMemcpyHtoDAsync", alias = "cudaMemcpyAsync")]
    pub fn upload_async<'a, T: Pod>(
        &self,
        to: impl Into<ViewMut<'a, T>>,
        from: PinnedBuffer<T>,
    ) -> Result<Transfer<T>, ErrorWith<PinnedBuffer<T>>> {
        const CALL: &str = "Stream::upload_async";
        let (to, host) = (to.into(), from.start().cast());
        let lengths = check_lengths(CALL, to.len(), from.len());
        // SAFETY: the lengths match, and the transfer owns the buffer until the copy ends.
        self.transfer(CALL, lengths, from, to.region(), Access::Write, |guard| unsafe {
            send(guard, to.region(), host)
        })
    }

    /// Starts copying from the device into a pinned buffer, and returns at once.
    ///
    /// # Errors
    /// As for [`Stream::upload_async`].
    #[doc(alias = "cuMemcpyDtoHAsync", alias = "cudaMemcpyAsync")]
    pub fn download_async<'a, T: Pod>(
        &self,
        to: PinnedBuffer<T>,
        from: impl Into<View<'a, T>>,
    ) -> Result<Transfer<T>, ErrorWith<PinnedBuffer<T>>> {
        const CALL: &str = "Stream::download_async";
        let (from, host) = (from.into(), to.start().cast());
        let lengths = check_lengths(CALL, to.len(), from.len());
        // SAFETY: the lengths match, and the transfer owns the buffer until the copy ends.
        self.transfer(CALL, lengths, to, from.region(), Access::Read, |guard| unsafe {
            fetch(guard, host, from.region())
        })
    }

    fn transfer<T: Pod>(
        &self,
        call: &'static str,
        lengths: Result<()>,
        buffer: PinnedBuffer<T>,
        on_device: Region<'_>,
        access: Access,
        copy: impl FnOnce(&StreamGuard<'_>) -> Result<()>,
    ) -> Result<Transfer<T>, ErrorWith<PinnedBuffer<T>>> {
        let is_download = access == Access::Read;
        let on_device = if is_download { on_device.read() } else { on_device.write() };
        let advice = "copy into the graph's buffers before a replay, and out of them after it";
        let operation = Operation { instead_of_capture: Some(advice), ..host_copy(call) };
        let queue = |guard: &mut StreamGuard<'_>| {
            // See `via_device`.
            if on_device.resource.is_on_host() {
                let why = "both sides are host memory; map the `HostBuffer`, and copy the slice";
                return Err(Error::invalid(call, why));
            }
            guard.refuse_foreign_capture(call)?;
            if size_of_val(&*buffer) > 0 {
                copy(guard)?;
            }
            let taints = if is_download { taints::of(on_device) } else { Taints::default() };
            let end = |checkpoint| Event::with_taints(self.device(), checkpoint, taints);
            Ok((guard.position(), guard.checkpoint(call).map(end)))
        };
        match lengths.and_then(|()| submit(self, operation, [on_device], queue)) {
            Ok((position, Ok(end))) => Ok(Transfer {
                buffer: Some(buffer),
                completion: (&end).into_future(),
                end,
                position,
            }),
            Ok((position, Err(error))) if !error.is_fatal() => {
                release_after(position, buffer);
                Err(error.giving_back(None))
            }
            Ok((_, Err(error))) | Err(error) => Err(error.giving_back(Some(buffer))),
        }
    }
}

fn release_after<T>(position: Position, buffer: PinnedBuffer<T>) {
    // The device stays open until the job is queued, so that closing it waits for the job.
    let _device = buffer.device().clone();
    let memory = buffer.into_memory();
    defer(When::After(vec![position.into()]), move || drop(memory));
}

impl<T> Transfer<T> {
    /// The end of the copy: for its status, or a wait with a time limit.
    pub fn event(&self) -> &Event {
        &self.end
    }

    /// Blocks until the copy ends, and gives the buffer back.
    ///
    /// # Errors
    /// Those of [`Event::wait`]. Behind this thread's gate the buffer stays with the copy: to keep
    /// it, wait for [`event`](Self::event) first.
    pub fn wait(mut self) -> Result<PinnedBuffer<T>, ErrorWith<PinnedBuffer<T>>> {
        let outcome = self.end.wait();
        self.finish(outcome)
    }

    fn finish(
        &mut self,
        outcome: Result<()>,
    ) -> Result<PinnedBuffer<T>, ErrorWith<PinnedBuffer<T>>> {
        let buffer = self.buffer.take_if(|_| outcome.as_ref().err().is_none_or(Error::is_fatal));
        match (outcome, buffer) {
            (Ok(()), Some(buffer)) => Ok(buffer),
            (Ok(()), None) => {
                Err(Error::invalid("Transfer::poll", "polled after it ended").giving_back(None))
            }
            (Err(error), buffer) => Err(error.giving_back(buffer)),
        }
    }
}

impl<T> Unpin for Transfer<T> {}

impl<T> Future for Transfer<T> {
    type Output = Result<PinnedBuffer<T>, ErrorWith<PinnedBuffer<T>>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = ready!(Pin::new(&mut self.completion).poll(context));
        Poll::Ready(self.finish(outcome))
    }
}

impl<T> Drop for Transfer<T> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            release_after(self.position.clone(), buffer);
        }
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("buffer", &self.buffer).field("end", &self.end).finish()
    }
}

static_assertions::assert_impl_all!(Transfer<u8>: Send, Sync);
