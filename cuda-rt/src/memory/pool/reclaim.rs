//! Giving memory back when it runs out.

use std::time::{Duration, Instant};

use crate::cleanup::blocker::{self, Scope};
use crate::cleanup::deferred::{self, Collect};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::wait_past_holds;

const CALL: &str = "MemoryPool::trim";
/// Beside a blocker, how long to wait for work that is not known to wait for the host. It still may,
/// if it shares a hardware queue with such work.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to wait for a callback, a signal or another thread's gate, which may never pass.
const PATIENCE_WHEN_HELD: Duration = Duration::from_millis(200);

/// Whether [`reclaim`] waits while there is a blocker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    None,
    Limited,
}

/// Runs `allocate`, and if memory runs out, once more after giving back all that can be. `bytes` is
/// for the error, and 0 if only the driver knows.
#[inline]
pub(crate) fn with_reclaim<T>(
    device: &Device,
    bytes: usize,
    mut allocate: impl FnMut() -> Result<T>,
) -> Result<T> {
    match allocate() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => give_back(device)?,
        result => return result,
    }
    allocate().map_err(|error| explain(error, device, bytes))
}

/// Gives back all that can be, after a call has run out of memory. No lock may be held.
#[cold]
pub(crate) fn give_back(device: &Device) -> Result<()> {
    reclaim(device, Patience::Limited)
}

#[cold]
fn explain(error: Error, device: &Device, bytes: usize) -> Error {
    let memory = device.memory().ok().filter(|_| error.kind() == ErrorKind::OutOfMemory);
    let Some((free, total)) = memory.map(|it| (it.free, it.total)) else { return error };
    match bytes {
        0 => error.with_detail(format_args!("{free} of {total} bytes are free")),
        _ => {
            error.with_detail(format_args!("asked for {bytes} bytes, with {free} of {total} free"))
        }
    }
}

/// Gives back all that is freed, waiting for queued frees.
///
/// It waits for our own streams, since a wait for the whole device would break a foreign capture.
#[cold]
pub(super) fn reclaim(device: &Device, patience: Patience) -> Result<()> {
    let (pool, deadline) = (device.open_pool()?, Instant::now() + PATIENCE);
    // A deferred job frees into the cache, whose segment is then freed on a stream.
    for held_patience in [PATIENCE_WHEN_HELD, Duration::ZERO, Duration::ZERO] {
        pool.shrink_cache(0);
        let queues = device.context().streams().all();
        let tails: Vec<_> = queues.iter().map(|queue| queue.tail(CALL)).collect::<Result<_>>()?;
        // A blocker that is raised from now on stands behind these.
        if blocker::is_clear(Scope::Device(device.ordinal())) {
            tails.iter().try_for_each(|tail| tail.wait(CALL))?;
        } else if patience == Patience::Limited {
            wait_past_holds(CALL, tails, deadline, held_patience);
        }
        deferred::collect(Collect::All);
    }
    let _current = device.context().enter(CALL)?;
    pool.trim_to(0)
}
