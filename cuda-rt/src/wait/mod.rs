//! Waiting for work, from a thread or from any executor.
//!
//! Everything here polls. Callbacks cannot be trusted: after a fault CUDA never runs a queued host
//! function, and OpenCL either drops a completion callback or reports success.

mod poller;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};
use crate::process;

/// Work this young is polled without sleeping: waking a thread takes longer than a small kernel.
const EAGER: Duration = Duration::from_micros(100);
/// The longest sleep between two looks at a few pending things.
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Work whose end can be seen without blocking.
pub(crate) trait Watch: Send + Sync + 'static {
    /// `None` while the work is pending.
    fn outcome(&self) -> Option<Result<()>>;

    /// Called on the waiting thread once it has seen the outcome.
    fn tidy(&self) {}

    /// A queue, and a place in it. Of the work in one queue only the first needs a look.
    fn place(&self) -> Option<(u64, u64)> {
        None
    }
}

/// How long to sleep after waiting for `waited`: lateness stays a small share of the wait.
fn nap(waited: Duration) -> Duration {
    if waited < EAGER { Duration::ZERO } else { (waited / 16).min(LONGEST_NAP) }
}

fn sleep(nap: Duration) {
    if nap.is_zero() { std::hint::spin_loop() } else { std::thread::sleep(nap) }
}

/// Blocks until the work ends. `Duration::MAX` is no limit.
pub(crate) fn block(call: &'static str, work: &dyn Watch, timeout: Duration) -> Result<()> {
    process::check(call)?;
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        if let Some(outcome) = work.outcome() {
            work.tidy();
            return outcome;
        }
        if waited >= timeout {
            return Err(Error::new(
                ErrorKind::TimedOut,
                call,
                format!("still pending after {timeout:?}"),
            ));
        }
        sleep(nap(waited).min(timeout - waited));
    }
}

/// The future of an event, a span or a signal wait.
///
/// It works on any executor, and ends with the error if the device faults. Dropping or forgetting
/// it leaves the work running.
#[must_use = "futures do nothing unless awaited"]
pub struct Completion {
    work: Arc<dyn Watch>,
    first_poll: Option<Instant>,
    ticket: Option<poller::Ticket>,
}

impl Completion {
    pub(crate) fn new(work: Arc<dyn Watch>) -> Self {
        Self { work, first_poll: None, ticket: None }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let this = &mut *self;
        process::check("Completion::poll")?;
        // The old ticket goes first, so that a wake-up is never left with an old waker alone.
        this.ticket = None;
        if let Some(outcome) = this.work.outcome() {
            this.work.tidy();
            return Poll::Ready(outcome);
        }
        let since = *this.first_poll.get_or_insert_with(Instant::now);
        if since.elapsed() < EAGER {
            context.waker().wake_by_ref();
        } else {
            this.ticket = Some(poller::watch(this.work.clone(), since, context.waker().clone())?);
        }
        Poll::Pending
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}

static_assertions::assert_impl_all!(Completion: Send, Sync, Unpin);
