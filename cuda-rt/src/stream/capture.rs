//! Which streams this thread is capturing.
//!
//! A capture belongs to a thread, and takes in every stream that the thread uses meanwhile. Each is
//! forked from the start, and joined at the end. A conditional node splits the capture into
//! segments, each with its own forks and joins.
//!
//! The driver's relaxed mode forbids nothing; we refuse what would break the capture before the
//! driver sees it.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys::Library;
use cuda_sys::driver::{
    CUgraph, CUgraphNode, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use super::{Queue, Turn};
use crate::device::obstacle::{Kind, Obstacle};
use crate::device::{Fence, chores};
use crate::error::{Error, ErrorKind, Result, driver};

const MODE: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// A capture, and a segment of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) capture: u64,
    index: u64,
}

struct Capture {
    segment: Segment,
    root: Arc<Queue>,
    /// Every stream taken in, the root included.
    members: Vec<Arc<Queue>>,
    /// Those of them that are forked in this segment.
    forked: Vec<Arc<Queue>>,
    /// The start of this segment, once the driver is capturing it.
    origin: Option<Arc<Fence>>,
    driver_is_capturing: bool,
    _obstacle: Obstacle,
}

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    // No destructor, so that it works inside other thread-locals' destructors.
    static CAPTURE: ManuallyDrop<RefCell<Option<Capture>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

#[inline]
pub(crate) fn is_active() -> bool {
    ACTIVE.get()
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

fn with<T>(call: &'static str, f: impl FnOnce(&mut Capture) -> Result<T>) -> Result<T> {
    CAPTURE.with(|capture| match capture.try_borrow_mut().as_deref_mut() {
        Ok(Some(capture)) => f(capture),
        _ => Err(error(call, "no capture is open on this thread")),
    })
}

/// Does real work in the middle of a capture, on streams that are not part of it.
pub(crate) fn outside<T>(real_work: impl FnOnce() -> T) -> T {
    let was = ACTIVE.replace(false);
    let result = real_work();
    ACTIVE.set(was);
    result
}

pub(crate) fn segment() -> Option<Segment> {
    with("Stream::capture", |capture| Ok(capture.segment)).ok().filter(|_| is_active())
}

/// A turn for real work or, during a capture, for captured work. The context must be current.
pub(crate) fn turn<'a>(queue: &'a Arc<Queue>, call: &'static str) -> Result<Turn<'a>> {
    if !is_active() {
        return queue.turn(call);
    }
    with(call, |capture| capture.fork(queue, call))?;
    Ok(queue.any_turn())
}

impl Capture {
    fn admit(&mut self, queue: &Arc<Queue>, call: &'static str) -> Result<()> {
        if self.members.contains(queue) {
            return Ok(());
        }
        if queue.device() != self.root.device() {
            return Err(error(
                call,
                "a capture covers one device; capture each device's work apart",
            ));
        }
        if queue.raw().is_null() || queue.raw() == cuda_sys::driver::CU_STREAM_LEGACY {
            return Err(error(call, "the NULL stream cannot be captured; use `Stream::new`"));
        }
        let mut turn = queue.turn(call)?;
        if turn.is_borrowed() {
            return Err(error(
                call,
                "the stream is lent or being waited for; capture on a stream that is not",
            ));
        }
        let tail = turn.tail()?;
        turn.set_captured(Some(tail));
        self.members.push(queue.clone());
        Ok(())
    }

    fn fork(&mut self, queue: &Arc<Queue>, call: &'static str) -> Result<()> {
        let origin = self.origin.clone().ok_or_else(|| error(call, "the capture has failed"))?;
        if *queue != self.root && !self.forked.contains(queue) {
            self.admit(queue, call)?;
            queue.any_turn().wait(&origin)?;
            self.forked.push(queue.clone());
        }
        Ok(())
    }

    fn started(&mut self) -> Result<()> {
        self.driver_is_capturing = true;
        self.segment.index += 1;
        self.origin = Some(self.root.any_turn().record(false)?);
        Ok(())
    }

    fn join(&mut self) -> Result<()> {
        self.forked.drain(..).try_for_each(|queue| {
            let end = queue.any_turn().record(false)?;
            self.root.any_turn().wait(&end)
        })
    }

    /// Ends the segment, and returns the graph that it went into.
    fn stop(&mut self) -> Result<CUgraph> {
        self.origin = None;
        if !std::mem::take(&mut self.driver_is_capturing) {
            return Err(error("Stream::capture", "the capture has failed"));
        }
        // If a join fails, so does ending the capture, and that ends it on every stream.
        let joined = self.join();
        let mut graph = null_mut();
        // SAFETY: the root is alive, and `graph` is writable.
        let ended = unsafe { driver!(cuStreamEndCapture(self.root.raw(), &mut graph)) };
        ended.map(|()| graph).map_err(|error| joined.err().unwrap_or(error))
    }
}

/// This thread's open capture. Dropping it gives the streams back.
pub(crate) struct Open(PhantomData<*const ()>);

impl Open {
    /// The root's context must be current until the capture has been stopped.
    pub(crate) fn begin(root: &Arc<Queue>, call: &'static str) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if with(call, |_| Ok(())).is_ok() {
            return Err(error(
                call,
                "this thread is capturing already; call the inner closure directly",
            ));
        }
        let capture = Capture {
            _obstacle: Obstacle::raise(root.device().ordinal(), call, Kind::Capture)?,
            segment: Segment { capture: NEXT.fetch_add(1, Relaxed), index: 0 },
            root: root.clone(),
            members: Vec::new(),
            forked: Vec::new(),
            origin: None,
            driver_is_capturing: false,
        };
        CAPTURE.with(|slot| slot.replace(Some(capture)));
        let open = Self(PhantomData);
        with(call, |capture| {
            capture.admit(root, call)?;
            // SAFETY: the stream is alive, and no other thread adds to it from now on.
            unsafe { driver!(cuStreamBeginCapture_v2(root.raw(), MODE)) }?;
            capture.started().inspect_err(|_| {
                // SAFETY: the graph that the driver just made is ours.
                let _ = capture.stop().and_then(|graph| unsafe { driver!(cuGraphDestroy(graph)) });
            })
        })?;
        ACTIVE.set(true);
        Ok(open)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        ACTIVE.set(false);
        if let Some(capture) = CAPTURE.with(|slot| slot.take()) {
            capture.members.iter().for_each(|queue| queue.any_turn().set_captured(None));
        }
        chores::tidy();
    }
}

