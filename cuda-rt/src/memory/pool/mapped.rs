//! Taking pages from the device: the one source for the cache, graphs' arenas and growable buffers.

use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;

use super::Pool;
use super::ledger::{Charge, Holder};
use crate::base::error::{Error, ErrorKind, Result};
use crate::device::Device;
use crate::memory::most_available;
use crate::memory::virtual_range::{self, Chunk, Piece, VirtualRange};

/// Mapped and counted memory, which goes back to the device when dropped. Whoever drops it has seen its
/// last use end.
#[derive(Debug)]
pub(crate) struct Page {
    piece: Piece,
    _charge: Charge,
}

impl Page {
    /// Within its range.
    pub(crate) fn offset(&self) -> usize {
        self.piece.offset
    }

    pub(crate) fn address(&self) -> CUdeviceptr {
        self.piece.address()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.piece.bytes
    }
}

/// Maps the offsets `start..end` of `range`, or nothing. `page_bytes_at` gives the size of the page at
/// an offset. It is rounded down to the device's granularity, and the last page may be shorter.
///
/// Nothing here waits for the device, and nothing is reclaimed.
pub(crate) fn map_pages(
    device: &Device,
    call: &'static str,
    holder: Holder,
    range: &Arc<VirtualRange>,
    std::ops::Range { start, end }: std::ops::Range<usize>,
    page_bytes_at: impl Fn(usize) -> usize,
) -> Result<Vec<Page>> {
    let _current = device.context().enter(call)?;
    let ledger = &device.local::<Pool>()?.ledger;
    let mut charge = ledger.charge(call, holder, end - start)?;
    // An attempt that cannot succeed would take all the device's memory from others for a moment.
    if end - start > page_bytes_at(start) && end - start > most_available(device)? {
        return Err(Error::new(ErrorKind::OutOfMemory, call, "out of memory"));
    }
    let granularity = range.granularity();
    let properties = virtual_range::properties(device);
    let mut pages = Vec::new();
    let mut offset = start;
    while offset < end {
        let bytes =
            (page_bytes_at(offset) / granularity * granularity).clamp(granularity, end - offset);
        let memory = Chunk::create(device, call, bytes, &properties)?;
        let piece = range.map_piece(call, offset, &memory)?;
        pages.push(Page { piece, _charge: charge.split_off(bytes) });
        offset += bytes;
    }
    ledger.note_peaks();
    Ok(pages)
}
