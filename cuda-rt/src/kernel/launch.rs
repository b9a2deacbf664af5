//! Checking a launch, and queueing it.

use std::ffi::c_void;
use std::ptr::null_mut;

use cuda_sys::driver::{CUgraphNode, CUlaunchAttribute, CUlaunchAttributeID as Id, CUstream};

use super::cluster::dimension_attribute;
use super::config::Mode;
use super::{Args, Argument, Kernel, LaunchConfig, Shape};
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Use, check_reach, with_reclaim};
use crate::driver::Green;
use crate::driver::settings::SETTINGS;
use crate::stream::{Operation, Stream, capture, submit, try_take_over};
use crate::track::{Access, StreamGuard, room};

const CALL: &str = "Stream::launch";

/// What a graph remembers of a launch.
pub(crate) struct CapturedLaunch {
    pub(crate) node: Raw<CUgraphNode>,
    pub(crate) kernel: Kernel,
    pub(crate) mode: Mode,
    /// What it counts as. See `track::room`.
    pub(crate) operations: usize,
}

impl Stream {
    /// Queues a kernel.
    ///
    /// From CUDA 12.4, a wrong number or size of arguments is an error before anything runs. A
    /// [`TypedKernel`](crate::TypedKernel) checks their types too.
    ///
    /// ```no_run
    /// # use cuda_rt::*;
    /// # fn demo(stream: &Stream, saxpy: &Kernel, x: &DeviceBuffer<f32>, y: &mut DeviceBuffer<f32>) -> Result<()> {
    /// let n = x.len().min(y.len());
    /// // SAFETY: `saxpy(float *y, const float *x, float a, size_t n)` stays below `n`.
    /// unsafe { stream.launch(saxpy, LaunchConfig::for_elements(n), (y, x, 2.0f32, n)) }
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the arguments do not fit the kernel, the kernel
    /// or a texture is on another device, or the device cannot run that configuration.
    /// [`InUse`](ErrorKind::InUse) while a buffer is mapped on the host. A fault in the kernel is
    /// reported by a later call.
    ///
    /// # Safety
    /// The [arguments](crate::Arg) have the types of the kernel's parameters. The kernel stays
    /// within each buffer or view, and writes only those passed mutably. It never writes a
    /// `ReadOnlyBuffer`, not even through a tensor map. Whatever it reaches through a raw address is
    /// declared with [`Reaching`](crate::args::Reaching), or else alive and ordered by other means. A
    /// [programmatic dependent](LaunchConfig::programmatic_dependent) waits before it touches a
    /// buffer. In a capture, all this holds for every replay, whatever the buffers hold by then.
    #[doc(alias = "cuLaunchKernel", alias = "cuLaunchKernelEx", alias = "cudaLaunchKernel")]
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl Args,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        args.with(|arguments, pointers| unsafe {
            warm_launch(self, kernel, &config, arguments, pointers)
                .unwrap_or_else(|| launch(self, kernel, &config, arguments, pointers, true))
        })
    }

    /// A launch of our own, which a graph does not list among the user's.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    pub(crate) unsafe fn launch_unlisted(&self, kernel: &Kernel, args: impl Args) -> Result<()> {
        let config = LaunchConfig::new(1, 1);
        // SAFETY: the caller's promise.
        args.with(|arguments, pointers| unsafe {
            launch(self, kernel, &config, arguments, pointers, false)
        })
    }
}

