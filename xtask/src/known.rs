//! What the headers cannot tell.

use crate::api::Aspect;
use crate::headers::Version;

/// Items that are smaller, or of another type, in some older header than in the bindings, which follow the newest.
/// `verify` allows these differences and no others.
pub const DIFFERENCES: &[Difference] = &[
    Difference {
        items: &["CUDA_VERSION", "CUDART_VERSION"],
        aspect: Aspect::Value,
        reason: "the header's own version",
    },
    Difference {
        items: &[
            "CU_DEVICE_ATTRIBUTE_MAX",
            "CU_COREDUMP_MAX",
            "CU_FUNC_ATTRIBUTE_MAX",
            "CU_JIT_NUM_OPTIONS",
            "CU_LIMIT_MAX",
            "cudaDevAttrMax",
            "cudaFuncAttributeMax",
            "cudaGraphNodeTypeCount",
        ],
        aspect: Aspect::Value,
        reason: "sentinels that count an enum's constants",
    },
    Difference {
        items: &[
            "CU_CTX_FLAGS_MASK",
            "CU_COREDUMP_LIGHTWEIGHT_FLAGS",
            "cudaDeviceMask",
            "nvmlClocksEventReasonAll",
            "nvmlClocksThrottleReasonAll",
            "nvmlEventTypeAll",
        ],
        aspect: Aspect::Value,
        reason: "sets of flags that gained bits",
    },
    Difference {
        items: &[
            "CUDA_CHILD_GRAPH_NODE_PARAMS_st",
            "CUDA_EVENT_RECORD_NODE_PARAMS_st",
            "CUDA_EXT_SEM_SIGNAL_NODE_PARAMS_v2_st",
            "CUDA_EXT_SEM_WAIT_NODE_PARAMS_v2_st",
            "CUDA_HOST_NODE_PARAMS_v2_st",
            "CUdevSmResource_st",
            "cudaChildGraphNodeParams",
            "cudaConditionalNodeParams",
            "cudaDevSmResource",
            "cudaEventRecordNodeParams",
            "cudaExternalSemaphoreSignalNodeParamsV2",
            "cudaExternalSemaphoreWaitNodeParamsV2",
            "cudaHostNodeParamsV2",
            "cudaKernelNodeParamsV2",
            "cudaMemsetParamsV2",
        ],
        aspect: Aspect::Size,
        reason: "grew at the end, inside a union that had the room",
    },
    Difference {
        items: &["CUdevResource_st", "CUtensorMap_st"],
        aspect: Aspect::Alignment,
        reason: "became more aligned, at the same size",
    },
    Difference {
        items: &[
            "CUBLASLT_MATMUL_MATRIX_SCALE_END",
            "CUBLASLT_MATMUL_STAGES_END",
            "CUBLASLT_MATMUL_TILE_END",
            "CUDNN_BEHAVIOR_NOTE_TYPE_COUNT",
            "CUDNN_KNOB_TYPE_COUNTS",
            "CUDNN_MAX_DEVICE_VERSION",
            "CUDNN_MAX_SM_MAJOR_NUMBER",
            "CUDNN_MAX_SM_MINOR_NUMBER",
            "CUDNN_NUMERICAL_NOTE_TYPE_COUNT",
            "MAX_CUFFT_ERROR",
            "NVML_BRAND_COUNT",
            "NVML_COMPUTE_INSTANCE_PROFILE_COUNT",
            "NVML_DEVICE_VGPU_CAP_COUNT",
            "NVML_FI_MAX",
            "NVML_GPM_METRIC_MAX",
            "NVML_GPU_INSTANCE_PROFILE_COUNT",
            "NVML_INFOROM_COUNT",
            "NVML_NVLINK_MAX_LINKS",
            "NVML_POWER_PROFILE_MAX",
            "NVML_POWER_SMOOTHING_NUM_PROFILE_PARAMS",
            "NVML_SAMPLINGTYPE_COUNT",
            "NVML_TEMPERATURE_COUNT",
            "NVML_TEMPERATURE_THRESHOLD_COUNT",
            "NVML_VALUE_TYPE_COUNT",
            "NVML_VGPU_DRIVER_CAP_COUNT",
            "ncclNumResults",
            "ncclNumTypes",
        ],
        aspect: Aspect::Value,
        reason: "the libraries' sentinels and limits",
    },
    Difference {
        items: &[
            "NVJITLINK_ERROR_ARCH_MISMATCH",
            "NVJITLINK_ERROR_INCOMPATIBLE_OPTIONS",
            "NVJITLINK_ERROR_INCORRECT_INPUT_TYPE",
            "NVJITLINK_ERROR_MISSING_FATBIN",
            "NVJITLINK_ERROR_NULL_INPUT",
            "NVJITLINK_ERROR_OUTDATED_LIBRARY",
        ],
        aspect: Aspect::Value,
        reason: "in CUDA 12, other names for the codes of an invalid input and an internal error",
    },
    Difference {
        items: &[
            "cublasLtMatmulDescOpaque_t",
            "cublasLtMatmulPreferenceOpaque_t",
            "cublasLtMatrixLayoutOpaque_t",
            "ncclConfig_v23100",
            "nvmlGpmMetricsGet_t",
        ],
        aspect: Aspect::Size,
        reason: "grew at the end, and the library is told how much of them to use",
    },
    Difference {
        items: &["ncclWindow_t", "nvmlGpuFabricInfo_t.clusterUuid", "nvmlProcessInfo_t"],
        aspect: Aspect::Type,
        reason: "a struct's tag or a byte's sign, which the ABI does not see",
    },
];

