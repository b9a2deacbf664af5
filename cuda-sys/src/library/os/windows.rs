//! The system loader on Windows.

use std::error::Error;
use std::ffi::{CStr, OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

pub(super) use libloading::os::windows::Library as Handle;
use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR};

use super::SkipReason;

/// Opens a file by its absolute path, or a bare name through the system's search. The flags leave
/// the current directory out of that search.
pub(super) fn open(path: &Path) -> Result<Handle, SkipReason> {
    let (file, flags) = match std::path::absolute(path) {
        // `absolute` also turns `/` into the `\` that the loader insists on.
        Ok(file) if path.is_absolute() => {
            (file, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR)
        }
        _ => (path.to_owned(), LOAD_LIBRARY_SEARCH_DEFAULT_DIRS),
    };
    // SAFETY: this runs the initialisers of a library that the machine's owner installed under a
    // CUDA name, which is the trust that linking against it would need.
    unsafe { Handle::load_with_flags(file.as_path(), flags) }.map_err(|error| {
        match error.source().unwrap_or(&error).to_string() {
            // `ERROR_MOD_NOT_FOUND`.
            why if path.is_relative() && why.ends_with("(os error 126)") => SkipReason::NotFound,
            why => SkipReason::Unusable(why),
        }
    })
}

/// The library of this name, if the process already has it.
pub(super) fn already_loaded(name: &str) -> Option<Handle> {
    Handle::open_already_loaded(name).ok()
}

pub(super) fn symbol(handle: &Handle, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: only the address is taken, and any symbol has one.
    NonNull::new(unsafe { handle.get::<*mut c_void>(name) }.ok()?.as_raw_ptr())
}

/// The file that holds the code at `address`.
pub(super) fn file_of(address: NonNull<c_void>) -> Option<PathBuf> {
    const FROM_ADDRESS: u32 = 4;
    const UNCHANGED_REFCOUNT: u32 = 2;
    const LONGEST_PATH: u32 = 32768;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, name: *const u16, module: *mut *mut c_void) -> i32;
        fn GetModuleFileNameW(module: *mut c_void, name: *mut u16, capacity: u32) -> u32;
    }
    let mut module = ptr::null_mut();
    let flags = FROM_ADDRESS | UNCHANGED_REFCOUNT;
    // SAFETY: with `FROM_ADDRESS` the second argument is any address, and is not read.
    if unsafe { GetModuleHandleExW(flags, address.as_ptr().cast(), &mut module) } == 0 {
        return None;
    }
    let mut name = vec![0; LONGEST_PATH as usize];
    // SAFETY: the caller holds the module open, and `name` has the stated capacity.
    let len = unsafe { GetModuleFileNameW(module, name.as_mut_ptr(), LONGEST_PATH) };
    let name = name.get(..len as usize).filter(|name| !name.is_empty())?;
    Some(OsString::from_wide(name).into())
}

/// Windows has no set-user-ID programs.
pub(super) fn is_privileged() -> bool {
    false
}
