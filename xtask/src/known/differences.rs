//! Where an older header differs from the bindings, and may.

use crate::api::Aspect;
use crate::headers::Version;

pub struct Difference {
    pub items: &'static [&'static str],
    pub aspect: Aspect,
    pub reason: &'static str,
}

pub fn difference(item: &str) -> Option<&'static Difference> {
    DIFFERENCES.iter().find(|difference| difference.items.contains(&item))
}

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
    Difference {
        items: &[
            "CUDA_EVENT_FIELD_MAX",
            "CUPTI_ACTIVITY_ATTR_COUNT",
            "CUPTI_ACTIVITY_KIND_COUNT",
            "CUPTI_CBID_RESOURCE_SIZE",
            "CUPTI_CB_DOMAIN_SIZE",
            "CUPTI_DRIVER_TRACE_CBID_SIZE",
            "CUPTI_FUNC_EXECUTION_MODEL_SIZE",
            "CUPTI_MAX_NVLINK_PORTS",
            "CUPTI_PROFILER_UNKNOWN",
            "CUPTI_RUNTIME_TRACE_CBID_SIZE",
            "CU_EGL_COLOR_FORMAT_MAX",
            "CU_FILE_IO_MAX_ERROR",
            "CU_FILE_MAX_TARGET_TYPES",
            "GREEN_CONTEXT_FIELD_MAX",
            "KERNEL_FIELD_MAX",
            "MEMCPY2_FIELD_MAX",
            "MEMCPY_FIELD_MAX",
            "MEMSET_FIELD_MAX",
        ],
        aspect: Aspect::Value,
        reason: "the sentinels and limits of CUPTI, cuFile and EGL",
    },
    Difference {
        items: &[
            "CUpti_ActivityConfig",
            "CUpti_PCSamplingPCData",
            "CUpti_Profiler_DeviceSupported_Params",
            "CUpti_Profiler_GetCounterAvailability_Params",
            "CUpti_Profiler_Host_Initialize_Params",
            "CUpti_RangeProfiler_Enable_Params",
            "CUpti_SubscriberParams",
            "ncclCollConfig_v23200",
        ],
        aspect: Aspect::Size,
        reason: "grew at the end, and their first field gives the size in use",
    },
    Difference {
        items: &[
            "CUpti_ActivityConfig_STRUCT_SIZE",
            "CUpti_PmSampling_SetConfig_Params_STRUCT_SIZE",
            "CUpti_Profiler_DeviceSupported_Params_STRUCT_SIZE",
            "CUpti_Profiler_GetCounterAvailability_Params_STRUCT_SIZE",
            "CUpti_Profiler_Host_GetMetricProperties_Params_STRUCT_SIZE",
            "CUpti_Profiler_Host_Initialize_Params_STRUCT_SIZE",
            "CUpti_RangeProfiler_Enable_Params_STRUCT_SIZE",
            "CUpti_SubscriberParams_STRUCT_SIZE",
        ],
        aspect: Aspect::Value,
        reason: "the sizes to put in that field",
    },
    Difference {
        items: &["CUfileStatsLevel1", "cudnnGnnCscGraph_t"],
        aspect: Aspect::Size,
        reason: "grew at the end, which an older library leaves alone",
    },
    Difference {
        items: &["CUPTI_NVLINK_INVALID_PORT", "CUPTI_SYNCHRONIZATION_INVALID_VALUE"],
        aspect: Aspect::Value,
        reason: "became unsigned, with the same 32 bits",
    },
    Difference {
        items: &[
            "CUfileFSOps.fs_type",
            "CUfileFSOps.getRDMADeviceList",
            "CUfileFSOps.getRDMADevicePriority",
            "CUfileFSOps.read",
            "CUfileFSOps.write",
            "CUpti_Profiler_GetCounterAvailability_Params.bAllowDeviceLevelCounters",
        ],
        aspect: Aspect::Type,
        reason: "gained `const`, or became a byte from a `bool`",
    },
];

/// From this version on, NVML has the bindings' numbers for the fields that [`is_renumbered`].
pub const RENUMBERED_IN: Version = Version::new(13, 1);

/// Whether a constant is one of the fields that NVML gave each other's numbers.
pub fn is_renumbered(name: &str, value: i64) -> bool {
    name.starts_with("NVML_FI_") && (251..=273).contains(&value)
}

/// Values that only cuDNN 9.4, or NVML 12.4 to 12.6, had. `verify` notes them.
pub const INTERIM_VALUES: &[(&str, i64)] = &[
    ("CUDNN_ATTR_KERNEL_CACHE_IS_ENGINECFG_KERNEL_CACHED", 2400),
    ("NVML_FI_DEV_IS_MIG_MODE_INDEPENDENT_MIG_QUERY_CAPABLE", 200),
    ("NVML_FI_DEV_NVLINK_GET_POWER_THRESHOLD_MAX", 199),
    ("NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_DEGRADED_BW", 0x11),
];

/// Fields that kept their place and changed their name: the old name, and the new.
pub const RENAMED_FIELDS: &[(&str, &str)] =
    &[("isEnabledARR", "arrMode"), ("partitionId", "cliqueId")];
