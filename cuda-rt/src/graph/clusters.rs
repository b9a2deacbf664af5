//! The cluster sizes of a graph's kernels, which an update in place must not change.
//!
//! `cuGraphExecUpdate` reports success for a new size, and may go on using the old one. This asks the
//! driver, since other libraries' launches and those of inner graphs count too.

use cuda_sys::driver::{
    CUgraphNode, CUgraphNodeType as Type, CUlaunchAttributeID, CUlaunchAttributeValue,
};

use super::Captured;
use super::inspect::{child_of, context_of, nodes_of};
use crate::base::error::{Result, driver};
use crate::device::DeviceAttribute;

/// A kernel node that runs in clusters.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Clustered {
    /// Its place among all nodes.
    node: usize,
    size: [u32; 3],
    /// The address of its context. Not every partition has room for every cluster.
    context: usize,
}

pub(super) fn clusters_of(captured: &Captured) -> Result<Vec<Clustered>> {
    let (device, mut clusters) = (&captured.device, Vec::new());
    let _current = device.context().enter("Graph::update")?;
    if device.capability(DeviceAttribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? == 0 {
        return Ok(clusters);
    }
    let (source, mut places) = (captured.source.lock(), 0..);
    let mut graphs = Vec::from_iter(captured.bodies.iter().chain([&*source]).map(|it| it.get()));
    while let Some(graph) = graphs.pop() {
        // SAFETY: the source and all within it are alive and locked.
        unsafe {
            for ((node, kind), at) in nodes_of(graph)?.into_iter().zip(&mut places) {
                if kind == Type::CU_GRAPH_NODE_TYPE_GRAPH {
                    graphs.push(child_of(node)?);
                } else if kind == Type::CU_GRAPH_NODE_TYPE_KERNEL
                    && let Ok(context) = context_of(node)
                    && let size = cluster_size(node)?
                    && size != [0; 3]
                {
                    clusters.push(Clustered { node: at, size, context: context.addr() });
                }
            }
        }
    }
    Ok(clusters)
}

/// That of the launch, or the kernel's `__cluster_dims__`, or else zeros.
///
/// # Safety
/// `node` is a kernel node, and no other thread uses its graph.
unsafe fn cluster_size(node: CUgraphNode) -> Result<[u32; 3]> {
    let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    let mut value = CUlaunchAttributeValue::default();
    // SAFETY: the caller's promise. `value` is writable, and starts as zeros.
    unsafe {
        driver!(cuGraphKernelNodeGetAttribute(node, id, &mut value))?;
        Ok([value.clusterDim.x, value.clusterDim.y, value.clusterDim.z])
    }
}
