//! What this machine has of CUDA, and what is wrong with it.

mod device;
mod problems;

use std::fmt;
use std::path::PathBuf;

use cuda_sys::{Library, LoadError, Loaded, SkipReason, Skipped};

use self::device::Description;
pub use self::problems::Problem;
use crate::device::Device;
use crate::error::Result;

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
    /// Loads every library and opens each device in turn, which can take a second for each.
    pub fn collect() -> Self {
        let opencl = cfg!(feature = "opencl").then_some(Library::OpenCl);
        let libraries =
            [Library::Driver, Library::Runtime, Library::Nvrtc].into_iter().chain(opencl);
        let libraries: Vec<_> = libraries.map(|library| (library, library.load())).collect();
        let mut problems: Vec<_> =
            libraries.iter().filter_map(|(it, _)| Problem::of_library(*it)).collect();

        let mut devices = Vec::new();
        if Library::Driver.load().is_ok() {
            match Device::count() {
                Ok(0) => problems.push(Problem::no_device()),
                Ok(count) => devices.extend((0..count).map(Description::read)),
                Err(error) => problems.push(Problem::of_start(&error)),
            }
        }
        for (ordinal, device) in devices.iter().enumerate() {
            problems.extend(device.as_ref().err().map(|error| Problem::of_device(ordinal, error)));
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
                    let version = loaded.version().map(|it| format!("{it}, ")).unwrap_or_default();
                    let (path, found_by) = (loaded.path().display(), loaded.found_by());
                    writeln!(f, "{library:<14}{version}{path} ({found_by})")?;
                    loaded.skipped()
                }
                Err(error) => {
                    writeln!(f, "{library:<14}none")?;
                    error.tried()
                }
            };
            write_places(f, skipped)?;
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
        f.write_str(match (self.is_usable(), self.problems.is_empty()) {
            (true, true) => "\nNo problems found.",
            (true, false) => "\nA GPU can be used.",
            (false, _) => "\nNo GPU can be used.",
        })
    }
}

/// Each refused file on its own line, and then the places that had none, one line for each step.
fn write_places(f: &mut fmt::Formatter<'_>, places: &[Skipped]) -> fmt::Result {
    let (empty, refused): (Vec<_>, Vec<_>) =
        places.iter().partition(|it| *it.reason() == SkipReason::NotFound);
    for skipped in refused {
        writeln!(f, "  skipped     {skipped}")?;
    }
    for step in empty.chunk_by(|a, b| a.found_by() == b.found_by()) {
        let paths: Vec<_> = step.iter().map(|it| it.path().to_string_lossy()).collect();
        writeln!(f, "  tried       {}: {}", step[0].found_by(), paths.join(", "))?;
    }
    Ok(())
}
