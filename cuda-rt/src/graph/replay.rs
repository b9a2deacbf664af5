//! Queueing a graph: a replay, or the upload that may come before it.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;

use super::{Captured, Graph};
use crate::base::error::suspects::Label;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::source_line::SourceLine;
use crate::device::{KeptUse, Use, with_reclaim};
use crate::kernel::checked::{Operands, submit_checked};
use crate::stream::{Effect, Operation, Stream, capture, submit};
use crate::track::room::{self, HOST_OPERATIONS};
use crate::track::{Access, StreamGuard};

/// How many operations a replay counts as. See `track::room`.
#[derive(Clone, Copy)]
pub(super) struct ReplayCount {
    /// Against the limit on unfinished work. Kernels are left out, or the host could not queue a large
    /// graph twice.
    ahead: usize,
    /// Against the room behind a gate, where every node counts.
    behind_gate: usize,
}

impl ReplayCount {
    /// The launch itself. This keeps the unfinished replays few, as `cuGraphLaunch` needs after a fault.
    const LEAST: usize = 4;

    pub(super) fn of(captured: &Captured) -> Result<Self> {
        let nodes = captured.node_counts()?;
        let other_nodes = nodes.total - nodes.kernels;
        let ahead = Self::LEAST + other_nodes + nodes.callbacks * HOST_OPERATIONS;
        let for_large_arguments: usize =
            captured.launches.iter().map(|launch| launch.captured.operations - 1).sum();
        Ok(Self { ahead, behind_gate: ahead + nodes.kernels + for_large_arguments })
    }
}

/// What a fault calls a replay: a graph, and the first of its kernels.
pub(super) fn label_of(captured: &Captured) -> Label {
    const MOST_NAMES: usize = 8;
    let mut names = Vec::new();
    for launch in &captured.launches {
        let name = launch.captured.kernel.name();
        if names.len() <= MOST_NAMES && !names.contains(&name) {
            names.push(name);
        }
    }
    if names.is_empty() {
        return Label::new("the replay of a graph".into());
    }
    let rest = if names.len() > MOST_NAMES { " and others" } else { "" };
    names.truncate(MOST_NAMES);
    Label::new(format!("the replay of a graph with `{}`{rest}", names.join("`, `")))
}

impl Stream {
    /// Queues one run of a graph, on any stream of its device. It is ordered against other streams'
    /// uses of its buffers, as a launch is.
    ///
    /// In a capture it adds a copy of the graph as it is now, which must have no conditionals.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the graph is for another device, or would be
    /// nested more than 32 deep, or if the driver refuses changes that [`Graph::set_launch`] has left for
    /// this replay.
    /// [`InUse`](ErrorKind::InUse) while a buffer that it uses is mapped
    /// on the host. [`Capture`](ErrorKind::Capture) in a capture if it has conditionals, or in a
    /// conditional's body if it has a callback or a memory operation. Also `Capture` if it uses a
    /// result of another graph that has never run, and from the second replay on if its capture
    /// replaced a buffer from outside with a new one, as `x = f(x)` does.
    #[doc(alias = "cuGraphLaunch", alias = "cudaGraphLaunch", alias = "cuGraphAddChildGraphNode")]
    #[doc(alias = "cudaGraphAddChildGraphNode")]
    #[inline]
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let line = SourceLine(Location::caller());
        let is_usual = !graph.captured.may_wait
            && !graph.captured.rebinds_input
            && graph.device() == self.device();
        let stamps = room::stamps(graph.count.ahead);
        if is_usual
            && let Some(guard) = self
                .queue()
                .repeat_if_warm(stamps, |stamper| stamper.try_replay(graph.version.number()))
        {
            // SAFETY: the grant covers all the graph's uses, and was given after the executable had
            // caught up with this version.
            match unsafe { graph.launch(&guard) } {
                Ok(()) => {
                    guard.note_suspect(graph.label, line);
                    return Ok(());
                }
                // The general path reclaims memory and tries again.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                outcome => return outcome,
            }
        }
        self.submit_replay(graph, line)
    }

    #[inline(never)]
    fn submit_replay(&self, graph: &Graph, line: SourceLine) -> Result<()> {
        const CALL: &str = "Stream::replay";
        let _line = line.make_current();
        graph.check_stream(CALL, self)?;
        graph.check_repeatable(CALL)?;
        if capture::is_active() {
            return graph.capture_as_child(CALL, self);
        }
        graph.captured.fills.check(CALL, graph.uses())?;
        let operation = Operation {
            line: line.or_current(),
            may_wait: graph.captured.may_wait,
            // Our own capture has got a copy above. Another library's would not keep the graph's memory.
            instead_of_capture: Some("replay the graph after the capture"),
            // Reach was checked at the capture, where a copy between devices needs it too.
            reaches_any_device: true,
            may_overlap: true,
            graph: Some(graph.version.number()),
            ..graph.operation(CALL)
        };
        let uses = graph.uses().iter().map(KeptUse::as_use);
        with_reclaim(self.device(), 0, || graph.executable.catch_up(&graph.captured, CALL))?;
        // SAFETY: the submission has all the graph's uses, and the executable has caught up.
        let mut work = |guard: &mut StreamGuard<'_>| unsafe { graph.launch(guard) };
        submit_checked(
            self,
            operation,
            CALL,
            graph.label,
            Operands::Replay(graph.uses()),
            uses,
            &mut work,
        )?;
        graph.has_run.store(true, Relaxed);
        Ok(())
    }

    /// Sends a new or changed graph to the device without running it, which spares the next replay
    /// that work. It does not wait for the graph's buffers.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the graph is for another device, and
    /// [`Capture`](ErrorKind::Capture) during a capture.
    #[doc(alias = "cuGraphUpload", alias = "cudaGraphUpload")]
    pub fn upload_graph(&self, graph: &Graph) -> Result<()> {
        const CALL: &str = "Stream::upload_graph";
        graph.check_stream(CALL, self)?;
        let operation = Operation {
            instead_of_capture: Some("upload the outer graph afterwards"),
            effect: Effect::Nothing,
            ..graph.operation(CALL)
        };
        let executable = &graph.executable;
        let uses = [Use::whole(&executable.resource, Access::Write)];
        with_reclaim(self.device(), 0, || {
            executable.catch_up(&graph.captured, CALL)?;
            // SAFETY: the executable is alive, and writing it keeps other threads off it.
            submit(self, operation, uses, |guard| unsafe {
                driver!(cuGraphUpload(executable.raw.get(), guard.raw()))
            })
        })
    }
}

impl Graph {
    /// Describes a replay or an upload.
    fn operation(&self, call: &'static str) -> Operation {
        Operation {
            count: self.count.ahead,
            count_behind_gate: self.count.behind_gate,
            is_retried: true,
            ..Operation::new(call)
        }
    }

    /// # Safety
    /// The executable has caught up with the source, and the stream is ordered for the graph's uses.
    /// Those include a write of the executable, which keeps other threads off it.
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
                replaces nothing, keep the old buffer until the capture has ended";
            return Err(Error::capture(call, why));
        }
        Ok(())
    }
}
