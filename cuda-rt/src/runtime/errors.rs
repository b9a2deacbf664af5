//! The last error, and the runtime's words for a code.

use std::ffi::{CStr, c_char};

use cuda_sys::Library;
use cuda_sys::runtime::{self as sys, cudaError_t};

use super::checked;
use crate::base::error::{Error, ErrorCode, ErrorKind, Result};

/// Returns the last error of a runtime call on this thread, and clears it.
///
/// This is how to learn that a `<<<>>>` launch in C code failed. A call that succeeds leaves the
/// last error as it was, and the rest of this crate never sets it. With no driver, or once the
/// device [has faulted](Error::is_fatal), the next call fails in the same way again.
///
/// ```no_run
/// use cuda_rt::{cudaGetLastError, cudaPeekAtLastError, cudaSetDevice};
///
/// assert!(cudaSetDevice(9999).is_err());
/// assert!(cudaPeekAtLastError().is_err());
/// assert!(cudaGetLastError().is_err());
/// assert!(cudaGetLastError().is_ok());
/// ```
///
/// # Errors
/// That error, of whatever kind.
pub fn cudaGetLastError() -> Result<()> {
    // SAFETY: the call takes no argument.
    checked("cudaGetLastError", || unsafe { sys::cudaGetLastError() })
}

/// Returns the last error of a runtime call on this thread, and keeps it.
///
/// # Errors
/// That error, of whatever kind.
pub fn cudaPeekAtLastError() -> Result<()> {
    // SAFETY: the call takes no argument.
    checked("cudaPeekAtLastError", || unsafe { sys::cudaPeekAtLastError() })
}

/// The runtime's description of a code, such as `invalid argument`.
///
/// It needs libcudart, but no driver. To report an [`Error`], just print it: that needs neither.
///
/// # Errors
/// [`LibraryNotFound`](ErrorKind::LibraryNotFound) with no libcudart.
pub fn cudaGetErrorString(code: cudaError_t) -> Result<&'static str> {
    // SAFETY: the function accepts any code, and returns a constant string.
    unsafe { describe("cudaGetErrorString", sys::cudaGetErrorString, code) }
}

/// The name of a code, such as `cudaErrorInvalidValue`.
///
/// With no libcudart it still gives the names that this crate knows.
///
/// # Errors
/// [`LibraryNotFound`](ErrorKind::LibraryNotFound) for any other code, with no libcudart.
pub fn cudaGetErrorName(code: cudaError_t) -> Result<&'static str> {
    // SAFETY: the function accepts any code, and returns a constant string.
    let name = unsafe { describe("cudaGetErrorName", sys::cudaGetErrorName, code) };
    name.or_else(|error| code.name().ok_or(error))
}

/// # Safety
/// `function` may be called with `code`, and returns null or a constant string of libcudart.
unsafe fn describe(
    call: &'static str,
    function: unsafe fn(cudaError_t) -> *const c_char,
    code: cudaError_t,
) -> Result<&'static str> {
    if Library::Runtime.check(call).is_err() {
        let refusal = ErrorCode::Runtime(cudaError_t::cudaErrorSharedObjectInitFailed);
        return Err(Error::from_code(call, refusal));
    }
    // SAFETY: the caller's promise.
    let text = unsafe { function(code) };
    if !text.is_null()
        // SAFETY: the string is constant, and libcudart is never unloaded.
        && let Ok(text) = unsafe { CStr::from_ptr(text) }.to_str()
    {
        return Ok(text);
    }
    Err(Error::new(ErrorKind::Other, call, format!("the runtime has no text for code {}", code.0)))
}
