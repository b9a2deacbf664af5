//! The driver's executable graph.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUgraphExec, CUgraphExecUpdateResultInfo, CUresult};

use super::load::GraphLoad;
use super::node_table::Reservation;
use crate::capture::Captured;
use crate::cleanup::{blocker, deferred};
use crate::device::{Context, Slots};
use crate::error::{Error, Result, driver};
use crate::process::Raw;
use crate::taint;
use crate::track::Resource;

pub(super) struct Executable {
    pub(super) raw: Raw<CUgraphExec>,
    /// Destroys it after its last replay.
    pub(super) resource: Arc<Resource>,
}

struct Instantiated {
    context: Context,
    raw: Raw<CUgraphExec>,
    slots: Slots,
    /// `None` only during the drop.
    nodes: Option<Reservation>,
    /// Destroying such a graph waits for the whole device.
    has_conditionals: bool,
}

impl Drop for Instantiated {
    fn drop(&mut self) {
        let (context, raw, slots) = (self.context.clone(), self.raw, self.slots.clone());
        let nodes = self.nodes.take();
        let destroy = move || {
            context.release_slots(slots, move || {
                let _given_back_afterwards = nodes;
                // SAFETY: it is ours, and its last replay has ended.
                unsafe { driver!(cuGraphExecDestroy(raw.get())) }
            });
        };
        // A communicator's abort goes on to free its memory as soon as its last graph is destroyed.
        let may_wait = self.has_conditionals || taint::any_is_aborting();
        if may_wait { deferred::free_when_unblocked(0, destroy) } else { destroy() }
    }
}

fn explain_bad_body(error: Error, captured: &Captured) -> Error {
    let may_straddle = !captured.bodies.is_empty() && !captured.partitions.is_empty();
    match may_straddle && error.is(CUresult::CUDA_ERROR_INVALID_VALUE) {
        true => {
            error.with_detail("all of a conditional's body must be in the partition of its stream")
        }
        false => error,
    }
}

impl Executable {
    pub(super) fn new(captured: &Captured, call: &'static str, load: &GraphLoad) -> Result<Self> {
        let (device, mut raw) = (&captured.device, null_mut());
        let (context, has_conditionals) = (device.context().clone(), !captured.bodies.is_empty());
        // Nothing documents when the driver waits for the device here, and drivers differ.
        blocker::check_own_gates(device.ordinal(), call).map_err(|error| {
            error.with_detail("making a graph may wait for the device, so capture before the gate")
        })?;
        if has_conditionals {
            deferred::limit_backlog();
        }
        let mut nodes = device.parts().node_table.reserve(load.nodes.most);
        let partitions = captured.partitions.iter().map(|green| &green.reserve);
        let reserves = Vec::from_iter(partitions.chain([context.reserve()]));
        let mut instantiate = || {
            // SAFETY: the source is alive, and `raw` is writable.
            context.with_slots(call, &reserves, load.slots, || unsafe {
                driver!(cuGraphInstantiateWithFlags(&mut raw, captured.source.lock().get(), 0))
            })
        };
        let ((), slots) = match nodes.may_grow_table {
            true => blocker::with_device_stalled(device.ordinal(), call, instantiate),
            false => instantiate(),
        }
        .map_err(|error| explain_bad_body(error, captured))?;
        nodes.confirm(load.nodes.least);
        let (raw, nodes) = (Raw::new(raw), Some(nodes));
        let instantiated = Instantiated { context, raw, slots, nodes, has_conditionals };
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
