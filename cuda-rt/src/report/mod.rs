//! What this machine has of CUDA, and what is wrong with it.

mod device;
mod problems;

use std::fmt;
use std::path::PathBuf;

use cuda_sys::{Library, LoadError, Loaded, SkipReason, Skipped};

use self::device::Description;
pub use self::problems::Problem;
use crate::base::error::Result;
use crate::device::Device;

/// The variables that change what is found or seen. The search names the others where they matter.
const VARIABLES: [&str; 4] = ["CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH"];

/// What this machine has of CUDA: the libraries and where they were found, the devices with their
/// limits and signal capabilities, and each problem with its next step. Print it in bug reports.
///
/// ```
/// let report = cuda_rt::Report::collect();
/// if !report.is_usable() {
///     eprintln!("{report}");
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Report {
    variables: Vec<(&'static str, String)>,
    libraries: Vec<(Library, Result<&'static Loaded, &'static LoadError>)>,
    headers: Vec<PathBuf>,
    devices: Vec<Result<Description>>,
    problems: Vec<Problem>,
}

impl Report {
    /// Loads the driver, the runtime, NVRTC and each library whose `cuda-sys` feature is on, and opens
    /// each device in turn, which can take a second for each.
    pub fn collect() -> Self {
        Self::of(Library::ALL.iter().copied().filter(|library| library.is_enabled()))
    }

    /// As [`collect`](Self::collect), but lists every library that `cuda-sys` knows, as the doctor does.
    ///
    /// They stay loaded, so a framework that loads its own NCCL or cuDNN later may get these instead.
    pub fn collect_all() -> Self {
        Self::of(Library::ALL.iter().copied())
    }

    fn of(libraries: impl Iterator<Item = Library>) -> Self {
        let libraries: Vec<_> = libraries.map(|library| (library, library.load())).collect();
        let mut needed = Vec::new();
        for &(library, outcome) in &libraries {
            if library.is_enabled() && (outcome.is_ok() || !is_extra(library)) {
                needed.push(library);
            }
        }
        let mut problems = Vec::from_iter(needed.iter().copied().filter_map(Problem::of_library));

        let mut devices = Vec::new();
        if Library::Driver.load().is_ok() {
            match Device::count() {
                Ok(0) => problems.push(Problem::no_device()),
                Ok(count) => devices.extend((0..count).map(Description::read)),
                Err(error) => problems.push(Problem::of_start(&error)),
            }
        }
        for (ordinal, device) in devices.iter().enumerate() {
            match device {
                Ok(device) => problems.extend(needed.iter().filter_map(|&library| {
                    Problem::of_dropped_device(ordinal, device.compute_capability, library)
                })),
                Err(error) => problems.push(Problem::of_device(ordinal, error)),
            }
        }

        let value = |name| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned()));
        let variables = VARIABLES.into_iter().filter_map(value).collect();
        Self { variables, libraries, headers: cuda_sys::include_dirs(), devices, problems }
    }

    /// Whether at least one device works. A missing runtime or NVRTC does not count against this.
    pub fn is_usable(&self) -> bool {
        self.devices.iter().any(Result::is_ok)
    }

    /// Everything that is missing or wrong.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    fn write_libraries(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (library, outcome) in &self.libraries {
            let skipped = match outcome {
                Ok(loaded) => {
                    let version = version_text(loaded);
                    let path = loaded.path().display();
                    let found_by = loaded.found_by();
                    writeln!(f, "{library:<14}{version}{path} ({found_by})")?;
                    loaded.skipped()
                }
                Err(error) => {
                    writeln!(f, "{library:<14}none")?;
                    if is_extra(*library) {
                        writeln!(f, "  to get it   {}", error.advice())?;
                    }
                    error.tried()
                }
            };
            write_refused_files(f, skipped)?;
            // The extra libraries are looked for in the same places as the others.
            if !is_extra(*library) {
                write_empty_places(f, skipped)?;
            }
        }
        if self.headers.is_empty() {
            writeln!(
                f,
                "{:<14}none, so kernels cannot include cuda_fp16.h and its like",
                "Headers"
            )?;
        }
        for (index, folder) in self.headers.iter().enumerate() {
            writeln!(f, "{:<14}{}", if index == 0 { "Headers" } else { "" }, folder.display())?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use std::env::consts::{ARCH, OS};
        writeln!(f, "cuda-rt {} on {ARCH} {OS}", env!("CARGO_PKG_VERSION"))?;
        for (name, value) in &self.variables {
            writeln!(f, "{name}={value:?}")?;
        }
        writeln!(f)?;
        self.write_libraries(f)?;
        for (ordinal, device) in self.devices.iter().enumerate() {
            match device {
                Ok(device) => write!(f, "\nDevice {ordinal}: {device}")?,
                Err(_) => writeln!(f, "\nDevice {ordinal}: cannot be used")?,
            }
        }
        for problem in &self.problems {
            writeln!(f, "\nProblem: {problem}")?;
        }
        if !self.is_usable() {
            f.write_str("\nNo GPU can be used.")
        } else if self.problems.is_empty() {
            f.write_str("\nNo problems found.")
        } else {
            f.write_str("\nA GPU can be used.")
        }
    }
}

/// Whether a library is one that cuda-rt works without, such as cuBLAS. Its absence is no problem.
fn is_extra(library: Library) -> bool {
    let is_opencl = cfg!(feature = "opencl") && library == Library::OpenCl;
    !is_opencl && !matches!(library, Library::Driver | Library::Runtime | Library::Nvrtc)
}

/// Such as `11.4 for CUDA 12, `, or nothing if the library does not tell its version.
fn version_text(loaded: &Loaded) -> String {
    let Some(version) = loaded.version() else { return String::new() };
    match loaded.cuda_major() {
        Some(major) if major != version.major => format!("{version} for CUDA {major}, "),
        _ => format!("{version}, "),
    }
}

fn write_refused_files(f: &mut fmt::Formatter<'_>, places: &[Skipped]) -> fmt::Result {
    for place in places.iter().filter(|place| *place.reason() != SkipReason::NotFound) {
        writeln!(f, "  skipped     {place}")?;
    }
    Ok(())
}

/// The places that had no file, on one line for each step of the search.
fn write_empty_places(f: &mut fmt::Formatter<'_>, places: &[Skipped]) -> fmt::Result {
    let empty =
        Vec::from_iter(places.iter().filter(|place| *place.reason() == SkipReason::NotFound));
    for step in empty.chunk_by(|a, b| a.found_by() == b.found_by()) {
        let paths: Vec<_> = step.iter().map(|place| place.path().to_string_lossy()).collect();
        writeln!(f, "  tried       {}: {}", step[0].found_by(), paths.join(", "))?;
    }
    Ok(())
}
