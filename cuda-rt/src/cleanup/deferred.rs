//! Clean-up that waits for the device's work, or for a moment at which it may block.
//!
//! No thread tends these lists, since a blocking free on any thread stalls the others' launches.
//! They are [collected](collect) when the user waits anyway, now and then as they grow, when memory
//! runs out, and when a device's last handle goes. A job holds a `Context` and no `Device`, so that
//! the last handle can go.
//!
//! Some frees wait for the whole device. Such a free is made when our streams are idle anyway, when
//! memory needs it, or when the user waits for the device. Other libraries' streams cannot be seen.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::blocker::{self, Scope, SyncPermit};
use super::queues::Queues;
use crate::device::{RelaxedCaptureMode, all_streams_are_idle};
use crate::process;
use crate::stream::{Position, Timeline};
use crate::sync::{self, Mutex, Rank};

type Job = Box<dyn FnOnce() + Send>;

/// Due jobs are run after every so many new jobs, for programs that never wait.
const COLLECT_EVERY: usize = 32;
/// An ordinary collection stops after so many streams whose work has not ended.
const MOST_UNFINISHED: usize = 8;
/// See [`limit_backlog`].
const BACKLOG_BYTES: usize = 256 << 20;
/// What a free of no known size, or a user's value, counts for in the backlog.
const LEAST_BYTES: usize = BACKLOG_BYTES / 64;
const BACKLOG_PATIENCE: Duration = Duration::from_millis(250);
/// How long the last drop of a device waits for callbacks and signal waits, which may never pass.
const CLOSE_PATIENCE: Duration = Duration::from_millis(200);

/// What waits for no particular stream.
struct Lists {
    retries: Vec<Job>,
    /// Each waits for the whole device.
    frees: Vec<Job>,
    owners: Vec<Box<dyn Send>>,
    /// The memory that `frees` keep.
    bytes_in_frees: usize,
    /// How often [`limit_backlog`] has waited in vain since the lists were last emptied.
    failed_waits: u32,
}

static QUEUES: LazyLock<Queues<Timeline, Job>> = LazyLock::new(Queues::new);
static LISTS: Mutex<Lists> = Mutex::new(
    Rank::Leaf,
    Lists {
        retries: Vec::new(),
        frees: Vec::new(),
        owners: Vec::new(),
        bytes_in_frees: 0,
        failed_waits: 0,
    },
);
/// How many things are in `QUEUES` and `LISTS`.
static PENDING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread is running jobs. What they leave to do is deferred again.
    static COLLECTING: Cell<bool> = const { Cell::new(false) };
    /// This thread has decided to wait for the device, so a free need not ask whether it is idle.
    static IS_FREEING: Cell<bool> = const { Cell::new(false) };
    /// The device whose last handle one of those jobs has dropped.
    static CLOSED: Cell<Option<usize>> = const { Cell::new(None) };
}

fn may_collect() -> bool {
    process::may_call() && !COLLECTING.get()
}

fn defer(add: impl FnOnce()) {
    static ADDED: AtomicUsize = AtomicUsize::new(1);
    if process::forked() {
        return std::mem::forget(add);
    }
    PENDING.fetch_add(1, Relaxed);
    add();
    if ADDED.fetch_add(1, Relaxed).is_multiple_of(COLLECT_EVERY) && may_collect() {
        run_due(MOST_UNFINISHED);
        CLOSED.take().into_iter().for_each(close_device);
    }
}

/// Tries `job` again later. If it is still too early then, it defers itself anew.
pub(crate) fn retry(job: impl FnOnce() + Send + 'static) {
    defer(|| LISTS.lock().retries.push(Box::new(job)));
}

/// Drops `value` at the next collection. Unlike [`retry`], it may be called under a stream's lock.
#[cold]
pub(crate) fn drop_later(value: impl Send + 'static) {
    PENDING.fetch_add(1, Relaxed);
    LISTS.lock().retries.push(Box::new(move || drop(value)));
}

/// Runs `job` once the device has reached `position`, which may be now.
pub(crate) fn after(position: Position, job: impl FnOnce() + Send + 'static) {
    after_all(vec![position], Box::new(job));
}

/// Like [`after`], for several streams.
pub(crate) fn after_all(mut positions: Vec<Position>, job: Job) {
    if !process::may_call() {
        return retry(move || after_all(positions, job));
    }
    match std::iter::from_fn(|| positions.pop()).find(|position| !position.is_reached()) {
        Some(first) => queue(&first, move || after_all(positions, job)),
        None => job(),
    }
}

/// Like [`after`], without asking the device now: for work that was only just submitted.
pub(crate) fn queue(position: &Position, job: impl FnOnce() + Send + 'static) {
    defer(|| QUEUES.push(&position.timeline, position.stamp, Box::new(job)));
}

/// Runs `free`, which waits for the whole device, when there is nothing to wait for. It runs sooner if
/// memory needs it, but only once that wait is sure to end. It gives back about `bytes` of memory.
pub(crate) fn free_when_unblocked(bytes: usize, free: impl FnOnce() + Send + 'static) {
    let is_due = may_collect() && (IS_FREEING.get() || all_streams_are_idle());
    match is_due.then(|| SyncPermit::try_new(Scope::Frees)).flatten() {
        Some(_permit) => free(),
        None => defer(|| {
            let mut lists = LISTS.lock();
            lists.bytes_in_frees += bytes.max(LEAST_BYTES);
            lists.frees.push(Box::new(move || free_when_unblocked(bytes, free)));
        }),
    }
}

