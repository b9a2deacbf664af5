//! The one thread that watches every pending future. It sleeps for good while there is none.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Watch;
use super::schedule::{Key, Schedule, Times};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::process;
use crate::base::sync::{Condvar, Mutex, MutexGuard, Rank};

struct Pending {
    work: Arc<dyn Watch>,
    waker: Waker,
}

struct Poller {
    schedule: Schedule<Pending>,
    is_started: bool,
}

static POLLER: Mutex<Poller> =
    Mutex::new(Rank::Leaf, Poller { schedule: Schedule::new(), is_started: false });
/// The next look has come forward.
static SOONER: Condvar = Condvar::new();

/// Changes the schedule, and wakes the thread if it now sleeps too long.
fn reschedule<T>(
    mut poller: MutexGuard<'_, Poller>,
    change: impl FnOnce(&mut Schedule<Pending>) -> T,
) -> T {
    let next_look = |poller: &Poller| poller.schedule.next().map(|(when, ..)| when);
    let before = next_look(&poller);
    let result = change(&mut poller.schedule);
    let is_sooner = next_look(&poller).is_some_and(|now| before.is_none_or(|before| now < before));
    drop(poller);
    if is_sooner {
        SOONER.notify_one();
    }
    result
}

/// Stops the watching when dropped.
pub(super) struct Ticket(Key);

impl Drop for Ticket {
    fn drop(&mut self) {
        if !process::forked() {
            // Dropped outside the lock: a waker's drop is the user's code.
            let _pending =
                reschedule(POLLER.lock(), |schedule| schedule.remove(self.0, Instant::now()));
        }
    }
}

pub(super) fn watch(work: Arc<dyn Watch>, times: Times, waker: Waker) -> Result<Ticket> {
    let place = work.place();
    let mut poller = POLLER.lock();
    if !poller.is_started {
        start()?;
        poller.is_started = true;
    }
    let pending = Pending { work, waker };
    Ok(Ticket(reschedule(poller, |schedule| {
        schedule.insert(place, times, Instant::now(), pending)
    })))
}

fn start() -> Result<()> {
    process::watch_forks();
    std::thread::Builder::new().name("cuda-rt-poller".into()).spawn(run).map_err(|error| {
        Error::new(
            ErrorKind::Other,
            "Completion::poll",
            format!("cannot start the polling thread: {error}"),
        )
    })?;
    Ok(())
}

fn run() {
    sleep_exactly();
    loop {
        let (key, work) = next_due();
        let Ok(waker) = process::guarded!(Driver, "Completion::poll", Ok(look(key, work))) else {
            return;
        };
        if let Some(waker) = waker {
            process::contain(move || waker.wake());
        }
    }
}

/// Looks at work that is due. Returns its task's waker if that should run now.
///
/// The poller drops its `Arc`s of the work before it wakes the task, so that the last drop, which may
/// block, is not on the poller.
fn look(key: Key, work: Arc<dyn Watch>) -> Option<Waker> {
    let has_ended = work.may_have_ended();
    let mut poller = POLLER.lock();
    let now = Instant::now();
    let ended = if has_ended || poller.schedule.is_time_to_wake(key, now) {
        poller.schedule.remove(key, now)
    } else {
        poller.schedule.postpone(key, now);
        None
    };
    drop(poller);
    ended.map(|pending| pending.waker)
}

/// Sleeps until the next look is due.
fn next_due() -> (Key, Arc<dyn Watch>) {
    let mut poller = POLLER.lock();
    loop {
        let mut sleep = Duration::MAX;
        if let Some((when, key, pending)) = poller.schedule.next() {
            sleep = when.saturating_duration_since(Instant::now());
            if sleep.is_zero() {
                return (key, pending.work.clone());
            }
        }
        poller = poller.wait(&SOONER, sleep);
    }
}

/// Linux lengthens each sleep by 50 µs, unless the thread asks it not to.
fn sleep_exactly() {
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes one number, the nanoseconds of slack for this thread.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
    }
}
