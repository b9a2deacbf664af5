//! Keeping freed memory within the retained limit, in the cache and the driver's pool together.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys::driver::CUmemPool_attribute as Attr;

use super::Pool;
use super::footprint::DRIVER_BLOCK;
use crate::base::error::{Error, Result, driver};
use crate::device::Device;

/// The driver's threshold counts live memory too, so ours follows that, in steps of this size.
const STEP: usize = 64 << 20;
const DEFAULT_LIMIT: usize = 1 << 30;
const VARIABLE: &str = "CUDA_RT_RETAINED_LIMIT";

pub(super) fn initial_limit(device: &Device) -> Result<usize> {
    let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_LIMIT.min(device.memory()?.total / 8));
    };
    text.to_string_lossy().trim().parse().map_err(|_| {
        Error::invalid(
            "MemoryPool",
            format!("{VARIABLE} is {text:?}; it must be a number of bytes"),
        )
    })
}

impl Pool {
    /// Gives back what exceeds the retained limit. It follows a wait, and never waits itself.
    #[inline]
    pub(super) fn enforce_retained_limit(self: &Arc<Self>) {
        if self.may_exceed_limit.load(Relaxed) || self.is_threshold_stale() {
            // After a failure, only more memory is kept.
            let _ = self.enforce_limit();
        }
    }

    /// Makes the next [`Self::enforce_retained_limit`] look.
    pub(super) fn note_excess(&self) {
        self.may_exceed_limit.store(true, Relaxed);
    }

    #[inline]
    fn is_threshold_stale(&self) -> bool {
        self.counters.used_in_pool() / STEP != self.threshold_step.load(Relaxed)
    }

    /// Follows a call that allocates or frees in the driver's pool. A stale threshold only keeps
    /// more memory, or less.
    pub(super) fn follow_usage(&self) {
        if self.is_threshold_stale() {
            let _ = self.set_threshold();
        }
    }

    /// Tells the driver how much to keep at a synchronisation, and returns that.
    pub(super) fn set_threshold(&self) -> Result<usize> {
        let cache = self.cache.lock();
        let step = self.counters.used_in_pool() / STEP;
        self.threshold_step.store(step, Relaxed);
        let threshold = (step * STEP).saturating_add(cache.limit);
        if let Some(raw) = self.raw {
            let (which, mut value) = (Attr::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold as u64);
            // SAFETY: this attribute is 64 bits wide.
            unsafe { driver!(cuMemPoolSetAttribute(raw.get(), which, (&raw mut value).cast())) }?;
        }
        Ok(threshold)
    }

    /// What the driver's pool has taken from the device.
    pub(super) fn read_reserved(&self) -> Result<usize> {
        let (which, mut bytes) = (Attr::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0u64);
        if let Some(raw) = self.raw {
            // SAFETY: this attribute is 64 bits wide.
            unsafe { driver!(cuMemPoolGetAttribute(raw.get(), which, (&raw mut bytes).cast())) }?;
        }
        self.counters.set_reserved(bytes as usize);
        Ok(bytes as usize)
    }

    pub(super) fn trim_to(&self, bytes: usize) -> Result<()> {
        // SAFETY: the pool is alive.
        self.raw.map_or(Ok(()), |raw| unsafe { driver!(cuMemPoolTrimTo(raw.get(), bytes)) })
    }

    #[cold]
    fn enforce_limit(self: &Arc<Self>) -> Result<()> {
        let _current = self.context.enter("MemoryPool")?;
        self.may_exceed_limit.store(false, Relaxed);
        let cache = self.cache.lock();
        let (limit, cache_exceeds_limit) = (cache.limit, cache.exceeds_limit());
        drop(cache);
        if cache_exceeds_limit {
            self.settle_for(self.internal_stream.timeline());
            self.shrink_cache(limit);
        }
        let threshold = self.set_threshold()?;
        self.queued_frees.observe();
        if self.read_reserved()? > threshold {
            self.trim_to(threshold)?;
            let kept = self.read_reserved()?.saturating_sub(self.counters.used_in_pool());
            if kept > limit.saturating_add(DRIVER_BLOCK) {
                // Frees that are still queued can be given back only after a later wait.
                self.note_excess();
                self.settle_for(self.internal_stream.timeline());
                let scattered = self.cache.lock().remove_scattered_segments();
                scattered.into_iter().for_each(|segment| self.free_segment(segment));
            }
        }
        Ok(())
    }

    /// Gives the cache's unused segments to the driver's pool, until only `keep` bytes are free.
    pub(super) fn shrink_cache(self: &Arc<Self>, keep: usize) {
        self.settle();
        self.free_segments_over(keep);
    }
}
