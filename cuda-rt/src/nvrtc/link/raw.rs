//! nvJitLink's C calls.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;
use std::thread;

use cuda_sys::nvjitlink::{self as sys, nvJitLinkHandle, nvJitLinkInputType, nvJitLinkResult};

use super::CALL;
use crate::base::error::{Error, ErrorCode, ErrorKind, Result};
use crate::image::Symbols;

/// The compilers inside nvJitLink recurse deeply.
const STACK_BYTES: usize = 16 << 20;

/// Calls an nvJitLink function, and names it in the error.
macro_rules! nvjitlink {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::base::process::guarded!(
            Library,
            stringify!($function),
            check(stringify!($function), sys::$function($($argument),*))
        )
    };
}

fn check(call: &'static str, code: nvJitLinkResult) -> Result<()> {
    code.result().map_err(|status| {
        let error = Error::from_code(call, ErrorCode::Library(status));
        match (call, error.kind()) {
            ("nvJitLinkCreate", ErrorKind::Other) => error
                .with_kind(ErrorKind::InvalidInput)
                .with_detail("this nvJitLink does not take the target or an option"),
            // It reports code that does not link as an internal error.
            (_, ErrorKind::Other) => {
                error.with_kind(ErrorKind::Compile).with_detail("the code does not link")
            }
            _ => error,
        }
    })
}

pub(super) struct Input {
    /// For the log.
    pub(super) name: String,
    pub(super) kind: nvJitLinkInputType,
    pub(super) bytes: Vec<u8>,
    pub(super) symbols: Arc<Symbols>,
    /// Whether the input has no code but LTO-IR, and so needs the option `-lto`.
    pub(super) needs_lto: bool,
}

struct Link(nvJitLinkHandle);

/// Returns the cubin.
///
/// It runs on a new thread: on one that has linked LTO-IR before, nvJitLink 12.9 and 13.0 crash when
/// they report a fault in an input.
pub(super) fn link(options: &[String], inputs: &[Input]) -> Result<Vec<u8>> {
    // nvJitLink keeps the pointers to these strings, so they outlive the link.
    let options = options.iter().map(c_string).collect::<Result<Vec<_>>>()?;
    let names = inputs.iter().map(|input| c_string(&input.name)).collect::<Result<Vec<_>>>()?;
    let run = || {
        let mut link = Link(null_mut());
        link.run(&options, inputs, &names).map_err(|error| error.with_log(link.log()))
    };
    let failure = |why: String| Error::new(ErrorKind::Other, CALL, why);
    thread::scope(|scope| {
        let linker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run);
        let linker = linker.map_err(|why| failure(format!("cannot start a thread: {why}")))?;
        linker.join().unwrap_or_else(|_| Err(failure("its thread panicked".into())))
    })
}

fn c_string(text: &String) -> Result<CString> {
    CString::new(&**text).map_err(|_| Error::invalid(CALL, format!("{text:?} holds a NUL byte")))
}

impl Link {
    fn run(&mut self, options: &[CString], inputs: &[Input], names: &[CString]) -> Result<Vec<u8>> {
        let mut options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        // SAFETY: the array holds at least that many C strings.
        unsafe {
            nvjitlink!(nvJitLinkCreate(&mut self.0, options.len() as _, options.as_mut_ptr()))
        }?;
        for (Input { name, kind, bytes, .. }, c_name) in inputs.iter().zip(names) {
            let data = bytes.as_ptr().cast();
            // SAFETY: the link is live. The data have that length, and they and the name outlive it.
            unsafe {
                nvjitlink!(nvJitLinkAddData(self.0, *kind, data, bytes.len(), c_name.as_ptr()))
            }
            .map_err(|error| {
                error.with_detail(format_args!(
                    "adding {name}, which must be relocatable code for the target"
                ))
            })?;
        }
        // SAFETY: the link is live.
        unsafe { nvjitlink!(nvJitLinkComplete(self.0)) }?;
        // If LTO-IR and other code define one symbol, nvJitLink keeps either, and reports success.
        if self.log().contains("Multiple definition") {
            return Err(Error::new(ErrorKind::Compile, CALL, "a symbol is defined twice"));
        }
        let mut len = 0;
        // SAFETY: the link is live, and the buffer has the size that it asks for.
        unsafe {
            nvjitlink!(nvJitLinkGetLinkedCubinSize(self.0, &mut len))?;
            let mut cubin = vec![0_u8; len];
            nvjitlink!(nvJitLinkGetLinkedCubin(self.0, cubin.as_mut_ptr().cast())).map(|()| cubin)
        }
    }

    /// Empty if there is none.
    fn log(&self) -> String {
        let mut len = 0;
        if self.0.is_null() {
            return String::new();
        }
        // SAFETY: the link is live, and `len` is a local.
        if unsafe { nvjitlink!(nvJitLinkGetErrorLogSize(self.0, &mut len)) }.is_err() {
            return String::new();
        }
        let mut log = vec![0_u8; len + 1];
        // SAFETY: the buffer has the size that was asked for, and room for a NUL.
        let _ = unsafe { nvjitlink!(nvJitLinkGetErrorLog(self.0, log.as_mut_ptr().cast())) };
        String::from_utf8_lossy(&log).trim_end_matches('\0').into()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: `run` created the link, which is not used again.
            let _ = unsafe { nvjitlink!(nvJitLinkDestroy(&mut self.0)) };
        }
    }
}
