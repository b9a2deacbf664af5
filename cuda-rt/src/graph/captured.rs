//! Ending a capture, and gathering its launches, uses and memory from the modules that keep them.

use std::sync::Arc;

use cuda_sys::driver::CUgraph;

use super::splice::splice;
use super::survivors::{self, Displaced};
use crate::base::error::Result;
use crate::base::process::Raw;
use crate::device::{Device, KeptUse, StaysMapped};
use crate::driver::Green;
use crate::kernel::CapturedLaunch;
use crate::memory::arena::Arena;
use crate::memory::temporaries::CaptureMemory;
use crate::stream::Stream;
use crate::stream::capture::source::SourceGraph;
use crate::stream::capture::{self, Fills, Finished, Session};

/// One of the user's launches.
pub(super) struct Launch {
    pub(super) captured: CapturedLaunch,
    /// What the launch uses now. `Graph::set_launch` changes this.
    pub(super) uses: Vec<KeptUse>,
}

/// A finished capture.
pub(super) struct Captured {
    pub(super) source: SourceGraph,
    /// The bodies of conditional nodes, which `source` owns.
    pub(super) bodies: Vec<Raw<CUgraph>>,
    /// In the order of the calls.
    pub(super) launches: Vec<Launch>,
    /// What all other work uses.
    pub(super) other_uses: Vec<KeptUse>,
    /// What the graphs that were copied into it keep mapped.
    mapped_for_inner_graphs: Vec<StaysMapped>,
    /// The memory that it shares with other graphs.
    pub(super) pool: Option<Arc<Arena>>,
    pub(super) displaced: Displaced,
    /// The buffers that hold nothing yet, and that a replay writes.
    pub(super) fills: Fills,
    /// The closure has put a new buffer in the place of an input, as `x = f(x)` does. Called again, the
    /// closure would read the new buffer, but the graph goes on reading the old.
    pub(super) rebinds_input: bool,
    /// How many buffers were allocated in the capture, and are alive at its end.
    pub(super) result_count: usize,
    /// Some of the work may wait for the host, or for another rank of a collective.
    pub(super) may_wait: bool,
    /// The partitions that it may have nodes in.
    pub(super) partitions: Vec<Arc<Green>>,
    /// How deep other graphs are nested in it.
    pub(super) depth: usize,
    pub(super) device: Device,
}

/// [`Captured::depth`], while the capture is open.
#[derive(Default)]
struct Depth(usize);

impl Captured {
    /// Ends this thread's capture, and adds the copies that its surviving buffers need. The context
    /// must be current.
    pub(super) fn finish(root: &Stream, call: &'static str) -> Result<Self> {
        capture::with(call, |session| session.take_in_loans(call))?;
        let upkeep = survivors::finish(root, call)?;
        let mut captured = capture::with(call, |session| Self::take_from(session, call))?;
        captured.other_uses.extend(upkeep.uses);
        captured.displaced = upkeep.displaced;
        captured.rebinds_input = upkeep.may_replace_input;
        captured.result_count = upkeep.result_count;
        // SAFETY: no other thread has the graph, the points are from its capture, and its uses keep
        // the memory of the copies.
        unsafe { splice(&captured.device, captured.source.get_mut(), &upkeep.copies) }?;
        Ok(captured)
    }

    /// Ends the driver's capture, and takes all that the session knows of the graph.
    fn take_from(session: &mut Session, call: &'static str) -> Result<Self> {
        let Finished { source, bodies, may_wait, partitions } = session.finish(call)?;
        let kept = session.uses.kept_uses();
        let launches = session.extras.get::<Vec<CapturedLaunch>>().drain(..).zip(kept.of_launches);
        let launches = launches.map(|(captured, uses)| Launch { captured, uses }).collect();
        Ok(Self {
            source,
            bodies,
            launches,
            other_uses: kept.of_other_calls,
            mapped_for_inner_graphs: std::mem::take(&mut session.uses.mapped_for_inner_graphs),
            pool: session.extras.get::<CaptureMemory>().buffers.pool().cloned(),
            displaced: Displaced::default(),
            fills: session.uses.take_fills(),
            rebinds_input: false,
            result_count: 0,
            may_wait,
            partitions,
            depth: session.extras.get::<Depth>().0,
            device: session.streams.device().clone(),
        })
    }

    pub(super) fn has_conditionals(&self) -> bool {
        !self.bodies.is_empty()
    }

    /// Tells this thread's capture of an inner graph's partitions, fills and depth.
    pub(super) fn note_as_inner_graph(&self, call: &'static str) -> Result<()> {
        capture::with(call, |session| {
            for partition in &self.partitions {
                session.streams.note_partition(partition);
            }
            session.uses.fills.add_all(&self.fills);
            session.uses.mapped_for_inner_graphs.extend(self.mapped().cloned());
            let Depth(depth) = session.extras.get();
            *depth = (self.depth + 1).max(*depth);
            Ok(())
        })
    }

    /// All that keeps the graph's parts of growable buffers mapped.
    fn mapped(&self) -> impl Iterator<Item = &StaysMapped> {
        let uses = self.launches.iter().flat_map(|launch| &launch.uses).chain(&self.other_uses);
        uses.filter_map(|used| used.mapped.as_ref()).chain(&self.mapped_for_inner_graphs)
    }
}
