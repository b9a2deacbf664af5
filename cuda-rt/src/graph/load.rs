//! What a graph takes of the driver's tables and queues, estimated from its shape.
//!
//! The rules were fitted to measurements on an H100 and an H200 with driver 580. Where the driver
//! cannot describe a node, the estimate errs on the high side.

use std::collections::BTreeSet;

use cuda_sys::driver::{
    CUDA_BATCH_MEM_OP_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUgraph, CUgraphNode,
    CUgraphNodeType as Type, CUmemorytype,
};
use rustc_hash::FxHashMap;

use super::inspect::{child_of, context_of, nodes_of};
use super::node_table::NodeRoom;
use crate::capture::{Captured, edges_of};
use crate::error::{Result, driver};
use crate::stream::QueueLoad;

/// The driver spreads a graph's branches over this many hardware queues.
const HARDWARE_QUEUES: usize = 8;
/// The driver turns a fill of at least this size into a kernel.
const FILL_AS_KERNEL_BYTES: usize = 8 << 10;
/// The first replay after a change sends this much for each node, and the kernels' arguments.
pub(super) const UPLOAD_BYTES_PER_NODE: usize = 1100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct GraphLoad {
    /// Of each replay.
    pub(super) replay: QueueLoad,
    /// What the first replay takes besides.
    pub(super) upload_bytes: usize,
    /// In the driver's table of streams.
    pub(super) slots: usize,
    pub(super) nodes: NodeRoom,
    /// How deep child graphs are nested in it.
    pub(super) depth: usize,
}

#[derive(Clone, Debug, Default)]
struct Node {
    /// The queue entries that it takes for itself. With 0 it is a kernel, or runs as one, and a run
    /// of those shares one entry.
    entries: usize,
    is_host_function: bool,
    child: Option<CUgraph>,
    /// The same only for nodes that are known to be in one partition. A run ends where it changes.
    partition: usize,
    /// The indices of the nodes that it follows.
    after: Vec<usize>,
}

impl GraphLoad {
    pub(super) fn of(captured: &Captured) -> Result<Self> {
        let _current = captured.device.context().enter("Stream::capture")?;
        let source = captured.source.lock();
        // SAFETY: the source and its bodies are alive and locked.
        let estimate = |graph| unsafe { Self::of_graph(graph, !captured.partitions.is_empty()) };
        let mut load = estimate(source.get())?;
        for body in &captured.bodies {
            let body = estimate(body.get())?;
            load.upload_bytes += body.upload_bytes;
            load.slots += body.slots;
            load.nodes.most += body.nodes.most;
        }
        load.upload_bytes +=
            captured.launches.iter().map(|(launch, _)| launch.argument_bytes).sum::<usize>();
        Ok(load)
    }

    /// # Safety
    /// `graph` is alive, and no other thread uses it.
    unsafe fn of_graph(graph: CUgraph, has_partitions: bool) -> Result<Self> {
        // SAFETY: the caller's promise.
        let nodes = unsafe { describe(graph, has_partitions) }?;
        let mut load = Self::of_nodes(&nodes);
        for child in nodes.iter().filter_map(|node| node.child) {
            // SAFETY: it is a part of `graph`.
            let child = unsafe { Self::of_graph(child, has_partitions) }?;
            load.replay = load.replay + child.replay;
            load.upload_bytes += child.upload_bytes;
            // Its first branch is that of its node.
            load.slots += child.slots.saturating_sub(1);
            load.nodes.most += child.nodes.most;
            load.depth = load.depth.max(child.depth + 1);
        }
        Ok(load)
    }

    /// Each node comes after those that it follows.
    fn of_nodes(nodes: &[Node]) -> Self {
        let (mut total, mut runs, mut path_to) = (0, 0, Vec::with_capacity(nodes.len()));
        let (mut slots, mut is_continued) = (0, vec![false; nodes.len()]);
        for node in nodes {
            let is_run =
                |&at: &usize| nodes[at].entries == 0 && nodes[at].partition == node.partition;
            let joins_a_run = !node.after.is_empty() && node.after.iter().all(is_run);
            let entries = node.entries.max(usize::from(!joins_a_run));
            total += entries;
            runs += entries - node.entries;
            path_to.push(entries + node.after.iter().map(|&at| path_to[at]).max().unwrap_or(0));
            // A node continues the branch of one that it follows, unless others have taken them all.
            match node.after.iter().find(|&&at| !is_continued[at]) {
                Some(&at) if node.after.len() <= 2 => is_continued[at] = true,
                _ => slots += 1,
            }
        }
        let longest_path = path_to.into_iter().max().unwrap_or(0);
        let host_functions = nodes.iter().filter(|node| node.is_host_function).count();
        let replay = QueueLoad {
            entries: longest_path.max(total.div_ceil(HARDWARE_QUEUES)).max(1),
            bytes: 200 + nodes.len() + nodes.len() / 14,
            // Beside another branch, as NCCL has it, a lone host function counts as two.
            host_waits: 2 * (host_functions + usize::from(host_functions > 0 && slots > 1)),
        };
        let kernels = nodes.iter().filter(|node| node.entries == 0).count();
        // A chain of kernels takes one more than its nodes. Each further run or branch may too.
        let room = match kernels {
            0 => NodeRoom::default(),
            _ => NodeRoom { least: kernels + 1, most: kernels + runs.max(slots) },
        };
        Self {
            replay,
            upload_bytes: nodes.len() * UPLOAD_BYTES_PER_NODE,
            slots,
            nodes: room,
            depth: 0,
        }
    }
}

