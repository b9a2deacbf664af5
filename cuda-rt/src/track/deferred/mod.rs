//! Clean-up that waits for the device's work, or for a moment at which it may block.
//!
//! No thread tends these jobs, since a blocking free on any thread stalls the others' launches.
//! They are [collected](collect) when the user waits anyway, now and then as they pile up, when memory
//! runs out, and when a device's last handle goes. A job holds a `Context` and no `Device`, so that
//! the last handle can go.
//!
//! Limit: a program that stops calling us keeps whatever is still deferred.

mod blocking;
mod graph_hold;
mod owner;
mod queues;

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub(crate) use blocking::{limit_backlog, run_frees};
pub(crate) use graph_hold::GraphHold;
pub(crate) use owner::Owner;
pub(crate) use queues::Queues;

use super::blocker::{self, Permit, Scope};
use super::{Dependency, Position, Timeline};
use crate::base::error::Result;
use crate::base::later::{self, Job};
use crate::base::time::SHORT_PATIENCE;
use crate::base::{process, sync};
use crate::driver::Context;

/// Due jobs are run after every so many new jobs, for programs that never wait.
const COLLECT_EVERY: usize = 32;
/// An ordinary collection stops after so many streams whose work has not ended.
const MOST_UNFINISHED_STREAMS: usize = 8;

/// The jobs that wait for a stream.
static QUEUES: LazyLock<Queues<Timeline, Job>> = LazyLock::new(Queues::new);
/// How many jobs are in [`QUEUES`] and in [`blocking`]'s lists.
static PENDING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread is running jobs. What they leave to do is deferred again.
    static IS_COLLECTING: Cell<bool> = const { Cell::new(false) };
    /// The device whose last handle one of those jobs has dropped.
    static DEVICE_TO_CLOSE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// When a deferred job runs. All but `Soon` and `AfterNewWork` may mean at once.
pub(crate) enum When {
    /// At the next collection. Only this one may be used under a stream's lock.
    Soon,
    /// Once the host has seen all this work end.
    After(Vec<Dependency>),
    /// Like `After`, for the last uses of a resource, which may be in [another library's graph](GraphHold).
    Unused(Vec<Dependency>),
    /// Like `After`, without asking the device now: for work that was only just queued.
    AfterNewWork(Position),
    /// For a free that waits for the whole device: when our streams are idle anyway, or when memory
    /// needs it, and never beside a blocker. The free gives back about `bytes`.
    DeviceIdle { bytes: usize },
    /// For the drop of a user's value, which may wait for the whole device: when there is no blocker.
    Unblocked,
}

/// The one way to put clean-up off.
pub(crate) fn defer(when: When, job: impl FnOnce() + Send + 'static) {
    defer_boxed(when, Box::new(job));
}

fn defer_boxed(when: When, job: Job) {
    if process::forked() {
        return std::mem::forget((when, job));
    }
    match when {
        When::Soon => later::push(job),
        When::After(dependencies) => run_after(dependencies, job),
        When::Unused(last_uses) => match GraphHold::of(&last_uses) {
            Some(hold) => hold.then(move || run_after(last_uses, job)),
            None => run_after(last_uses, job),
        },
        When::AfterNewWork(end) => add_job(|| QUEUES.push(&end.timeline, end.stamp, job)),
        When::DeviceIdle { bytes } => blocking::free(bytes, job),
        When::Unblocked => blocking::drop_value(job),
    }
}

/// Defers `free` until [`When::DeviceIdle`], and makes `context` current for it.
pub(crate) fn free_when_idle(
    context: &Context,
    bytes: usize,
    free: impl FnOnce() -> Result<()> + Send + 'static,
) {
    let context = context.clone();
    defer(When::DeviceIdle { bytes }, move || context.destroy(free));
}

fn run_after(mut dependencies: Vec<Dependency>, job: Job) {
    dependencies.retain(|dependency| !dependency.is_over());
    // Each tail is taken now, before the stream gets work that has nothing to do with the job.
    if !process::may_call() || !dependencies.iter_mut().all(Dependency::try_fix_tail) {
        return defer(When::Soon, move || run_after(dependencies, job));
    }
    while let Some(Dependency { timeline, stamp, .. }) = dependencies.pop() {
        let end = Position { timeline, stamp };
        if !end.is_reached() {
            return defer(When::AfterNewWork(end), move || run_after(dependencies, job));
        }
    }
    job();
}

