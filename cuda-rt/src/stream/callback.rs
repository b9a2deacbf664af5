//! Host code that runs in stream order.
//!
//! Some drivers run a host function even after the work before it has faulted. It may not call CUDA to
//! ask, and the status that `cuStreamAddCallback` passes can be success too. But a device that has faulted
//! runs nothing more. So a fill before the function sets a flag, which the host takes as its permission.
//! Callbacks that follow each other directly share one flag, and so take no room in the driver's queue.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};

use super::{Position, Stream, StreamGuard};
use crate::capture;
use crate::cleanup::deferred;
use crate::error::{Result, driver};
use crate::process::{self, lock};
use crate::signal::Flag;
use crate::submit::{Effect, Operation, submit};

const CALL: &str = "Stream::callback";

struct Callback {
    /// Set by the device when it gets to the callback.
    is_due: Arc<Flag>,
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

/// Has the driver call [`run`]. `flag` is the one in `pending`.
fn queue(guard: &mut StreamGuard<'_>, pending: &Arc<Pending>, flag: &Arc<Flag>) -> Result<()> {
    let given = Arc::into_raw(pending.clone());
    // SAFETY: `run` takes back the count in `given`; if it will never be called, we do.
    unsafe {
        driver!(cuLaunchHostFunc(guard.raw(), Some(run), given.cast_mut().cast()))
            .inspect_err(|_| drop(Arc::from_raw(given)))?;
    }
    guard.note_callback(flag);
    Ok(())
}

/// Describes a callback. `base` is work if it sets a flag, and a marker if it shares one.
fn operation(base: Operation) -> Operation {
    Operation {
        may_wait: true,
        effect: Effect::Nothing,
        // More than a marker's, so that it counts as work.
        least_stamps: 2,
        ..base
    }
}

/// Drops the callback and its flag once the device has passed `end`, if it has not run by then. After a
/// fault the driver may never call. Only the emptied `Pending` is leaked then.
fn give_up_after(end: &Position, pending: Arc<Pending>) {
    deferred::queue(end, move || {
        let never_ran = lock(&pending).take();
        drop(never_ran);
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
    /// [`Stream::repeatable_callback`] serves instead. Also those of [queued
    /// work](crate::Error#errors-of-queued-work).
    #[doc(alias = "cuLaunchHostFunc", alias = "cudaLaunchHostFunc", alias = "cuStreamAddCallback")]
    pub fn callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        self.boxed_callback(Box::new(callback))
    }

    fn boxed_callback(&self, closure: Box<dyn FnOnce() + Send>) -> Result<()> {
        capture::refuse(
            CALL,
            "it runs once, so add one after each replay, or use `Stream::repeatable_callback`",
        )?;
        let pending = Arc::new(Mutex::new(None));
        let mut closure = Some(closure);
        let mut queue_with = |guard: &mut StreamGuard<'_>, flag: Arc<Flag>| {
            *lock(&pending) =
                closure.take().map(|closure| Callback { is_due: flag.clone(), closure });
            queue(guard, &pending, &flag)
        };

        let mut outcome = None;
        if self.queue().lock(CALL)?.flag_of_last_callback().is_some() {
            // Another thread may queue work in between, so this asks again.
            outcome = submit(self, operation(Operation::marker(CALL)), [], |guard| {
                let flag = guard.flag_of_last_callback();
                Ok(flag.map(|flag| (guard.position(), queue_with(guard, flag))))
            })?;
        }
        let (end, queued) = match outcome {
            Some(outcome) => outcome,
            None => {
                let flag = Arc::new(Flag::new(self.device(), CALL)?);
                submit(self, operation(Operation::new(CALL)), [], |guard| {
                    guard.refuse_foreign_capture(CALL)?;
                    // SAFETY: the guard has the stream, and `pending` keeps the flag until the work ends.
                    unsafe { flag.queue_write(guard.raw(), 1) }?;
                    Ok((guard.position(), queue_with(guard, flag)))
                })?
            }
        };
        give_up_after(&end, pending);
        queued
    }
}
