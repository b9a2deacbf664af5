//! Loading kernels and launching them.

pub mod args;
mod cluster;
mod config;
mod launch;
mod mangled;
mod module;
mod names;
mod signature;
mod typed;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use args::Argument;
pub use args::{Args, AsArgument as Arg};
pub(crate) use config::Shape;
pub use config::{Dims, LaunchConfig};
use cuda_sys::Library;
use cuda_sys::driver::{CUfunction, CUresult};
pub(crate) use launch::CapturedLaunch;
pub(crate) use module::Loaded;
pub use module::Module;
pub use typed::TypedKernel;

use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::limits::Limit;
use crate::base::process::{Raw, lock};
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
/// # fn demo(stream: &Stream, module: &Module, x: &mut DeviceBuffer<f32>) -> Result<()> {
/// let (negate, n) = (module.kernel("negate")?, x.len());
/// let block = negate.best_block_size(0)?;
/// // SAFETY: `negate(float *x, size_t n)` stays below `n`.
/// unsafe { stream.launch(&negate, LaunchConfig::new(n.div_ceil(block), block), (x, n)) }
/// # }
/// ```
#[derive(Clone)]
#[doc(alias = "CUfunction", alias = "CudaFunction")]
pub struct Kernel(Arc<Function>);

struct Function {
    raw: Raw<CUfunction>,
    name: String,
    /// The size of each parameter, where the driver can tell.
    params: Option<Box<[usize]>>,
    /// Dynamic shared memory that a launch may ask for without opting in first.
    shared_allowed: AtomicUsize,
    changing: Mutex<()>,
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
        let (shared_allowed, changing) = Default::default();
        let name = name.to_owned();
        let kernel = Self(Arc::new(Function {
            raw: Raw::new(raw),
            name,
            params,
            shared_allowed,
            changing,
            module,
        }));
        let stack = kernel.size(KernelAttribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?;
        if stack > 0 && stack > kernel.device().limit(Limit::StackSize)? {
            match kernel.device().set_limit(Limit::StackSize, stack) {
                Err(error) if error.kind() != ErrorKind::Capture => return Err(error),
                _ => {}
            }
        }
        Ok(kernel)
    }

    /// The name that it was looked up by.
    pub fn name(&self) -> &str {
        &self.0.name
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

    fn size(&self, which: KernelAttribute) -> Result<usize> {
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
        let _changing = lock(&self.0.changing);
        self.0.shared_allowed.store(0, Ordering::Release);
        // SAFETY: the function is alive.
        unsafe { driver!(cuFuncSetAttribute(self.as_raw(), which, value)) }
    }

    #[inline]
    fn has_shared(&self, bytes: usize) -> bool {
        bytes <= self.0.shared_allowed.load(Ordering::Acquire)
    }

    /// The context must be current.
    fn allow_shared(&self, bytes: usize) -> Result<()> {
        if self.has_shared(bytes) { Ok(()) } else { self.opt_in(bytes) }
    }

    #[cold]
    fn opt_in(&self, bytes: usize) -> Result<()> {
        let which = KernelAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let _changing = lock(&self.0.changing);
        let allowed = self.size(which)?;
        if bytes > allowed {
            // SAFETY: the function is alive.
            unsafe {
                driver!(cuFuncSetAttribute(
                    self.as_raw(),
                    which,
                    bytes.try_into().unwrap_or(i32::MAX)
                ))
            }
            .map_err(|error| {
                error.with_detail(format_args!(
                    "`{}` cannot have {bytes} bytes of dynamic shared memory",
                    self.name()
                ))
            })?;
        }
        self.0.shared_allowed.store(allowed.max(bytes), Ordering::Release);
        Ok(())
    }

    /// How many blocks of this size and dynamic shared memory run at once on one multiprocessor.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the block is empty, or cannot have that much
    /// shared memory.
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor")]
    pub fn occupancy(&self, block_threads: usize, shared_bytes: usize) -> Result<usize> {
        const CALL: &str = "Kernel::occupancy";
        let _current = self.enter(CALL)?;
        let threads = i32::try_from(block_threads).ok().filter(|&threads| threads > 0);
        let threads = threads.ok_or_else(|| {
            Error::invalid(CALL, format!("a block cannot have {block_threads} threads"))
        })?;
        self.allow_shared(shared_bytes)?;
        let mut blocks = 0;
        // SAFETY: the function is alive, and `blocks` is writable.
        unsafe {
            driver!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                self.as_raw(),
                threads,
                shared_bytes
            ))
        }?;
        Ok(blocks.try_into().unwrap_or(0))
    }

    /// The block size that keeps the most threads running, with this much dynamic shared memory.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a block cannot have that much shared memory.
    #[doc(alias = "cuOccupancyMaxPotentialBlockSize")]
    pub fn best_block_size(&self, shared_bytes: usize) -> Result<usize> {
        let _current = self.enter("Kernel::best_block_size")?;
        self.allow_shared(shared_bytes)?;
        let (mut grid, mut block) = (0, 0);
        // SAFETY: the function is alive, and both outputs are writable.
        unsafe {
            driver!(cuOccupancyMaxPotentialBlockSize(
                &mut grid,
                &mut block,
                self.as_raw(),
                None,
                shared_bytes,
                0
            ))
        }?;
        Ok(block.try_into().unwrap_or(0))
    }

    /// The driver's handle, valid while the kernel lives.
    #[inline]
    pub fn as_raw(&self) -> CUfunction {
        self.0.raw.get()
    }
}

/// # Safety
/// `function` is alive, and its context is current.
unsafe fn param_sizes(function: CUfunction) -> Result<Option<Box<[usize]>>> {
    if Library::Driver.check("cuFuncGetParamInfo").is_err() {
        return Ok(None);
    }
    let mut sizes = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the caller's promise, and both outputs are writable.
        match unsafe { driver!(cuFuncGetParamInfo(function, sizes.len(), &mut offset, &mut size)) }
        {
            Ok(()) => sizes.push(size),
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
