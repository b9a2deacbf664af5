//! What the host and GPU suites both do with the real cuBLAS, NCCL and their like.

use std::error::Error;
use std::ffi::{CStr, CString};

use cuda_sys::nvfatbin::*;
use cuda_sys::nvjitlink::*;
use cuda_sys::{Library, Version};

use crate::{Case, Outcome};

/// Calls a library function that must succeed.
#[macro_export]
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: every pointer that a case passes is to its own live variable, handle or buffer.
        if let Err(error) = unsafe { $function($($argument),*) }.result() {
            panic!("{} failed: {error:?}", stringify!($function));
        }
    };
}

/// Calls a library function that must succeed, and gives what it wrote to its first parameter.
#[macro_export]
macro_rules! create {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut output = Default::default();
        $crate::call!($function(&raw mut output $(, $argument)*));
        output
    }};
}

macro_rules! sources {
    ($($library:ident: $module:literal,)*) => {
        &[$((
            Library::$library,
            $module,
            include_str!(concat!("../../cuda-sys/src/generated/", $module, "/functions.rs")),
        )),*]
    };
}

/// Each library that has wheels of its own, its module, and the source of its functions.
pub const SEPARATE: &[(Library, &str, &str)] = sources! {
    Cublas: "cublas",
    CublasLt: "cublaslt",
    Nccl: "nccl",
    Curand: "curand",
    Cufft: "cufft",
    Cusolver: "cusolver",
    Cusparse: "cusparse",
    Cudnn: "cudnn",
    NvJitLink: "nvjitlink",
    Nvml: "nvml",
    NvFatbin: "nvfatbin",
    Cufile: "cufile",
    Cupti: "cupti",
};

/// The same for the graphics interop calls, which are in the driver and the runtime.
pub const INTEROP: &[(Library, &str, &str)] = sources! {
    Driver: "gl",
    Driver: "egl",
    Runtime: "gl_runtime",
    Runtime: "egl_runtime",
};

