//! Reserved ranges of device addresses, and the memory that is mapped into them.
//!
//! None of these calls waits for the device, not even `cuMemUnmap`: work that still uses the memory
//! faults. So a [`Piece`] is dropped only after the host has seen its last use end.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cuda_sys::driver::{
    CUdevice, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmemAllocationType, CUmemGenericAllocationHandle, CUmemLocation,
    CUmemLocationType,
};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, DeviceAttribute};
use crate::driver::Context;

/// `cuCtxEnablePeerAccess` does not cover mapped memory, so [`allow_peer`] has to find it all.
static MAPPINGS: Mutex<Mappings> = Mutex::new(
    Rank::Leaf,
    Mappings { pieces: FxHashMap::with_hasher(FxBuildHasher), peers: Vec::new() },
);

struct Mappings {
    /// By address.
    pieces: FxHashMap<CUdeviceptr, Mapped>,
    peers: Vec<Peering>,
}

struct Mapped {
    owner: CUdevice,
    bytes: usize,
}

/// `user` may address the memory of `owner`.
#[derive(PartialEq)]
struct Peering {
    owner: CUdevice,
    user: CUdevice,
}

pub(crate) fn is_supported(device: &Device) -> Result<bool> {
    let which = DeviceAttribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    Ok(device.capability(which)? != 0)
}

pub(super) fn location(device: CUdevice) -> CUmemLocation {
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

/// What the sizes and addresses of mappings are multiples of.
pub(super) fn granularity(device: &Device) -> Result<usize> {
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut granularity = 0;
    // SAFETY: `granularity` is writable.
    unsafe {
        driver!(cuMemGetAllocationGranularity(&mut granularity, &properties(device), least))
    }?;
    Ok(granularity)
}

/// Lets a device read and write.
pub(super) fn full_access(device: CUdevice) -> CUmemAccessDesc {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUmemAccessDesc { location: location(device), flags }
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

/// Addresses that stay reserved until this and all its [`Piece`]s are gone. It holds no `Device`.
#[derive(Debug)]
pub(crate) struct VirtualRange {
    context: Context,
    start: CUdeviceptr,
    reserved: usize,
    granularity: usize,
}

impl VirtualRange {
    /// Reserves addresses for at least `bytes`, with no memory behind them.
    pub(crate) fn reserve(device: &Device, call: &'static str, bytes: usize) -> Result<Self> {
        if !is_supported(device)? {
            let why = "the device lacks virtual memory management";
            return Err(Error::new(ErrorKind::Unsupported, call, why));
        }
        let _current = device.context().enter(call)?;
        let granularity = granularity(device)?;
        let Some(reserved) = bytes.max(1).checked_next_multiple_of(granularity) else {
            return Err(Error::invalid(call, format!("{bytes} bytes overflow the address space")));
        };
        let mut start = 0;
        // SAFETY: `start` is writable.
        unsafe { driver!(cuMemAddressReserve(&mut start, reserved, granularity, 0, 0)) }
            .map_err(|error| error.with_detail(format_args!("reserving {bytes} addresses")))?;
        let context = device.context().clone();
        Ok(Self { context, start, reserved, granularity })
    }

    /// Reserves `ample` addresses, or only `least` where addresses are scarce, as on Jetson.
    ///
    /// Every allocation needs some. So they count as scarce unless the ample range leaves as many as the
    /// device has memory, which a trial reservation shows.
    pub(super) fn reserve_ample(
        device: &Device,
        call: &'static str,
        least: usize,
        ample: usize,
    ) -> Result<Self> {
        let is_plentiful = Self::reserve(device, call, ample + device.memory()?.total).is_ok();
        if is_plentiful && let Ok(range) = Self::reserve(device, call, ample) {
            return Ok(range);
        }
        Self::reserve(device, call, least)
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

    /// Maps a chunk at an offset that has no memory, for this device and its peers.
    pub(crate) fn map_piece(
        self: &Arc<Self>,
        call: &'static str,
        offset: usize,
        chunk: &Chunk,
    ) -> Result<Piece> {
        let bytes = chunk.bytes;
        let end = offset.saturating_add(bytes);
        if end > self.reserved {
            let why = format!("{end} bytes exceed the {} reserved addresses", self.reserved);
            return Err(Error::new(ErrorKind::OutOfMemory, call, why));
        }
        let _current = self.context.enter(call)?;
        let owner = self.context.handle();
        let address = self.start + offset as CUdeviceptr;
        // SAFETY: these addresses are ours, and the driver refuses any that have memory.
        unsafe { driver!(cuMemMap(address, bytes, 0, chunk.handle, 0)) }?;
        // After a failure it is dropped last, when the list is unlocked.
        let piece = Piece { range: self.clone(), offset, bytes };
        let mut mappings = MAPPINGS.lock();
        allow(address, bytes, owner)?;
        for peering in mappings.peers.iter().filter(|peering| peering.owner == owner) {
            allow(address, bytes, peering.user)?;
        }
        mappings.pieces.insert(address, Mapped { owner, bytes });
        Ok(piece)
    }
}

impl Drop for VirtualRange {
    fn drop(&mut self) {
        let Self { start, reserved, .. } = *self;
        // SAFETY: the range is ours, and each piece kept it until that was unmapped.
        self.context.destroy(move || unsafe { driver!(cuMemAddressFree(start, reserved)) });
    }
}

/// A mapped chunk, which is unmapped when dropped. Whoever drops it has seen its last use end.
#[derive(Debug)]
pub(crate) struct Piece {
    range: Arc<VirtualRange>,
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
}

impl Piece {
    pub(super) fn address(&self) -> CUdeviceptr {
        self.range.start + self.offset as CUdeviceptr
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        // The addresses stay reserved unless the memory is unmapped.
        let range = ManuallyDrop::new(self.range.clone());
        let address = self.address();
        let bytes = self.bytes;
        self.range.context.destroy(move || {
            MAPPINGS.lock().pieces.remove(&address);
            // SAFETY: it is one whole mapping, and its holder has seen its last use end.
            unsafe { driver!(cuMemUnmap(address, bytes)) }?;
            drop(ManuallyDrop::into_inner(range));
            Ok(())
        });
    }
}

fn allow(address: CUdeviceptr, bytes: usize, device: CUdevice) -> Result<()> {
    // SAFETY: there is one description, and it takes no right away.
    unsafe { driver!(cuMemSetAccess(address, bytes, &full_access(device), 1)) }
}

/// Lets `user` address all that is or will be mapped on `owner`, whose context is current.
pub(super) fn allow_peer(owner: CUdevice, user: CUdevice) -> Result<()> {
    let mut mappings = MAPPINGS.lock();
    for (&address, piece) in mappings.pieces.iter().filter(|(_, piece)| piece.owner == owner) {
        allow(address, piece.bytes, user)?;
    }
    let peering = Peering { owner, user };
    if !mappings.peers.contains(&peering) {
        mappings.peers.push(peering);
    }
    Ok(())
}
