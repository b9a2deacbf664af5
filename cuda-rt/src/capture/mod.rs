//! This thread's open capture.
//!
//! A capture belongs to a thread, and takes in every stream that the thread uses meanwhile. The
//! driver's relaxed mode forbids nothing; we refuse what would break the capture before the driver
//! sees it.

mod body;
mod eager;
mod memory;
mod source;
mod splice;
mod state;
mod streams;
mod survivors;
mod temporaries;
mod uses;

use std::cell::{Cell, RefCell};
use std::mem::{ManuallyDrop, take};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use body::Handles;
pub(crate) use body::{Body, BodyKind, begin_body, note_handle_dropped, note_handle_made, spoil};
use cuda_sys::driver::CUgraph;
pub(crate) use eager::eagerly;
pub(crate) use memory::{Purpose, temporary};
pub(crate) use source::{SourceGraph, edges_of, node_handles};
pub(crate) use state::{BufferState, Fills, check_real_use, note_real_use};
use streams::Streams;
pub(crate) use streams::frontier;
pub(crate) use survivors::Displaced;
use survivors::Upkeep;
pub(crate) use temporaries::Part;
use temporaries::Temporaries;
use uses::Uses;

use crate::cleanup::blocker::{Kind, SyncBlocker};
use crate::cleanup::deferred::{self, Collect};
use crate::device::{Device, Green, RawEvent};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::CapturedLaunch;
use crate::memory::arena::Arena;
use crate::process::Raw;
use crate::stream::{Stream, StreamGuard};
use crate::submit::Operation;
use crate::track::{KeptUse, Use};

/// A capture, and a segment of it. Each conditional node starts two: its body, and what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) capture: u64,
    index: u64,
}

struct CaptureSession {
    segment: Segment,
    streams: Streams,
    uses: Uses,
    temporaries: Temporaries,
    /// Our own temporaries, in a capture with no pool.
    scratch: Temporaries,
    /// The whole graph, once its first segment has ended.
    graph: Option<SourceGraph>,
    /// The bodies of conditional nodes, which `graph` owns.
    bodies: Vec<Raw<CUgraph>>,
    /// Bodies that have begun and not ended well.
    unfinished_bodies: usize,
    /// One for each body that the capture is in, the outermost first.
    open_bodies: Vec<Handles>,
    may_wait: bool,
    _blocker: SyncBlocker,
}

/// A finished capture.
pub(crate) struct Captured {
    pub(crate) source: SourceGraph,
    /// The bodies of conditional nodes, which `source` owns.
    pub(crate) bodies: Vec<Raw<CUgraph>>,
    /// Each of the user's launches, with what it uses.
    pub(crate) launches: Vec<(CapturedLaunch, Vec<KeptUse>)>,
    pub(crate) other_uses: Vec<KeptUse>,
    /// The memory that it shares with other graphs.
    pub(crate) pool: Option<Arc<Arena>>,
    pub(crate) displaced: Vec<Displaced>,
    pub(crate) fills: Fills,
    /// The closure has put a new buffer in the place of an input, as `x = f(x)` does. Called again it
    /// would read the new one, but the graph goes on reading the old.
    pub(crate) rebinds_input: bool,
    /// Some of the work may wait for the host or for a peer.
    pub(crate) may_wait: bool,
    /// The partitions that it may have nodes in.
    pub(crate) partitions: Vec<Arc<Green>>,
    pub(crate) device: Device,
}

/// Whether a thread has a session, and whether its work goes into that.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Closed,
    Paused,
    Active,
}

