//! What the core has to know of a partition's green context.

use std::sync::{Arc, Mutex};

use cuda_sys::driver::CUcontext;

use super::StreamReserve;
use crate::error::{Result, driver};
use crate::process::{Raw, lock};

/// A green context. It lives as long as its device's primary context.
#[derive(Debug)]
#[cfg_attr(not(feature = "partition"), allow(dead_code, reason = "only that feature makes one"))]
pub(crate) struct Green {
    /// The handle by which its streams and graph nodes know it.
    pub(crate) context: Raw<CUcontext>,
    pub(crate) multiprocessors: usize,
    /// The most blocks that a cluster is sure to have room for.
    #[cfg_attr(not(feature = "cublas"), allow(dead_code, reason = "only products choose by it"))]
    pub(crate) largest_cluster: usize,
    /// The driver gives it a table of streams of its own.
    pub(crate) reserve: Arc<StreamReserve>,
    /// Held while it is current or makes a stream, since the driver does not guard it.
    pub(crate) in_use: Arc<Mutex<()>>,
}

impl Green {
    /// Makes a driver call that does not block, with this context current.
    pub(crate) fn while_current(&self, call: &dyn Fn() -> Result<()>) -> Result<()> {
        let _alone = lock(&self.in_use);
        // SAFETY: the context is alive, and no other thread has it current.
        unsafe { driver!(cuCtxPushCurrent_v2(self.context.get())) }?;
        let outcome = call();
        // SAFETY: pops what was pushed above.
        unsafe { driver!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut())) }.and(outcome)
    }
}
