//! A word through which the device tells this crate where its work is.

use std::sync::atomic::{AtomicU32, Ordering::Release};

use cuda_sys::driver::CUstream;

use super::words::{self, HostWord, PooledWord};
use crate::base::error::{Result, driver};
use crate::device::Device;

/// A pinned word. Unlike a `HostSignal` it does not keep its device open, and it is written by a fill,
/// which every device and every part of a graph allows.
pub(crate) struct Flag {
    pooled: PooledWord,
    on_host: HostWord,
}

impl Flag {
    /// It starts at 0.
    pub(crate) fn new(device: &Device, call: &'static str) -> Result<Self> {
        let (pooled, on_host) = words::on_host(device, call)?;
        let flag = Self { pooled, on_host };
        flag.word().store(0, Release);
        Ok(flag)
    }

    pub(crate) fn word(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned, `pooled` keeps it, and the host uses it only through this.
        unsafe { AtomicU32::from_ptr(self.on_host.0.get().cast()) }
    }

    /// Has the device write `value` when the stream gets here.
    ///
    /// # Safety
    /// `stream` is alive, its context is current, and the flag outlives the work, replays included.
    pub(crate) unsafe fn queue_write(&self, stream: CUstream, value: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuMemsetD32Async(self.pooled.address(), value, 1, stream)) }
    }
}
