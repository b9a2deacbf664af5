//! The crate's time constants, and the one loop that polls.
//!
//! The host cannot tell whether work that waits for a signal will ever go on. So some waits give up.
//! Three limits decide when, and so can change what a program does. Two more bound the exit. The other
//! constants only tune how often we look.

use std::time::{Duration, Instant};

/// For a wait where giving up costs little, such as some memory that is freed later.
pub(crate) const SHORT_PATIENCE: Duration = Duration::from_millis(250);
/// For a wait after which we go on into a call that may block for ever.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);
/// For work that is not known to wait for anything. After this long, it counts as stuck.
pub(crate) const LONG_PATIENCE: Duration = Duration::from_secs(10);

/// How long a new blocker yields to a thread that waits for a permit.
pub(crate) const YIELD_TO_PERMIT: Duration = Duration::from_millis(50);
/// How long clean-up tries to lock a stream that another thread is launching on.
pub(crate) const CLEANUP_SPIN: Duration = Duration::from_micros(50);
/// How long a context that was found healthy is not asked again.
pub(crate) const HEALTH_IS_FRESH: Duration = Duration::from_millis(1);

/// How long the abort of a communicator, which waits for the whole device, is put off for closed gates.
/// With [`SHORT_PATIENCE`], [`ABORT_HEAD_START`] and the abort itself, it must fit into [`PATIENCE`].
#[allow(dead_code, reason = "only for collectives")]
pub(crate) const ABORT_YIELDS_TO_GATES: Duration = Duration::from_secs(1);
/// How long that abort is put off for other communicators, which would pass its lost data on.
#[allow(dead_code, reason = "only for collectives")]
pub(crate) const ABORT_HEAD_START: Duration = Duration::from_millis(500);
/// How often a communicator's watchdog looks at it.
#[allow(dead_code, reason = "only for collectives")]
pub(crate) const WATCHDOG_TICK: Duration = Duration::from_millis(20);

/// How often the allocator looks for memory that lies unused.
pub(crate) const IDLE_TICK: Duration = Duration::from_secs(1);
/// After so many ticks, such memory goes back to the device.
pub(crate) const IDLE_TICKS: usize = 8;

/// How often a trace reads the times of work that has ended, and writes its file.
pub(crate) const TRACE_TICK: Duration = Duration::from_millis(4);

/// A wait this young does not sleep, since waking a thread takes longer than a small kernel.
pub(crate) const SPIN: Duration = Duration::from_micros(100);
/// The longest sleep of a thread that polls.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// A poll sleeps for the time that it has waited so far, divided by this.
pub(crate) const SLEEP_DIVISOR: u32 = 16;

/// How long a thread that helps with copies stays without one.
pub(crate) const COPY_THREAD_LINGER: Duration = Duration::from_secs(1);
/// How long a copy's thread stays awake for its turn to queue a chunk.
pub(crate) const COPY_TURN: Duration = Duration::from_micros(200);
/// How long a thread stays awake for another of ours that is copying.
const COPY_CATCH_UP: Duration = Duration::from_millis(10);

/// How long the exit waits for calls that other threads have under way.
pub(super) const EXIT_WAITS_FOR_CALLS: Duration = Duration::from_secs(1);
/// How long a call that starts during the exit sleeps, before it fails.
pub(super) const CALLS_WAIT_FOR_EXIT: Duration = Duration::from_secs(3);

/// How often pending futures are looked at. See `wait::schedule` and `wait::forecast`.
pub(super) mod futures {
    use std::ops::Range;
    use std::time::Duration;

    /// The poller's nap between two looks is a small share of the work's age, and at least this.
    pub(crate) const SHORTEST_NAP: Duration = Duration::from_micros(16);
    /// This keeps a wait of seconds at a few percent of a core, even where a wake-up costs 50 µs.
    pub(crate) const LONGEST_NAP: Duration = Duration::from_micros(4200);
    /// Work of up to this age is looked at most often, since its end may come any moment.
    pub(crate) const YOUNG: Duration = Duration::from_millis(1);
    /// Old work is looked at once in this time for each thing to look at, which caps the share of a core.
    pub(crate) const NAP_PER_LOOK: Duration = Duration::from_micros(100);
    /// However much is pending, a fault is seen well within a second.
    pub(crate) const LONGEST_CROWDED_NAP: Duration = Duration::from_millis(256);
    /// A task is woken this long before the expected end of its work.
    pub(crate) const LEAD: Duration = Duration::from_micros(60);
    /// Shorter waits are over before a sleep would be, and to longer ones a wake-up adds little.
    pub(crate) const WORTH_A_FORECAST: Range<Duration> =
        Duration::from_micros(200)..Duration::from_millis(2);
}

/// Calls `look` until it gives a value, or `limit` has passed. `Duration::MAX` is no limit.
///
/// `look` is told how long the wait has lasted, and is called at least once. The pauses between
/// two calls grow with the wait.
pub(crate) fn poll<T>(limit: Duration, mut look: impl FnMut(Duration) -> Option<T>) -> Option<T> {
    // Most polls end at once, and need not read the clock.
    if let Some(value) = look(Duration::ZERO) {
        return Some(value);
    }
    let start = Instant::now();
    let mut waited = Duration::ZERO;
    while waited < limit {
        pause(waited, limit);
        waited = start.elapsed();
        if let Some(value) = look(waited) {
            return Some(value);
        }
    }
    None
}

fn pause(waited: Duration, limit: Duration) {
    if waited < SPIN {
        std::hint::spin_loop();
    } else {
        std::thread::sleep((waited / SLEEP_DIVISOR).min(LONGEST_SLEEP).min(limit - waited));
    }
}

/// Like [`poll`], for a condition. False if `limit` passed first.
pub(crate) fn poll_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    poll(limit, |_| condition().then_some(())).is_some()
}

/// Like [`poll`], with no limit.
pub(crate) fn poll_for_ever<T>(mut look: impl FnMut(Duration) -> Option<T>) -> T {
    loop {
        if let Some(value) = poll(Duration::MAX, &mut look) {
            return value;
        }
    }
}

/// Like [`poll_until`], but it never sleeps. It is for what another running thread is about to do.
pub(crate) fn yield_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    if condition() {
        return true;
    }
    let start = Instant::now();
    while start.elapsed() < limit {
        std::thread::yield_now();
        if condition() {
            return true;
        }
    }
    false
}

/// Waits for another thread's share of a copy, and sleeps only if that takes unusually long.
pub(crate) fn wait_for_copy_thread(mut is_done: impl FnMut() -> bool) {
    if !yield_until(COPY_CATCH_UP, &mut is_done) {
        poll_for_ever(|_| is_done().then_some(()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poll_looks_once_with_no_time_and_once_more_after_its_limit() {
        let mut looks = Vec::new();
        let mut look = |waited| {
            looks.push(waited);
            None::<()>
        };
        assert_eq!(poll(Duration::ZERO, &mut look), None);
        assert_eq!(poll(SPIN * 5, &mut look), None);
        assert_eq!(looks[..2], [Duration::ZERO; 2]);
        assert!(looks[looks.len() - 1] >= SPIN * 5);
    }
}
