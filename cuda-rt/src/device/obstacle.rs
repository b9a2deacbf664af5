//! What makes a device-wide wait dangerous: a closed gate, a queued signal wait, or a capture.
//!
//! Invariants: no blocking free overlaps an obstacle, and no device-wide wait overlaps a capture on
//! that device. Obstacles count for the whole process, because freeing pinned memory waits for
//! every device.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::{Fence, Hold};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{self, lock};

#[derive(Debug)]
pub(crate) enum Kind {
    Gate(Hold),
    Capture,
    /// Work that is being queued, and may wait for the host: a signal wait, a kernel that takes a
    /// signal, or a callback.
    Wait,
}

struct State {
    open: Vec<(u64, usize, Kind)>,
    /// Each stands behind queued work of that kind.
    waits: Vec<Arc<Fence>>,
    prune_at: usize,
    serial: u64,
    freeing: usize,
    /// The ordinal of each device-wide wait in progress.
    draining: Vec<usize>,
}

static STATE: Mutex<State> = Mutex::new(State {
    open: Vec::new(),
    waits: Vec::new(),
    prune_at: 0,
    serial: 0,
    freeing: 0,
    draining: Vec::new(),
});
static CHANGED: Condvar = Condvar::new();

impl State {
    fn is_clear(&mut self) -> bool {
        while self.waits.pop_if(|fence| fence.is_over()).is_some() {}
        self.open.is_empty() && self.waits.is_empty()
    }

    fn check_gates(&self, ordinal: usize, call: &'static str) -> Result<()> {
        self.open.iter().try_for_each(|(_, on, kind)| match kind {
            Kind::Gate(hold) if *on == ordinal => hold.check(call),
            _ => Ok(()),
        })
    }
}

/// An obstacle, until dropped.
#[derive(Debug)]
pub(crate) struct Obstacle(u64);

impl Obstacle {
    /// Waits for the blocking calls in progress to end. Call it with no lock held.
    pub(crate) fn raise(ordinal: usize, call: &'static str, kind: Kind) -> Result<Self> {
        process::check(call)?;
        let mut state = lock(&STATE);
        while state.freeing > 0
            || matches!(kind, Kind::Capture) && state.draining.contains(&ordinal)
        {
            state.check_gates(ordinal, call)?;
            state = CHANGED.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state.serial += 1;
        let serial = state.serial;
        state.open.push((serial, ordinal, kind));
        Ok(Self(serial))
    }

    /// Leaves the obstacle standing until the device reaches `fence`.
    pub(crate) fn until(self, fence: Arc<Fence>) {
        let mut state = lock(&STATE);
        if state.waits.len() >= state.prune_at {
            state.waits.retain(|fence| !fence.is_over());
            state.prune_at = state.waits.len() * 2 + 16;
        }
        state.waits.push(fence);
    }
}

impl Drop for Obstacle {
    fn drop(&mut self) {
        if !process::forked() {
            lock(&STATE).open.retain(|(serial, ..)| *serial != self.0);
        }
    }
}

pub(crate) fn is_clear() -> bool {
    lock(&STATE).is_clear()
}

/// Gives a device's queued waits and callbacks time to pass. They may never do so.
pub(super) fn await_waits(ordinal: usize, patience: Duration) {
    let pending = || {
        lock(&STATE)
            .waits
            .iter()
            .any(|fence| fence.context().ordinal() == ordinal && !fence.is_over())
    };
    let start = Instant::now();
    while pending() && start.elapsed() < patience {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Keeps obstacles out while it lives, so that a device-wide wait is sure to end.
pub(crate) struct Quiet(());

impl Quiet {
    pub(crate) fn try_new() -> Option<Self> {
        let mut state = lock(&STATE);
        state.is_clear().then(|| {
            state.freeing += 1;
            Self(())
        })
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        lock(&STATE).freeing -= 1;
        CHANGED.notify_all();
    }
}

/// Fails if a gate that only this thread can open holds a stream of the device.
pub(crate) fn check_gates(ordinal: usize, call: &'static str) -> Result<()> {
    process::check(call)?;
    lock(&STATE).check_gates(ordinal, call)
}

/// Runs a call that waits for the whole device, unless it would deadlock or break a capture.
pub(crate) fn while_drainable<T>(
    ordinal: usize,
    call: &'static str,
    drain: impl FnOnce() -> Result<T>,
) -> Result<T> {
    process::check(call)?;
    let mut state = lock(&STATE);
    state.check_gates(ordinal, call)?;
    if state.open.iter().any(|(_, on, kind)| *on == ordinal && matches!(kind, Kind::Capture)) {
        let why = "this waits for the whole device, which would break an open capture; call it after the capture";
        return Err(Error::new(ErrorKind::Capture, call, why));
    }
    state.draining.push(ordinal);
    drop(state);

    let result = drain();

    let mut state = lock(&STATE);
    if let Some(at) = state.draining.iter().position(|&on| on == ordinal) {
        state.draining.swap_remove(at);
    }
    CHANGED.notify_all();
    result
}
