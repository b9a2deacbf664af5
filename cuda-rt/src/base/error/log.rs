//! The driver's own reason for refusing a call.
//!
//! The driver logs on the failing thread: first any reasons, then a closing line that names the
//! code and the function. A reason is attached only to an error from the function that its closing line
//! names. The function of a user's raw call is not known, so there the code has to match.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::sync::{Arc, Weak};

use cuda_sys::driver as sys;

use crate::base::process::Raw;
use crate::base::sync::{Mutex, Rank};

#[derive(Default)]
struct Lines {
    reason: String,
    function: Option<String>,
    code: Option<i64>,
}

thread_local!(static LINES: RefCell<Lines> = RefCell::default());

/// `None` while the thread is ending, or if the driver logs from inside `change`.
fn with_lines<T>(change: impl FnOnce(&mut Lines) -> T) -> Option<T> {
    let outcome = LINES.try_with(|lines| {
        let mut lines = lines.try_borrow_mut().ok()?;
        Some(change(&mut lines))
    });
    outcome.ok()?
}

/// The reason that the driver has just logged on this thread, if it was for `call`.
pub(super) fn take(call: &str) -> Option<String> {
    let Lines { reason, function, .. } = with_lines(std::mem::take)?;
    let is_for_call = call.starts_with(&function?);
    (is_for_call && !reason.is_empty()).then_some(reason)
}

/// The function that has just failed on this thread and the driver's reason, if it failed with `code`.
pub(super) fn take_for_code(code: i64) -> Option<String> {
    let lines = with_lines(std::mem::take)?;
    if lines.code != Some(code) || lines.reason.is_empty() {
        return None;
    }
    Some(format!("{}: {}", lines.function?, lines.reason))
}

/// # Safety
/// `text` is null, or points to `len` readable bytes.
unsafe extern "C" fn on_line(_: *mut c_void, _: sys::CUlogLevel, text: *mut c_char, len: usize) {
    if text.is_null() {
        return;
    }
    // SAFETY: the caller's promise.
    let line = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text.cast(), len) });
    with_lines(|lines| {
        if lines.function.is_some() {
            *lines = Lines::default();
        }
        match line.strip_prefix("Returning ").and_then(|rest| rest.rsplit_once(" from ")) {
            Some((status, function)) => {
                lines.function = Some(function.trim().to_owned());
                lines.code = status.split(' ').next().and_then(|number| number.parse().ok());
            }
            None => lines.reason = line.trim().to_owned(),
        }
    });
}

/// Collects the driver's log while it lives.
#[derive(Debug)]
pub(crate) struct Listener(Raw<sys::CUlogsCallbackHandle>);

impl Listener {
    /// The one listener of the process, or `None` on a driver that has no log.
    pub(crate) fn shared() -> Option<Arc<Self>> {
        static SHARED: Mutex<Weak<Listener>> = Mutex::new(Rank::Leaf, Weak::new());
        let mut shared = SHARED.lock();
        let listener = shared.upgrade().or_else(|| Self::new().map(Arc::new))?;
        *shared = Arc::downgrade(&listener);
        Some(listener)
    }

    fn new() -> Option<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the callback ignores its data, and `handle` is writable.
        let code = unsafe {
            sys::cuLogsRegisterCallback(Some(on_line), std::ptr::null_mut(), &mut handle)
        };
        (code == sys::CUresult::CUDA_SUCCESS).then(|| Self(Raw::new(handle)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !crate::base::process::forked() {
            // SAFETY: registered in `new`, and unregistered once.
            let _ = unsafe { sys::cuLogsUnregisterCallback(self.0.get()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_a_refusal() {
        for line in ["too wide\n", "Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuLaunchKernel\n"] {
            let level = sys::CUlogLevel::CU_LOG_LEVEL_ERROR;
            // SAFETY: the line has that many bytes, and is only read.
            unsafe { on_line(std::ptr::null_mut(), level, line.as_ptr() as _, line.len()) };
        }
    }

    #[test]
    fn a_raw_call_gets_a_reason_once_and_only_for_its_code() {
        log_a_refusal();
        assert_eq!(take_for_code(2), None);
        log_a_refusal();
        assert_eq!(take_for_code(1).as_deref(), Some("cuLaunchKernel: too wide"));
        assert_eq!(take_for_code(1), None);
    }
}
