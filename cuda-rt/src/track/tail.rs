//! Waiting for streams' work, while some of it may wait for the host.

use std::time::{Duration, Instant};

use super::{FINAL, Position, Queue, Stamp, live_queues};
use crate::base::error::{ErrorKind, Result};
use crate::driver::Context;

impl Queue {
    /// Whether our work on the stream has ended, or never will after a fault. False where the driver may not be asked.
    pub(crate) fn is_idle(&self) -> bool {
        if self.timeline().queue().is_none() {
            return self.timeline().has_reached(FINAL);
        }
        // A stream that is bound to another thread is exposed, so only its checkpoints are queried.
        let guard = if self.thread.is_another() {
            self.try_lock("drop", Duration::ZERO).ok().flatten()
        } else {
            self.try_lock_for_cleanup()
        };
        let Some(guard) = guard else { return false };
        let timeline = self.timeline();
        let last_work = guard.last_work();
        if timeline.progress().completed() >= last_work {
            return true;
        }
        if !timeline.is_exposed() {
            return guard.is_idle("drop").unwrap_or_else(|error| error.is_fatal());
        }
        // Another library may begin to capture the stream at any moment, and a query would break that.
        drop(guard);
        timeline.last_checkpoint() >= last_work && timeline.has_reached(last_work)
    }

    /// The end of the stream's work, at which there is a checkpoint. Of a stream that clean-up may
    /// not disturb, it is the last checkpoint that there is.
    pub(crate) fn tail(&self, call: &'static str) -> Result<Position> {
        let timeline = self.timeline().clone();
        if let Some(mut guard) = self.try_lock_for_cleanup() {
            guard.stamp_tail();
            match guard.checkpoint(call) {
                Ok(end) => return Ok(end.position),
                // Another library has just begun to capture the stream.
                Err(error) if error.kind() == ErrorKind::Capture => {}
                Err(error) => return Err(error),
            }
        }
        let is_dropped = timeline.queue().is_none();
        let stamp = if is_dropped { FINAL } else { timeline.last_checkpoint() };
        Ok(Position { timeline, stamp })
    }
}

/// How far each of a context's streams will get without waiting for the host or a peer.
pub(crate) fn ends_of_own_work(context: &Context, call: &'static str) -> Vec<Position> {
    let mut ends = Vec::new();
    for queue in live_queues(Some(context.ordinal())) {
        if let Ok(tail) = queue.tail(call) {
            let stamp = tail.stamp.min(tail.timeline.next_hold().before);
            ends.push(Position { stamp, ..tail });
        }
    }
    ends
}

/// Waits for as much of the work up to `ends` as it can: until `deadline` for ordinary work, and for
/// `patience` at each gate, signal wait or callback.
pub(crate) fn wait_past_holds(
    call: &'static str,
    mut ends: Vec<Position>,
    deadline: Instant,
    patience: Duration,
) {
    // Waits for the work up to `stamp`, and says whether to go on waiting for `end`.
    let advance = |end: &Position, stamp: Stamp, until: Instant| {
        let step = Position { stamp: stamp.min(end.stamp), ..end.clone() };
        let is_reached = step.poll(call, |_| Instant::now() > until).unwrap_or(false);
        is_reached && !end.is_known_reached()
    };
    while !ends.is_empty() {
        ends.retain(|end| advance(end, end.timeline.next_hold().before, deadline));
        let end_of_patience = deadline.min(Instant::now() + patience);
        ends.retain(|end| advance(end, end.timeline.next_hold().after, end_of_patience));
    }
}
