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
    let error = error.with_log(last_error_text().unwrap_or_default());
    if [ncclResult_t::ncclRemoteError, ncclResult_t::ncclSystemError].contains(&status) {
        return Err(error.with_kind(ErrorKind::PeerLost));
    }
    Err(error)
}

/// NCCL's own words on the last error of any thread.
///
/// They lie in a static buffer that NCCL's threads write at any time, under a lock that we cannot take.
/// Reading that from Rust would be a data race. So the kernel copies the bytes, through a pipe.
#[cfg(unix)]
fn last_error_text() -> Option<String> {
    use std::io::Read;
    use std::os::fd::AsRawFd;

    /// The size of NCCL's buffer. Any pipe takes this much without blocking.
    const MOST_BYTES: usize = 1024;

    let (mut reader, writer) = std::io::pipe().ok()?;
    // SAFETY: NCCL ignores the argument. `write` reports an address that it cannot read as an error.
    unsafe {
        libc::write(
            writer.as_raw_fd(),
            sys::ncclGetLastError(std::ptr::null_mut()).cast(),
            MOST_BYTES,
        )
    };
    drop(writer);
    let mut bytes = [0; MOST_BYTES];
    let count = reader.read(&mut bytes).ok()?;
    let text = bytes[..count].split(|&byte| byte == 0).next()?;
    Some(String::from_utf8_lossy(text).into_owned())
}

/// NCCL exists only for Linux.
#[cfg(not(unix))]
fn last_error_text() -> Option<String> {
    None
}