thread_local! {
    /// It is apart from the session, so that a launch reads only one byte.
    static MODE: Cell<Mode> = const { Cell::new(Mode::Closed) };
    // No destructor, so that it works inside other thread-locals' destructors.
    static SESSION: ManuallyDrop<RefCell<Option<CaptureSession>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Whether the work that this thread queues now is captured.
#[inline]
pub(crate) fn is_active() -> bool {
    MODE.get() == Mode::Active
}

/// Whether this thread has a capture, even while it works [`eagerly`].
#[inline]
pub(crate) fn is_open() -> bool {
    MODE.get() != Mode::Closed
}

/// Fails during a capture, saying what to do instead.
#[inline]
pub(crate) fn refuse(call: &'static str, advice: &str) -> Result<()> {
    if is_active() {
        Err(error(call, format!("this cannot be captured; {advice}")))
    } else {
        Ok(())
    }
}

pub(crate) fn error(call: &'static str, why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Capture, call, why)
}

/// `f` drops no resource, and calls nothing of the user's.
fn with<T>(call: &'static str, f: impl FnOnce(&mut CaptureSession) -> Result<T>) -> Result<T> {
    SESSION.with(|session| match session.try_borrow_mut().as_deref_mut() {
        Ok(Some(session)) => f(session),
        _ => Err(error(call, "no capture is open on this thread")),
    })
}

pub(crate) fn segment() -> Option<Segment> {
    is_active().then(|| with("Stream::capture", |session| Ok(session.segment)).ok()).flatten()
}

/// Whether this thread is capturing the body of a conditional node.
pub(crate) fn in_conditional() -> bool {
    is_active() && with("Stream::capture", |session| Ok(session.uses.in_body())).unwrap_or(false)
}

/// Runs `work`, and captures what it queues. However it ends, the streams work as before.
pub(crate) fn run<R>(
    stream: &Stream,
    call: &'static str,
    pool: Option<&Arc<Arena>>,
    work: impl FnOnce(&Stream) -> Result<R>,
) -> Result<(Captured, R)> {
    let _current = stream.queue().context().enter(call)?;
    let _open = Open::begin(stream, call, pool)?;
    let value = work(stream)?;
    let mut captured = finish(stream, call, pool)?;
    // A closure that returns a buffer may only have consumed its input, which any replay can repeat.
    captured.rebinds_input &= !std::mem::needs_drop::<R>();
    Ok((captured, value))
}

/// Ends the session when dropped.
struct Open(());

impl Open {
    fn begin(root: &Stream, call: &'static str, pool: Option<&Arc<Arena>>) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if is_open() {
            return Err(error(
                call,
                "this thread is capturing already; call the inner closure directly",
            ));
        }
        let session = CaptureSession {
            _blocker: SyncBlocker::raise(root.device().ordinal(), call, Kind::Capture)?,
            segment: Segment { capture: NEXT.fetch_add(1, Relaxed), index: 0 },
            streams: Streams::new(root, call)?,
            uses: Uses::default(),
            temporaries: Temporaries::new(root.device(), pool),
            scratch: Temporaries::new(root.device(), None),
            graph: None,
            bodies: Vec::new(),
            unfinished_bodies: 0,
            open_bodies: Vec::new(),
            may_wait: false,
        };
        SESSION.with(|slot| slot.replace(Some(session)));
        MODE.set(Mode::Paused);
        let open = Self(());
        with(call, |session| session.streams.start(call, None))?;
        MODE.set(Mode::Active);
        Ok(open)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        MODE.set(Mode::Closed);
        if let Some(mut session) = SESSION.with(|slot| slot.take())
            && session.streams.is_capturing()
        {
            let _ = session.stop("Stream::capture");
        }
        deferred::collect(Collect::Most);
    }
}

fn finish(root: &Stream, call: &'static str, pool: Option<&Arc<Arena>>) -> Result<Captured> {
    let Upkeep { uses, copies, displaced, may_replace_input } = survivors::finish(root, call)?;
    let mut captured = with(call, |session| session.finish(call, pool))?;
    captured.other_uses.extend(uses);
    captured.displaced = displaced;
    captured.rebinds_input = may_replace_input;
    let _current = captured.device.context().enter(call)?;
    // SAFETY: the graph is locked, the points are from its capture, and its uses keep the memory.
    unsafe { splice::splice(&captured.device, captured.source.lock().get(), &copies) }?;
    Ok(captured)
}

