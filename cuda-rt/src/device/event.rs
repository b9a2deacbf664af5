//! The driver's events, which checkpoints and the public `Event` are made of.

use cuda_sys::driver::{self as sys, CUevent, CUstream};

use super::Context;
use crate::cleanup::Owner;
use crate::error::{Result, driver, finished};
use crate::process::Raw;
use crate::stream::PendingGates;
use crate::sync;

/// An event that has been recorded.
#[derive(Debug)]
pub(crate) struct RawEvent {
    context: Context,
    raw: Raw<CUevent>,
    origin: Origin,
    /// The gates that must open before the device can reach it.
    gates: PendingGates,
    /// Work before it may wait for the host or a peer.
    pub(crate) may_be_held: bool,
    /// The stamp of the last such work on its stream, or 0.
    pub(crate) last_wait: u64,
}

#[derive(Debug)]
enum Origin {
    /// From the context's pool, to which it returns.
    Pooled {
        is_timed: bool,
    },
    /// From the pool, but recorded in a capture whose end we cannot see. It is never reused.
    Spent,
    Adopted {
        _owner: Owner,
    },
}

impl RawEvent {
    /// # Safety
    /// `stream` is a live stream of `context`, which is current.
    pub(crate) unsafe fn record(
        context: &Context,
        stream: CUstream,
        is_timed: bool,
        gates: PendingGates,
    ) -> Result<Self> {
        let raw = context.take_event(is_timed)?;
        let origin = Origin::Pooled { is_timed };
        let event =
            Self { context: context.clone(), raw, origin, gates, may_be_held: false, last_wait: 0 };
        // SAFETY: the event is ours, and the caller vouches for the stream.
        unsafe { driver!(cuEventRecord(raw.get(), stream)) }?;
        Ok(event)
    }

    /// # Safety
    /// `raw` is an event of `context` for as long as `owner` lives.
    pub(crate) unsafe fn adopt(context: &Context, raw: CUevent, owner: Owner) -> Self {
        let (origin, gates) = (Origin::Adopted { _owner: owner }, PendingGates::default());
        Self {
            context: context.clone(),
            raw: Raw::new(raw),
            origin,
            gates,
            may_be_held: true,
            last_wait: 0,
        }
    }

    /// Has an event of ours destroyed at its drop, instead of reused.
    pub(crate) fn never_reused(mut self) -> Self {
        self.origin = Origin::Spent;
        self
    }

    pub(crate) fn raw(&self) -> CUevent {
        self.raw.get()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn gates(&self) -> &PendingGates {
        &self.gates
    }

    pub(crate) fn is_untimed(&self) -> bool {
        matches!(self.origin, Origin::Pooled { is_timed: false })
    }

    pub(crate) fn query(&self, call: &'static str) -> Result<bool> {
        let _current = self.context.enter(call)?;
        crate::process::guarded!(Driver, "cuEventQuery", {
            // SAFETY: the event lives as long as `self`.
            finished("cuEventQuery", unsafe { sys::cuEventQuery(self.raw()) })
        })
    }

    pub(crate) fn wait(&self, call: &'static str) -> Result<()> {
        sync::assert_unlocked();
        let _current = self.context.enter(call)?;
        self.gates.check(call)?;
        // SAFETY: the event lives as long as `self`.
        unsafe { driver!(cuEventSynchronize(self.raw())) }
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        let raw = self.raw;
        match self.origin {
            Origin::Pooled { is_timed } => self.context.return_event(raw, is_timed),
            Origin::Spent => {
                // SAFETY: the event is ours, and this is its last use.
                self.context.destroy(move || unsafe { driver!(cuEventDestroy_v2(raw.get())) })
            }
            Origin::Adopted { .. } => {}
        }
    }
}
