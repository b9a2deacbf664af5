//! What the compiler's log leaves out: the cause of a failure, and its cure.

mod host_code;

use std::path::Path;

use cuda_sys::Version;

use super::job::{Extras, Job};
use super::log::{self, Diagnostic};
use super::{includes, raw};
use crate::base::error::{Error, ErrorKind};

/// The wheels of the toolkit's headers, each with a header that every version of it has, and the
/// starts of its headers' names. The first match counts.
const PACKAGES: [(&str, &str, &[&str]); 4] = [
    ("nvidia-cuda-cccl", "cuda/std/version", &["cccl/", "cuda/", "cub/", "thrust/", "nv/"]),
    ("nvidia-cuda-crt", "crt/host_defines.h", &["crt/"]),
    ("nvidia-curand", "curand_kernel.h", &["curand"]),
    (
        "nvidia-cuda-runtime",
        "cuda_fp16.h",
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

/// Characters that a source may hold unseen, each with its advice.
const STRAY_CHARACTERS: [(char, &str); 3] = [
    ('\u{a0}', "it holds no-break spaces, as pasted text may; replace them with spaces"),
    ('\u{feff}', "it holds a byte-order mark, as files that were joined may; remove that"),
    ('\x1b', "it holds a terminal's colour codes; remove them"),
];

/// The wheel for CUDA 13 that has a header of the toolkit, and another header of that wheel.
pub(super) fn package(header: &str) -> Option<(&'static str, &'static str)> {
    let has = |starts: &[&str]| starts.iter().any(|start| header.starts_with(start));
    PACKAGES
        .iter()
        .find(|(_, _, starts)| has(starts))
        .map(|&(package, sample, _)| (package, sample))
}

/// `error` is that of the last attempt at `job`, which had these `extras`.
pub(super) fn explain(error: Error, job: &Job, extras: &Extras) -> Error {
    let log = error.log().unwrap_or_default();
    if log.contains("invalid value for --gpu-architecture") || log.contains("--nv_arch") {
        let detail = format!("this NVRTC does not know {}", job.architecture);
        return error.with_kind(ErrorKind::Unsupported).with_detail(detail);
    }
    match (Failure { log, job, extras }).advice() {
        Some(advice) => error.with_detail(advice),
        None => error,
    }
}

struct Failure<'a> {
    log: &'a str,
    job: &'a Job,
    extras: &'a Extras,
}

impl Failure<'_> {
    /// `None` where we know nothing that the log does not say.
    fn advice(&self) -> Option<String> {
        let log = self.log;
        if let Some(header) = log::missing_header(log) {
            return Some(self.for_missing_header(header));
        }
        if log.contains("unrecognized token")
            && let Some((_, advice)) =
                STRAY_CHARACTERS.iter().find(|(stray, _)| log.contains(*stray))
        {
            return Some((*advice).into());
        }
        if let Some(specific) = specific_target(log, &self.job.architecture) {
            return Some(format!(
                "instructions that only this architecture has need the target \"{specific}\", \
                 or `Target::arch_specific(&device)`"
            ));
        }
        self.for_host_code()
    }

    fn for_host_code(&self) -> Option<String> {
        // A host call is in host code only if some function had no `__device__`.
        let shows_host_code = |error: &Diagnostic| {
            host_code::is_host_function(error)
                || (self.extras.default_device && host_code::is_host_call(error))
        };
        let Some(error) = log::errors(self.log).find(shows_host_code) else {
            let launches = log::errors(self.log).any(|error| host_code::is_launch(&error));
            return launches
                .then(|| "a kernel that launches kernels is built with a `Linker`".into());
        };
        if self.is_in_toolkit(&error) {
            return Some(self.for_toolkit_header(&error));
        }
        Some(host_code::advice(&format!("line {} of {} is host code", error.line, error.file)))
    }

    /// Says how to get a header, or what to use in its place.
    fn for_missing_header(&self, header: &str) -> String {
        let advice = match package(header) {
            Some((package, sample)) => self.for_missing_toolkit_header(header, package, sample),
            None => self.for_missing_other_header(header),
        };
        match &self.extras.bundled {
            Some(Err(why)) => format!("{advice}; {why}"),
            _ => advice,
        }
    }

    fn for_missing_toolkit_header(&self, header: &str, package: &str, sample: &str) -> String {
        let sought = self.where_sought();
        if self.extras.toolkit.iter().any(|folder| folder.join(sample).is_file()) {
            let advice = format!(
                "{sought}, and have no <{header}>; if it is not a header of your own, for an `-I` \
                 option to find, it is misspelt or from another version of CUDA"
            );
            return self.with_host_code(advice);
        }
        let command = install_command(package, raw::version());
        self.with_host_code(format!("{sought}; set CUDA_HOME to a toolkit, or run `{command}`"))
    }

    fn for_missing_other_header(&self, header: &str) -> String {
        let place =
            log::errors(self.log).find(|error| error.message.contains("not open source file"));
        let is_in_libcudacxx = IN_LIBCUDACXX.split_whitespace().any(|name| name == header);
        let is_for_host = host_code::is_host_header(header);
        match place {
            Some(place) if self.is_in_toolkit(&place) && (is_for_host || is_in_libcudacxx) => {
                self.for_toolkit_header(&place)
            }
            Some(Diagnostic { file, line, .. }) if is_for_host => host_code::advice(&format!(
                "line {line} of {file} includes <{header}>, which is for host code"
            )),
            _ if is_in_libcudacxx => self.with_host_code(format!(
                "NVRTC has no <{header}>; in device code, use libcu++'s <cuda/std/{header}>"
            )),
            _ => self.with_host_code(format!(
                "name the folder of \"{header}\" with an `-I` option, or give its text to \
                 `Program::header`; {}",
                self.where_sought()
            )),
        }
    }

    /// For a header of the toolkit that holds host code, which the user cannot change.
    fn for_toolkit_header(&self, error: &Diagnostic) -> String {
        let routes = includes::routes_to(Path::new(error.file), self.job, self.extras);
        let names = Vec::from_iter(routes.iter().map(|name| format!("<{name}>")));
        let subject = match &names[..] {
            [] => error.file.into(),
            [name] => name.clone(),
            _ => format!("one of {}", names.join(", ")),
        };
        let mut advice = format!(
            "{subject} holds host code in this version of the toolkit, so NVRTC cannot compile it. \
             With that header the file needs nvcc: {}",
            host_code::USE_NVCC
        );
        if routes.contains("cub/cub.cuh") {
            advice += ". Or replace <cub/cub.cuh> with the headers of the block and warp algorithms \
                       that you use, such as <cub/block/block_reduce.cuh>";
        }
        advice
    }

    /// Adds to `advice` that following that advice will not be enough, if the source has host code too.
    fn with_host_code(&self, advice: String) -> String {
        let Some((line, sign)) = host_code::in_source(self.job) else { return advice };
        let evidence = format!("line {line} of the source has host code (`{sign}`)");
        format!("{advice}. Besides, {}", host_code::advice(&evidence))
    }

    fn is_in_toolkit(&self, error: &Diagnostic) -> bool {
        self.extras.toolkit.iter().any(|folder| Path::new(error.file).starts_with(folder))
    }

    fn where_sought(&self) -> String {
        match &self.extras.toolkit[..] {
            [] => "no toolkit headers were found".into(),
            folders => format!("toolkit headers were sought in {folders:?}"),
        }
    }
}

/// `sm_90a`, if the log of compiling for `sm_90` refuses an instruction.
fn specific_target(log: &str, architecture: &str) -> Option<String> {
    let number: u32 = architecture.strip_prefix("sm_")?.parse().ok()?;
    let is_refused =
        log.contains("not supported on .target") || log.contains("not_supported_before_SM_");
    (is_refused && number >= super::target::FIRST_SPECIFIC).then(|| format!("{architecture}a"))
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
