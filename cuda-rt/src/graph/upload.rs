//! Sending a graph to the device ahead of its first replay.

use std::sync::atomic::Ordering::Relaxed;

use super::Graph;
use crate::error::{Result, driver};
use crate::memory::with_reclaim;
use crate::stream::{QueueLoad, Stream};
use crate::submit::{Effect, Operation, submit};
use crate::track::{Access, Use};

impl Stream {
    /// Sends a new or changed graph to the device without running it, which spares the next replay
    /// that work. It does not wait for the graph's buffers.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the graph is for another device, and
    /// [`Capture`](crate::ErrorKind::Capture) during a capture.
    #[doc(alias = "cuGraphUpload", alias = "cudaGraphUpload")]
    pub fn upload_graph(&self, graph: &Graph) -> Result<()> {
        const CALL: &str = "Stream::upload_graph";
        graph.check_stream(CALL, self)?;
        let bytes = graph.upload_bytes.load(Relaxed);
        let operation = Operation {
            // It takes more of the queue the more a replay does, but no more than that.
            load: graph.load.replay + QueueLoad { bytes, ..QueueLoad::NONE },
            branches: 1 + graph.load.slots,
            instead_of_capture: Some("upload the outer graph afterwards"),
            effect: Effect::Nothing,
            is_retried: true,
            ..Operation::new(CALL)
        };
        let executable = &graph.executable;
        let upload = || {
            submit(self, operation, [Use::whole(&executable.resource, Access::Write)], |guard| {
                // SAFETY: the executable is alive, and writing it keeps other threads off it.
                unsafe { driver!(cuGraphUpload(executable.raw.get(), guard.raw())) }
                    .map(|()| graph.upload_bytes.store(0, Relaxed))
            })
        };
        with_reclaim(self.device(), bytes, upload)
    }
}
