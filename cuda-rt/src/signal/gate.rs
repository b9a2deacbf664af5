//! Holding a stream until the host says go.

use std::marker::PhantomData;

use super::{HostSignal, MemOp, Until};
use crate::base::error::Result;
use crate::base::process;
use crate::base::source_line::SourceLine;
use crate::driver::settings::SETTINGS;
use crate::stream::{Operation, Stream, capture, submit};
use crate::track::GateState;
use crate::track::blocker::{Blocker, Kind};
use crate::track::deferred::{self, Collect};

/// Holds a stream's later work until it is opened or dropped.
///
/// A gate stays on the thread that made it. So that thread's blocking calls on work behind it are
/// known to be deadlocks, and fail with [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock).
///
/// ```no_run
/// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
/// let gate = stream.gate()?;
/// let zeros = stream.zeros::<u8>(16)?; // Queued, but not run.
/// assert!(stream.synchronize().is_err());
/// gate.open();
/// stream.synchronize()?;
/// # Ok::<(), cuda_rt::Error>(())
/// ```
///
/// # Room
///
/// The thread may queue 128 operations on each stream that its gate holds. More give `WouldDeadlock`.
///
/// | Work | Counts as |
/// |---|---|
/// | A launch, a copy, a fill, a memory operation or a timed event | 1. A launch counts once more for each 4 KiB of arguments |
/// | A callback or a prefetch | 16. A callback right after another counts as 1 |
/// | A semaphore's wait or signal | 4 |
/// | A replay | 4, and what its nodes count as |
/// | A call of a library | The most kernels that it launches |
/// | An allocation, an event, or a wait for one | 0 |
#[derive(Debug)]
#[must_use = "a gate opens when it is dropped"]
pub struct Gate(SendGate, PhantomData<*const ()>);

/// A [`Gate`] that any thread or task may open. Blocking calls behind it wait, so a deadlock is
/// yours to avoid.
#[derive(Debug)]
#[must_use = "a gate opens when it is dropped"]
pub struct SendGate {
    signal: HostSignal<u32>,
    state: GateState,
    blocker: Option<Blocker>,
}

impl Stream {
    /// Holds the work that is queued from now on.
    ///
    /// # Errors
    /// [`Capture`](crate::ErrorKind::Capture) in a capture,
    /// [`Unsupported`](crate::ErrorKind::Unsupported) under `CUDA_LAUNCH_BLOCKING=1`, and those of
    /// [queued work](crate::Error#errors-of-queued-work).
    #[track_caller]
    pub fn gate(&self) -> Result<Gate> {
        const CALL: &str = "Stream::gate";
        let _line = SourceLine::enter();
        let advice = "put a gate before the replay, or wait for a `HostSignal` in the graph";
        capture::refuse(CALL, advice)?;
        SETTINGS.check_launches_return(CALL)?;
        let signal = HostSignal::new(self.device(), 0)?;
        let blocker = Blocker::raise(self.device().context(), CALL, Kind::Gate)?;
        let state = GateState::new(self.device().ordinal());
        let gate = SendGate { signal, state, blocker: Some(blocker) };
        let operation =
            Operation { may_wait: true, instead_of_capture: Some(advice), ..Operation::new(CALL) };
        submit(self, operation, [gate.signal.used()], |guard| {
            guard.add_gate(&gate.state);
            // SAFETY: the submission uses the signal.
            unsafe { MemOp::wait(&gate.signal, Until::Equal(1)).queue(guard) }
        })?;
        Ok(Gate(gate, PhantomData))
    }
}

impl Gate {
    /// Lets the stream go on.
    pub fn open(self) {}

    /// Gives up the deadlock checks, so that the gate can move to another thread.
    pub fn into_send(self) -> SendGate {
        self.0.state.let_any_thread_open();
        self.0
    }
}

impl SendGate {
    /// Lets the stream go on.
    pub fn open(self) {}
}

impl Drop for SendGate {
    fn drop(&mut self) {
        if !process::forked() {
            self.state.open();
            self.signal.store(1);
            self.blocker = None;
            deferred::collect(Collect::Most);
        }
    }
}

static_assertions::assert_not_impl_any!(Gate: Send);
static_assertions::assert_impl_all!(SendGate: Send, Sync);