pub(crate) fn driver_is_capturing() -> bool {
    with("Stream::capture", |capture| Ok(capture.driver_is_capturing)).unwrap_or(false)
}

/// Joins all streams and ends the segment. Returns the graph that it went into.
pub(crate) fn stop() -> Result<CUgraph> {
    with("Stream::capture", Capture::stop)
}

/// Joins all streams, and returns the graph and the nodes that later work must follow.
pub(crate) fn join() -> Result<(CUgraph, Vec<CUgraphNode>)> {
    with("Stream::capture", |capture| {
        capture.join()?;
        // SAFETY: the root is alive.
        unsafe { position(capture.root.raw()) }
    })
}

/// Starts a segment after [`stop`].
///
/// # Safety
/// `graph` outlives the segment, and `after` holds nodes of it.
pub(crate) unsafe fn resume(graph: CUgraph, after: &[CUgraphNode]) -> Result<()> {
    with("Stream::capture", |capture| {
        let nodes = if after.is_empty() { null() } else { after.as_ptr() };
        // SAFETY: the root is alive, and the caller vouches for the rest.
        unsafe {
            driver!(cuStreamBeginCaptureToGraph(
                capture.root.raw(),
                graph,
                nodes,
                null(),
                after.len(),
                MODE
            ))
        }?;
        capture.started()
    })
}

/// The graph that `stream` is captured into, and the nodes that its next work will follow.
///
/// # Safety
/// `stream` is alive, and only this thread uses it.
pub(crate) unsafe fn position(stream: CUstream) -> Result<(CUgraph, Vec<CUgraphNode>)> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut id, mut graph, mut nodes, mut count) = (0, null_mut(), null(), 0);
    // SAFETY: every output is writable. The older call refuses edges that carry data.
    unsafe {
        if Library::Driver.check("cuStreamGetCaptureInfo_v3").is_ok() {
            driver!(cuStreamGetCaptureInfo_v3(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut null(),
                &mut count
            ))
        } else {
            driver!(cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut count
            ))
        }
    }?;
    if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
        return Err(error("Stream::capture", "a foreign call has broken the capture"));
    }
    // SAFETY: the driver's array is valid until the next call on the stream.
    Ok((graph, (0..count).map(|at| unsafe { *nodes.add(at) }).collect()))
}
