//! Lets the process exit while other threads are in our calls.
//!
//! `exit` runs the libraries' exit handlers, which free their state, while all other threads keep
//! running. A thread that is in cuBLAS or NVRTC at that moment crashes the process. So every call of
//! a C function goes through [`guarded!`], and our own exit handler runs before the libraries':
//!
//! 1. New calls sleep until the process has ended. An error would make the caller panic, or print
//!    it. They fail only if the exit takes long, because a later handler may be joining their thread.
//! 2. The handler gives the calls that are under way a short time to return.
//! 3. If one is still in a library, the process ends without the libraries' handlers. One that is
//!    still in the driver is waiting for the device, which the driver's own handler allows for.
//!
//! Windows ends all other threads before it unloads any library, so there no handler is needed.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::time::{self, CALLS_WAIT_FOR_EXIT, EXIT_WAITS_FOR_CALLS};

/// Evaluates `$body`, which calls C code and gives a `Result`, unless the process is exiting.
///
/// `$callee` is `Driver` or `Library`, and `$call` is the name for the error. Uses may nest.
macro_rules! guarded {
    ($callee:ident, $call:expr, $body:expr) => {{
        use $crate::base::process::exit;
        static HAS_RUN: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        match exit::CallGuard::enter(exit::Callee::$callee, $call, &HAS_RUN) {
            Ok(_guard) => $body,
            Err(error) => Err(error),
        }
    }};
}
pub(crate) use guarded;

/// What a guarded call runs in.
#[derive(Clone, Copy)]
pub(crate) enum Callee {
    Driver,
    /// Any library but the driver.
    Library,
}

/// How many threads are in a call, among those that count here.
struct Counter {
    threads: AtomicUsize,
    /// If not, only one thread ever counts here.
    is_shared: bool,
}

impl Counter {
    const fn new(is_shared: bool) -> Self {
        Self { threads: AtomicUsize::new(0), is_shared }
    }

    #[inline]
    fn leave(&self) {
        if self.is_shared {
            self.threads.fetch_sub(1, Release);
        } else {
            // This spares each launch an atomic read-modify-write.
            self.threads.store(0, Release);
        }
    }
}

/// By [`Callee`]. Each pair has a cache line to itself, so that threads that launch at the same time do not
/// slow each other.
#[repr(align(128))]
struct Counters([Counter; 2]);

/// The first threads to make a call each get one of these for good.
static UNSHARED: [Counters; 64] = [const { Counters([const { Counter::new(false) }; 2]) }; 64];
/// For all later threads.
static SHARED: [Counters; 64] = [const { Counters([const { Counter::new(true) }; 2]) }; 64];
static THREADS_SEEN: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Set when [`CALLS_WAIT_FOR_EXIT`] has passed.
static IS_EXIT_SLOW: AtomicBool = AtomicBool::new(false);
static BEFORE_EXIT: OnceLock<fn()> = OnceLock::new();

/// Has `last_words` run at the exit, while all threads can still call the driver. Only the first call counts.
pub(crate) fn before_exit(last_words: fn()) {
    let _ = BEFORE_EXIT.set(last_words);
    handler::register();
}

// These have no destructor, so they serve in the destructors of other thread-locals too.
thread_local! {
    static OWN_COUNTERS: &'static Counters = {
        let index = THREADS_SEEN.fetch_add(1, Relaxed);
        UNSHARED.get(index).unwrap_or(&SHARED[index % SHARED.len()])
    };
    /// The counter in which this thread's outermost guarded call is counted.
    static COUNTED_IN: Cell<Option<&'static Counter>> = const { Cell::new(None) };
}

/// Counts this thread as being in C code until it is dropped. See [`guarded!`].
pub(crate) struct CallGuard {
    is_outermost: bool,
    /// Whether a call has been made from this place in our source.
    has_run: &'static AtomicBool,
    _this_thread: PhantomData<*const ()>,
}

