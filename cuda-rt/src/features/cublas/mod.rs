//! Matrix products and vector operations, with cuBLAS and cuBLASLt.
//!
//! ```no_run
#![doc = include_str!("../../../examples/linear_layer.rs")]
//! ```
//!
//! For `f16` and `bf16`, turn on the feature `half` too.
//!
//! # First calls
//! cuBLAS loads a kernel when it first needs it, and loading waits for the whole device. So a
//! [`Blas`]'s first call with new types, layouts, options or alignments behaves like
//! [`Module::load`](crate::Module::load): it waits for pending gates, callbacks and collectives, and
//! is refused behind this thread's own gate. It can be captured like any other. A product's `alpha` or
//! `beta` counts as an option, with three values: 0, 1, and any other.

mod call;
mod clusters;
mod element;
mod matrix;
mod plan;
mod product;
mod vector;

use std::fmt;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cuda_sys::cublas::{self as sys, cublasHandle_t, cublasPointerMode_t as PointerMode};
use cuda_sys::cublaslt::cublasLtHandle_t;
use cuda_sys::driver::{CUdeviceptr, CUstream};
pub use element::{Element, F8E4M3, F8E5M2, Float};
pub use matrix::{Layout, Matrix, MatrixMut};
pub use product::{Activation, Precision, Product};
use rustc_hash::{FxHashMap, FxHashSet};
pub use vector::Scalar;

use crate::base::error::Result;
use crate::base::process::{self, Raw, lock};
use crate::device::{Device, Local};
use crate::driver::Context;
use crate::features::library::{self, library};
use crate::interop::Loans;
use crate::memory::Loan;
use crate::stream::{Operation, Stream};
use crate::track::blocker::DeviceWait;
use crate::track::deferred;

/// The most workspace that one call gets, in bytes. It is what cuBLAS recommends from Hopper on.
const WORKSPACE: usize = 32 << 20;

/// cuBLAS on one device. One serves all threads and streams, and clones are cheap.
///
/// The library's handles, and the algorithm for each kind of product, stay with the device until it
/// is closed. So this may be dropped at any time, and making another costs nothing.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// # let stream = cuda_rt::Stream::new(&device)?;
/// let blas = cuda_rt::cublas::Blas::new(&device)?;
/// let (x, mut norm) = (stream.upload(&[3.0_f32, 4.0])?, stream.alloc(1)?);
/// blas.norm(&stream, &mut norm, &x)?;
/// assert_eq!(stream.download(&norm)?, [5.0]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "cublasHandle_t", alias = "cublasLtHandle_t", alias = "CudaBlas")]
pub struct Blas {
    shared: Arc<Shared>,
    device: Device,
}

/// What a device keeps. Destroying a handle synchronises the device, which would break any capture
/// of another library, so that is left until the device is closed.
struct Shared {
    /// Serves as the `cublasLtHandle_t`, which threads may share.
    for_products: Handle,
    plans: Mutex<FxHashMap<plan::Problem, Arc<plan::Plan>>>,
    /// Locked from the setting of its stream to the end of the call.
    for_vectors: Mutex<Handle>,
    /// The vector operations that have run.
    variants: Mutex<FxHashSet<vector::Variant>>,
    /// Those that no [`Blas::lend`] has at the moment.
    for_loans: Mutex<Vec<Handle>>,
}

/// Empty until the first [`Blas::new`].
struct SharedCell(std::sync::OnceLock<Arc<Shared>>);

impl Local for SharedCell {
    fn new(_: &Device) -> Result<Self> {
        Ok(Self(std::sync::OnceLock::new()))
    }
}

impl Shared {
    /// If another thread does so first, our handles are kept for loans, and not destroyed.
    fn set_up<'d>(device: &'d Device, call: &'static str) -> Result<&'d Arc<Self>> {
        let new = Self {
            for_products: Handle::new(device, call)?,
            plans: Mutex::default(),
            for_vectors: Mutex::new(Handle::new(device, call)?),
            variants: Mutex::default(),
            for_loans: Mutex::default(),
        };
        let new = Arc::new(new);
        let shared = device.local::<SharedCell>()?.0.get_or_init(|| new.clone());
        if let Some(Self { for_products, for_vectors, .. }) = Arc::into_inner(new) {
            let for_vectors = for_vectors.into_inner().ok();
            lock(&shared.for_loans).extend(for_vectors.into_iter().chain([for_products]));
        }
        Ok(shared)
    }
}

