//! Adding copies in the middle of a graph whose capture has ended.
//!
//! `survivors` learns only at the end of a capture which copies it needed earlier. The driver can add a
//! node after others, but not before them. So this finds the nodes that follow the copy's point, and moves
//! their edges to the copy.

use std::collections::VecDeque;
use std::ptr::null_mut;

use cuda_sys::driver::{CUDA_MEMCPY3D, CUdeviceptr, CUgraph, CUgraphNode, CUmemorytype};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::error::{Result, driver};
use crate::device::Device;
use crate::stream::capture::Point;
use crate::stream::capture::source::{edges_of, node_array, node_handles, remove_edge};

/// A copy between two places in device memory.
pub(super) struct SplicedCopy {
    pub(super) at: Point,
    pub(super) to: CUdeviceptr,
    pub(super) from: CUdeviceptr,
    pub(super) bytes: usize,
}

/// Makes each copy follow its point, and precede all else that follows that point. Copies at one
/// point run in the order given. No two nodes are ordered that were not before.
///
/// # Safety
/// `graph` is alive, no other thread uses it, and it has the nodes of the points. The graph's owner
/// keeps the memory of the copies alive.
pub(super) unsafe fn splice(device: &Device, graph: CUgraph, copies: &[SplicedCopy]) -> Result<()> {
    if copies.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let nodes = unsafe { node_handles(graph) }?;
    // SAFETY: the caller's promise.
    let edges = unsafe { edges_of(graph) }?;
    let topology = Topology::new(nodes, edges.iter().map(|edge| (edge.from, edge.to)));
    let mut last_copies: FxHashMap<&Point, CUgraphNode> = FxHashMap::default();
    for copy in copies {
        let after = last_copies.get(&copy.at).map_or(&copy.at[..], std::slice::from_ref);
        // SAFETY: the caller's promise, and `after` holds nodes of the graph.
        let node = unsafe { add_copy(device, graph, after, copy) }?;
        last_copies.insert(&copy.at, node);
    }
    let mut bypassed = FxHashSet::default();
    // Not in the map's order, since an update in place needs the same edges in the same order.
    for copy in copies {
        let Some(last_copy) = last_copies.remove(&copy.at) else { continue };
        for follower in topology.followers(&copy.at) {
            // SAFETY: both nodes are in the graph.
            unsafe { driver!(cuGraphAddDependencies(graph, &last_copy, &follower, 1)) }?;
            bypassed.extend(copy.at.iter().map(|&node| (node, follower)));
        }
    }
    // The copies imply these edges now. The driver would take each for a branch that needs a stream.
    for edge in edges.iter().filter(|edge| bypassed.contains(&(edge.from, edge.to))) {
        // SAFETY: the caller's promise, and the driver has listed this edge.
        unsafe { remove_edge(graph, edge) }?;
    }
    Ok(())
}

/// # Safety
/// As for [`splice`], and `after` holds nodes of `graph`.
unsafe fn add_copy(
    device: &Device,
    graph: CUgraph,
    after: &[CUgraphNode],
    copy: &SplicedCopy,
) -> Result<CUgraphNode> {
    let params = CUDA_MEMCPY3D {
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcDevice: copy.from,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstDevice: copy.to,
        WidthInBytes: copy.bytes,
        Height: 1,
        Depth: 1,
        ..Default::default()
    };
    let nodes = node_array(after);
    let context = device.as_raw();
    let mut node = null_mut();
    // SAFETY: the caller's promise, and `node` is writable.
    unsafe {
        driver!(cuGraphAddMemcpyNode(&mut node, graph, nodes, after.len(), &params, context))
    }?;
    Ok(node)
}

/// A graph's nodes and edges, before any copy is added.
struct Topology {
    roots: Vec<CUgraphNode>,
    successors: FxHashMap<CUgraphNode, Vec<CUgraphNode>>,
}

impl Topology {
    fn new(
        mut nodes: Vec<CUgraphNode>,
        edges: impl Iterator<Item = (CUgraphNode, CUgraphNode)>,
    ) -> Self {
        let mut successors: FxHashMap<_, Vec<_>> = FxHashMap::default();
        let mut has_predecessor = FxHashSet::default();
        for (from, to) in edges {
            successors.entry(from).or_default().push(to);
            has_predecessor.insert(to);
        }
        nodes.retain(|node| !has_predecessor.contains(node));
        Self { roots: nodes, successors }
    }

    /// The first nodes that follow every node of `point`. Each other node that does follows one of
    /// these. The driver may leave out an edge that others imply, so this looks past direct edges.
    fn followers(&self, point: &Point) -> Vec<CUgraphNode> {
        if point.is_empty() {
            return self.roots.clone();
        }
        let mut followers = Vec::new();
        // For each node, the nodes of `point` that it is known to follow.
        let mut followed: FxHashMap<CUgraphNode, FxHashSet<CUgraphNode>> = FxHashMap::default();
        let origins: FxHashSet<_> = point.iter().copied().collect();
        let mut to_visit: VecDeque<_> = point.iter().map(|&origin| (origin, origin)).collect();
        while let Some((node, origin)) = to_visit.pop_front() {
            if followed.get(&node) == Some(&origins) {
                continue;
            }
            for &successor in self.successors.get(&node).into_iter().flatten() {
                let known = followed.entry(successor).or_default();
                if !known.insert(origin) {
                    continue;
                }
                if known.len() == origins.len() {
                    followers.push(successor);
                } else {
                    to_visit.push_back((successor, origin));
                }
            }
        }
        followers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In a graph whose nodes are numbered from 1 to 6.
    fn followers(edges: &[(usize, usize)], point: &[usize]) -> Vec<usize> {
        let node = std::ptr::without_provenance_mut;
        let edges = edges.iter().map(|&(from, to)| (node(from), node(to)));
        let topology = Topology::new((1..=6).map(node).collect(), edges);
        let point = point.iter().copied().map(node).collect();
        topology.followers(&point).into_iter().map(|follower| follower.addr()).collect()
    }

    #[test]
    fn followers_follow_the_whole_point() {
        let edges = [(1, 3), (2, 4), (3, 4), (4, 5), (1, 6)];
        assert_eq!(followers(&edges, &[]), [1, 2]);
        assert_eq!(followers(&edges, &[1]), [3, 6]);
        assert_eq!(followers(&edges, &[1, 2]), [4]);
        assert_eq!(followers(&edges, &[1, 3]), [4]);
        assert_eq!(followers(&edges, &[5]), [0; 0]);
    }
}