/// From this version on, NVML has the bindings' numbers for the fields that [`is_renumbered`].
pub const RENUMBERED_IN: Version = Version::new(13, 1);

/// Whether a constant is one of the fields that NVML gave each other's numbers.
pub fn is_renumbered(name: &str, value: i64) -> bool {
    name.starts_with("NVML_FI_") && (251..=273).contains(&value)
}

/// Values that only NVML 12.4 to 12.6 had, between the pinned versions. `verify` notes them.
pub const INTERIM_VALUES: &[(&str, i64)] = &[
    ("NVML_FI_DEV_IS_MIG_MODE_INDEPENDENT_MIG_QUERY_CAPABLE", 200),
    ("NVML_FI_DEV_NVLINK_GET_POWER_THRESHOLD_MAX", 199),
    ("NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_DEGRADED_BW", 0x11),
];

/// Fields that kept their place and changed their name: the old name, and the new.
pub const RENAMED_FIELDS: &[(&str, &str)] =
    &[("isEnabledARR", "arrMode"), ("partitionId", "cliqueId")];

/// Functions that are left out. A `?` stands for one of BLAS's letters for a type: S, D, C or Z.
const UNBOUND_FUNCTIONS: &[&str] = &[
    // This belongs to cuFFTMp, and had two signatures within cuFFT 11.0.
    "cufftXtSetDistribution",
    // The headers declare these, and the libraries do not export them.
    "cublasLtDisableCpuInstructionsSetMask",
    "curandGenerateBinomial",
    "curandGenerateBinomialMethod",
    "cusolverDnLoggerForceDisable",
    "cusolverDnLoggerOpenFile",
    "cusolverDnLoggerSetCallback",
    "cusolverDnLoggerSetFile",
    "cusolverDnLoggerSetLevel",
    "cusolverDnLoggerSetMask",
    "cusparse?bsric02_bufferSizeExt",
    "cusparse?bsrilu02_bufferSizeExt",
    "cusparse?bsrsm2_bufferSizeExt",
    "cusparse?bsrsv2_bufferSizeExt",
    "cusparse?csr2gebsr_bufferSizeExt",
    "cusparse?csric02_bufferSizeExt",
    "cusparse?csrilu02_bufferSizeExt",
    "cusparse?gebsr2gebsc_bufferSizeExt",
    "cusparse?gebsr2gebsr_bufferSizeExt",
    "cusparseXgebsr2csr",
];

