//! The driver's two graph objects.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard};

use cuda_sys::driver::{CUgraph, CUgraphExec, CUgraphExecUpdateResultInfo, CUresult};

use crate::device::{Context, Device};
use crate::error::{Result, driver};
use crate::ordering::Resource;
use crate::process::{Raw, lock};

/// A graph's description. The driver lets one thread at a time use it.
pub(super) struct Source {
    context: Context,
    raw: Mutex<Raw<CUgraph>>,
}

impl Source {
    /// # Safety
    /// `raw` is a graph that nothing else owns.
    pub(super) unsafe fn new(context: &Context, raw: CUgraph) -> Self {
        Self { context: context.clone(), raw: Mutex::new(Raw::new(raw)) }
    }

    /// Lets go without destroying the graph.
    pub(super) fn abandon(self) {
        *self.lock() = Raw::new(null_mut());
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Raw<CUgraph>> {
        lock(&self.raw)
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        let raw = *self.lock();
        if !raw.get().is_null() {
            // SAFETY: the graph is ours, and an executable does not need it.
            self.context.destroy(move || unsafe { driver!(cuGraphDestroy(raw.get())) });
        }
    }
}

pub(super) struct Executable {
    pub(super) raw: Raw<CUgraphExec>,
    /// Destroys it after its last replay.
    pub(super) resource: Arc<Resource>,
}

struct Instantiated(Context, Raw<CUgraphExec>);

impl Drop for Instantiated {
    fn drop(&mut self) {
        let raw = self.1;
        // SAFETY: it is ours, and its last replay has ended.
        self.0.destroy(move || unsafe { driver!(cuGraphExecDestroy(raw.get())) });
    }
}

impl Executable {
    pub(super) fn new(device: &Device, source: &Source) -> Result<Self> {
        let _current = device.context().enter("Stream::capture")?;
        let mut raw = null_mut();
        // SAFETY: the source is alive, and `raw` is writable.
        unsafe { driver!(cuGraphInstantiateWithFlags(&mut raw, source.lock().get(), 0)) }?;
        let raw = Raw::new(raw);
        Ok(Self {
            raw,
            resource: Arc::new(Resource::owning(
                device,
                Instantiated(device.context().clone(), raw),
            )),
        })
    }

    /// Makes later replays run `source`. False, with nothing changed, if its shape is another.
    pub(super) fn update(&mut self, source: &Source) -> Result<bool> {
        let _current = source.context.enter("Graph::update")?;
        let mut why = CUgraphExecUpdateResultInfo::default();
        // SAFETY: both graphs are alive, and no other thread uses them.
        match unsafe {
            driver!(cuGraphExecUpdate_v2(self.raw.get(), source.lock().get(), &mut why))
        } {
            Err(error) if error.is(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) => Ok(false),
            updated => updated.map(|()| true),
        }
    }
}
