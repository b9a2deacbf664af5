//! Giving memory back when it runs out.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Pool;
use crate::base::error::Result;
use crate::base::sync::{Mutex, Rank};
use crate::base::time::{LONG_PATIENCE, SHORT_PATIENCE};
use crate::device::Device;
use crate::track::blocker::{self, Scope};
use crate::track::deferred::{self, Collect};
use crate::track::{FINAL, Position, Timeline, live_queues, wait_past_holds};

const CALL: &str = "MemoryPool::trim";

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
    /// Makes [`reclaim`] wait for a stream, even if that is another device's.
    #[inline]
    pub(super) fn note_visitor(&self, stream: &Arc<Timeline>) {
        if stream.ordinal() != self.context.ordinal() {
            self.visitors.add(stream);
        }
    }
}

/// Gives back all that is freed, waiting for queued frees.
///
/// It waits for our own streams, since a wait for the whole device would break a foreign capture.
#[cold]
pub(super) fn reclaim(device: &Device, patience: Patience) -> Result<()> {
    let (pool, deadline) = (device.open_pool()?, Instant::now() + LONG_PATIENCE);
    // A deferred job frees into the cache, whose segment is then freed on a stream.
    for held_patience in [SHORT_PATIENCE, Duration::ZERO, Duration::ZERO] {
        pool.shrink_cache(0);
        let queues = live_queues(Some(device.ordinal()));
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