/// Private macros that `cuda.h` 12.4 to 13.0 means to undefine, and does not.
const LEAKED_MACROS: &[&str] = &["RESOURCE_ABI_EXTERNAL_BYTES", "RESOURCE_ABI_VERSION"];

pub struct Difference {
    pub items: &'static [&'static str],
    pub aspect: Aspect,
    pub reason: &'static str,
}

pub fn difference(item: &str) -> Option<&'static Difference> {
    DIFFERENCES.iter().find(|difference| difference.items.contains(&item))
}

/// A name that starts with `_` is for the code that nvcc generates, or behind an inline function.
/// NCCL declares each function again with a `p` before it, for profilers that replace the first.
pub fn is_bindable_function(name: &str) -> bool {
    let is_it = |listed: &&str| match listed.split_once('?') {
        Some((start, end)) => name.starts_with(start) && name.get(start.len() + 1..) == Some(end),
        None => *listed == name,
    };
    !name.starts_with('_') && !name.starts_with("pnccl") && !UNBOUND_FUNCTIONS.iter().any(is_it)
}

/// Whether a macro is an item: not a guard, an attribute, a string or a range of bits.
pub fn is_bindable_macro(name: &str, body: &[String]) -> bool {
    !name.starts_with('_')
        && !name.ends_with("_CPP_VERSION")
        && !LEAKED_MACROS.contains(&name)
        // cuBLAS 12.0 has these names for functions that never existed.
        && !name.ends_with("rotg_64")
        && !name.ends_with("rotmg_64")
        && body.first().is_some_and(|word| !word.starts_with("__") && !word.starts_with('"'))
        && !body.iter().any(|word| word == ":")
}

/// Whether a constant is named like one that counts an enum's others, and so grows with it.
pub fn is_sentinel(name: &str) -> bool {
    ["_COUNT", "_COUNTS", "_END", "_MAX", "Count", "Max"].iter().any(|it| name.ends_with(it))
}

/// Whether a macro is part of a separate library's own version, as `CUBLAS_VER_PATCH` is.
pub fn is_version_macro(name: &str) -> bool {
    const NUMBERS: [&str; 5] = ["MAJOR", "MINOR", "PATCH", "PATCHLEVEL", "BUILD"];
    match name.split('_').collect::<Vec<_>>()[..] {
        ["CUDA" | "CUDART", ..] => false,
        [_, "VERSION"] | [_, "VERSION", "CODE"] | [_, "API", "VERSION"] => true,
        [_, number] | [_, "VER", number] | ["CUDNN", _, number] => NUMBERS.contains(&number),
        _ => false,
    }
}

/// The struct and the fields' values in a macro such as `{ sizeof(ncclConfig_t), 0, NULL }`.
pub fn initializer(body: &[String]) -> Option<(&str, Vec<String>)> {
    let [open, fields @ .., _] = body else { return None };
    let record = fields.get(2).filter(|_| open == "{" && fields[0] == "sizeof")?;
    let mut depth = 0;
    let fields = fields.split(|word| {
        depth += i32::from(word == "(") - i32::from(word == ")");
        depth == 0 && word == ","
    });
    Some((record, fields.map(<[_]>::concat).filter(|field| !field.is_empty()).collect()))
}

/// Whether an enum's constants are bits, which combine with `|`.
pub fn is_flags(name: &str) -> bool {
    const OTHERS: [&str; 10] = [
        "CUatomicOperationCapability",
        "CUflushGPUDirectRDMAWritesOptions",
        "CUmemAllocationHandleType",
        "cublasLtReductionScheme_t",
        "cublasMath_t",
        "cudaAtomicOperationCapability",
        "cudaEmulationSpecialValuesSupport_t",
        "cudaFlushGPUDirectRDMAWritesOptions",
        "cudaMemAllocationHandleType",
        "ncclNvlsHostMode_t",
    ];
    let lowercase = name.trim_end_matches("_t").to_lowercase();
    OTHERS.contains(&name) || ["flag", "flags", "mask"].iter().any(|it| lowercase.ends_with(it))
}

