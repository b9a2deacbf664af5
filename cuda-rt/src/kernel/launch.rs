//! Launching a kernel: the public call, and the general path through `submit`.
//!
//! [`super::warm`] has the common case, [`super::check`] the checks, and [`super::enqueue`] the
//! driver's calls.

use std::ffi::c_void;
use std::panic::Location;
use std::ptr::null_mut;

use cuda_sys::driver::CUgraphNode;

use super::checked::{Operands, submit_checked};
use super::config::Mode;
use super::enqueue::enqueue;
use super::warm::try_warm_launch;
use super::{Args, Argument, Kernel, LaunchConfig};
use crate::base::error::{Error, Result};
use crate::base::process::Raw;
use crate::base::source_line::SourceLine;
use crate::device::Use;
use crate::driver::settings::SETTINGS;
use crate::stream::{Operation, Stream, capture};
use crate::track::{Access, StreamGuard, room};

pub(super) const CALL: &str = "Stream::launch";

/// What a graph remembers of a launch.
pub(crate) struct CapturedLaunch {
    pub(crate) node: Raw<CUgraphNode>,
    pub(crate) kernel: Kernel,
    pub(crate) mode: Mode,
    /// How many operations the launch counts as. See `track::room`.
    pub(crate) operations: usize,
}

/// Whose launch it is. `Graph::kernels` lists only the user's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Launcher {
    User,
    Crate,
}

impl Stream {
    /// Queues a kernel.
    ///
    /// From CUDA 12.4, a wrong number or size of arguments is an error before anything runs. A
    /// [`TypedKernel`](crate::TypedKernel) checks their types too.
    ///
    /// ```no_run
    /// # use cuda_rt::*;
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// # let source = r#"extern "C" __global__ void saxpy(float *y, const float *x, float a, size_t n) {
    /// #     if (threadIdx.x < n) y[threadIdx.x] += a * x[threadIdx.x];
    /// # }"#;
    /// # let module = Module::load(stream.device(), nvrtc::Program::new(source).compile(stream.device())?)?;
    /// # let saxpy = module.kernel("saxpy")?;
    /// let x = stream.upload(&[1.0f32, 2.0])?;
    /// let mut y = stream.upload(&[10.0f32, 20.0])?;
    /// let n = x.len().min(y.len());
    /// // SAFETY: `saxpy(float *y, const float *x, float a, size_t n)` stays below `n`.
    /// unsafe { stream.launch(&saxpy, LaunchConfig::for_elements(n), (&mut y, &x, 2.0f32, n)) }?;
    /// assert_eq!(stream.download(&y)?, [12.0, 24.0]);
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the arguments do not fit the kernel, the kernel
    /// or a texture is on another device, or the device cannot run that configuration.
    /// [`InUse`](crate::ErrorKind::InUse) while a buffer is mapped on the host. A fault in the kernel is
    /// reported by a later call, which names this launch among its suspects. With `CUDA_RT_CHECK=1` the
    /// launch waits, and gives that fault itself, or [`BadWrite`](crate::ErrorKind::BadWrite).
    ///
    /// # Safety
    /// The [arguments](crate::Arg) have the types of the kernel's parameters. The kernel stays
    /// within each buffer or view, and writes only those passed mutably or declared as written. It never writes a
    /// `ReadOnlyBuffer`, not even through a tensor map. Whatever it reaches through a raw address is
    /// declared with [`Reaching`](crate::args::Reaching), or else alive and ordered by other means. A
    /// [programmatic dependent](LaunchConfig::programmatic_dependent) waits before it touches a
    /// buffer. In a capture, all this holds for every replay, whatever the buffers hold by then. In
    /// a [parallel](Stream::capture_in_parallel) one, the stream's order is no such other means.
    #[doc(alias = "cuLaunchKernel", alias = "cuLaunchKernelEx", alias = "cudaLaunchKernel")]
    #[inline]
    #[track_caller]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl Args,
    ) -> Result<()> {
        let line = SourceLine(Location::caller());
        // SAFETY: the caller's promise.
        args.with(|arguments, pointers| unsafe {
            match try_warm_launch(self, kernel, &config, arguments, pointers, line) {
                Some(outcome) => outcome,
                None => {
                    submit_launch(self, kernel, &config, arguments, pointers, Launcher::User, line)
                }
            }
        })
    }

    /// Launches one thread of this crate's own kernel, which a graph does not list among the user's.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    pub(crate) unsafe fn launch_unlisted(&self, kernel: &Kernel, args: impl Args) -> Result<()> {
        let config = LaunchConfig::new(1, 1);
        let line = SourceLine::caller();
        // SAFETY: the caller's promise.
        args.with(|arguments, pointers| unsafe {
            submit_launch(self, kernel, &config, arguments, pointers, Launcher::Crate, line)
        })
    }
}

