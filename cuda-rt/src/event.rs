//! Events: points in a stream that the host and other streams can wait for.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cuda_sys::driver::CUevent;

use crate::device::{Device, Fence, chores};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::status::ExecutionStatus;
use crate::stream::Stream;
use crate::stream::capture::{self, Segment};
use crate::wait::{self, Completion, Watch};

/// The point that a stream's work had reached when [`Stream::record`] was called.
///
/// Wait for it on the host, on another stream, or with `.await`. Buffers need no events: their
/// uses are ordered for you.
///
/// ```no_run
/// # async fn demo(stream: &cuda_rt::Stream) -> cuda_rt::Result<()> {
/// let zeros = stream.zeros::<f32>(1 << 20)?;
/// stream.record()?.await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "CUevent", alias = "cudaEvent_t")]
pub struct Event(Arc<Recorded>);

struct Recorded {
    fence: Arc<Fence>,
    /// `None` for a foreign event, which may be recorded again.
    place: Option<(u64, u64)>,
    captured: Option<Segment>,
    /// After a fault the driver reports it even for events that had finished.
    seen_complete: AtomicBool,
    _device: Device,
}

impl Recorded {
    fn real(&self, call: &'static str) -> Result<&Fence> {
        let why = "the event was recorded in a capture, where it only orders streams; record one after a replay";
        if self.captured.is_some() { Err(capture::error(call, why)) } else { Ok(&self.fence) }
    }

    fn poll(&self, poll: impl FnOnce() -> Result<bool>) -> Result<bool> {
        if self.seen_complete.load(Ordering::Acquire) {
            return Ok(true);
        }
        let complete = poll()?;
        if complete && self.place.is_some() {
            self.seen_complete.store(true, Ordering::Release);
        }
        Ok(complete)
    }

    fn query(&self, call: &'static str) -> Result<bool> {
        self.poll(|| self.real(call)?.query(call))
    }
}

impl Watch for Recorded {
    fn outcome(&self) -> Option<Result<()>> {
        self.query("Event::wait").map(|complete| complete.then_some(())).transpose()
    }

    fn tidy(&self) {
        chores::tidy();
    }

    fn place(&self) -> Option<(u64, u64)> {
        self.place
    }
}

impl Event {
    pub(crate) fn new(
        device: &Device,
        fence: Arc<Fence>,
        place: Option<(u64, u64)>,
        captured: Option<Segment>,
    ) -> Self {
        let seen_complete = AtomicBool::new(false);
        Self(Arc::new(Recorded { fence, place, captured, seen_complete, _device: device.clone() }))
    }

    /// `Submitted`, `Complete` or `Error`: CUDA tells no more of an event. For all five states, see
    /// [`Stream::track`].
    pub fn status(&self) -> ExecutionStatus {
        match self.is_complete() {
            Ok(false) => ExecutionStatus::Submitted,
            Ok(true) => ExecutionStatus::Complete,
            // A stream callback may not ask the driver.
            Err(error) if error.kind() == ErrorKind::WouldDeadlock => ExecutionStatus::Submitted,
            Err(_) => ExecutionStatus::Error,
        }
    }

    /// Whether the work has finished. Where the status is `Error`, this returns the failure.
    #[doc(alias = "cuEventQuery", alias = "cudaEventQuery")]
    pub fn is_complete(&self) -> Result<bool> {
        self.0.query("Event::is_complete")
    }

    /// Blocks until the work has finished.
    #[doc(alias = "cuEventSynchronize", alias = "cudaEventSynchronize")]
    pub fn wait(&self) -> Result<()> {
        const CALL: &str = "Event::wait";
        self.0.poll(|| self.0.real(CALL)?.wait(CALL).map(|()| true))?;
        chores::run();
        Ok(())
    }

    /// Like [`Event::wait`], but fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        wait::block("Event::wait_timeout", &*self.0, timeout)
    }

    /// The device time from `start` to this event, to about a microsecond. It waits for both, and
    /// both must come from [`Stream::record_timed`].
    #[doc(alias = "cuEventElapsedTime", alias = "cudaEventElapsedTime")]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        const CALL: &str = "Event::elapsed_since";
        let (from, to) = (start.0.real(CALL)?, self.0.real(CALL)?);
        if from.is_untimed() || to.is_untimed() {
            return Err(Error::invalid(CALL, "both events must come from `Stream::record_timed`"));
        }
        start.wait()?;
        self.wait()?;
        let _current = to.context().enter(CALL)?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the output is writable.
        unsafe { driver!(cuEventElapsedTime(&mut milliseconds, from.raw(), to.raw())) }?;
        Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).map_err(|_| {
            Error::invalid(CALL, format!("the start came {} ms after the end", -milliseconds))
        })
    }

    /// The driver's handle, valid while this event lives. Wait for it, but do not record it again.
    pub fn as_raw(&self) -> CUevent {
        self.0.fence.raw()
    }

    pub(crate) fn fence(&self) -> &Arc<Fence> {
        &self.0.fence
    }

    pub(crate) fn place(&self) -> Option<(u64, u64)> {
        self.0.place
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        Completion::new(self.0)
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.clone().into_future()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("raw", &self.as_raw()).finish_non_exhaustive()
    }
}

impl Stream {
    /// An event that completes with the work queued so far.
    #[doc(alias = "cuEventRecord", alias = "cudaEventRecord", alias = "cuEventCreate")]
    pub fn record(&self) -> Result<Event> {
        self.record_event("Stream::record", false)
    }

    /// Like [`Stream::record`], with a time stamp for [`Event::elapsed_since`].
    pub fn record_timed(&self) -> Result<Event> {
        self.record_event("Stream::record_timed", true)
    }

    fn record_event(&self, call: &'static str, timed: bool) -> Result<Event> {
        let _current = self.queue().context().enter(call)?;
        let mut turn = capture::turn(self.queue(), call)?;
        turn.occupy(call, usize::from(timed))?;
        let fence = turn.record(timed)?;
        Ok(Event::new(self.device(), fence, Some(turn.place()), capture::segment()))
    }

    /// Makes later work on this stream wait for `event`, which may be another device's. The host
    /// does not wait.
    #[doc(alias = "cuStreamWaitEvent", alias = "cudaStreamWaitEvent")]
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        const CALL: &str = "Stream::wait_for";
        let _current = self.queue().context().enter(CALL)?;
        let fence = match (capture::segment(), event.0.captured) {
            (Some(now), Some(then)) if now == then => &event.0.fence,
            // All of an earlier segment comes before all of this one.
            (Some(now), Some(then)) if now.capture == then.capture => return Ok(()),
            (Some(_), _) if event.0.query(CALL)? => return Ok(()),
            (Some(_), _) => {
                let why = "a graph cannot wait for an event from outside it; wait for it before the replay";
                return Err(capture::error(CALL, why));
            }
            (None, _) => event.0.real(CALL)?,
        };
        capture::turn(self.queue(), CALL)?.wait(fence)
    }
}

static_assertions::assert_impl_all!(Event: Send, Sync);
