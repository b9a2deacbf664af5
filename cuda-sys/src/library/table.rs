//! The table of libraries: what each one's files are called, and how to judge one.

use std::ffi::CStr;

/// How to find one library. `xtask/src/libraries.rs` has a row that says how to bind it.
pub(crate) struct Row {
    /// Its name, for people.
    pub(crate) name: &'static str,
    /// The variable that overrides the search.
    pub(crate) variable: &'static str,
    /// The names to ask the system loader for, best first, so CUDA 13's before CUDA 12's. CUDA 11's
    /// may be listed so that an error can say that it was found and refused.
    pub(crate) linux: &'static [&'static str],
    pub(crate) windows: &'static [&'static str],
    pub(crate) origin: Origin,
    /// A function that every supported version exports.
    pub(crate) landmark: &'static CStr,
    pub(crate) query: Query,
    /// The libraries that it is linked to, each after those that it is linked to in turn.
    pub(crate) links: &'static [Library],
    /// The libraries that it opens by their bare names, if it comes to need them.
    pub(crate) opens: &'static [Library],
}

/// What installs a library.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    DisplayDriver,
    /// A toolkit, or the wheel `nvidia-NAME`.
    Toolkit(&'static str),
    /// The wheel `nvidia-NAME-cu13`, or a package of its own. No toolkit has it.
    Wheel(&'static str),
    OpenCl,
}

/// How a library's landmark tells its version, and which CUDA major that version is built for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Query {
    /// It has no version.
    None,
    /// `f(int *)` writes a CUDA version, where 12040 is 12.4.
    Encoded,
    /// `f(int *, int *)` writes a CUDA version's major and minor.
    Pair,
    /// `f(libraryPropertyType, int *)` writes each part of the library's own version. These are the
    /// first that were built for CUDA 12, and for CUDA 13.
    Property([u32; 3], [u32; 3]),
    /// As `Property`, but each version is built for both majors, and `cudnnGetCudartVersion` tells.
    Cudnn,
    /// `f(int *)` writes NCCL's version, where 22809 is 2.28.9. Only its file tells the CUDA major.
    Nccl,
    /// `f(int *)` writes cuFile's version, where 1150 is 1.15, and returns a struct.
    Cufile,
    /// `f(uint32_t *)` writes the version of CUPTI's API: a count in CUDA 12, and 130100 for 13.1.
    Cupti,
}

const DEFAULT: Row = Row {
    name: "",
    variable: "",
    linux: &[],
    windows: &[],
    origin: Origin::DisplayDriver,
    landmark: c"",
    query: Query::None,
    links: &[],
    opens: &[],
};