fn may_collect() -> bool {
    process::may_call() && !IS_COLLECTING.get()
}

#[inline]
fn has_jobs() -> bool {
    PENDING.load(Relaxed) > 0 || later::has_jobs()
}

/// Counts the job that `push` puts in a list.
fn add_job(push: impl FnOnce()) {
    static ADDED: AtomicUsize = AtomicUsize::new(1);
    PENDING.fetch_add(1, Relaxed);
    push();
    if ADDED.fetch_add(1, Relaxed).is_multiple_of(COLLECT_EVERY) && may_collect() {
        run_due(MOST_UNFINISHED_STREAMS);
        close_dropped_device();
    }
}

/// Runs jobs that [`add_job`] has counted.
fn run(jobs: Vec<Job>) {
    PENDING.fetch_sub(jobs.len(), Relaxed);
    for job in jobs {
        process::contain(job);
    }
}

/// How much [`collect`] does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Collect {
    /// All that is due on any stream, but nothing that may wait for the device.
    NonBlocking,
    /// What is due on a few streams, and the frees that wait for the device if it is idle.
    Most,
    /// However many streams have to be asked, and however long those frees have to wait.
    All,
}

/// Runs the jobs that are due. No lock may be held.
#[inline]
pub(crate) fn collect(how_much: Collect) {
    sync::assert_unlocked();
    if !has_jobs() || !may_collect() {
        return;
    }
    run_due(if how_much == Collect::Most { MOST_UNFINISHED_STREAMS } else { usize::MAX });
    if how_much != Collect::NonBlocking {
        blocking::collect(how_much == Collect::All);
    }
    close_dropped_device();
}

fn run_due(most_unfinished_streams: usize) {
    sync::assert_unlocked();
    IS_COLLECTING.set(true);
    for job in later::take_all() {
        process::contain(job);
    }
    run(QUEUES.take_due(most_unfinished_streams, Timeline::has_reached));
    IS_COLLECTING.set(false);
}

fn close_dropped_device() {
    if let Some(ordinal) = DEVICE_TO_CLOSE.take() {
        close_device(ordinal);
    }
}

/// Called when the last handle on a device has gone, so that its context is released.
pub(crate) fn close_device(ordinal: usize) {
    if !IS_COLLECTING.get() {
        finish(Some(ordinal), SHORT_PATIENCE);
    } else if DEVICE_TO_CLOSE.get().is_none() {
        DEVICE_TO_CLOSE.set(Some(ordinal));
    } else {
        // Closing that other device begins with a collection, which runs this job.
        later::push(Box::new(move || close_device(ordinal)));
    }
}

/// On each stream that jobs wait for, the end of the work that they wait for.
pub(crate) fn awaited_work() -> Vec<Position> {
    QUEUES.tails().into_iter().map(|(timeline, stamp)| Position { timeline, stamp }).collect()
}

/// Waits for the work that jobs stand behind, on one device or all, and runs them. It gives up at
/// a closed gate or an open capture, and at callbacks and signal waits after `patience`.
pub(crate) fn finish(ordinal: Option<usize>, patience: Duration) {
    let start = Instant::now();
    let mut rounds_without_progress = 0;
    // One job can leave another: a buffer's is followed by its pool's, and that by its stream's.
    while rounds_without_progress < 2 && may_collect() {
        collect(Collect::All);
        if !has_jobs() {
            return;
        }
        let scope = ordinal.map_or(Scope::Frees, Scope::Device);
        blocker::wait_for_queued(scope, patience.saturating_sub(start.elapsed()));
        let Some(_permit) = Permit::try_new(Scope::Frees) else { return };
        let mut has_progressed = false;
        for end in awaited_work() {
            if ordinal.is_none_or(|ordinal| end.timeline.ordinal() == ordinal) {
                has_progressed |= end.wait("drop").is_ok();
            }
        }
        if !has_progressed {
            rounds_without_progress += 1;
        }
    }
    collect(Collect::All);
}
