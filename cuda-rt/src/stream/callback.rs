//! Host code that runs in stream order.
//!
//! Some drivers run a host function even after the work before it has faulted. It may not call CUDA to
//! ask, and the status that `cuStreamAddCallback` passes can be success too. But a device that has faulted
//! runs nothing more. So a fill before the function sets a flag, which the host takes as its permission.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};

use super::{Stream, StreamGuard};
use crate::cleanup::deferred;
use crate::error::{Result, driver};
use crate::process::{self, lock};
use crate::signal::Flag;
use crate::submit::{Effect, Operation, submit};

const CALL: &str = "Stream::callback";

struct Callback {
    /// Set by the device when it gets to the callback.
    is_due: Flag,
    closure: Box<dyn FnOnce() + Send>,
}

/// A callback, until it is run or given up.
type Pending = Mutex<Option<Callback>>;

unsafe extern "C" fn run(pending: *mut c_void) {
    // SAFETY: this is the count that `queue` gave the driver, which calls at most once.
    let pending = unsafe { Arc::from_raw(pending.cast::<Pending>()) };
    let Some(callback) = lock(&pending).take() else { return };
    process::run_callback(move || {
        if callback.is_due.word().load(Acquire) != 0 {
            (callback.closure)();
        }
    });
}

/// # Safety
/// Only [`run`] empties `pending` before the device has passed the guard's position.
unsafe fn queue(guard: &mut StreamGuard<'_>, pending: &Arc<Pending>) -> Result<()> {
    guard.refuse_foreign_capture(CALL)?;
    if let Some(callback) = &*lock(pending) {
        // SAFETY: the guard has the stream, and the caller keeps the flag.
        unsafe { callback.is_due.queue_write(guard.raw(), 1) }?;
    }
    let given = Arc::into_raw(pending.clone());
    // SAFETY: `run` takes back the count in `given`; if it will never be called, we do.
    unsafe {
        driver!(cuLaunchHostFunc(guard.raw(), Some(run), given.cast_mut().cast()))
            .inspect_err(|_| drop(Arc::from_raw(given)))?;
    }
    guard.note_host_function();
    Ok(())
}

impl Stream {
    /// Runs `callback` on a thread of the driver when the stream reaches it. Later work waits
    /// until it returns.
    ///
    /// It may not call CUDA: our calls fail there, and handles dropped there are released later.
    /// A panic ends the callback only. After a device fault it is dropped without running, so to
    /// learn that work has ended, await an [`Event`](crate::Event) instead.
    ///
    /// # Errors
    /// [`Capture`](crate::ErrorKind::Capture) in any library's capture. In ours,
    /// [`Stream::repeatable_callback`] serves instead. Also those of [queued
    /// work](crate::Error#errors-of-queued-work).
    #[doc(alias = "cuLaunchHostFunc", alias = "cudaLaunchHostFunc", alias = "cuStreamAddCallback")]
    pub fn callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        self.boxed_callback(Box::new(callback))
    }

    fn boxed_callback(&self, closure: Box<dyn FnOnce() + Send>) -> Result<()> {
        let operation = Operation {
            instead_of_capture: Some(
                "it runs once, so add one after each replay, or use `Stream::repeatable_callback`",
            ),
            may_wait: true,
            effect: Effect::Nothing,
            ..Operation::new(CALL)
        };
        let is_due = Flag::new(self.device(), CALL)?;
        let pending = Arc::new(Mutex::new(Some(Callback { is_due, closure })));
        let (end, queued) = submit(self, operation, [], |guard| {
            // SAFETY: the job below waits for that position.
            Ok((guard.position(), unsafe { queue(guard, &pending) }))
        })?;
        // After a fault the driver may never call. Only the emptied `Pending` is leaked then.
        deferred::queue(&end, move || {
            let never_ran = lock(&pending).take();
            drop(never_ran);
        });
        queued
    }
}
