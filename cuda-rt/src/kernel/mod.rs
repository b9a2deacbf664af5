//! Loading kernels and launching them.

pub mod args;
mod check;
pub(crate) mod checked;
mod config;
mod enqueue;
mod launch;
mod mangled;
mod module;
mod names;
mod occupancy;
mod signature;
mod typed;
mod warm;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) use args::Argument;
pub use args::{Arg, Args};
pub(crate) use config::Shape;
pub use config::{Dims, LaunchConfig};
use cuda_sys::Library;
use cuda_sys::driver::{CUfunction, CUresult};
pub(crate) use launch::CapturedLaunch;
pub(crate) use module::Loaded;
pub use module::Module;
pub use typed::TypedKernel;

use crate::base::error::suspects::Label;
use crate::base::error::{ErrorKind, Result, driver};
use crate::base::limits::Limit;
use crate::base::process::Raw;
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Resource};
use crate::driver::ContextGuard;

/// A property of a kernel, under its C name.
pub type KernelAttribute = cuda_sys::driver::CUfunction_attribute;

/// A `__global__` function, from [`Module::kernel`], for [`Stream::launch`](crate::Stream::launch).
///
/// Clones are cheap, and each keeps the module loaded.
///
/// ```no_run
/// # use cuda_rt::*;
/// # let stream = Stream::new(&Device::new(0)?)?;
/// # let source = r#"extern "C" __global__ void negate(float *x, size_t n) {
/// #     if (threadIdx.x < n) x[threadIdx.x] *= -1;
/// # }"#;
/// # let module = Module::load(stream.device(), nvrtc::Program::new(source).compile(stream.device())?)?;
/// let negate = module.kernel("negate")?;
/// let mut x = stream.upload(&[1.0f32, 2.0])?;
/// let n = x.len();
/// let block = negate.best_block_size(0)?;
/// // SAFETY: `negate(float *x, size_t n)` stays below `n`.
/// unsafe { stream.launch(&negate, LaunchConfig::new(n.div_ceil(block), block), (&mut x, n)) }?;
/// assert_eq!(stream.download(&x)?, [-1.0, -2.0]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "CUfunction", alias = "CudaFunction")]
pub struct Kernel(Arc<Function>);

struct Function {
    raw: Raw<CUfunction>,
    name: String,
    /// What a fault calls its launches.
    label: Label,
    /// The size of each parameter, where the driver can tell.
    params: Option<Box<[usize]>>,
    /// Dynamic shared memory that a launch may ask for without opting in first.
    shared_allowed: AtomicUsize,
    /// Held while an attribute is set, so that `shared_allowed` is never above the driver's value.
    /// The function is loaded by then, so those calls do not block.
    attribute_lock: Mutex<()>,
    module: Arc<Resource>,
}

impl Kernel {
    /// Does now what the driver would do at the first launch, where it could block behind a gate.
    ///
    /// # Safety
    /// `module` keeps `raw` alive.
    pub(crate) unsafe fn new(module: Arc<Resource>, raw: CUfunction, name: &str) -> Result<Self> {
        let _current = module.device.context().enter("Module::kernel")?;
        if Library::Driver.check("cuFuncLoad").is_ok() {
            // SAFETY: the function is alive.
            unsafe { driver!(cuFuncLoad(raw)) }?;
        }
        // SAFETY: the function is alive.
        let params = unsafe { param_sizes(raw) }?;
        let kernel = Self(Arc::new(Function {
            raw: Raw::new(raw),
            name: name.to_owned(),
            label: Label::new(format!("kernel `{name}`")),
            params,
            shared_allowed: AtomicUsize::new(0),
            attribute_lock: Mutex::new(Rank::Object, ()),
            module,
        }));
        kernel.reserve_stack()?;
        Ok(kernel)
    }

