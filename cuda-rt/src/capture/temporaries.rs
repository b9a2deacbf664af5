//! Buffers that are allocated in a capture, and their places in the graph's arena.
//!
//! The memory of a dropped one goes to the stream that used it last, and to another stream once that
//! follows the use anyway. So reuse adds no edge, and branches stay independent.

use std::sync::{Arc, Weak};

use cuda_sys::driver::CUdeviceptr;

use super::streams::Streams;
use super::uses::{Uses, When};
use crate::device::Device;
use crate::memory::arena::{Arena, Chunk};
use crate::memory::heap::{BlockId, Heap, LastUse};
use crate::stream::Position;
use crate::sync::{Mutex, Rank};
use crate::track::{Backing, Dependency, Resource, Stamp};

/// The numbers of temporaries that have been dropped, on any thread.
type Drops = Arc<Mutex<Vec<usize>>>;

/// What a temporary holds in place of memory of its own.
pub(crate) struct Part {
    /// None in a pool, where only graphs use the memory, and those keep it.
    chunks: Vec<Arc<Resource>>,
    /// The allocation of its chunk, which that knows of already.
    made: Option<Position>,
    /// Tells the capture of the drop, with the temporary's number.
    dropped: (Drops, usize),
}

impl Part {
    /// Makes the chunks outlive the real work that has used a dropped temporary.
    pub(crate) fn release(self, last_uses: Vec<Dependency>) {
        let is_allocation = |last: &Dependency| {
            let is_it = |made: &Position| {
                Arc::ptr_eq(&made.timeline, &last.timeline) && made.stamp >= last.stamp
            };
            !last.to_tail && self.made.as_ref().is_some_and(is_it)
        };
        let mut is_idle = true;
        for last in last_uses.iter().filter(|last| !last.is_over() && !is_allocation(last)) {
            is_idle = false;
            for chunk in &self.chunks {
                if last.to_tail {
                    chunk.usage.set_foreign();
                }
                chunk.usage.add_unordered(&last.timeline, last.stamp);
            }
        }
        // Real work on the next temporary in these bytes would not follow that work.
        if is_idle {
            self.dropped.0.lock().push(self.dropped.1);
        }
    }
}

struct Temporary {
    resource: Weak<Resource>,
    address: CUdeviceptr,
    block: BlockId,
    /// Its place in [`Uses`].
    entry: usize,
    /// See [`Uses::switches`].
    made_at: u64,
}

pub(super) struct Temporaries {
    pub(super) arena: Arc<Arena>,
    /// Other graphs use the arena too.
    pub(super) is_shared: bool,
    /// Those of the arena that `heap` has, sorted by address.
    chunks: Vec<Chunk>,
    /// Its owners are members, counted from 1, and its stamps are their operations.
    heap: Heap,
    all: Vec<Temporary>,
    drops: Drops,
    /// Dropped after uses on several streams, none of which is known to follow the others.
    spread: Vec<usize>,
    /// Dropped in a conditional body but made outside it, so that a loop's next round may read them.
    held: Vec<usize>,
    /// The value of [`Uses::switches`] that the heap's stamps belong to.
    switches: u64,
}

fn last_use(When { member, operation }: When) -> LastUse {
    LastUse { owner: member as u64 + 1, stamp: operation as Stamp }
}

impl Temporaries {
    pub(super) fn new(device: &Device, pool: Option<&Arc<Arena>>) -> Self {
        Self {
            arena: pool.cloned().unwrap_or_else(|| Arc::new(Arena::new(device))),
            is_shared: pool.is_some(),
            chunks: Vec::new(),
            heap: Heap::default(),
            all: Vec::new(),
            drops: Arc::new(Mutex::new(Rank::Leaf, Vec::new())),
            spread: Vec::new(),
            held: Vec::new(),
            switches: 0,
        }
    }

    pub(super) fn chunks(&self) -> impl ExactSizeIterator<Item = &Arc<Resource>> {
        self.chunks.iter().map(|chunk| &chunk.resource)
    }

    /// How many bytes a member may have just before `address`.
    pub(super) fn room_at(&self, address: CUdeviceptr, member: usize) -> usize {
        self.heap.room_at_end(address, last_use(When { member, operation: 0 }).owner)
    }

