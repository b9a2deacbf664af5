//! Graphs: stream work that is captured once and replayed cheaply.

mod body;
mod callback;
mod captured;
mod child;
mod clusters;
mod conditional;
mod executable;
mod inspect;
mod pool;
mod splice;
mod survivors;
mod update;
mod upload;

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use captured::Captured;
use clusters::Clustered;
use executable::Executable;
pub use inspect::NodeCounts;
pub use pool::GraphPool;
pub use update::GraphUpdate;

use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::device::{Device, KeptUse, Use, Version, merge_uses, with_reclaim};
use crate::stream::{Operation, Stream, capture, submit};
use crate::track::room::{self, HOST_OPERATIONS};
use crate::track::{Access, StreamGuard};

/// How many operations a replay counts as. See `track::room`.
#[derive(Clone, Copy)]
struct ReplayCount {
    /// Its kernels are left out, or the host could not queue a large graph twice.
    ahead: usize,
    behind_gate: usize,
}

impl ReplayCount {
    /// The launch itself. This keeps the unfinished replays few, as `cuGraphLaunch` needs after a fault.
    const LEAST: usize = 4;

    fn of(captured: &Captured) -> Result<Self> {
        let nodes = captured.node_counts()?;
        let ahead = Self::LEAST + (nodes.total - nodes.kernels) + nodes.callbacks * HOST_OPERATIONS;
        let for_arguments = captured.launches.iter().map(|(launch, _)| launch.operations - 1);
        Ok(Self { ahead, behind_gate: ahead + nodes.kernels + for_arguments.sum::<usize>() })
    }
}

/// Work that [`Stream::capture`] recorded, ready for [`Stream::replay`].
///
/// It keeps alive all that it uses. You keep your own buffers too: write new inputs between
/// replays, read the outputs, and drop any of them, or the graph, at any time.
///
/// ```no_run
/// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
/// let mut input = stream.zeros::<u32>(4)?;
/// let (graph, output) = stream.capture(|stream| {
///     let mut output = stream.alloc(4)?;
///     stream.copy(&mut output, &input)?;
///     Ok(output)
/// })?;
/// stream.fill(&mut input, 7)?;
/// stream.replay(&graph)?;
/// assert_eq!(stream.download(&output)?, [7; 4]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "CUgraph", alias = "CUgraphExec", alias = "cudaGraph_t")]
pub struct Graph {
    /// Names the present `uses` in a stream's grants.
    version: Version,
    /// See [`Graph::uses`].
    uses: OnceLock<Vec<KeptUse>>,
    /// Released before what `captured` keeps, since NCCL cannot close while a graph uses it.
    executable: Executable,
    captured: Captured,
    /// Whether `executable` was instantiated from `captured`, and so knows its nodes.
    same_nodes: bool,
    /// Those of `captured`, once an update has needed them.
    clusters: Option<Vec<Clustered>>,
    count: ReplayCount,
    /// Whether `captured` has been replayed. It matters only if that rebinds an input.
    has_run: AtomicBool,
}

impl Graph {
    fn new(mut captured: Captured, call: &'static str) -> Result<Self> {
        let count = ReplayCount::of(&captured)?;
        let executable = Executable::new(&mut captured, call)?;
        Ok(Self {
            version: Version::new(&executable.resource),
            executable,
            captured,
            same_nodes: true,
            clusters: None,
            uses: OnceLock::new(),
            count,
            has_run: AtomicBool::new(false),
        })
    }

    /// Describes a replay or an upload.
    fn operation(&self, call: &'static str) -> Operation {
        Operation {
            count: self.count.ahead,
            count_behind_gate: self.count.behind_gate,
            is_retried: true,
            ..Operation::new(call)
        }
    }

    /// Called when the graph's uses or its executable have changed.
    fn note_changed_uses(&mut self) {
        self.version = Version::new(&self.executable.resource);
        self.uses = OnceLock::new();
    }

    /// All that a replay uses. The executable is among them, as a write, so that replays take turns.
    ///
    /// They are gathered when first needed, so that changing each of many launches does it only once.
    fn uses(&self) -> &[KeptUse] {
        self.uses.get_or_init(|| {
            let launches = self.captured.launches.iter().flat_map(|(_, uses)| uses);
            let all = self.captured.other_uses.iter().chain(launches).map(KeptUse::as_use);
            let all = all.chain([Use::whole(&self.executable.resource, Access::Write)]);
            merge_uses(all.collect()).into_iter().map(Use::keep).collect()
        })
    }

    /// Whether the work that this thread queues now goes into a graph, instead of running.
    #[doc(alias = "cuStreamIsCapturing")]
    pub fn is_capturing() -> bool {
        capture::is_active()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.captured.device
    }

    /// # Safety
    /// The stream is ordered for the graph's uses. Writing the executable keeps other threads off it.
    #[inline]
    unsafe fn launch(&self, guard: &StreamGuard<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuGraphLaunch(self.executable.raw.get(), guard.raw())) }
    }

    /// Refuses a replay that would compute from state which the captured code has replaced.
    fn check_repeatable(&self, call: &'static str) -> Result<()> {
        if self.captured.rebinds_input && (self.has_run.load(Relaxed) || capture::is_active()) {
            let why = "the capture put a new buffer in the place of one that it read, as in \
                `x = f(x)`, and every replay would read the old one, so the graph can be replayed \
                only once and not nested; copy the result into the old buffer instead, or, if it \
                replaces nothing, return it from the closure";
            return Err(Error::capture(call, why));
        }
        Ok(())
    }

    fn check_stream(&self, call: &'static str, stream: &Stream) -> Result<()> {
        if self.device() == stream.device() {
            return Ok(());
        }
        let (graph, stream) = (self.device().ordinal(), stream.device().ordinal());
        Err(Error::invalid(
            call,
            format!("the graph is for device {graph}, and the stream on device {stream}"),
        ))
    }
}

