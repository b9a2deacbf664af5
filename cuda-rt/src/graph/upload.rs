//! Sending a graph to the device ahead of its first replay.

use super::Graph;
use crate::base::error::{Result, driver};
use crate::device::{Use, with_reclaim};
use crate::stream::{Effect, Operation, Stream, submit};
use crate::track::Access;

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
        let operation = Operation {
            instead_of_capture: Some("upload the outer graph afterwards"),
            effect: Effect::Nothing,
            ..graph.operation(CALL)
        };
        let executable = &graph.executable;
        let upload = || {
            submit(self, operation, [Use::whole(&executable.resource, Access::Write)], |guard| {
                // SAFETY: the executable is alive, and writing it keeps other threads off it.
                unsafe { driver!(cuGraphUpload(executable.raw.get(), guard.raw())) }
            })
        };
        with_reclaim(self.device(), 0, upload)
    }
}
