//! The pool as users see it.

use super::{Pool, PoolUsage};
use crate::base::error::Result;
use crate::base::source_line::SourceLine;
use crate::device::{Device, WhenHeld};
use crate::track::Timeline;
use crate::track::deferred::{self, Collect};

/// The pool that a device's buffers come from. It is this crate's own, so its settings affect no
/// other library.
///
/// It needs no tuning. It keeps the freed memory that your program takes again, gives back what has lain
/// unused for about ten seconds, and gives back all that it can before it reports running out.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// device.pool().set_hard_limit(Some(4 << 30))?;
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

impl<'a> MemoryPool<'a> {
    fn open(self, call: &'static str) -> Result<&'a Pool> {
        let _current = self.0.context().enter(call)?;
        self.0.local()
    }

    /// What the pool holds now, and the most that it has held.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn usage(self) -> Result<PoolUsage> {
        let pool = self.open("MemoryPool::usage")?;
        deferred::collect(Collect::NonBlocking);
        pool.cache.collect(Timeline::has_reached);
        Ok(pool.ledger.read())
    }

    /// Starts the peaks of [`usage`](Self::usage) again, from what the pool holds now.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    pub fn reset_peaks(self) -> Result<()> {
        self.open("MemoryPool::reset_peaks")?.ledger.reset_peaks();
        Ok(())
    }

    /// Gives freed memory back to the device. It waits for our streams first, unless a gate, a
    /// signal wait or a callback is pending.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolTrimTo", alias = "cudaMemPoolTrimTo", alias = "empty_cache")]
    #[track_caller]
    pub fn trim(self) -> Result<()> {
        let _line = SourceLine::enter();
        self.open("MemoryPool::trim")?;
        self.0.reclaim(WhenHeld::DoNotWait)
    }

    /// The most freed memory that is kept past a synchronisation or an await, in bytes. At first it is
    /// 1 GiB, or an eighth of the device's memory if that is less. Until you set a limit, here or with
    /// `CUDA_RT_RETAINED_LIMIT`, what the program takes again and again is kept besides.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `CUDA_RT_RETAINED_LIMIT` or
    /// `CUDA_RT_HARD_LIMIT` is set, and is no size.
    pub fn retained_limit(self) -> Result<usize> {
        Ok(self.open("MemoryPool::retained_limit")?.cache.retained_limit())
    }

    /// Fixes the [`retained_limit`](Self::retained_limit). No more is kept, and so much is kept however
    /// long it lies unused.
    ///
    /// With 0, each buffer comes from the driver and each drop reaches it, so compute-sanitizer sees
    /// them all.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    #[doc(alias = "cuMemPoolSetAttribute", alias = "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD")]
    #[doc(alias = "cudaMemPoolSetAttribute")]
    pub fn set_retained_limit(self, bytes: usize) -> Result<()> {
        self.open("MemoryPool::set_retained_limit")?.cache.set_retained_limit(bytes);
        Ok(())
    }

    /// The most bytes that the pool may [reserve](PoolUsage::reserved). At first it is
    /// `CUDA_RT_HARD_LIMIT`, or else none.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    pub fn hard_limit(self) -> Result<Option<usize>> {
        Ok(self.open("MemoryPool::hard_limit")?.ledger.hard_limit())
    }

    /// Sets the [`hard_limit`](Self::hard_limit), for a program that shares its GPU. What would need more
    /// gives [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    ///
    /// If more is reserved already, this [trims](Self::trim) the pool. Live buffers stay.
    ///
    /// # Errors
    /// As for [`retained_limit`](Self::retained_limit).
    #[doc(alias = "set_per_process_memory_fraction")]
    pub fn set_hard_limit(self, bytes: Option<usize>) -> Result<()> {
        let ledger = &self.open("MemoryPool::set_hard_limit")?.ledger;
        ledger.set_hard_limit(bytes);
        if bytes.is_some_and(|limit| ledger.read().reserved > limit) {
            self.trim()?;
        }
        Ok(())
    }
}