/// The nodes, each after those that it follows.
///
/// # Safety
/// `graph` is alive, and no other thread uses it.
unsafe fn describe(graph: CUgraph, has_partitions: bool) -> Result<Vec<Node>> {
    // SAFETY: the caller's promise.
    let raw = unsafe { nodes_of(graph) }?;
    let index: FxHashMap<_, _> =
        raw.iter().enumerate().map(|(at, &(node, _))| (node, at)).collect();
    let mut nodes = Vec::with_capacity(raw.len());
    for &(node, kind) in &raw {
        // SAFETY: the node is alive, and of that kind.
        let (entries, child) = unsafe {
            let child = (kind == Type::CU_GRAPH_NODE_TYPE_GRAPH).then(|| child_of(node));
            (own_entries(node, kind).unwrap_or(1), child.transpose()?)
        };
        let is_host_function = kind == Type::CU_GRAPH_NODE_TYPE_HOST;
        let partition = match kind {
            _ if !has_partitions => 0,
            Type::CU_GRAPH_NODE_TYPE_KERNEL => {
                // SAFETY: as above.
                unsafe { context_of(node) }.map_or(node.addr(), <*mut _>::addr)
            }
            _ => node.addr(),
        };
        nodes.push(Node { entries, is_host_function, child, partition, after: Vec::new() });
    }
    // SAFETY: the caller's promise.
    for edge in unsafe { edges_of(graph) }.unwrap_or_default() {
        if let Some((&from, &to)) = index.get(&edge.from).zip(index.get(&edge.to)) {
            nodes[to].after.push(from);
        }
    }
    Ok(sort_by_edges(nodes))
}

/// Moves each node behind those that it follows, and otherwise keeps their order.
fn sort_by_edges(mut nodes: Vec<Node>) -> Vec<Node> {
    let mut successors = vec![Vec::new(); nodes.len()];
    for (at, node) in nodes.iter().enumerate() {
        for &earlier in &node.after {
            successors[earlier].push(at);
        }
    }
    let mut waits_for = Vec::from_iter(nodes.iter().map(|node| node.after.len()));
    let mut ready = BTreeSet::from_iter((0..nodes.len()).filter(|&at| waits_for[at] == 0));
    let mut new_index = vec![0; nodes.len()];
    let mut sorted = Vec::with_capacity(nodes.len());
    while let Some(at) = ready.pop_first() {
        let mut node = std::mem::take(&mut nodes[at]);
        for earlier in &mut node.after {
            *earlier = new_index[*earlier];
        }
        new_index[at] = sorted.len();
        sorted.push(node);
        for &successor in &successors[at] {
            waits_for[successor] -= 1;
            if waits_for[successor] == 0 {
                ready.insert(successor);
            }
        }
    }
    sorted
}

/// # Safety
/// `node` is alive, and of this kind.
unsafe fn own_entries(node: CUgraphNode, kind: Type) -> Result<usize> {
    // SAFETY: the caller's promise, and each output is writable.
    unsafe {
        Ok(match kind {
            Type::CU_GRAPH_NODE_TYPE_KERNEL | Type::CU_GRAPH_NODE_TYPE_EMPTY => 0,
            Type::CU_GRAPH_NODE_TYPE_MEMSET => {
                let mut fill = CUDA_MEMSET_NODE_PARAMS::default();
                driver!(cuGraphMemsetNodeGetParams(node, &mut fill))?;
                usize::from(fill.width * (fill.elementSize as usize) < FILL_AS_KERNEL_BYTES)
            }
            Type::CU_GRAPH_NODE_TYPE_MEMCPY => {
                let mut copy = CUDA_MEMCPY3D::default();
                driver!(cuGraphMemcpyNodeGetParams(node, &mut copy))?;
                let ends = [copy.srcMemoryType, copy.dstMemoryType];
                match ends.contains(&CUmemorytype::CU_MEMORYTYPE_ARRAY) {
                    // The node does not tell whether its buffer is on the host.
                    true => QueueLoad::slices(copy.Depth).entries,
                    false => usize::from(ends.contains(&CUmemorytype::CU_MEMORYTYPE_HOST)),
                }
            }
            Type::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                let mut batch = CUDA_BATCH_MEM_OP_NODE_PARAMS::default();
                driver!(cuGraphBatchMemOpNodeGetParams(node, &mut batch))?;
                1 + batch.count as usize / 128
            }
            _ => 1,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `width` branches side by side, each with these nodes: `k` for a kernel and `f` for a small fill.
    fn estimate(width: usize, branch: &str) -> (usize, usize) {
        let mut nodes = Vec::new();
        for (at, kind) in (0..width).flat_map(|_| branch.chars().enumerate()) {
            let after = Vec::from_iter((at > 0).then(|| nodes.len() - 1));
            nodes.push(Node { entries: usize::from(kind == 'f'), after, ..Node::default() });
        }
        let load = GraphLoad::of_nodes(&nodes);
        (load.replay.entries, load.slots)
    }

    #[test]
    fn entries_and_slots_are_those_that_were_measured() {
        assert_eq!(estimate(1, &"k".repeat(1000)), (1, 1));
        assert_eq!(estimate(1, &"fk".repeat(10)), (20, 1));
        assert_eq!(estimate(1, &"kkkkf".repeat(10)), (20, 1));
        assert_eq!(estimate(6, "kk"), (1, 6));
        assert_eq!(estimate(11, "fk"), (3, 11));
    }
}
