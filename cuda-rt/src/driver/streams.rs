//! Making the driver's streams, and keeping spare ones.
//!
//! Making a stream may wait for the whole device, which never ends behind a gate. So a program
//! that holds streams keeps some spare ones, and takes those first.

use std::ops::RangeInclusive;
use std::ptr::null_mut;

use cuda_sys::driver::{CUgreenCtx, CUstream, CUstream_flags};
use rustc_hash::FxHashMap;

use crate::base::error::{Result, driver};
use crate::base::process::Raw;
use crate::base::sync::{Mutex, Rank, Turn};

/// How many spare streams have the default priority.
const SPARES: usize = 16;
/// How many have each other priority.
const URGENT_SPARES: usize = 2;

/// Where the streams of a primary context, or of one partition, come from.
///
/// The primary context must be current for each method that calls the driver.
#[derive(Debug)]
pub(crate) struct StreamSource {
    /// `None` for the primary context.
    green: Option<Raw<CUgreenCtx>>,
    /// CUDA lets one thread at a time use a green context.
    pub(super) green_turn: Turn,
    /// Idle streams, by their priority.
    spares: Mutex<FxHashMap<i32, Vec<Raw<CUstream>>>>,
}

fn most_spares(priority: i32) -> usize {
    if priority == 0 { SPARES } else { URGENT_SPARES }
}

impl StreamSource {
    pub(super) fn new(green: Option<Raw<CUgreenCtx>>) -> Self {
        Self {
            green,
            green_turn: Turn::new(),
            spares: Mutex::new(Rank::Leaf, FxHashMap::default()),
        }
    }

    /// A new stream. This may wait for the whole device.
    pub(crate) fn create(&self, priority: i32) -> Result<Raw<CUstream>> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0 as _;
        let mut stream = null_mut();
        if let Some(green) = self.green {
            let _turn = self.green_turn.take();
            // SAFETY: the green context outlives its source, and `stream` is writable.
            unsafe { driver!(cuGreenCtxStreamCreate(&mut stream, green.get(), flags, priority)) }?;
        } else {
            // SAFETY: `stream` is writable.
            unsafe { driver!(cuStreamCreateWithPriority(&mut stream, flags, priority)) }?;
        }
        Ok(Raw::new(stream))
    }

    pub(crate) fn take_spare(&self, priority: i32) -> Option<Raw<CUstream>> {
        self.spares.lock().get_mut(&priority)?.pop()
    }

    /// Keeps a stream as a spare one. False if there are enough.
    ///
    /// # Safety
    /// The stream is from this source and has this priority. Its work has ended, and nothing else
    /// will use it.
    pub(crate) unsafe fn try_keep(&self, stream: Raw<CUstream>, priority: i32) -> bool {
        let mut spares = self.spares.lock();
        let of_priority = spares.entry(priority).or_default();
        let has_room = of_priority.len() < most_spares(priority);
        if has_room {
            of_priority.push(stream);
        }
        has_room
    }

    /// Makes the spare streams that are missing. This may wait for the whole device.
    pub(super) fn fill(&self, priorities: RangeInclusive<i32>) -> Result<()> {
        for priority in priorities {
            let present = self.spares.lock().get(&priority).map_or(0, Vec::len);
            for _ in present..most_spares(priority) {
                let stream = self.create(priority)?;
                self.spares.lock().entry(priority).or_default().push(stream);
            }
        }
        Ok(())
    }

    pub(super) fn destroy_spares(&self) {
        let spares = std::mem::take(&mut *self.spares.lock());
        for stream in spares.into_values().flatten() {
            // SAFETY: nothing else refers to a spare stream.
            let _ = unsafe { driver!(cuStreamDestroy_v2(stream.get())) };
        }
    }
}
