//! Why a library, or one candidate for it, could not be used.

use std::fmt;
use std::path::{Path, PathBuf};

use super::table::Origin;
use super::{Library, Version};

/// No usable copy of a library was found. It prints each place tried, and what to do.
#[derive(Clone, Debug)]
pub struct LoadError {
    pub(super) library: Library,
    pub(super) overridden: bool,
    pub(super) tried: Vec<Skipped>,
}

impl LoadError {
    /// The library that was looked for.
    pub fn library(&self) -> Library {
        self.library
    }

    /// Each place tried, in the order of the search.
    pub fn tried(&self) -> &[Skipped] {
        &self.tried
    }

    /// What to do about it, for people to read.
    pub fn advice(&self) -> String {
        let variable = self.library.row().variable;
        if self.overridden {
            return format!(
                "Set {variable} to the full path of the library's file, or unset it to search."
            );
        }
        if self.library.names(cfg!(windows)).is_empty() {
            return format!("{} is supported only on Linux.", self.library);
        }
        let install = match self.library.row().origin {
            Origin::DisplayDriver => {
                "Install NVIDIA's display driver (a container must also be given the GPU, as with \
                 `docker run --gpus all`)"
                    .into()
            }
            Origin::Toolkit(wheel) => format!(
                "Install a CUDA 12 or 13 toolkit, or `pip install nvidia-{wheel}` \
                 (`nvidia-{wheel}-cu12` for a CUDA 12 driver)"
            ),
            Origin::Wheel(wheel) => format!(
                "Run `pip install nvidia-{wheel}-cu13` (`nvidia-{wheel}-cu12` for a CUDA 12 driver)"
            ),
            Origin::OpenCl => "Install an OpenCL loader (`ocl-icd`) and a driver for it".into(),
        };
        format!("{install}, or set {variable} to the library's file.")
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot load the {} library", self.library)?;
        // The files that were there and were refused say more than the empty places, so they lead.
        let (empty, refused): (Vec<_>, Vec<_>) =
            self.tried.iter().partition(|it| it.reason == SkipReason::NotFound);
        if refused.is_empty() {
            f.write_str(": it was not found")?;
        }
        for (index, skipped) in refused.iter().enumerate() {
            write!(f, "{}{skipped}", if index == 0 { ": " } else { "\n  also " })?;
        }
        write!(f, "\n{}", self.advice())?;
        if !empty.is_empty() {
            f.write_str("\nNot found in:")?;
        }
        for group in empty.chunk_by(|a, b| a.found_by == b.found_by) {
            write!(f, "\n  {}:", group[0].found_by)?;
            for (index, skipped) in group.iter().enumerate() {
                write!(f, "{} {}", if index == 0 { "" } else { "," }, skipped.path.display())?;
            }
        }
        Ok(())
    }
}

impl std::error::Error for LoadError {}

/// A file, folder or name that the search tried and passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    pub(super) path: PathBuf,
    pub(super) found_by: &'static str,
    pub(super) reason: SkipReason,
}

impl Skipped {
    /// The file or folder, or the bare name that the system loader was asked for.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The step of the search that led here, for people to read.
    pub fn found_by(&self) -> &str {
        self.found_by
    }

    /// Why it was passed over.
    pub fn reason(&self) -> &SkipReason {
        &self.reason
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}) {}", self.path.display(), self.found_by, self.reason)
    }
}

/// Why the search passed over a place.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SkipReason {
    /// The library is not there.
    NotFound,
    /// The file is the toolkit's stand-in for the driver, which exists only to be linked against.
    Stub,
    /// The file belongs to this CUDA version, whose ABI these bindings do not describe.
    UnsupportedVersion(Version),
    /// The file belongs to this CUDA version, and the driver supports only an older major version.
    /// The minor is 0 for a library that does not tell it.
    NewerThanDriver(Version),
    /// The file belongs to CUDA 13, which has dropped a GPU that has this compute capability.
    NewerThanGpu(Version),
    /// Anything else, in words: a damaged file, another architecture, a folder that does not exist.
    Unusable(String),
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound => f.write_str("does not have the library"),
            Self::Stub => f.write_str("is the toolkit's link-time stub, not a driver"),
            Self::UnsupportedVersion(version) => {
                write!(f, "is from CUDA {version}, and only CUDA 12 and 13 are supported")
            }
            Self::NewerThanDriver(version) => {
                write!(f, "is from CUDA {version}, which is too new for the driver")
            }
            Self::NewerThanGpu(capability) => {
                write!(
                    f,
                    "is from CUDA 13, which has dropped GPUs of compute capability {capability}"
                )
            }
            Self::Unusable(why) => write!(f, "cannot be used: {why}"),
        }
    }
}