    /// Raises the device's stack size to what the kernel's threads need.
    fn reserve_stack(&self) -> Result<()> {
        let needed = self.size_attribute(KernelAttribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?;
        if needed == 0 || needed <= self.device().limit(Limit::StackSize)? {
            return Ok(());
        }
        match self.device().set_limit(Limit::StackSize, needed) {
            // No limit can be set beside a capture. The driver raises this one at the first launch.
            Err(error) if error.kind() == ErrorKind::Capture => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The name that it was looked up by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The size in bytes of each parameter, which a launch checks its arguments against. `None`
    /// before CUDA 12.4, whose driver cannot tell.
    #[doc(alias = "cuFuncGetParamInfo")]
    #[inline(always)]
    pub fn parameter_sizes(&self) -> Option<&[usize]> {
        self.0.params.as_deref()
    }

    /// The device that it is loaded on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.module.device
    }

    fn enter(&self, call: &'static str) -> Result<ContextGuard> {
        self.device().context().enter(call)
    }

    /// Reads any attribute, such as the number of registers.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the driver does not know the attribute.
    #[doc(alias = "cuFuncGetAttribute", alias = "cudaFuncGetAttributes")]
    pub fn attribute(&self, which: KernelAttribute) -> Result<i32> {
        let _current = self.enter("Kernel::attribute")?;
        let mut value = 0;
        // SAFETY: the function is alive, and `value` is writable.
        unsafe { driver!(cuFuncGetAttribute(&mut value, which, self.as_raw())) }?;
        Ok(value)
    }

    fn size_attribute(&self, which: KernelAttribute) -> Result<usize> {
        self.attribute(which).map(|value| usize::try_from(value).unwrap_or(0))
    }

    /// Sets an attribute, such as the shared memory carve-out. Large dynamic shared memory needs
    /// none: a launch that asks for it opts in.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the attribute cannot be set, or not to that
    /// value.
    #[doc(alias = "cuFuncSetAttribute", alias = "cudaFuncSetAttribute")]
    pub fn set_attribute(&self, which: KernelAttribute, value: i32) -> Result<()> {
        let _current = self.enter("Kernel::set_attribute")?;
        let _lock = self.0.attribute_lock.lock();
        self.0.shared_allowed.store(0, Ordering::Release);
        // SAFETY: the function is alive.
        unsafe { driver!(cuFuncSetAttribute(self.as_raw(), which, value)) }
    }

    #[inline]
    fn allows_shared(&self, bytes: usize) -> bool {
        bytes <= self.0.shared_allowed.load(Ordering::Acquire)
    }

    /// Lets launches have `bytes` of dynamic shared memory. The context must be current.
    fn allow_shared(&self, bytes: usize) -> Result<()> {
        if self.allows_shared(bytes) { Ok(()) } else { self.opt_in_to_shared(bytes) }
    }

    #[cold]
    fn opt_in_to_shared(&self, bytes: usize) -> Result<()> {
        let which = KernelAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let _lock = self.0.attribute_lock.lock();
        let allowed = self.size_attribute(which)?;
        if bytes > allowed {
            let value = bytes.try_into().unwrap_or(i32::MAX);
            // SAFETY: the function is alive.
            unsafe { driver!(cuFuncSetAttribute(self.as_raw(), which, value)) }.map_err(
                |error| {
                    error.with_detail(format_args!(
                        "`{}` cannot have {bytes} bytes of dynamic shared memory",
                        self.name()
                    ))
                },
            )?;
        }
        self.0.shared_allowed.store(allowed.max(bytes), Ordering::Release);
        Ok(())
    }

    /// The driver's handle, valid while the kernel lives.
    #[inline]
    pub fn as_raw(&self) -> CUfunction {
        self.0.raw.get()
    }
}

/// The size of each parameter, or `None` if the driver is too old to tell.
///
/// # Safety
/// `function` is alive, and its context is current.
unsafe fn param_sizes(function: CUfunction) -> Result<Option<Box<[usize]>>> {
    if Library::Driver.check("cuFuncGetParamInfo").is_err() {
        return Ok(None);
    }
    let mut sizes = Vec::new();
    loop {
        let mut offset = 0;
        let mut size = 0;
        // SAFETY: the caller's promise, and both outputs are writable.
        match unsafe { driver!(cuFuncGetParamInfo(function, sizes.len(), &mut offset, &mut size)) }
        {
            Ok(()) => sizes.push(size),
            // The index is past the last parameter.
            Err(error) if error.is(CUresult::CUDA_ERROR_INVALID_VALUE) => {
                return Ok(Some(sizes.into()));
            }
            Err(error) => return Err(error),
        }
    }
}

/// Equal if they have the same driver handle, as clones do.
impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.as_raw() == other.as_raw()
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_raw().hash(state);
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("name", &self.name()).field("device", self.device()).finish()
    }
}

static_assertions::assert_impl_all!(Kernel: Send, Sync);
