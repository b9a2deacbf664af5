//! What each library's files are called.

use std::path::{Path, PathBuf};

use super::{Library, Version, places};

impl Library {
    /// The variable that overrides the search.
    pub(super) fn variable(self) -> &'static str {
        match self {
            Self::Driver => "CUDA_SYS_DRIVER",
            Self::Runtime => "CUDA_SYS_RUNTIME",
            Self::Nvrtc => "CUDA_SYS_NVRTC",
            Self::OpenCl => "CUDA_SYS_OPENCL",
        }
    }

    /// The names to ask the system loader for, best first. CUDA 11 is listed so that an error can
    /// say that it was found and refused.
    pub(super) fn names(self, windows: bool) -> &'static [&'static str] {
        match (self, windows) {
            (Self::Driver, false) => &["libcuda.so.1", "libcuda.so"],
            (Self::Driver, true) => &["nvcuda.dll"],
            (Self::Runtime, false) => {
                &["libcudart.so.13", "libcudart.so.12", "libcudart.so", "libcudart.so.11.0"]
            }
            (Self::Runtime, true) => &["cudart64_13.dll", "cudart64_12.dll", "cudart64_110.dll"],
            (Self::Nvrtc, false) => {
                &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", "libnvrtc.so.11.2"]
            }
            (Self::Nvrtc, true) => &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"],
            (Self::OpenCl, false) => &["libOpenCL.so.1", "libOpenCL.so"],
            (Self::OpenCl, true) => &["OpenCL.dll"],
        }
    }

    /// The library's files in a folder: the usual names, then any other version, newest first.
    pub(super) fn files_in(self, folder: &Path, windows: bool) -> Vec<PathBuf> {
        let pattern = match (self, windows) {
            (Self::Driver, false) => "libcuda.so*",
            (Self::Driver, true) => "nvcuda.dll",
            (Self::Runtime, false) => "libcudart.so*",
            (Self::Runtime, true) => "cudart64_*.dll",
            (Self::Nvrtc, false) => "libnvrtc.so*",
            (Self::Nvrtc, true) => "nvrtc64_*_0.dll",
            (Self::OpenCl, false) => "libOpenCL.so*",
            (Self::OpenCl, true) => "OpenCL.dll",
        };
        let mut files = places::matching(folder, pattern);
        // A suffix such as `.bak` marks a file that someone has put out of use.
        files.retain(|file| {
            let suffix = file.extension().and_then(|suffix| suffix.to_str());
            suffix.is_some_and(|it| matches!(it, "so" | "dll") || it.parse::<u32>().is_ok())
        });
        let names = self.names(windows);
        files.sort_by_key(|file| {
            let usual = names.iter().position(|name| file.ends_with(name));
            usual.unwrap_or(names.len())
        });
        files
    }
}

/// The companion library that NVRTC opens by name when it first compiles.
pub(super) fn nvrtc_builtins(Version { major, minor }: Version) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}