/// Drops a user's value, which may wait for the whole device, when nothing is known to block that.
pub(super) fn drop_when_unblocked(owner: Box<dyn Send>) {
    // No permit is held: the drop may need a lock of the user's, whose holder waits to raise a blocker.
    if may_collect() && blocker::is_clear(Scope::Frees) {
        sync::assert_unlocked();
        let _relaxed = RelaxedCaptureMode::enter();
        return process::contain(move || drop(owner));
    }
    defer(|| LISTS.lock().owners.push(owner));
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
    if PENDING.load(Relaxed) > 0 && may_collect() {
        let asks_all = matches!(how_much, Collect::NonBlocking | Collect::All);
        run_due(if asks_all { usize::MAX } else { MOST_UNFINISHED });
        if how_much != Collect::NonBlocking {
            run_blocking(how_much == Collect::All);
        }
        CLOSED.take().into_iter().for_each(close_device);
    }
}

fn run_due(most_unfinished: usize) {
    sync::assert_unlocked();
    COLLECTING.set(true);
    let retries = std::mem::take(&mut LISTS.lock().retries);
    run(retries);
    run(QUEUES.take_due(most_unfinished, Timeline::has_reached));
    COLLECTING.set(false);
}

fn run(jobs: Vec<Job>) {
    PENDING.fetch_sub(jobs.len(), Relaxed);
    jobs.into_iter().for_each(process::contain);
}

/// Unless it `may_wait` for running work, it leaves the frees while there is any.
fn run_blocking(may_wait: bool) {
    let lists = LISTS.lock();
    let has_frees = !lists.frees.is_empty();
    let has_owners = !lists.owners.is_empty();
    drop(lists);
    let runs_frees = has_frees && (may_wait || all_streams_are_idle());
    if !(runs_frees || has_owners) || !blocker::is_clear(Scope::Frees) {
        return;
    }
    let mut lists = LISTS.lock();
    let owners = std::mem::take(&mut lists.owners);
    lists.failed_waits = 0;
    drop(lists);
    if runs_frees {
        run_frees();
    }
    PENDING.fetch_sub(owners.len(), Relaxed);
    owners.into_iter().for_each(drop_when_unblocked);
}

/// Runs the frees that were put off, even beside running work. Each still needs a permit.
pub(crate) fn run_frees() {
    let mut lists = LISTS.lock();
    let frees = std::mem::take(&mut lists.frees);
    lists.bytes_in_frees = 0;
    drop(lists);
    let was_freeing = IS_FREEING.replace(true);
    run(frees);
    IS_FREEING.set(was_freeing);
}

/// Called before making something whose release waits for the whole device.
///
/// A program that always has work or a callback pending never offers a moment for such releases. So once
/// many have piled up, this waits a little for one. If none comes, it next waits twice as long,
/// when the pile is twice as large.
pub(crate) fn limit_backlog() {
    if PENDING.load(Relaxed) == 0 || !may_collect() {
        return;
    }
    let lists = LISTS.lock();
    let bytes = lists.bytes_in_frees + lists.owners.len() * LEAST_BYTES;
    let failed_waits = lists.failed_waits;
    drop(lists);
    if bytes >> failed_waits < BACKLOG_BYTES || blocker::is_blocked_by_this_thread() {
        return;
    }
    match SyncPermit::wait_for(Scope::Frees, BACKLOG_PATIENCE * (1 << failed_waits.min(3))) {
        Some(permit) => {
            run_frees();
            drop(permit);
            LISTS.lock().failed_waits = 0;
            collect(Collect::Most);
        }
        None => LISTS.lock().failed_waits = failed_waits + 1,
    }
}

/// Called when the last handle on a device has gone, so that its context is released.
pub(crate) fn close_device(ordinal: usize) {
    match COLLECTING.get() {
        true => CLOSED.set(Some(ordinal)),
        false => finish(Some(ordinal), CLOSE_PATIENCE),
    }
}

/// Waits for the work that jobs stand behind, on one device or all, and runs them. It gives up at
/// a closed gate or an open capture, and at callbacks and signal waits after `patience`.
pub(crate) fn finish(ordinal: Option<usize>, patience: Duration) {
    let start = Instant::now();
    let mut idle_rounds = 0;
    // One job can leave another: a buffer's is followed by its pool's, and that by its stream's.
    while idle_rounds < 2 && may_collect() {
        collect(Collect::All);
        if PENDING.load(Relaxed) == 0 {
            return;
        }
        blocker::await_queued_waits(ordinal, patience.saturating_sub(start.elapsed()));
        let Some(permit) = SyncPermit::try_new(Scope::Frees) else { return };
        let mut tails = QUEUES.tails();
        tails.retain(|(timeline, _)| ordinal.is_none_or(|ordinal| timeline.ordinal() == ordinal));
        let mut is_advanced = false;
        for (timeline, stamp) in tails {
            is_advanced |= Position { timeline, stamp }.wait("drop").is_ok();
        }
        drop(permit);
        idle_rounds += usize::from(!is_advanced);
    }
    collect(Collect::All);
}
