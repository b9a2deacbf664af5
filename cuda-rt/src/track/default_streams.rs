//! CUDA's default streams, whose handles are constants and not objects.
//!
//! `CU_STREAM_PER_THREAD` names another stream on each thread, and CUDA gives no other handle for it. So a
//! queue that adopts it is *bound* to the adopting thread, and no other thread passes that constant to the
//! driver:
//!
//! - Their work on the stream is refused.
//! - Their clean-up, the janitor's included, only asks for a checkpoint, which the bound thread records with
//!   its next work. That thread also ends the timeline when it exits.
//! - A call that has to wait for the stream's work records its checkpoint on the legacy stream, which CUDA
//!   orders after the earlier work of every per-thread stream, and before their later work.
//!
//! The legacy stream cannot be captured. So our capture of it binds the queue for a while, and takes place
//! on the capturing thread's per-thread stream. CUDA refuses work on the legacy stream meanwhile, so another
//! library's work cannot miss the graph unnoticed.
//!
//! Limit: a checkpoint on the legacy stream also waits for all other blocking streams, and is refused while
//! one of them is captured.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use cuda_sys::driver::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUstream};

use super::Queue;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process;
use crate::base::thread::{CAPTURING, Capturing, OWN_GATES, this_thread};

/// The thread that a queue is bound to, as `this_thread` numbers it.
#[derive(Debug)]
pub(super) struct BoundThread(AtomicU64);

impl BoundThread {
    const NONE: u64 = 0;
    const EXITED: u64 = u64::MAX;

    /// For a queue that this thread makes of `raw`.
    pub(super) fn of(raw: CUstream) -> Self {
        Self(AtomicU64::new(if raw == CU_STREAM_PER_THREAD { this_thread() } else { Self::NONE }))
    }

    /// Whether the queue is bound, and not to this thread.
    #[inline]
    pub(super) fn is_another(&self) -> bool {
        let thread = self.0.load(Relaxed);
        thread != Self::NONE && thread != this_thread()
    }

    /// The handle that this thread passes to the driver for a queue of `raw`.
    #[inline]
    pub(super) fn handle_for(&self, raw: CUstream) -> CUstream {
        match self.0.load(Relaxed) {
            Self::NONE => raw,
            thread => bound_handle(thread),
        }
    }
}

#[cold]
fn bound_handle(thread: u64) -> CUstream {
    if thread == this_thread() { CU_STREAM_PER_THREAD } else { CU_STREAM_LEGACY }
}

impl Queue {
    fn is_legacy(&self) -> bool {
        self.own_handle().is_null() || self.own_handle() == CU_STREAM_LEGACY
    }

    /// Whether this thread's work goes to a per-thread stream, so that no other thread can queue it.
    pub(crate) fn is_per_thread(&self) -> bool {
        let is_captured_legacy = self.is_legacy() && CAPTURING.get() == Capturing::Yes;
        is_captured_legacy || self.own_handle() == CU_STREAM_PER_THREAD
    }

    /// Refuses another thread's per-thread stream.
    #[inline]
    pub(crate) fn check_thread(&self, call: &'static str) -> Result<()> {
        if self.thread.is_another() && !self.is_legacy() {
            let why = "this is the per-thread stream of another thread, or of one that has exited; \
                adopt `CU_STREAM_PER_THREAD` on this thread too, or use `Stream::new`";
            return Err(Error::invalid(call, why));
        }
        Ok(())
    }

    /// Refuses a checkpoint on the legacy stream that might stand behind a gate of this thread.
    pub(super) fn check_legacy_checkpoint(&self, call: &'static str) -> Result<()> {
        if self.thread.is_another() && OWN_GATES.get() > 0 {
            let why = "this follows work on another thread's per-thread stream, which could then wait \
                for this thread's gate; open the gate first, or call `hand_over` on that thread";
            return Err(Error::new(ErrorKind::WouldDeadlock, call, why));
        }
        Ok(())
    }

    /// Moves the legacy stream's work to this thread's per-thread stream. The caller has the guard.
    pub(super) fn bind_for_capture(&self) {
        if self.is_legacy() {
            self.thread.0.store(this_thread(), Relaxed);
        }
    }

    /// Undoes [`Self::bind_for_capture`]. The caller has the stream's lock.
    pub(super) fn unbind_after_capture(&self) {
        if self.is_legacy() {
            self.thread.0.store(BoundThread::NONE, Relaxed);
        }
    }
}

/// A per-thread stream that this thread has adopted. It is dropped when the thread exits.
struct Adoption {
    queue: Weak<Queue>,
    stream_id: u64,
}

thread_local!(static ADOPTIONS: RefCell<Vec<Adoption>> = const { RefCell::new(Vec::new()) });

/// The driver's number for this thread's per-thread stream in the current context.
fn per_thread_stream_id() -> Result<u64> {
    let mut id = 0;
    // SAFETY: the per-thread stream always exists, and `id` is writable.
    unsafe { driver!(cuStreamGetId(CU_STREAM_PER_THREAD, &mut id)) }?;
    Ok(id)
}

/// Has this thread end the timeline of its per-thread stream when it exits. The context is current.
pub(super) fn finish_at_thread_exit(call: &'static str, queue: &Arc<Queue>) -> Result<()> {
    let stream_id = per_thread_stream_id()?;
    let add = |adoptions: &RefCell<Vec<Adoption>>| {
        let mut adoptions = adoptions.borrow_mut();
        adoptions.retain(|adoption| adoption.queue.strong_count() > 0);
        adoptions.push(Adoption { queue: Arc::downgrade(queue), stream_id });
    };
    let why = "this thread is exiting, and its per-thread stream with it";
    ADOPTIONS.try_with(add).map_err(|_| Error::invalid(call, why))
}

impl Drop for Adoption {
    fn drop(&mut self) {
        let Some(queue) = self.queue.upgrade() else { return };
        // If the timeline cannot be ended here, other threads still have the legacy stream.
        if process::may_call()
            && queue.timeline().queue().is_some()
            && let Ok(guard) = queue.lock("drop")
            // Where the driver's own thread-locals go first, the constant names a new stream by now.
            && per_thread_stream_id().is_ok_and(|id| id == self.stream_id)
            && guard.finish().is_ok()
        {
            queue.thread.0.store(BoundThread::EXITED, Relaxed);
        }
    }
}
