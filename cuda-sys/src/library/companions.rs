//! Opens the files that a library needs beside it.
//!
//! A library asks for them by their bare names. That fails in a folder that the system loader does
//! not search, unless they are loaded already.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{self, transmute};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use super::os::{self, Handle};
use super::places::{self, Machine, Place};
use super::{Library, SkipReason, Version};

/// Opens the libraries that the one at `path` is linked to, where they were installed with it.
pub(super) fn linked(library: Library, path: &Path, machine: &Machine) -> Vec<Handle> {
    let root = places::toolkit_around(path);
    let is_in_wheel = root.parent().is_some_and(|it| it.ends_with("nvidia"));
    let mut handles = Vec::new();
    for linked in library.row().links {
        let mut folders = folders_of(path);
        if let Some(wheel) = linked.wheel_folder().filter(|_| is_in_wheel) {
            folders.extend(machine.library_dirs(&Place::new("", root.with_file_name(wheel))));
        }
        // If that folder has both majors, the one that is not linked is closed again.
        let names = linked.names(machine.windows);
        let folder = folders.iter().find(|it| names.iter().any(|name| it.join(name).is_file()));
        let open =
            |name: &&str| os::already_loaded(name).or_else(|| os::open(&folder?.join(name)).ok());
        handles.extend(names.iter().filter_map(open));
    }
    handles
}

/// Loads for good the parts of the chosen library, or says which it lacks.
pub(super) fn load_parts(
    library: Library,
    handle: &Handle,
    path: &Path,
    version: Option<Version>,
) -> Result<(), SkipReason> {
    match (library, version) {
        (Library::Nvrtc, Some(version)) => nvrtc_builtins(handle, path, version),
        (Library::Cudnn, _) => cudnn_parts(path),
        _ => Ok(()),
    }
}

/// The folder of a file, and that of the file which it links to.
fn folders_of(path: &Path) -> Vec<PathBuf> {
    let files = [Some(path.to_owned()), path.canonicalize().ok()].into_iter().flatten();
    files.filter_map(|file| Some(file.parent()?.to_owned())).collect()
}

fn open_beside(path: &Path, name: &str) -> Result<Handle, SkipReason> {
    let mut files = folders_of(path).into_iter().map(|folder| folder.join(name));
    let file = files.find(|file| file.is_file());
    os::open(&file.ok_or_else(|| SkipReason::Unusable(format!("it has no {name} beside it")))?)
}

fn cudnn_part(path: &Path, part: &str) -> Result<Handle, SkipReason> {
    let name = if cfg!(windows) {
        format!("cudnn_{part}64_9.dll")
    } else {
        format!("libcudnn_{part}.so.9")
    };
    os::already_loaded(&name).map_or_else(|| open_beside(path, &name), Ok)
}

pub(super) fn cudnn_graph(path: &Path) -> Result<Handle, SkipReason> {
    cudnn_part(path, "graph")
}

/// cuDNN aborts on the first call that needs one of the first four. The others vary by version.
fn cudnn_parts(path: &Path) -> Result<(), SkipReason> {
    let needed = ["graph", "ops", "cnn", "adv"].into_iter().map(|part| cudnn_part(path, part));
    mem::forget(needed.collect::<Result<Vec<_>, _>>()?);
    // On Linux each part's run path leads to the others.
    for folder in folders_of(path) {
        for file in places::matching(&folder, "cudnn_*64_9.dll") {
            mem::forget(os::open(&file));
        }
    }
    Ok(())
}

/// NVRTC opens its builtins when it first compiles.
fn nvrtc_builtins(
    nvrtc: &Handle,
    path: &Path,
    Version { major, minor }: Version,
) -> Result<(), SkipReason> {
    let name = if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    };
    let builtins = open_beside(path, &name).ok();
    if builtins.is_none() && compiles(nvrtc) != Some(true) {
        return Err(SkipReason::Unusable(format!("it cannot compile without {name} beside it")));
    }
    mem::forget(builtins);
    Ok(())
}

/// Whether NVRTC can compile an empty program.
fn compiles(nvrtc: &Handle) -> Option<bool> {
    type Program = *mut c_void;
    type Strings = *const *const c_char;
    type Create = unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Strings,
        Strings,
    ) -> c_int;
    type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
    type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

    let find = |name: &CStr| os::symbol(nvrtc, name);
    // SAFETY: these are the signatures in `nvrtc.h`. The program is used only between its creation
    // and its destruction, and the null lists have length 0.
    unsafe {
        let create = transmute::<NonNull<c_void>, Create>(find(c"nvrtcCreateProgram")?);
        let compile = transmute::<NonNull<c_void>, Compile>(find(c"nvrtcCompileProgram")?);
        let destroy = transmute::<NonNull<c_void>, Destroy>(find(c"nvrtcDestroyProgram")?);
        let mut program = ptr::null_mut();
        if create(&mut program, c"".as_ptr(), ptr::null(), 0, ptr::null(), ptr::null()) != 0 {
            return None;
        }
        let status = compile(program, 0, ptr::null());
        destroy(&mut program);
        Some(status == 0)
    }
}