impl CallGuard {
    #[inline]
    pub(crate) fn enter(
        callee: Callee,
        call: &'static str,
        has_run: &'static AtomicBool,
    ) -> Result<Self> {
        let is_outermost = COUNTED_IN.get().is_none();
        if is_outermost {
            let counter = OWN_COUNTERS.with(|counters| &counters.0[callee as usize]);
            // Either the exit handler sees this count, or this thread sees the handler's flag.
            counter.threads.fetch_add(1, SeqCst);
            if IS_EXITING.load(SeqCst) {
                counter.leave();
                return Err(sleep_through_exit(call));
            }
            // Unlike this, `LocalKey::set` is not inlined.
            COUNTED_IN.with(|counted_in| counted_in.set(Some(counter)));
        }
        Ok(Self { is_outermost, has_run, _this_thread: PhantomData })
    }
}

impl Drop for CallGuard {
    #[inline]
    fn drop(&mut self) {
        // For an exit that `handler` does not see begin. Exit handlers run newest first, and a library
        // registers most of its own when it is loaded and when a function first runs.
        if !self.has_run.load(Relaxed) {
            self.has_run.store(true, Relaxed);
            handler::register();
        }
        if self.is_outermost
            && let Some(counter) = COUNTED_IN.take()
        {
            counter.leave();
        }
    }
}

#[cold]
fn sleep_through_exit(call: &'static str) -> Error {
    if !IS_EXIT_SLOW.load(Relaxed) {
        std::thread::sleep(CALLS_WAIT_FOR_EXIT);
        IS_EXIT_SLOW.store(true, Relaxed);
    }
    Error::new(ErrorKind::Other, call, "the process is exiting")
}

/// Keeps other threads from starting calls, and waits for those under way. This thread's own calls
/// go on working, for the exit handlers that follow.
///
/// Returns whether the libraries may be torn down. Only the first call does anything.
#[cfg_attr(not(all(target_os = "linux", target_env = "gnu")), allow(dead_code))]
fn stop_other_threads() -> bool {
    static NOT_WAITED_FOR: Counter = Counter::new(true);

    // A forked child has its parent's counts, but none of the threads.
    if super::forked() || IS_EXITING.load(SeqCst) {
        return true;
    }
    if let Some(last_words) = BEFORE_EXIT.get() {
        last_words();
    }
    if IS_EXITING.swap(true, SeqCst) {
        return true;
    }
    if let Some(own) = COUNTED_IN.replace(Some(&NOT_WAITED_FOR)) {
        own.leave();
    }
    let is_idle = |callee: Callee| {
        UNSHARED
            .iter()
            .chain(&SHARED)
            .all(|counters| counters.0[callee as usize].threads.load(SeqCst) == 0)
    };
    let have_all_returned = || is_idle(Callee::Driver) && is_idle(Callee::Library);
    time::poll_until(EXIT_WAITS_FOR_CALLS, have_all_returned) || is_idle(Callee::Library)
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod handler;

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod handler {
    pub(super) fn register() {}
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// With so many threads, some must share a counter.
    #[test]
    fn a_call_stays_counted_while_other_threads_end_theirs() {
        const STAYING: usize = 2 * UNSHARED.len();
        static HAS_RUN: AtomicBool = AtomicBool::new(true);
        let enter = || CallGuard::enter(Callee::Library, "test", &HAS_RUN).unwrap();
        let barrier = Barrier::new(STAYING + 1);
        let counted = std::thread::scope(|scope| {
            for _ in 0..STAYING {
                scope.spawn(|| {
                    let _guard = enter();
                    barrier.wait();
                    barrier.wait();
                });
            }
            barrier.wait();
            for _ in 0..SHARED.len() {
                scope.spawn(|| drop(enter())).join().unwrap();
            }
            let mut counted = 0;
            for counters in UNSHARED.iter().chain(&SHARED) {
                counted += counters.0[Callee::Library as usize].threads.load(SeqCst);
            }
            barrier.wait();
            counted
        });
        assert!(counted >= STAYING, "only {counted} of {STAYING} calls are counted");
    }
}
