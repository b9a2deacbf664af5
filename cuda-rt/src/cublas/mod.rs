//! Matrix products and vector operations, with cuBLAS and cuBLASLt.
//!
//! ```no_run
#![doc = include_str!("../../examples/linear_layer.rs")]
//! ```
//!
//! For `f16` and `bf16`, turn on the feature `half` too.
//!
//! # First calls
//! cuBLAS loads a kernel when it first needs it, and loading waits for the whole device. So a
//! [`Blas`]'s first call with new types, layouts, options or alignments behaves like
//! [`Module::load`](crate::Module::load): it waits for pending gates, callbacks and collectives, and
//! is refused behind this thread's own gate. It can be captured like any other.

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

use crate::device::Device;
use crate::error::Result;
use crate::interop::{Loan, Loans};
use crate::library::{self, library};
use crate::process::{self, Raw, lock};
use crate::stream::{QueueLoad, Stream};
use crate::submit::Operation;
use crate::track::{Access, Resource, Use};

/// The most workspace that one call gets, in bytes. It is what cuBLAS recommends from Hopper on.
const WORKSPACE: usize = 32 << 20;
/// With so many kinds of call, of up to 1 KiB each, all are forgotten.
const MOST_REMEMBERED: usize = 1 << 15;

/// cuBLAS on one device.
///
/// One serves all threads and streams, and a clone is the same one. It remembers the algorithm for
/// each kind of product, so keep it. It may be dropped while its work is queued or in a graph.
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
pub struct Blas(Arc<Shared>);

struct Shared {
    /// Keeps `lt` and `for_vectors` alive.
    resource: Arc<Resource>,
    lt: Raw<cublasLtHandle_t>,
    plans: Mutex<FxHashMap<plan::Problem, Arc<plan::Plan>>>,
    /// Locked from the setting of its stream to the call, and under no other wait.
    for_vectors: Mutex<Raw<cublasHandle_t>>,
    /// The vector operations that have run.
    variants: Mutex<FxHashSet<vector::Variant>>,
    /// Handles for [`Blas::lend`] that no thread has at the moment.
    for_loans: Mutex<Vec<(Raw<cublasHandle_t>, Arc<Resource>)>>,
}

impl Blas {
    /// Loads cuBLAS, and sets it up for `device`.
    ///
    /// # Errors
    /// [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) without libcublas, and
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind this thread's gate.
    #[doc(alias = "cublasCreate", alias = "cublasLtCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        use cuda_sys::cublaslt as sys;
        const CALL: &str = "Blas::new";
        let (handle, handle_resource) = create_handle(device, CALL)?;
        let mut lt = null_mut();
        // SAFETY: `lt` is writable.
        library::set_up(device, CALL, || unsafe { library!(cublasLtCreate(&mut lt)) })?;
        let lt = Raw::new(lt);
        Ok(Self(Arc::new(Shared {
            resource: library::resource(device, move || {
                drop(handle_resource);
                // SAFETY: the handle is ours, and its last work has ended.
                unsafe { library!(cublasLtDestroy(lt.get())) }
            }),
            lt,
            plans: Mutex::default(),
            for_vectors: Mutex::new(handle),
            variants: Mutex::default(),
            for_loans: Mutex::default(),
        })))
    }

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        &self.0.resource.device
    }

    /// Like [`Stream::lend`], for the rest of cuBLAS: `work` gets a handle that is set to the stream,
    /// has a workspace, and takes scalars from the host. It serves as a `cublasLtHandle_t` too.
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
    /// As [`Blas::new`] when it has to make a handle: at first, and while all are lent.
    pub fn lend<'a, L: Loans<'a>, R>(
        &self,
        stream: &Stream,
        loans: L,
        work: impl FnOnce(cublasHandle_t, L::Addresses) -> R,
    ) -> Result<R> {
        const CALL: &str = "Blas::lend";
        process::check(CALL)?;
        library::check_device(CALL, self.device(), stream)?;
        let mut workspace = stream.alloc::<u8>(WORKSPACE)?;
        let spare = lock(&self.0.for_loans).pop();
        let (handle, resource) = spare.map_or_else(|| create_handle(self.device(), CALL), Ok)?;
        let own = [Loan::write(&mut workspace), library::loan(Use::whole(&resource, Access::Read))];
        let operation = Operation { load: kernels(3), ..Operation::new(CALL) };
        let outcome = stream.lend_as(operation, own, |raw, [workspace, _]| {
            let mode = PointerMode::CUBLAS_POINTER_MODE_HOST;
            // SAFETY: no other thread has the handle, and the workspace is lent.
            unsafe { bind(handle.get(), raw, workspace, WORKSPACE, mode) }?;
            stream.lend(loans, |_, addresses| work(handle.get(), addresses))
        });
        lock(&self.0.for_loans).push((handle, resource));
        outcome?
    }
}

fn create_handle(
    device: &Device,
    call: &'static str,
) -> Result<(Raw<cublasHandle_t>, Arc<Resource>)> {
    let mut raw = null_mut();
    // SAFETY: `raw` is writable.
    library::set_up(device, call, || unsafe { library!(cublasCreate_v2(&mut raw)) })?;
    let raw = Raw::new(raw);
    // SAFETY: the handle is ours, and its last work has ended.
    Ok((raw, library::resource(device, move || unsafe { library!(cublasDestroy_v2(raw.get())) })))
}

/// Prepares a handle for one call. With no workspace of ours, it would add allocations to a graph.
///
/// # Safety
/// No other thread uses the handle, and the workspace is ordered for work on the stream.
unsafe fn bind(
    handle: cublasHandle_t,
    stream: CUstream,
    workspace: CUdeviceptr,
    bytes: usize,
    mode: PointerMode,
) -> Result<()> {
    // SAFETY: the caller's promise. Setting the stream resets the workspace, so that comes first.
    unsafe {
        library!(cublasSetStream_v2(handle, stream))?;
        library!(cublasSetWorkspace_v2(handle, workspace as _, bytes))?;
        library!(cublasSetPointerMode_v2(handle, mode))
    }
}

/// What so many of cuBLAS's kernels take of a stream's queue. Their arguments can be large.
fn kernels(count: usize) -> QueueLoad {
    QueueLoad { bytes: count * QueueLoad::launch(2048).bytes, ..QueueLoad::entries(count) }
}

impl fmt::Debug for Blas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blas").field("device", self.device()).finish_non_exhaustive()
    }
}

static_assertions::assert_impl_all!(Blas: Send, Sync);