macro_rules! libraries {
    ($($(#[$doc:meta])* $variant:ident { $($field:ident: $value:expr,)* })*) => {
        /// One of the shared libraries that this crate opens at run time.
        ///
        /// The first call into a library loads it. Call [`load`](Self::load) to learn which file was
        /// chosen, or why there is none. That works even without the library's feature.
        ///
        /// ```
        /// match cuda_sys::Library::Driver.load() {
        ///     Ok(driver) => println!("using {}", driver.path().display()),
        ///     Err(error) => println!("{error}"),
        /// }
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Library {
            $($(#[$doc])* $variant,)*
        }

        impl Library {
            /// Every library. A later release may add to them.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn row(self) -> &'static Row {
                static ROWS: &[Row] = &[$(Row { $($field: $value,)* ..DEFAULT }),*];
                &ROWS[self as usize]
            }
        }
    };
}

libraries! {
    /// `libcuda`, which comes with the display driver. `CUDA_SYS_DRIVER` overrides the search.
    Driver {
        name: "CUDA driver",
        variable: "CUDA_SYS_DRIVER",
        linux: &["libcuda.so.1", "libcuda.so"],
        windows: &["nvcuda.dll"],
        landmark: c"cuDriverGetVersion",
        query: Query::Encoded,
    }
    /// `libcudart` 12 or 13. `CUDA_SYS_RUNTIME` overrides the search.
    Runtime {
        name: "CUDA runtime",
        variable: "CUDA_SYS_RUNTIME",
        linux: &["libcudart.so.13", "libcudart.so.12", "libcudart.so", "libcudart.so.11.0"],
        windows: &["cudart64_13.dll", "cudart64_12.dll", "cudart64_110.dll"],
        origin: Origin::Toolkit("cuda-runtime"),
        landmark: c"cudaRuntimeGetVersion",
        query: Query::Encoded,
    }
    /// `libnvrtc` 12 or 13. `CUDA_SYS_NVRTC` overrides the search.
    Nvrtc {
        name: "NVRTC",
        variable: "CUDA_SYS_NVRTC",
        linux: &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", "libnvrtc.so.11.2"],
        windows: &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"],
        origin: Origin::Toolkit("cuda-nvrtc"),
        landmark: c"nvrtcVersion",
        query: Query::Pair,
    }
    /// The OpenCL loader. `CUDA_SYS_OPENCL` overrides the search.
    OpenCl {
        name: "OpenCL",
        variable: "CUDA_SYS_OPENCL",
        linux: &["libOpenCL.so.1", "libOpenCL.so"],
        windows: &["OpenCL.dll"],
        origin: Origin::OpenCl,
        landmark: c"clGetPlatformIDs",
    }
    /// `libcublas` 12 or 13. `CUDA_SYS_CUBLAS` overrides the search.
    Cublas {
        name: "cuBLAS",
        variable: "CUDA_SYS_CUBLAS",
        linux: &["libcublas.so.13", "libcublas.so.12"],
        windows: &["cublas64_13.dll", "cublas64_12.dll"],
        origin: Origin::Toolkit("cublas"),
        landmark: c"cublasGetProperty",
        query: Query::Property([12, 0, 0], [13, 0, 0]),
        links: &[Library::CublasLt],
    }
    /// `libcublasLt` 12 or 13. `CUDA_SYS_CUBLASLT` overrides the search.
    CublasLt {
        name: "cuBLASLt",
        variable: "CUDA_SYS_CUBLASLT",
        linux: &["libcublasLt.so.13", "libcublasLt.so.12"],
        windows: &["cublasLt64_13.dll", "cublasLt64_12.dll"],
        origin: Origin::Toolkit("cublas"),
        landmark: c"cublasLtGetProperty",
        query: Query::Property([12, 0, 0], [13, 0, 0]),
    }
    /// `libnccl` 2.16 or later, on Linux. `CUDA_SYS_NCCL` overrides the search.
    Nccl {
        name: "NCCL",
        variable: "CUDA_SYS_NCCL",
        linux: &["libnccl.so.2"],
        origin: Origin::Wheel("nccl"),
        landmark: c"ncclGetVersion",
        query: Query::Nccl,
        opens: &[Library::Nvml],
    }
    /// `libcurand` of CUDA 12 or 13. `CUDA_SYS_CURAND` overrides the search.
    Curand {
        name: "cuRAND",
        variable: "CUDA_SYS_CURAND",
        linux: &["libcurand.so.10"],
        windows: &["curand64_10.dll"],
        origin: Origin::Toolkit("curand"),
        landmark: c"curandGetProperty",
        query: Query::Property([10, 3, 1], [10, 4, 0]),
    }
    /// `libcufft` of CUDA 12 or 13. `CUDA_SYS_CUFFT` overrides the search.
    Cufft {
        name: "cuFFT",
        variable: "CUDA_SYS_CUFFT",
        linux: &["libcufft.so.12", "libcufft.so.11"],
        windows: &["cufft64_12.dll", "cufft64_11.dll"],
        origin: Origin::Toolkit("cufft"),
        landmark: c"cufftGetProperty",
        query: Query::Property([11, 0, 0], [12, 0, 0]),
        opens: &[Library::NvJitLink, Library::Nvrtc],
    }
    /// `libcusolver` of CUDA 12 or 13. `CUDA_SYS_CUSOLVER` overrides the search.
    Cusolver {
        name: "cuSOLVER",
        variable: "CUDA_SYS_CUSOLVER",
        linux: &["libcusolver.so.12", "libcusolver.so.11"],
        windows: &["cusolver64_12.dll", "cusolver64_11.dll"],
        origin: Origin::Toolkit("cusolver"),
        landmark: c"cusolverGetProperty",
        query: Query::Property([11, 4, 2], [12, 0, 0]),
        links: &[Library::CublasLt, Library::Cublas, Library::NvJitLink, Library::Cusparse],
    }
    /// `libcusparse` of CUDA 12 or 13. `CUDA_SYS_CUSPARSE` overrides the search.
    Cusparse {
        name: "cuSPARSE",
        variable: "CUDA_SYS_CUSPARSE",
        linux: &["libcusparse.so.12"],
        windows: &["cusparse64_12.dll"],
        origin: Origin::Toolkit("cusparse"),
        landmark: c"cusparseGetProperty",
        query: Query::Property([12, 0, 0], [12, 6, 0]),
        links: &[Library::NvJitLink],
    }
    /// `libcudnn` 9. `CUDA_SYS_CUDNN` overrides the search.
    Cudnn {
        name: "cuDNN",
        variable: "CUDA_SYS_CUDNN",
        linux: &["libcudnn.so.9"],
        windows: &["cudnn64_9.dll"],
        origin: Origin::Wheel("cudnn"),
        landmark: c"cudnnGetProperty",
        query: Query::Cudnn,
        opens: &[Library::CublasLt, Library::Nvrtc],
    }
    /// `libnvJitLink` 12.3 or later. `CUDA_SYS_NVJITLINK` overrides the search.
    NvJitLink {
        name: "nvJitLink",
        variable: "CUDA_SYS_NVJITLINK",
        linux: &["libnvJitLink.so.13", "libnvJitLink.so.12"],
        windows: &["nvJitLink_130_0.dll", "nvJitLink_120_0.dll"],
        origin: Origin::Toolkit("nvjitlink"),
        landmark: c"nvJitLinkVersion",
        query: Query::Pair,
    }
    /// `libnvidia-ml`, which comes with the display driver. `CUDA_SYS_NVML` overrides the search.
    Nvml {
        name: "NVML",
        variable: "CUDA_SYS_NVML",
        linux: &["libnvidia-ml.so.1"],
        windows: &["nvml.dll"],
        landmark: c"nvmlInit_v2",
    }
    /// `libnvfatbin` 12.4 or later. `CUDA_SYS_NVFATBIN` overrides the search.
    NvFatbin {
        name: "nvFatbin",
        variable: "CUDA_SYS_NVFATBIN",
        linux: &["libnvfatbin.so.13", "libnvfatbin.so.12"],
        windows: &["nvfatbin_130_0.dll", "nvfatbin_120_0.dll"],
        origin: Origin::Toolkit("nvfatbin"),
        landmark: c"nvFatbinVersion",
        query: Query::Pair,
    }
    /// `libcufile` 1.11 or later, on Linux. `CUDA_SYS_CUFILE` overrides the search.
    Cufile {
        name: "cuFile",
        variable: "CUDA_SYS_CUFILE",
        linux: &["libcufile.so.0"],
        origin: Origin::Toolkit("cufile"),
        landmark: c"cuFileGetVersion",
        query: Query::Cufile,
    }
    /// `libcupti` 12 or 13, on Linux. `CUDA_SYS_CUPTI` overrides the search.
    Cupti {
        name: "CUPTI",
        variable: "CUDA_SYS_CUPTI",
        linux: &["libcupti.so.13", "libcupti.so.12"],
        origin: Origin::Toolkit("cuda-cupti"),
        landmark: c"cuptiGetVersion",
        query: Query::Cupti,
    }
}
