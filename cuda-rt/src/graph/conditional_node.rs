//! Adding a conditional node to this thread's capture.
//!
//! The node tests a *condition*, which only device code can set. So a small kernel before the node, and
//! at the end of a loop's body, copies the user's flag into the condition.
//!
//! The body is captured on the user's own streams, so that the same code, and libraries bound to those
//! streams, work inside it. For that the outer capture is stopped, and resumed after the node.

use std::ptr::{null, null_mut};
use std::sync::Arc;

pub(super) use cuda_sys::driver::CUgraphConditionalNodeType as NodeType;
use cuda_sys::driver::{
    CUfunction, CUgraph, CUgraphConditionalHandle, CUgraphNode, CUgraphNodeParams, CUgraphNodeType,
};
use cuda_sys::{Library, Version};

use super::body::{BodyKind, begin_body, end_body};
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Local, Resource};
use crate::image::Image;
use crate::kernel::{Kernel, Loaded, Module};
use crate::memory::View;
use crate::stream::Stream;
use crate::stream::capture::{self, Frontier, Nested, OpenBody};

/// The first driver that has `else` and `switch`.
const SEVERAL_BODIES_SINCE: Version = Version::new(12, 8);

const SETTER_NAME: &str = "cuda_rt_set_condition";

/// Copies a flag into a condition. The driver supplies the function.
const SETTER: &str = "
.version 7.0
.target sm_50
.address_size 64
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.visible .entry cuda_rt_set_condition(.param .u64 condition, .param .u64 flag)
{
    .reg .b64 %condition, %flag;
    .reg .b32 %value;
    ld.param.u64 %condition, [condition];
    ld.param.u64 %flag, [flag];
    ld.u32 %value, [%flag];
    {
        .param .b64 handle;
        .param .b32 value;
        st.param.b64 [handle], %condition;
        st.param.b32 [value], %value;
        call.uni cudaGraphSetConditional, (handle, value);
    }
    ret;
}
";

/// The kernel of [`SETTER`], loaded on one device. A `Kernel` would keep that device open.
struct ConditionSetter {
    module: Arc<Loaded>,
    function: Raw<CUfunction>,
}

impl Local for ConditionSetter {
    fn new(device: &Device) -> Result<Self> {
        let module = Loaded::new(device, "Stream::capture", &Image::parse(SETTER.as_bytes())?)?;
        let kernel = Module::from_loaded(device, module.clone()).kernel(SETTER_NAME)?;
        Ok(Self { module, function: Raw::new(kernel.as_raw()) })
    }
}

impl ConditionSetter {
    fn kernel(&self, device: &Device) -> Result<Kernel> {
        let module = Arc::new(Resource::owning(device, 0, self.module.clone()));
        // SAFETY: the function is in that module.
        unsafe { Kernel::new(module, self.function.get(), SETTER_NAME) }
    }
}

/// A node whose first body is being captured. If it is dropped instead of ended, the capture fails.
pub(super) struct ConditionalNode {
    call: &'static str,
    setter: Kernel,
    condition: CUgraphConditionalHandle,
    node: CUgraphNode,
    /// The graphs of all its bodies.
    graphs: Vec<CUgraph>,
    first_body: OpenBody,
    /// The node and its bodies belong to the capture, so that must outlast them.
    _nested: Nested,
}