/// When NVRTC's functions arrived, for those from a minor whose `nvrtc.h` is an extra header.
pub const NVRTC_ARRIVALS: &[(&str, Version)] = &[
    ("nvrtcGetBundledHeadersInfo", Version::new(13, 3)),
    ("nvrtcGetPCHCreateStatus", Version::new(12, 8)),
    ("nvrtcGetPCHHeapSize", Version::new(12, 8)),
    ("nvrtcGetPCHHeapSizeRequired", Version::new(12, 8)),
    ("nvrtcGetTileIR", Version::new(13, 2)),
    ("nvrtcGetTileIRSize", Version::new(13, 2)),
    ("nvrtcInstallBundledHeaders", Version::new(13, 3)),
    ("nvrtcRemoveBundledHeaders", Version::new(13, 3)),
    ("nvrtcSetFlowCallback", Version::new(12, 8)),
    ("nvrtcSetPCHHeapSize", Version::new(12, 8)),
];

/// The OpenCL functions that are bound, and the version of OpenCL that brought each.
pub const OPENCL_FUNCTIONS: &[(&str, Version)] = &[
    ("clCreateUserEvent", Version::new(1, 1)),
    ("clFinish", Version::new(1, 0)),
    ("clFlush", Version::new(1, 0)),
    ("clGetEventInfo", Version::new(1, 0)),
    ("clGetEventProfilingInfo", Version::new(1, 0)),
    ("clReleaseCommandQueue", Version::new(1, 0)),
    ("clReleaseEvent", Version::new(1, 0)),
    ("clRetainCommandQueue", Version::new(1, 0)),
    ("clRetainEvent", Version::new(1, 0)),
    ("clSetEventCallback", Version::new(1, 1)),
    ("clSetUserEventStatus", Version::new(1, 1)),
    ("clWaitForEvents", Version::new(1, 0)),
];

/// The type of an OpenCL constant of `CL/cl.h`, or `None` if it has nothing to do with events.
pub fn opencl_constant_type(name: &str, value: i64) -> Option<&'static str> {
    const STATUSES: [&str; 5] =
        ["CL_SUCCESS", "CL_COMPLETE", "CL_RUNNING", "CL_SUBMITTED", "CL_QUEUED"];
    const VENDORS: [&str; 7] = ["_KHR", "_EXT", "_ARM", "_INTEL", "_IMG", "_QCOM", "_AMD"];
    if name == "CL_PLATFORM_NOT_FOUND_KHR" || STATUSES.contains(&name) {
        Some("cl_int")
    } else if VENDORS.iter().any(|suffix| name.ends_with(suffix)) {
        None
    } else if name.starts_with("CL_EVENT_") {
        Some("cl_event_info")
    } else if name.starts_with("CL_PROFILING_COMMAND_") {
        Some("cl_profiling_info")
    } else if name.starts_with("CL_COMMAND_") {
        Some("cl_command_type")
    } else {
        let is_limit = ["_MIN", "_EXP"].iter().any(|suffix| name.ends_with(suffix));
        let is_error = (-99..0).contains(&value) && !is_limit;
        (is_error && !["CL_BUILD_NONE", "CL_BUILD_ERROR", "CL_BUILD_IN_PROGRESS"].contains(&name))
            .then_some("cl_int")
    }
}

/// Whether a field only holds room for later versions.
pub fn is_reserved(field: &str) -> bool {
    let stem = field.trim_end_matches(|c: char| c.is_ascii_digit());
    ["reserved", "padding", "unused", "_internal_padding", "_oversize"].contains(&stem)
}
