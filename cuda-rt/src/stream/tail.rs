//! How far a stream's work can be waited for, while some of it may wait for the host.

use super::{Position, Queue};
use crate::error::{ErrorKind, Result};
use crate::track::{FINAL, Stamp};

/// The end of a stream's work, and two earlier stamps. There is a checkpoint at or after each.
pub(crate) struct Tail {
    pub(crate) end: Position,
    /// No work up to here waits for the host or a peer.
    pub(crate) before_waits: Stamp,
    /// Nor does any after this.
    pub(crate) last_wait: Stamp,
}

impl Queue {
    /// Of a stream that clean-up may not disturb, this covers the work up to its last checkpoint.
    pub(crate) fn tail(&self, call: &'static str) -> Result<Tail> {
        let timeline = self.timeline().clone();
        let recorded = self.try_lock_for_cleanup().map(|mut guard| {
            guard.stamp_tail();
            guard.checkpoint(call).map(|end| (end.position.stamp, guard.last_wait()))
        });
        let (stamp, last_wait) = match recorded {
            Some(Ok(recorded)) => recorded,
            // Unless another library has just begun to capture the stream.
            Some(Err(error)) if error.kind() != ErrorKind::Capture => return Err(error),
            _ if timeline.queue().is_none() => (FINAL, FINAL),
            _ => (timeline.last_checkpoint(|_| true), FINAL),
        };
        let before_waits = timeline.last_checkpoint(|event| !event.may_be_held).min(stamp);
        Ok(Tail {
            end: Position { timeline, stamp },
            before_waits,
            last_wait: last_wait.min(stamp),
        })
    }
}
