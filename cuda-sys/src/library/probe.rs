//! Judges an open candidate by asking it what it is.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{self, transmute};
use std::path::Path;
use std::ptr::{self, NonNull};

use super::os::{self, Handle};
use super::{Library, SkipReason, Version, names};

const CUDA_ERROR_STUB_LIBRARY: c_int = 34;
const CUDA_ERROR_INSUFFICIENT_DRIVER: c_int = 35;

/// A function that every version of the library exports.
pub(super) fn landmark(library: Library, handle: &Handle) -> Result<NonNull<c_void>, SkipReason> {
    let name = match library {
        Library::Driver => c"cuDriverGetVersion",
        Library::Runtime => c"cudaRuntimeGetVersion",
        Library::Nvrtc => c"nvrtcVersion",
        Library::OpenCl => c"clGetPlatformIDs",
    };
    os::symbol(handle, name).ok_or_else(|| {
        let name = name.to_string_lossy();
        SkipReason::Unusable(format!("it is not the {library} library, as it lacks {name}"))
    })
}

/// The candidate's version, if these bindings can use it. None of the calls initialises CUDA.
pub(super) fn version(library: Library, handle: &Handle) -> Result<Option<Version>, SkipReason> {
    type One = unsafe extern "C" fn(*mut u32) -> c_int;
    type Two = unsafe extern "C" fn(*mut u32, *mut u32) -> c_int;

    let function = landmark(library, handle)?;
    let (mut first, mut second) = (0, 0);
    let (status, version) = match library {
        Library::OpenCl => return Ok(None),
        Library::Driver | Library::Runtime => {
            // SAFETY: in every CUDA version, both functions write one `int`.
            let status = unsafe { transmute::<NonNull<c_void>, One>(function)(&mut first) };
            (status, Version::decode(first))
        }
        Library::Nvrtc => {
            // SAFETY: in every CUDA version, `nvrtcVersion` writes two `int`s.
            let status =
                unsafe { transmute::<NonNull<c_void>, Two>(function)(&mut first, &mut second) };
            (status, Version::new(first, second))
        }
    };
    match (library, status) {
        (Library::Driver, CUDA_ERROR_STUB_LIBRARY) => Err(SkipReason::Stub),
        // The driver's symbols never change their ABI, so any version will do.
        (Library::Driver, _) => Ok((status == 0).then_some(version)),
        (_, 0) if matches!(version.major, 12 | 13) => Ok(Some(version)),
        (_, 0) => Err(SkipReason::UnsupportedVersion(version)),
        // Only from CUDA 12 does the runtime tell its version with no driver to run on.
        (Library::Runtime, CUDA_ERROR_INSUFFICIENT_DRIVER) => Err(SkipReason::Unusable(
            "it is from CUDA 11 or older, and only CUDA 12 and 13 are supported".into(),
        )),
        _ => Err(SkipReason::Unusable(format!("asking for its version gives error {status}"))),
    }
}

/// Makes sure that NVRTC will find its builtins. It opens them by bare name, which fails for a
/// folder that the system loader does not search, unless they are loaded already.
pub(super) fn load_builtins(
    nvrtc: &Handle,
    path: &Path,
    version: Version,
) -> Result<(), SkipReason> {
    let name = names::nvrtc_builtins(version);
    let builtins = [Some(path.to_owned()), path.canonicalize().ok()]
        .into_iter()
        .flatten()
        .find_map(|path| os::open(&path.with_file_name(&name)).ok());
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
