//! The table of libraries that cuda-sys binds.

use crate::headers::Version;

/// One library's API. `cuda-sys/src/library/table.rs` has a row that says how to find its file.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Library {
    /// Its module in cuda-sys, and its feature if it has one.
    pub module: &'static str,
    /// Its variant of `cuda_sys::Library`.
    pub variant: &'static str,
    /// What its version numbers are versions of.
    pub product: &'static str,
    /// Where its maker documents a function. `{name}` stands for the function, `{group}` for the page
    /// of its Doxygen group, and `{header}` for the name of its header.
    pub manual: &'static str,
    /// The headers to include. An installed toolkit may lack any but the first.
    pub headers: &'static [&'static str],
    /// How the paths of its other headers start, which those include.
    pub parts: &'static [&'static str],
    /// What the C compiler needs to read them.
    pub flags: &'static [&'static str],
    /// The module of another library whose types it uses, besides the runtime's.
    pub uses: Option<&'static str>,
    /// The enum that its functions return, and three of its constants: for success, for a missing
    /// library, and for a missing symbol. If they return a struct, this is the enum in its first field.
    pub status: Option<[&'static str; 4]>,
    /// The wheels with its headers: the oldest and newest for each CUDA major. A library with none
    /// is part of the toolkits in `xtask/wheels.txt`. `xtask/headers.lock` lists those in between.
    pub wheels: &'static [&'static str],
    /// What precedes `MAJOR` and `MINOR` in the names of its version macros, if it has its own.
    pub version_macros: Option<&'static str>,
    /// Its newest version when it was first bound. What a name stood for then, it stands for always.
    pub released: Version,
    pub on_windows: bool,
}

impl Library {
    /// Whether it comes in wheels of its own, and so has a feature.
    pub fn is_separate(&self) -> bool {
        !self.wheels.is_empty()
    }

    /// Whether a wheel, given as `PACKAGE==RELEASE`, is some release of this library.
    pub fn is_in(&self, wheel: &str) -> bool {
        if self == NVRTC {
            return wheel.starts_with("nvidia-cuda-nvrtc");
        }
        self.wheels.iter().any(|own| package_of(own) == package_of(wheel))
    }

    pub fn used(&self) -> Option<&'static Self> {
        LIBRARIES.iter().find(|library| Some(library.module) == self.uses)
    }
}

/// The package of a wheel that is given as `PACKAGE==RELEASE`.
pub fn package_of(wheel: &str) -> &str {
    wheel.split_once("==").map_or(wheel, |(package, _)| package)
}

pub const DRIVER: &Library = &LIBRARIES[0];
pub const RUNTIME: &Library = &LIBRARIES[1];
pub const NVRTC: &Library = &LIBRARIES[2];
pub const OPENCL: &Library = &LIBRARIES[3];

const DEFAULT: Library = Library {
    module: "",
    variant: "",
    product: "CUDA",
    manual: "",
    headers: &[],
    parts: &[],
    flags: &[],
    uses: None,
    status: None,
    wheels: &[],
    version_macros: None,
    released: Version::new(13, 5),
    on_windows: true,
};

const CUBLAS_WHEELS: &[&str] = &[
    "nvidia-cublas-cu12==12.0.1.189",
    "nvidia-cublas-cu12==12.9.3.13",
    "nvidia-cublas==13.0.0.19",
    "nvidia-cublas==13.11.0.59",
];

/// The interop headers hardly change, and `headers.lock` has every release between these.
const RUNTIME_WHEELS: &[&str] =
    &["nvidia-cuda-runtime-cu12==12.0.146", "nvidia-cuda-runtime==13.5.76"];

const DRIVER_MANUAL: &str = "https://docs.nvidia.com/cuda/cuda-driver-api/{group}";
const RUNTIME_MANUAL: &str = "https://docs.nvidia.com/cuda/cuda-runtime-api/{group}";

