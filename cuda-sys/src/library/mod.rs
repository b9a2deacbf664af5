//! Finds and opens the shared libraries.
//!
//! `places` knows where CUDA gets installed, `search` walks those places in order, and `probe`
//! judges each file that turns up. A library is searched for once, and the chosen one is never
//! unloaded, so its function pointers stay valid for the life of the process.

mod error;
mod names;
#[cfg_attr(unix, path = "os/unix.rs")]
#[cfg_attr(windows, path = "os/windows.rs")]
mod os;
mod places;
mod probe;
mod search;
#[cfg(all(test, unix))]
mod tests;
mod version;

use std::ffi::{CStr, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::OnceLock;

pub use error::{LoadError, SkipReason, Skipped};
use places::Machine;
pub use version::Version;

/// One of the shared libraries that this crate opens at run time.
///
/// The first call into a library loads it. Call [`load`](Self::load) to learn which file was
/// chosen, or why there is none.
///
/// ```
/// match cuda_sys::Library::Driver.load() {
///     Ok(driver) => println!("using {}", driver.path().display()),
///     Err(error) => println!("{error}"),
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Library {
    /// `libcuda`, which comes with the display driver. `CUDA_SYS_DRIVER` overrides the search.
    Driver,
    /// `libcudart` 12 or 13. `CUDA_SYS_RUNTIME` overrides the search.
    Runtime,
    /// `libnvrtc` 12 or 13. `CUDA_SYS_NVRTC` overrides the search.
    Nvrtc,
    /// The OpenCL loader. `CUDA_SYS_OPENCL` overrides the search.
    OpenCl,
}

impl Library {
    /// Finds and opens the library. The outcome of the first call, good or bad, is kept.
    ///
    /// The search tries, in order:
    ///
    /// 1. the file that the library's `CUDA_SYS_*` variable names, and then nothing else;
    /// 2. a copy that the process has already loaded;
    /// 3. the toolkits named by `CUDA_HOME`, `CUDA_PATH` and their like;
    /// 4. the system loader;
    /// 5. the folders of conda, pip, NVIDIA's installers, WSL, NixOS and Jetson.
    ///
    /// An unusable file is noted and skipped. A runtime or NVRTC of a newer major version than the
    /// driver is taken only if there is no other, so loading either loads the driver first.
    pub fn load(self) -> Result<&'static Loaded, &'static LoadError> {
        static OUTCOMES: [OnceLock<Result<Loaded, LoadError>>; 4] = [const { OnceLock::new() }; 4];
        OUTCOMES[self as usize].get_or_init(|| search::find(self, &machine())).as_ref()
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Driver => "CUDA driver",
            Self::Runtime => "CUDA runtime",
            Self::Nvrtc => "NVRTC",
            Self::OpenCl => "OpenCL",
        })
    }
}

/// An open library, and how it was found.
#[derive(Debug)]
pub struct Loaded {
    handle: os::Handle,
    path: PathBuf,
    version: Option<Version>,
    found_by: &'static str,
    skipped: Vec<Skipped>,
}

impl Loaded {
    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The CUDA version that the library reports; for the driver, the newest that it supports.
    /// OpenCL has none.
    pub fn version(&self) -> Option<Version> {
        self.version
    }

    /// The step of the search that found it, for people to read: `CUDA_HOME`, `system loader`.
    pub fn found_by(&self) -> &str {
        self.found_by
    }

    /// The files and settings that came earlier in the search, and could not be used.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// The address of an exported symbol.
    pub(crate) fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        os::symbol(&self.handle, name)
    }
}

/// The folders on this machine that hold CUDA headers, such as `cuda_fp16.h`, best first.
///
/// They come in the order of the [search](Library::load), except that the headers installed with
/// the NVRTC in use lead, and those of another major version come last. Loads NVRTC if it is there.
pub fn include_dirs() -> Vec<PathBuf> {
    let nvrtc = Library::Nvrtc.load().ok();
    let major = nvrtc.and_then(Loaded::version).map(|version| version.major);
    places::include_dirs(&machine(), nvrtc.map(Loaded::path), major)
}

/// This machine. A set-user-ID program must not let its caller choose what code it loads.
fn machine() -> Machine {
    let mut machine = Machine::host();
    if os::is_privileged() {
        machine.variables.clear();
    }
    machine
}
