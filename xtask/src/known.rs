//! What the headers cannot tell.

use crate::headers::Version;

/// The newest toolkit at the first release. What a plain name stood for then, it stands for always.
pub const FIRST_RELEASE: Version = Version::new(13, 5);

/// Items that are smaller in some older header than in the bindings, which follow the newest.
/// `verify` allows these differences and no others.
pub const DIFFERENCES: &[Difference] = &[
    Difference { items: &["CUDA_VERSION", "CUDART_VERSION"], reason: "the header's own version" },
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
        reason: "sentinels that count an enum's constants",
    },
    Difference {
        items: &["CU_CTX_FLAGS_MASK", "CU_COREDUMP_LIGHTWEIGHT_FLAGS", "cudaDeviceMask"],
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
        reason: "grew at the end, inside a union that had the room",
    },
    Difference {
        items: &["CUdevResource_st", "CUtensorMap_st"],
        reason: "became more aligned, at the same size",
    },
];

/// Private macros that `cuda.h` 12.4 to 13.0 means to undefine, and does not.
pub const LEAKED_MACROS: &[&str] = &["RESOURCE_ABI_EXTERNAL_BYTES", "RESOURCE_ABI_VERSION"];

pub struct Difference {
    pub items: &'static [&'static str],
    pub reason: &'static str,
}

pub fn difference(item: &str) -> Option<&'static Difference> {
    DIFFERENCES.iter().find(|difference| difference.items.contains(&item))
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
