//! The driver's executable graph.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUgraphExec, CUgraphExecUpdateResultInfo, CUresult};

use crate::capture::Captured;
use crate::device::{Context, Slots};
use crate::error::{Result, driver};
use crate::process::Raw;
use crate::track::Resource;

pub(super) struct Executable {
    pub(super) raw: Raw<CUgraphExec>,
    /// Destroys it after its last replay.
    pub(super) resource: Arc<Resource>,
}

struct Instantiated(Context, Raw<CUgraphExec>, Slots);

impl Drop for Instantiated {
    fn drop(&mut self) {
        let raw = self.1;
        // SAFETY: it is ours, and its last replay has ended.
        self.0.release_slots(self.2, move || unsafe { driver!(cuGraphExecDestroy(raw.get())) });
    }
}

impl Executable {
    /// It takes at most `slots` of the driver's table of streams.
    pub(super) fn new(captured: &Captured, call: &'static str, slots: usize) -> Result<Self> {
        let (device, mut raw) = (&captured.device, null_mut());
        // SAFETY: the source is alive, and `raw` is writable.
        let instantiate = || unsafe {
            driver!(cuGraphInstantiateWithFlags(&mut raw, captured.source.lock().get(), 0))
        };
        let ((), slots) = device.context().with_slots(call, slots, instantiate)?;
        let instantiated = Instantiated(device.context().clone(), Raw::new(raw), slots);
        Ok(Self {
            raw: instantiated.1,
            resource: Arc::new(Resource::owning(device, 0, instantiated)),
        })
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
