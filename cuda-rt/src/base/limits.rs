//! The per-device settings that both the driver and the runtime expose.

/// A resource whose size can be read and set for each device.
///
/// - The driver may round or clamp a value, so read it back to learn what is in force.
/// - [`PrintfFifoSize`](Self::PrintfFifoSize) and [`MallocHeapSize`](Self::MallocHeapSize) cannot
///   be set once a kernel has used them.
/// - A limit that the device lacks has an error of its own, code 215.
#[doc(alias = "cudaLimit", alias = "CUlimit")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limit {
    /// The bytes of stack for each GPU thread.
    #[doc(alias = "cudaLimitStackSize", alias = "CU_LIMIT_STACK_SIZE")]
    StackSize,
    /// The bytes that buffer the output of `printf` in kernels.
    #[doc(alias = "cudaLimitPrintfFifoSize", alias = "CU_LIMIT_PRINTF_FIFO_SIZE")]
    PrintfFifoSize,
    /// The bytes of heap for `malloc` in kernels.
    #[doc(alias = "cudaLimitMallocHeapSize", alias = "CU_LIMIT_MALLOC_HEAP_SIZE")]
    MallocHeapSize,
    /// How deeply nested a kernel may be and still wait for the kernels that it launched.
    /// Unsupported from compute capability 9.0.
    #[doc(alias = "cudaLimitDevRuntimeSyncDepth", alias = "CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH")]
    DevRuntimeSyncDepth,
    /// How many launches made by kernels may be outstanding.
    #[doc(alias = "cudaLimitDevRuntimePendingLaunchCount")]
    #[doc(alias = "CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT")]
    DevRuntimePendingLaunchCount,
    /// A hint, from 0 to 128, for how many bytes the L2 cache fetches at once.
    #[doc(alias = "cudaLimitMaxL2FetchGranularity", alias = "CU_LIMIT_MAX_L2_FETCH_GRANULARITY")]
    MaxL2FetchGranularity,
    /// The bytes of L2 cache set aside for persisting accesses.
    #[doc(alias = "cudaLimitPersistingL2CacheSize", alias = "CU_LIMIT_PERSISTING_L2_CACHE_SIZE")]
    PersistingL2CacheSize,
}

impl Limit {
    /// The value in C, which is the same in `CUlimit` and `cudaLimit`.
    pub(crate) fn raw(self) -> u32 {
        match self {
            Self::StackSize => 0,
            Self::PrintfFifoSize => 1,
            Self::MallocHeapSize => 2,
            Self::DevRuntimeSyncDepth => 3,
            Self::DevRuntimePendingLaunchCount => 4,
            Self::MaxL2FetchGranularity => 5,
            Self::PersistingL2CacheSize => 6,
        }
    }
}

/// How to divide on-chip memory between the L1 cache and shared memory.
///
/// It is a preference, which the driver sets aside when a kernel needs another division.
#[doc(alias = "cudaFuncCache", alias = "CUfunc_cache")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheConfig {
    /// Leave it to the driver.
    #[default]
    #[doc(alias = "cudaFuncCachePreferNone", alias = "CU_FUNC_CACHE_PREFER_NONE")]
    PreferNone,
    /// More shared memory.
    #[doc(alias = "cudaFuncCachePreferShared", alias = "CU_FUNC_CACHE_PREFER_SHARED")]
    PreferShared,
    /// More L1 cache.
    #[doc(alias = "cudaFuncCachePreferL1", alias = "CU_FUNC_CACHE_PREFER_L1")]
    PreferL1,
    /// As much of one as of the other.
    #[doc(alias = "cudaFuncCachePreferEqual", alias = "CU_FUNC_CACHE_PREFER_EQUAL")]
    PreferEqual,
    /// A value from a newer driver. It can be printed and set again, but not made.
    #[non_exhaustive]
    Unknown {
        /// The value in C.
        raw: u32,
    },
}

impl CacheConfig {
    /// The value in C, which is the same in `CUfunc_cache` and `cudaFuncCache`.
    pub(crate) fn raw(self) -> u32 {
        match self {
            Self::PreferNone => 0,
            Self::PreferShared => 1,
            Self::PreferL1 => 2,
            Self::PreferEqual => 3,
            Self::Unknown { raw } => raw,
        }
    }

    pub(crate) fn from_raw(raw: u32) -> Self {
        match raw {
            0 => Self::PreferNone,
            1 => Self::PreferShared,
            2 => Self::PreferL1,
            3 => Self::PreferEqual,
            raw => Self::Unknown { raw },
        }
    }
}
