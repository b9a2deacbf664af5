//! This thread's open capture.
//!
//! A capture belongs to a thread, and takes in every stream that the thread uses meanwhile. The
//! driver's relaxed mode forbids nothing; we refuse what would break the capture before the driver
//! sees it.

mod eager;
mod memory;
mod source;
mod streams;
mod temporaries;
mod uses;

use std::cell::{Cell, RefCell};
use std::mem::{ManuallyDrop, take};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys::driver::{CUgraph, CUgraphNode};
pub(crate) use eager::eagerly;
pub(crate) use memory::temporary;
pub(crate) use source::SourceGraph;
use streams::Streams;
pub(crate) use streams::frontier;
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
use crate::track::{KeptUse, Resource, Use};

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
    /// The whole graph, once its first segment has ended.
    graph: Option<SourceGraph>,
    /// The bodies of conditional nodes, which `graph` owns.
    bodies: Vec<Raw<CUgraph>>,
    /// Bodies that have begun and not ended well.
    unfinished_bodies: usize,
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
    /// The memory that it shares with other graphs, and the buffers that it copies out of that.
    pub(crate) pool: Option<Arc<Arena>>,
    pub(crate) copied_out: Vec<Arc<Resource>>,
    /// Some of the work may wait for the host or for a peer.
    pub(crate) may_wait: bool,
    /// The partitions that it may have nodes in.
    pub(crate) partitions: Vec<Arc<Green>>,
    pub(crate) device: Device,
}

thread_local! {
    /// Whether work goes into the session. It is apart, so that a launch reads only one byte.
    static IS_ACTIVE: Cell<bool> = const { Cell::new(false) };
    // No destructor, so that it works inside other thread-locals' destructors.
    static SESSION: ManuallyDrop<RefCell<Option<CaptureSession>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Whether the work that this thread queues now is captured.
#[inline]
pub(crate) fn is_active() -> bool {
    IS_ACTIVE.get()
}

/// Whether this thread has a capture, even while it works [`eagerly`].
pub(crate) fn is_open() -> bool {
    SESSION.with(|session| session.try_borrow().map_or(true, |session| session.is_some()))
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
    Ok((finish(stream, call, pool)?, value))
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
            graph: None,
            bodies: Vec::new(),
            unfinished_bodies: 0,
            may_wait: false,
        };
        SESSION.with(|slot| slot.replace(Some(session)));
        let open = Self(());
        with(call, |session| session.streams.start(call, None))?;
        IS_ACTIVE.set(true);
        Ok(open)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        IS_ACTIVE.set(false);
        if let Some(mut session) = SESSION.with(|slot| slot.take())
            && session.streams.is_capturing()
        {
            let _ = session.stop("Stream::capture");
        }
        deferred::collect(Collect::Some);
    }
}

fn finish(root: &Stream, call: &'static str, pool: Option<&Arc<Arena>>) -> Result<Captured> {
    let (mut other_uses, mut copied_out) = memory::finish(root, call)?;
    with(call, |session| {
        session.stop(call)?;
        let Some(source) = session.graph.take_if(|_| session.unfinished_bodies == 0) else {
            return Err(error(
                call,
                "the body of a conditional failed, so the graph is incomplete",
            ));
        };
        let mut launches = Vec::new();
        for (launch, uses) in session.uses.take_steps() {
            match launch {
                Some(launch) => launches.push((launch, uses)),
                None => other_uses.extend(uses),
            }
        }
        let (bodies, device) = (take(&mut session.bodies), session.streams.device().clone());
        let (other_uses, copied_out) = (take(&mut other_uses), take(&mut copied_out));
        let (pool, may_wait) = (pool.cloned(), session.may_wait);
        let partitions = take(&mut session.streams.partitions);
        Ok(Captured {
            source,
            bodies,
            launches,
            other_uses,
            pool,
            copied_out,
            may_wait,
            partitions,
            device,
        })
    })
}

impl CaptureSession {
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
    call: &'static str,
    uses: Vec<Use<'_>>,
    may_wait: bool,
) -> Result<StreamGuard<'s>> {
    with(call, |session| {
        let member = session.streams.fork(stream, call)?;
        session.may_wait |= may_wait;
        session.uses.order(&mut session.streams, member, call, &uses)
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

/// Says that an inner graph has brought nodes of these partitions.
pub(crate) fn note_partitions(call: &'static str, partitions: &[Arc<Green>]) -> Result<()> {
    with(call, |session| {
        partitions.iter().for_each(|green| session.streams.note_partition(green));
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

/// A conditional node whose body is being captured. Unless it is ended, the capture fails.
pub(crate) struct Body {
    outer: CUgraph,
    outer_scope: u64,
    node: CUgraphNode,
}

/// Stops capturing into the current graph, and goes on in the body of a new node.
///
/// # Safety
/// `add_node` is given a graph and the nodes to follow. It returns a new node there, and its body.
pub(crate) unsafe fn begin_body(
    call: &'static str,
    add_node: impl FnOnce(CUgraph, &[CUgraphNode]) -> Result<(CUgraphNode, CUgraph)>,
) -> Result<Body> {
    with(call, |session| {
        session.unfinished_bodies += 1;
        let (outer, after) = session.streams.join(call)?;
        session.stop(call)?;
        let (node, body) = add_node(outer, &after)?;
        session.streams.start(call, Some((body, &[])))?;
        session.bodies.push(Raw::new(body));
        Ok(Body { outer, outer_scope: session.uses.switch_scope(None), node })
    })
}

impl Body {
    /// Goes on capturing after the node.
    pub(crate) fn end(self, call: &'static str) -> Result<()> {
        with(call, |session| {
            // This fails if any segment has, so the session still owns the outer graph afterwards.
            session.stop(call)?;
            session.streams.start(call, Some((self.outer, &[self.node])))?;
            session.uses.switch_scope(Some(self.outer_scope));
            session.unfinished_bodies -= 1;
            Ok(())
        })
    }
}

/// Makes the capture fail, after a conditional node was begun and cannot be finished.
pub(crate) fn spoil(call: &'static str) {
    let _ = with(call, |session| {
        session.unfinished_bodies += 1;
        Ok(())
    });
}
