//! The driver's executable graph.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUgraphExec, CUgraphExecUpdateResultInfo, CUresult};

use super::Captured;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process::Raw;
use crate::device::Resource;
use crate::driver::Context;
use crate::track::blocker::DeviceWait;
use crate::track::{deferred, taint};

pub(super) struct Executable {
    pub(super) raw: Raw<CUgraphExec>,
    /// Destroys it after its last replay.
    pub(super) resource: Arc<Resource>,
}

struct Instantiated {
    context: Context,
    raw: Raw<CUgraphExec>,
    /// Destroying such a graph waits for the whole device.
    has_conditionals: bool,
}

impl Drop for Instantiated {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the executable is ours, and its last replay has ended.
        let destroy = move || unsafe { driver!(cuGraphExecDestroy(raw.get())) };
        // Whoever aborts work may free its memory as soon as the last graph that has such work is destroyed.
        if self.has_conditionals || taint::any_is_aborting() {
            deferred::free_when_idle(&self.context, 0, destroy);
        } else {
            self.context.destroy(destroy);
        }
    }
}

fn explain(error: Error, captured: &Captured) -> Error {
    let may_straddle = !captured.bodies.is_empty() && !captured.partitions.is_empty();
    if error.kind() == ErrorKind::WouldDeadlock {
        error.with_detail("making a graph may wait for the device, so capture before the gate")
    } else if may_straddle && error.is(CUresult::CUDA_ERROR_INVALID_VALUE) {
        error.with_detail("all of a conditional's body must be in the partition of its stream")
    } else {
        error
    }
}

impl Executable {
    pub(super) fn new(captured: &mut Captured, call: &'static str) -> Result<Self> {
        let has_conditionals = !captured.bodies.is_empty();
        if has_conditionals {
            deferred::limit_backlog();
        }
        let source = captured.source.get_mut();
        let device = &captured.device;
        let mut raw = null_mut();
        // SAFETY: the source is alive and ours alone, and `raw` is writable.
        let instantiate = || unsafe { driver!(cuGraphInstantiateWithFlags(&mut raw, source, 0)) };
        device
            .with_device_wait(call, DeviceWait::Seldom, instantiate)
            .map_err(|error| explain(error, captured))?;
        let raw = Raw::new(raw);
        let instantiated =
            Instantiated { context: device.context().clone(), raw, has_conditionals };
        Ok(Self { raw, resource: Arc::new(Resource::owning(device, 0, instantiated)) })
    }

    /// Makes later replays run `captured`. False, with nothing changed, if its shape is another.
    pub(super) fn update(&mut self, captured: &Captured) -> Result<bool> {
        let _current = captured.device.context().enter("Graph::update")?;
        let mut why = CUgraphExecUpdateResultInfo::default();
        // SAFETY: both graphs are alive, and no other thread uses them.
        match unsafe {
            driver!(cuGraphExecUpdate_v2(self.raw.get(), captured.source.lock().get(), &mut why))
        } {
            Err(error) if error.is(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) => Ok(false),
            updated => updated.map(|()| true),
        }
    }
}
