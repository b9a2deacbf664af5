//! A buffer that grows and shrinks in place, on CUDA's virtual memory management.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;
use cuda_sys::driver::CUdeviceptr;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::process;
use crate::base::sync::{Mutex, Rank};
use crate::device::{Backing, Device, Resource, ResourceKind, with_reclaim};
use crate::kernel::args::{Argument, pointers};
use crate::memory::virtual_range::{self, Chunk, Piece, VirtualRange};
use crate::memory::{View, ViewMut, most_available, size_of_elements};
use crate::track::deferred::{When, defer};
use crate::track::{ByteRange, LastUses};

const RESIZE: &str = "GrowableBuffer::resize";
/// Only whole chunks can be unmapped. So each is at most this share of all before it, and at most
/// [`LARGEST_CHUNK`], which is what a shrink can fail to give back.
const CHUNK_SHARE: usize = 8;
const LARGEST_CHUNK: usize = 256 << 20;

/// An array in device memory whose length changes while its address and its elements stay put.
///
/// It reserves addresses for its capacity, which costs no memory, and maps memory only for its
/// length. Resizing waits for nothing, so work and graphs that use the buffer go on meanwhile.
///
/// Like a [`SharedBuffer`](crate::SharedBuffer) it can be written through `&`, so threads can work on
/// it under the read lock of an `RwLock`. Uses are ordered by the bytes that they cover.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// # let stream = cuda_rt::Stream::new(&device)?;
/// let mut cache = cuda_rt::vmm::GrowableBuffer::<u32>::with_capacity(&device, 1 << 34)?;
/// cache.resize(2)?;
/// stream.fill(&mut cache, 1)?;
/// cache.resize(1 << 20)?;
/// stream.fill(cache.slice_mut(2..)?, 0)?;
/// assert_eq!(stream.download(cache.slice(..3)?)?, [1, 1, 0]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "cuMemAddressReserve", alias = "cuMemCreate", alias = "cuMemMap")]
pub struct GrowableBuffer<T> {
    resource: Arc<Resource>,
    shared: Arc<Shared>,
    address: CUdeviceptr,
    len: usize,
    capacity: usize,
    /// So many bytes are used by graphs, textures or tensor maps that may be alive.
    held: usize,
    _elements: PhantomData<T>,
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

impl<T: Pod> GrowableBuffer<T> {
    /// An empty buffer that can grow to `capacity` elements, which may be more than the device holds.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) on a device without virtual memory management.
    /// [`OutOfMemory`](ErrorKind::OutOfMemory) or [`InvalidInput`](ErrorKind::InvalidInput) if there
    /// are not that many addresses.
    pub fn with_capacity(device: &Device, capacity: usize) -> Result<Self> {
        const CALL: &str = "GrowableBuffer::with_capacity";
        let bytes = size_of_elements::<T>(CALL, capacity)?;
        let range = Arc::new(VirtualRange::reserve(device, CALL, bytes)?);
        let address = range.start();
        let memory = Memory { range, pieces: Vec::new(), shrinks: BTreeMap::new(), next_shrink: 0 };
        let memory = Mutex::new(Rank::Object, memory);
        let shared = Arc::new(Shared { memory, kept_end: AtomicU64::new(0) });
        let resource = Resource::new(device, 0, None, Some(Box::new(shared.clone())));
        let resource = Arc::new(resource.with_kind(ResourceKind::DeviceMemory));
        Ok(Self { resource, shared, address, len: 0, capacity, held: 0, _elements: PhantomData })
    }

    /// Changes the length at once, in a capture too. New elements hold any value, as after
    /// [`Stream::alloc`](crate::Stream::alloc).
    ///
    /// Memory past the new length goes back to the device once the work that is queued on the buffer
    /// has ended. What a graph, texture or tensor map was given stays, until a resize finds that none
    /// of them uses the buffer. An [`Unordered`](crate::args::Unordered) argument holds nothing back
    /// in this way, so its kernel must keep below the length of the moment.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) beyond the capacity, and
    /// [`OutOfMemory`](ErrorKind::OutOfMemory). The buffer is unchanged then.
    #[doc(alias = "cuMemUnmap")]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        process::check(RESIZE)?;
        if len > self.capacity {
            let why = format!("{len} elements exceed the capacity of {}", self.capacity);
            return Err(Error::invalid(RESIZE, why));
        }
        let (before, bytes) = (self.len * size_of::<T>(), len * size_of::<T>());
        if bytes > before {
            let grow = || self.shared.memory.lock().grow_to(self.device(), bytes);
            with_reclaim(self.device(), bytes - before, grow)?;
        }
        if bytes < before {
            let cut_off =
                ByteRange { start: self.address + bytes as u64, end: self.address + before as u64 };
            self.resource.taints.clear(cut_off, before);
        }
        let held = self.shared.kept_end.swap(0, Relaxed).saturating_sub(self.address);
        self.held = match Arc::strong_count(&self.resource) {
            1 => 0,
            _ => self.held.max(held.min(before as u64) as usize),
        };
        self.resource.set_bytes(bytes);
        self.len = len;
        self.release_past(bytes.max(self.held));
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

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The greatest length.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How much of the device's memory it takes now: its length in granules, usually of 2 MiB, and
    /// what a [shrink](Self::resize) has not given back. That can be an eighth more, up to 256 MiB.
    pub fn mapped_bytes(&self) -> usize {
        self.shared.memory.lock().mapped()
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.resource.device
    }

    /// The device address, which never changes. Work that is given only this is not ordered, and
    /// keeps nothing alive.
    pub fn as_raw(&self) -> CUdeviceptr {
        self.address
    }

    /// Borrows all of it for reading. In a graph, such a use is ordered against later elements too.
    pub fn view(&self) -> View<'_, T> {
        View::new(&self.resource, self.address, self.len)
    }

    /// Borrows all of it for writing.
    pub fn view_mut(&self) -> ViewMut<'_, T> {
        ViewMut::new(self.view())
    }

    /// Borrows a part for reading.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is not within the elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.view().slice(range)
    }

    /// Borrows a part for writing.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is not within the elements.
    pub fn slice_mut(&self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.view_mut().slice(range)
    }
}

impl<'a, T: Pod> From<&'a GrowableBuffer<T>> for View<'a, T> {
    fn from(buffer: &'a GrowableBuffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Pod> From<&'a mut GrowableBuffer<T>> for ViewMut<'a, T> {
    fn from(buffer: &'a mut GrowableBuffer<T>) -> Self {
        buffer.view_mut()
    }
}

pointers! {
    <T: Pod> &GrowableBuffer<T>, |buffer| Argument::read(buffer.view()) => *const T;
    <T: Pod> &mut GrowableBuffer<T>, |buffer| Argument::write(buffer.view()) => *const T, *mut T;
}

impl<T: Pod> fmt::Debug for GrowableBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().describe("GrowableBuffer", f)
    }
}

static_assertions::assert_impl_all!(GrowableBuffer<u8>: Send, Sync);
