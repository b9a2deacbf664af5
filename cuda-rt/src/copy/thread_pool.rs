//! The threads that help with large copies.
//!
//! They start with the first copy that wants them, and end after a second without one. Starting
//! threads for each copy would cost more than they save below 32 MiB.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::base::process::{self, lock};

const LINGER: Duration = Duration::from_secs(1);

struct Task {
    /// Valid while the task is posted, or counted in `running`.
    job: &'static (dyn Fn() + Sync),
    /// How many more threads may join in.
    free_seats: usize,
    running: Arc<AtomicUsize>,
}

struct ThreadPool {
    tasks: Vec<Task>,
    threads: usize,
}

static POOL: Mutex<ThreadPool> = Mutex::new(ThreadPool { tasks: Vec::new(), threads: 0 });
static POSTED: Condvar = Condvar::new();

/// Withdraws a task and waits for those who took it, also during a panic.
struct Posted(Arc<AtomicUsize>);

impl Drop for Posted {
    fn drop(&mut self) {
        lock(&POOL).tasks.retain(|task| !Arc::ptr_eq(&task.running, &self.0));
        while self.0.load(Ordering::Acquire) > 0 {
            std::thread::yield_now();
        }
    }
}

/// Runs `own` on this thread, and meanwhile `job` on up to `helpers` others, of which there may be
/// none. The pool does not grow beyond the largest request, however many threads ask at once.
pub(super) fn with_helpers<T>(
    helpers: usize,
    job: &(dyn Fn() + Sync),
    own: impl FnOnce() -> T,
) -> T {
    let posted = Posted(Arc::default());
    // SAFETY: `posted` is dropped before `job`'s borrow ends, and then no thread has the job.
    let job = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(job) };
    let mut pool = lock(&POOL);
    pool.tasks.push(Task { job, free_seats: helpers, running: posted.0.clone() });
    let missing = helpers.saturating_sub(pool.threads);
    pool.threads += missing;
    drop(pool);
    // A thread takes some 50 µs to wake, so having each wake the next would be slower.
    (missing..helpers).for_each(|_| POSTED.notify_one());
    for _ in 0..missing {
        if std::thread::Builder::new().name("cuda-rt-copy".into()).spawn(serve).is_err() {
            lock(&POOL).threads -= 1;
        }
    }
    own()
}

fn serve() {
    let mut pool = lock(&POOL);
    let mut lingered = false;
    loop {
        if let Some(task) = pool.tasks.iter_mut().find(|task| task.free_seats > 0) {
            task.free_seats -= 1;
            task.running.fetch_add(1, Ordering::Relaxed);
            let (job, running) = (task.job, task.running.clone());
            drop(pool);
            process::contain(job);
            running.fetch_sub(1, Ordering::Release);
            (pool, lingered) = (lock(&POOL), false);
        } else if lingered {
            pool.threads -= 1;
            return;
        } else {
            let (guard, wait) =
                POSTED.wait_timeout(pool, LINGER).unwrap_or_else(PoisonError::into_inner);
            (pool, lingered) = (guard, wait.timed_out());
        }
    }
}
