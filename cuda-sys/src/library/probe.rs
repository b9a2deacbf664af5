//! Judges an open candidate by asking it what it is. None of the calls initialises CUDA.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io::Read;
use std::mem::transmute;
use std::path::Path;
use std::ptr::NonNull;

use super::os::{self, Handle};
use super::table::Query;
use super::{Library, SkipReason, Version, companions};

const CUDA_ERROR_STUB_LIBRARY: c_int = 34;
const CUDA_ERROR_INSUFFICIENT_DRIVER: c_int = 35;

type Function = NonNull<c_void>;

/// What a candidate says that it is.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Identity {
    pub(super) version: Option<Version>,
    /// The CUDA version that it was built for. Of a library with numbers of its own, only the major
    /// is certain.
    pub(super) cuda: Option<Version>,
}

/// A function that every supported version of the library exports.
pub(super) fn landmark(library: Library, handle: &Handle) -> Result<Function, SkipReason> {
    symbol(library, handle, library.row().landmark)
}

fn symbol(library: Library, handle: &Handle, name: &CStr) -> Result<Function, SkipReason> {
    os::symbol(handle, name).ok_or_else(|| {
        let name = name.to_string_lossy();
        SkipReason::Unusable(format!(
            "it is not the {library} library, or is too old: it lacks {name}"
        ))
    })
}

/// The candidate's versions, if these bindings can use it.
pub(super) fn identify(
    library: Library,
    handle: &Handle,
    path: &Path,
) -> Result<Identity, SkipReason> {
    let function = landmark(library, handle)?;
    let (version, cuda) = match library.row().query {
        // NVML's stub cannot be told by asking, since any call to it prints a warning.
        Query::None if path.parent().is_some_and(|it| it.ends_with("stubs")) => {
            return Err(SkipReason::Stub);
        }
        Query::None => return Ok(Identity::default()),
        // SAFETY: in this and each later arm, the table gives the landmark this signature.
        Query::Encoded => match (library, unsafe { number(function) }.map(Version::decode)) {
            (Library::Driver, Err(CUDA_ERROR_STUB_LIBRARY)) => return Err(SkipReason::Stub),
            // The driver's symbols never change their ABI, so any version will do.
            (Library::Driver, version) => {
                return Ok(Identity { version: version.ok(), cuda: None });
            }
            // Only from CUDA 12 does the runtime tell its version with no driver to run on.
            (_, Err(CUDA_ERROR_INSUFFICIENT_DRIVER)) => {
                let why = "it is from CUDA 11 or older, and only CUDA 12 and 13 are supported";
                return Err(SkipReason::Unusable(why.into()));
            }
            (_, version) => version.map(|it| (it, Some(it))).map_err(refused)?,
        },
        // SAFETY: as above.
        Query::Pair => unsafe { pair(function) }.map(|it| (it, Some(it))).map_err(refused)?,
        Query::Property(first_12, first_13) => {
            // SAFETY: as above.
            let parts = unsafe { properties(function) }.map_err(refused)?;
            let version = supported(library, parts, first_12, first_13[0])?;
            (version, Some(Version::new(if parts < first_13 { 12 } else { 13 }, 0)))
        }
        Query::Cudnn => cudnn(handle, path)?,
        Query::Nccl => {
            // SAFETY: as above.
            let code = unsafe { number(function) }.map_err(refused)?;
            let parts = [code / 10000, code / 100 % 100, code % 100];
            (supported(library, parts, [2, 16, 0], 2)?, cuda_of_nccl(path))
        }
        Query::Cufile => {
            // SAFETY: as above.
            let version = Version::decode(unsafe { cufile_number(function) }.map_err(refused)?);
            let version = supported(library, [version.major, version.minor, 0], [1, 11, 0], 1)?;
            let major = if version < Version::new(1, 15) { 12 } else { 13 };
            (version, Some(Version::new(major, 0)))
        }
        Query::Cupti => {
            // SAFETY: as above.
            let version = cuda_of_cupti(unsafe { number(function) }.map_err(refused)?, path);
            (version, Some(version))
        }
    };
    match cuda {
        Some(cuda) if !matches!(cuda.major, 12 | 13) => Err(SkipReason::UnsupportedVersion(cuda)),
        _ => Ok(Identity { version: Some(version), cuda }),
    }
}

fn refused(status: c_int) -> SkipReason {
    SkipReason::Unusable(format!("asking for its version gives error {status}"))
}

/// A library's own version, if it is one whose ABI these bindings describe.
fn supported(
    library: Library,
    parts: [u32; 3],
    first: [u32; 3],
    last_major: u32,
) -> Result<Version, SkipReason> {
    if parts >= first && parts[0] <= last_major {
        return Ok(Version::new(parts[0], parts[1]));
    }
    let dotted = |[major, minor, patch]: [u32; 3]| format!("{major}.{minor}.{patch}");
    Err(SkipReason::Unusable(format!(
        "it is {library} {}, and only {} to {last_major}.x are supported",
        dotted(parts),
        dotted(first)
    )))
}