/// How many operations a launch counts as.
#[inline(always)]
pub(super) fn count_operations(arguments: &[Argument<'_>]) -> usize {
    room::launch_operations(arguments.iter().map(|argument| argument.size).sum())
}

/// # Safety
/// As for [`Stream::launch`].
#[inline(never)]
unsafe fn submit_launch(
    stream: &Stream,
    kernel: &Kernel,
    config: &LaunchConfig,
    arguments: &[Argument<'_>],
    pointers: &mut [*mut c_void],
    launcher: Launcher,
    line: SourceLine,
) -> Result<()> {
    let _line = line.make_current();
    let _current = stream.queue().context().enter(CALL)?;
    let shape = kernel.prepare(CALL, stream.device(), config, arguments, pointers)?;
    if shape.is_empty() {
        return Ok(());
    }
    if let Some(partition) = stream.queue().partition() {
        kernel.check_fits_partition(CALL, partition, &shape)?;
    }
    let takes_signal = arguments.iter().any(|argument| argument.is_signal);
    if takes_signal {
        SETTINGS.check_launches_return(CALL)?;
    }
    let operation = Operation {
        line: line.or_current(),
        count: count_operations(arguments),
        may_wait: takes_signal,
        follows_directly: shape.mode.programmatic,
        may_overlap: true,
        is_retried: true,
        ..Operation::new(CALL)
    };
    let mut work = |guard: &mut StreamGuard<'_>| {
        // SAFETY: `prepare` has pointed `pointers` at the arguments, for which the caller vouches.
        unsafe { enqueue(guard.raw(), kernel, &shape, pointers) }
            .map_err(|error| launched_at(error, operation.line))?;
        if launcher == Launcher::User && guard.is_captured() {
            note_captured(guard, kernel, shape.mode, operation.count)?;
        }
        Ok(())
    };
    let uses = kernel.uses(arguments);
    submit_checked(
        stream,
        operation,
        kernel.name(),
        kernel.0.label,
        Operands::Launch(arguments),
        uses,
        &mut work,
    )
}

/// Adds the user's line to the driver's refusal of a launch. With `CUDA_LAUNCH_BLOCKING=1`, that may be
/// the kernel's own fault.
#[cold]
pub(super) fn launched_at(error: Error, line: SourceLine) -> Error {
    error.with_detail(format_args!("the launch is at {line}"))
}

/// Adds the node that was just captured to the capture's list of launches.
fn note_captured(
    guard: &StreamGuard<'_>,
    kernel: &Kernel,
    mode: Mode,
    operations: usize,
) -> Result<()> {
    // The node cannot be taken back, so another try would put the launch into the graph twice.
    let nodes = capture::frontier(guard).inspect_err(|_| capture::spoil(CALL))?.nodes;
    let node = Raw::new(nodes.last().copied().unwrap_or(null_mut()));
    capture::with(CALL, |session| {
        session.uses.note_launch();
        let launches = session.extras.get::<Vec<CapturedLaunch>>();
        launches.push(CapturedLaunch { node, kernel: kernel.clone(), mode, operations });
        Ok(())
    })
}

impl Kernel {
    /// All that a launch with `arguments` uses.
    #[inline]
    pub(crate) fn uses<'a>(
        &'a self,
        arguments: &'a [Argument<'a>],
    ) -> impl Iterator<Item = Use<'a>> + Clone {
        let loans = arguments.iter().filter_map(|argument| argument.loan.as_ref());
        loans.flat_map(|loan| loan.all_uses()).chain([self.module_use()])
    }

    /// The use that keeps the module loaded, and orders the launch against uses of its globals.
    #[inline(always)]
    pub(super) fn module_use(&self) -> Use<'_> {
        Use::whole(&self.0.module, Access::Read)
    }
}
