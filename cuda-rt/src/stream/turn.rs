//! The right to add work to a stream.
//!
//! Invariant: work is added only during a [`Turn`]. So whoever takes a turn and records a fence
//! knows that the fence follows all work whose ordering has been decided. No thread takes two turns
//! at once, and none waits for the device during one, except where the driver itself blocks.

use std::any::Any;
use std::sync::{Arc, MutexGuard};

use cuda_sys::driver::{self as sys, CUstream};

use super::Queue;
use super::spares::Spares;
use crate::device::{Fence, Hold, Holds, obstacle};
use crate::error::{Error, ErrorKind, Result, driver, finished};
use crate::process::lock;

/// What another module keeps with a stream.
type Attachment = Box<dyn Any + Send>;

#[derive(Debug, Default)]
pub(super) struct State {
    /// During a capture, the end of the real work.
    captured: Option<Arc<Fence>>,
    /// Recorded in the open capture. The driver crashes if one is reused before that has ended.
    captured_events: Vec<Arc<Fence>>,
    /// How many threads use the raw stream outside a turn. No capture may start meanwhile.
    borrowers: usize,
    holds: Holds,
    fences: u64,
    /// A set of uses that needed no ordering, and `fences` at that time.
    checked: (u64, u64),
    pub(super) spares: Spares,
    /// Dropped once the stream's work has ended.
    attachment: Option<Attachment>,
}

/// The right to add work to a stream. Its context must be current.
pub(crate) struct Turn<'a> {
    queue: &'a Queue,
    state: MutexGuard<'a, State>,
    /// Dropped after the lock, since dropping a stream can run any clean-up.
    _kept: Option<Box<[Arc<Queue>]>>,
}

/// Keeps captures off a stream.
pub(crate) struct Borrow<'a>(&'a Queue);

impl Queue {
    /// A turn whether or not the stream is being captured.
    #[inline]
    pub(crate) fn any_turn(&self) -> Turn<'_> {
        Turn { queue: self, state: lock(&self.state), _kept: None }
    }

    /// A turn for real work.
    #[inline]
    pub(crate) fn turn(&self, call: &'static str) -> Result<Turn<'_>> {
        let turn = self.any_turn();
        if turn.is_captured() {
            let why = "another thread is capturing this stream; use another stream, or wait for the capture to end";
            return Err(Error::new(ErrorKind::Capture, call, why));
        }
        Ok(turn)
    }

    /// A turn for a drop, which must not wait for a thread that is stuck behind a gate.
    #[inline]
    pub(crate) fn prompt_turn(&self) -> Option<Turn<'_>> {
        match self.state.try_lock() {
            Ok(state) => Some(Turn { queue: self, state, _kept: None }),
            Err(_) => obstacle::is_clear().then(|| self.any_turn()),
        }
    }
}

impl<'a> Turn<'a> {
    pub(crate) fn keeping(self, streams: Vec<Arc<Queue>>) -> Self {
        Self { _kept: Some(streams.into()), ..self }
    }

    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.queue.raw()
    }

    #[inline]
    pub(crate) fn is_captured(&self) -> bool {
        self.state.captured.is_some()
    }

    /// Whether work goes straight to the device: no capture, and no gate to count it against.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        !self.is_captured() && self.state.holds.is_empty()
    }

    pub(super) fn is_borrowed(&self) -> bool {
        self.state.borrowers > 0
    }

    pub(super) fn set_captured(&mut self, real_tail: Option<Arc<Fence>>) {
        self.state.captured = real_tail;
        self.state.captured_events.clear();
    }

    pub(crate) fn holds(&self) -> &Holds {
        &self.state.holds
    }

    pub(crate) fn hold(&mut self, hold: &Hold) {
        self.state.holds.add(hold);
    }

    #[inline]
    pub(crate) fn spares(&mut self) -> &mut Spares {
        &mut self.state.spares
    }

    pub(crate) fn attachment(&mut self) -> &mut Option<Attachment> {
        &mut self.state.attachment
    }

    /// Takes the attachment, with a fence behind the work that may use it.
    pub(crate) fn detach(&mut self) -> Result<Option<(Attachment, Arc<Fence>)>> {
        let behind = self.state.attachment.is_some().then(|| self.tail()).transpose()?;
        Ok(self.state.attachment.take().zip(behind))
    }

    /// Counts `entries` of the driver's queue, and refuses to fill it behind this thread's gate.
    #[inline]
    pub(crate) fn occupy(&mut self, call: &'static str, entries: usize) -> Result<()> {
        if self.state.holds.is_empty() || self.is_captured() {
            return Ok(());
        }
        self.state.holds.occupy(call, entries)
    }

    /// Records a fence, into the graph if the stream is being captured.
    pub(crate) fn record(&mut self, timed: bool) -> Result<Arc<Fence>> {
        self.state.fences += 1;
        let holds = self.state.holds.clone();
        // SAFETY: the stream is alive, and its context is current during a turn.
        let fence = unsafe { Fence::record(self.queue.context(), self.raw(), timed, holds) }?;
        let fence = Arc::new(fence);
        if self.is_captured() {
            self.state.captured_events.push(fence.clone());
        }
        Ok(fence)
    }

    /// Where the last fence stands: this stream, and its place there.
    pub(crate) fn place(&self) -> (u64, u64) {
        (self.queue.id(), self.state.fences)
    }

    /// Whether the set of uses called `set` was the last to be [`Self::note_checked`], and is still
    /// in order: a stream loses a right only after a fence has been recorded on it.
    #[inline]
    pub(crate) fn has_checked(&self, set: u64) -> bool {
        self.state.checked == (set, self.state.fences)
    }

    pub(crate) fn note_checked(&mut self, set: u64) {
        self.state.checked = (set, self.state.fences);
    }

    /// A fence behind all real work, also during a capture.
    pub(crate) fn tail(&mut self) -> Result<Arc<Fence>> {
        self.state.captured.clone().map_or_else(|| self.record(false), Ok)
    }

    /// Like [`Self::tail`], but `None` if no real work is left or can still run.
    pub(crate) fn busy_tail(&mut self) -> Result<Option<Arc<Fence>>> {
        if !self.is_captured() && self.is_idle().unwrap_or_else(|error| error.is_fatal()) {
            return Ok(None);
        }
        self.tail().map(Some)
    }

    /// Orders later work after `fence`.
    pub(crate) fn wait(&mut self, fence: &Fence) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        unsafe { driver!(cuStreamWaitEvent(self.raw(), fence.raw(), 0)) }?;
        if !self.is_captured() {
            self.state.holds.merge(fence.holds());
        }
        Ok(())
    }

    /// The stream must not be captured.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        finished("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw()) })
    }

    pub(crate) fn into_borrow(mut self) -> Borrow<'a> {
        self.state.borrowers += 1;
        Borrow(self.queue)
    }
}

impl Borrow<'_> {
    /// The stream's context must be current.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { driver!(cuStreamSynchronize(self.0.raw())) }
    }

    /// Like [`Self::synchronize`], but even a failure returns only once no work is running.
    pub(crate) fn synchronize_surely(&self) -> Result<()> {
        self.synchronize().inspect_err(|_| {
            while self.0.any_turn().is_idle().is_ok_and(|idle| !idle) {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        })
    }
}

impl Drop for Borrow<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).borrowers -= 1;
    }
}
