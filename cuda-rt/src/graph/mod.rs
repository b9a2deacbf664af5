//! Graphs: stream work that is captured once and replayed cheaply.

mod capture;
mod conditional;
mod handles;
mod inspect;
mod update;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use capture::Recorded;
use handles::Executable;
pub use inspect::NodeCounts;
pub use update::GraphUpdate;

use crate::device::Device;
use crate::error::{Error, Result, driver};
use crate::ordering::recording::KeptUse;
use crate::ordering::{self, Access};
use crate::stream::{self, Stream, Turn};

/// A replay may take the room of several launches in the driver's queue.
const EXTRA_QUEUE_ENTRIES: usize = 3;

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
    executable: Executable,
    recorded: Recorded,
    /// Whether `executable` was instantiated from `recorded`, and so knows its nodes.
    same_nodes: bool,
    /// Each resource once. The executable is among them, as a write, so that replays take turns.
    uses: Vec<KeptUse>,
    /// Names this value of `uses`, so that a stream can remember having checked it. Never 0.
    version: u64,
}

impl Graph {
    fn new(recorded: Recorded) -> Result<Self> {
        let executable = Executable::new(&recorded.device, &recorded.source)?;
        let mut graph =
            Self { executable, recorded, same_nodes: true, uses: Vec::new(), version: 0 };
        graph.gather_uses();
        Ok(graph)
    }

    fn gather_uses(&mut self) {
        static NEXT_VERSION: AtomicU64 = AtomicU64::new(1);
        self.version = NEXT_VERSION.fetch_add(1, Relaxed);
        let launches = self.recorded.launches.iter().flat_map(|launch| &launch.uses);
        let all = self
            .recorded
            .other_uses
            .iter()
            .chain(launches)
            .map(|(resource, access)| (resource, *access));
        let merged = ordering::merged(all.chain([(&self.executable.resource, Access::Write)]));
        self.uses =
            merged.into_iter().map(|(resource, access)| (Arc::clone(resource), access)).collect();
    }

    /// Whether the work that this thread queues now goes into a graph, instead of running.
    #[doc(alias = "cuStreamIsCapturing")]
    pub fn is_capturing() -> bool {
        stream::capture::is_active()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.recorded.device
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
    /// Allocate inputs before the capture: a buffer allocated inside may share memory with an earlier
    /// temporary, so only what the graph writes to it lasts.
    ///
    /// The capture takes in all that this thread queues meanwhile, on any stream of the device.
    /// Other threads cannot use those streams until it ends. A call that cannot be captured, such
    /// as a download, fails with [`Capture`](crate::ErrorKind::Capture) and leaves the capture
    /// intact. After an error or a panic, the streams work as before.
    #[doc(
        alias = "cuStreamBeginCapture",
        alias = "cudaStreamBeginCapture",
        alias = "cuStreamEndCapture",
        alias = "cuGraphInstantiate",
        alias = "cudaGraphInstantiate"
    )]
    pub fn capture<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<(Graph, R)> {
        let (recorded, value) = capture::record(self, "Stream::capture", work)?;
        Ok((Graph::new(recorded)?, value))
    }

    /// Queues one run of a graph, on any stream of its device. It is ordered against other streams'
    /// uses of its buffers, as a launch is.
    #[doc(alias = "cuGraphLaunch", alias = "cudaGraphLaunch")]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        const CALL: &str = "Stream::replay";
        stream::capture::refuse(CALL, "call the code that the inner graph was captured from")?;
        graph.check_stream(CALL, self)?;
        let uses = graph.uses.iter().map(|(resource, access)| (resource, *access));
        // SAFETY: the turn may use all that the graph does, and writing the executable keeps other
        // threads off it.
        let launch = |turn: &Turn<'_>| unsafe {
            driver!(cuGraphLaunch(graph.executable.raw.get(), turn.raw()))
        };
        let work = |turn: &mut Turn<'_>| {
            turn.occupy(CALL, EXTRA_QUEUE_ENTRIES).and_then(|()| launch(turn))
        };
        if graph.recorded.waits_for_signals {
            return ordering::enqueue_wait(self, CALL, uses, work);
        }
        if self.queue().context().is_current() {
            let turn = self.queue().any_turn();
            if turn.is_plain() && turn.has_checked(graph.version) {
                return launch(&turn);
            }
        }
        ordering::enqueue(self, CALL, uses, |turn| {
            turn.note_checked(graph.version);
            work(turn)
        })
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
