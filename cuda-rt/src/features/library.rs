//! What the modules for cuBLAS, NCCL, cuRAND and cuFFT share: errors, handles, and queueing work.
#![allow(dead_code, unused_imports, unused_macros, reason = "no one feature needs all of it")]

use std::sync::Arc;

use cuda_sys::StatusError;
use cuda_sys::driver::CUstream;

use crate::base::error::{Error, ErrorCode, ErrorKind, Result};
use crate::base::process::guarded;
use crate::device::{Device, Resource, Use};
use crate::driver::Context;
use crate::interop::Loans;
use crate::memory::Loan;
use crate::stream::{Operation, Stream, submit};
use crate::track::blocker::{self, DeviceWait};
use crate::track::deferred;

/// Calls a library's function, and names it in the error.
macro_rules! library {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::base::process::guarded!(
            Library,
            stringify!($function),
            $crate::features::library::check(stringify!($function), sys::$function($($argument),*).result())
        )
    };
}
pub(crate) use library;

#[inline]
pub(crate) fn check(call: &'static str, status: Result<(), StatusError>) -> Result<()> {
    status.map_err(|status| Error::from_code(call, ErrorCode::Library(status)))
}

/// The libraries have no code for a device fault, so after any failure the driver is asked.
#[cold]
pub(crate) fn or_fault(context: &Context, error: Error) -> Error {
    context.health(error.call()).err().filter(Error::is_fatal).unwrap_or(error)
}

#[inline]
pub(crate) fn check_device(call: &'static str, own: &Device, stream: &Stream) -> Result<()> {
    if own == stream.device() {
        return Ok(());
    }
    let (own, other) = (own.ordinal(), stream.device().ordinal());
    Err(Error::invalid(call, format!("this is for device {own}, and the stream on device {other}")))
}

/// Runs `create`, which makes a library's object and may wait for the whole device.
pub(crate) fn set_up<T>(
    device: &Device,
    call: &'static str,
    wait: DeviceWait,
    create: impl FnMut() -> Result<T>,
) -> Result<T> {
    deferred::limit_backlog();
    device.with_device_wait(call, wait, create).map_err(|error| or_fault(device.context(), error))
}

type Destroy = Box<dyn FnOnce() -> Result<()> + Send + Sync>;

/// Destroys a library's object, once the device-wide wait in that is sure to end.
struct Destructor(Context, Option<Destroy>);

impl Drop for Destructor {
    fn drop(&mut self) {
        if let Some(destroy) = self.1.take() {
            deferred::free_when_idle(&self.0, 0, destroy);
        }
    }
}

/// Stands for a library's object in the uses of work. `destroy` runs after the last of them.
pub(crate) fn resource(
    device: &Device,
    destroy: impl FnOnce() -> Result<()> + Send + Sync + 'static,
) -> Arc<Resource> {
    let destructor = Destructor(device.context().clone(), Some(Box::new(destroy)));
    Arc::new(Resource::owning(device, 0, destructor))
}

/// Has a library queue work on the raw stream.
///
/// The libraries load each kernel when they first launch it, and loading waits for the whole device.
/// So unless the same call `has_run` before, it is made as `Module::load` is, and under no lock.
#[inline]
pub(crate) fn enqueue(
    stream: &Stream,
    operation: Operation,
    uses: &[Use<'_>],
    has_run: bool,
    work: &dyn Fn(CUstream) -> Result<()>,
) -> Result<()> {
    let outcome = match has_run {
        true => submit(stream, operation, uses.iter().copied(), |guard| work(guard.raw())),
        false => enqueue_first(stream, operation, uses, work),
    };
    outcome.map_err(|error| or_fault(stream.device().context(), error))
}

#[cold]
fn enqueue_first(
    stream: &Stream,
    operation: Operation,
    uses: &[Use<'_>],
    work: &dyn Fn(CUstream) -> Result<()>,
) -> Result<()> {
    let loans = Vec::from_iter(uses.iter().copied().map(loan));
    let lend = || stream.lend_as(operation, loans, |raw, _| work(raw))?;
    first_call(stream.device(), operation.call, lend)
}

/// Runs a part of a call that has not been made before, and so may load a kernel.
pub(crate) fn first_call<T>(
    device: &Device,
    call: &'static str,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let _current = device.context().enter(call)?;
    let outcome = blocker::with_device_wait(device.ordinal(), call, DeviceWait::Load, work);
    outcome.map_err(|error| match error.kind() {
        ErrorKind::WouldDeadlock => error.with_detail(
            "a first call with new types or sizes may wait for the device, so make one beforehand",
        ),
        _ => or_fault(device.context(), error),
    })
}

/// Like [`Stream::lend`], for a user's `work` that calls a library.
pub(crate) fn lend<'a, L: Loans<'a>, R>(
    stream: &Stream,
    call: &'static str,
    loans: L,
    work: impl FnOnce(L::Addresses) -> R,
) -> Result<R> {
    stream.lend(loans, |_, addresses| guarded!(Library, call, Ok(work(addresses))))?
}

/// For work that knows the address itself, or needs none.
pub(crate) fn loan(uses: Use<'_>) -> Loan<'_> {
    Loan { address: 0, uses, object: None }
}
