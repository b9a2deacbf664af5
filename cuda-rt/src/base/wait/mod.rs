//! Waiting for work, from a thread or from any executor.
//!
//! Everything here polls. Callbacks cannot be trusted: after a fault CUDA never runs a queued host
//! function, and OpenCL either drops a completion callback or reports success.

mod forecast;
mod poller;
mod schedule;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub(crate) use forecast::Forecast;
use schedule::Times;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::{process, time};

/// Work whose end can be seen without blocking.
pub(crate) trait Watch: Send + Sync + 'static {
    /// `None` while the work is pending.
    fn outcome(&self) -> Option<Result<()>>;

    /// What the poller asks. The task that the poller wakes then asks for the outcome.
    fn may_have_ended(&self) -> bool {
        self.outcome().is_some()
    }

    /// Called on the waiting thread once it has seen the outcome.
    fn finish(&self) {}

    /// The id of a timeline, and a stamp. Of the work on one timeline only the first needs a look.
    fn place(&self) -> Option<(u64, u64)> {
        None
    }

    /// What waits for such work have taken lately.
    fn forecast(&self) -> Option<&Forecast> {
        None
    }
}

/// Blocks until the work ends. `Duration::MAX` is no limit.
pub(crate) fn block(call: &'static str, work: &dyn Watch, timeout: Duration) -> Result<()> {
    process::check(call)?;
    let Some(outcome) = time::poll(timeout, |_| work.outcome()) else {
        let why = format!("still pending after {timeout:?}");
        return Err(Error::new(ErrorKind::TimedOut, call, why));
    };
    work.finish();
    outcome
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
            if let Some(forecast) = this.work.forecast()
                && let Some(since) = this.first_poll
            {
                forecast.learn(since.elapsed());
            }
            this.work.finish();
            return Poll::Ready(outcome);
        }
        let now = Instant::now();
        let since = *this.first_poll.get_or_insert(now);
        let eager = this.work.forecast().map_or(Forecast::UNKNOWN, Forecast::eager_ages);
        if eager.contains(&(now - since)) {
            context.waker().wake_by_ref();
        } else {
            let eager_from = since + eager.start;
            let times = Times { since, wake_at: (eager_from > now).then_some(eager_from) };
            this.ticket = Some(poller::watch(this.work.clone(), times, context.waker().clone())?);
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
