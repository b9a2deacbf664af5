//! Graphs: stream work that is captured once and replayed cheaply.
//!
//! A [`Graph`] has two forms. `stream::capture` records the *source*, which the driver can describe and
//! change, and `captured` gathers with it all that the work uses. The driver then makes an `executable`
//! of the source, which `replay` launches. A replay is one operation with all those uses, so it is ordered
//! against other streams as a launch is.
//!
//! The host runs a capture's closure once, and the device runs its work many times. Where that could
//! give another result than the eager code, `survivors` mends the graph, or `body` and `replay` refuse.

mod body;
mod callback;
mod captured;
mod child;
mod clusters;
mod conditional;
mod conditional_node;
mod executable;
mod guard;
mod inspect;
mod node_params;
mod pool;
mod replay;
mod set_launch;
mod splice;
mod survivors;
mod update;

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use captured::Captured;
use clusters::Clustered;
use executable::Executable;
pub use guard::Capture;
pub use inspect::NodeCounts;
pub use pool::GraphPool;
use replay::ReplayCount;
pub use update::GraphUpdate;

use crate::base::error::suspects::Label;
use crate::base::error::{Error, Result};
use crate::base::source_line::SourceLine;
use crate::device::{Device, KeptUse, Use, Version, merge_uses};
use crate::stream::{Stream, capture};
use crate::track::Access;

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
    /// Names the present `uses` and `executable` in a stream's grants.
    version: Version,
    /// See [`Graph::uses`].
    uses: OnceLock<Vec<KeptUse>>,
    /// Released before what `captured` keeps, since NCCL cannot close while a graph uses it.
    executable: Executable,
    captured: Captured,
    /// The clustered nodes of `captured`, once an update has needed them.
    clusters: Option<Vec<Clustered>>,
    count: ReplayCount,
    /// What a fault calls its replays.
    label: Label,
    /// Whether `captured` has been replayed. It matters only if that rebinds an input.
    has_run: AtomicBool,
}

impl Drop for Graph {
    /// The source goes first, so that the executable finds its turn free on any thread.
    fn drop(&mut self) {
        self.captured.source.destroy();
    }
}

impl Graph {
    fn new(captured: Captured, call: &'static str) -> Result<Self> {
        let count = ReplayCount::of(&captured)?;
        let executable = Executable::new(&captured, call)?;
        Ok(Self {
            version: Version::new(&executable.resource),
            label: replay::label_of(&captured),
            executable,
            captured,
            clusters: None,
            uses: OnceLock::new(),
            count,
            has_run: AtomicBool::new(false),
        })
    }

    /// Revokes the streams' grants, so that each stream's next replay takes the general path.
    fn end_warm_replays(&mut self) {
        self.version = Version::new(&self.executable.resource);
    }

    /// Called when the graph's uses or its executable have changed.
    fn note_changed_uses(&mut self) {
        self.end_warm_replays();
        self.uses = OnceLock::new();
    }

    /// All that a replay uses. The executable is among them, as a write, so that replays take turns.
    ///
    /// They are gathered when first needed, so that changing each of many launches does it only once.
    fn uses(&self) -> &[KeptUse] {
        self.uses.get_or_init(|| {
            let launches = self.captured.launches.iter().flat_map(|launch| &launch.uses);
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

    fn check_stream(&self, call: &'static str, stream: &Stream) -> Result<()> {
        if self.device() == stream.device() {
            return Ok(());
        }
        let why = format!(
            "the graph is for device {}, and the stream on device {}",
            self.device().ordinal(),
            stream.device().ordinal()
        );
        Err(Error::invalid(call, why))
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
    /// intact. After an error or a panic, the streams work as before. [`Stream::begin_capture`] does
    /// the same with a guard.
    ///
    /// # Errors
    /// Those of `work`. [`Capture`](crate::ErrorKind::Capture) if this thread is capturing already, the
    /// stream is lent or in another thread's capture, or a failed conditional or a foreign call has
    /// broken the capture. [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind a gate of this
    /// thread, since making a graph may wait for the device.
    #[doc(
        alias = "cuStreamBeginCapture",
        alias = "cudaStreamBeginCapture",
        alias = "cuStreamEndCapture",
        alias = "cuGraphInstantiate",
        alias = "cudaGraphInstantiate"
    )]
    #[track_caller]
    pub fn capture<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<(Graph, R)> {
        const CALL: &str = "Stream::capture";
        let _line = SourceLine::enter();
        let (captured, value) = Capture::begin(self, CALL, None)?.run(CALL, work)?;
        Ok((Graph::new(captured, CALL)?, value))
    }

    /// Like [`Stream::capture`], for a closure that fails with an error type of your own.
    ///
    /// # Errors
    /// Those of `work` as they are, and the others of [`Stream::capture`] converted.
    #[track_caller]
    pub fn try_capture<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        let _line = SourceLine::enter();
        let mut own = OwnError::new();
        let outcome = self.capture(|stream| own.keep(work(stream)));
        own.restore(outcome)
    }
}

/// Carries the user's own error round a call whose closure can return only an [`Error`].
struct OwnError<E>(Option<E>);

impl<E: From<Error>> OwnError<E> {
    fn new() -> Self {
        Self(None)
    }

    /// Keeps the closure's error, and gives a placeholder for it.
    fn keep<R>(&mut self, outcome: Result<R, E>) -> Result<R> {
        outcome.map_err(|error| {
            self.0 = Some(error);
            Error::caller("the closure failed")
        })
    }

    /// Puts the closure's error back in the place of the call's.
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
