//! Waiting for streams' work, while some of it may wait for the host.

use std::time::{Duration, Instant};

use super::{Position, Queue};
use crate::error::{ErrorKind, Result};
use crate::track::FINAL;

impl Queue {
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
