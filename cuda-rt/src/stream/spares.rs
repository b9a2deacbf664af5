//! A few freed blocks of pool memory that a stream keeps, so that its next allocations of the same
//! sizes need no driver call. Every use of such a block is ordered before the stream's tail.

use cuda_sys::driver::{CUdeviceptr, CUstream};

use crate::error::driver;

const MOST_BLOCKS: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Spares {
    /// Address and size, oldest first.
    blocks: Vec<(CUdeviceptr, usize)>,
    bytes: usize,
    /// Whether the pool knows to ask this stream for its blocks.
    pub(crate) listed: bool,
}

impl Spares {
    #[inline]
    pub(crate) fn take(&mut self, bytes: usize) -> Option<CUdeviceptr> {
        let at = self.blocks.iter().rposition(|&(_, size)| size == bytes)?;
        self.bytes -= bytes;
        Some(self.blocks.remove(at).0)
    }

    /// Keeps a block, and frees what then exceeds `most_bytes`.
    ///
    /// # Safety
    /// The block is pool memory whose every use is ordered before the tail of `stream`, which is
    /// the one these belong to. It is not being captured, and its context is current.
    #[inline]
    pub(crate) unsafe fn put(
        &mut self,
        stream: CUstream,
        address: CUdeviceptr,
        bytes: usize,
        most_bytes: usize,
    ) {
        if bytes > most_bytes {
            // SAFETY: the caller's promise.
            let _ = unsafe { driver!(cuMemFreeAsync(address, stream)) };
            return;
        }
        // SAFETY: the caller's promise.
        unsafe { self.shrink(stream, MOST_BLOCKS - 1, most_bytes - bytes) };
        self.blocks.push((address, bytes));
        self.bytes += bytes;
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
            let (address, size) = self.blocks.remove(0);
            self.bytes -= size;
            // SAFETY: the promise that `put` was given.
            let _ = unsafe { driver!(cuMemFreeAsync(address, stream)) };
        }
    }
}
