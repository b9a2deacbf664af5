//! Sharing a large copy between threads.
//!
//! One thread cannot copy host memory as fast as the bus carries it. So each worker takes claims
//! off the slice, and passes them in chunks through a piece of its own, filling one part of the
//! piece while the device copies another.

use std::sync::{Arc, Mutex};

use super::staging::{Piece, Size, most_threads};
use crate::device::Fence;
use crate::error::Result;
use crate::process::lock;
use crate::stream::Stream;

/// Starting a thread pays for itself from this many bytes on.
const BYTES_PER_THREAD: usize = 2 << 20;
const SMALLEST_CHUNK: usize = 256 << 10;
const LARGEST_CHUNK: usize = Size::Large.bytes() / 2;

/// How one copy is cut up.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) threads: usize,
    /// Bytes in one call of the driver.
    pub(super) chunk: usize,
    /// Bytes that a worker takes at a time.
    pub(super) claim: usize,
}

impl Plan {
    pub(super) fn new(stream: &Stream, bytes: usize) -> Self {
        let wanted = bytes / BYTES_PER_THREAD;
        let threads = if wanted < 2 { 1 } else { wanted.min(most_threads(stream.device())) };
        let chunk = (bytes / threads / 8).next_power_of_two().clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        Self { threads, chunk, claim: chunk * 2 }
    }

    /// How many chunks fit in a piece.
    pub(super) fn depth(self) -> usize {
        Size::Large.bytes() / self.chunk
    }
}

/// The claims that no worker has taken, with their offsets. Emptied when one fails.
pub(super) struct Claims<I>(Mutex<Option<I>>);

impl<I: Iterator> Claims<I> {
    pub(super) fn next(&self) -> Option<I::Item> {
        lock(&self.0).as_mut()?.next()
    }
}

/// Runs `work` on this thread with `piece`, and on as many more as the plan wants and can be had.
pub(super) fn share<I: Iterator + Send>(
    stream: &Stream,
    plan: Plan,
    piece: Piece,
    claims: I,
    work: impl Fn(&mut Piece, &Claims<I>) -> Result<()> + Sync,
) -> Result<()> {
    let claims = Claims(Mutex::new(Some(claims)));
    let run = |mut piece| {
        let _current = stream.queue().context().enter("Staging")?;
        work(&mut piece, &claims).inspect_err(|_| *lock(&claims.0) = None)
    };
    if plan.threads == 1 {
        return run(piece);
    }
    let help = || Piece::take(stream.device(), Size::Large).map_or(Ok(()), run);
    std::thread::scope(|scope| {
        let start = || {
            std::thread::Builder::new().name("cuda-rt-copy".into()).spawn_scoped(scope, help).ok()
        };
        let helpers: Vec<_> = (1..plan.threads).map_while(|_| start()).collect();
        let join = |helper: std::thread::ScopedJoinHandle<'_, _>| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        helpers.into_iter().map(join).fold(run(piece), Result::and)
    })
}

/// The fences behind the chunks of one piece, by their place in it.
pub(super) type InFlight = [Option<Arc<Fence>>; Size::Large.bytes() / SMALLEST_CHUNK];
