//! A reserved range of device addresses, with memory mapped behind its first part.
//!
//! None of these calls waits for the device, not even `cuMemUnmap`: work that still uses the memory
//! faults. So a range shrinks or drops only after the host has seen its last use end.
#![allow(dead_code, reason = "some of it serves only features")]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use cuda_sys::driver::{
    CUdevice, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmemAllocationType, CUmemGenericAllocationHandle, CUmemLocation,
    CUmemLocationType,
};

use super::with_reclaim;
use crate::device::{Context, Device, DeviceAttribute};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::process::lock;

/// `cuCtxEnablePeerAccess` does not cover mapped memory, so [`allow_peer`] has to find it all.
static MAPPINGS: Mutex<Mappings> =
    Mutex::new(Mappings { chunks: BTreeMap::new(), peers: BTreeSet::new() });

struct Mappings {
    /// The size of each mapped chunk, by its device and address.
    chunks: BTreeMap<(CUdevice, CUdeviceptr), usize>,
    /// An owner, and a device that may use its memory.
    peers: BTreeSet<(CUdevice, CUdevice)>,
}

pub(crate) fn is_supported(device: &Device) -> Result<bool> {
    let which = DeviceAttribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    Ok(device.capability(which)? != 0)
}

pub(crate) fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// Describes ordinary memory of the device.
pub(crate) fn properties(device: &Device) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device.context().handle()),
        ..Default::default()
    }
}

/// Physical memory. It is freed when this and all its mappings are gone.
#[derive(Debug)]
pub(crate) struct Chunk {
    context: Context,
    pub(crate) handle: CUmemGenericAllocationHandle,
    bytes: usize,
}

impl Chunk {
    /// `bytes` is a multiple of the granularity.
    pub(crate) fn create(
        device: &Device,
        call: &'static str,
        bytes: usize,
        properties: &CUmemAllocationProp,
    ) -> Result<Self> {
        // SAFETY: `handle` is writable.
        Self::new(device, call, bytes, |handle| unsafe {
            driver!(cuMemCreate(handle, bytes, properties, 0))
        })
    }

    /// Owns the handle that `make` writes.
    pub(crate) fn new(
        device: &Device,
        call: &'static str,
        bytes: usize,
        make: impl FnOnce(&mut CUmemGenericAllocationHandle) -> Result<()>,
    ) -> Result<Self> {
        let _current = device.context().enter(call)?;
        let mut handle = 0;
        make(&mut handle)?;
        Ok(Self { context: device.context().clone(), handle, bytes })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let handle = self.handle;
        // SAFETY: the handle is ours, and each mapping keeps the memory by itself.
        self.context.destroy(move || unsafe { driver!(cuMemRelease(handle)) });
    }
}

/// Whoever drops it has seen the last use of its memory end. It holds no `Device`.
#[derive(Debug)]
pub(crate) struct VirtualRange {
    context: Context,
    start: CUdeviceptr,
    reserved: usize,
    granularity: usize,
    /// The offset at which each mapped chunk ends. The first begins at 0, and they are adjacent.
    ends: Vec<usize>,
}

impl VirtualRange {
    /// Reserves addresses for at least `bytes`, with no memory behind them.
    pub(crate) fn reserve(device: &Device, call: &'static str, bytes: usize) -> Result<Self> {
        if !is_supported(device)? {
            let why = "the device lacks virtual memory management";
            return Err(Error::new(ErrorKind::Unsupported, call, why));
        }
        let _current = device.context().enter(call)?;
        let (mut granularity, mut start) = (0, 0);
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: `granularity` is writable.
        unsafe {
            driver!(cuMemGetAllocationGranularity(&mut granularity, &properties(device), least))
        }?;
        let Some(reserved) = bytes.max(1).checked_next_multiple_of(granularity) else {
            return Err(Error::invalid(call, format!("{bytes} bytes overflow the address space")));
        };
        // SAFETY: `start` is writable.
        unsafe { driver!(cuMemAddressReserve(&mut start, reserved, granularity, 0, 0)) }
            .map_err(|error| error.with_detail(format_args!("reserving {bytes} addresses")))?;
        let context = device.context().clone();
        Ok(Self { context, start, reserved, granularity, ends: Vec::new() })
    }

    pub(crate) fn start(&self) -> CUdeviceptr {
        self.start
    }

    pub(crate) fn reserved(&self) -> usize {
        self.reserved
    }

    /// Each chunk's size is a multiple of this.
    pub(crate) fn granularity(&self) -> usize {
        self.granularity
    }

