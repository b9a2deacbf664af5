//! What makes a wait for the whole device dangerous.
//!
//! Some driver calls wait for all work on the device, and stall every other thread's launches
//! meanwhile: frees outside a pool, loading and unloading code, setting a limit, and now and then
//! making a stream or a graph. If some of that work waits for the host, such a call can deadlock. A
//! background thread is no cure, because of that stall.
//!
//! So work that may wait raises a [`Blocker`], and such a call takes a [`Permit`]. Each keeps the other
//! out.
//!
//! Limits: the work of other libraries raises no blocker. A blocker counts on its own device, and not on
//! others whose streams wait for its work.

mod device_wait;
mod table;

use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use device_wait::{DeviceWait, check_device_wait, with_device_wait};
pub(crate) use table::{Kind, Scope};
use table::{Table, WaitEnd};

use super::{GateState, Position, gates};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::process;
use crate::base::sync::{self, Mutex, Rank};
use crate::base::thread::{CAPTURING, Capturing, this_thread};
use crate::base::time::{self, PATIENCE, SHORT_PATIENCE, YIELD_TO_PERMIT};
use crate::driver::Context;

static TABLE: LazyLock<Table<Position>> = LazyLock::new(Table::new);
/// The permits that threads are waiting for.
static WANTED: Mutex<Vec<Scope>> = Mutex::new(Rank::Leaf, Vec::new());

impl WaitEnd for Position {
    fn stream_id(&self) -> u64 {
        self.timeline.id()
    }

    fn ordinal(&self) -> usize {
        self.timeline.ordinal()
    }

    fn stamp(&self) -> u64 {
        self.stamp
    }

    fn is_known_reached(&self) -> bool {
        Position::is_known_reached(self)
    }

    fn is_reached(&self) -> bool {
        Position::is_reached(self)
    }
}

/// Keeps calls that wait for the whole device away, until it is dropped.
#[derive(Debug)]
pub(crate) struct Blocker {
    serial: u64,
}

impl Blocker {
    /// Waits for such calls in progress to end.
    pub(crate) fn raise(context: &Context, call: &'static str, kind: Kind) -> Result<Self> {
        process::check(call)?;
        sync::assert_unlocked();
        let ordinal = context.ordinal();
        // Each gate gets a full set of spare streams. Waits are too frequent for that check.
        if kind == Kind::Gate || kind == Kind::Wait && !context.wants_spare_streams() {
            fill_spare_streams(context, call);
        }
        yield_to_permits(ordinal, kind);
        time::poll_for_ever(|waited| {
            if let Some(serial) = TABLE.try_raise(ordinal, kind, this_thread()) {
                return Some(Ok(Self { serial }));
            }
            match check_may_wait_for_permit(ordinal, call, waited) {
                Ok(()) => None,
                Err(error) => Some(Err(error)),
            }
        })
    }

    /// Leaves the blocker standing until the device reaches `end`.
    pub(crate) fn until(self, end: Position) {
        TABLE.add_queued(end);
    }
}

impl Drop for Blocker {
    fn drop(&mut self) {
        if !process::forked() {
            TABLE.lower(self.serial);
        }
    }
}

/// Delays a new blocker a little while a permit is wanted. Otherwise a busy program would never be
/// free of blockers.
fn yield_to_permits(ordinal: usize, kind: Kind) {
    let is_wanted = || WANTED.lock().iter().any(|scope| scope.includes(ordinal, kind));
    if is_wanted() && !gates::any_closed(None, GateState::is_from_this_thread) {
        time::poll_until(YIELD_TO_PERMIT, || !is_wanted());
    }
    if kind == Kind::Gate {
        // A device-wide wait may take in this gate, whose opener may want to capture first.
        time::poll_until(SHORT_PATIENCE, || !TABLE.has_permit(Scope::Captures(ordinal)));
    }
}

/// Fails if the holder of a permit may itself be waiting for a gate of this thread.
fn check_may_wait_for_permit(ordinal: usize, call: &'static str, waited: Duration) -> Result<()> {
    gates::check_device(ordinal, call)?;
    if waited > PATIENCE && gates::any_closed(Some(ordinal), GateState::is_from_this_thread) {
        let why = "another thread waits for the whole device, behind a gate that this thread \
            closed; open it first";
        return Err(Error::new(ErrorKind::WouldDeadlock, call, why));
    }
    Ok(())
}

/// Makes the streams that `Stream::new` gives out while there is a blocker, unless there is one now.
fn fill_spare_streams(context: &Context, call: &'static str) {
    let ordinal = context.ordinal();
    // A stream may be behind a gate whose blocker is on another device.
    if gates::any_closed(Some(ordinal), |_| true) {
        return;
    }
    if let Some(_permit) = Permit::try_new(Scope::Device(ordinal)) {
        // After a failure there are only fewer.
        let _ = context.fill_spare_streams(call);
    }
}

/// Replaces the spare streams that have been taken, if this program has ever raised a blocker.
pub(crate) fn top_up_spare_streams(context: &Context, call: &'static str) {
    if context.wants_spare_streams() {
        fill_spare_streams(context, call);
    }
}

/// Whether there is no blocker within `scope`, at this moment.
pub(crate) fn is_clear(scope: Scope) -> bool {
    TABLE.is_clear(scope)
}

/// Whether this thread's own gate or capture makes it pointless to wait for a permit.
pub(super) fn is_blocked_by_this_thread() -> bool {
    CAPTURING.get() != Capturing::No || gates::any_closed(None, GateState::is_from_this_thread)
}

/// Gives the signal waits and callbacks within `scope` time to pass. They may never do so.
pub(super) fn wait_for_queued(scope: Scope, patience: Duration) {
    time::poll_until(patience, || TABLE.has_none_queued(scope));
}

/// Keeps blockers out while it lives, so that a wait for the whole device is sure to end.
pub(crate) struct Permit(Scope);

impl Permit {
    pub(crate) fn try_new(scope: Scope) -> Option<Self> {
        sync::assert_unlocked();
        if TABLE.try_permit(scope) { Some(Self(scope)) } else { None }
    }

    /// Waits for the blockers to go, and delays new ones a little.
    pub(crate) fn wait_for(scope: Scope, patience: Duration) -> Option<Self> {
        WANTED.lock().push(scope);
        let permit = time::poll(patience, |_| Self::try_new(scope));
        let mut wanted = WANTED.lock();
        if let Some(index) = wanted.iter().position(|other| *other == scope) {
            wanted.swap_remove(index);
        }
        permit
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        TABLE.end_permit(self.0);
    }
}
