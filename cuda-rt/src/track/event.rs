//! An event, with what may keep the device from reaching it.

use std::ops::Deref;

use cuda_sys::driver::CUevent;

use super::deferred::Owner;
use super::{PendingGates, Stamp};
use crate::base::error::Result;
use crate::driver::{Context, RawEvent};

#[derive(Debug)]
pub(crate) struct TrackedEvent {
    raw: RawEvent,
    /// The gates that must open before the device can reach it.
    gates: PendingGates,
    /// Unfinished work before the event may wait for the host or a peer.
    pub(super) may_be_held: bool,
    /// The stamp of the last such work on its stream, or 0.
    pub(super) last_wait: Stamp,
    /// Keeps another library's event alive.
    _owner: Option<Owner>,
}

impl TrackedEvent {
    pub(super) fn new(
        raw: RawEvent,
        gates: PendingGates,
        last_wait: Stamp,
        may_be_held: bool,
    ) -> Self {
        Self { raw, gates, may_be_held, last_wait, _owner: None }
    }

    /// # Safety
    /// `raw` is an event of `context` for as long as `owner` lives.
    pub(crate) unsafe fn adopt(context: &Context, raw: CUevent, owner: Owner) -> Self {
        // SAFETY: the caller's promise, and the result keeps `owner`.
        let raw = unsafe { RawEvent::adopt(context, raw) };
        let gates = PendingGates::default();
        Self { raw, gates, may_be_held: true, last_wait: 0, _owner: Some(owner) }
    }

    /// See [`RawEvent::forbid_reuse`].
    pub(crate) fn never_reused(mut self) -> Self {
        self.raw.forbid_reuse();
        self
    }

    pub(crate) fn gates(&self) -> &PendingGates {
        &self.gates
    }

    /// Blocks until the device gets here. That is refused behind a gate of this thread.
    pub(crate) fn wait(&self, call: &'static str) -> Result<()> {
        self.gates.check(call)?;
        self.raw.synchronize(call)
    }
}

impl Deref for TrackedEvent {
    type Target = RawEvent;

    fn deref(&self) -> &RawEvent {
        &self.raw
    }
}
