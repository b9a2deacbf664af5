//! The interleavings of the revoke protocol and of the deferred queues, under loom.
//!
//! These are `cuda-rt`'s own source files, built on loom's locks and atomics instead of its `sync`.
#![allow(dead_code, reason = "the cases use only a part of those files")]

#[path = "../../cuda-rt/src/cleanup/queues.rs"]
mod queues;

#[path = "../../cuda-rt/src/track"]
mod track {
    pub mod access;
    pub mod grant;
    pub mod ranges;
    pub mod usage;

    pub(crate) use grant::{Progress, Stamp};
}

mod deferred;
mod revoke;
mod sync;

use std::sync::Arc;

use track::Progress;

struct Timeline(Progress);

impl AsRef<Progress> for Timeline {
    fn as_ref(&self) -> &Progress {
        &self.0
    }
}

fn timelines<const N: usize>() -> [Arc<Timeline>; N] {
    std::array::from_fn(|at| Arc::new(Timeline(Progress::new(at as u64 + 1, false))))
}
