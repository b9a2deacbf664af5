//! Running a closure under capture, and cleaning up however it ends.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use cuda_sys::driver::CUgraph;

use super::handles::Source;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::Captured;
use crate::ordering::recording::{self, KeptUse};
use crate::process::Raw;
use crate::stream::{Stream, capture};

/// A finished capture.
pub(super) struct Recorded {
    pub(super) source: Source,
    /// The bodies of conditional nodes, which `source` owns.
    pub(super) bodies: Vec<Raw<CUgraph>>,
    pub(super) launches: Vec<Launch>,
    pub(super) other_uses: Vec<KeptUse>,
    pub(super) waits_for_signals: bool,
    pub(super) device: Device,
}

pub(super) struct Launch {
    pub(super) captured: Captured,
    pub(super) uses: Vec<KeptUse>,
}

/// What conditional nodes add to the open capture.
#[derive(Default)]
pub(super) struct Nesting {
    /// The whole graph, once its first segment has ended.
    top: Option<Source>,
    pub(super) bodies: Vec<Raw<CUgraph>>,
    /// Bodies that have begun and not ended well.
    pub(super) unfinished: usize,
}

thread_local! {
    // No destructor, so that it works inside other thread-locals' destructors.
    static NESTING: ManuallyDrop<RefCell<Nesting>> = ManuallyDrop::default();
}

/// `f` drops nothing and calls nothing of the user's.
pub(super) fn nesting<T>(f: impl FnOnce(&mut Nesting) -> T) -> T {
    NESTING.with(|nesting| f(&mut nesting.borrow_mut()))
}

/// Ends the segment. The first one to end gives us the whole graph.
pub(super) fn stop(device: &Device) -> Result<()> {
    let stopped = capture::stop();
    nesting(|nesting| {
        match stopped {
            Ok(raw) => {
                // SAFETY: the driver made this graph for the capture, and has handed it over.
                nesting.top.get_or_insert_with(|| unsafe { Source::new(device.context(), raw) });
            }
            // The driver may have destroyed the graph of a broken capture.
            Err(_) => nesting.top.take().into_iter().for_each(Source::abandon),
        }
    });
    stopped.map(drop)
}

struct Guard<'a> {
    device: &'a Device,
    _open: capture::Open,
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if capture::driver_is_capturing() {
            let _ = stop(self.device);
        }
        drop((nesting(std::mem::take), recording::end()));
    }
}

pub(super) fn record<R>(
    stream: &Stream,
    call: &'static str,
    work: impl FnOnce(&Stream) -> Result<R>,
) -> Result<(Recorded, R)> {
    let _current = stream.queue().context().enter(call)?;
    let guard =
        Guard { device: stream.device(), _open: capture::Open::begin(stream.queue(), call)? };
    recording::begin();
    let value = work(stream)?;
    Ok((finish(guard, call)?, value))
}

fn finish(guard: Guard<'_>, call: &'static str) -> Result<Recorded> {
    let _current = guard.device.context().enter(call)?;
    stop(guard.device)?;
    let Nesting { top: Some(source), bodies, unfinished: 0, .. } = nesting(std::mem::take) else {
        return Err(capture::error(
            call,
            "the body of a conditional failed, so the graph is incomplete",
        ));
    };
    let recording = recording::end();
    let (waits_for_signals, device) = (recording.waits_for_signals, guard.device.clone());
    let (mut launches, mut other_uses) = (Vec::new(), Vec::new());
    for step in recording.into_steps() {
        match step.note.and_then(|note| note.downcast().ok()) {
            Some(captured) => launches.push(Launch { captured: *captured, uses: step.uses }),
            None => other_uses.extend(step.uses),
        }
    }
    Ok(Recorded { source, bodies, launches, other_uses, waits_for_signals, device })
}
