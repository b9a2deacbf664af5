//! NVRTC's C calls.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr;

use cuda_sys::nvrtc::{
    NVRTC_INSTALL_HEADERS_SKIP_IF_EXISTS, nvrtcBundledHeadersInfo, nvrtcProgram, nvrtcResult,
};
use cuda_sys::{Library, Version};

use crate::base::error::{Error, ErrorCode, Result};

/// Calls an NVRTC function, and names it in the error.
macro_rules! nvrtc {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::base::process::guarded!(
            Library,
            stringify!($function),
            check(stringify!($function), cuda_sys::nvrtc::$function($($argument),*))
        )
    };
}

/// The bytes of one output of a compilation, by the pair of functions that give its size and copy it.
macro_rules! output {
    ($compilation:expr, $size:ident, $copy:ident) => {{
        let mut len = 0;
        // SAFETY: the program is live, and `len` is a local.
        unsafe { nvrtc!($size($compilation.0, &mut len)) }.and_then(|()| {
            let mut bytes = vec![0_u8; len];
            if len > 0 {
                // SAFETY: the buffer has the size that NVRTC just asked for.
                unsafe { nvrtc!($copy($compilation.0, bytes.as_mut_ptr().cast())) }?;
            }
            Ok(bytes)
        })
    }};
}

fn check(call: &'static str, code: nvrtcResult) -> Result<()> {
    match code {
        nvrtcResult::NVRTC_SUCCESS => Ok(()),
        _ => Err(Error::from_code(call, ErrorCode::Nvrtc(code))),
    }
}

/// `None` if NVRTC cannot be loaded, or does not tell.
pub(super) fn version() -> Option<Version> {
    Library::Nvrtc.load().ok()?.version()
}

/// The architectures that this NVRTC compiles for, such as 90.
pub(super) fn architectures() -> Result<Vec<u32>> {
    let mut count = 0;
    // SAFETY: `count` is a local.
    unsafe { nvrtc!(nvrtcGetNumSupportedArchs(&mut count)) }?;
    let mut numbers = vec![0_u32; count.max(0) as usize];
    // SAFETY: there is room for as many as NVRTC counted, and `u32` is laid out as `int`.
    unsafe { nvrtc!(nvrtcGetSupportedArchs(numbers.as_mut_ptr().cast())) }?;
    Ok(numbers)
}

pub(super) fn has_bundled_headers() -> bool {
    let mut info = nvrtcBundledHeadersInfo::default();
    // SAFETY: `info` is a local, and the log is optional.
    let outcome = unsafe { nvrtc!(nvrtcGetBundledHeadersInfo(&mut info, ptr::null_mut())) };
    outcome.is_ok() && info.available != 0
}

/// Does nothing if the headers are in `folder` already. NVRTC locks out other threads and processes.
pub(super) fn install_bundled_headers(folder: &Path) -> Result<(), String> {
    let folder =
        CString::new(folder.as_os_str().as_encoded_bytes()).map_err(|why| why.to_string())?;
    let flags = NVRTC_INSTALL_HEADERS_SKIP_IF_EXISTS;
    // SAFETY: the path is a C string, and the log is optional.
    let outcome =
        unsafe { nvrtc!(nvrtcInstallBundledHeaders(folder.as_ptr(), flags, ptr::null_mut())) };
    outcome.map_err(|_| format!("it cannot write {folder:?}"))
}

/// One compilation.
pub(super) struct Compilation(nvrtcProgram);

impl Compilation {
    /// Each header is a name and a text.
    pub(super) fn new(name: &CStr, source: &CStr, headers: &[(CString, CString)]) -> Result<Self> {
        let (names, texts): (Vec<_>, Vec<_>) =
            headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let count = count(&names)?;
        crate::base::process::note_compilation();
        let mut program = ptr::null_mut();
        // SAFETY: both arrays hold `count` C strings, and NVRTC copies all that it is given.
        unsafe {
            nvrtc!(nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
            ))
        }?;
        Ok(Self(program))
    }

    pub(super) fn add_name_expression(&mut self, expression: &CStr) -> Result<()> {
        // SAFETY: the program is live, and NVRTC copies the string.
        unsafe { nvrtc!(nvrtcAddNameExpression(self.0, expression.as_ptr())) }
    }

    pub(super) fn compile(&mut self, options: &[CString]) -> Result<()> {
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let count = count(&options)?;
        // SAFETY: the program is live, and the array holds `count` C strings.
        unsafe { nvrtc!(nvrtcCompileProgram(self.0, count, options.as_ptr())) }
    }

    /// Empty if NVRTC cannot give it, so that the compilation's own error is the one reported.
    pub(super) fn log(&self) -> String {
        let log = output!(self, nvrtcGetProgramLogSize, nvrtcGetProgramLog).unwrap_or_default();
        String::from_utf8_lossy(&log).trim_end_matches('\0').into()
    }

    pub(super) fn cubin(&self) -> Result<Vec<u8>> {
        output!(self, nvrtcGetCUBINSize, nvrtcGetCUBIN)
    }

    #[cfg(feature = "link")]
    pub(super) fn lto_ir(&self) -> Result<Vec<u8>> {
        output!(self, nvrtcGetLTOIRSize, nvrtcGetLTOIR)
    }

    pub(super) fn ptx(&self) -> Result<Vec<u8>> {
        let mut text = output!(self, nvrtcGetPTXSize, nvrtcGetPTX)?;
        text.pop_if(|last| *last == 0);
        Ok(text)
    }

    pub(super) fn lowered_name(&self, expression: &CStr) -> Result<String> {
        let mut name = c"".as_ptr();
        // SAFETY: the program is live, and `name` is a local.
        unsafe { nvrtc!(nvrtcGetLoweredName(self.0, expression.as_ptr(), &mut name)) }?;
        // SAFETY: NVRTC gave a C string that lives as long as the program.
        Ok(unsafe { CStr::from_ptr(name) }.to_string_lossy().into())
    }
}

impl Drop for Compilation {
    fn drop(&mut self) {
        // SAFETY: `new` created the program, which is not used again.
        let _ = unsafe { nvrtc!(nvrtcDestroyProgram(&mut self.0)) };
    }
}

fn count(strings: &[*const c_char]) -> Result<c_int> {
    c_int::try_from(strings.len()).map_err(|_| {
        let message = format!("{} options or headers are too many", strings.len());
        Error::invalid(super::COMPILE, message)
    })
}
