//! Jobs that cannot run where they arise: inside a stream callback, or under a lock.
//!
//! The next collection of deferred work runs them. See `track::deferred`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::process;
use super::sync::{Mutex, Rank};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

static JOBS: Mutex<Vec<Job>> = Mutex::new(Rank::Leaf, Vec::new());
/// Whether [`JOBS`] has any, for a look without its lock.
static HAS_JOBS: AtomicBool = AtomicBool::new(false);

/// In a forked child, whose locks may be stuck, the job is leaked instead.
pub(crate) fn push(job: Job) {
    if process::forked() {
        return std::mem::forget(job);
    }
    let mut jobs = JOBS.lock();
    jobs.push(job);
    HAS_JOBS.store(true, Relaxed);
}

#[inline]
pub(crate) fn has_jobs() -> bool {
    HAS_JOBS.load(Relaxed)
}

pub(crate) fn take_all() -> Vec<Job> {
    let mut jobs = JOBS.lock();
    HAS_JOBS.store(false, Relaxed);
    std::mem::take(&mut *jobs)
}
