//! Sharing a large copy between threads.
//!
//! One thread cannot copy host memory as fast as the bus carries it. So each worker takes claims
//! off the slice, and passes them in chunks through a piece of its own, filling one part of the
//! piece while the device copies another.

use std::sync::{Mutex, TryLockError};

use super::crew::with_helpers;
use super::staging::{Piece, Size, most_threads};
use crate::error::{Error, ErrorKind, Result};
use crate::process::lock;
use crate::stream::Stream;

/// Waking a thread pays for itself from this many bytes on.
const BYTES_PER_THREAD: usize = 1 << 20;
const SMALLEST_CHUNK: usize = 512 << 10;
const LARGEST_CHUNK: usize = Size::Large.bytes() / 2;

/// How one copy is cut up.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) threads: usize,
    /// Bytes in one call of the driver.
    pub(super) chunk: usize,
    /// Bytes that a worker of a download takes at a time.
    pub(super) claim: usize,
}

impl Plan {
    pub(super) fn new(stream: &Stream, bytes: usize) -> Self {
        let wanted = bytes / BYTES_PER_THREAD;
        let threads = if wanted < 2 { 1 } else { wanted.min(most_threads(stream.device())) };
        let chunk = (bytes / threads / 2).next_power_of_two().clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        // Two threads that fault on one huge page would each clear it.
        let claim = if bytes / threads >= 4 * LARGEST_CHUNK { 2 * LARGEST_CHUNK } else { chunk };
        Self { threads, chunk, claim }
    }
}

/// What the workers of one copy share.
pub(super) struct Team<I> {
    /// The claims that no worker has taken, with their offsets. Emptied when one fails.
    claims: Mutex<Option<I>>,
    queueing: Mutex<()>,
}

impl<I: Iterator> Team<I> {
    pub(super) fn claim(&self) -> Option<I::Item> {
        lock(&self.claims).as_mut()?.next()
    }

    /// Lets one worker at a time queue a chunk. The others stay awake, since waking from a sleep on
    /// the stream's lock takes longer than copying a chunk.
    pub(super) fn one_at_a_time<T>(&self, queue: impl FnOnce() -> T) -> T {
        loop {
            match self.queueing.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::yield_now(),
                _held => return queue(),
            }
        }
    }
}

/// Runs `work` on this thread with `piece`, and on as many more as the plan wants and can be had.
pub(super) fn share<I: Iterator + Send>(
    stream: &Stream,
    plan: Plan,
    piece: Piece,
    claims: I,
    work: impl Fn(&mut Piece, &Team<I>) -> Result<()> + Sync,
) -> Result<()> {
    let team = Team { claims: Mutex::new(Some(claims)), queueing: Mutex::new(()) };
    let run = |mut piece| {
        let _current = stream.queue().context().enter("Staging")?;
        work(&mut piece, &team).inspect_err(|_| *lock(&team.claims) = None)
    };
    if plan.threads == 1 {
        return run(piece);
    }
    // `None` stands for a helper that has not ended well.
    let outcomes = Mutex::new(Vec::new());
    let help = || {
        let place = {
            let mut outcomes = lock(&outcomes);
            outcomes.push(None);
            outcomes.len() - 1
        };
        let outcome = Piece::take(stream.device(), Size::Large).map_or(Ok(()), run);
        lock(&outcomes)[place] = Some(outcome);
    };
    let own = with_helpers(plan.threads - 1, &help, || run(piece));
    let panicked = || Err(Error::new(ErrorKind::Other, "Staging", "a copy thread panicked"));
    lock(&outcomes).drain(..).map(|outcome| outcome.unwrap_or_else(panicked)).fold(own, Result::and)
}
