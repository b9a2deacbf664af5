//! `if` and `while` on the device.
//!
//! The body is captured on the user's own streams, so that the same code, and libraries bound to
//! those streams, work inside it. For that the outer capture is stopped, and resumed after the node.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use cuda_sys::Library;
use cuda_sys::driver::{
    CUfunction, CUgraph, CUgraphConditionalHandle, CUgraphConditionalNodeType as Type, CUgraphNode,
    CUgraphNodeParams, CUgraphNodeType,
};

use crate::capture::{self, Body};
use crate::device::{Device, get_or_make};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::image::Image;
use crate::kernel::{Kernel, Loaded, Module};
use crate::memory::{View, ViewMut};
use crate::process::Raw;
use crate::stream::Stream;
use crate::track::Resource;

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
pub(crate) struct ConditionSetter(Arc<Loaded>, Raw<CUfunction>);

impl ConditionSetter {
    fn load(device: &Device) -> Result<Self> {
        let loaded = Loaded::new(device, "Stream::capture", &Image::parse(SETTER.as_bytes())?)?;
        let kernel = Module::from_loaded(device, loaded.clone()).kernel(SETTER_NAME)?;
        Ok(Self(loaded, Raw::new(kernel.as_raw())))
    }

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
    #[doc(alias = "CU_GRAPH_COND_TYPE_IF")]
    pub fn run_if<'a>(
        &self,
        flag: impl Into<View<'a, u32>>,
        body: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        const CALL: &str = "Stream::run_if";
        let flag = check_flag(CALL, flag.into())?;
        if !capture::is_active() {
            return if self.is_set(flag)? { body(self) } else { Ok(()) };
        }
        let node = Conditional::begin(self, CALL, Type::CU_GRAPH_COND_TYPE_IF, flag)?;
        body(self)?;
        node.end()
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
            while self.is_set(flag.view())? {
                body(self, flag.view_mut())?;
            }
            return Ok(());
        }
        let node = Conditional::begin(self, CALL, Type::CU_GRAPH_COND_TYPE_WHILE, flag.view())?;
        body(self, flag.view_mut())?;
        // SAFETY: as in `Conditional::begin`.
        unsafe { self.launch_unlisted(&node.setter, (node.condition, flag.view())) }?;
        node.end()
    }

    fn is_set(&self, flag: View<'_, u32>) -> Result<bool> {
        let mut value = [0];
        self.download_into(&mut value, flag).map(|()| value != [0])
    }
}

fn check_flag<'a>(call: &'static str, flag: View<'a, u32>) -> Result<View<'a, u32>> {
    match flag.len() {
        1 => Ok(flag),
        len => Err(Error::invalid(call, format!("the flag has {len} elements; slice it to one"))),
    }
}

/// A node whose body is being captured. If it is dropped instead of ended, the capture fails.
struct Conditional {
    call: &'static str,
    setter: Kernel,
    condition: CUgraphConditionalHandle,
    body: Body,
}

impl Conditional {
    fn begin(stream: &Stream, call: &'static str, kind: Type, flag: View<'_, u32>) -> Result<Self> {
        for function in
            ["cuGraphConditionalHandleCreate", "cuGraphAddNode_v2", "cuStreamBeginCaptureToGraph"]
        {
            Library::Driver
                .check(function)
                .map_err(|why| Error::new(ErrorKind::Unsupported, call, why.to_string()))?;
        }
        let device = stream.device();
        let _current = device.context().enter(call)?;
        let setter =
            get_or_make(&device.parts().condition_setter, || ConditionSetter::load(device))?;
        let setter = setter.kernel(device)?;
        capture::admit(stream, call)?;
        let (outer, _) = capture::frontier(&stream.queue().lock_any(call)?)?;
        let mut condition = 0;
        // SAFETY: the graph and the context are alive, and `condition` is writable.
        unsafe {
            driver!(cuGraphConditionalHandleCreate(&mut condition, outer, device.as_raw(), 0, 0))
        }?;
        // SAFETY: the kernel reads one word of the flag, and the condition belongs to this graph.
        unsafe { stream.launch_unlisted(&setter, (condition, flag)) }
            .inspect_err(|_| capture::spoil(call))?;

        let mut params = CUgraphNodeParams {
            type_: CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL,
            ..Default::default()
        };
        params.__bindgen_anon_1.conditional.handle = condition;
        params.__bindgen_anon_1.conditional.type_ = kind;
        params.__bindgen_anon_1.conditional.size = 1;
        params.__bindgen_anon_1.conditional.ctx = device.as_raw();
        let add_node = |outer: CUgraph, after: &[CUgraphNode]| {
            let mut node = null_mut();
            // SAFETY: `after` holds nodes of `outer`, which the capture owns. On success the driver
            // points the parameters at the one body, which lives as long as `outer`.
            unsafe {
                driver!(cuGraphAddNode_v2(
                    &mut node,
                    outer,
                    after.as_ptr(),
                    null(),
                    after.len(),
                    &mut params
                ))?;
                Ok((node, *params.__bindgen_anon_1.conditional.phGraph_out))
            }
        };
        // SAFETY: `add_node` returns the node that it has added, and its body.
        let body = unsafe { capture::begin_body(call, add_node) }?;
        Ok(Self { call, setter, condition, body })
    }

    fn end(self) -> Result<()> {
        self.body.end(self.call)
    }
}
