//! Looking at a graph.

use std::ffi::CString;
use std::path::Path;
use std::ptr::null_mut;

use cuda_sys::driver::{CUgraph, CUgraphExec, CUgraphNode, CUgraphNodeType as Type};

use super::{Captured, Graph};
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::device::KeptUse;
use crate::stream::capture;
use crate::stream::capture::source::node_handles;
use crate::track::Access;

/// How many nodes of each kind a graph has, those in conditional bodies and inner graphs included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeCounts {
    /// Of all kinds.
    pub total: usize,
    /// Launches: yours, other libraries', and one for each test of a condition.
    pub kernels: usize,
    /// Copies and uploads.
    pub copies: usize,
    /// Fills.
    pub fills: usize,
    /// Stream memory operations, one for each batch.
    pub mem_ops: usize,
    /// `if`, `switch` and `while` nodes.
    pub conditionals: usize,
    /// Host functions.
    pub callbacks: usize,
    /// Replays of inner graphs.
    pub graphs: usize,
}

impl Captured {
    pub(super) fn node_counts(&self) -> Result<NodeCounts> {
        let _current = self.device.context().enter("Graph::node_counts")?;
        let mut counts = NodeCounts::default();
        self.visit_nodes(|_, kind| {
            counts.total += 1;
            match kind {
                Type::CU_GRAPH_NODE_TYPE_KERNEL => counts.kernels += 1,
                Type::CU_GRAPH_NODE_TYPE_MEMCPY => counts.copies += 1,
                Type::CU_GRAPH_NODE_TYPE_MEMSET => counts.fills += 1,
                Type::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => counts.mem_ops += 1,
                Type::CU_GRAPH_NODE_TYPE_CONDITIONAL => counts.conditionals += 1,
                Type::CU_GRAPH_NODE_TYPE_HOST => counts.callbacks += 1,
                Type::CU_GRAPH_NODE_TYPE_GRAPH => counts.graphs += 1,
                _ => {}
            }
            Ok(())
        })?;
        Ok(counts)
    }

    /// Calls `visit` with each node and its kind, those in bodies and inner graphs included, in this
    /// thread's turn at the source. The context must be current.
    pub(super) fn visit_nodes(
        &self,
        mut visit: impl FnMut(CUgraphNode, Type) -> Result<()>,
    ) -> Result<()> {
        self.source.in_turn(|source| {
            let mut graphs = Vec::from_iter(self.bodies.iter().map(|body| body.get()));
            graphs.push(source);
            while let Some(graph) = graphs.pop() {
                // SAFETY: the source owns the graph, and it is this thread's turn.
                for node in unsafe { node_handles(graph) }? {
                    let mut kind = Type::CU_GRAPH_NODE_TYPE_EMPTY;
                    // SAFETY: the node is in that graph, and `kind` is writable.
                    unsafe { driver!(cuGraphNodeGetType(node, &mut kind)) }?;
                    if kind == Type::CU_GRAPH_NODE_TYPE_GRAPH {
                        let mut child = null_mut();
                        // SAFETY: the node has a child, which lives as long as the node.
                        unsafe { driver!(cuGraphChildGraphNodeGetGraph(node, &mut child)) }?;
                        graphs.push(child);
                    }
                    visit(node, kind)?;
                }
            }
            Ok(())
        })
    }
}

impl Graph {
    /// The driver's executable graph, valid until this one is changed or dropped. A launch of it is
    /// not ordered and keeps nothing alive: make it within [`Stream::lend`](crate::Stream::lend).
    ///
    /// It is null if the driver refuses changes that [`Graph::set_launch`] has left for the next replay.
    pub fn as_raw(&self) -> CUgraphExec {
        if self.executable.catch_up(&self.captured, "Graph::as_raw").is_err() {
            // The executable may still use buffers that the graph has let go.
            return null_mut();
        }
        self.expect_raw_launches();
        self.executable.raw.get()
    }

    /// The driver's description of the graph, for reading or cloning, valid until this one is changed
    /// or dropped. The driver lets one thread at a time use it, hence the `&mut`.
    pub fn source_as_raw(&mut self) -> CUgraph {
        self.expect_raw_launches();
        self.captured.source.get_mut()
    }

    /// Lets the graph's results be read, since it may now run without our knowing.
    fn expect_raw_launches(&self) {
        for used in self.uses().iter().map(KeptUse::as_use) {
            if used.access == Access::Write {
                capture::note_real_use(used);
            }
        }
    }

    /// Counts the nodes.
    ///
    /// # Errors
    /// Only those of [any call](crate::Error#errors-of-any-call).
    #[doc(alias = "cuGraphGetNodes", alias = "cuGraphNodeGetType")]
    pub fn node_counts(&self) -> Result<NodeCounts> {
        self.captured.node_counts()
    }

    /// Writes the graph to a file for Graphviz: `dot -Tsvg graph.dot > graph.svg`.
    ///
    /// # Errors
    /// [`Io`](ErrorKind::Io) if the file cannot be written, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the path holds a NUL.
    #[doc(alias = "cuGraphDebugDotPrint", alias = "cudaGraphDebugDotPrint")]
    pub fn write_dot(&self, path: impl AsRef<Path>) -> Result<()> {
        const CALL: &str = "Graph::write_dot";
        let path = path.as_ref();
        let _current = self.device().context().enter(CALL)?;
        let name = CString::new(path.as_os_str().as_encoded_bytes())
            .map_err(|_| Error::invalid(CALL, format!("the path {path:?} holds a NUL")))?;
        // SAFETY: it is this thread's turn at the source, and the name ends in a NUL.
        let print = |source| unsafe { driver!(cuGraphDebugDotPrint(source, name.as_ptr(), 0)) };
        self.captured.source.in_turn(print).map_err(|error| {
            let kind = if error.is_fatal() { error.kind() } else { ErrorKind::Io };
            error.with_kind(kind).with_detail(format_args!("cannot write {}", path.display()))
        })
    }
}
