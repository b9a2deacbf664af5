//! Giving memory back when it runs out.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Pool;
use crate::cleanup::blocker::{self, Scope};
use crate::cleanup::deferred::{self, Collect};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::{Position, Timeline, wait_past_holds};
use crate::sync::{Mutex, Rank};
use crate::track::FINAL;

const CALL: &str = "MemoryPool::trim";
/// Beside a blocker, how long to wait for work that is not known to wait for the host. It still may,
/// if it shares a hardware queue with such work.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to wait for a callback, a signal or another thread's gate, which may never pass.
const PATIENCE_WHEN_HELD: Duration = Duration::from_millis(200);

/// Whether [`reclaim`] waits while there is a blocker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    None,
    Limited,
}

/// Other devices' streams that were the last to use some of a pool's memory, by their ids.
pub(super) struct Visitors(Mutex<FxHashMap<u64, Weak<Timeline>>>);

impl Visitors {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, FxHashMap::default()))
    }

    #[cold]
    fn add(&self, stream: &Arc<Timeline>) {
        let mut all = self.0.lock();
        if all.insert(stream.id(), Arc::downgrade(stream)).is_none() {
            all.retain(|_, stream| stream.strong_count() > 0);
        }
    }

    /// Another device's failure is left for its own calls to report.
    fn tails(&self) -> Vec<Position> {
        let all: Vec<_> = self.0.lock().values().filter_map(Weak::upgrade).collect();
        let tail = |timeline: Arc<Timeline>| match timeline.queue() {
            Some(queue) => queue.tail(CALL).ok(),
            None => Some(Position { timeline, stamp: FINAL }),
        };
        all.into_iter().filter_map(tail).collect()
    }
}

impl Pool {
    /// Makes [`give_back`] wait for a stream, even if that is another device's.
    #[inline]
    pub(super) fn note_visitor(&self, stream: &Arc<Timeline>) {
        if stream.ordinal() != self.context.ordinal() {
            self.visitors.add(stream);
        }
    }
}

/// Runs `allocate`, and if memory runs out, once more after giving back all that can be. `bytes` is
/// for the error, and 0 if only the driver knows.
#[inline]
pub(crate) fn with_reclaim<T>(
    device: &Device,
    bytes: usize,
    mut allocate: impl FnMut() -> Result<T>,
) -> Result<T> {
    match allocate() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => give_back(device)?,
        result => return result,
    }
    allocate().map_err(|error| explain(error, device, bytes))
}

/// Gives back all that can be, after a call has run out of memory. No lock may be held.
#[cold]
pub(crate) fn give_back(device: &Device) -> Result<()> {
    reclaim(device, Patience::Limited)
}

#[cold]
fn explain(error: Error, device: &Device, bytes: usize) -> Error {
    let memory = device.memory().ok().filter(|_| error.kind() == ErrorKind::OutOfMemory);
    let Some((free, total)) = memory.map(|it| (it.free, it.total)) else { return error };
    match bytes {
        0 => error.with_detail(format_args!("{free} of {total} bytes are free")),
        _ => {
            error.with_detail(format_args!("asked for {bytes} bytes, with {free} of {total} free"))
        }
    }
}

/// Gives back all that is freed, waiting for queued frees.
///
/// It waits for our own streams, since a wait for the whole device would break a foreign capture.
#[cold]
pub(super) fn reclaim(device: &Device, patience: Patience) -> Result<()> {
    let (pool, deadline) = (device.open_pool()?, Instant::now() + PATIENCE);
    // A deferred job frees into the cache, whose segment is then freed on a stream.
    for held_patience in [PATIENCE_WHEN_HELD, Duration::ZERO, Duration::ZERO] {
        pool.shrink_cache(0);
        let queues = device.context().streams().all();
        let tails: Vec<_> = queues.iter().map(|queue| queue.tail(CALL)).collect::<Result<_>>()?;
        // A blocker that is raised from now on stands behind these.
        if blocker::is_clear(Scope::Device(device.ordinal())) {
            tails.iter().try_for_each(|tail| tail.wait(CALL))?;
        } else if patience == Patience::Limited {
            wait_past_holds(CALL, tails, deadline, held_patience);
        }
        if patience == Patience::Limited {
            wait_past_holds(CALL, pool.visitors.tails(), deadline, held_patience);
        }
        deferred::collect(Collect::All);
    }
    let _current = device.context().enter(CALL)?;
    pool.queued_frees.observe();
    pool.trim_to(0)
}