/// cuDNN 9 passes each call on to one of its parts, and aborts if that is missing. It would also
/// keep that part loaded for good, where the next candidate would get it. So the part is asked.
fn cudnn(handle: &Handle, path: &Path) -> Result<(Version, Option<Version>), SkipReason> {
    // This came with version 9.
    symbol(Library::Cudnn, handle, c"cudnnGraphVersionCheck")?;
    let graph = companions::cudnn_graph(path)?;
    let property = landmark(Library::Cudnn, &graph)?;
    let runtime = symbol(Library::Cudnn, &graph, c"cudnnGetCudartVersion")?;
    // SAFETY: these are the signatures in `cudnn_graph.h`.
    let (parts, runtime) = unsafe {
        (properties(property), transmute::<Function, unsafe extern "C" fn() -> usize>(runtime)())
    };
    let version = supported(Library::Cudnn, parts.map_err(refused)?, [9, 0, 0], 9)?;
    Ok((version, Some(Version::decode(runtime as u32))))
}

/// NCCL has no call for this. Its banner, such as `NCCL version 2.28.9+cuda13.0`, comes before the
/// hundreds of megabytes of its kernels.
fn cuda_of_nccl(path: &Path) -> Option<Version> {
    let mut start = Vec::new();
    File::open(path).ok()?.take(8 << 20).read_to_end(&mut start).ok()?;
    let mut banners = start.split(|&byte| byte == b'+').filter_map(|it| it.strip_prefix(b"cuda"));
    banners.find_map(|banner| {
        let text = banner.split(|&byte| !byte.is_ascii_digit() && byte != b'.').next()?;
        let (major, minor) = str::from_utf8(text).ok()?.split_once('.')?;
        Some(Version::new(major.parse().ok()?, minor.parse().ok()?))
    })
}

/// The CUDA version of a version of CUPTI's API, as `cupti_version.h` lists them.
fn cuda_of_cupti(api: u32, path: &Path) -> Version {
    match api {
        // CUDA 11.8 reports 18, and so do 12.0 and 12.1.
        18 if path.to_string_lossy().contains(".so.11") => Version::new(11, 8),
        ..18 => Version::new(11, 0),
        18 | 19 => Version::new(12, 0),
        20..=27 => Version::new(12, api - 18),
        28..130000 => Version::new(12, 9),
        _ => Version::new(api / 10000, api / 100 % 100),
    }
}

fn checked<T>(status: c_int, output: T) -> Result<T, c_int> {
    if status == 0 { Ok(output) } else { Err(status) }
}

/// # Safety
/// `function` is an `int f(int *)`.
unsafe fn number(function: Function) -> Result<u32, c_int> {
    type Signature = unsafe extern "C" fn(*mut u32) -> c_int;
    let mut number = 0;
    // SAFETY: the caller gives the signature, and the pointer is to a live integer.
    checked(unsafe { transmute::<Function, Signature>(function)(&mut number) }, number)
}

/// # Safety
/// `function` is a `CUfileError_t f(int *)`.
unsafe fn cufile_number(function: Function) -> Result<u32, c_int> {
    #[repr(C)]
    struct Status {
        own: c_int,
        drivers: c_int,
    }
    type Signature = unsafe extern "C" fn(*mut u32) -> Status;
    let mut number = 0;
    // SAFETY: the caller gives the signature, and the pointer is to a live integer.
    checked(unsafe { transmute::<Function, Signature>(function)(&mut number) }.own, number)
}

/// # Safety
/// `function` is an `int f(int *, int *)`.
unsafe fn pair(function: Function) -> Result<Version, c_int> {
    type Signature = unsafe extern "C" fn(*mut u32, *mut u32) -> c_int;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the caller gives the signature, and the pointers are to live integers.
    let status = unsafe { transmute::<Function, Signature>(function)(&mut major, &mut minor) };
    checked(status, Version::new(major, minor))
}

/// # Safety
/// `function` is an `int f(libraryPropertyType, int *)`.
unsafe fn properties(function: Function) -> Result<[u32; 3], c_int> {
    type Signature = unsafe extern "C" fn(c_int, *mut u32) -> c_int;
    let mut parts = [0; 3];
    for (property, part) in (0..).zip(&mut parts) {
        // SAFETY: the caller gives the signature, and the pointer is to a live integer.
        checked(unsafe { transmute::<Function, Signature>(function)(property, part) }, ())?;
    }
    Ok(parts)
}
