//! A few freed blocks of pool memory that a stream keeps, so that its next allocations of the same
//! sizes need no driver call. Every use of such a block is ordered before the stream's tail.

use cuda_sys::driver::{CUdeviceptr, CUstream};

use crate::error::driver;
use crate::memory::PoolBlock;
use crate::track::Stamp;

const MOST_BLOCKS: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Spares {
    /// Each with the stamp of its last use, oldest first.
    blocks: Vec<(PoolBlock, Stamp)>,
    bytes: usize,
}

impl Spares {
    #[inline]
    pub(crate) fn take(&mut self, bytes: usize) -> Option<(CUdeviceptr, Stamp)> {
        let at = self.blocks.iter().rposition(|(block, _)| block.bytes == bytes)?;
        self.bytes -= bytes;
        let (block, last_use) = self.blocks.remove(at);
        Some((block.address, last_use))
    }

    /// Keeps a block, and frees what then exceeds `most_bytes`.
    ///
    /// # Safety
    /// Every use of the block ends at `last_use` of `stream`, which is the one these belong to. It
    /// is not being captured, and its context is current.
    #[inline]
    pub(crate) unsafe fn put(
        &mut self,
        stream: CUstream,
        block: PoolBlock,
        last_use: Stamp,
        most_bytes: usize,
    ) {
        if block.bytes > most_bytes {
            // SAFETY: the caller's promise.
            let _ = unsafe { driver!(cuMemFreeAsync(block.address, stream)) };
            return;
        }
        // SAFETY: the caller's promise.
        unsafe { self.shrink(stream, MOST_BLOCKS - 1, most_bytes - block.bytes) };
        self.blocks.push((block, last_use));
        self.bytes += block.bytes;
    }

    /// # Safety
    /// `stream` is as for [`Self::put`].
    pub(crate) unsafe fn free_all(&mut self, stream: CUstream) {
        // SAFETY: the caller's promise.
        unsafe { self.shrink(stream, 0, 0) }
    }

    #[inline]
    unsafe fn shrink(&mut self, stream: CUstream, blocks: usize, bytes: usize) {
        while self.blocks.len() > blocks || self.bytes > bytes {
            let (block, _) = self.blocks.remove(0);
            self.bytes -= block.bytes;
            // SAFETY: the promise that `put` was given.
            let _ = unsafe { driver!(cuMemFreeAsync(block.address, stream)) };
        }
    }
}
