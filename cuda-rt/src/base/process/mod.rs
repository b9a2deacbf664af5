//! When this process or thread may not call CUDA, and helpers for sharing handles between threads.

pub(crate) mod exit;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

pub(crate) use exit::guarded;

use crate::base::error::{Error, ErrorKind, Result};

static FORKED: AtomicBool = AtomicBool::new(false);
/// The id of the first process to compile with NVRTC, or 0.
static COMPILED_IN: AtomicU32 = AtomicU32::new(0);

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Refuses a call after a fork or inside a stream callback. It comes before any lock, because a
/// child may inherit a lock that nobody will release.
#[inline]
pub(crate) fn check(call: &'static str) -> Result<()> {
    if may_call() { Ok(()) } else { Err(refusal(call)) }
}

#[inline]
pub(crate) fn may_call() -> bool {
    !forked() && !in_callback()
}

#[cold]
fn refusal(call: &'static str) -> Error {
    if forked() {
        let why = "CUDA was started before this process forked; fork first, or exec in the child";
        Error::new(ErrorKind::Forked, call, why)
    } else {
        let why = "a stream callback cannot call CUDA; send the work to another thread";
        Error::new(ErrorKind::WouldDeadlock, call, why)
    }
}

#[inline]
pub(crate) fn forked() -> bool {
    FORKED.load(Relaxed)
}

#[inline]
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// Runs a user's stream callback.
pub(crate) fn run_callback(callback: impl FnOnce()) {
    let outer = IN_CALLBACK.replace(true);
    contain(callback);
    IN_CALLBACK.set(outer);
}

/// Runs a user's code where a panic has nowhere to go. The panic hook has reported it.
pub(crate) fn contain(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // Dropping the payload could panic again.
        std::mem::forget(payload);
    }
}

/// Makes [`check`] fail in every child forked from now on.
pub(crate) fn watch_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKED.store(true, Relaxed);
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to an atomic, which a child may do.
        ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}

/// Notes a compilation. From 12.9 NVRTC starts the driver, which a forked child then cannot use.
pub(crate) fn note_compilation() {
    let _ = COMPILED_IN.compare_exchange(0, std::process::id(), Relaxed, Relaxed);
}

pub(crate) fn forked_after_compilation() -> bool {
    let compiled_in = COMPILED_IN.load(Relaxed);
    compiled_in != 0 && compiled_in != std::process::id()
}

/// A driver handle or an address, which means the same on every thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Raw<P>(P);

// SAFETY: this only carries the value; each use of it is `unsafe` and has its own reason.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<*mut T> {}

impl<T> Raw<*mut T> {
    pub(crate) fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    #[inline]
    pub(crate) fn get(self) -> *mut T {
        self.0
    }
}
