//! Running a capture, and gathering what each layer has kept of it.

use std::mem::take;
use std::sync::Arc;

use cuda_sys::driver::CUgraph;

use super::splice::splice;
use super::survivors::{self, Displaced};
use crate::base::error::{Error, Result};
use crate::base::process::Raw;
use crate::device::{Device, KeptUse};
use crate::driver::Green;
use crate::kernel::CapturedLaunch;
use crate::memory::arena::Arena;
use crate::memory::temporaries::CaptureMemory;
use crate::stream::Stream;
use crate::stream::capture::source::SourceGraph;
use crate::stream::capture::{self, Fills, Open, Session};

/// A finished capture.
pub(super) struct Captured {
    pub(super) source: SourceGraph,
    /// The bodies of conditional nodes, which `source` owns.
    pub(super) bodies: Vec<Raw<CUgraph>>,
    /// Each of the user's launches, with what it uses.
    pub(super) launches: Vec<(CapturedLaunch, Vec<KeptUse>)>,
    pub(super) other_uses: Vec<KeptUse>,
    /// The memory that it shares with other graphs.
    pub(super) pool: Option<Arc<Arena>>,
    pub(super) displaced: Vec<Displaced>,
    pub(super) fills: Fills,
    /// The closure has put a new buffer in the place of an input, as `x = f(x)` does. Called again it
    /// would read the new one, but the graph goes on reading the old.
    pub(super) rebinds_input: bool,
    /// Some of the work may wait for the host or for a peer.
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
    /// Runs `work`, and captures what it queues. However it ends, the streams work as before.
    pub(super) fn run<R>(
        stream: &Stream,
        call: &'static str,
        pool: Option<&Arc<Arena>>,
        work: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<(Self, R)> {
        let _current = stream.queue().context().enter(call)?;
        let _open = begin(stream, call, pool)?;
        let value = work(stream)?;
        let mut captured = Self::finish(stream, call, pool)?;
        // A closure that returns a buffer may only have consumed its input, which any replay can repeat.
        captured.rebinds_input &= !std::mem::needs_drop::<R>();
        Ok((captured, value))
    }

    fn finish(root: &Stream, call: &'static str, pool: Option<&Arc<Arena>>) -> Result<Self> {
        let upkeep = survivors::finish(root, call)?;
        let mut captured = capture::with(call, |session| Self::take_from(session, call))?;
        captured.pool = pool.cloned();
        captured.other_uses.extend(upkeep.uses);
        captured.displaced = upkeep.displaced;
        captured.rebinds_input = upkeep.may_replace_input;
        let _current = captured.device.context().enter(call)?;
        // SAFETY: the graph is locked, the points are from its capture, and its uses keep the memory.
        unsafe { splice(&captured.device, captured.source.lock().get(), &upkeep.copies) }?;
        Ok(captured)
    }

    /// Ends the session's last segment.
    fn take_from(session: &mut Session, call: &'static str) -> Result<Self> {
        session.stop(call)?;
        let Some(source) = session.graph.take_if(|_| session.unfinished_bodies == 0) else {
            let why = "the body of a conditional failed, so the graph is incomplete";
            return Err(Error::capture(call, why));
        };
        let launches = take(session.extras.get::<Vec<CapturedLaunch>>());
        let (launch_uses, other_uses) = session.uses.kept_uses();
        Ok(Self {
            source,
            bodies: take(&mut session.bodies),
            launches: launches.into_iter().zip(launch_uses).collect(),
            other_uses,
            pool: None,
            displaced: Vec::new(),
            fills: session.uses.take_fills(),
            rebinds_input: false,
            may_wait: session.may_wait,
            partitions: take(&mut session.streams.partitions),
            depth: session.extras.get::<Depth>().0,
            device: session.streams.device().clone(),
        })
    }

    /// Tells this thread's capture of an inner graph's partitions, fills and depth.
    pub(super) fn note_as_inner_graph(&self, call: &'static str) -> Result<()> {
        capture::with(call, |session| {
            self.partitions.iter().for_each(|green| session.streams.note_partition(green));
            session.uses.fills.add_all(&self.fills);
            let Depth(depth) = session.extras.get();
            *depth = (self.depth + 1).max(*depth);
            Ok(())
        })
    }
}

fn begin(stream: &Stream, call: &'static str, pool: Option<&Arc<Arena>>) -> Result<Open> {
    let open = Open::begin(stream, call)?;
    if let Some(pool) = pool {
        capture::with(call, |session| {
            session.extras.get::<CaptureMemory>().buffers.share(pool);
            Ok(())
        })?;
    }
    Ok(open)
}
