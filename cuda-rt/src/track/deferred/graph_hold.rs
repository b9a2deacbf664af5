//! Keeping a resource for another library's graph.
//!
//! A resource that is dropped while another library captures its stream may have been used in that capture,
//! and we will not see the replays. So the graph gets a CUDA user object, which the driver destroys once the
//! graph and its executables are gone and have finished running. Only then is the resource released.
//!
//! Limit: after the capture has ended, nothing tells us that a resource was used in it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUgraph, CUuserObject_flags, CUuserObjectRetain_flags};

use crate::base::error::{Result, driver};
use crate::base::later::{self, Job};
use crate::base::sync::{Mutex, Rank};
use crate::track::Dependency;

/// The graphs that other libraries are capturing, and that may use a dropped resource.
#[must_use]
pub(crate) struct GraphHold(Arc<Release>);

/// The last of the graphs drops this, on a thread of the driver's where CUDA may not be called.
struct Release(Mutex<Option<Job>>);

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(job) = self.0.get_mut().take() {
            later::push(job);
        }
    }
}

impl GraphHold {
    /// `None` if none of `last_uses` can be in such a capture. No lock may be held.
    pub(crate) fn of(last_uses: &[Dependency]) -> Option<Self> {
        let mut hold = None;
        for last in last_uses.iter().filter(|last| last.timeline.is_exposed() && !last.is_over()) {
            let Some(queue) = last.timeline.queue() else { continue };
            let Some(guard) = queue.lock_if_captured_by_others() else { continue };
            // A capture gets no checkpoint and no host wait, so what comes before one is real work.
            let is_real = !last.to_tail && last.stamp <= guard.covered();
            if !is_real && let Ok(Some(graph)) = guard.foreign_graph("drop") {
                let new = || Self(Arc::new(Release(Mutex::new(Rank::Leaf, None))));
                // SAFETY: the graph is being captured. If this fails, the resource leaks.
                let _ = unsafe { hold.get_or_insert_with(new).give_to(graph) };
            }
        }
        hold
    }

    /// Runs `job` at the first collection after the graphs are gone.
    pub(crate) fn then(self, job: impl FnOnce() + Send + 'static) {
        *self.0.0.lock() = Some(Box::new(job));
    }

    /// # Safety
    /// `graph` is alive.
    unsafe fn give_to(&self, graph: CUgraph) -> Result<()> {
        let share = Arc::into_raw(self.0.clone()).cast_mut().cast();
        let no_sync = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0 as _;
        let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0 as _;
        let mut object = null_mut();
        // SAFETY: `object` is writable, and the graph takes over its one reference.
        unsafe {
            driver!(cuUserObjectCreate(&mut object, share, Some(drop_share), 1, no_sync))?;
            driver!(cuGraphRetainUserObject(graph, object, 1, moved))
        }
    }
}

/// # Safety
/// `share` is from `Arc::<Release>::into_raw`, and is passed here once.
unsafe extern "C" fn drop_share(share: *mut c_void) {
    // SAFETY: the caller's promise.
    drop(unsafe { Arc::from_raw(share.cast::<Release>()) });
}
