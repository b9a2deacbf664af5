//! The cluster sizes of a graph's kernels, which an update in place must not change.
//!
//! `cuGraphExecUpdate` reports success for a new size, and may go on using the old one. This asks the
//! driver, since other libraries' launches and those of inner graphs count too.

use cuda_sys::driver::{
    CUgraphNode, CUgraphNodeType as Type, CUlaunchAttributeID, CUlaunchAttributeValue,
};

use super::{Captured, node_params};
use crate::base::error::{Result, driver};
use crate::device::DeviceAttribute;

/// A kernel node that runs in clusters.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Clustered {
    /// Its place among all nodes.
    place: usize,
    size: [u32; 3],
    /// The address of its context. Not every partition has room for every cluster.
    context: usize,
}

pub(super) fn clusters_of(captured: &Captured) -> Result<Vec<Clustered>> {
    let device = &captured.device;
    let _current = device.context().enter("Graph::update")?;
    let mut clusters = Vec::new();
    if device.capability(DeviceAttribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? == 0 {
        return Ok(clusters);
    }
    let mut place = 0;
    captured.visit_nodes(|node, kind| {
        place += 1;
        if kind != Type::CU_GRAPH_NODE_TYPE_KERNEL {
            return Ok(());
        }
        // SAFETY: `visit_nodes` keeps other threads off the node.
        let Ok(params) = (unsafe { node_params::of(node) }) else {
            // A node whose parameters the driver does not give is left out.
            return Ok(());
        };
        // SAFETY: as above, and it is a kernel node.
        let size = unsafe { cluster_size(node) }?;
        if size != [0; 3] {
            clusters.push(Clustered { place, size, context: params.ctx.addr() });
        }
        Ok(())
    })?;
    Ok(clusters)
}

/// The cluster size of the launch, or the kernel's `__cluster_dims__`, or else zeros.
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
