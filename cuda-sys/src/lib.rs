//! Exact bindings to the CUDA driver, the runtime, NVRTC and thirteen CUDA libraries, loaded at run time.
//!
//! Building needs no toolkit, and one binary runs on CUDA 12.0 to 13.5 and later minors. The first
//! call into a library [finds and opens it](Library::load).
//!
//! ```
//! use cuda_sys::driver::cuDriverGetVersion;
//!
//! let mut version = 0;
//! // SAFETY: the pointer is to a live integer.
//! match unsafe { cuDriverGetVersion(&mut version) }.result() {
//!     Ok(()) => println!("driver {version}"),
//!     Err(error) => println!("{error:?}"),
//! }
//! ```
//!
//! # Features
//!
//! `cublas`, `cublaslt`, `nccl`, `curand`, `cufft`, `cusolver`, `cusparse`, `cudnn`, `nvjitlink`,
//! `nvfatbin`, `nvml`, `cufile`, `cupti` and `opencl` each add the module of that name. So do `gl` and
//! `egl` for the driver's interop calls, and `gl_runtime` and `egl_runtime` for the runtime's.
//!
//! `toolkit` links an installed toolkit's libcudart. For build scripts, `find-toolkit` adds `Toolkit`,
//! and `nvcc` adds `Nvcc`, which compiles `.cu` files.
//!
//! # Names
//!
//! - A function has the name of the exact symbol that it calls, such as `cuMemAlloc_v2`. The plain
//!   name is there too where every supported header maps it to that symbol.
//! - A C enum is an integer newtype with associated constants, since a newer library may return a
//!   value that these bindings have not seen. The integer's type is the same on every target.
//!   `{:?}` prints the constant's name, or the number if it has none. Flags combine with `|`, and
//!   `into()` gives the integer that a function takes.
//! - A status has `result()`, which gives a [`StatusError`].
//! - A type that is one type in C is one type here, so a `CUstream` is a `cudaStream_t` in every
//!   module. `library_types.h` and the complex types are in [`runtime`].
//! - Structs and unions are zeroed by [`Default`], or `ZEROED` in a `const`. Always start from that, as in
//!   `CUmemPoolProps { maxSize, ..Default::default() }`: CUDA gives meaning to reserved bytes, so
//!   **a release may add fields**. The reserved ones are hidden, and may change.
//! - A struct of plain numbers has `==`, and an identifier such as `CUuuid` also hashes.
//! - The members of an anonymous union are reached as in C, as in `op.waitValue.value64 = 1`: the
//!   struct dereferences to the union. Where it cannot, a method of the member's name gives its address.
//! - A field that a packed struct puts out of line is an [`Unaligned`].
//! - What a header deprecates is `#[deprecated]`.
//! - Each module lists the names of its headers that are not bound. [`Loaded::symbol`] finds any symbol.
//!
//! # Safety
//!
//! Each function has the contract of its C namesake, as NVIDIA or Khronos documents it.
//!
//! # When a function is not there
//!
//! The call returns at once, without a panic. [`Library::check`] says why.
//!
//! | API | No library | No such symbol, or the runtime's other major |
//! |---|---|---|
//! | driver | `CUDA_ERROR_SHARED_OBJECT_INIT_FAILED` | `CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND` |
//! | runtime | `cudaErrorSharedObjectInitFailed` | `cudaErrorSharedObjectSymbolNotFound` |
//! | NVRTC | `NVRTC_ERROR_INTERNAL_ERROR` | `NVRTC_ERROR_INTERNAL_ERROR` |
//! | OpenCL | `CL_PLATFORM_NOT_FOUND_KHR` | `CL_INVALID_OPERATION` |
//!
//! Each other library's module gives its two codes. A function that returns a string gives a fixed
//! message. A signed number is -1, an unsigned number or another enum is 0, and a handle is null.
//! `cudaCreateChannelDesc` gives a format of the kind `None`, and `clCreateUserEvent` stores the
//! code. No other output is written.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("CUDA 12 and later support only 64-bit targets");

#[macro_use]
mod macros;

mod batch_layout;
mod call;
mod library;
#[cfg(feature = "nvcc")]
mod nvcc;
mod opaque;
#[doc(hidden)]
pub mod signatures;
mod status;
#[cfg(feature = "find-toolkit")]
mod toolkit;
mod unaligned;
mod unavailable;

pub use library::{Library, LoadError, Loaded, SkipReason, Skipped, Version, include_dirs};
#[cfg(feature = "nvcc")]
pub use nvcc::{Nvcc, NvccError};
pub use status::StatusError;
#[cfg(feature = "find-toolkit")]
pub use toolkit::{Toolkit, ToolkitError};
pub use unaligned::Unaligned;
pub use unavailable::Unavailable;

#[rustfmt::skip]
#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, unused_imports, deprecated)]
#[allow(clippy::missing_safety_doc, clippy::too_many_arguments, clippy::enum_variant_names)]
#[allow(clippy::zero_ptr, clippy::manual_dangling_ptr, clippy::unused_unit)]
mod generated;

/// The driver API, `cuda.h` and `cudaProfiler.h`.
#[doc = include_str!("generated/driver/not_bound.md")]
pub mod driver {
    pub use crate::generated::driver::*;
}

/// The part of the runtime API, `cuda_runtime_api.h`, that has one ABI in CUDA 12 and 13.
///
/// CUDA 13 reuses some names with other signatures and layouts. Those are in [`v12`](runtime::v12)
/// and [`v13`](runtime::v13), and work only with a runtime of that major.
#[doc = include_str!("generated/runtime/not_bound.md")]
pub mod runtime {
    pub use crate::generated::runtime::*;

    /// The whole runtime API of CUDA 12.
    pub mod v12 {
        #[doc(no_inline)]
        pub use crate::generated::runtime::*;
        pub use crate::generated::runtime12::*;
    }

    /// The whole runtime API of CUDA 13.
    pub mod v13 {
        #[doc(no_inline)]
        pub use crate::generated::runtime::*;
        pub use crate::generated::runtime13::*;
    }
}

/// The run-time compiler, `nvrtc.h`.
#[doc = include_str!("generated/nvrtc/not_bound.md")]
pub mod nvrtc {
    pub use crate::generated::nvrtc::*;
}

/// OpenCL's event calls, from `CL/cl.h`. Needs the `opencl` feature.
#[cfg(feature = "opencl")]
pub mod opencl {
    pub use crate::generated::opencl::*;
}

include!("generated/public.rs");
