//! A green context: a part of a device's multiprocessors.

use cuda_sys::driver::{CUcontext, CUgreenCtx};

use super::StreamSource;
use crate::base::error::{Result, driver};
use crate::base::process::Raw;

/// Streams, graphs and libraries all point into a green context, and the driver crashes on some of
/// them once it is destroyed. So it lives as long as its primary context.
#[derive(Debug)]
pub(crate) struct Green {
    pub(crate) raw: Raw<CUgreenCtx>,
    /// The handle by which its streams and graph nodes know it.
    pub(crate) context: Raw<CUcontext>,
    pub(crate) multiprocessors: usize,
    /// The most blocks that a cluster is sure to have room for.
    pub(crate) largest_cluster: usize,
    pub(crate) streams: StreamSource,
}

impl Green {
    /// # Safety
    /// Nothing else owns `raw`, and `context` is its handle. The caller passes the result to
    /// `Context::add_green`.
    pub(crate) unsafe fn new(
        raw: CUgreenCtx,
        context: CUcontext,
        multiprocessors: usize,
        largest_cluster: usize,
    ) -> Self {
        let raw = Raw::new(raw);
        let streams = StreamSource::new(Some(raw));
        Self { raw, context: Raw::new(context), multiprocessors, largest_cluster, streams }
    }

    /// Makes a driver call with this context current.
    pub(crate) fn while_current(&self, call: &dyn Fn() -> Result<()>) -> Result<()> {
        let _turn = self.streams.green_turn.take();
        // SAFETY: the context is alive, and no other thread has it current.
        unsafe { driver!(cuCtxPushCurrent_v2(self.context.get())) }?;
        let outcome = call();
        // SAFETY: pops what was pushed above.
        unsafe { driver!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut())) }?;
        outcome
    }

    /// # Safety
    /// No stream or graph of the device is left, and its primary context is current.
    pub(super) unsafe fn destroy(&self) {
        self.streams.destroy_spares();
        // SAFETY: the caller's promise.
        let _ = unsafe { driver!(cuGreenCtxDestroy(self.raw.get())) };
    }
}