/// Keeps NCCL off every network but the loopback, and has it say why it fails.
const NCCL_SETTINGS: [(&str, &str); 7] = [
    ("NCCL_SOCKET_IFNAME", "=lo"),
    ("NCCL_SOCKET_FAMILY", "AF_INET"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_RAS_ENABLE", "0"),
    ("NCCL_DEBUG", "WARN"),
];

/// For a case that uses NCCL.
pub fn on_loopback(case: Case) -> Case {
    NCCL_SETTINGS.into_iter().fold(case, |case, (name, value)| case.env(name, value))
}

/// `cudaEGL.h` declares this for every platform, and the driver for x86-64 does not export it.
const NOT_IN_EVERY_DRIVER: [&str; 1] = ["cuEventCreateFromEGLSync"];

/// Requires the loaded library to export each function that is marked as being in its version.
pub fn check_symbols(library: Library) -> Outcome {
    let loaded = library.load()?;
    // NVML is part of the driver.
    let version = loaded.version().or_else(|| Library::Driver.load().ok()?.version());
    let version = version.ok_or("the library has no version")?;
    let sources = SEPARATE.iter().chain(INTEROP).filter(|it| it.0 == library);
    let declarations = sources.flat_map(|(.., source)| source.split("\n\n"));

    let (mut resolved, mut of_others, mut missing) = (0, 0, Vec::new());
    for declaration in declarations.filter(|it| it.contains("#[since(")) {
        let between = |start, end| Some(declaration.split_once(start)?.1.split_once(end)?.0);
        let mark = |start| {
            let (major, minor) = between(start, ')')?.split_once(", ")?;
            Some(Version::new(major.parse().ok()?, minor.parse().ok()?))
        };
        let (name, since) = between("    fn ", '(').zip(mark("#[since(")).ok_or(declaration)?;
        // A function may have come in a later patch release of its first minor version.
        let is_promised = since < version && mark("#[until(").is_none_or(|until| version <= until);
        match library.check(name) {
            Ok(()) => resolved += 1,
            Err(_) if is_promised && !NOT_IN_EVERY_DRIVER.contains(&name) => missing.push(name),
            Err(_) => of_others += 1,
        }
    }
    let file = loaded.path().display();
    println!("{library} {version} in {file}: {resolved} resolve, {of_others} are other versions'");
    assert!(missing.is_empty(), "marked as in this version, but not exported: {missing:?}");
    assert!(resolved > 0);
    Ok(())
}

/// A kernel `store(unsigned *)` that stores `triple(14)`, which it does not define.
pub const CALLER: &str = "
.extern .func (.param .b32 y) triple(.param .b32 x);
.visible .entry store(.param .u64 out) {
    .reg .b32 %value;
    .reg .b64 %address;
    .param .b32 x;
    .param .b32 y;
    st.param.b32 [x], 14;
    call.uni (y), triple, (x);
    ld.param.b32 %value, [y];
    ld.param.u64 %address, [out];
    st.u32 [%address], %value;
    ret;
}";

/// The function that [`CALLER`] calls.
pub const CALLEE: &str = "
.visible .func (.param .b32 y) triple(.param .b32 x) {
    .reg .b32 %value;
    ld.param.b32 %value, [x];
    mul.lo.u32 %value, %value, 3;
    st.param.b32 [y], %value;
    ret;
}";

/// Links PTX into a cubin with nvJitLink. The error has its log.
pub fn link(architecture: &str, parts: &[&str]) -> Result<Vec<u8>, Box<dyn Error>> {
    let option = CString::new(format!("-arch={architecture}"))?;
    let mut linker = create!(nvJitLinkCreate(1, [option.as_ptr()].as_mut_ptr()));
    for part in parts {
        let ptx = CString::new(format!(".version 7.0\n.target sm_75\n.address_size 64\n{part}"))?;
        let (ptx, kind) = (ptx.as_bytes_with_nul(), nvJitLinkInputType::NVJITLINK_INPUT_PTX);
        call!(nvJitLinkAddData(linker, kind, ptx.as_ptr().cast(), ptx.len(), c"part".as_ptr()));
    }
    let mut size = 0;
    // SAFETY: the linker is live.
    let outcome = match unsafe { nvJitLinkComplete(linker) }.result() {
        Ok(()) => {
            call!(nvJitLinkGetLinkedCubinSize(linker, &mut size));
            let mut cubin = vec![0_u8; size];
            call!(nvJitLinkGetLinkedCubin(linker, cubin.as_mut_ptr().cast()));
            Ok(cubin)
        }
        Err(error) => {
            call!(nvJitLinkGetErrorLogSize(linker, &mut size));
            let mut log = vec![0_u8; size + 1];
            call!(nvJitLinkGetErrorLog(linker, log.as_mut_ptr().cast()));
            Err(format!("{error}: {:?}", CStr::from_bytes_until_nul(&log)?).into())
        }
    };
    call!(nvJitLinkDestroy(&mut linker));
    outcome
}

/// Wraps a cubin for an architecture such as `80` in an uncompressed fatbin, with nvFatbin.
pub fn fatbin(architecture: &str, cubin: &[u8]) -> Result<Vec<u8>, Box<dyn Error>> {
    let architecture = CString::new(architecture)?;
    let mut builder = create!(nvFatbinCreate([c"-compress=false".as_ptr()].as_mut_ptr(), 1));
    let (code, name) = (cubin.as_ptr().cast(), c"part".as_ptr());
    call!(nvFatbinAddCubin(builder, code, cubin.len(), architecture.as_ptr(), name));
    let mut size = 0;
    call!(nvFatbinSize(builder, &mut size));
    let mut fatbin = vec![0_u8; size];
    call!(nvFatbinGet(builder, fatbin.as_mut_ptr().cast()));
    call!(nvFatbinDestroy(&mut builder));
    Ok(fatbin)
}
