//! Buffers that are allocated in a capture, and their places in the graph's arena.
//!
//! The memory of a dropped one goes to the stream that used it last, and to another stream once that
//! follows the use anyway. So reuse adds no edge, and branches stay independent.

mod allocate;

use std::ops::Range;
use std::sync::{Arc, Weak};

pub(crate) use allocate::{CaptureMemory, Purpose, allocate};
use cuda_sys::driver::CUdeviceptr;

use super::arena::{Arena, Chunk};
use super::heap::{BlockId, Heap, LastUse};
use crate::base::error::Result;
use crate::base::sync::{Mutex, Rank};
use crate::device::{Backing, BufferState, Device, Resource};
use crate::stream::capture::{Point, Streams, Uses, When};
use crate::track::{Dependency, LastUses, Position, Stamp};

/// The numbers of temporaries that have been dropped, on any thread.
type Drops = Arc<Mutex<Vec<usize>>>;

/// What a temporary holds in place of memory of its own.
struct Part {
    /// None in a pool, where only graphs use the memory, and those keep it.
    chunks: Vec<Arc<Resource>>,
    /// The allocation of its chunk, which that knows of already.
    made: Option<Position>,
    /// Tells the capture of the drop, with the temporary's number.
    dropped: (Drops, usize),
}

impl Backing for Part {
    /// Makes the chunks outlive the real work that has used a dropped temporary.
    fn release(self: Box<Self>, _: &Device, last_uses: LastUses) {
        let last_uses = last_uses.into_vec();
        let is_allocation = |last: &Dependency| {
            let is_it = |made: &Position| {
                Arc::ptr_eq(&made.timeline, &last.timeline) && made.stamp >= last.stamp
            };
            !last.to_tail && self.made.as_ref().is_some_and(is_it)
        };
        for last in last_uses.iter().filter(|last| !last.is_over() && !is_allocation(last)) {
            for chunk in &self.chunks {
                if last.to_tail {
                    chunk.usage.set_foreign();
                }
                chunk.usage.add_unordered(&last.timeline, last.stamp);
            }
        }
        self.dropped.0.lock().push(self.dropped.1);
    }
}

struct Temporary {
    resource: Weak<Resource>,
    state: Arc<BufferState>,
    addresses: Range<CUdeviceptr>,
    /// See [`Survivor::allocated_at`].
    allocated_at: Point,
    block: BlockId,
    /// Its place in [`Uses`].
    entry: usize,
    /// See [`Uses::switches`].
    made_at: u64,
}

pub(crate) struct Temporaries {
    /// A pool's, or else made at the first allocation.
    arena: Option<Arc<Arena>>,
    /// Other graphs use the arena too.
    pub(crate) is_shared: bool,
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
    /// The point before the latest conditional that is in no other.
    before_conditional: Point,
    /// The number of the first temporary after that point.
    first_in_conditional: usize,
}

/// A temporary whose contents must last from one replay to the next. See `graph::survivors`.
pub(crate) struct Survivor {
    /// `None` if it has been dropped.
    pub(crate) resource: Option<Arc<Resource>>,
    pub(crate) state: Arc<BufferState>,
    pub(crate) addresses: Range<CUdeviceptr>,
    /// The hull of its bytes that earlier temporaries had.
    pub(crate) reused: Option<Range<CUdeviceptr>>,
    /// All uses of those temporaries come before this point, and all of its own come after. For a
    /// buffer of a conditional's body it is the point before that conditional, or the outermost one.
    pub(crate) allocated_at: Point,
    /// The graph overwrites all of it before any other use.
    pub(crate) is_overwritten: bool,
    /// The places in `Captured::launches` of the launches that use it.
    pub(crate) launches: Vec<usize>,
}

/// A buffer that was allocated in a conditional's body, and is alive at its end.
pub(crate) struct OutlivingBody {
    pub(crate) bytes: usize,
    /// An earlier temporary within the outermost conditional had some of its bytes.
    pub(crate) has_reused_bytes: bool,
}

fn last_use(When { member, operation }: When) -> LastUse {
    LastUse { owner: member as u64 + 1, stamp: operation as Stamp }
}

impl Default for Temporaries {
    fn default() -> Self {
        Self {
            arena: None,
            is_shared: false,
            chunks: Vec::new(),
            heap: Heap::default(),
            all: Vec::new(),
            drops: Arc::new(Mutex::new(Rank::Leaf, Vec::new())),
            spread: Vec::new(),
            held: Vec::new(),
            switches: 0,
            before_conditional: Point::new(),
            first_in_conditional: 0,
        }
    }
}

impl Temporaries {
    /// Takes the memory from a pool. This comes before the first allocation.
    pub(crate) fn share(&mut self, pool: &Arc<Arena>) {
        self.arena = Some(pool.clone());
        self.is_shared = true;
    }

    pub(crate) fn chunks(&self) -> impl ExactSizeIterator<Item = &Arc<Resource>> {
        self.chunks.iter().map(|chunk| &chunk.resource)
    }

    /// How many bytes a member may have just before `address`.
    pub(crate) fn room_at(&self, address: CUdeviceptr, member: usize) -> usize {
        self.heap.room_at_end(address, last_use(When { member, operation: 0 }).owner)
    }

    pub(crate) fn add_chunks(&mut self, chunks: Vec<Chunk>, member: usize) {
        let owner = last_use(When { member, operation: 0 }).owner;
        for chunk in chunks {
            let (address, bytes) = (chunk.address, chunk.bytes);
            if chunk.continues {
                self.heap.extend(address, bytes, owner);
            } else {
                self.heap.add_segment(address, bytes, LastUse::NONE);
            }
            self.chunks.insert(self.chunks.partition_point(|it| it.address < address), chunk);
        }
    }

