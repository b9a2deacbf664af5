//! A point in a stream: the CUDA event under everything that waits.

use cuda_sys::driver::{self as sys, CUevent, CUstream};

use super::{Context, Holds, Owner};
use crate::error::{Result, driver, finished};
use crate::process::Raw;

#[derive(Debug)]
pub(crate) struct Fence {
    context: Context,
    raw: Raw<CUevent>,
    source: Source,
    /// The gates that must open before this point is reached.
    holds: Holds,
}

#[derive(Debug)]
enum Source {
    Spare { timed: bool },
    Foreign { _owner: Owner },
}

impl Fence {
    /// # Safety
    /// `stream` is a live stream of `context`, which is current.
    pub(crate) unsafe fn record(
        context: &Context,
        stream: CUstream,
        timed: bool,
        holds: Holds,
    ) -> Result<Self> {
        let raw = context.take_event(timed)?;
        let fence = Self { context: context.clone(), raw, source: Source::Spare { timed }, holds };
        // SAFETY: the event is ours, and the caller vouches for the stream.
        unsafe { driver!(cuEventRecord(raw.get(), stream)) }?;
        Ok(fence)
    }

    /// # Safety
    /// `raw` is an event of `context` for as long as `owner` lives.
    pub(crate) unsafe fn adopt(context: &Context, raw: CUevent, owner: Owner) -> Self {
        let source = Source::Foreign { _owner: owner };
        Self { context: context.clone(), raw: Raw::new(raw), source, holds: Holds::default() }
    }

    pub(crate) fn raw(&self) -> CUevent {
        self.raw.get()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn holds(&self) -> &Holds {
        &self.holds
    }

    pub(crate) fn is_untimed(&self) -> bool {
        matches!(self.source, Source::Spare { timed: false })
    }

    pub(crate) fn query(&self, call: &'static str) -> Result<bool> {
        let _current = self.context.enter(call)?;
        // SAFETY: the event lives as long as `self`.
        finished("cuEventQuery", unsafe { sys::cuEventQuery(self.raw()) })
    }

    /// Whether the device will touch nothing more before this point. A dead context runs nothing.
    pub(crate) fn is_over(&self) -> bool {
        self.query("drop").unwrap_or_else(|error| error.is_fatal())
    }

    pub(crate) fn wait(&self, call: &'static str) -> Result<()> {
        let _current = self.context.enter(call)?;
        self.holds.check(call)?;
        // SAFETY: the event lives as long as `self`.
        unsafe { driver!(cuEventSynchronize(self.raw())) }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Source::Spare { timed } = self.source {
            self.context.return_event(self.raw, timed);
        }
    }
}
