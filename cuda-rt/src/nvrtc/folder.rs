//! The user's cache folder.

use std::path::PathBuf;
use std::{env, fs, io};

/// `CUDA_RT_CACHE`, or `cuda-rt` in the place where the system keeps caches.
pub(super) fn path() -> io::Result<PathBuf> {
    if is_privileged() {
        return Err(io::Error::other("a set-user-ID program has no cache"));
    }
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(folder) = variable("CUDA_RT_CACHE") {
        return std::path::absolute(folder);
    }
    let system = variable(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" });
    let in_home = env::home_dir().map(|home| home.join(".cache"));
    match [system, in_home].into_iter().flatten().find(|caches| caches.is_absolute()) {
        Some(caches) => Ok(caches.join("cuda-rt")),
        None => Err(io::Error::other("the user has no home folder")),
    }
}

/// Like [`path`], and makes the folder if it is missing. It holds code, so only its owner may enter.
pub(super) fn create() -> io::Result<PathBuf> {
    let path = path()?;
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(&path)?;
    Ok(path)
}

/// Whether the program has rights that its caller, who sets its variables, lacks.
#[cfg(target_os = "linux")]
fn is_privileged() -> bool {
    // SAFETY: this only reads a value that the kernel gave the process at its start.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_privileged() -> bool {
    false
}
