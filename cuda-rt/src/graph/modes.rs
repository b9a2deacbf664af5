//! How a graph's kernels are launched, as far as an update in place must not change that.
//!
//! `cuGraphExecUpdate` reports success for a new cluster size, and goes on using the old one. This asks
//! the driver, since other libraries' launches and those of inner graphs count too.

use cuda_sys::driver::{
    CUfunction, CUfunction_attribute as Attribute, CUgraphNode, CUgraphNodeType as Type,
    CUlaunchAttributeID, CUlaunchAttributeValue,
};
use rustc_hash::FxHashMap;

use super::inspect::{child_of, edges_of, nodes_of, params_of};
use crate::capture::Captured;
use crate::device::DeviceAttribute;
use crate::error::{Result, driver};

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Modes {
    clusters: Vec<Clustered>,
    /// The place of each programmatic edge among all edges, and its port.
    early_edges: Vec<(usize, u8)>,
}

#[derive(Debug, PartialEq, Eq)]
struct Clustered {
    /// Its place among all nodes.
    node: usize,
    /// The size that the launch gives, and the kernel's own. Zeros stand for none.
    sizes: [[u32; 3]; 2],
    /// The address of its context. Not every partition has room for every cluster.
    context: usize,
}

impl Modes {
    pub(super) fn of(captured: &Captured) -> Result<Self> {
        let (device, mut modes) = (&captured.device, Self::default());
        let _current = device.context().enter("Graph::update")?;
        if device.capability(DeviceAttribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? == 0 {
            return Ok(modes);
        }
        let source = captured.source.lock();
        let mut graphs =
            Vec::from_iter(captured.bodies.iter().chain([&*source]).map(|it| it.get()));
        let (mut nodes, mut edges, mut own_sizes) = (0.., 0.., FxHashMap::default());
        while let Some(graph) = graphs.pop() {
            // SAFETY: the source and all within it are alive and locked, and so are their kernels.
            unsafe {
                for ((node, kind), at) in nodes_of(graph)?.into_iter().zip(&mut nodes) {
                    if kind == Type::CU_GRAPH_NODE_TYPE_GRAPH {
                        graphs.push(child_of(node)?);
                    } else if kind == Type::CU_GRAPH_NODE_TYPE_KERNEL
                        && let Ok(params) = params_of(node)
                    {
                        let own =
                            own_sizes.entry(params.func).or_insert_with(|| own_size(params.func));
                        let (sizes, context) = ([launch_size(node)?, *own], params.ctx.addr());
                        if sizes != [[0; 3]; 2] {
                            modes.clusters.push(Clustered { node: at, sizes, context });
                        }
                    }
                }
                let all = edges_of(graph)?.into_iter().zip(&mut edges);
                let early = all.filter(|(edge, _)| edge.data.type_ != 0);
                modes.early_edges.extend(early.map(|(edge, at)| (at, edge.data.from_port)));
            }
        }
        Ok(modes)
    }
}

/// # Safety
/// `node` is a kernel node, and no other thread uses its graph.
unsafe fn launch_size(node: CUgraphNode) -> Result<[u32; 3]> {
    let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    let mut value = CUlaunchAttributeValue::default();
    // SAFETY: the caller's promise. `value` is writable, and starts as zeros.
    unsafe {
        driver!(cuGraphKernelNodeGetAttribute(node, id, &mut value))?;
        Ok([value.clusterDim.x, value.clusterDim.y, value.clusterDim.z])
    }
}

/// A kernel's `__cluster_dims__`.
///
/// # Safety
/// `function` is alive or null.
unsafe fn own_size(function: CUfunction) -> [u32; 3] {
    let read = |which| {
        let mut size = 0;
        // SAFETY: the caller's promise, and `size` is writable.
        let _ = unsafe { driver!(cuFuncGetAttribute(&mut size, which, function)) };
        size.cast_unsigned()
    };
    [
        Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
        Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
        Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    ]
    .map(read)
}
