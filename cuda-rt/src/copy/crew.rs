//! The threads that help with large copies.
//!
//! They start with the first copy that wants them, and end after a second without one. Starting
//! threads for each copy would cost more than they save below 32 MiB.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::process::{self, lock};

const LINGER: Duration = Duration::from_secs(1);

struct Offer {
    /// Valid while the offer is posted, or counted in `running`.
    job: &'static (dyn Fn() + Sync),
    places: usize,
    running: Arc<AtomicUsize>,
}

struct Crew {
    offers: Vec<Offer>,
    threads: usize,
}

static CREW: Mutex<Crew> = Mutex::new(Crew { offers: Vec::new(), threads: 0 });
static OFFERED: Condvar = Condvar::new();

/// Withdraws an offer and waits for those who took it, also during a panic.
struct Posted(Arc<AtomicUsize>);

impl Drop for Posted {
    fn drop(&mut self) {
        lock(&CREW).offers.retain(|offer| !Arc::ptr_eq(&offer.running, &self.0));
        while self.0.load(Ordering::Acquire) > 0 {
            std::thread::yield_now();
        }
    }
}

/// Runs `own` on this thread, and meanwhile `job` on up to `helpers` others, of which there may be
/// none. The crew does not grow beyond the largest request, however many threads ask at once.
pub(super) fn with_helpers<T>(
    helpers: usize,
    job: &(dyn Fn() + Sync),
    own: impl FnOnce() -> T,
) -> T {
    let posted = Posted(Arc::default());
    // SAFETY: `posted` is dropped before `job`'s borrow ends, and then no thread has the job.
    let job = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(job) };
    let mut crew = lock(&CREW);
    crew.offers.push(Offer { job, places: helpers, running: posted.0.clone() });
    let missing = helpers.saturating_sub(crew.threads);
    crew.threads += missing;
    drop(crew);
    // Each helper wakes two more, so that this thread can start copying.
    OFFERED.notify_one();
    for _ in 0..missing {
        if std::thread::Builder::new().name("cuda-rt-copy".into()).spawn(serve).is_err() {
            lock(&CREW).threads -= 1;
        }
    }
    own()
}

fn serve() {
    let mut crew = lock(&CREW);
    let mut lingered = false;
    loop {
        if let Some(offer) = crew.offers.iter_mut().find(|offer| offer.places > 0) {
            offer.places -= 1;
            offer.running.fetch_add(1, Ordering::Relaxed);
            let (job, running, more) = (offer.job, offer.running.clone(), offer.places.min(2));
            drop(crew);
            (0..more).for_each(|_| OFFERED.notify_one());
            process::contain(job);
            running.fetch_sub(1, Ordering::Release);
            (crew, lingered) = (lock(&CREW), false);
        } else if lingered {
            crew.threads -= 1;
            return;
        } else {
            let (guard, wait) =
                OFFERED.wait_timeout(crew, LINGER).unwrap_or_else(PoisonError::into_inner);
            (crew, lingered) = (guard, wait.timed_out());
        }
    }
}
