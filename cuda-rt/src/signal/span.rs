//! Stream work whose progress the host can see.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use super::{HostSignal, MemOp};
use crate::device::{Holds, chores};
use crate::error::Result;
use crate::event::Event;
use crate::ordering::{Access, enqueue};
use crate::status::ExecutionStatus;
use crate::stream::{Stream, capture};
use crate::wait::{self, Completion, Watch};

/// The values of a span's marker after 0.
const STARTED: u32 = 1;
const ENDED: u32 = 2;

/// The work that [`Stream::track`] queued, which reports all five [`ExecutionStatus`] values.
///
/// | Status | When |
/// |---|---|
/// | `Queued` | a closed [`Gate`](crate::Gate) stands before it |
/// | `Submitted` | until the device reaches it |
/// | `Running` | between its start and its end |
/// | `Complete` | after its end, even if the device faults later |
/// | `Error` | the device faulted before its end |
///
/// The status never goes backwards.
///
/// ```no_run
/// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
/// let (span, _zeros) = stream.track(|stream| stream.zeros::<f32>(1 << 28))?;
/// println!("{}", span.status());
/// span.wait()?;
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone)]
pub struct Span(Arc<Tracked>);

struct Tracked {
    marker: HostSignal<u32>,
    gates: Holds,
    end: Event,
    /// The furthest status reported, as its place in `ExecutionStatus::ALL`.
    furthest: AtomicU8,
}

impl Tracked {
    /// The marker outranks the event, which reports a fault that came after it too.
    fn is_complete(&self, event: impl FnOnce(&Event) -> Result<bool>) -> Result<bool> {
        let ended = || self.marker.load() == ENDED;
        if ended() {
            return Ok(true);
        }
        event(&self.end).or_else(|error| if ended() { Ok(true) } else { Err(error) })
    }
}

impl Watch for Tracked {
    fn outcome(&self) -> Option<Result<()>> {
        self.is_complete(Event::is_complete).map(|complete| complete.then_some(())).transpose()
    }

    fn tidy(&self) {
        chores::tidy();
    }

    fn place(&self) -> Option<(u64, u64)> {
        self.end.place()
    }
}

impl Stream {
    /// Runs `work`, and tracks what it queues on this stream. Returns the span, and what `work`
    /// returned.
    pub fn track<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<(Span, R)> {
        const CALL: &str = "Stream::track";
        capture::refuse(CALL, "track the replay instead")?;
        let marker = HostSignal::new(self.device(), 0)?;
        let mark = |value| {
            enqueue(self, CALL, [(&marker.resource, Access::Read)], |turn| {
                MemOp::write(&marker, value).submit(turn).map(|()| turn.holds().clone())
            })
        };
        let gates = mark(STARTED)?;
        let value = work(self)?;
        mark(ENDED)?;
        let end = self.record()?;
        Ok((Span(Arc::new(Tracked { marker, gates, end, furthest: AtomicU8::new(0) })), value))
    }
}

impl Span {
    /// How far the work has come.
    pub fn status(&self) -> ExecutionStatus {
        let now = match self.is_complete() {
            Ok(true) => ExecutionStatus::Complete,
            Err(error) if error.is_fatal() => ExecutionStatus::Error,
            _ if self.0.marker.load() >= STARTED => ExecutionStatus::Running,
            _ if self.0.gates.any_closed() => ExecutionStatus::Queued,
            _ => ExecutionStatus::Submitted,
        };
        let place =
            ExecutionStatus::ALL.iter().position(|&status| status == now).unwrap_or(0) as u8;
        now.max(ExecutionStatus::ALL[usize::from(self.0.furthest.fetch_max(place, Relaxed))])
    }

    /// Whether the work has finished. Where the status is `Error`, this returns the failure.
    pub fn is_complete(&self) -> Result<bool> {
        self.0.is_complete(Event::is_complete)
    }

    /// Blocks until the work has finished.
    pub fn wait(&self) -> Result<()> {
        self.0.is_complete(|end| end.wait().map(|()| true)).map(drop)
    }

    /// Like [`Span::wait`], but fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        wait::block("Span::wait_timeout", &*self.0, timeout)
    }
}

impl IntoFuture for Span {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        Completion::new(self.0)
    }
}

impl IntoFuture for &Span {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.clone().into_future()
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Span").field(&self.status()).finish()
    }
}

static_assertions::assert_impl_all!(Span: Send, Sync);
