//! What a capture uses, and the order of those uses inside the graph.
//!
//! Captured work runs only at a replay, so it leaves the resources' own ledgers alone. Each
//! resource gets a second ledger here, whose waits become edges of the graph.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;

use super::resource::Ledger;
use super::{Access, Resource, Use};
use crate::error::Result;
use crate::stream::{Queue, Stream, Turn, capture};

/// A use that keeps its resource alive.
pub(crate) type KeptUse = (Arc<Resource>, Access);

/// One captured call: what it uses, and what its module wants to remember of it.
pub(crate) struct Step<R = Arc<Resource>> {
    pub(crate) uses: Vec<(R, Access)>,
    pub(crate) note: Option<Box<dyn Any>>,
}

struct Temporary {
    entry: usize,
    address: CUdeviceptr,
    scope: u64,
}

#[derive(Default)]
pub(crate) struct Recording {
    /// The only counts that we hold, so a count of 1 means that the user has dropped it.
    entries: Vec<(Arc<Resource>, Ledger)>,
    index: HashMap<*const Resource, usize>,
    steps: Vec<Step<usize>>,
    /// By size in bytes.
    temporaries: BTreeMap<usize, Vec<Temporary>>,
    /// The graph or conditional body being captured, and how many there have been.
    scope: u64,
    scopes: u64,
    /// For real work: allocating temporaries, and uploading constants.
    side: Option<Stream>,
    pub(crate) waits_for_signals: bool,
}

thread_local! {
    // No destructor, so that it works inside other thread-locals' destructors.
    static RECORDING: ManuallyDrop<RefCell<Option<Recording>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

pub(crate) fn begin() {
    RECORDING.with(|slot| slot.replace(Some(Recording::default())));
}

pub(crate) fn end() -> Recording {
    RECORDING.with(|slot| slot.take()).unwrap_or_default()
}

fn with<T>(call: &'static str, f: impl FnOnce(&mut Recording) -> Result<T>) -> Result<T> {
    RECORDING.with(|recording| match recording.try_borrow_mut().as_deref_mut() {
        Ok(Some(recording)) => f(recording),
        _ => Err(capture::error(call, "no capture is open on this thread")),
    })
}

impl Recording {
    fn entry(&mut self, resource: &Arc<Resource>) -> usize {
        *self.index.entry(Arc::as_ptr(resource)).or_insert_with(|| {
            self.entries.push((resource.clone(), Ledger::default()));
            self.entries.len() - 1
        })
    }

    pub(crate) fn into_steps(self) -> impl Iterator<Item = Step> {
        self.steps.into_iter().map(move |Step { uses, note }| {
            let uses =
                uses.into_iter().map(|(entry, access)| (self.entries[entry].0.clone(), access));
            Step { uses: uses.collect(), note }
        })
    }
}

pub(super) fn order<'s>(
    queue: &'s Arc<Queue>,
    call: &'static str,
    uses: Vec<Use<'_>>,
) -> Result<Turn<'s>> {
    drop(capture::turn(queue, call)?);
    with(call, |recording| {
        let mut step = Step { uses: Vec::new(), note: None };
        for (resource, access) in uses {
            let entry = recording.entry(resource);
            recording.entries[entry].1.acquire(queue, access, |holder| {
                let fence = holder
                    .mark
                    .clone()
                    .map_or_else(|| holder.stream.any_turn().record(false), Ok)?;
                queue.any_turn().wait(&fence)
            })?;
            step.uses.push((entry, access));
        }
        recording.steps.push(step);
        Ok(queue.any_turn())
    })
}

pub(super) fn mark(queue: &Arc<Queue>, call: &'static str, resource: &Arc<Resource>) -> Result<()> {
    let mark = capture::turn(queue, call)?.record(false)?;
    with(call, |recording| {
        let entry = recording.entry(resource);
        recording.entries[entry].1.mark(queue, &mark);
        Ok(())
    })
}

pub(super) fn note_wait(call: &'static str) -> Result<()> {
    with(call, |recording| {
        recording.waits_for_signals = true;
        Ok(())
    })
}

/// Whether this thread is capturing the body of a conditional node.
pub(crate) fn in_conditional() -> bool {
    capture::is_active()
        && with("Stream::capture", |recording| Ok(recording.scope != 0)).unwrap_or(false)
}

/// Attaches `note` to the call captured last.
pub(crate) fn note(call: &'static str, note: Box<dyn Any>) -> Result<()> {
    with(call, |recording| {
        if let Some(step) = recording.steps.last_mut() {
            step.note = Some(note);
        }
        Ok(())
    })
}

/// Starts a segment, which follows all before it: of a new conditional body, or of the scope
/// `back`. Returns the scope that it leaves.
pub(crate) fn switch_scope(call: &'static str, back: Option<u64>) -> Result<u64> {
    with(call, |recording| {
        recording.entries.iter_mut().for_each(|(_, ledger)| *ledger = Ledger::default());
        recording.scopes += 1;
        Ok(std::mem::replace(&mut recording.scope, back.unwrap_or(recording.scopes)))
    })
}

/// Runs real work on the capture's side stream.
pub(crate) fn aside<T>(
    stream: &Stream,
    call: &'static str,
    work: impl FnOnce(&Stream) -> Result<T>,
) -> Result<T> {
    // This refuses a stream of another device.
    drop(capture::turn(stream.queue(), call)?);
    let side = with(call, |recording| match &recording.side {
        Some(side) => Ok(side.clone()),
        None => Ok(recording.side.insert(Stream::new(stream.device())?).clone()),
    })?;
    capture::outside(|| work(&side))
}

/// Memory for a buffer allocated in the capture: a temporary that the user has dropped, or else
/// a real allocation from `allocate`.
///
/// One is reused only on the stream that used it, so that branches stay independent, and only in
/// the scope that made it, since a loop's next round may read what came from outside the loop.
pub(crate) fn temporary(
    stream: &Stream,
    call: &'static str,
    bytes: usize,
    allocate: impl FnOnce(&Stream) -> Result<(Arc<Resource>, CUdeviceptr)>,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    drop(capture::turn(stream.queue(), call)?);
    let reused = with(call, |recording| {
        let fitting = recording.temporaries.range(bytes..=bytes.saturating_mul(2));
        Ok(fitting.flat_map(|(_, temporaries)| temporaries).find_map(|temporary| {
            let (resource, ledger) = &recording.entries[temporary.entry];
            let free = Arc::strong_count(resource) == 1
                && temporary.scope == recording.scope
                && ledger.holders().all(|holder| holder.stream == *stream.queue());
            free.then(|| (resource.clone(), temporary.address))
        }))
    })?;
    if let Some(reused) = reused {
        return Ok(reused);
    }
    let (resource, address) = aside(stream, call, allocate)?;
    with(call, |recording| {
        let temporary =
            Temporary { entry: recording.entry(&resource), address, scope: recording.scope };
        recording.temporaries.entry(bytes).or_default().push(temporary);
        Ok(())
    })?;
    Ok((resource, address))
}
