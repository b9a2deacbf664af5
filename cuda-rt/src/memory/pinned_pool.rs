//! Pinned pages that are kept for reuse, since pinning is slow and unpinning waits for the device.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::Pages;
use crate::base::error::{ErrorKind, Result};
use crate::base::process;
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Local};
use crate::track::blocker::{self, Scope};
use crate::track::deferred::{self, Collect, When, defer};

/// The most unused memory that a device keeps.
const RETAINED: usize = 256 << 20;

#[derive(Debug)]
pub(crate) struct PinnedPool(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// Oldest first.
    unused: VecDeque<Pages>,
    bytes: usize,
    /// `bytes` is over the limit, and a deferred job will free the surplus. Until then it is reused.
    is_trim_pending: bool,
}

impl Local for Arc<PinnedPool> {
    fn new(_: &Device) -> Result<Self> {
        Ok(Arc::new(PinnedPool(Mutex::new(Rank::Leaf, State::default()))))
    }
}

impl PinnedPool {
    pub(crate) fn of(device: &Device) -> Result<&Arc<Self>> {
        device.local()
    }

    /// At least `bytes` of pinned memory, and whether it is new and so zeroed.
    pub(crate) fn take(
        &self,
        device: &Device,
        call: &'static str,
        bytes: usize,
    ) -> Result<(Pages, bool)> {
        let reused = self.reuse(bytes).or_else(|| {
            deferred::collect(Collect::NonBlocking);
            self.reuse(bytes)
        });
        if let Some(pages) = reused {
            return Ok((pages, false));
        }
        let pages = match Pages::new(device.context(), call, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.unpin_unused();
                Pages::new(device.context(), call, bytes)
            }
            pages => pages,
        };
        Ok((pages?, true))
    }

    /// Unpins all that can be, after pinning has run out of memory. No lock may be held.
    pub(crate) fn unpin_unused(&self) {
        // Dropped buffers whose work has ended come back to the pool first.
        deferred::collect(Collect::NonBlocking);
        self.shrink_to(0);
        deferred::collect(Collect::All);
    }

    /// Pages of the right size. While there is a surplus, larger ones do too.
    fn reuse(&self, bytes: usize) -> Option<Pages> {
        let (mut state, size) = (self.0.lock(), Pages::size_for(bytes));
        let mut at = state.unused.iter().rposition(|pages| pages.size() == size);
        if at.is_none() && state.bytes > RETAINED {
            let sizes = state.unused.iter().map(Pages::size).enumerate();
            at = sizes
                .filter(|&(_, other)| other > size)
                .min_by_key(|&(_, other)| other)
                .map(|(at, _)| at);
        }
        let pages = state.unused.remove(at?)?;
        state.bytes -= pages.size();
        Some(pages)
    }

    fn give_back(self: Arc<Self>, pages: Pages) {
        let mut state = self.0.lock();
        state.bytes += pages.size();
        // What can never be kept is the first to go.
        if pages.size() > RETAINED {
            state.unused.push_front(pages)
        } else {
            state.unused.push_back(pages)
        }
        let has_surplus = state.bytes > RETAINED;
        drop(state);
        if has_surplus && process::may_call() && blocker::is_clear(Scope::Frees) {
            self.shrink_to(RETAINED);
        } else if has_surplus && !std::mem::replace(&mut self.0.lock().is_trim_pending, true) {
            let pool = Arc::downgrade(&self);
            defer(When::DeviceIdle { bytes: 0 }, move || {
                if let Some(pool) = pool.upgrade() {
                    pool.0.lock().is_trim_pending = false;
                    pool.shrink_to(RETAINED);
                }
            });
        }
    }

    fn shrink_to(&self, bytes: usize) {
        // Dropped after the lock, since that waits for the device.
        let mut surplus = Vec::new();
        let mut state = self.0.lock();
        while state.bytes > bytes
            && let Some(oldest) = state.unused.pop_front()
        {
            state.bytes -= oldest.size();
            surplus.push(oldest);
        }
    }
}

/// Pages that go back to their pool when dropped.
#[derive(Debug)]
pub(crate) struct PooledPages {
    /// `None` only during the drop.
    pages: Option<Pages>,
    pool: Weak<PinnedPool>,
}

impl PooledPages {
    /// Also says whether the pages are new, and so zeroed.
    pub(super) fn new(device: &Device, call: &'static str, bytes: usize) -> Result<(Self, bool)> {
        process::check(call)?;
        let pool = PinnedPool::of(device)?;
        let (pages, is_new) = pool.take(device, call, bytes)?;
        Ok((Self { pages: Some(pages), pool: Arc::downgrade(pool) }, is_new))
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.pages.as_ref().map_or(std::ptr::null_mut(), Pages::start)
    }
}

impl Drop for PooledPages {
    fn drop(&mut self) {
        if let Some((pool, pages)) = self.pool.upgrade().zip(self.pages.take())
            && !process::forked()
        {
            pool.give_back(pages);
        }
    }
}
