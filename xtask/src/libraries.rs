//! The table of libraries that cuda-sys binds.

/// One library's API. `cuda-sys/src/library/table.rs` has a row that says how to find its file.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Library {
    /// Its module in cuda-sys.
    pub module: &'static str,
    /// Its variant of `cuda_sys::Library`.
    pub variant: &'static str,
    /// What its version numbers are versions of.
    pub product: &'static str,
    /// The headers to include. An installed toolkit may lack any but the first.
    pub headers: &'static [&'static str],
    /// What the C compiler needs to read them.
    pub flags: &'static [&'static str],
}

pub const DRIVER: &Library = &LIBRARIES[0];
pub const RUNTIME: &Library = &LIBRARIES[1];
pub const NVRTC: &Library = &LIBRARIES[2];
pub const OPENCL: &Library = &LIBRARIES[3];

const DEFAULT: Library =
    Library { module: "", variant: "", product: "CUDA", headers: &[], flags: &[] };

pub const LIBRARIES: &[Library] = &[
    Library { module: "driver", variant: "Driver", headers: &["cuda.h"], ..DEFAULT },
    Library { module: "runtime", variant: "Runtime", headers: &["cuda_runtime_api.h"], ..DEFAULT },
    Library { module: "nvrtc", variant: "Nvrtc", headers: &["nvrtc.h"], ..DEFAULT },
    Library {
        module: "opencl",
        variant: "OpenCl",
        product: "OpenCL",
        headers: &["CL/cl_ext.h"],
        // Without SSE, cl_platform.h needs none of the compiler's own headers.
        flags: &["-DCL_TARGET_OPENCL_VERSION=300", "-U__SSE__", "-U__SSE2__", "-U__MMX__"],
    },
];
