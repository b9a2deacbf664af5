//! This thread's open capture.
//!
//! A capture belongs to a thread, and takes in every stream that the thread uses meanwhile. The
//! driver's relaxed mode forbids nothing; we refuse what would break the capture before the driver
//! sees it.
//!
//! This module orders the captured work. Higher layers keep their part of a capture in
//! [`Session::extras`], and `graph` puts the parts together.

mod eager;
mod extras;
mod handles;
pub(crate) mod source;
mod state;
mod streams;
mod uses;

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys::driver::CUgraph;
pub(crate) use eager::eagerly;
use extras::Extras;
pub(crate) use handles::{Handles, note_handle_dropped, note_handle_made};
use source::SourceGraph;
pub(crate) use state::{Fills, check_real_use, note_real_use};
pub(crate) use streams::{Point, Streams, frontier};
pub(crate) use uses::{Mark, Uses, When};

use super::{Operation, Stream};
use crate::base::error::{Error, Result};
use crate::base::process::Raw;
use crate::base::thread::{CAPTURING, Capturing};
use crate::device::Use;
use crate::track::blocker::{Blocker, Kind};
use crate::track::deferred::{self, Collect};
use crate::track::{StreamGuard, TrackedEvent};

/// A capture, and a segment of it. Each conditional node starts two: its body, and what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) capture: u64,
    index: u64,
}

/// A capture in progress.
pub(crate) struct Session {
    segment: Segment,
    pub(crate) streams: Streams,
    pub(crate) uses: Uses,
    pub(crate) extras: Extras,
    /// The whole graph, once its first segment has ended.
    pub(crate) graph: Option<SourceGraph>,
    /// The bodies of conditional nodes, which `graph` owns.
    pub(crate) bodies: Vec<Raw<CUgraph>>,
    /// Bodies that have begun and not ended well.
    pub(crate) unfinished_bodies: usize,
    /// One for each body that the capture is in, the outermost first.
    pub(crate) open_bodies: Vec<Handles>,
    /// Some of the work may wait for the host or for a peer.
    pub(crate) may_wait: bool,
    _blocker: Blocker,
}

thread_local! {
    // No destructor, so that it works inside other thread-locals' destructors.
    static SESSION: ManuallyDrop<RefCell<Option<Session>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Whether the work that this thread queues now is captured.
#[inline]
pub(crate) fn is_active() -> bool {
    CAPTURING.get() == Capturing::Yes
}

/// Whether this thread has a capture, even while it works [`eagerly`].
#[inline]
pub(crate) fn is_open() -> bool {
    CAPTURING.get() != Capturing::No
}

/// Fails during a capture, saying what to do instead.
#[inline]
pub(crate) fn refuse(call: &'static str, advice: &str) -> Result<()> {
    if is_active() {
        Err(Error::capture(call, format!("this cannot be captured; {advice}")))
    } else {
        Ok(())
    }
}

/// Calls `f` with this thread's session. `f` drops no resource, and calls nothing of the user's.
pub(crate) fn with<T>(call: &'static str, f: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    SESSION.with(|session| match session.try_borrow_mut().as_deref_mut() {
        Ok(Some(session)) => f(session),
        _ => Err(Error::capture(call, "no capture is open on this thread")),
    })
}

pub(crate) fn segment() -> Option<Segment> {
    is_active().then(|| with("Stream::capture", |session| Ok(session.segment)).ok()).flatten()
}

/// Whether this thread is capturing the body of a conditional node.
pub(crate) fn in_conditional() -> bool {
    is_active() && with("Stream::capture", |session| Ok(session.uses.in_body())).unwrap_or(false)
}

/// Ends the session when dropped.
pub(crate) struct Open(());

impl Open {
    pub(crate) fn begin(root: &Stream, call: &'static str) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if is_open() {
            return Err(Error::capture(
                call,
                "this thread is capturing already; call the inner closure directly",
            ));
        }
        let session = Session {
            _blocker: Blocker::raise(root.device().context(), call, Kind::Capture)?,
            segment: Segment { capture: NEXT.fetch_add(1, Relaxed), index: 0 },
            streams: Streams::new(root, call)?,
            uses: Uses::default(),
            extras: Extras::default(),
            graph: None,
            bodies: Vec::new(),
            unfinished_bodies: 0,
            open_bodies: Vec::new(),
            may_wait: false,
        };
        SESSION.with(|slot| slot.replace(Some(session)));
        CAPTURING.set(Capturing::Paused);
        let open = Self(());
        with(call, |session| session.streams.start(call, None))?;
        CAPTURING.set(Capturing::Yes);
        Ok(open)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        CAPTURING.set(Capturing::No);
        if let Some(mut session) = SESSION.with(|slot| slot.take())
            && session.streams.is_capturing()
        {
            let _ = session.stop("Stream::capture");
        }
        deferred::collect(Collect::Most);
    }
}

impl Session {
    /// Ends the segment. The first one to end gives us the whole graph.
    pub(crate) fn stop(&mut self, call: &'static str) -> Result<()> {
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

/// Makes the capture fail, after the driver's graph was changed in a way that cannot be finished.
pub(crate) fn spoil(call: &'static str) {
    let _ = with(call, |session| {
        session.unfinished_bodies += 1;
        Ok(())
    });
}

/// Records an event on a captured stream.
pub(crate) fn record(
    guard: &StreamGuard<'_>,
    call: &'static str,
    is_timed: bool,
) -> Result<Arc<TrackedEvent>> {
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
