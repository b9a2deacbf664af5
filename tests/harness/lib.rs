//! The harness that the `host`, `standin` and `gpu` suites share.
//!
//! Each [`Case`] runs in a child process with a time limit, so it may crash, hang, kill a context
//! or load libraries of its own choosing without harming the others.
#![allow(clippy::macro_metavars_in_unsafe, reason = "`raw!` exists to make unchecked calls")]

mod case;
mod child;
pub mod edges;
mod executor;
pub mod exit;
pub mod guards;
pub mod libraries;
pub mod manual;
pub mod nvcc;
mod nvrtc;
pub mod raw;
pub mod rig;
mod saved;
pub mod sequence;
mod suite;

use std::path::{Path, PathBuf};

pub use case::Case;
pub use child::{again, role, stretched};
pub use executor::block_on;
pub use nvrtc::with_each_nvrtc;
pub use saved::saved_forms;
pub use suite::Suite;

/// How a case ends.
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Whether this case runs on the stand-in driver, for those that both suites share.
pub fn is_on_stand_in() -> bool {
    std::env::var_os("CUDA_TESTS_STAND_IN").is_some()
}

/// The folder that `cargo xtask fetch` fills, or the one that `CUDA_TESTS_CACHE` names.
pub fn cache() -> PathBuf {
    match std::env::var_os("CUDA_TESTS_CACHE") {
        Some(folder) => folder.into(),
        None => Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(".cache"),
    }
}

/// Says why there is no GPU to run on, if there is none.
pub fn find_gpu() -> Result<(), String> {
    // The whole search report would bury the test results.
    cuda_sys::Library::Driver.load().map_err(|_| "the CUDA driver could not be loaded")?;
    match crate::raw!(cuInit(0)) {
        cuda_sys::driver::CUresult::CUDA_SUCCESS => Ok(()),
        code => Err(format!("cuInit returned {code:?}")),
    }
}
