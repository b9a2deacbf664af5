//! Making streams without blocking behind a gate.
//!
//! The driver keeps streams in a table. When that is full, at about every 43rd, it waits for the
//! whole device before it grows the table. Executable graphs take slots in it too, one for each
//! branch. So we keep some unused streams, and while a device-wide wait might never end, destroy
//! one of those for each slot that we need.

use std::ptr::null_mut;

use cuda_sys::driver::{CUstream, CUstream_flags};

use super::Context;
use crate::cleanup::blocker::{self, Kind, Scope, SyncBlocker, SyncPermit};
use crate::error::{ErrorKind, Result, driver};
use crate::process::Raw;
use crate::sync::{Mutex, Rank};

/// Each takes 0.55 MiB of the device.
const RESERVED_STREAMS: usize = 64;
/// So many are kept for threads that have made a closed gate. Those cannot wait for the blockers to
/// go: the gate may belong to a task that needs the thread. The rest are still more than the table
/// grows by at a time.
const FOR_GATE_MAKERS: usize = 16;

#[derive(Debug)]
pub(super) struct StreamReserve(Mutex<State>);

#[derive(Debug)]
struct State {
    streams: Vec<Raw<CUstream>>,
    /// Counts the calls that took slots without destroying a reserved stream for each.
    generation: u64,
}

/// The slots that a stream or an executable graph has, for [`Context::release_slots`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    /// A graph's is an upper bound. What it did not use stays free while the generation lasts.
    count: usize,
    generation: Option<u64>,
}

/// The context must be current, and there must be a slot.
pub(crate) fn create_stream(priority: i32) -> Result<Raw<CUstream>> {
    let (mut raw, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING.0 as _);
    // SAFETY: `raw` is writable.
    unsafe { driver!(cuStreamCreateWithPriority(&mut raw, flags, priority)) }?;
    Ok(Raw::new(raw))
}

fn destroy_unused(streams: Vec<Raw<CUstream>>) {
    for stream in streams {
        // SAFETY: it is ours, and was never used.
        let _ = unsafe { driver!(cuStreamDestroy_v2(stream.get())) };
    }
}

impl StreamReserve {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, State { streams: Vec::new(), generation: 0 }))
    }

    /// Adds up to `most` streams. The context must be current.
    fn refill(&self, most: usize) {
        let missing = RESERVED_STREAMS.saturating_sub(self.0.lock().streams.len());
        for stream in (0..missing.min(most)).map_while(|_| create_stream(0).ok()) {
            self.0.lock().streams.push(stream);
        }
    }

    /// Frees `count` slots, if there are enough streams. The context must be current.
    fn draw(&self, count: usize) -> Option<Slots> {
        let least = if blocker::has_closed_gate() { 0 } else { FOR_GATE_MAKERS };
        let mut state = self.0.lock();
        let kept = state.streams.len().checked_sub(count).filter(|&kept| kept >= least)?;
        let (drawn, generation) = (state.streams.split_off(kept), Some(state.generation));
        drop(state);
        destroy_unused(drawn);
        Some(Slots { count, generation })
    }

    /// The context must be current.
    pub(super) fn clear(&mut self) {
        destroy_unused(std::mem::take(&mut self.0.get_mut().streams));
    }
}

impl Context {
    /// Runs `create`, which takes at most `count` slots, with the context current.
    ///
    /// If the reserve is too small, this waits until no work waits for the host, and is refused
    /// behind a gate of this thread.
    pub(crate) fn with_slots<T>(
        &self,
        call: &'static str,
        count: usize,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Slots)> {
        let (_current, ordinal, reserve) = (self.enter(call)?, self.ordinal(), self.reserve());
        let permit = SyncPermit::try_new(Scope::Device(ordinal));
        if permit.is_none() {
            let _blocker = SyncBlocker::raise(ordinal, call, Kind::Reserve)?;
            if let Some(slots) = reserve.draw(count) {
                return create().map(|made| (made, slots)).inspect_err(|_| reserve.refill(count));
            }
        }
        let grow = || {
            reserve.0.lock().generation += 1;
            let made = create()?;
            if let Some(_permit) = SyncPermit::try_new(Scope::Device(ordinal)) {
                reserve.refill(RESERVED_STREAMS);
            }
            Ok((made, Slots { count, generation: None }))
        };
        if permit.is_some() {
            return grow();
        }
        blocker::with_device_stalled(ordinal, call, grow).map_err(|error| match error.kind() {
            ErrorKind::WouldDeadlock => error.with_detail(format_args!(
                "about {RESERVED_STREAMS} streams and graph branches can be made while a stream is held"
            )),
            _ => error,
        })
    }

    /// Runs `destroy`, which frees `slots`, as [`Context::destroy`] does. The reserve takes them.
    pub(crate) fn release_slots(
        &self,
        slots: Slots,
        destroy: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let context = self.clone();
        self.destroy(move || {
            let reserve = context.reserve();
            // Without a blocker, a thread with a permit could take the slots before we do.
            let is_short = reserve.0.lock().streams.len() < RESERVED_STREAMS;
            let blocker =
                is_short.then(|| SyncBlocker::try_raise(context.ordinal(), Kind::Reserve));
            destroy()?;
            if let Some(Some(_blocker)) = blocker {
                let is_exact = slots.generation == Some(reserve.0.lock().generation);
                reserve.refill(if is_exact { slots.count } else { slots.count.min(1) });
            }
            Ok(())
        });
    }
}