impl ConditionalNode {
    /// Adds a node that tests `flag`, of one element, and has `body_count` bodies, at least one. Then
    /// begins the first body.
    pub(super) fn begin(
        stream: &Stream,
        call: &'static str,
        kind: NodeType,
        body_count: usize,
        flag: View<'_, u32>,
    ) -> Result<Self> {
        check_driver(call, body_count > 1 || kind == NodeType::CU_GRAPH_COND_TYPE_SWITCH)?;
        let device = stream.device();
        let _current = device.context().enter(call)?;
        let setter = device.local::<ConditionSetter>()?.kernel(device)?;
        capture::admit(stream, call)?;
        let outer = capture::frontier(&stream.queue().lock_any(call)?)?.graph;
        let context = match stream.queue().partition() {
            Some(partition) => partition.context.get(),
            None => device.as_raw(),
        };
        let mut condition = 0;
        // SAFETY: the graph and the context are alive, and `condition` is writable.
        unsafe { driver!(cuGraphConditionalHandleCreate(&mut condition, outer, context, 0, 0)) }?;
        // SAFETY: the kernel reads one word of the flag, and the condition belongs to this graph.
        unsafe { stream.launch_unlisted(&setter, (condition, flag)) }
            .inspect_err(|_| capture::spoil(call))?;

        let mut params = CUgraphNodeParams {
            type_: CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL,
            ..Default::default()
        };
        // SAFETY: the union is zeroed, which is a valid `conditional`.
        let conditional = unsafe { &mut params.conditional };
        conditional.handle = condition;
        conditional.type_ = kind;
        conditional.size = body_count as _;
        conditional.ctx = context;
        let mut node = null_mut();
        let mut graphs = Vec::new();
        let add_node = |outer: &Frontier| {
            // SAFETY: the capture owns the frontier's graph and nodes. On success the driver points
            // the parameters at the bodies, which live as long as that graph.
            unsafe {
                driver!(cuGraphAddNode_v2(
                    &mut node,
                    outer.graph,
                    outer.nodes.as_ptr(),
                    null(),
                    outer.nodes.len(),
                    &mut params
                ))?;
                graphs
                    .extend(std::slice::from_raw_parts(params.conditional.phGraph_out, body_count));
            }
            Ok((node, graphs[0]))
        };
        // SAFETY: `add_node` returns the node that it has added, and its first body.
        let first_body = unsafe { begin_body(call, add_node) }?;
        Ok(Self { call, setter, condition, node, graphs, first_body, _nested: Nested::enter() })
    }

    /// Copies `flag`, of one element, into the condition, for a loop's next round.
    pub(super) fn test_again(&self, stream: &Stream, flag: View<'_, u32>) -> Result<()> {
        // SAFETY: the kernel reads one word of the flag, and the condition is this node's.
        unsafe { stream.launch_unlisted(&self.setter, (self.condition, flag)) }
    }

    /// Ends a node that has one body.
    pub(super) fn end(self, kind: BodyKind) -> Result<()> {
        end_body(self.call, self.first_body, kind)
    }

    /// Calls `work` in each body, with the body's index, and ends the node.
    pub(super) fn fill_bodies(self, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let Self { call, node, graphs, first_body, _nested, .. } = self;
        work(0)?;
        end_body(call, first_body, BodyKind::Branch)?;
        for (index, graph) in graphs.into_iter().enumerate().skip(1) {
            // SAFETY: the node is the last of the current graph, and this is one of its bodies.
            let body = unsafe { begin_body(call, |_| Ok((node, graph))) }?;
            work(index)?;
            end_body(call, body, BodyKind::Branch)?;
        }
        Ok(())
    }
}

fn check_driver(call: &'static str, has_alternatives: bool) -> Result<()> {
    let unsupported = |why: String| Error::new(ErrorKind::Unsupported, call, why);
    if has_alternatives
        && let Some(version) = Library::Driver.load().ok().and_then(|driver| driver.version())
        && version < SEVERAL_BODIES_SINCE
    {
        return Err(unsupported(format!(
            "`else` and `switch` need CUDA {SEVERAL_BODIES_SINCE}, and the driver is {version}; \
             update it, or use `Stream::run_if`"
        )));
    }
    for function in
        ["cuGraphConditionalHandleCreate", "cuGraphAddNode_v2", "cuStreamBeginCaptureToGraph"]
    {
        Library::Driver.check(function).map_err(|missing| unsupported(missing.to_string()))?;
    }
    Ok(())
}
