//! The memory of graphs' temporaries: of one graph, or of all that share a pool.
//!
//! An arena only grows, by *chunks*. Each is a resource that a replay writes, which keeps it alive and
//! makes graphs that share it take turns. Beyond the first few MiB, chunks are mapped side by side, so
//! that a larger temporary reuses all the memory of smaller ones.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cuda_sys::driver::CUdeviceptr;

use super::heap::GRANULE;
use super::pool::{self, Counted};
use super::virtual_range::{self, Chunk as Physical, Piece, VirtualRange};
use crate::base::error::Result;
use crate::base::process::lock;
use crate::device::{Device, Resource, ResourceKind, with_reclaim};
use crate::stream::capture;
use crate::track::Position;

/// Mapping takes 2 MiB at a time, so this much of an arena comes from the device's pool, for buffers
/// of less than half of it.
const SMALL: usize = 4 << 20;
/// A buffer that outlives its graph keeps the chunks that it lies in, so they are no larger than this.
const MOST_CHUNK_BYTES: usize = 64 << 20;
/// Where addresses are plentiful, a range has at least so many.
const AMPLE_ADDRESSES: usize = 4 << 30;

#[derive(Clone)]
pub(crate) struct Chunk {
    /// Its own count of bytes is 0, since it holds nothing that a user can read.
    pub(crate) resource: Arc<Resource>,
    pub(crate) address: CUdeviceptr,
    pub(crate) bytes: usize,
    /// A buffer may span this chunk and the one that ends at its address.
    pub(crate) continues: bool,
    /// The allocation, if it is in the order of a stream.
    pub(crate) made: Option<Position>,
}

pub(crate) struct Arena {
    pub(crate) device: Device,
    /// Only captures take this lock, and they hold no other.
    state: Mutex<State>,
    /// A copy of the state's count, which is read with no lock.
    bytes: AtomicUsize,
}

#[derive(Default)]
struct State {
    chunks: Vec<Chunk>,
    bytes: usize,
    /// The newest range, and how much of it is mapped.
    range: Option<(Arc<VirtualRange>, usize)>,
}

impl Arena {
    pub(crate) fn new(device: &Device) -> Self {
        Self { device: device.clone(), state: Mutex::default(), bytes: AtomicUsize::new(0) }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// The chunks after the `known` first ones. If there are none, the arena grows enough for a
    /// buffer of `bytes`. `room_at` says how many free bytes end at an address, so that only the
    /// rest is mapped.
    pub(crate) fn more(
        &self,
        call: &'static str,
        known: usize,
        bytes: usize,
        room_at: impl FnOnce(CUdeviceptr) -> usize,
    ) -> Result<Vec<Chunk>> {
        let (device, state) = (&self.device, &mut *lock(&self.state));
        if state.chunks.len() == known {
            let _current = device.context().enter(call)?;
            let bytes = bytes.next_multiple_of(GRANULE);
            let room = SMALL.saturating_sub(state.bytes);
            let new = if bytes < SMALL / 2 && bytes <= room {
                vec![allocate(device, call, bytes.max(state.bytes.min(room).min(SMALL / 8)))?]
            } else if virtual_range::is_supported(device)? && bytes <= device.memory()?.total {
                state.map(device, call, bytes, room_at)?
            } else {
                vec![allocate(device, call, bytes.max(state.bytes.min(4 * MOST_CHUNK_BYTES)))?]
            };
            state.bytes += new.iter().map(|chunk| chunk.bytes).sum::<usize>();
            state.chunks.extend(new);
            self.bytes.store(state.bytes, Relaxed);
        }
        Ok(state.chunks[known..].to_vec())
    }
}

/// Real memory from the device's pool, also in the middle of a capture.
pub(crate) fn allocate(device: &Device, call: &'static str, bytes: usize) -> Result<Chunk> {
    capture::eagerly(device, |internal| {
        let (mut resource, address) = pool::allocate(internal, call, bytes)?;
        if let Some(resource) = Arc::get_mut(&mut resource) {
            resource.kind = ResourceKind::Object;
            resource.set_bytes(0);
        }
        let made = Some(internal.queue().lock(call)?.position());
        Ok(Chunk { resource, address, bytes, continues: false, made })
    })
}

/// Reserves addresses for `bytes` more, in an arena that has `before`.
///
/// A buffer cannot span two ranges, so room to grow saves memory. But addresses can be scarce, as on
/// Jetson, and every allocation needs some. So a range is ample only if that leaves as many addresses
/// as the device has memory, which a trial reservation shows.
fn reserve(
    device: &Device,
    call: &'static str,
    before: usize,
    bytes: usize,
) -> Result<VirtualRange> {
    let ample = AMPLE_ADDRESSES.max((before + bytes) * 8);
    let is_plentiful = VirtualRange::reserve(device, call, ample + device.memory()?.total).is_ok();
    let wanted = if is_plentiful { ample } else { (before + bytes) * 2 };
    VirtualRange::reserve(device, call, wanted)
        .or_else(|_| VirtualRange::reserve(device, call, bytes))
}

impl State {
    fn map(
        &mut self,
        device: &Device,
        call: &'static str,
        bytes: usize,
        room_at: impl FnOnce(CUdeviceptr) -> usize,
    ) -> Result<Vec<Chunk>> {
        let missing = self.range.as_ref().and_then(|(range, mapped)| {
            let missing = bytes.saturating_sub(room_at(range.start() + *mapped as CUdeviceptr));
            (missing <= range.reserved() - mapped).then(|| (range.clone(), *mapped, missing))
        });
        let (range, start, missing) = match missing {
            Some(missing) => missing,
            None => {
                let range =
                    with_reclaim(device, bytes, || reserve(device, call, self.bytes, bytes))?;
                (Arc::new(range), 0, bytes)
            }
        };
        // Many small temporaries should not each make a chunk.
        let more = missing.max((self.bytes / 16).min(MOST_CHUNK_BYTES));
        let end = (start + more).next_multiple_of(range.granularity()).min(range.reserved());
        let step = MOST_CHUNK_BYTES.next_multiple_of(range.granularity());
        let pool = device.open_pool()?;
        let map = |offset: usize| {
            let size = step.min(end - offset);
            let physical =
                Physical::create(device, call, size, &virtual_range::properties(device))?;
            let memory: (Piece, Counted) =
                (range.map_piece(call, offset, &physical)?, pool.count_outside(size));
            let resource = Arc::new(Resource::owning(device, 0, memory));
            let address = range.start() + offset as CUdeviceptr;
            Ok(Chunk { resource, address, bytes: size, continues: offset > 0, made: None })
        };
        let chunks = with_reclaim(device, bytes, || (start..end).step_by(step).map(map).collect())?;
        self.range = Some((range, end));
        Ok(chunks)
    }
}
