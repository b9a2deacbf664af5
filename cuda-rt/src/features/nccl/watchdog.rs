//! The thread that watches a communicator, and in the end aborts or destroys it.
//!
//! A collective whose peer is gone spins on the device until `ncclCommAbort`, and then ends as if it
//! had succeeded. So the failure is published first, in [`Handle::source`], whose taints carry it to all
//! that depends on the lost work. Aborting and destroying can each block without limit, on a graph or a
//! peer, so no other thread does either.
//!
//! A thread that waits for the whole device, as in any library's `cudaFree`, waits for such a collective.
//! Meanwhile other threads' calls of the driver may block. So the watchdog makes none before the abort,
//! and a second thread, the *follower*, asks the device how far the work has come.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cuda_sys::nccl::{self as sys, ncclComm_t};

use super::handle::Handle;
use super::status;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::time::{
    self, ABORT_HEAD_START, ABORT_YIELDS_TO_GATES, PATIENCE, SHORT_PATIENCE, WATCHDOG_TICK,
};
use crate::device::{Device, Resource};
use crate::features::library;
use crate::track::blocker::{Permit, Scope};
use crate::track::deferred::{self, Collect};

/// Starts watching a communicator that is yet to be made. Releasing the resource closes the communicator.
pub(super) fn start(
    device: &Device,
    call: &'static str,
    timeout: Duration,
) -> Result<(Arc<Handle>, Arc<Resource>)> {
    let handle = Arc::new(Handle::new(device, call, timeout)?);
    let (failures, to_publish) = mpsc::channel();
    let followed = handle.clone();
    let follower = spawn(call, move || follow(&followed, &to_publish))?;
    let watched = handle.clone();
    let (entered, has_entered) = mpsc::channel();
    let watchdog = spawn(call, move || {
        let _current = watched.context.enter("drop");
        let _ = entered.send(());
        watch(&watched, failures);
        close(&watched);
        let _ = follower.join();
    })?;
    // Entering the context calls the driver, so that must be over before any collective can be stuck.
    let _ = has_entered.recv();
    let released = handle.clone();
    let resource = library::resource(device, move || {
        release(&released, watchdog);
        Ok(())
    });
    resource.taints.set_source(handle.source.clone());
    Ok((handle, resource))
}

fn spawn(call: &'static str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let spawned = thread::Builder::new().name("cuda-rt-nccl".into()).spawn(work);
    spawned.map_err(|why| Error::new(ErrorKind::Other, call, format!("no thread: {why}")))
}

/// Notes which work has ended well, until the watchdog reports a failure or stops watching.
fn follow(handle: &Handle, failures: &Receiver<Error>) {
    loop {
        match failures.recv_timeout(WATCHDOG_TICK) {
            Ok(error) => return handle.fail(error),
            Err(RecvTimeoutError::Timeout) => handle.source.refresh(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// Returns when the communicator has failed, or is released.
fn watch(handle: &Handle, follower: Sender<Error>) {
    let Err(error) = await_failure(handle) else { return };
    let _ = follower.send(error.clone());
    if !time::poll_until(SHORT_PATIENCE, || handle.source.has_failed()) {
        handle.source.fail_without_asking(error);
    }
}

/// Gives a failure that is yet to be published. `Ok` if the communicator has failed already, or is released.
fn await_failure(handle: &Handle) -> Result<()> {
    let mut last_progress = Instant::now();
    while !handle.source.has_failed() && !handle.is_released.load(SeqCst) {
        if !handle.beacon.is_in_same_collective() {
            last_progress = Instant::now();
        } else if last_progress.elapsed() > handle.timeout() {
            return Err(handle.timed_out("Communicator::run"));
        }
        handle.check_background()?;
        thread::park_timeout(WATCHDOG_TICK);
    }
    Ok(())
}

/// Aborts the communicator if it has failed, and destroys it otherwise. Its context must be current.
fn close(handle: &Handle) {
    let raw = handle.take();
    if handle.source.close_well() {
        if let Some(raw) = raw {
            // SAFETY: no other thread can reach `raw`. Unlike an abort, this still sends what peers await.
            let _ = status::call("ncclCommDestroy", || unsafe { sys::ncclCommDestroy(raw) });
        }
    } else {
        if let Some(raw) = raw {
            // SAFETY: no other thread can reach `raw`.
            unsafe { abort(handle, raw) };
        }
        handle.source.note_aborted();
    }
    handle.drop_kept();
}

/// # Safety
/// `raw` is the handle's communicator, and nothing else will use it.
unsafe fn abort(handle: &Handle, raw: ncclComm_t) {
    let mut permit =
        Permit::wait_for(Scope::Gates(handle.context.ordinal()), ABORT_YIELDS_TO_GATES);
    if handle.was_captured.load(SeqCst) {
        // The abort lasts until every such graph is dropped, which is too long to keep gates out.
        permit = None;
    }
    if !handle.source.senders_of_lost_data().is_empty() {
        // Other communicators have queued work on the lost data, and this abort lets that work run. So
        // their aborts should begin first. We cannot wait for those to end, since they wait for this one.
        thread::sleep(ABORT_HEAD_START);
    }
    // SAFETY: the caller's promise.
    let _ = status::call("ncclCommAbort", || unsafe { sys::ncclCommAbort(raw) });
    drop(permit);
}

/// Has the watchdog close the communicator, and waits a while for that: a process should not exit in the
/// middle of NCCL's shutdown. The caller has a permit, which covers the frees in that shutdown.
fn release(handle: &Handle, watchdog: JoinHandle<()>) {
    handle.is_released.store(true, SeqCst);
    watchdog.thread().unpark();
    let has_finished = time::poll_until(PATIENCE, || {
        // NCCL waits for its graphs to be destroyed, which may have been put off until now.
        deferred::collect(Collect::NonBlocking);
        deferred::run_frees();
        watchdog.is_finished()
    });
    if has_finished {
        // The thread may still be in the driver's thread-local destructors.
        let _ = watchdog.join();
    }
}
