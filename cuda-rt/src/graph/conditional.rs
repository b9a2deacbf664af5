//! `if`, `switch` and `while` on the device.
//!
//! The body is captured on the user's own streams, so that the same code, and libraries bound to
//! those streams, work inside it. For that the outer capture is stopped, and resumed after the node.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use cuda_sys::driver::{
    CUfunction, CUgraph, CUgraphConditionalHandle, CUgraphConditionalNodeType as Type, CUgraphNode,
    CUgraphNodeParams, CUgraphNodeType,
};
use cuda_sys::{Library, Version};

use super::body::{Body, BodyKind, begin_body};
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Local, Resource};
use crate::image::Image;
use crate::kernel::{Kernel, Loaded, Module};
use crate::memory::{View, ViewMut};
use crate::stream::{Stream, capture};

/// The most cases of a switch.
const MOST_CASES: usize = 1024;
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

/// The kernel of [`SETTER`], loaded on one device.
struct ConditionSetter(Arc<Loaded>, Raw<CUfunction>);

impl Local for ConditionSetter {
    fn new(device: &Device) -> Result<Self> {
        let loaded = Loaded::new(device, "Stream::capture", &Image::parse(SETTER.as_bytes())?)?;
        let kernel = Module::from_loaded(device, loaded.clone()).kernel(SETTER_NAME)?;
        Ok(Self(loaded, Raw::new(kernel.as_raw())))
    }
}

impl ConditionSetter {
    fn kernel(&self, device: &Device) -> Result<Kernel> {
        // SAFETY: the function is in that module.
        unsafe {
            Kernel::new(
                Arc::new(Resource::owning(device, 0, self.0.clone())),
                self.1.get(),
                SETTER_NAME,
            )
        }
    }
}

