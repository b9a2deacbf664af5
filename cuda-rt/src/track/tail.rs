//! Waiting for streams' work, while some of it may wait for the host.

use std::time::{Duration, Instant};

use super::{FINAL, Position, Queue, live_queues};
use crate::base::error::{ErrorKind, Result};
use crate::driver::Context;

impl Queue {
    /// Whether our work on the stream has ended, or never will after a fault. False where it cannot be asked.
    pub(crate) fn is_idle(&self) -> bool {
        if self.timeline().queue().is_none() {
            return self.timeline().has_reached(FINAL);
        }
        let Some(guard) = self.try_lock_for_cleanup() else { return false };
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
        let recorded = self.try_lock_for_cleanup().map(|mut guard| {
            guard.stamp_tail();
            guard.checkpoint(call)
        });
        let stamp = match recorded {
            Some(Ok(end)) => end.position.stamp,
            // Unless another library has just begun to capture the stream.
            Some(Err(error)) if error.kind() != ErrorKind::Capture => return Err(error),
            _ if timeline.queue().is_none() => FINAL,
            _ => timeline.last_checkpoint(),
        };
        Ok(Position { timeline, stamp })
    }
}

/// How far each of a context's streams will get without waiting for the host or a peer.
pub(crate) fn ends_of_own_work(context: &Context, call: &'static str) -> Vec<Position> {
    let mut ends = Vec::new();
    for queue in live_queues(Some(context.ordinal())) {
        if let Ok(tail) = queue.tail(call) {
            let [before_hold, _] = tail.timeline.next_hold();
            ends.push(Position { stamp: tail.stamp.min(before_hold), ..tail });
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
    while !ends.is_empty() {
        for is_held in [false, true] {
            let until = if is_held { deadline.min(Instant::now() + patience) } else { deadline };
            ends.retain(|end| {
                let stamp = end.timeline.next_hold()[usize::from(is_held)].min(end.stamp);
                let reached =
                    Position { stamp, ..end.clone() }.poll(call, |_| Instant::now() > until);
                reached.unwrap_or(false) && !end.is_known_reached()
            });
        }
    }
}
