//! A thread that does a job at each tick, so that an idle program gives its memory back.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use crate::base::sync::{AtomicBool, Mutex, Rank};
use crate::base::time::IDLE_TICK;

pub(super) struct Janitor {
    thread: Mutex<Option<JoinHandle<()>>>,
    is_stopped: Arc<AtomicBool>,
}

impl Janitor {
    pub(super) fn new() -> Self {
        Self { thread: Mutex::new(Rank::Leaf, None), is_stopped: Arc::default() }
    }

    /// Starts the thread, unless it runs. If it cannot be started, the next call tries again.
    pub(super) fn start(&self, job: impl Fn() + Send + 'static) {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let is_stopped = self.is_stopped.clone();
            let builder = thread::Builder::new().name("cuda-rt-memory".into());
            *thread = builder.spawn(move || run(&is_stopped, job)).ok();
        }
    }

    /// Returns once the thread has ended, and has dropped its job.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        let Some(thread) = self.thread.lock().take() else { return };
        thread.thread().unpark();
        let _ = thread.join();
    }
}

fn run(is_stopped: &AtomicBool, job: impl Fn()) {
    let mut last_tick = Instant::now();
    while !is_stopped.load(Relaxed) {
        match IDLE_TICK.checked_sub(last_tick.elapsed()) {
            Some(rest) => thread::park_timeout(rest),
            None => {
                last_tick = Instant::now();
                job();
            }
        }
    }
}
