//! The shared part of a stream, which buffers keep alive.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use cuda_sys::driver::CUstream;

use super::turn::State;
use crate::device::{Context, Device, Fence, Holds, Owner, chores};
use crate::error::{Result, driver};
use crate::process::{self, Raw, lock};

/// This many streams at a time have a slot, which lets them read shared buffers with no lock.
pub(crate) const SLOTS: usize = 256;
static SLOT_TAKEN: Mutex<[bool; SLOTS]> = Mutex::new([false; SLOTS]);

#[derive(Debug)]
pub(crate) struct Queue {
    device: Device,
    raw: Raw<CUstream>,
    id: u64,
    slot: Option<usize>,
    /// How many `Stream`s there are. With none, no more work can come.
    handles: AtomicUsize,
    pub(super) state: Mutex<State>,
    /// `None` if the stream is ours to destroy.
    owner: Option<Owner>,
}

impl Queue {
    /// # Safety
    /// `raw` is a stream of `device` that `owner` keeps alive, or with no owner, ours to destroy.
    pub(crate) unsafe fn new(device: &Device, raw: CUstream, owner: Option<Owner>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let slot = lock(&SLOT_TAKEN).iter_mut().position(|taken| !std::mem::replace(taken, true));
        Arc::new(Self {
            device: device.clone(),
            raw: Raw::new(raw),
            id: NEXT_ID.fetch_add(1, Relaxed),
            slot,
            handles: AtomicUsize::new(0),
            state: Mutex::default(),
            owner,
        })
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        self.device.context()
    }

    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.raw.get()
    }

    /// Never 0, and never reused.
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[inline]
    pub(crate) fn slot(&self) -> Option<usize> {
        self.slot
    }

    pub(super) fn add_handle(&self) {
        self.handles.fetch_add(1, Relaxed);
    }

    /// True for the last one.
    pub(super) fn remove_handle(&self) -> bool {
        self.handles.fetch_sub(1, Relaxed) == 1
    }

    /// Whether the stream will never run anything again.
    pub(crate) fn is_spent(&self) -> bool {
        self.handles.load(Relaxed) == 0
            && self.context().enter("Stream").is_ok_and(|_current| {
                self.prompt_turn()
                    .is_some_and(|turn| !turn.is_captured() && turn.is_idle().unwrap_or(false))
            })
    }

    pub(crate) fn synchronize(&self, call: &'static str) -> Result<()> {
        let _current = self.context().enter(call)?;
        super::capture::refuse(call, "wait after a replay instead")?;
        let turn = self.turn(call)?;
        turn.holds().check(call)?;
        turn.into_borrow().synchronize()
    }
}

impl PartialEq for Queue {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Queue {}

impl Drop for Queue {
    fn drop(&mut self) {
        let state = std::mem::take(self.state.get_mut().unwrap_or_else(PoisonError::into_inner));
        if process::forked() {
            return std::mem::forget((self.owner.take(), state));
        }
        if let Some(slot) = self.slot {
            lock(&SLOT_TAKEN)[slot] = false;
        }
        retire(self.context().clone(), self.raw, self.owner.take(), state);
    }
}

/// Lets go of a stream once its work has ended.
fn retire(context: Context, raw: Raw<CUstream>, owner: Option<Owner>, mut state: State) {
    // SAFETY: the stream is alive until the chore below, and its context is current. A capture
    // would have kept the queue alive.
    let tail = context.enter("drop").and_then(|_current| unsafe {
        state.spares.free_all(raw.get());
        Fence::record(&context, raw.get(), false, Holds::default())
    });
    let fences = match tail {
        Ok(tail) => vec![Arc::new(tail)],
        Err(error) if error.is_fatal() => Vec::new(),
        Err(_) => return chores::retry(move || retire(context, raw, owner, state)),
    };
    chores::after(fences, move || {
        if owner.is_none() {
            // SAFETY: the stream is ours, and this was its last use.
            context.destroy(move || unsafe { driver!(cuStreamDestroy_v2(raw.get())) });
        }
        drop((owner, state));
    });
}