impl Stream {
    /// Runs the work that `body` queues only if `flag`, one element, is not 0 when the stream gets
    /// there.
    ///
    /// In a capture this is a conditional node, which needs CUDA 12.3. Outside one, it downloads the
    /// flag, so the same code runs both ways.
    ///
    /// # Errors
    /// Those of `body`, which in a capture fail all of it. So does the
    /// [`Capture`](ErrorKind::Capture) error for a buffer that is allocated in `body` and outlives
    /// it, unless it clearly replaces no other. So for `x = f(x)`, copy the result into `x`.
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the flag is not one element, and
    /// [`Unsupported`](ErrorKind::Unsupported) in a capture before CUDA 12.3.
    /// [`WouldDeadlock`](ErrorKind::WouldDeadlock) behind a gate of this thread: outside a capture,
    /// or for the device's first conditional node, which loads a module.
    #[doc(alias = "CU_GRAPH_COND_TYPE_IF")]
    pub fn run_if<'a>(
        &self,
        flag: impl Into<View<'a, u32>>,
        body: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        const CALL: &str = "Stream::run_if";
        let flag = check_flag(CALL, flag.into())?;
        if !capture::is_active() {
            return if self.read_flag(flag)? != 0 { body(self) } else { Ok(()) };
        }
        let node = Conditional::begin(self, CALL, Type::CU_GRAPH_COND_TYPE_IF, 1, flag)?;
        body(self)?;
        node.end(BodyKind::Branch)
    }

    /// Like [`Stream::run_if`], with an `else`: `branch` is told whether the flag is set. It is one
    /// closure, so that both branches can write the same buffers. A capture calls it once for each.
    ///
    /// # Errors
    /// As for [`Stream::run_if`], and [`Unsupported`](ErrorKind::Unsupported) in a capture before
    /// CUDA 12.8.
    pub fn run_if_else<'a>(
        &self,
        flag: impl Into<View<'a, u32>>,
        mut branch: impl FnMut(&Stream, bool) -> Result<()>,
    ) -> Result<()> {
        const CALL: &str = "Stream::run_if_else";
        let flag = check_flag(CALL, flag.into())?;
        if !capture::is_active() {
            return branch(self, self.read_flag(flag)? != 0);
        }
        Conditional::begin(self, CALL, Type::CU_GRAPH_COND_TYPE_IF, 2, flag)?
            .fill_bodies(&mut |body| branch(self, body == 0))
    }

    /// Runs the work that `case` queues for the value of `index`, one element, when the stream gets
    /// there. Nothing runs if that is `cases` or more.
    ///
    /// A capture calls `case` for each value in turn. Outside one, this downloads the index.
    ///
    /// ```no_run
    /// # use cuda_rt::*;
    /// # fn demo(stream: &Stream, by_size: &[Graph], size: &DeviceBuffer<u32>) -> Result<()> {
    /// let (any_size, ()) = stream.capture(|stream| {
    ///     stream.run_switch(size, by_size.len(), |stream, size| stream.replay(&by_size[size]))
    /// })?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`Stream::run_if_else`], and [`InvalidInput`](ErrorKind::InvalidInput) if `cases` is
    /// not from 1 to 1,024.
    #[doc(alias = "CU_GRAPH_COND_TYPE_SWITCH")]
    pub fn run_switch<'a>(
        &self,
        index: impl Into<View<'a, u32>>,
        cases: usize,
        mut case: impl FnMut(&Stream, usize) -> Result<()>,
    ) -> Result<()> {
        const CALL: &str = "Stream::run_switch";
        let index = check_flag(CALL, index.into())?;
        if !(1..=MOST_CASES).contains(&cases) {
            let why = format!("a switch has 1 to {MOST_CASES} cases, and not {cases}");
            return Err(Error::invalid(CALL, why));
        }
        if !capture::is_active() {
            let chosen = self.read_flag(index)? as usize;
            return if chosen < cases { case(self, chosen) } else { Ok(()) };
        }
        Conditional::begin(self, CALL, Type::CU_GRAPH_COND_TYPE_SWITCH, cases, index)?
            .fill_bodies(&mut |body| case(self, body))
    }

    /// Repeats the work that `body` queues while `flag`, one element, is not 0. The flag is tested
    /// before each round, and `body` gets it to write.
    ///
    /// In a capture this is a conditional node, which needs CUDA 12.3: `body` is called once, and
    /// the loop runs with no help from the host. Outside one, `body` is called for each round. So
    /// it should queue the same work on every call.
    ///
    /// ```no_run
    /// # use cuda_rt::*;
    /// # fn demo(stream: &Stream, step: &Kernel, x: &mut DeviceBuffer<f32>) -> Result<()> {
    /// let (solver, ()) = stream.capture(|stream| {
    ///     let mut go_on = stream.upload(&[1u32])?;
    ///     stream.run_while(&mut go_on, |stream, go_on| {
    ///         // SAFETY: `step(float *x, unsigned *go_on)` uses one element of each.
    ///         unsafe { stream.launch(step, LaunchConfig::new(1, 1), (&mut *x, go_on)) }
    ///     })
    /// })?;
    /// stream.replay(&solver)
    /// # }
    /// ```
    ///
    /// # Errors
    /// As for [`Stream::run_if`]. In a capture, no buffer that is allocated in `body` may outlive it.
    #[doc(alias = "CU_GRAPH_COND_TYPE_WHILE", alias = "cudaGraphSetConditional")]
    pub fn run_while<'a>(
        &self,
        flag: impl Into<ViewMut<'a, u32>>,
        mut body: impl FnMut(&Stream, ViewMut<'_, u32>) -> Result<()>,
    ) -> Result<()> {
        const CALL: &str = "Stream::run_while";
        let mut flag = flag.into();
        check_flag(CALL, flag.view())?;
        if !capture::is_active() {
            while self.read_flag(flag.view())? != 0 {
                body(self, flag.view_mut())?;
            }
            return Ok(());
        }
        let node = Conditional::begin(self, CALL, Type::CU_GRAPH_COND_TYPE_WHILE, 1, flag.view())?;
        body(self, flag.view_mut())?;
        // SAFETY: as in `Conditional::begin`.
        unsafe { self.launch_unlisted(&node.setter, (node.condition, flag.view())) }?;
        node.end(BodyKind::Loop)
    }

    fn read_flag(&self, flag: View<'_, u32>) -> Result<u32> {
        let mut value = [0];
        self.download_into(&mut value, flag).map(|()| value[0])
    }
}

