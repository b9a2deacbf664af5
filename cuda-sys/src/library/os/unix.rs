//! The system loader on Linux.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

pub(super) use libloading::os::unix::Library as Handle;
use libloading::os::unix::{RTLD_LAZY, RTLD_LOCAL};

use super::SkipReason;

const RTLD_NOLOAD: c_int = if cfg!(target_vendor = "apple") { 0x10 } else { 4 };

/// Opens a file by its absolute path, or a bare name through the system's search.
pub(super) fn open(path: &Path) -> Result<Handle, SkipReason> {
    if path.is_absolute() && is_truncated(path) {
        return Err(SkipReason::Unusable("the file is truncated".into()));
    }
    // SAFETY: this runs the initialisers of a library that the machine's owner installed under a
    // CUDA name, which is the trust that linking against it would need.
    unsafe { Handle::open(Some(path), RTLD_LAZY | RTLD_LOCAL) }.map_err(|error| {
        let text = error.source().unwrap_or(&error).to_string();
        match text.strip_prefix(&format!("{}: ", path.display())) {
            Some(why) if path.is_relative() && why.starts_with("cannot open") => {
                SkipReason::NotFound
            }
            why => SkipReason::Unusable(why.unwrap_or(&text).to_owned()),
        }
    })
}

/// The loader maps a half-copied file without complaint, and then dies of `SIGBUS`.
fn is_truncated(path: &Path) -> bool {
    let check = || {
        let mut file = File::open(path).ok()?;
        let mut header = [0; 64];
        file.read_exact(&mut header).ok()?;
        // A 64-bit little-endian ELF file ends with its section table, whose offset is at byte 40.
        let sections = u64::from_le_bytes(*header[40..].first_chunk()?);
        Some(header.starts_with(b"\x7fELF\x02\x01") && sections > file.metadata().ok()?.len())
    };
    check().unwrap_or(false)
}

/// The library of this name, if the process already has it.
pub(super) fn already_loaded(name: &str) -> Option<Handle> {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no code runs.
    unsafe { Handle::open(Some(name), RTLD_LAZY | RTLD_NOLOAD) }.ok()
}

pub(super) fn symbol(handle: &Handle, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: only the address is taken, and any symbol has one.
    NonNull::new(unsafe { handle.get::<*mut c_void>(name) }.ok()?.into_raw())
}

/// The file that holds the code at `address`.
pub(super) fn file_of(address: NonNull<c_void>) -> Option<PathBuf> {
    unsafe extern "C" {
        /// `Dl_info` is four pointers, of which the first is the file's name.
        fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> c_int;
    }
    let mut info = [ptr::null(); 4];
    // SAFETY: `dladdr` accepts any address, and `info` has the layout that it fills.
    if unsafe { dladdr(address.as_ptr(), &mut info) } == 0 || info[0].is_null() {
        return None;
    }
    // SAFETY: the name is a C string that lives while the library is open, and is copied at once.
    let name = unsafe { CStr::from_ptr(info[0]) };
    std::path::absolute(OsStr::from_bytes(name.to_bytes())).ok()
}

/// Whether the process has more rights than whoever started it and set its variables.
#[cfg(target_os = "linux")]
pub(super) fn is_privileged() -> bool {
    use std::ffi::c_ulong;
    const AT_SECURE: c_ulong = 23;
    unsafe extern "C" {
        safe fn getauxval(kind: c_ulong) -> c_ulong;
    }
    getauxval(AT_SECURE) != 0
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_privileged() -> bool {
    false
}