impl Stream {
    /// Records the work that `work` queues, instead of running it. Returns the graph, and what
    /// `work` returned; a buffer in that holds its result after each replay.
    ///
    /// A buffer that is allocated inside and outlives the capture behaves as if it had been allocated
    /// before: it keeps what you or other graphs write to it. Each replay repeats all the captured
    /// work, so also the fill of a `zeros` or an `upload`. For set-up, see [`Stream::eagerly`].
    ///
    /// The capture takes in all that this thread queues meanwhile, on any stream of the device.
    /// Other threads cannot use those streams until it ends. A call that cannot be captured, such
    /// as a download, fails with [`Capture`](crate::ErrorKind::Capture) and leaves the capture
    /// intact. After an error or a panic, the streams work as before.
    ///
    /// # Errors
    /// Those of `work`. [`Capture`](ErrorKind::Capture) if this thread is capturing already, the
    /// stream is lent or in another thread's capture, or a failed conditional or a foreign call has
    /// broken the capture. [`WouldDeadlock`](ErrorKind::WouldDeadlock) behind a gate of this
    /// thread, since making a graph may wait for the device.
    #[doc(
        alias = "cuStreamBeginCapture",
        alias = "cudaStreamBeginCapture",
        alias = "cuStreamEndCapture",
        alias = "cuGraphInstantiate",
        alias = "cudaGraphInstantiate"
    )]
    pub fn capture<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<(Graph, R)> {
        const CALL: &str = "Stream::capture";
        let (captured, value) = Captured::run(self, CALL, None, work)?;
        Ok((Graph::new(captured, CALL)?, value))
    }

    /// Like [`Stream::capture`], for a closure that fails with an error type of your own.
    ///
    /// # Errors
    /// Those of `work` as they are, and the others of [`Stream::capture`] converted.
    pub fn try_capture<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        let mut own = OwnError(None);
        let outcome = self.capture(|stream| own.keep(work(stream)));
        own.restore(outcome)
    }

    /// Queues one run of a graph, on any stream of its device. It is ordered against other streams'
    /// uses of its buffers, as a launch is.
    ///
    /// In a capture it adds a copy of the graph as it is now, which must have no conditionals.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the graph is for another device, or would be
    /// nested more than 32 deep. [`InUse`](ErrorKind::InUse) while a buffer that it uses is mapped
    /// on the host. [`Capture`](ErrorKind::Capture) in a capture if it has conditionals, or in a
    /// conditional's body if it has a callback or a memory operation. Also `Capture` if it uses a
    /// result of another graph that has never run, and from the second replay on if its capture
    /// replaced a buffer from outside with a new one, as `x = f(x)` does.
    #[doc(alias = "cuGraphLaunch", alias = "cudaGraphLaunch", alias = "cuGraphAddChildGraphNode")]
    #[inline]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let is_usual = !graph.captured.may_wait
            && !graph.captured.rebinds_input
            && graph.device() == self.device();
        let stamps = room::stamps(graph.count.ahead);
        if is_usual
            && let Some(mut guard) = self.queue().lock_if_warm(stamps)
            && let Some(wants_checkpoint) =
                guard.try_repeat(|stamper| stamper.try_replay(graph.version.number()))
        {
            guard.advance(stamps, wants_checkpoint);
            // SAFETY: the grant covers all the graph's uses.
            match unsafe { graph.launch(&guard) } {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                outcome => return outcome,
            }
        }
        self.submit_replay(graph)
    }

    #[inline(never)]
    fn submit_replay(&self, graph: &Graph) -> Result<()> {
        const CALL: &str = "Stream::replay";
        graph.check_stream(CALL, self)?;
        graph.check_repeatable(CALL)?;
        if capture::is_active() {
            return graph.capture_as_child(CALL, self);
        }
        graph.captured.fills.check(CALL, graph.uses())?;
        let operation = Operation {
            may_wait: graph.captured.may_wait,
            // Reach was checked at the capture, where a copy between devices needs it too.
            reaches_any_device: true,
            may_overlap: true,
            graph: Some(graph.version.number()),
            ..graph.operation(CALL)
        };
        let uses = graph.uses().iter().map(KeptUse::as_use);
        // SAFETY: the submission has all the graph's uses.
        let launch = |guard: &mut StreamGuard<'_>| unsafe { graph.launch(guard) };
        with_reclaim(self.device(), 0, || submit(self, operation, uses.clone(), launch))?;
        graph.has_run.store(true, Relaxed);
        Ok(())
    }
}

/// Carries a closure's error round a call that takes only ours.
struct OwnError<E>(Option<E>);

impl<E: From<Error>> OwnError<E> {
    fn keep<R>(&mut self, outcome: Result<R, E>) -> Result<R> {
        outcome.map_err(|error| {
            self.0 = Some(error);
            Error::caller("the closure failed")
        })
    }

    fn restore<R>(self, outcome: Result<R>) -> Result<R, E> {
        outcome.map_err(|error| self.0.unwrap_or_else(|| error.into()))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("device", self.device())
            .field("launches", &self.kernels().len())
            .finish_non_exhaustive()
    }
}

static_assertions::assert_impl_all!(Graph: Send, Sync);
