//! Clean-up that cannot be done at the moment of a drop.
//!
//! No thread tends these lists, since a blocking free on any thread can stall the others' launches.
//! They are worked off when the user waits anyway, when they have doubled in length, when memory
//! runs out, and when a device's last handle goes. A chore that waits for the device holds a
//! [`Context`](super::Context), where it can, and no `Device`, so that the last handle can go.

use std::any::Any;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Fence;
use super::obstacle::{self, Quiet};
use crate::process::{self, lock};

type Job = Box<dyn FnOnce() + Send>;

struct Lists {
    /// Each runs once its fences are over.
    later: Vec<(Vec<Arc<Fence>>, Job)>,
    /// Each may wait for the whole device.
    blocking: Vec<Job>,
    run_at: usize,
}

impl Lists {
    fn len(&self) -> usize {
        self.later.len() + self.blocking.len()
    }
}

/// Lists shorter than this wait for the user to wait.
const SHORT: usize = 8;

static LISTS: Mutex<Lists> =
    Mutex::new(Lists { later: Vec::new(), blocking: Vec::new(), run_at: 0 });
static ANY: AtomicBool = AtomicBool::new(false);

thread_local!(static TIDYING: Cell<bool> = const { Cell::new(false) });

fn park(add: impl FnOnce(&mut Lists)) {
    if process::forked() {
        return std::mem::forget(add);
    }
    let mut lists = lock(&LISTS);
    add(&mut lists);
    ANY.store(true, Relaxed);
    let long = lists.len() >= lists.run_at.max(SHORT);
    if long {
        lists.run_at = lists.len() * 2;
    }
    drop(lists);
    if long {
        tidy();
    }
}

/// Tries `job` again later. If it is still too early then, it parks itself anew.
pub(crate) fn retry(job: impl FnOnce() + Send + 'static) {
    later(Vec::new(), job);
}

/// Like [`after`], but not at once.
pub(crate) fn later(fences: Vec<Arc<Fence>>, job: impl FnOnce() + Send + 'static) {
    park(|lists| lists.later.push((fences, Box::new(job))));
}

/// Runs `job` once the device is past all of `fences`.
pub(crate) fn after(fences: Vec<Arc<Fence>>, job: impl FnOnce() + Send + 'static) {
    if !process::in_callback() && fences.iter().all(|fence| fence.is_over()) {
        job();
    } else {
        later(fences, job);
    }
}

fn may_block() -> bool {
    process::may_call() && !TIDYING.get()
}

/// Runs `job`, which waits for the whole device, now if that wait is sure to end.
pub(super) fn blocking(job: impl FnOnce() + Send + 'static) {
    match may_block().then(Quiet::try_new).flatten() {
        Some(_quiet) => job(),
        None => park(|lists| lists.blocking.push(Box::new(move || blocking(job)))),
    }
}

/// Does what is due. The frees that wait for the whole device are left until there are several.
#[inline]
pub(crate) fn tidy() {
    if ANY.load(Relaxed) {
        work_off(SHORT);
    }
}

/// Does all that is due.
#[inline]
pub(crate) fn run() {
    if ANY.load(Relaxed) {
        work_off(1);
    }
}

fn work_off(fewest_blocking: usize) {
    if !may_block() {
        return;
    }
    TIDYING.set(true);
    let mut later = std::mem::take(&mut lock(&LISTS).later);
    let due = later.extract_if(.., |(fences, _)| fences.iter().all(|fence| fence.is_over()));
    due.for_each(|(_, job)| process::contain(job));
    TIDYING.set(false);

    let clear = obstacle::is_clear();
    let mut lists = lock(&LISTS);
    lists.later.append(&mut later);
    let enough = clear && lists.blocking.len() >= fewest_blocking;
    let blocking = if enough { std::mem::take(&mut lists.blocking) } else { Vec::new() };
    lists.run_at = lists.len() * 2;
    ANY.store(lists.len() > 0, Relaxed);
    drop(lists);
    blocking.into_iter().for_each(process::contain);
}

/// Waits for the work that a device's chores stand behind, and does them, unless an obstacle is
/// still up after `patience`.
pub(super) fn finish(ordinal: usize, patience: Duration) {
    if !may_block() {
        return;
    }
    run();
    if ANY.load(Relaxed) {
        obstacle::await_waits(ordinal, patience);
    }
    // One chore can leave another: a buffer's frees its stream, and that one its owner.
    loop {
        run();
        let Some(quiet) = Quiet::try_new() else { return };
        let lists = lock(&LISTS);
        let all = lists.later.iter().flat_map(|(fences, _)| fences);
        let fences: Vec<_> =
            all.filter(|fence| fence.context().ordinal() == ordinal).cloned().collect();
        drop(lists);
        let passed = fences.iter().all(|fence| fence.wait("drop").is_ok());
        drop(quiet);
        if fences.is_empty() || !passed {
            return run();
        }
    }
}

/// A user's value that keeps a foreign handle alive. Its drop may block or call CUDA.
#[derive(Debug)]
pub(crate) struct Owner(Mutex<Option<Box<dyn Any + Send>>>);

impl Owner {
    pub(crate) fn new(owner: impl Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(owner))))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // No `Quiet` is held: the user's drop may need a lock whose holder waits to raise an obstacle.
        fn release(owner: Box<dyn Any + Send>) {
            if process::may_call() && obstacle::is_clear() {
                process::contain(move || drop(owner));
            } else {
                retry(move || release(owner));
            }
        }
        let owner = lock(&self.0).take();
        owner.into_iter().for_each(release);
    }
}
