//! The streams of a capture. In each segment, each is forked from the start and joined at the end.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use cuda_sys::Library;
use cuda_sys::driver::{
    CU_STREAM_LEGACY, CUgraph, CUgraphNode, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use super::uses::When;
use crate::base::error::{Error, Result, driver};
use crate::device::Device;
use crate::driver::Green;
use crate::stream::Stream;
use crate::track::{StreamGuard, TrackedEvent};

const MODE: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// The index of the stream that the capture was begun on.
const ROOT: usize = 0;

/// A point in a stream's captured work: the nodes that its next work follows. With none, it is the
/// start of the graph.
pub(crate) type Point = Vec<CUgraphNode>;

struct Member {
    stream: Stream,
    is_forked: bool,
    /// Counts its captured operations, as a timeline's stamps do real ones.
    operations: usize,
    /// The events of this segment that others can wait for, each after so many operations.
    checkpoints: Vec<(usize, Arc<TrackedEvent>)>,
    /// For each other member, how many of its operations this one is known to follow.
    followed: Vec<usize>,
}

/// Dropping it gives the streams back. The driver's capture must have been stopped by then.
pub(crate) struct Streams {
    members: Vec<Member>,
    is_capturing: bool,
    /// The start of this segment.
    origin: Option<Arc<TrackedEvent>>,
    /// The nodes that all of this segment follows.
    segment_start: Point,
    /// All that were recorded. The driver crashes if one is reused before the capture has ended.
    events: Vec<Arc<TrackedEvent>>,
    /// Those of the members and of inner graphs, each once.
    pub(crate) partitions: Vec<Arc<Green>>,
}

impl Streams {
    pub(crate) fn new(root: &Stream, call: &'static str) -> Result<Self> {
        let mut streams = Self {
            members: Vec::new(),
            is_capturing: false,
            origin: None,
            segment_start: Point::new(),
            events: Vec::new(),
            partitions: Vec::new(),
        };
        streams.add(root, call)?;
        Ok(streams)
    }

    pub(crate) fn device(&self) -> &Device {
        self.members[ROOT].stream.device()
    }

    /// Whether the driver is capturing. It is not between two segments, nor after a failure.
    pub(crate) fn is_capturing(&self) -> bool {
        self.is_capturing
    }

    fn lock(&self, member: usize, call: &'static str) -> Result<StreamGuard<'_>> {
        self.members[member].stream.queue().lock_any(call)
    }

    fn add(&mut self, stream: &Stream, call: &'static str) -> Result<usize> {
        if [null_mut(), CU_STREAM_LEGACY].contains(&stream.queue().raw()) {
            return Err(Error::capture(
                call,
                "the NULL stream cannot be captured; use `Stream::new`",
            ));
        }
        let mut guard = stream.queue().lock(call)?;
        if guard.blocks_captures() {
            let why = "the stream is lent or being waited for; capture on a stream that is not";
            return Err(Error::capture(call, why));
        }
        guard.begin_capture(call)?;
        stream.queue().partition().into_iter().for_each(|green| self.note_partition(green));
        self.members.push(Member {
            stream: stream.clone(),
            is_forked: false,
            operations: 0,
            checkpoints: Vec::new(),
            followed: Vec::new(),
        });
        Ok(self.members.len() - 1)
    }

    pub(crate) fn note_partition(&mut self, green: &Arc<Green>) {
        if !self.partitions.iter().any(|known| Arc::ptr_eq(known, green)) {
            self.partitions.push(green.clone());
        }
    }

    /// Takes a stream into this segment, and returns its index among the members.
    pub(crate) fn fork(&mut self, stream: &Stream, call: &'static str) -> Result<usize> {
        let origin =
            self.origin.clone().ok_or_else(|| Error::capture(call, "the capture has failed"))?;
        if stream.device() != self.device() {
            return Err(Error::capture(
                call,
                "a capture covers one device; capture each device's work apart",
            ));
        }
        let known = self.members.iter().position(|member| member.stream == *stream);
        let member = known.map_or_else(|| self.add(stream, call), Ok)?;
        if member != ROOT && !self.members[member].is_forked {
            self.lock(member, call)?.wait(call, &origin)?;
            self.members[member].is_forked = true;
        }
        Ok(member)
    }

    pub(crate) fn record(
        &mut self,
        guard: &StreamGuard<'_>,
        is_timed: bool,
    ) -> Result<Arc<TrackedEvent>> {
        let event = Arc::new(guard.record_event(is_timed)?);
        self.events.push(event.clone());
        Ok(event)
    }

    fn record_on(&mut self, member: usize, call: &'static str) -> Result<Arc<TrackedEvent>> {
        let event = Arc::new(self.lock(member, call)?.record_event(false)?);
        self.events.push(event.clone());
        Ok(event)
    }

    pub(crate) fn len(&self) -> usize {
        self.members.len()
    }

    /// A member's last operation.
    pub(crate) fn now(&self, member: usize) -> When {
        When { member, operation: self.members[member].operations }
    }

    pub(crate) fn segment_start(&self) -> Point {
        self.segment_start.clone()
    }

    /// The point that a member has come to.
    pub(crate) fn point(&self, member: usize, call: &'static str) -> Result<Point> {
        frontier(&self.lock(member, call)?).map(|(_, nodes)| nodes)
    }

    /// How many operations of `other` the last one of `member` is known to follow.
    pub(crate) fn followed(&self, member: usize, other: usize) -> usize {
        self.members[member].followed.get(other).copied().unwrap_or(0)
    }

    /// Whether the last operation of `member` is `earlier`, or is known to follow it.
    pub(crate) fn follows(&self, member: usize, earlier: When) -> bool {
        member == earlier.member || self.followed(member, earlier.member) >= earlier.operation
    }

    /// Counts an operation of a member, and returns its number.
    pub(crate) fn next_operation(&mut self, member: usize) -> usize {
        self.members[member].operations += 1;
        self.members[member].operations
    }

    /// Lets others wait for a member's operations so far, and for no later ones.
    pub(crate) fn checkpoint(&mut self, member: usize, call: &'static str) -> Result<()> {
        let event = self.record_on(member, call)?;
        let member = &mut self.members[member];
        member.checkpoints.push((member.operations, event));
        Ok(())
    }

    /// Orders the later work of `member` after an operation of `other` in this segment.
    pub(crate) fn follow(
        &mut self,
        member: usize,
        other: usize,
        operation: usize,
        call: &'static str,
    ) -> Result<()> {
        let count = self.members.len();
        self.members[member].followed.resize(count, 0);
        if self.members[member].followed[other] >= operation {
            return Ok(());
        }
        let at = self.members[other].checkpoints.partition_point(|&(after, _)| after < operation);
        if at == self.members[other].checkpoints.len() {
            self.checkpoint(other, call)?;
        }
        let (after, event) = self.members[other].checkpoints[at].clone();
        self.lock(member, call)?.wait(call, &event)?;
        self.members[member].followed[other] = after;
        Ok(())
    }

    /// Starts a segment: in a new graph, or in one that the capture owns, after some of its nodes.
    pub(crate) fn start(
        &mut self,
        call: &'static str,
        resume: Option<(CUgraph, &[CUgraphNode])>,
    ) -> Result<()> {
        let guard = self.lock(ROOT, call)?;
        // SAFETY: the stream is alive and ours alone, and so are the graph and its nodes.
        unsafe {
            match resume {
                None => driver!(cuStreamBeginCapture_v2(guard.raw(), MODE)),
                Some((graph, after)) => {
                    let nodes = if after.is_empty() { null() } else { after.as_ptr() };
                    driver!(cuStreamBeginCaptureToGraph(
                        guard.raw(),
                        graph,
                        nodes,
                        null(),
                        after.len(),
                        MODE
                    ))
                }
            }
        }?;
        drop(guard);
        self.is_capturing = true;
        self.segment_start = resume.map_or_else(Point::new, |(_, after)| after.to_vec());
        self.origin = Some(self.record_on(ROOT, call)?);
        Ok(())
    }

    /// Makes the root follow all others. Returns the graph, and the nodes that later work follows.
    pub(crate) fn join(&mut self, call: &'static str) -> Result<(CUgraph, Vec<CUgraphNode>)> {
        self.join_forks(call)?;
        frontier(&self.lock(ROOT, call)?)
    }

    fn join_forks(&mut self, call: &'static str) -> Result<()> {
        for member in 0..self.members.len() {
            self.members[member].checkpoints.clear();
            if std::mem::take(&mut self.members[member].is_forked) {
                let end = self.record_on(member, call)?;
                self.lock(ROOT, call)?.wait(call, &end)?;
            }
        }
        Ok(())
    }

    /// Ends the segment, and returns the graph that it went into.
    pub(crate) fn stop(&mut self, call: &'static str) -> Result<CUgraph> {
        self.origin = None;
        if !std::mem::take(&mut self.is_capturing) {
            return Err(Error::capture(call, "the capture has failed"));
        }
        // If a join fails, so does ending the capture, and that ends it on every stream.
        let joined = self.join_forks(call);
        // The user's closure may have made another context current.
        let _current = self.device().context().enter(call);
        let mut graph = null_mut();
        // SAFETY: the root is alive, and `graph` is writable.
        let ended = unsafe {
            driver!(cuStreamEndCapture(self.members[ROOT].stream.queue().raw(), &mut graph))
        };
        ended.map(|()| graph).map_err(|error| joined.err().unwrap_or(error))
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.members.iter().for_each(|member| member.stream.queue().end_capture());
    }
}

/// The graph that a stream is captured into, and the nodes that its next work will follow.
pub(crate) fn frontier(guard: &StreamGuard<'_>) -> Result<(CUgraph, Vec<CUgraphNode>)> {
    let stream = guard.raw();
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
        return Err(Error::capture("Stream::capture", "a foreign call has broken the capture"));
    }
    // SAFETY: the driver's array is valid until the next call on the stream.
    Ok((graph, (0..count).map(|at| unsafe { *nodes.add(at) }).collect()))
}