/// The common case of [`launch`], or `None` with nothing done. It is compiled for each tuple of
/// arguments, which unrolls its loops: the driver evicts our code from the processor's caches, so
/// each instruction here costs about a nanosecond.
#[inline(always)]
unsafe fn warm_launch(
    stream: &Stream,
    kernel: &Kernel,
    config: &LaunchConfig,
    arguments: &[Argument<'_>],
    pointers: &mut [*mut c_void],
) -> Option<Result<()>> {
    let (queue, device) = (stream.queue(), stream.device());
    let shape = config.plain_shape()?;
    let mut usual = kernel.device() == device
        && arguments.len() == pointers.len()
        && kernel.takes(arguments)
        && kernel.has_shared(shape.shared_bytes as usize);
    for (argument, pointer) in arguments.iter().zip(&mut *pointers) {
        *pointer = argument.location();
        usual &=
            !argument.is_signal && argument.uses.is_none_or(|each| each.resource.device == *device);
    }
    if !usual {
        return None;
    }
    let stamps = room::stamps(operations(arguments));
    let mut guard = queue.lock_if_warm(stamps)?;
    let wants_checkpoint = guard.try_repeat(
        #[inline(always)]
        |stamper| {
            let mut is_granted = kernel.module_use().request().try_repeat(stamper);
            for argument in arguments {
                is_granted &= argument.uses.is_none_or(|each| each.request().try_repeat(stamper));
                is_granted &=
                    argument.object_use().is_none_or(|each| each.request().try_repeat(stamper));
            }
            is_granted
        },
    );
    let wants_checkpoint = match wants_checkpoint {
        Some(wants_checkpoint) => wants_checkpoint,
        None => match take_over_arguments(&mut guard, kernel, arguments)? {
            Ok(wants_checkpoint) => wants_checkpoint,
            Err(error) => return Some(Err(error)),
        },
    };
    guard.advance(stamps, wants_checkpoint);
    // SAFETY: the pointers lead to the arguments, for which the caller vouches.
    match unsafe { queue_plain(guard.raw(), kernel, &shape, pointers) } {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => None,
        outcome => Some(outcome),
    }
}

/// Keeps a launch warm when its output was last written on another stream, unless that is gated.
#[inline(never)]
fn take_over_arguments(
    guard: &mut StreamGuard<'_>,
    kernel: &Kernel,
    arguments: &[Argument<'_>],
) -> Option<Result<bool>> {
    let taken = try_take_over(guard, CALL, kernel.uses(arguments)).transpose()?;
    if taken.is_ok() && guard.gates().any_closed() {
        // The uses have their stamp, which now stands for no work.
        guard.advance(1, false);
        return None;
    }
    Some(taken)
}

/// What a launch counts as.
#[inline(always)]
fn operations(arguments: &[Argument<'_>]) -> usize {
    room::launch_operations(arguments.iter().map(|argument| argument.size).sum())
}

#[inline(never)]
unsafe fn launch(
    stream: &Stream,
    kernel: &Kernel,
    config: &LaunchConfig,
    arguments: &[Argument<'_>],
    pointers: &mut [*mut c_void],
    listed: bool,
) -> Result<()> {
    let _current = stream.queue().context().enter(CALL)?;
    let shape = kernel.prepare(CALL, stream.device(), config, arguments, pointers)?;
    if shape.is_empty() {
        return Ok(());
    }
    stream.queue().partition().map_or(Ok(()), |green| kernel.check_room_in(CALL, green, &shape))?;
    let takes_signal = arguments.iter().any(|argument| argument.is_signal);
    if takes_signal {
        SETTINGS.check_launches_return(CALL)?;
    }
    let operation = Operation {
        count: operations(arguments),
        may_wait: takes_signal,
        follows_directly: shape.mode.programmatic,
        may_overlap: true,
        is_retried: true,
        ..Operation::new(CALL)
    };
    let mut work = |guard: &mut StreamGuard<'_>| {
        // SAFETY: the pointers lead to the arguments, for which the caller vouches.
        unsafe { queue(guard.raw(), kernel, &shape, pointers) }?;
        if listed && guard.is_captured() {
            list(guard, kernel, shape.mode, operations(arguments))
        } else {
            Ok(())
        }
    };
    // A kernel's first launch may need memory for its code and its threads' stacks.
    with_reclaim(stream.device(), 0, || {
        submit(stream, operation, kernel.uses(arguments), &mut work)
    })
}

/// Remembers the node that was just captured.
fn list(guard: &StreamGuard<'_>, kernel: &Kernel, mode: Mode, operations: usize) -> Result<()> {
    let (_, nodes) = capture::frontier(guard)?;
    let node = Raw::new(nodes.last().copied().unwrap_or(null_mut()));
    capture::with(CALL, |session| {
        session.uses.note_launch();
        let launches = session.extras.get::<Vec<CapturedLaunch>>();
        launches.push(CapturedLaunch { node, kernel: kernel.clone(), mode, operations });
        Ok(())
    })
}

#[cold]
fn describe(error: Error, kernel: &Kernel, grid: [u32; 3], block: [u32; 3]) -> Error {
    error.with_detail(format_args!(
        "launching `{}` with grid {grid:?} and block {block:?}",
        kernel.name()
    ))
}

#[inline(always)]
unsafe fn queue_plain(
    stream: CUstream,
    kernel: &Kernel,
    shape: &Shape,
    pointers: &mut [*mut c_void],
) -> Result<()> {
    let ([gx, gy, gz], [bx, by, bz], shared) = (shape.grid, shape.block, shape.shared_bytes);
    let (function, pointers) = (kernel.as_raw(), pointers.as_mut_ptr());
    // SAFETY: the caller's promise.
    unsafe {
        driver!(cuLaunchKernel(
            function,
            gx,
            gy,
            gz,
            bx,
            by,
            bz,
            shared,
            stream,
            pointers,
            null_mut()
        ))
    }
    .map_err(|error| describe(error, kernel, shape.grid, shape.block))
}

unsafe fn queue(
    stream: CUstream,
    kernel: &Kernel,
    shape: &Shape,
    pointers: &mut [*mut c_void],
) -> Result<()> {
    if shape.mode == Mode::default() {
        // SAFETY: the caller's promise.
        return unsafe { queue_plain(stream, kernel, shape, pointers) };
    }
    let mut attributes = [CUlaunchAttribute::default(); 3];
    let mut count = 0;
    let mut add = |id, set: &dyn Fn(&mut CUlaunchAttribute)| {
        attributes[count].id = id;
        set(&mut attributes[count]);
        count += 1;
    };
    if shape.mode.cooperative {
        add(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &|attribute| attribute.value.cooperative = 1);
    }
    if shape.mode.programmatic {
        add(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &|attribute| {
            attribute.value.programmaticStreamSerializationAllowed = 1;
        });
    }
    if let Some(cluster) = shape.cluster {
        attributes[count] = dimension_attribute(cluster);
        count += 1;
    }
    let config = shape.as_raw(stream, &mut attributes[..count]);
    // SAFETY: the caller's promise, and `count` attributes are set.
    unsafe {
        driver!(cuLaunchKernelEx(&config, kernel.as_raw(), pointers.as_mut_ptr(), null_mut()))
    }
    .map_err(|error| describe(error, kernel, shape.grid, shape.block))
}

impl Kernel {
    /// Whether the arguments have the right number and sizes, as far as the driver can tell.
    #[inline(always)]
    fn takes(&self, arguments: &[Argument<'_>]) -> bool {
        self.0.params.as_deref().is_none_or(|sizes| {
            sizes.len() == arguments.len()
                && arguments.iter().zip(sizes).all(|(argument, &size)| argument.size == size)
        })
    }

    /// Checks a launch on `device`, and points `pointers` at `arguments`. The context must be current.
    #[inline]
    pub(crate) fn prepare(
        &self,
        call: &'static str,
        device: &Device,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
        pointers: &mut [*mut c_void],
    ) -> Result<Shape> {
        let passed = &arguments[..pointers.len()];
        if self.device() != device || !self.takes(passed) {
            return Err(self.mismatch(call, device, passed));
        }
        for (argument, pointer) in passed.iter().zip(pointers) {
            *pointer = argument.location();
        }
        for each in arguments.iter().filter_map(|argument| argument.uses) {
            check_reach(call, device, &each.resource.device)?;
        }
        let mut objects = arguments.iter().filter_map(|argument| argument.object);
        if let Some(foreign) = objects.find(|object| object.device != *device) {
            let (owner, user) = (foreign.device.ordinal(), device.ordinal());
            let why = format!(
                "a texture or surface of device {owner} cannot be used on device {user}; copy its data there"
            );
            return Err(Error::invalid(call, why));
        }
        let shape = config.shape(call)?;
        self.allow_shared(shape.shared_bytes as usize)?;
        Ok(shape)
    }

    /// Refuses a cooperative grid that is too large for a partition. In a graph the driver compares
    /// it with the whole device, and the replay then never ends.
    pub(crate) fn check_room_in(
        &self,
        call: &'static str,
        green: &Green,
        shape: &Shape,
    ) -> Result<()> {
        if !shape.mode.cooperative {
            return Ok(());
        }
        let count = |dims: [u32; 3]| {
            dims.into_iter().fold(1usize, |all, each| all.saturating_mul(each as usize))
        };
        let (blocks, multiprocessors) = (count(shape.grid), green.multiprocessors);
        let most =
            self.occupancy(count(shape.block), shape.shared_bytes as usize)? * multiprocessors;
        if blocks <= most {
            return Ok(());
        }
        let why = format!(
            "the cooperative grid of `{}` has {blocks} blocks, and {most} fit the partition's {multiprocessors} multiprocessors",
            self.name()
        );
        Err(Error::invalid(call, why))
    }

    #[inline]
    pub(crate) fn uses<'a>(
        &'a self,
        arguments: &'a [Argument<'a>],
    ) -> impl Iterator<Item = Use<'a>> + Clone {
        let memory = arguments.iter().filter_map(|argument| argument.uses);
        memory.chain(arguments.iter().filter_map(Argument::object_use)).chain([self.module_use()])
    }

    #[inline(always)]
    fn module_use(&self) -> Use<'_> {
        Use::whole(&self.0.module, Access::Read)
    }

    #[cold]
    fn mismatch(&self, call: &'static str, device: &Device, arguments: &[Argument<'_>]) -> Error {
        let (name, sizes) = (self.name(), self.0.params.as_deref().unwrap_or_default());
        let wrong = sizes.iter().zip(arguments).position(|(&size, argument)| size != argument.size);
        let why = match wrong {
            _ if self.device() != device => {
                let (loaded, wanted) = (self.device().ordinal(), device.ordinal());
                format!(
                    "`{name}` is loaded on device {loaded}; load its module on device {wanted} too"
                )
            }
            Some(at) if sizes.len() == arguments.len() => format!(
                "parameter {at} of `{name}` (counting from 0) has {} bytes, but the argument has {}",
                sizes[at], arguments[at].size
            ),
            _ => format!(
                "`{name}` takes {} arguments, of {sizes:?} bytes, but got {}",
                sizes.len(),
                arguments.len()
            ),
        };
        Error::invalid(call, why)
    }
}
