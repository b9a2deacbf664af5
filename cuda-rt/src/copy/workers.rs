//! Sharing a large copy between threads.
//!
//! One thread cannot copy host memory as fast as the bus carries it. So each worker takes portions
//! of the slice, and passes them in chunks through a staging buffer of its own, filling one part of
//! that while the device copies another.

use std::sync::{Mutex, TryLockError};
use std::time::{Duration, Instant};

use super::host_copy;
use super::staging::{MOST_BYTES, StagingBuffer, most_threads};
use super::thread_pool::with_helpers;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::process::lock;
use crate::device::Use;
use crate::stream::{Operation, Stream, submit, submit_unlocked};
use crate::track::{Position, StreamGuard};

/// Waking a thread pays for itself from this many bytes on.
const BYTES_PER_THREAD: usize = 1 << 20;
const SMALLEST_CHUNK: usize = 512 << 10;
const LARGEST_CHUNK: usize = MOST_BYTES / 2;
/// How long a worker stays awake for its turn to queue a chunk.
const SPIN: Duration = Duration::from_micros(200);

/// How one copy is cut up.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) threads: usize,
    /// Bytes in one call of the driver.
    pub(super) chunk: usize,
    /// Bytes that a worker of a download takes at a time.
    pub(super) portion: usize,
}

impl Plan {
    pub(super) fn new(stream: &Stream, bytes: usize) -> Self {
        let wanted = bytes / BYTES_PER_THREAD;
        let threads = if wanted < 2 { 1 } else { wanted.min(most_threads(stream.device())) };
        let chunk = (bytes / threads / 2).next_power_of_two().clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        // Two threads that fault on one huge page would each clear it.
        let portion = if bytes / threads >= 4 * LARGEST_CHUNK { 2 * LARGEST_CHUNK } else { chunk };
        Self { threads, chunk, portion }
    }
}

/// What the workers of one copy share.
pub(super) struct SharedCopy<'a, I> {
    stream: &'a Stream,
    call: &'static str,
    /// All that the copy uses. Each chunk declares this, and so repeats one grant.
    on_device: Use<'a>,
    /// The portions that no worker has taken, with their offsets. Emptied when one fails.
    portions: Mutex<Option<I>>,
    queueing: Mutex<()>,
}

impl<'a, I: Iterator + Send> SharedCopy<'a, I> {
    pub(super) fn new(
        stream: &'a Stream,
        call: &'static str,
        on_device: Use<'a>,
        portions: I,
    ) -> Self {
        Self {
            stream,
            call,
            on_device,
            portions: Mutex::new(Some(portions)),
            queueing: Mutex::new(()),
        }
    }

    pub(super) fn next_portion(&self) -> Option<I::Item> {
        lock(&self.portions).as_mut()?.next()
    }

    /// Queues the copy of one chunk through `buffer`, and returns its end.
    pub(super) fn queue(
        &self,
        buffer: &mut StagingBuffer,
        copy: impl FnOnce(&StreamGuard<'_>) -> Result<()>,
    ) -> Result<Position> {
        // Waking from a sleep on the stream's lock takes longer than copying a chunk.
        let start = Instant::now();
        let _queueing = loop {
            match self.queueing.try_lock() {
                Err(TryLockError::WouldBlock) if start.elapsed() < SPIN => std::thread::yield_now(),
                Ok(held) => break held,
                Err(_) => break lock(&self.queueing),
            }
        };
        let operation = Operation { is_awaited: true, ..host_copy(self.call) };
        submit(self.stream, operation, [self.on_device], |guard| {
            buffer.keep_for(guard, self.call)?;
            copy(guard)?;
            Ok(guard.checkpoint(self.call)?.position)
        })
    }

    /// Waits for a chunk. It sleeps, since another thread may have queued long work before it.
    pub(super) fn wait(&self, chunk_end: &Position) -> Result<()> {
        chunk_end.poll(self.call, |_| false).map(drop)
    }

    /// Runs `work` on this thread with `buffer`, and on as many more as `plan` wants and can be had.
    pub(super) fn run(
        &self,
        plan: Plan,
        buffer: StagingBuffer,
        work: impl Fn(&mut StagingBuffer) -> Result<()> + Sync,
    ) -> Result<()> {
        let _no_capture_halfway = submit_unlocked(self.stream, Operation::marker(self.call), [])?;
        let run = |mut buffer| {
            let _current = self.stream.device().context().enter(self.call)?;
            work(&mut buffer).inspect_err(|_| *lock(&self.portions) = None)
        };
        if plan.threads == 1 {
            return run(buffer);
        }
        // `None` stands for a helper that has not ended well.
        let outcomes = Mutex::new(Vec::new());
        let help = || {
            let place = {
                let mut outcomes = lock(&outcomes);
                outcomes.push(None);
                outcomes.len() - 1
            };
            let outcome = StagingBuffer::take(self.stream.device(), MOST_BYTES).map_or(Ok(()), run);
            lock(&outcomes)[place] = Some(outcome);
        };
        let own = with_helpers(plan.threads - 1, &help, || run(buffer));
        let panicked = || Err(Error::new(ErrorKind::Other, "Staging", "a copy thread panicked"));
        lock(&outcomes)
            .drain(..)
            .map(|outcome| outcome.unwrap_or_else(panicked))
            .fold(own, Result::and)
    }
}
