//! The pool as users see it.

use std::sync::Arc;

use super::reclaim::{Patience, reclaim};
use super::{Pool, PoolUsage};
use crate::base::error::Result;
use crate::device::Device;
use crate::track::deferred::{self, Collect};

/// The pool that a device's buffers come from. It is this crate's own, so its settings affect no
/// other library.
///
/// It keeps freed memory for reuse, and gives that back before it reports running out. On a device
/// without pools, buffers are plain allocations and nothing is kept.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// device.pool().set_retained_limit(4 << 30)?;
/// println!("{:?}", device.pool().usage()?);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[doc(alias = "CUmemoryPool")]
pub struct MemoryPool<'a>(&'a Device);

impl Device {
    /// The pool that this device's buffers come from.
    pub fn pool(&self) -> MemoryPool<'_> {
        MemoryPool(self)
    }
}

impl MemoryPool<'_> {
    fn with<T>(self, call: &'static str, f: impl FnOnce(&Arc<Pool>) -> Result<T>) -> Result<T> {
        let _current = self.0.context().enter(call)?;
        f(self.0.open_pool()?)
    }

    /// What the pool holds now, and the most that it has held.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn usage(self) -> Result<PoolUsage> {
        self.with("MemoryPool::usage", |pool| {
            deferred::collect(Collect::NonBlocking);
            pool.read_reserved().map(|_| pool.counters.read())
        })
    }

    /// Starts the peaks of [`usage`](Self::usage) again, from what the pool holds now.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    pub fn reset_peaks(self) -> Result<()> {
        self.with("MemoryPool::reset_peaks", |pool| {
            pool.read_reserved().map(|_| pool.counters.reset_peaks())
        })
    }

    /// Gives freed memory back to the device. It waits for our streams first, unless a gate, a
    /// signal wait or a callback is pending.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolTrimTo", alias = "empty_cache")]
    pub fn trim(self) -> Result<()> {
        self.with("MemoryPool::trim", |_| reclaim(self.0, Patience::None))
    }

    /// The most freed memory that is kept past a synchronisation or an await, in bytes. At first it is
    /// `CUDA_RT_RETAINED_LIMIT`, or else 1 GiB, or an eighth of the device's memory if that is less.
    ///
    /// Buffers of up to an eighth of the limit are reused with no driver call. With 0, every drop
    /// reaches the driver, and compute-sanitizer sees any use after it.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `CUDA_RT_RETAINED_LIMIT` is set, and is
    /// no size.
    pub fn retained_limit(self) -> Result<usize> {
        self.with("MemoryPool::retained_limit", |pool| Ok(pool.cache.lock().limit))
    }

    /// Sets [`retained_limit`](Self::retained_limit).
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolSetAttribute", alias = "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD")]
    pub fn set_retained_limit(self, bytes: usize) -> Result<()> {
        self.with("MemoryPool::set_retained_limit", |pool| {
            pool.cache.lock().limit = bytes;
            pool.shrink_cache(bytes);
            pool.note_excess();
            pool.set_threshold().map(drop)
        })
    }
}