impl Blas {
    /// Loads cuBLAS, and sets it up for `device`.
    ///
    /// # Errors
    /// For a device's first:
    /// - [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) without libcublas.
    /// - [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind this thread's gate.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room for the handles.
    #[doc(alias = "cublasCreate", alias = "cublasLtCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        const CALL: &str = "Blas::new";
        process::check(CALL)?;
        let shared = device
            .local::<SharedCell>()?
            .0
            .get()
            .map_or_else(|| Shared::set_up(device, CALL), Ok)?;
        Ok(Self { shared: shared.clone(), device: device.clone() })
    }

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Like [`Stream::lend`], for the rest of cuBLAS: `work` gets a handle that is set to the stream,
    /// has a workspace, and takes scalars from the host. It serves as a `cublasLtHandle_t` too, for
    /// whose calls `cublasGetStream` gives the raw stream.
    ///
    /// Put back any other setting that you change. A [first call](self#first-calls) in `work` is not
    /// known to be one, so keep it away from closed gates.
    ///
    /// ```no_run
    /// # use cuda_rt::{cublas::Blas, sys::cublas::cublasSswap, *};
    /// # fn demo(blas: &Blas, stream: &Stream, [x, y]: [&mut DeviceBuffer<f32>; 2]) -> Result<()> {
    /// let n = x.len().min(y.len()) as i32;
    /// let status = blas.lend(stream, [Loan::write(x), Loan::write(y)], |handle, [x, y]| {
    ///     // SAFETY: both buffers have `n` floats.
    ///     unsafe { cublasSswap(handle, n, x as _, 1, y as _, 1) }
    /// })?;
    /// status.result()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for another device's stream.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room for 32 MiB of workspace.
    /// - Those of [`Blas::new`] when it has to make a handle: at first, and while all are lent.
    pub fn lend<'a, L: Loans<'a>, R>(
        &self,
        stream: &Stream,
        loans: L,
        work: impl FnOnce(cublasHandle_t, L::Addresses) -> R,
    ) -> Result<R> {
        const CALL: &str = "Blas::lend";
        process::check(CALL)?;
        library::check_device(CALL, self.device(), stream)?;
        let mut workspace = stream.scratch::<u8>(WORKSPACE)?;
        let spare = lock(&self.shared.for_loans).pop();
        let mut handle = spare.map_or_else(|| Handle::new(self.device(), CALL), Ok)?;
        let operation = Operation { count: 3, ..Operation::new(CALL) };
        let outcome =
            stream.lend_as(operation, [Loan::write(&mut workspace)], |raw, [workspace]| {
                let mode = PointerMode::CUBLAS_POINTER_MODE_HOST;
                // SAFETY: the workspace is lent on that stream.
                let handle = unsafe { handle.bind(raw, workspace, WORKSPACE, mode) }?;
                library::lend(stream, CALL, loans, |addresses| work(handle, addresses))
            });
        lock(&self.shared.for_loans).push(handle);
        outcome?
    }
}

struct Handle {
    raw: Raw<cublasHandle_t>,
    context: Context,
}

impl Handle {
    fn new(device: &Device, call: &'static str) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        let mut create = || unsafe { library!(cublasCreate_v2(&mut raw)) };
        library::set_up(device, call, DeviceWait::Load, &mut create)?;
        Ok(Self { raw: Raw::new(raw), context: device.context().clone() })
    }

    fn as_lt(&self) -> cublasLtHandle_t {
        self.raw.get().cast()
    }

    /// Prepares for one call. With no workspace of ours, cuBLAS would add allocations to a graph.
    ///
    /// # Safety
    /// The workspace is ordered for work on the stream.
    unsafe fn bind(
        &mut self,
        stream: CUstream,
        workspace: CUdeviceptr,
        bytes: usize,
        mode: PointerMode,
    ) -> Result<cublasHandle_t> {
        let raw = self.raw.get();
        // SAFETY: the caller's promise. Setting the stream resets the workspace, so that comes first.
        unsafe {
            library!(cublasSetStream_v2(raw, stream))?;
            library!(cublasSetWorkspace_v2(raw, workspace as _, bytes))?;
            library!(cublasSetPointerMode_v2(raw, mode)).map(|()| raw)
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: graphs use our workspaces and not the handle's, and the call waits for all work.
        deferred::free_when_idle(&self.context, 0, move || unsafe {
            library!(cublasDestroy_v2(raw.get()))
        });
    }
}

impl fmt::Debug for Blas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blas").field("device", self.device()).finish_non_exhaustive()
    }
}

static_assertions::assert_impl_all!(Blas: Send, Sync);