pub const LIBRARIES: &[Library] = &[
    Library {
        module: "driver",
        variant: "Driver",
        manual: DRIVER_MANUAL,
        headers: &["cuda.h", "cudaProfiler.h"],
        status: Some([
            "CUresult",
            "CUDA_SUCCESS",
            "CUDA_ERROR_SHARED_OBJECT_INIT_FAILED",
            "CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND",
        ]),
        ..DEFAULT
    },
    Library {
        module: "runtime",
        variant: "Runtime",
        manual: RUNTIME_MANUAL,
        headers: &["cuda_runtime_api.h", "cuda_profiler_api.h", "library_types.h", "cuComplex.h"],
        status: Some([
            "cudaError_t",
            "cudaSuccess",
            "cudaErrorSharedObjectInitFailed",
            "cudaErrorSharedObjectSymbolNotFound",
        ]),
        ..DEFAULT
    },
    Library {
        module: "nvrtc",
        variant: "Nvrtc",
        manual: "https://docs.nvidia.com/cuda/nvrtc/index.html",
        headers: &["nvrtc.h"],
        status: Some([
            "nvrtcResult",
            "NVRTC_SUCCESS",
            "NVRTC_ERROR_INTERNAL_ERROR",
            "NVRTC_ERROR_INTERNAL_ERROR",
        ]),
        ..DEFAULT
    },
    Library {
        module: "opencl",
        variant: "OpenCl",
        product: "OpenCL",
        manual: "https://registry.khronos.org/OpenCL/sdk/3.0/docs/man/html/{name}.html",
        headers: &["CL/cl_ext.h"],
        // Without SSE, cl_platform.h needs none of the compiler's own headers.
        flags: &["-DCL_TARGET_OPENCL_VERSION=300", "-U__SSE__", "-U__SSE2__", "-U__MMX__"],
        ..DEFAULT
    },
    Library {
        module: "cublas",
        variant: "Cublas",
        product: "cuBLAS",
        manual: "https://docs.nvidia.com/cuda/cublas/index.html",
        headers: &["cublas_v2.h", "cublasXt.h"],
        parts: &["cublas_api"],
        status: Some([
            "cublasStatus_t",
            "CUBLAS_STATUS_SUCCESS",
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUBLAS_STATUS_NOT_SUPPORTED",
        ]),
        wheels: CUBLAS_WHEELS,
        version_macros: Some("CUBLAS_VER_"),
        released: Version::new(13, 11),
        ..DEFAULT
    },
    Library {
        module: "cublaslt",
        variant: "CublasLt",
        product: "cuBLASLt",
        manual: "https://docs.nvidia.com/cuda/cublas/index.html",
        headers: &["cublasLt.h"],
        uses: Some("cublas"),
        wheels: CUBLAS_WHEELS,
        version_macros: Some("CUBLAS_VER_"),
        released: Version::new(13, 11),
        ..DEFAULT
    },
    Library {
        module: "nccl",
        variant: "Nccl",
        product: "NCCL",
        manual: "https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api.html",
        headers: &["nccl.h"],
        status: Some(["ncclResult_t", "ncclSuccess", "ncclSystemError", "ncclInvalidUsage"]),
        wheels: &[
            "nvidia-nccl-cu12==2.16.2",
            "nvidia-nccl-cu12==2.32.7",
            "nvidia-nccl-cu13==2.27.7",
            "nvidia-nccl-cu13==2.32.7",
        ],
        version_macros: Some("NCCL_"),
        released: Version::new(2, 32),
        on_windows: false,
        ..DEFAULT
    },
    Library {
        module: "curand",
        variant: "Curand",
        product: "cuRAND",
        manual: "https://docs.nvidia.com/cuda/curand/{group}",
        headers: &["curand.h"],
        status: Some([
            "curandStatus_t",
            "CURAND_STATUS_SUCCESS",
            "CURAND_STATUS_INITIALIZATION_FAILED",
            "CURAND_STATUS_VERSION_MISMATCH",
        ]),
        wheels: &[
            "nvidia-curand-cu12==10.3.1.50",
            "nvidia-curand-cu12==10.3.10.19",
            "nvidia-curand==10.4.0.35",
            "nvidia-curand==10.4.5.76",
        ],
        version_macros: Some("CURAND_VER_"),
        released: Version::new(10, 4),
        ..DEFAULT
    },
    Library {
        module: "cufft",
        variant: "Cufft",
        product: "cuFFT",
        manual: "https://docs.nvidia.com/cuda/cufft/index.html",
        headers: &["cufft.h", "cufftXt.h"],
        parts: &["cudalibxt"],
        status: Some(["cufftResult", "CUFFT_SUCCESS", "CUFFT_SETUP_FAILED", "CUFFT_NOT_SUPPORTED"]),
        wheels: &[
            "nvidia-cufft-cu12==11.0.0.21",
            "nvidia-cufft-cu12==11.4.1.4",
            "nvidia-cufft==12.0.0.15",
            "nvidia-cufft==12.5.0.65",
        ],
        version_macros: Some("CUFFT_VER_"),
        released: Version::new(12, 5),
        ..DEFAULT
    },
    Library {
        module: "cusolver",
        variant: "Cusolver",
        product: "cuSOLVER",
        manual: "https://docs.nvidia.com/cuda/cusolver/index.html",
        headers: &["cusolverDn.h"],
        parts: &["cusolver_common"],
        uses: Some("cublas"),
        status: Some([
            "cusolverStatus_t",
            "CUSOLVER_STATUS_SUCCESS",
            "CUSOLVER_STATUS_NOT_INITIALIZED",
            "CUSOLVER_STATUS_NOT_SUPPORTED",
        ]),
        wheels: &[
            "nvidia-cusolver-cu12==11.4.2.57",
            "nvidia-cusolver-cu12==11.7.5.82",
            "nvidia-cusolver==12.0.3.29",
            "nvidia-cusolver==12.4.2.4",
        ],
        version_macros: Some("CUSOLVER_VER_"),
        released: Version::new(12, 4),
        ..DEFAULT
    },
    Library {
        module: "cusparse",
        variant: "Cusparse",
        product: "cuSPARSE",
        manual: "https://docs.nvidia.com/cuda/cusparse/index.html",
        headers: &["cusparse.h"],
        status: Some([
            "cusparseStatus_t",
            "CUSPARSE_STATUS_SUCCESS",
            "CUSPARSE_STATUS_NOT_INITIALIZED",
            "CUSPARSE_STATUS_NOT_SUPPORTED",
        ]),
        wheels: &[
            "nvidia-cusparse-cu12==12.0.0.76",
            "nvidia-cusparse-cu12==12.5.10.65",
            "nvidia-cusparse==12.6.2.49",
            "nvidia-cusparse==12.9.8.2",
        ],
        version_macros: Some("CUSPARSE_VER_"),
        released: Version::new(12, 9),
        ..DEFAULT
    },
    Library {
        module: "cudnn",
        variant: "Cudnn",
        product: "cuDNN",
        manual: "https://docs.nvidia.com/deeplearning/cudnn/backend/latest/api/{header}-library.html",
        headers: &["cudnn.h"],
        parts: &["cudnn_"],
        flags: &["-DCUDNN_WARN_DEPRECATED"],
        status: Some([
            "cudnnStatus_t",
            "CUDNN_STATUS_SUCCESS",
            "CUDNN_STATUS_NOT_INITIALIZED",
            "CUDNN_STATUS_NOT_SUPPORTED",
        ]),
        wheels: &[
            "nvidia-cudnn-cu12==9.0.0.312",
            "nvidia-cudnn-cu12==9.29.0.40",
            "nvidia-cudnn-cu13==9.12.0.46",
            "nvidia-cudnn-cu13==9.29.0.40",
        ],
        version_macros: Some("CUDNN_"),
        released: Version::new(9, 29),
        ..DEFAULT
    },
    Library {
        module: "nvjitlink",
        variant: "NvJitLink",
        manual: "https://docs.nvidia.com/cuda/nvjitlink/index.html",
        headers: &["nvJitLink.h"],
        // The plain names, which came in 12.3, are symbols in both majors.
        flags: &["-DNVJITLINK_NO_INLINE"],
        status: Some([
            "nvJitLinkResult",
            "NVJITLINK_SUCCESS",
            "NVJITLINK_ERROR_INTERNAL",
            "NVJITLINK_ERROR_OUTDATED_LIBRARY",
        ]),
        wheels: &[
            "nvidia-nvjitlink-cu12==12.3.52",
            "nvidia-nvjitlink-cu12==12.9.86",
            "nvidia-nvjitlink==13.0.39",
            "nvidia-nvjitlink==13.5.79",
        ],
        ..DEFAULT
    },
    Library {
        module: "nvml",
        variant: "Nvml",
        manual: "https://docs.nvidia.com/deploy/nvml-api/{group}",
        headers: &["nvml.h"],
        status: Some([
            "nvmlReturn_t",
            "NVML_SUCCESS",
            "NVML_ERROR_LIBRARY_NOT_FOUND",
            "NVML_ERROR_FUNCTION_NOT_FOUND",
        ]),
        wheels: &[
            "nvidia-nvml-dev-cu12==12.0.76",
            "nvidia-nvml-dev-cu12==12.9.79",
            "nvidia-nvml-dev==13.0.39",
            "nvidia-nvml-dev==13.5.79",
        ],
        ..DEFAULT
    },
    Library {
        module: "nvfatbin",
        variant: "NvFatbin",
        manual: "https://docs.nvidia.com/cuda/nvfatbin/index.html",
        headers: &["nvFatbin.h"],
        status: Some([
            "nvFatbinResult",
            "NVFATBIN_SUCCESS",
            "NVFATBIN_ERROR_INTERNAL",
            "NVFATBIN_ERROR_INTERNAL",
        ]),
        wheels: &[
            "nvidia-nvfatbin-cu12==12.4.99",
            "nvidia-nvfatbin-cu12==12.9.82",
            "nvidia-nvfatbin==13.0.39",
            "nvidia-nvfatbin==13.5.76",
        ],
        ..DEFAULT
    },
    Library {
        module: "cufile",
        variant: "Cufile",
        product: "cuFile",
        manual: "https://docs.nvidia.com/gpudirect-storage/api-reference-guide/index.html",
        headers: &["cufile.h"],
        status: Some([
            "CUfileOpError",
            "CU_FILE_SUCCESS",
            "CU_FILE_DRIVER_NOT_INITIALIZED",
            "CU_FILE_DRIVER_VERSION_MISMATCH",
        ]),
        wheels: &[
            "nvidia-cufile-cu12==1.11.1.6",
            "nvidia-cufile-cu12==1.14.1.1",
            "nvidia-cufile==1.15.0.42",
            "nvidia-cufile==1.20.1.14",
        ],
        released: Version::new(1, 20),
        on_windows: false,
        ..DEFAULT
    },
    Library {
        module: "cupti",
        variant: "Cupti",
        manual: "https://docs.nvidia.com/cupti/api/{group}",
        headers: &[
            "cupti_activity.h",
            "cupti_version.h",
            "cupti_driver_cbid.h",
            "cupti_runtime_cbid.h",
            "cupti_nvtx_cbid.h",
            "cupti_target.h",
            "cupti_profiler_target.h",
            "cupti_profiler_host.h",
            "cupti_range_profiler.h",
            "cupti_pcsampling.h",
            "cupti_pmsampling.h",
            "cupti_sass_metrics.h",
        ],
        parts: &["cupti_"],
        // CUPTI 13.1 uses `bool` without this.
        flags: &["-include", "stdbool.h"],
        status: Some([
            "CUptiResult",
            "CUPTI_SUCCESS",
            "CUPTI_ERROR_NOT_INITIALIZED",
            "CUPTI_ERROR_API_NOT_IMPLEMENTED",
        ]),
        wheels: &[
            "nvidia-cuda-cupti-cu12==12.0.90",
            "nvidia-cuda-cupti-cu12==12.9.79",
            "nvidia-cuda-cupti==13.0.48",
            "nvidia-cuda-cupti==13.5.76",
        ],
        // There its records are packed in another way, which the bindings do not describe.
        on_windows: false,
        ..DEFAULT
    },
    Library {
        module: "gl",
        variant: "Driver",
        manual: DRIVER_MANUAL,
        headers: &["cudaGL.h"],
        wheels: RUNTIME_WHEELS,
        ..DEFAULT
    },
    Library {
        module: "egl",
        variant: "Driver",
        manual: DRIVER_MANUAL,
        headers: &["cudaEGL.h"],
        wheels: RUNTIME_WHEELS,
        on_windows: false,
        ..DEFAULT
    },
    Library {
        module: "gl_runtime",
        variant: "Runtime",
        manual: RUNTIME_MANUAL,
        headers: &["cuda_gl_interop.h"],
        // On Arm the header leaves this to its user.
        flags: &["-include", "GL/gl.h"],
        wheels: RUNTIME_WHEELS,
        ..DEFAULT
    },
    Library {
        module: "egl_runtime",
        variant: "Runtime",
        manual: RUNTIME_MANUAL,
        headers: &["cuda_egl_interop.h"],
        wheels: RUNTIME_WHEELS,
        on_windows: false,
        ..DEFAULT
    },
];
