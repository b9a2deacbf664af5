//! One part of the cache, under one lock. No FFI here.
//!
//! A program normally uses only the first shard, which packs its buffers best. A thread that keeps
//! finding that shard locked moves on to another.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::space::{Found, PageRun, Place, Space};
use crate::memory::heap::LastUse;
use crate::track::{Position, Stamp, Timeline};

pub(super) const SHARDS: usize = 16;

/// A collision adds this much to a thread's score, and a lock that was free takes 1 off.
const COLLISION: u32 = 8;
/// The score at which a thread moves.
const CROWDED: u32 = 8 * COLLISION;

/// How many shards threads have moved to, on any device. It goes on counting past [`SHARDS`].
static MOVES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HOME: Cell<usize> = const { Cell::new(0) };
    static SCORE: Cell<u32> = const { Cell::new(0) };
}

/// The shard that this thread allocates from.
#[inline]
pub(super) fn home() -> usize {
    HOME.get()
}

/// The shards from this number on have never been used.
pub(super) fn in_use() -> usize {
    SHARDS.min(1 + MOVES.load(Relaxed))
}

/// Notes whether this thread found its home shard locked.
#[inline]
pub(super) fn note_lock(has_collided: bool) {
    let score = if has_collided { SCORE.get() + COLLISION } else { SCORE.get().saturating_sub(1) };
    SCORE.set(score % CROWDED);
    if score >= CROWDED {
        HOME.set((MOVES.fetch_add(1, Relaxed) + 1) % SHARDS);
    }
}

/// A stream that has free blocks which it may still be using.
struct Owner {
    /// The latest of their last uses.
    last_use: Position,
    /// It has no block with a stamp up to this.
    settled: Stamp,
    /// The stamp of `last_use` at the last tick.
    at_last_tick: Stamp,
}

pub(super) struct Shard {
    pub(super) space: Space,
    /// By their timelines' ids.
    owners: FxHashMap<u64, Owner>,
    /// The number of owners at which those of ended work are next looked for.
    prune_at: usize,
    /// The index at which [`Self::next_last_uses`] goes on.
    next_owner: usize,
    /// The fewest free bytes since the last tick.
    least_free: usize,
    /// A buffer has come or gone since the last tick.
    is_busy: bool,
}

/// What a shard has seen since the last tick.
pub(super) struct Activity {
    pub(super) least_free: usize,
    pub(super) is_busy: bool,
}

impl Shard {
    pub(super) fn new() -> Self {
        Self {
            space: Space::new(),
            owners: FxHashMap::default(),
            prune_at: 0,
            next_owner: 0,
            least_free: 0,
            is_busy: false,
        }
    }

    #[inline]
    pub(super) fn take(&mut self, stream: &Timeline, bytes: usize) -> Option<Found> {
        let found = self.space.take(stream.id(), bytes)?;
        self.note_taken();
        Some(found)
    }

    #[inline]
    pub(super) fn note_taken(&mut self) {
        self.least_free = self.least_free.min(self.space.free_bytes());
        self.is_busy = true;
    }

    /// Takes back memory whose uses all end at `stamp` of `stream`.
    #[inline]
    pub(super) fn put(&mut self, place: Place, stream: &Arc<Timeline>, stamp: Stamp) {
        self.is_busy = true;
        if stream.progress().completed() >= stamp {
            return self.space.free_unused(place, stream.id());
        }
        let owner = self.owners.entry(stream.id()).or_insert_with(|| Owner {
            last_use: Position { timeline: stream.clone(), stamp },
            settled: 0,
            at_last_tick: 0,
        });
        owner.last_use.stamp = owner.last_use.stamp.max(stamp);
        self.space.free(place, LastUse { owner: stream.id(), stamp });
    }

    /// Whether the owners have doubled in number since the last [`Self::settle`].
    #[inline]
    pub(super) fn has_many_owners(&self) -> bool {
        self.owners.len() > self.prune_at + 64
    }

    /// Lets every stream have the blocks whose last use the host has seen end. Returns the timelines
    /// that have none left, which the caller drops once it has unlocked the shard.
    #[must_use]
    pub(super) fn settle(&mut self) -> Vec<Arc<Timeline>> {
        let mut forgotten = Vec::new();
        self.owners.retain(|&id, owner| {
            let stamp = owner.last_use.timeline.progress().completed();
            let has_moved = std::mem::replace(&mut owner.settled, stamp) < stamp;
            let has_none = has_moved && self.space.settle(LastUse { owner: id, stamp });
            if has_none {
                forgotten.push(owner.last_use.timeline.clone());
            }
            !has_none
        });
        self.prune_at = 2 * self.owners.len();
        forgotten
    }

    /// The last uses of up to `most` owners. The next call goes on with others.
    pub(super) fn next_last_uses(&mut self, most: usize) -> Vec<Position> {
        let count = self.owners.len();
        let start = self.next_owner % count.max(1);
        self.next_owner = start + most.min(count);
        let owners = self.owners.values().cycle().skip(start).take(most.min(count));
        owners.map(|owner| owner.last_use.clone()).collect()
    }

    /// The owners that have freed a block after new work, since the last call.
    pub(super) fn take_active_owners(&mut self) -> Vec<u64> {
        let mut active = Vec::new();
        for (&id, owner) in &mut self.owners {
            let stamp = owner.last_use.stamp;
            if std::mem::replace(&mut owner.at_last_tick, stamp) < stamp {
                active.push(id);
            }
        }
        active
    }

    /// Takes out an owner's free pages until they come to `bytes`, with the end of their last uses.
    pub(super) fn take_pages_of(
        &mut self,
        owner: u64,
        bytes: usize,
    ) -> Option<(Position, Vec<PageRun>)> {
        let last_use = self.owners.get(&owner)?.last_use.clone();
        Some((last_use, self.space.take_free_pages(owner, bytes)))
    }

    /// Starts a new tick.
    pub(super) fn take_activity(&mut self) -> Activity {
        let free = self.space.free_bytes();
        let least_free = std::mem::replace(&mut self.least_free, free).min(free);
        Activity { least_free, is_busy: std::mem::take(&mut self.is_busy) }
    }
}
