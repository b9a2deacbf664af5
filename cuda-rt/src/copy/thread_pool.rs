//! The threads that help with large copies.
//!
//! They start with the first copy that wants them, and end after a second without one. Starting
//! threads for each copy would cost more than they save below 32 MiB.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use crate::base::process;
use crate::base::sync::{Condvar, Mutex, Rank};
use crate::base::time::{self, COPY_THREAD_LINGER};

struct Task {
    /// Valid while the task is posted, or counted in `running`.
    job: &'static (dyn Fn() + Sync),
    /// How many more threads may join in.
    free_seats: usize,
    /// How many threads are in the job. It also tells this task from others.
    running: Arc<AtomicUsize>,
}

struct ThreadPool {
    tasks: Vec<Task>,
    threads: usize,
}

static POOL: Mutex<ThreadPool> =
    Mutex::new(Rank::Leaf, ThreadPool { tasks: Vec::new(), threads: 0 });
static POSTED: Condvar = Condvar::new();

/// When dropped, also by a panic, it withdraws a task and waits for the threads that took it.
struct PostedTask {
    running: Arc<AtomicUsize>,
}

impl Drop for PostedTask {
    fn drop(&mut self) {
        POOL.lock().tasks.retain(|task| !Arc::ptr_eq(&task.running, &self.running));
        time::wait_for_copy_thread(|| self.running.load(Ordering::Acquire) == 0);
    }
}

/// Runs `own` on this thread, and meanwhile `job` on up to `helpers` others, of which there may be
/// none. The pool does not grow beyond the largest request, however many threads ask at once.
pub(super) fn with_helpers<T>(
    helpers: usize,
    job: &(dyn Fn() + Sync),
    own: impl FnOnce() -> T,
) -> T {
    let posted = PostedTask { running: Arc::default() };
    // SAFETY: `posted` is dropped before `job`'s borrow ends, and then no thread has the job.
    let job = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(job) };
    let mut pool = POOL.lock();
    pool.tasks.push(Task { job, free_seats: helpers, running: posted.running.clone() });
    let missing = helpers.saturating_sub(pool.threads);
    pool.threads += missing;
    drop(pool);
    // A thread takes some 50 µs to wake, so having each wake the next would be slower.
    for _ in missing..helpers {
        POSTED.notify_one();
    }
    for _ in 0..missing {
        if std::thread::Builder::new().name("cuda-rt-copy".into()).spawn(serve).is_err() {
            POOL.lock().threads -= 1;
        }
    }
    own()
}

/// What each thread of the pool runs.
fn serve() {
    let mut idle_since = Instant::now();
    let mut pool = POOL.lock();
    loop {
        if let Some(task) = pool.tasks.iter_mut().find(|task| task.free_seats > 0) {
            task.free_seats -= 1;
            task.running.fetch_add(1, Ordering::Relaxed);
            let job = task.job;
            let running = task.running.clone();
            drop(pool);
            process::contain(job);
            running.fetch_sub(1, Ordering::Release);
            idle_since = Instant::now();
            pool = POOL.lock();
        } else if let Some(time_left) = COPY_THREAD_LINGER.checked_sub(idle_since.elapsed()) {
            pool = pool.wait(&POSTED, time_left);
        } else {
            pool.threads -= 1;
            return;
        }
    }
}