    pub(super) fn add_chunks(&mut self, chunks: Vec<Chunk>, member: usize) {
        let owner = last_use(When { member, operation: 0 }).owner;
        for chunk in chunks {
            let (address, bytes) = (chunk.address, chunk.resource.bytes);
            if chunk.continues {
                self.heap.extend(address, bytes, owner);
            } else {
                self.heap.add_segment(address, bytes, LastUse::NONE);
            }
            self.chunks.insert(self.chunks.partition_point(|it| it.address < address), chunk);
        }
    }

    /// A new temporary for a member of `streams`, unless the arena has to grow first.
    pub(super) fn take(
        &mut self,
        uses: &mut Uses,
        streams: &Streams,
        member: usize,
        bytes: usize,
    ) -> Option<(Arc<Resource>, CUdeviceptr)> {
        self.collect_drops(uses, streams);
        let owner = last_use(When { member, operation: 0 }).owner;
        let taken = self.heap.take(owner, bytes).or_else(|| {
            self.inherit(uses, streams, member);
            self.heap.take(owner, bytes)
        })?;
        let (address, end) = (taken.address, taken.address + taken.bytes as CUdeviceptr);
        let is_within = |chunk: &&Chunk| chunk.address + chunk.resource.bytes as u64 > address;
        let before_end = &self.chunks[..self.chunks.partition_point(|chunk| chunk.address < end)];
        let chunks = before_end.iter().rev().take_while(is_within).filter(|_| !self.is_shared);
        let made = chunks.clone().find_map(|chunk| chunk.made.clone());
        let part = Part {
            chunks: chunks.map(|chunk| chunk.resource.clone()).collect(),
            made: made.clone(),
            dropped: (self.drops.clone(), self.all.len()),
        };
        let mut resource = Resource::new(streams.device(), bytes, made, Backing::Part(part.into()));
        if self.is_shared {
            resource.confine_to_capture();
        }
        let resource = Arc::new(resource);
        let operation = taken.last_use.stamp as usize;
        let entry =
            uses.add_temporary(&resource, (operation > 0).then_some(When { member, operation }));
        let (weak, made_at) = (Arc::downgrade(&resource), uses.switches());
        self.all.push(Temporary { resource: weak, address, block: taken.id, entry, made_at });
        Some((resource, address))
    }

    /// Frees the blocks of dropped temporaries, as far as their uses allow.
    fn collect_drops(&mut self, uses: &Uses, streams: &Streams) {
        let mut dropped = std::mem::take(&mut *self.drops.lock());
        // All of an earlier segment comes before all of this one.
        if std::mem::replace(&mut self.switches, uses.switches()) != uses.switches() {
            for member in 0..streams.len() {
                self.heap.transfer(last_use(When { member, operation: usize::MAX }), LastUse::NONE);
            }
            dropped.extend(self.held.drain(..).chain(self.spread.drain(..)));
        }
        for number in dropped {
            let Temporary { block, entry, made_at, .. } = self.all[number];
            let last_uses = || uses.last_uses(entry);
            let follows_all = |last: &When| last_uses().all(|it| streams.follows(last.member, it));
            if made_at < uses.scope() {
                self.held.push(number);
            } else if let Some(last) = last_uses().find(follows_all) {
                self.heap.free(block, last_use(streams.now(last.member)));
            } else if last_uses().next().is_none() {
                self.heap.free(block, LastUse::NONE);
            } else {
                self.spread.push(number);
            }
        }
    }

    /// Gives a member the free blocks whose last uses it has come to follow.
    fn inherit(&mut self, uses: &Uses, streams: &Streams, member: usize) {
        let now = last_use(streams.now(member));
        for other in (0..streams.len()).filter(|&other| other != member) {
            let followed = When { member: other, operation: streams.followed(member, other) };
            self.heap.transfer(last_use(followed), now);
        }
        self.spread.retain(|&number| {
            let Temporary { block, entry, .. } = self.all[number];
            let follows_all = uses.last_uses(entry).all(|it| streams.follows(member, it));
            if follows_all {
                self.heap.free(block, now);
            }
            !follows_all
        });
    }

    /// The temporaries that have not been dropped, with their addresses.
    pub(super) fn survivors(&self) -> Vec<(Arc<Resource>, CUdeviceptr)> {
        self.all.iter().filter_map(|it| Some((it.resource.upgrade()?, it.address))).collect()
    }
}
