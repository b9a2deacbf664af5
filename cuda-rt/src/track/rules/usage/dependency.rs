//! Work that has to end before a use of a resource, or before its release.

use std::sync::Arc;

use crate::track::rules::grant::{FINAL, Progress, Stamp};

/// Work on another stream that must end first. `T` is a timeline.
#[derive(Debug)]
pub(crate) struct Dependency<T> {
    pub(crate) timeline: Arc<T>,
    pub(crate) stamp: Stamp,
    /// Foreign work may use the resource too, so all that the stream has queued by now must end.
    pub(crate) to_tail: bool,
}

impl<T: AsRef<Progress>> Dependency<T> {
    /// Whether the host has seen the work end.
    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        is_over(progress(&self.timeline), self.stamp, self.to_tail)
    }
}

/// A stream's tail moves on, so work that lasts to the tail is over only when the stream is.
#[inline]
pub(super) fn is_over(progress: &Progress, stamp: Stamp, to_tail: bool) -> bool {
    let end = if to_tail { FINAL } else { stamp };
    progress.completed() >= end
}

#[inline]
pub(super) fn progress<T: AsRef<Progress>>(timeline: &Arc<T>) -> &Progress {
    (**timeline).as_ref()
}

/// Leaves one dependency for each stream.
pub(super) fn merge<T: AsRef<Progress>>(dependencies: &mut Vec<Dependency<T>>) {
    dependencies.sort_unstable_by_key(|dependency| progress(&dependency.timeline).id);
    dependencies.dedup_by(|next, kept| {
        let is_same_stream = Arc::ptr_eq(&next.timeline, &kept.timeline);
        if is_same_stream {
            kept.stamp = kept.stamp.max(next.stamp);
            kept.to_tail |= next.to_tail;
        }
        is_same_stream
    });
}

/// The work that a dropped resource must outlive.
pub(crate) enum LastUses<T> {
    /// Only this stream may still use the resource. Or no use is left, and this stream wrote it last.
    OneStream(Dependency<T>),
    /// Any other number of streams.
    Streams(Vec<Dependency<T>>),
}

impl<T> LastUses<T> {
    pub(crate) fn into_vec(self) -> Vec<Dependency<T>> {
        match self {
            Self::OneStream(last) => vec![last],
            Self::Streams(all) => all,
        }
    }
}
