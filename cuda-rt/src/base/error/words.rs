//! What the libraries themselves say about an error.
//!
//! A program can enable a library in `cuda-sys` alone, so the functions are looked up by name. Only a
//! library that is loaded already is asked.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::null;

use cuda_sys::{Library, StatusError};

use crate::base::process::{self, guarded};

/// The most of a reason that is kept. NCCL's buffer has this size, and any pipe takes it without blocking.
const MOST_BYTES: usize = 1024;

/// Has `ask` call the function `name`, if the library is loaded and has it. Blank text counts as none.
fn text_from(
    library: Library,
    name: &CStr,
    ask: impl FnOnce(*mut c_void) -> Option<String>,
) -> Option<String> {
    if !process::may_call() {
        return None;
    }
    let function = library.if_loaded()?.symbol(name)?;
    let text = guarded!(Library, "an error's text", Ok(ask(function.as_ptr())));
    text.ok()?.filter(|text| !text.trim().is_empty())
}

/// Why the library's latest call failed, if it is a library that keeps a reason.
pub(super) fn last_reason(library: Library) -> Option<String> {
    match library {
        Library::Cudnn => cudnn_reason(),
        #[cfg(unix)]
        Library::Nccl => nccl_reason(),
        _ => None,
    }
}

/// cuDNN keeps a reason for each thread, and forgets it when asked.
fn cudnn_reason() -> Option<String> {
    type GetReason = unsafe extern "C" fn(*mut c_char, usize);

    text_from(Library::Cudnn, c"cudnnGetLastErrorString", |function| {
        let mut bytes = [0_u8; MOST_BYTES];
        // SAFETY: this is the signature in `cudnn_graph.h`, and the buffer has that size.
        unsafe {
            transmute::<*mut c_void, GetReason>(function)(bytes.as_mut_ptr().cast(), bytes.len())
        };
        up_to_nul(&bytes)
    })
}

/// NCCL keeps one reason for all threads, in a static buffer.
///
/// NCCL's threads write that buffer at any time, under a lock that we cannot take. Reading it from Rust
/// would be a data race. So the kernel copies the bytes, through a pipe.
#[cfg(unix)]
fn nccl_reason() -> Option<String> {
    use std::io::Read;
    use std::os::fd::AsRawFd;

    type GetReason = unsafe extern "C" fn(*const c_void) -> *const c_char;

    text_from(Library::Nccl, c"ncclGetLastError", |function| {
        let (mut reader, writer) = std::io::pipe().ok()?;
        // SAFETY: this is the signature in `nccl.h`, and NCCL ignores the argument.
        let buffer = unsafe { transmute::<*mut c_void, GetReason>(function)(null()) };
        // SAFETY: `write` reports an address that it cannot read as an error.
        unsafe { libc::write(writer.as_raw_fd(), buffer.cast(), MOST_BYTES) };
        drop(writer);
        let mut bytes = [0; MOST_BYTES];
        let count = reader.read(&mut bytes).ok()?;
        up_to_nul(&bytes[..count])
    })
}

fn up_to_nul(bytes: &[u8]) -> Option<String> {
    let text = bytes.split(|&byte| byte == 0).next()?;
    Some(String::from_utf8_lossy(text).into_owned())
}

/// The library's description of a status. Some libraries have none, or only repeat the status's name.
pub(super) fn description(status: StatusError) -> Option<String> {
    type Returns = unsafe extern "C" fn(c_int) -> *const c_char;
    type Writes = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;

    let library = status.library();
    let name = match library {
        Library::Driver => c"cuGetErrorString",
        Library::Cupti => c"cuptiGetResultString",
        Library::Runtime => c"cudaGetErrorString",
        Library::Cublas => c"cublasGetStatusString",
        Library::Cusparse => c"cusparseGetErrorString",
        Library::Nccl => c"ncclGetErrorString",
        Library::Nvml => c"nvmlErrorString",
        Library::NvFatbin => c"nvFatbinGetErrorString",
        _ => return None,
    };
    let value = status.value() as c_int;
    let description = text_from(library, name, |function| {
        let mut text = null();
        if matches!(library, Library::Driver | Library::Cupti) {
            // SAFETY: this is the signature of those two functions, and `text` is writable.
            unsafe { transmute::<*mut c_void, Writes>(function)(value, &mut text) };
        } else {
            // SAFETY: this is the signature of each of the other functions.
            text = unsafe { transmute::<*mut c_void, Returns>(function)(value) };
        }
        if text.is_null() {
            return None;
        }
        // SAFETY: each function gives a static C string.
        Some(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
    });
    description.filter(|text| Some(text.as_str()) != status.name())
}