fn check_flag<'a>(call: &'static str, flag: View<'a, u32>) -> Result<View<'a, u32>> {
    match flag.len() {
        1 => Ok(flag),
        len => Err(Error::invalid(call, format!("the flag has {len} elements; slice it to one"))),
    }
}

fn check_driver(call: &'static str, has_alternatives: bool) -> Result<()> {
    let version = Library::Driver.load().ok().and_then(|driver| driver.version());
    if let Some(old) = version.filter(|&version| has_alternatives && version < SEVERAL_BODIES_SINCE)
    {
        let why = format!(
            "`else` and `switch` need CUDA {SEVERAL_BODIES_SINCE}, and the driver is {old}; update it, or use `Stream::run_if`"
        );
        return Err(Error::new(ErrorKind::Unsupported, call, why));
    }
    for function in
        ["cuGraphConditionalHandleCreate", "cuGraphAddNode_v2", "cuStreamBeginCaptureToGraph"]
    {
        Library::Driver
            .check(function)
            .map_err(|why| Error::new(ErrorKind::Unsupported, call, why.to_string()))?;
    }
    Ok(())
}

/// A node whose body is being captured. If it is dropped instead of ended, the capture fails.
struct Conditional {
    call: &'static str,
    setter: Kernel,
    condition: CUgraphConditionalHandle,
    node: CUgraphNode,
    /// The graphs of all its bodies.
    graphs: Vec<CUgraph>,
    body: Body,
}

impl Conditional {
    /// Adds a node with `count` bodies, and begins the first.
    fn begin(
        stream: &Stream,
        call: &'static str,
        kind: Type,
        count: usize,
        flag: View<'_, u32>,
    ) -> Result<Self> {
        check_driver(call, count > 1 || kind == Type::CU_GRAPH_COND_TYPE_SWITCH)?;
        let device = stream.device();
        let _current = device.context().enter(call)?;
        let setter = device.local::<ConditionSetter>()?.kernel(device)?;
        capture::admit(stream, call)?;
        let (outer, _) = capture::frontier(&stream.queue().lock_any(call)?)?;
        let context =
            stream.queue().partition().map_or(device.as_raw(), |green| green.context.get());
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
        conditional.size = count as _;
        conditional.ctx = context;
        let (mut node, mut graphs) = (null_mut(), Vec::new());
        let add_node = |outer: CUgraph, after: &[CUgraphNode]| {
            // SAFETY: `after` holds nodes of `outer`, which the capture owns. On success the driver
            // points the parameters at the bodies, which live as long as `outer`.
            unsafe {
                driver!(cuGraphAddNode_v2(
                    &mut node,
                    outer,
                    after.as_ptr(),
                    null(),
                    after.len(),
                    &mut params
                ))?;
                graphs.extend(std::slice::from_raw_parts(params.conditional.phGraph_out, count));
            }
            Ok((node, graphs[0]))
        };
        // SAFETY: `add_node` returns the node that it has added, and its body.
        let body = unsafe { begin_body(call, add_node) }?;
        Ok(Self { call, setter, condition, node, graphs, body })
    }

    /// Calls `work` in each body, with its index, and ends the node.
    fn fill_bodies(self, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let Self { call, node, graphs, body, .. } = self;
        work(0)?;
        body.end(call, BodyKind::Branch)?;
        for (index, graph) in graphs.into_iter().enumerate().skip(1) {
            // SAFETY: the node is the last of the current graph, and this is one of its bodies.
            let body = unsafe { begin_body(call, |_, _| Ok((node, graph))) }?;
            work(index)?;
            body.end(call, BodyKind::Branch)?;
        }
        Ok(())
    }

    fn end(self, kind: BodyKind) -> Result<()> {
        self.body.end(self.call, kind)
    }
}