impl CaptureSession {
    /// Ends the last segment, and hands over what was captured.
    fn finish(&mut self, call: &'static str, pool: Option<&Arc<Arena>>) -> Result<Captured> {
        self.stop(call)?;
        let Some(source) = self.graph.take_if(|_| self.unfinished_bodies == 0) else {
            let why = "the body of a conditional failed, so the graph is incomplete";
            return Err(error(call, why));
        };
        let fills = self.uses.take_fills();
        let mut launches = Vec::new();
        let mut other_uses = Vec::new();
        for (launch, uses) in self.uses.take_steps() {
            match launch {
                Some(launch) => launches.push((launch, uses)),
                None => other_uses.extend(uses),
            }
        }
        Ok(Captured {
            source,
            bodies: take(&mut self.bodies),
            launches,
            other_uses,
            pool: pool.cloned(),
            displaced: Vec::new(),
            fills,
            rebinds_input: false,
            may_wait: self.may_wait,
            partitions: take(&mut self.streams.partitions),
            device: self.streams.device().clone(),
        })
    }

    /// Ends the segment. The first one to end gives us the whole graph.
    fn stop(&mut self, call: &'static str) -> Result<()> {
        self.segment.index += 1;
        match self.streams.stop(call) {
            Ok(raw) => {
                let context = self.streams.device().context();
                // SAFETY: the driver made this graph for the capture, and has handed it over.
                self.graph.get_or_insert_with(|| unsafe { SourceGraph::new(context, raw) });
                Ok(())
            }
            Err(error) => {
                // The driver may have destroyed the graph of a broken capture.
                self.graph.take().into_iter().for_each(SourceGraph::abandon);
                Err(error)
            }
        }
    }
}

/// Takes `stream` into the capture, and adds the edges that `uses` need before its next work.
pub(crate) fn order<'s>(
    stream: &'s Stream,
    operation: &Operation,
    uses: Vec<Use<'_>>,
) -> Result<StreamGuard<'s>> {
    let call = operation.call;
    with(call, |session| {
        let member = session.streams.fork(stream, call)?;
        session.may_wait |= operation.may_wait;
        session.uses.order(&mut session.streams, member, operation, &uses)
    })?;
    stream.queue().lock_any(call)
}

/// Says that the work captured last is a launch of the user's.
pub(crate) fn note_launch(call: &'static str, launch: CapturedLaunch) -> Result<()> {
    with(call, |session| {
        session.uses.note_launch(launch);
        Ok(())
    })
}

/// Takes on the partitions that an inner graph has nodes in, and the buffers that it fills.
pub(crate) fn note_inner_graph(call: &'static str, inner: &Captured) -> Result<()> {
    with(call, |session| {
        inner.partitions.iter().for_each(|green| session.streams.note_partition(green));
        session.uses.fills.add_all(&inner.fills);
        Ok(())
    })
}

/// Records an event on a captured stream.
pub(crate) fn record(
    guard: &StreamGuard<'_>,
    call: &'static str,
    is_timed: bool,
) -> Result<Arc<RawEvent>> {
    with(call, |session| session.streams.record(guard, is_timed))
}

/// Lets other streams of the capture wait for exactly the work that `stream` has so far.
pub(crate) fn checkpoint(stream: &Stream, call: &'static str) -> Result<()> {
    with(call, |session| {
        let member = session.streams.fork(stream, call)?;
        session.streams.checkpoint(member, call)
    })
}

/// Takes `stream` into the capture, unless it cannot be captured here.
pub(crate) fn admit(stream: &Stream, call: &'static str) -> Result<()> {
    with(call, |session| session.streams.fork(stream, call).map(drop))
}
