//! Host code that runs in stream order.
//!
//! Some drivers run a host function even after the work before it has faulted. The function may not call CUDA to
//! ask, and the status that `cuStreamAddCallback` passes can be success too. But a device that has faulted
//! runs nothing more. So a fill before the function sets a flag, which the host takes as its permission.
//! Callbacks that follow each other directly share one flag, since nothing between them could fault.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Flag;
use crate::base::error::{Result, driver};
use crate::base::process;
use crate::base::source_line::SourceLine;
use crate::base::sync::{Mutex, Rank};
use crate::device::Use;
use crate::stream::{Effect, Operation, Stream, capture, submit};
use crate::track::deferred::{When, defer};
use crate::track::room::{self, HOST_OPERATIONS};
use crate::track::{Position, Stamp, StreamGuard};

const CALL: &str = "Stream::callback";

/// The last unfinished callback of each stream, by the id of its timeline.
static LAST_CALLBACKS: Mutex<FxHashMap<u64, LastCallback>> =
    Mutex::new(Rank::Leaf, FxHashMap::with_hasher(FxBuildHasher));

struct LastCallback {
    end: Stamp,
    flag: Arc<Flag>,
}

struct Callback {
    /// Set by the device when it gets to the callback.
    is_due: Arc<Flag>,
    closure: Box<dyn FnOnce() + Send>,
}

/// A call of [`queue`]. Even if it has failed, the fill that sets its flag is queued.
struct Attempt {
    end: Position,
    outcome: Result<()>,
}

/// A callback, until it is run or given up.
type Pending = Mutex<Option<Callback>>;

/// # Safety
/// `pending` is a count of an `Arc<Pending>`, which this takes over.
unsafe extern "C" fn run(pending: *mut c_void) {
    // SAFETY: this is the count that `queue` gave the driver, which calls at most once.
    let pending = unsafe { Arc::from_raw(pending.cast::<Pending>()) };
    let Some(callback) = pending.lock().take() else { return };
    process::run_callback(move || {
        if callback.is_due.word().load(Acquire) != 0 {
            (callback.closure)();
        }
    });
}

/// Has the driver call [`run`]. `flag` is the one in `pending`.
fn queue(guard: &StreamGuard<'_>, pending: &Arc<Pending>, flag: Arc<Flag>) -> Result<()> {
    let given = Arc::into_raw(pending.clone());
    // SAFETY: `run` takes over the count in `given`.
    let queued =
        unsafe { driver!(cuLaunchHostFunc(guard.raw(), Some(run), given.cast_mut().cast())) };
    if let Err(error) = queued {
        // SAFETY: `run` will never be called, so the count is still here.
        drop(unsafe { Arc::from_raw(given) });
        return Err(error);
    }
    let last = LastCallback { end: guard.position().stamp, flag };
    let replaced = LAST_CALLBACKS.lock().insert(guard.timeline().id(), last);
    // Dropping a flag may free pinned memory, which must not happen under the stream's lock.
    if let Some(flag) = replaced.and_then(|last| Arc::into_inner(last.flag)) {
        defer(When::Soon, move || drop(flag));
    }
    Ok(())
}

/// The flag of the callback that ends at `stamp` of the guard's stream, if that was the last one.
fn flag_of_callback_at(guard: &StreamGuard<'_>, stamp: Stamp) -> Option<Arc<Flag>> {
    // Another library's work has no stamps, and may have come between.
    if guard.timeline().is_exposed() {
        return None;
    }
    let all = LAST_CALLBACKS.lock();
    let last = all.get(&guard.timeline().id())?;
    (last.end == stamp).then(|| last.flag.clone())
}

fn operation(count: usize) -> Operation {
    Operation { count, may_wait: true, effect: Effect::Nothing, ..Operation::new(CALL) }
}

/// Drops the callback and its flag once the device has passed `end`, if it has not run by then. After a
/// fault the driver may never call. Only the emptied `Pending` is leaked then.
fn give_up_after(end: Position, pending: Arc<Pending>) {
    let stream_id = end.timeline.id();
    let stamp = end.stamp;
    defer(When::AfterNewWork(end), move || {
        let never_ran = pending.lock().take();
        let mut all = LAST_CALLBACKS.lock();
        let is_last = all.get(&stream_id).is_some_and(|last| last.end == stamp);
        let forgotten = if is_last { all.remove(&stream_id) } else { None };
        drop(all);
        // These drops take locks and run the user's code, so they come after the lock.
        drop(forgotten);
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
    #[track_caller]
    pub fn callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        let _line = SourceLine::enter();
        self.boxed_callback(Box::new(callback), &[])
    }

    /// [`Stream::callback`], for a closure that makes these `uses`.
    pub(crate) fn boxed_callback(
        &self,
        closure: Box<dyn FnOnce() + Send>,
        uses: &[Use<'_>],
    ) -> Result<()> {
        let advice =
            "it runs once, so add one after each replay, or use `Stream::repeatable_callback`";
        capture::refuse(CALL, advice)?;
        let pending = Arc::new(Mutex::new(Rank::Leaf, None));
        let mut closure = Some(closure);
        let mut queue_with = |guard: &StreamGuard<'_>, flag: Arc<Flag>| {
            *pending.lock() =
                closure.take().map(|closure| Callback { is_due: flag.clone(), closure });
            Attempt { end: guard.position(), outcome: queue(guard, &pending, flag) }
        };
        // An input may come from work on another stream, which could fault.
        let shared =
            if uses.is_empty() { self.with_last_callbacks_flag(&mut queue_with)? } else { None };
        let attempt = match shared {
            Some(attempt) => attempt,
            None => self.with_new_flag(uses, queue_with)?,
        };
        give_up_after(attempt.end, pending);
        attempt.outcome
    }

    /// Submits `queue` with the flag of the stream's last callback. `None` if other work has followed that.
    fn with_last_callbacks_flag(
        &self,
        queue: impl FnOnce(&StreamGuard<'_>, Arc<Flag>) -> Attempt,
    ) -> Result<Option<Attempt>> {
        let guard = self.queue().lock(CALL)?;
        if flag_of_callback_at(&guard, guard.position().stamp).is_none() {
            return Ok(None);
        }
        drop(guard);
        // Another thread may have queued work meanwhile, so this asks again.
        submit(self, operation(1), [], |guard| {
            let start = guard.position().stamp - room::stamps(1);
            Ok(flag_of_callback_at(guard, start).map(|flag| queue(guard, flag)))
        })
    }

    /// Submits a fill that sets a new flag, and then `queue`, which must keep the flag until its work ends.
    fn with_new_flag(
        &self,
        uses: &[Use<'_>],
        queue: impl FnOnce(&StreamGuard<'_>, Arc<Flag>) -> Attempt,
    ) -> Result<Attempt> {
        let flag = Arc::new(Flag::new(self.device(), CALL)?);
        let effect = if uses.is_empty() { Effect::Nothing } else { Effect::Updates };
        let operation = Operation { effect, ..operation(HOST_OPERATIONS) };
        submit(self, operation, uses.iter().copied(), |guard| {
            guard.refuse_foreign_capture(CALL)?;
            // SAFETY: the guard has the stream, and `queue` keeps the flag until the work ends.
            unsafe { flag.queue_write(guard.raw(), 1) }?;
            Ok(queue(guard, flag.clone()))
        })
    }
}
