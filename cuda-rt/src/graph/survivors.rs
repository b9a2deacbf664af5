//! Buffers that are allocated in a capture and outlive it.
//!
//! Such a *survivor* must behave as if it had been allocated before the capture. But nobody knows at
//! an allocation whether the buffer will survive, so it may get bytes that earlier temporaries, or
//! other graphs of a pool, overwrite in each replay. Nor can it be given other bytes afterwards, since
//! kernels' arguments hold its address. So the graph carries its contents past those writes:
//!
//! | | At the graph's start | Where it was allocated | At the graph's end | Between replays it lies |
//! |---|---|---|---|---|
//! | No pool | copy the shared bytes aside | copy them back | | in the arena |
//! | A pool | | copy it into the arena | copy it out | in memory of its own |
//!
//! The copies at the start and at the allocation are left out if a fill or a copy overwrites the whole buffer before any
//! other use. A kernel never counts as that, since it may read a `&mut` argument or write only a part.
//!
//! A temporary that *real* work has used, which is work that runs at once as in `Stream::eagerly`, is a
//! survivor even once it is dropped. That cannot happen in a pool, where such use is refused.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::splice::SplicedCopy;
use crate::base::error::{Error, Result};
use crate::device::{BufferState, Device, KeptUse, Resource, ResourceKind, Use};
use crate::memory::arena::{self, Chunk};
use crate::memory::temporaries::{CaptureMemory, Survivor};
use crate::memory::{View, ViewMut};
use crate::stream::Stream;
use crate::stream::capture::{self, Point};
use crate::track::Access;

/// The survivors whose addresses hold their contents only in a part of each replay.
#[derive(Default)]
pub(super) struct Displaced {
    /// By the address of the resource.
    buffers: FxHashMap<usize, DisplacedBuffer>,
}

struct DisplacedBuffer {
    /// Keeps the key from being reused.
    _resource: Arc<Resource>,
    /// The places in `Captured::launches` of the launches that are known to lie in that part.
    launches: FxHashSet<usize>,
}

impl Displaced {
    fn add(&mut self, resource: Arc<Resource>, launches: &[usize]) {
        let key = Arc::as_ptr(&resource).addr();
        let launches = launches.iter().copied().collect();
        self.buffers.insert(key, DisplacedBuffer { _resource: resource, launches });
    }

    /// Whether the contents of `resource` may be elsewhere when the launch at `index` runs.
    pub(super) fn may_be_elsewhere(&self, resource: &Arc<Resource>, index: usize) -> bool {
        let buffer = self.buffers.get(&Arc::as_ptr(resource).addr());
        buffer.is_some_and(|buffer| !buffer.launches.contains(&index))
    }
}

/// What a graph needs for its arena and its survivors.
#[derive(Default)]
pub(super) struct Upkeep {
    pub(super) uses: Vec<KeptUse>,
    pub(super) copies: Vec<SplicedCopy>,
    pub(super) displaced: Displaced,
    /// The graph fills a survivor of the same size as an input that was dropped in the capture.
    pub(super) may_replace_input: bool,
    /// How many survivors the user still has.
    pub(super) result_count: usize,
}

/// Works out what the graph needs, once the user's calls have ended. In a pool, the copies at the graph's
/// end are captured on `stream`.
pub(super) fn finish(stream: &Stream, call: &'static str) -> Result<Upkeep> {
    let mut upkeep = Upkeep::default();
    let mut dropped_sizes = FxHashSet::default();
    let mut is_in_pool = false;
    let survivors = capture::with(call, |session| {
        let CaptureMemory { buffers: temporaries, scratch } = session.extras.get();
        if temporaries.chunks().any(|chunk| session.uses.has(chunk)) {
            let why = "it replays a graph of its own pool, which would overwrite its temporaries; \
                give that graph another pool";
            return Err(Error::capture(call, why));
        }
        for chunk in temporaries.chunks().chain(scratch.chunks()) {
            upkeep.add_write(chunk);
        }
        is_in_pool = temporaries.is_shared;
        dropped_sizes = session.uses.sizes_of_dropped_inputs();
        let survivors = temporaries.survivors(&session.uses);
        for survivor in &survivors {
            session.uses.fills.add(&survivor.state);
        }
        Ok(survivors)
    })?;
    for survivor in survivors {
        upkeep.result_count += usize::from(survivor.resource.is_some());
        if let Some(resource) = &survivor.resource
            && survivor.state.awaits_replay()
        {
            upkeep.may_replace_input |= dropped_sizes.contains(&resource.bytes());
        }
        if is_in_pool {
            upkeep.move_out_of_pool(stream, call, survivor)?;
        } else {
            upkeep.keep_in_place(stream.device(), call, survivor)?;
        }
    }
    Ok(upkeep)
}

impl Upkeep {
    fn add_write(&mut self, resource: &Arc<Resource>) {
        self.uses.push(Use::whole(resource, Access::Write).keep());
    }

    /// The row "No pool" of the module's table.
    fn keep_in_place(
        &mut self,
        device: &Device,
        call: &'static str,
        survivor: Survivor,
    ) -> Result<()> {
        if let Some(resource) = &survivor.resource {
            self.add_write(resource);
            // Its bytes are now its own, so real work may use it.
            survivor.state.end_confinement();
        }
        let Some(reused) = survivor.reused else { return Ok(()) };
        if let Some(resource) = survivor.resource {
            self.displaced.add(resource, &survivor.launches);
        }
        if survivor.is_overwritten {
            return Ok(());
        }
        let bytes = (reused.end - reused.start) as usize;
        let aside = arena::allocate(device, call, bytes)?;
        self.add_write(&aside.resource);
        let graph_start = Point::new();
        self.copies.extend([
            SplicedCopy { at: graph_start, to: aside.address, from: reused.start, bytes },
            SplicedCopy { at: survivor.allocated_at, to: reused.start, from: aside.address, bytes },
        ]);
        Ok(())
    }

    /// The row "A pool" of the module's table.
    fn move_out_of_pool(
        &mut self,
        stream: &Stream,
        call: &'static str,
        survivor: Survivor,
    ) -> Result<()> {
        let Some(resource) = &survivor.resource else { return Ok(()) };
        let in_pool = survivor.addresses.start;
        let bytes = resource.bytes();
        let own = allocate_own(stream.device(), call, bytes, survivor.state.for_new_place())?;
        if let Some(name) = resource.name.get() {
            own.resource.name.set(&name);
        }
        // SAFETY: the new allocation has `bytes`.
        let to = ViewMut::new(unsafe { View::<u8>::new(&own.resource, own.address, bytes) });
        // SAFETY: these are all the bytes of the survivor's resource.
        stream.copy(to, unsafe { View::new(resource, in_pool, bytes) })?;
        if !survivor.is_overwritten {
            let at = survivor.allocated_at;
            self.copies.push(SplicedCopy { at, to: in_pool, from: own.address, bytes });
        }
        survivor.state.move_to(own.resource.clone(), own.address.wrapping_sub(in_pool));
        self.displaced.add(own.resource, &[]);
        Ok(())
    }
}

/// The memory that a pool's survivor moves to.
fn allocate_own(
    device: &Device,
    call: &'static str,
    bytes: usize,
    state: Arc<BufferState>,
) -> Result<Chunk> {
    let mut own = arena::allocate(device, call, bytes)?;
    let resource = Arc::get_mut(&mut own.resource).expect("a new resource has one owner");
    resource.kind = ResourceKind::DeviceMemory;
    resource.set_bytes(bytes);
    resource.set_captured(state, own.made.as_ref());
    Ok(own)
}
