//! Finds and opens the shared libraries.
//!
//! `table` describes each library, `places` knows where CUDA gets installed, `search` walks those
//! places in order, and `probe` judges each file that turns up.
//!
//! A library is searched for once, and the chosen one is never
//! unloaded, so its function pointers stay valid for the life of the process.

mod companions;
mod error;
mod gpu;
mod names;
#[cfg_attr(unix, path = "os/unix.rs")]
#[cfg_attr(windows, path = "os/windows.rs")]
mod os;
pub(crate) mod places;
mod probe;
mod search;
mod table;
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
use probe::Identity;
pub use table::Library;
use table::Query;
pub use version::Version;

static OUTCOMES: [OnceLock<Result<Loaded, LoadError>>; Library::ALL.len()] =
    [const { OnceLock::new() }; Library::ALL.len()];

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
    /// The driver and NVML are left to the system, so for them step 3 comes after step 4.
    ///
    /// An unusable file is noted and skipped. A library of a newer major version of CUDA than the
    /// driver is taken only if there is no other, so loading one loads the driver first. So is one
    /// of CUDA 13 where a GPU is older than Turing. To learn that, the search initialises CUDA, but
    /// only if it has both majors to choose from.
    ///
    /// # Errors
    /// There is no usable copy. The error lists each place tried, and says what to install.
    pub fn load(self) -> Result<&'static Loaded, &'static LoadError> {
        OUTCOMES[self as usize].get_or_init(|| search::find(self, &machine())).as_ref()
    }

    /// The library, if it has been loaded already. This never searches for it.
    pub fn if_loaded(self) -> Option<&'static Loaded> {
        OUTCOMES[self as usize].get()?.as_ref().ok()
    }

    /// Each file of this library in the folders of the search, whether usable or not. None is opened.
    pub fn files(self) -> Vec<PathBuf> {
        search::files(self, &machine())
    }

    /// Why the library could not be loaded, if that has been tried.
    pub(crate) fn failure(self) -> Option<&'static LoadError> {
        OUTCOMES[self as usize].get()?.as_ref().err()
    }

    /// What the library's version numbers are versions of.
    pub(crate) fn product(self) -> &'static str {
        match self.row().query {
            Query::Property(..) | Query::Cudnn | Query::Nccl | Query::Cufile => self.row().name,
            _ if self == Self::OpenCl => self.row().name,
            _ => "CUDA",
        }
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().name)
    }
}

/// An open library, and how it was found.
#[derive(Debug)]
pub struct Loaded {
    handle: os::Handle,
    path: PathBuf,
    identity: Identity,
    found_by: &'static str,
    skipped: Vec<Skipped>,
}

impl Loaded {
    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The version that the library reports; for the driver, the newest CUDA that it supports.
    ///
    /// Only the runtime, NVRTC, nvJitLink, nvFatbin and CUPTI are numbered as CUDA is: cuRAND 10.4
    /// belongs to CUDA 13.
    /// OpenCL and NVML have none.
    pub fn version(&self) -> Option<Version> {
        self.identity.version
    }

    /// The major version of CUDA that the library was built for, which the driver must support.
    /// The driver, OpenCL and NVML have none.
    pub fn cuda_major(&self) -> Option<u32> {
        self.identity.cuda.map(|version| version.major)
    }

    /// The step of the search that found it, for people to read: `CUDA_HOME`, `system loader`.
    pub fn found_by(&self) -> &str {
        self.found_by
    }

    /// The files and settings that came earlier in the search, and could not be used.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// The address of any symbol that the library exports, whether or not it is bound. It stays
    /// valid for the life of the process.
    ///
    /// Use it for a function that has no binding, or where C wants a pointer to a function: the
    /// functions of this crate are Rust functions, which look up their symbol and then call it.
    ///
    /// ```
    /// use std::ffi::{c_int, c_void};
    /// use cuda_sys::{Library, driver::CUresult};
    ///
    /// type GetVersion = unsafe extern "C" fn(*mut c_int) -> CUresult;
    ///
    /// if let Ok(driver) = Library::Driver.load()
    ///     && let Some(address) = driver.symbol(c"cuDriverGetVersion")
    /// {
    ///     // SAFETY: this is the signature in `cuda.h`.
    ///     let get_version = unsafe { std::mem::transmute::<*mut c_void, GetVersion>(address.as_ptr()) };
    ///     let mut version = 0;
    ///     // SAFETY: the pointer is to a live integer.
    ///     unsafe { get_version(&mut version) }.result()?;
    /// }
    /// # Ok::<(), cuda_sys::StatusError>(())
    /// ```
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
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
