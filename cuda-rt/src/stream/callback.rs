//! Host code that runs in stream order.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use cuda_sys::driver::{CUresult, CUstream};

use super::Stream;
use crate::cleanup::deferred;
use crate::error::{Result, driver};
use crate::process::{self, lock};
use crate::submit::{Operation, submit};

/// A callback, until it is run or given up.
type Pending = Mutex<Option<Box<dyn FnOnce() + Send>>>;

/// Only `cuStreamAddCallback` says whether the work before has faulted. After a fault some drivers run
/// a `cuLaunchHostFunc` all the same, and it could not ask.
unsafe extern "C" fn run(_: CUstream, status: CUresult, pending: *mut c_void) {
    // SAFETY: this is the count that `Stream::callback` gave the driver, which calls at most once.
    let pending = unsafe { Arc::from_raw(pending.cast::<Pending>()) };
    let Some(callback) = lock(&pending).take() else { return };
    process::run_callback(move || {
        if status == CUresult::CUDA_SUCCESS {
            callback();
        }
    });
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
    /// [`Stream::repeatable_callback`] serves instead. Also those of [queued work](crate::Error#errors-of-queued-work).
    #[doc(alias = "cuLaunchHostFunc", alias = "cudaLaunchHostFunc", alias = "cuStreamAddCallback")]
    pub fn callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        self.boxed_callback(Box::new(callback))
    }

    fn boxed_callback(&self, callback: Box<dyn FnOnce() + Send>) -> Result<()> {
        let operation = Operation {
            instead_of_capture: Some(
                "it runs once, so add one after each replay, or use `Stream::repeatable_callback`",
            ),
            may_wait: true,
            // More than a marker's, so that it counts as work.
            least_stamps: 2,
            ..Operation::marker("Stream::callback")
        };
        let pending: Arc<Pending> = Arc::new(Mutex::new(Some(callback)));
        let end = submit(self, operation, [], |guard| {
            guard.refuse_foreign_capture(operation.call)?;
            let given = Arc::into_raw(pending.clone());
            // SAFETY: `run` takes back the count in `given`; if it will never be called, we do.
            unsafe {
                driver!(cuStreamAddCallback(guard.raw(), Some(run), given.cast_mut().cast(), 0))
                    .inspect_err(|_| drop(Arc::from_raw(given)))?;
            }
            guard.note_host_function();
            Ok(guard.position())
        })?;
        // The callback is dropped by the time that the work is known to have ended, even if the driver is late.
        deferred::queue(&end, move || {
            let never_ran = lock(&pending).take();
            drop(never_ran);
        });
        Ok(())
    }
}
