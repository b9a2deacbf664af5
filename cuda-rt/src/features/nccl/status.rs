//! Calling NCCL, and turning its statuses into errors.

use cuda_sys::nccl::{self as sys, ncclComm_t, ncclResult_t};

use crate::base::error::{ErrorKind, Result};
use crate::base::process::guarded;
use crate::features::library;

/// How far a call has come on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Done,
    /// It goes on, on a thread of NCCL's.
    InBackground,
}

/// Runs `work`, which calls the NCCL function `name`.
pub(super) fn call(name: &'static str, work: impl FnOnce() -> ncclResult_t) -> Result<Progress> {
    guarded!(Library, name, interpret(name, work()))
}

/// How far the last call on a communicator has come. It fails if the communicator has.
///
/// # Safety
/// `raw` is a live communicator, which no other thread is using.
pub(super) unsafe fn progress(raw: ncclComm_t) -> Result<Progress> {
    call("ncclCommGetAsyncError", || {
        let mut status = ncclResult_t::ncclSuccess;
        // SAFETY: the caller's promise, and `status` is writable.
        let asked = unsafe { sys::ncclCommGetAsyncError(raw, &mut status) };
        if asked == ncclResult_t::ncclSuccess { status } else { asked }
    })
}

fn interpret(name: &'static str, status: ncclResult_t) -> Result<Progress> {
    if status == ncclResult_t::ncclInProgress {
        return Ok(Progress::InBackground);
    }
    let Err(error) = library::check(name, status.result()) else { return Ok(Progress::Done) };
    if error.kind() == ErrorKind::LibraryNotFound {
        return Err(error);
    }
    if [ncclResult_t::ncclRemoteError, ncclResult_t::ncclSystemError].contains(&status) {
        return Err(error.with_kind(ErrorKind::PeerLost));
    }
    Err(error)
}
