//! What a case needs in order to use `cuda_sys::Nvcc` as a build script would.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use tempfile::TempDir;

use crate::{Case, cache};

/// The toolkit with nvcc that `ci/setup` installs.
pub fn toolkit() -> PathBuf {
    cache().join("tools/nvidia/cu13")
}

/// Gives a case that toolkit, and the variables that Cargo sets for a build script, but `OUT_DIR`.
pub fn as_build_script(case: Case) -> Case {
    let target = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    case.needs_file(toolkit().join("bin/nvcc"))
        .needs_program("c++")
        .limit(Duration::from_secs(180))
        .env("CUDA_HOME", toolkit())
        .env_remove("CUDA_SYS_RUNTIME")
        .env_remove("DOCS_RS")
        .env("PKG_CONFIG_LIBDIR", "")
        .env_remove("PKG_CONFIG_PATH")
        .env("TARGET", &target)
        .env("HOST", &target)
        .env("OPT_LEVEL", "0")
        .env("DEBUG", "false")
}

/// A new folder whose name starts with `prefix`. It becomes the current one, and `OUT_DIR`.
///
/// # Safety
/// The process has no other thread that may read the environment.
pub unsafe fn enter_package(prefix: &str) -> io::Result<TempDir> {
    let folder = TempDir::with_prefix(prefix)?;
    env::set_current_dir(&folder)?;
    // SAFETY: the caller's promise.
    unsafe { env::set_var("OUT_DIR", fs::canonicalize(&folder)?) };
    Ok(folder)
}
