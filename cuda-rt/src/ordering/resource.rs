//! Something that device work uses: an allocation, a signal, a module or an executable graph.
//!
//! The ledger's verdicts are copied to atomics, so that a warm use takes no lock but its stream's.
//! Invariant: a stream loses a right in two steps. The atomics are cleared, and then a turn on that
//! stream records the fence. A use that saw the old verdict did so during an earlier turn, so the
//! fence follows it.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cuda_sys::driver::CUdeviceptr;

use super::ledger::{self, Access};
use super::release::release;
use crate::device::{Device, Fence};
use crate::error::Result;
use crate::process::lock;
use crate::stream::{Queue, SLOTS, Turn};

pub(crate) type Ledger = ledger::Ledger<Arc<Queue>, Arc<Fence>>;
pub(crate) type Holder = ledger::Holder<Arc<Queue>, Arc<Fence>>;

/// Frees an address and size of a device's pool, during a turn on the stream given.
pub(crate) type Free = fn(&Device, &Arc<Queue>, &mut Turn<'_>, CUdeviceptr, usize);

/// How a resource is given back after its last use.
#[derive(Debug, Default)]
pub(crate) enum Backing {
    #[default]
    Nothing,
    /// Freed in the order of its home stream.
    Pooled { address: CUdeviceptr, bytes: usize, free: Free },
    /// Dropped when the host has seen its last use end. A `Device` in it stays open until then.
    Owned { _value: Box<dyn Any + Send + Sync> },
}

#[derive(Debug)]
pub(crate) struct Resource {
    /// The id of the home stream, doubled, plus 1 if it may write. 0 if no stream has such a right.
    home: AtomicU64,
    /// A bit for the slot of each stream that may read.
    readers: [AtomicU64; SLOTS / 64],
    state: Mutex<State>,
    backing: Backing,
    /// Kernels write it without saying so, as they do a module's globals.
    pub(crate) has_hidden_writes: bool,
    pub(crate) device: Device,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) ledger: Ledger,
    /// The host is using the memory, so the device may not.
    pub(crate) mapped: bool,
}

impl Resource {
    /// `home` is the stream in whose order it was made, if any.
    #[inline]
    pub(crate) fn new(device: &Device, home: Option<&Arc<Queue>>, backing: Backing) -> Self {
        let ledger = home.cloned().map_or_else(Ledger::default, Ledger::at_home);
        Self {
            home: AtomicU64::new(home.map_or(0, |home| home.id() * 2 + 1)),
            readers: Default::default(),
            state: Mutex::new(State { ledger, mapped: false }),
            backing,
            has_hidden_writes: false,
            device: device.clone(),
        }
    }

    pub(crate) fn owning(device: &Device, value: impl Any + Send + Sync) -> Self {
        Self::new(device, None, Backing::Owned { _value: Box::new(value) })
    }

    /// Whether a use needs no ordering. The answer holds for the rest of a turn on `queue`.
    #[inline]
    pub(crate) fn allows(&self, queue: &Queue, access: Access) -> bool {
        let home = self.home.load(Acquire);
        match access {
            Access::Write => home == queue.id() * 2 + 1,
            Access::Read => {
                home / 2 == queue.id()
                    || queue.slot().is_some_and(|slot| {
                        self.readers[slot / 64].load(Acquire) >> (slot % 64) & 1 == 1
                    })
            }
        }
    }

    /// Locks the ledger, and takes away every stream's rights until [`Self::publish`].
    pub(crate) fn revoke(&self) -> MutexGuard<'_, State> {
        let state = lock(&self.state);
        self.home.store(0, Release);
        self.readers.iter().for_each(|word| word.store(0, Release));
        state
    }

    pub(super) fn publish(&self, state: &State) {
        if state.mapped {
            return;
        }
        let unmarked = |holder: &&Holder| holder.mark.is_none();
        let readers = state.ledger.readers();
        if let Some(home) = state.ledger.home().filter(unmarked) {
            self.home.store(home.stream.id() * 2 + u64::from(readers.is_empty()), Release);
        }
        for slot in readers.iter().filter(unmarked).filter_map(|reader| reader.stream.slot()) {
            self.readers[slot / 64].fetch_or(1 << (slot % 64), Release);
        }
    }
}

/// A fence behind a holder's uses.
pub(crate) fn fence(holder: &Holder, call: &'static str) -> Result<Arc<Fence>> {
    holder.mark.clone().map_or_else(
        || {
            let _current = holder.stream.context().enter(call)?;
            holder.stream.any_turn().tail()
        },
        Ok,
    )
}

impl Drop for Resource {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        release(&self.device, std::mem::take(&mut state.ledger), std::mem::take(&mut self.backing));
    }
}
