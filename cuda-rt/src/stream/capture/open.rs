//! The beginning and the end of this thread's capture.
//!
//! The user holds the capture's guard, and may drop it anywhere, or never.
//!
//! - Some calls run the user's code in the middle of a capture, and go on capturing afterwards. Each
//!   is a [`Nested`] call. A capture that is abandoned inside one lasts until that call returns.
//! - A thread that exits abandons its capture, so that other threads get the streams back.

use std::cell::Cell;
use std::marker::PhantomData;

use super::{CALL, SESSION, Session, is_open, with};
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::thread::{CAPTURING, Capturing};
use crate::stream::Stream;
use crate::track::deferred::{self, Collect};

thread_local! {
    /// How many [`Nested`] calls this thread is in.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// The capture's guard has gone during a nested call.
    static IS_ABANDONED: Cell<bool> = const { Cell::new(false) };
    static AT_EXIT: AbandonOnDrop = const { AbandonOnDrop };
}

struct AbandonOnDrop;

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        if is_open() {
            abandon();
        }
    }
}

/// This thread's capture. Dropping it ends the session, and gives the streams back.
pub(crate) struct Open {
    capture: u64,
    _this_thread: PhantomData<*const ()>,
}

impl Open {
    /// Begins a capture on `root`.
    pub(crate) fn begin(root: &Stream, call: &'static str) -> Result<Self> {
        if is_open() {
            let why = "this thread is capturing already; call the inner code directly, or first \
                finish or drop the other `Capture`";
            return Err(Error::capture(call, why));
        }
        // This registers the destructor. It fails only if the thread is exiting already.
        let _ = AT_EXIT.try_with(|_| ());
        let session = Session::new(root, call)?;
        // From here on, its drop cleans up after a failure.
        let open = Self { capture: session.segment().capture, _this_thread: PhantomData };
        SESSION.with(|slot| slot.replace(Some(session)));
        CAPTURING.set(Capturing::Paused);
        with(call, |session| {
            session.streams.start(call, None)?;
            session.take_in_loans(call)
        })?;
        CAPTURING.set(Capturing::Yes);
        Ok(open)
    }

    /// False once the thread's exit has ended the capture, as a guard in a thread-local may find.
    fn is_current(&self) -> bool {
        with(CALL, |session| Ok(session.segment().capture == self.capture)).unwrap_or(false)
    }

    /// Fails unless the capture can be finished here.
    pub(crate) fn check_may_finish(&self, call: &'static str) -> Result<()> {
        if !self.is_current() {
            return Err(Error::capture(call, "the capture was abandoned when its thread exited"));
        }
        if DEPTH.get() > 0 {
            let why = "a capture cannot end inside a conditional's body, `Stream::eagerly` or a \
                loan's closure; finish it after that call has returned";
            return Err(Error::capture(call, why));
        }
        Ok(())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if self.is_current() {
            abandon();
        }
    }
}

/// Ends the session as soon as no nested call needs it.
fn abandon() {
    let is_needed = DEPTH.get() > 0;
    IS_ABANDONED.set(is_needed);
    // In a forked child, another thread of the parent may have held the locks that this takes.
    if is_needed || process::forked() {
        return;
    }
    CAPTURING.set(Capturing::No);
    if let Some(session) = SESSION.with(|slot| slot.take()) {
        session.close(CALL);
    }
    deferred::collect(Collect::Most);
}

/// Keeps this thread's capture, if it has one, from ending while a call runs the user's code.
pub(crate) struct Nested {
    is_counted: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Nested {
    #[inline]
    pub(crate) fn enter() -> Self {
        let is_counted = is_open();
        if is_counted {
            DEPTH.set(DEPTH.get() + 1);
        }
        Self { is_counted, _this_thread: PhantomData }
    }
}

impl Drop for Nested {
    #[inline]
    fn drop(&mut self) {
        if self.is_counted {
            DEPTH.set(DEPTH.get() - 1);
            if IS_ABANDONED.get() {
                abandon();
            }
        }
    }
}
