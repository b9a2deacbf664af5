//! The one thread that watches every pending future. It sleeps for good while there is none.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Watch, nap};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{self, lock};

/// The thread sleeps this many times as long as its last sweep took, which caps its share of a core.
const REST_RATIO: u32 = 40;
/// However long a sweep takes, a fault is seen well within a second.
const LONGEST_REST: Duration = Duration::from_millis(400);

/// Work that is in no queue.
const UNORDERED: u64 = u64::MAX;

/// Queue, place in it, and a serial number.
type Key = (u64, u64, u64);

struct Pending {
    work: Arc<dyn Watch>,
    waker: Waker,
}

struct State {
    pending: BTreeMap<Key, Pending>,
    serial: u64,
    /// When the youngest work was first polled.
    youngest: Option<Instant>,
    started: bool,
}

static STATE: Mutex<State> =
    Mutex::new(State { pending: BTreeMap::new(), serial: 0, youngest: None, started: false });
static NEWS: Condvar = Condvar::new();
/// Held around each look at work. True once the process exits and libraries are torn down.
static EXITING: Mutex<bool> = Mutex::new(false);

/// Stops the watching when dropped.
pub(super) struct Ticket(Key);

impl Drop for Ticket {
    fn drop(&mut self) {
        if !process::forked() {
            // Dropped outside the lock: a waker's drop is the user's code.
            let _entry = lock(&STATE).pending.remove(&self.0);
        }
    }
}

pub(super) fn watch(work: Arc<dyn Watch>, since: Instant, waker: Waker) -> Result<Ticket> {
    let (queue, place) = work.place().unwrap_or((UNORDERED, 0));
    let mut state = lock(&STATE);
    if !state.started {
        start()?;
        state.started = true;
    }
    state.serial += 1;
    let key = (queue, place, state.serial);
    state.youngest = state.youngest.max(Some(since));
    state.pending.insert(key, Pending { work, waker });
    NEWS.notify_one();
    Ok(Ticket(key))
}

fn start() -> Result<()> {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn at_exit() {
        if !process::forked() {
            *lock(&EXITING) = true;
        }
    }
    process::watch_forks();
    std::thread::Builder::new().name("cuda-rt-poller".into()).spawn(run).map_err(|error| {
        Error::new(
            ErrorKind::Other,
            "Completion::poll",
            format!("cannot start the polling thread: {error}"),
        )
    })?;
    // Registered after the libraries' own handlers, so it runs before them.
    atexit(at_exit);
    Ok(())
}

fn run() {
    loop {
        let Some(cost) = sweep() else { return };
        let state = lock(&STATE);
        if state.pending.is_empty() {
            drop(NEWS.wait(state).unwrap_or_else(PoisonError::into_inner));
            continue;
        }
        let rest = (cost * REST_RATIO).min(LONGEST_REST);
        let nap = nap(state.youngest.map_or(Duration::ZERO, |since| since.elapsed()));
        // New work cuts the nap short, but not the rest.
        if rest >= nap {
            drop(state);
            std::thread::sleep(rest);
        } else {
            drop(NEWS.wait_timeout(state, nap).unwrap_or_else(PoisonError::into_inner));
        }
    }
}

/// Wakes what has ended, and returns the time spent on what has not. `None` at exit.
fn sweep() -> Option<Duration> {
    let mut after = Bound::Unbounded;
    let mut looks = 0;
    let mut cheapest = Duration::MAX;
    while let Some((key, work)) = next(after) {
        after = Bound::Excluded(key);
        let exiting = lock(&EXITING);
        if *exiting {
            return None;
        }
        let start = Instant::now();
        let mut ended = None;
        if work.outcome().is_some() {
            ended = lock(&STATE).pending.remove(&key);
        } else {
            // The least time, not the sum: being descheduled once is no reason for a long rest.
            cheapest = cheapest.min(start.elapsed());
            looks += 1;
            if key.0 != UNORDERED {
                after = Bound::Excluded((key.0, u64::MAX, u64::MAX));
            }
        }
        // Ours go before the task runs, so that its handles are the last and it does the clean-up.
        drop(work);
        let waker = ended.map(|entry| entry.waker);
        drop(exiting);
        process::contain(move || waker.into_iter().for_each(Waker::wake));
    }
    Some(cheapest.min(LONGEST_REST).saturating_mul(looks * 2))
}

fn next(after: Bound<Key>) -> Option<(Key, Arc<dyn Watch>)> {
    let state = lock(&STATE);
    let (key, entry) = state.pending.range((after, Bound::Unbounded)).next()?;
    Some((*key, entry.work.clone()))
}
