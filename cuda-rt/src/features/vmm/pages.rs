//! The memory under a growable buffer: reserved addresses, of which the first are mapped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys::driver::CUdeviceptr;

use super::RESIZE;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Backing, Device, Resource, ResourceKind, with_reclaim};
use crate::memory::most_available;
use crate::memory::virtual_range::{self, Chunk, Piece, VirtualRange};
use crate::track::deferred::{When, defer};
use crate::track::{ByteRange, LastUses};

/// Only whole chunks can be unmapped. So each is at most this share of all before it, and at most
/// [`LARGEST_CHUNK`], which is what a shrink can fail to give back.
const CHUNK_SHARE: usize = 8;
const LARGEST_CHUNK: usize = 256 << 20;

pub(super) struct Pages {
    resource: Arc<Resource>,
    shared: Arc<Shared>,
    address: CUdeviceptr,
    /// So many bytes are used by graphs, textures or tensor maps that may be alive.
    kept: usize,
}

impl Pages {
    /// Reserves addresses for `bytes`, and maps none.
    pub(super) fn reserve(device: &Device, call: &'static str, bytes: usize) -> Result<Self> {
        let range = Arc::new(VirtualRange::reserve(device, call, bytes)?);
        let address = range.start();
        let memory = Memory { range, pieces: Vec::new(), shrinks: BTreeMap::new(), next_shrink: 0 };
        let memory = Mutex::new(Rank::Object, memory);
        let shared = Arc::new(Shared { memory, kept_end: AtomicU64::new(0) });
        let resource = Resource::new(device, 0, None, Some(Box::new(shared.clone())));
        let resource = Arc::new(resource.with_kind(ResourceKind::DeviceMemory));
        Ok(Self { resource, shared, address, kept: 0 })
    }

    #[inline]
    pub(super) fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    #[inline]
    pub(super) fn address(&self) -> CUdeviceptr {
        self.address
    }

    pub(super) fn mapped_bytes(&self) -> usize {
        self.shared.memory.lock().mapped()
    }

    /// Changes the bytes in use from `before` to `bytes`, which is within the reservation.
    pub(super) fn resize(&mut self, before: usize, bytes: usize) -> Result<()> {
        let device = &self.resource.device;
        if bytes > before {
            let grow = || self.shared.memory.lock().grow_to(device, bytes);
            with_reclaim(device, bytes - before, grow)?;
        }
        if bytes < before {
            let cut_off =
                ByteRange { start: self.address + bytes as u64, end: self.address + before as u64 };
            self.resource.taints.clear(cut_off, before);
        }
        let newly_kept = self.shared.kept_end.swap(0, Relaxed).saturating_sub(self.address);
        self.kept = match Arc::strong_count(&self.resource) {
            1 => 0,
            _ => self.kept.max(newly_kept.min(before as u64) as usize),
        };
        self.resource.set_bytes(bytes);
        self.release_past(bytes.max(self.kept));
        Ok(())
    }

    /// Unmaps the chunks past the first `bytes`, after the work that is queued now.
    fn release_past(&self, bytes: usize) {
        let mut memory = self.shared.memory.lock();
        if memory.pieces_for(bytes) == memory.pieces.len() {
            return;
        }
        let id = memory.next_shrink;
        memory.next_shrink += 1;
        memory.shrinks.insert(id, bytes);
        drop(memory);
        let shared = self.shared.clone();
        defer(When::After(self.resource.usage.unfinished(ByteRange::ALL)), move || {
            let mut memory = shared.memory.lock();
            if let Some(keep) = memory.shrinks.remove(&id) {
                // SAFETY: the work from before the shrink has ended. Later work keeps below `keep`,
                // and so does all that holds some of the buffer.
                unsafe { memory.shrink_to(keep) };
            }
        });
    }
}

/// What a buffer shares with its resource.
struct Shared {
    memory: Mutex<Memory>,
    /// The greatest end of a use that a graph, texture or tensor map has taken since the last resize.
    kept_end: AtomicU64,
}

impl Backing for Arc<Shared> {
    fn release(self: Box<Self>, _: &Device, last_uses: LastUses) {
        defer(When::After(last_uses.into_vec()), move || drop(self));
    }

    fn note_kept(&self, range: ByteRange) {
        self.kept_end.fetch_max(range.end, Relaxed);
    }
}

struct Memory {
    range: Arc<VirtualRange>,
    /// Side by side, from the start of the range.
    pieces: Vec<Piece>,
    /// For each shrink that waits for earlier work, the most bytes that were in use since.
    shrinks: BTreeMap<u64, usize>,
    next_shrink: u64,
}

impl Memory {
    fn mapped(&self) -> usize {
        self.pieces.last().map_or(0, |last| last.offset + last.bytes)
    }

    /// How many pieces hold some of the first `bytes`.
    fn pieces_for(&self, bytes: usize) -> usize {
        self.pieces.partition_point(|piece| piece.offset < bytes)
    }

    /// Unmaps each piece that lies wholly past the first `bytes`.
    ///
    /// # Safety
    /// The host has seen every use of those pieces end, and no more can be queued.
    unsafe fn shrink_to(&mut self, bytes: usize) {
        self.pieces.truncate(self.pieces_for(bytes));
    }

    /// Maps the first `bytes`, or changes nothing.
    fn grow_to(&mut self, device: &Device, bytes: usize) -> Result<()> {
        let (before, granularity) = (self.mapped(), self.range.granularity());
        let end = bytes.next_multiple_of(granularity);
        // Trying would take all the device's memory from other threads for a moment.
        if end.saturating_sub(before) > LARGEST_CHUNK && end - before > most_available(device)? {
            return Err(Error::new(ErrorKind::OutOfMemory, RESIZE, "out of device memory"));
        }
        while let at = self.mapped()
            && at < end
        {
            let most = (at / CHUNK_SHARE).min(LARGEST_CHUNK) / granularity * granularity;
            let size = most.clamp(granularity, end - at);
            let piece = Chunk::create(device, RESIZE, size, &virtual_range::properties(device))
                .and_then(|chunk| self.range.map_piece(RESIZE, at, &chunk))
                // SAFETY: the pieces past `before` are new, and nothing has used them.
                .inspect_err(|_| unsafe { self.shrink_to(before) })?;
            self.pieces.push(piece);
        }
        self.shrinks.values_mut().for_each(|keep| *keep = bytes.max(*keep));
        Ok(())
    }
}
