//! What the compiler's log leaves out: the cause of a failure, and its cure.

use std::path::PathBuf;

use cuda_sys::{Library, Version};

use super::job::Extras;
use crate::error::{Error, ErrorKind};

/// The wheels of the toolkit's headers, each with the starts of its headers' names. The first match
/// counts.
const PACKAGES: [(&str, &[&str]); 4] = [
    ("nvidia-cuda-cccl", &["cuda/", "cub/", "thrust/", "nv/"]),
    ("nvidia-cuda-crt", &["crt/"]),
    ("nvidia-curand", &["curand"]),
    (
        "nvidia-cuda-runtime",
        &[
            "cuda.h",
            "cuda_",
            "cuComplex.h",
            "cooperative_groups",
            "mma.h",
            "math_constants.h",
            "math_functions.h",
            "vector_types.h",
            "vector_functions.h",
            "device_",
            "driver_",
            "builtin_types.h",
        ],
    ),
];

/// Standard headers that we lack, and libcu++ has in some version.
const IN_LIBCUDACXX: &str = "barrier bitset charconv chrono concepts expected latch mdspan memory \
    numbers numeric random ranges semaphore source_location string_view variant version";

/// Standard headers with nothing for device code.
const HOST_ONLY: &str = "ctype.h cctype deque errno.h cerrno exception filesystem fstream iomanip \
    iosfwd iostream list map mutex ostream pthread.h queue set sstream stack stdexcept string \
    sys/time.h thread typeinfo unistd.h unordered_map unordered_set vector windows.h";

/// What the log says when host code is compiled for the device.
const HOST_CODE: [&str; 4] = ["identifier \"cuda", "kernel launch", "__host__", "\"stderr\""];

/// Names that nvcc has with no `#include`, and the header for each.
const IMPLICIT: [(&str, &[&str]); 3] = [
    (
        "stdint.h",
        &["int8_t", "int16_t", "int32_t", "int64_t", "uint8_t", "uint16_t", "uint32_t", "uint64_t"],
    ),
    ("math.h", &["INFINITY", "NAN", "M_PI"]),
    ("limits.h", &["INT_MAX", "INT_MIN", "UINT_MAX", "CHAR_BIT"]),
];

/// The header that NVRTC stopped at.
pub(super) fn missing_header(log: &str) -> Option<&str> {
    let errors = log.lines().filter_map(|line| line.split_once("error: "));
    errors
        .filter_map(|(_, error)| error.split_once("not open source file \"")?.1.split('"').next())
        .next()
}

/// The wheel for CUDA 13 that has a header of the toolkit.
pub(super) fn package(header: &str) -> Option<&'static str> {
    let has = |starts: &[&str]| starts.iter().any(|start| header.starts_with(start));
    PACKAGES.iter().find(|(_, starts)| has(starts)).map(|&(package, _)| package)
}

/// `error` is that of the last attempt, which had these `extras`.
pub(super) fn explain(error: Error, architecture: &str, extras: &Extras) -> Error {
    let log = error.log().unwrap_or_default();
    let is_undefined = |name: &&str| log.contains(&format!("identifier \"{name}\" is undefined"));
    let detail = if log.contains("invalid value for --gpu-architecture")
        || log.contains("--nv_arch")
    {
        let detail = format!("this NVRTC does not know {architecture}");
        return error.with_kind(ErrorKind::Unsupported).with_detail(detail);
    } else if let Some(header) = missing_header(log) {
        match &extras.bundled {
            Some(Err(why)) => format!("{}; {why}", supply(header, &extras.toolkit)),
            _ => supply(header, &extras.toolkit),
        }
    } else if log.contains("unrecognized token") && log.contains('\u{a0}') {
        "it holds no-break spaces, as pasted text may; replace them with spaces".into()
    } else if log.contains("unrecognized token") && log.contains('\u{feff}') {
        "a header has a byte-order mark; save it as plain UTF-8".into()
    } else if let Some(specific) = specific_target(log, architecture) {
        format!(
            "instructions that only this architecture has need the target \"{specific}\", \
             or `Target::arch_specific(&device)`"
        )
    } else if let Some((header, _)) =
        IMPLICIT.iter().find(|(_, names)| names.iter().any(is_undefined))
    {
        format!(
            "unlike nvcc, NVRTC includes nothing unasked; include <{header}>, or add the option `-include={header}`"
        )
    } else if extras.default_device && HOST_CODE.iter().any(|sign| log.contains(sign)) {
        "functions with no `__device__` were compiled as device code; put any host code under `#ifndef __CUDACC_RTC__`".into()
    } else {
        return error;
    };
    error.with_detail(detail)
}

/// `sm_90a`, if the log of compiling for `sm_90` refuses an instruction.
fn specific_target(log: &str, architecture: &str) -> Option<String> {
    let number: u32 = architecture.strip_prefix("sm_")?.parse().ok()?;
    let is_refused =
        log.contains("not supported on .target") || log.contains("not_supported_before_SM_");
    (is_refused && number >= super::target::FIRST_SPECIFIC).then(|| format!("{architecture}a"))
}

/// Says how to get a header, or what to use in its place.
fn supply(header: &str, toolkit: &[PathBuf]) -> String {
    let is_in = |list: &str| list.split_whitespace().any(|name| name == header);
    let sought = match toolkit {
        [] => "no toolkit headers were found".into(),
        _ => format!("toolkit headers were sought in {toolkit:?}"),
    };
    if is_in(HOST_ONLY) {
        format!(
            "<{header}> is for host code; put it, and what uses it, under `#ifndef __CUDACC_RTC__`"
        )
    } else if is_in(IN_LIBCUDACXX) {
        format!("in device code, use libcu++'s <cuda/std/{header}> in place of <{header}>")
    } else if let Some(package) = package(header) {
        let version = Library::Nvrtc.load().ok().and_then(|nvrtc| nvrtc.version());
        format!(
            "{sought}; set CUDA_HOME to a toolkit, or run `{}`",
            install_command(package, version)
        )
    } else {
        format!(
            "name the folder of \"{header}\" with an `-I` option, or give its text to `Program::header`; {sought}"
        )
    }
}

/// The toolkit's headers include each other across wheels, so this installs all that are needed.
fn install_command(package: &str, nvrtc: Option<Version>) -> String {
    let mut packages = vec!["nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-cccl"];
    if !packages.contains(&package) {
        packages.push(package);
    }
    let wheel = |package: &str| match (nvrtc, package) {
        // A library's version is not CUDA's, and from CUDA 13 neither is CCCL's minor version.
        (Some(Version { major: 12, .. }), "nvidia-curand") => format!("{package}-cu12"),
        (None, _) | (_, "nvidia-curand") => package.into(),
        (Some(version @ Version { major: 12, .. }), _) => {
            format!("\"{}-cu12=={version}.*\"", package.replace("-crt", "-nvcc"))
        }
        (Some(version), "nvidia-cuda-cccl") => format!("\"{package}=={}.*\"", version.major),
        (Some(version), _) => format!("\"{package}=={version}.*\""),
    };
    format!("pip install {}", packages.into_iter().map(wheel).collect::<Vec<_>>().join(" "))
}
