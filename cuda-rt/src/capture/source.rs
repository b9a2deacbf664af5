//! The graph that a capture leaves.

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use cuda_sys::driver::CUgraph;

use crate::device::Context;
use crate::error::driver;
use crate::process::{Raw, lock};

/// A graph's description, as opposed to its executable. The driver lets one thread at a time use it.
pub(crate) struct SourceGraph {
    context: Context,
    raw: Mutex<Raw<CUgraph>>,
}

impl SourceGraph {
    /// # Safety
    /// `raw` is a graph that nothing else owns.
    pub(super) unsafe fn new(context: &Context, raw: CUgraph) -> Self {
        Self { context: context.clone(), raw: Mutex::new(Raw::new(raw)) }
    }

    /// Lets go without destroying the graph.
    pub(super) fn abandon(self) {
        *self.lock() = Raw::new(null_mut());
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Raw<CUgraph>> {
        lock(&self.raw)
    }
}

impl Drop for SourceGraph {
    fn drop(&mut self) {
        let raw = *self.lock();
        if !raw.get().is_null() {
            // SAFETY: the graph is ours, and an executable does not need it.
            self.context.destroy(move || unsafe { driver!(cuGraphDestroy(raw.get())) });
        }
    }
}
