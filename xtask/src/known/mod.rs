//! What the headers cannot tell.

mod differences;

pub use self::differences::*;
use crate::headers::Version;

/// Functions that are left out. A `?` stands for one of BLAS's letters for a type: S, D, C or Z.
const UNBOUND_FUNCTIONS: &[&str] = &[
    // This belongs to cuFFTMp, and had two signatures within cuFFT 11.0.
    "cufftXtSetDistribution",
    // These take structs that are among the `UNBOUND_TYPES`.
    "cuFileGetStatsL2",
    "cuFileGetStatsL3",
    // These exist only on Windows, for a workstation extension of WGL.
    "cuWGLGetDevice",
    "cudaWGLGetDevice",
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

/// Types that are left out.
const UNBOUND_TYPES: &[&str] = &[
    // Only the WGL functions take this.
    "HGPUNV",
    // cuSOLVER declares this itself for MSVC.
    "int64_t",
    // Their fields moved, so no one layout is right for every version.
    "CUfileStatsLevel2",
    "CUfileStatsLevel3",
    "CUpti_ActivityNvLink2",
    "CUpti_ActivityNvLink3",
];

/// Macros that are left out.
const UNBOUND_MACROS: &[&str] = &[
    // `cuda.h` 12.4 to 13.0 means to undefine these, and does not.
    "RESOURCE_ABI_EXTERNAL_BYTES",
    "RESOURCE_ABI_VERSION",
    // These are 0xFFFFFFFF up to CUPTI 13.4, and 0 from 13.5.
    "CUPTI_INVALID_CONTEXT_ID",
    "CUPTI_INVALID_STREAM_ID",
];

/// A name that starts with `_` is for the code that nvcc generates, or behind an inline function.
/// NCCL declares each function again with a `p` before it, for profilers that replace the first.
pub fn is_bindable_function(name: &str) -> bool {
    let is_it = |listed: &&str| match listed.split_once('?') {
        Some((start, end)) => name.starts_with(start) && name.get(start.len() + 1..) == Some(end),
        None => *listed == name,
    };
    !name.starts_with('_') && !name.starts_with("pnccl") && !UNBOUND_FUNCTIONS.iter().any(is_it)
}

/// Whether a type is one of [`UNBOUND_TYPES`], or has no name of its own and is inside one.
pub fn is_unbound_type(name: &str) -> bool {
    let rests = UNBOUND_TYPES.iter().filter_map(|unbound| name.strip_prefix(unbound));
    rests.into_iter().any(|rest| rest.is_empty() || rest.starts_with('_'))
}

/// Whether a macro may be an item: not a guard, an attribute, a string, a range of bits or a
/// list. A C compiler then decides whether it is a constant.
pub fn is_bindable_macro(name: &str, body: &[String]) -> bool {
    !name.starts_with('_')
        && !name.ends_with("_CPP_VERSION")
        && !UNBOUND_MACROS.contains(&name)
        // cuBLAS 12.0 has these names for functions that never existed.
        && !name.ends_with("rotg_64")
        && !name.ends_with("rotmg_64")
        && body.first().is_some_and(|word| !word.starts_with("__") && !word.starts_with('"'))
        && !body.iter().any(|word| word == ":")
        && !is_x_macro(body)
}

/// Whether a macro is a list such as `X(a, 1) X(b, 2)`, which its user defines `X` for.
fn is_x_macro(body: &[String]) -> bool {
    body.windows(3)
        .any(|words| words[0] == ")" && words[1] == body[0] && body[0] != "(" && words[2] == "(")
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
    // The constants of these are the numbers of bits, and not masks.
    const BIT_NUMBERS: [&str; 4] = [
        "CUfileDriverControlFlags_t",
        "CUfileDriverStatusFlags_t",
        "CUfileFeatureFlags_t",
        "CUfileP2PFlags_t",
    ];
    if BIT_NUMBERS.contains(&name) {
        return false;
    }
    let lowercase = name.trim_end_matches("_t").to_lowercase();
    OTHERS.contains(&name) || ["flag", "flags", "mask"].iter().any(|it| lowercase.ends_with(it))
}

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
        // CUPTI 13.5 took a byte of this.
        || field == "pad2"
}
