//! The owner of a handle that exists to be lent: all of `Dnn`, `Solver` and `Sparse` but their C calls.
//!
//! A handle serves one thread at a time. So a loan takes the owner's handle out, and a second loan
//! meanwhile takes a spare, or makes one. No thread waits for another's loan.
//!
//! Limit: loans on different streams are not ordered against each other. These libraries let a handle
//! change streams while its earlier work runs.

use std::fmt;

use cuda_sys::driver::CUstream;

use super::Lending;
use super::handle::{Handle, Object};
use crate::base::error::Result;
use crate::base::process;
use crate::base::sync::{Mutex, Rank};
use crate::device::Device;
use crate::interop::Loans;
use crate::stream::{Operation, Stream};

/// How many operations a loan counts as. One call of these libraries often launches several kernels.
const OPERATIONS: usize = 8;

/// An [`Object`] that needs no workspace of ours to be lent.
pub(crate) trait Bind: Object {
    /// Sets a handle to a stream.
    ///
    /// # Safety
    /// The handle and the stream are live, and no other thread uses the handle.
    unsafe fn bind(raw: *mut Self, stream: CUstream) -> Result<()>;
}

pub(crate) struct Owner<T: Bind> {
    /// `None` while it is lent.
    handle: Mutex<Option<Handle<T>>>,
    device: Device,
}

impl<T: Bind> Owner<T> {
    pub(crate) fn new(device: &Device, call: &'static str) -> Result<Self> {
        process::check(call)?;
        let handle = Handle::take(device, call)?;
        Ok(Self { handle: Mutex::new(Rank::Leaf, Some(handle)), device: device.clone() })
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn lend<'a, L: Loans<'a>, R>(
        &self,
        call: &'static str,
        stream: &Stream,
        loans: L,
        work: impl FnOnce(*mut T, L::Addresses) -> R,
    ) -> Result<R> {
        super::check_stream(call, &self.device, stream)?;
        let own = self.handle.lock().take();
        let handle = match own {
            Some(handle) => handle,
            None => Handle::take(&self.device, call)?,
        };
        let operation = Operation { count: OPERATIONS, ..Operation::new(call) };
        let lending = Lending { operation, object: None, workspace_bytes: 0 };
        let outcome = super::lend(stream, lending, &loans, |binding, addresses| {
            // SAFETY: this loan has the handle to itself, and the stream is lent.
            let bound = unsafe { T::bind(handle.raw(), binding.stream) };
            bound.map_err(|error| super::or_fault(self.device.context(), error))?;
            super::run_users_call(call, || work(handle.raw(), addresses))
        });
        // The handle of a loan that ended earlier becomes a spare, once the lock is released.
        let earlier = self.handle.lock().replace(handle);
        drop(earlier);
        outcome
    }
}

impl<T: Bind> fmt::Debug for Owner<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.device, f)
    }
}