    /// A new temporary for a member of `streams`, unless the arena has to grow first.
    pub(crate) fn take(
        &mut self,
        call: &'static str,
        uses: &mut Uses,
        streams: &mut Streams,
        member: usize,
        bytes: usize,
    ) -> Result<Option<(Arc<Resource>, CUdeviceptr)>> {
        self.collect_drops(uses, streams);
        let owner = last_use(When { member, operation: 0 }).owner;
        let taken = self.heap.take(owner, bytes).or_else(|| {
            self.inherit(uses, streams, member);
            self.heap.take(owner, bytes)
        });
        let Some(taken) = taken else { return Ok(None) };
        // If this segment has used the block, the allocation is an operation that all uses follow.
        let allocation = (taken.last_use.stamp > 0)
            .then(|| When { member, operation: streams.next_operation(member) });
        let allocated_at = if uses.in_body() {
            self.before_conditional.clone()
        } else if allocation.is_some() {
            streams.point(member, call)?
        } else {
            streams.segment_start()
        };
        let addresses = taken.address..taken.address + bytes as CUdeviceptr;
        let state = BufferState::new(self.is_shared || uses.in_body());
        let resource = self.new_resource(streams.device(), &addresses, state.clone());
        self.all.push(Temporary {
            resource: Arc::downgrade(&resource),
            state,
            addresses,
            allocated_at,
            block: taken.id,
            entry: uses.add_temporary(&resource, allocation),
            made_at: uses.switches(),
        });
        Ok(Some((resource, taken.address)))
    }

    /// The resource of the next temporary.
    fn new_resource(
        &self,
        device: &Device,
        addresses: &Range<CUdeviceptr>,
        state: Arc<BufferState>,
    ) -> Arc<Resource> {
        let is_within = |chunk: &&Chunk| chunk.address + chunk.bytes as u64 > addresses.start;
        let count = self.chunks.partition_point(|chunk| chunk.address < addresses.end);
        let chunks = self.chunks[..count].iter().rev().take_while(is_within);
        let chunks = chunks.filter(|_| !self.is_shared);
        let made = chunks.clone().find_map(|chunk| chunk.made.clone());
        let part = Part {
            chunks: chunks.map(|chunk| chunk.resource.clone()).collect(),
            made: made.clone(),
            dropped: (self.drops.clone(), self.all.len()),
        };
        let bytes = (addresses.end - addresses.start) as usize;
        let mut resource = Resource::new(device, bytes, None, Some(Box::new(part)));
        resource.set_captured(state, made.as_ref());
        Arc::new(resource)
    }

    /// Frees the blocks of dropped temporaries, as far as their uses allow.
    fn collect_drops(&mut self, uses: &Uses, streams: &Streams) {
        let mut dropped = std::mem::take(&mut *self.drops.lock());
        // Every replay needs what real work has left in such a temporary.
        dropped.retain(|&number| !self.all[number].state.is_in_real_use());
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

    /// Says that a conditional that is in no other begins at `point`.
    pub(crate) fn begin_conditional(&mut self, point: Point) {
        self.before_conditional = point;
        self.first_in_conditional = self.all.len();
    }

    /// The temporaries that are alive, of those made in the body that began at `scope`.
    pub(crate) fn outliving_body(&self, scope: u64) -> Vec<OutlivingBody> {
        let is_alive = |temporary: &&Temporary| temporary.resource.strong_count() > 0;
        let of_body = self.all.iter().rev().take_while(|temporary| temporary.made_at >= scope);
        let alive = Vec::from_iter(of_body.filter(is_alive));
        if alive.is_empty() {
            return Vec::new();
        }
        let dropped = self.all[self.first_in_conditional..].iter().filter(|it| !is_alive(it));
        let of_dropped = union(dropped.map(|temporary| temporary.addresses.clone()).collect());
        let describe = |Temporary { addresses, .. }: &Temporary| OutlivingBody {
            bytes: (addresses.end - addresses.start) as usize,
            has_reused_bytes: hull_of_overlap(&of_dropped, addresses).is_some(),
        };
        alive.into_iter().map(describe).collect()
    }

    /// The temporaries whose contents must last from one replay to the next.
    pub(crate) fn survivors(&self, uses: &Uses) -> Vec<Survivor> {
        let mut survivors = Vec::new();
        let mut of_others = Vec::new();
        for temporary in &self.all {
            let resource = temporary.resource.upgrade();
            if resource.is_none() && !temporary.state.is_in_real_use() {
                of_others.push(temporary.addresses.clone());
                continue;
            }
            survivors.push(Survivor {
                resource,
                state: temporary.state.clone(),
                addresses: temporary.addresses.clone(),
                reused: None,
                allocated_at: temporary.allocated_at.clone(),
                is_overwritten: uses.is_overwritten_first(temporary.entry),
                launches: uses.launches_of(temporary.entry),
            });
        }
        let of_others = union(of_others);
        for survivor in &mut survivors {
            survivor.reused = hull_of_overlap(&of_others, &survivor.addresses);
        }
        survivors
    }
}

/// The same addresses as sorted ranges that do not overlap.
fn union(mut ranges: Vec<Range<CUdeviceptr>>) -> Vec<Range<CUdeviceptr>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

/// The smallest range that has all that `range` shares with a [`union`].
fn hull_of_overlap(
    union: &[Range<CUdeviceptr>],
    range: &Range<CUdeviceptr>,
) -> Option<Range<CUdeviceptr>> {
    let first = union.partition_point(|other| other.end <= range.start);
    let end = union.partition_point(|other| other.start < range.end);
    let overlapping = &union[first..end];
    Some(overlapping.first()?.start.max(range.start)..overlapping.last()?.end.min(range.end))
}