    /// How many bytes from the start have memory behind them.
    pub(crate) fn mapped(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Whether [`Self::shrink_to`] would unmap anything.
    pub(crate) fn has_chunk_past(&self, bytes: usize) -> bool {
        !self.ends.is_empty() && self.ends.iter().nth_back(1).copied().unwrap_or(0) >= bytes
    }

    /// Maps one new chunk, unless the first `bytes` are mapped already. If memory runs out it gives
    /// cached memory back and tries again, so none of the crate's locks may be held.
    pub(crate) fn grow_to(
        &mut self,
        device: &Device,
        call: &'static str,
        bytes: usize,
    ) -> Result<()> {
        self.check_fits(call, bytes)?;
        match bytes.next_multiple_of(self.granularity).saturating_sub(self.mapped()) {
            0 => Ok(()),
            more => with_reclaim(device, more, || {
                self.push(call, &Chunk::create(device, call, more, &properties(device))?)
            }),
        }
    }

    fn check_fits(&self, call: &'static str, bytes: usize) -> Result<()> {
        if bytes <= self.reserved {
            return Ok(());
        }
        let why = format!("{bytes} bytes exceed the {} reserved addresses", self.reserved);
        Err(Error::new(ErrorKind::OutOfMemory, call, why))
    }

    /// Maps a chunk after the last one, for this device and its peers.
    pub(crate) fn push(&mut self, call: &'static str, chunk: &Chunk) -> Result<()> {
        self.map(call, self.mapped(), chunk)?;
        self.ends.push(self.mapped() + chunk.bytes);
        Ok(())
    }

    /// Maps a chunk at an offset that has no memory, in a range that [`Self::push`] is not used on.
    pub(crate) fn map_piece(
        self: &Arc<Self>,
        call: &'static str,
        offset: usize,
        chunk: &Chunk,
    ) -> Result<Piece> {
        self.map(call, offset, chunk)?;
        Ok(Piece { range: self.clone(), offset, bytes: chunk.bytes })
    }

    fn map(&self, call: &'static str, offset: usize, chunk: &Chunk) -> Result<()> {
        self.check_fits(call, offset.saturating_add(chunk.bytes))?;
        let _current = self.context.enter(call)?;
        let (owner, address) = (self.context.handle(), self.start + offset as CUdeviceptr);
        // SAFETY: these addresses are ours, and have no memory yet.
        unsafe { driver!(cuMemMap(address, chunk.bytes, 0, chunk.handle, 0)) }?;
        let mut mappings = lock(&MAPPINGS);
        let peers = mappings.peers.iter().filter(|pair| pair.0 == owner).map(|pair| pair.1);
        if let Err(error) = peers.chain([owner]).try_for_each(|to| allow(address, chunk.bytes, to))
        {
            // SAFETY: it was mapped above, and nothing has used it.
            let _ = unsafe { driver!(cuMemUnmap(address, chunk.bytes)) };
            return Err(error);
        }
        mappings.chunks.insert((owner, address), chunk.bytes);
        Ok(())
    }

    /// Unmaps each chunk that lies wholly past the first `bytes`.
    ///
    /// # Safety
    /// The host has seen every use of those chunks end, and no more can be queued.
    pub(crate) unsafe fn shrink_to(&mut self, call: &'static str, bytes: usize) -> Result<()> {
        let _current = self.context.enter(call)?;
        // SAFETY: the caller's promise.
        unsafe { unmap_from(self.context.handle(), self.start, &mut self.ends, bytes) }
    }
}

impl Drop for VirtualRange {
    fn drop(&mut self) {
        let (owner, start, reserved) = (self.context.handle(), self.start, self.reserved);
        let mut ends = std::mem::take(&mut self.ends);
        // SAFETY: the range is ours, and its holder has seen its last use end.
        self.context.destroy(move || unsafe {
            unmap_from(owner, start, &mut ends, 0)?;
            driver!(cuMemAddressFree(start, reserved))
        });
    }
}

/// A mapped chunk that is unmapped on its own. Whoever drops it has seen its last use end.
#[derive(Debug)]
pub(crate) struct Piece {
    range: Arc<VirtualRange>,
    offset: usize,
    bytes: usize,
}

impl Drop for Piece {
    fn drop(&mut self) {
        // The addresses stay reserved unless the memory is unmapped.
        let (range, bytes) = (std::mem::ManuallyDrop::new(self.range.clone()), self.bytes);
        let start = range.start + self.offset as CUdeviceptr;
        // SAFETY: it is one whole mapping, and its holder has seen its last use end.
        self.range.context.destroy(move || unsafe {
            unmap_from(range.context.handle(), start, &mut vec![bytes], 0)?;
            drop(std::mem::ManuallyDrop::into_inner(range));
            Ok(())
        });
    }
}

/// # Safety
/// As for [`VirtualRange::shrink_to`], whose fields these are.
unsafe fn unmap_from(
    owner: CUdevice,
    start: CUdeviceptr,
    ends: &mut Vec<usize>,
    keep: usize,
) -> Result<()> {
    while let Some((&end, earlier)) = ends.split_last()
        && let offset = earlier.last().copied().unwrap_or(0)
        && offset >= keep
    {
        let (address, mut mappings) = (start + offset as CUdeviceptr, lock(&MAPPINGS));
        // SAFETY: this is one whole mapping, which nothing uses.
        unsafe { driver!(cuMemUnmap(address, end - offset)) }?;
        mappings.chunks.remove(&(owner, address));
        ends.pop();
    }
    Ok(())
}

fn allow(address: CUdeviceptr, bytes: usize, device: CUdevice) -> Result<()> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = CUmemAccessDesc { location: location(device), flags };
    // SAFETY: there is one description, and it takes no right away.
    unsafe { driver!(cuMemSetAccess(address, bytes, &access, 1)) }
}

/// Lets `peer` use all that is or will be mapped on `owner`, whose context is current.
pub(super) fn allow_peer(owner: CUdevice, peer: CUdevice) -> Result<()> {
    let mut mappings = lock(&MAPPINGS);
    for (&(_, address), &bytes) in mappings.chunks.range((owner, 0)..=(owner, CUdeviceptr::MAX)) {
        allow(address, bytes, peer)?;
    }
    mappings.peers.insert((owner, peer));
    Ok(())
}
