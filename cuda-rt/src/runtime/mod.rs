//! Safe calls into the CUDA runtime, libcudart 12 or 13, under their C names.
//!
//! They are for porting C code, and for programs that also link C code which uses the runtime: a
//! libcudart that the process has already loaded is the one that they call. Nothing else in this
//! crate needs libcudart.
//!
//! The calls act on this thread's [current device](cudaSetDevice).
//!
//! ```no_run
//! use cuda_rt::{Limit, cudaDeviceGetLimit, cudaDeviceSetLimit};
//!
//! cudaDeviceSetLimit(Limit::StackSize, 4000)?;
//! assert!(cudaDeviceGetLimit(Limit::StackSize)? >= 4000);
//! # Ok::<(), cuda_rt::Error>(())
//! ```
//!
//! # Errors
//!
//! Any of them can give [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) with no libcudart, and
//! [`NoDevice`](crate::ErrorKind::NoDevice) with no driver or GPU. One that reaches the device can also
//! return the error of an earlier asynchronous launch.

#![allow(non_snake_case, reason = "these are the C names")]

mod deprecated;
mod device;
mod errors;

#[doc(no_inline)]
pub use cuda_sys::runtime::cudaError_t;

pub use self::deprecated::*;
pub use self::device::*;
pub use self::errors::*;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::process;

/// Makes a call that may start CUDA, and gives its failure the name `call`.
fn checked(call: &'static str, function: impl FnOnce() -> cudaError_t) -> Result<()> {
    process::check(call)?;
    process::watch_forks();
    match process::guarded!(Library, call, Ok(function()))? {
        cudaError_t::cudaSuccess => Ok(()),
        code => Err(Error::from_code(call, ErrorCode::Runtime(code))),
    }
}
