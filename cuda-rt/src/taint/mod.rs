//! Following work that failed silently, through all that was computed from it.
//!
//! An aborted collective ends as if it had succeeded, and leaves wrong data. The abort comes long after
//! later work was queued on that data. So each piece of work that can fail in this way gets a [`Taint`]
//! when it is queued, and `submit` spreads taints from each operation's inputs to its outputs and its
//! stream. A taint is forgotten once its work has ended well. If its work is aborted, it has *failed*:
//!
//! - a read of the tainted bytes, by the host or by new work, gives the error until they are replaced;
//! - a wait for the stream gives the error until the program has recovered (see [`WaitTaints`]).
//!
//! Taints spread under the stream's guard, after the uses are ordered. Conflicting work on another
//! stream is ordered only once that guard is released, so it always sees them.
//!
//! Limits: only declared uses are followed, and every output counts as computed from every input. What
//! one kernel leaves in a global for another is not followed. A process with no [`TaintSource`] pays one
//! atomic load for each operation. With one, no launch is warm.
#![cfg_attr(not(feature = "nccl"), allow(dead_code, reason = "only NCCL makes a `TaintSource`"))]

mod data;
mod source;
mod waits;

use data::Certainty;
pub(crate) use data::ResourceTaints;
pub(crate) use source::{Taint, TaintSource, Taints, any_can_fail, any_is_aborting};
pub(crate) use waits::WaitTaints;

use crate::device::Device;
use crate::error::Result;
use crate::stream::Position;
use crate::track::{Access, ByteRange, Resource, Use};

/// What an operation does to its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// It only orders its uses, and touches no data.
    Nothing,
    /// It may read its outputs too, as a kernel may.
    Updates,
    /// It does not read its outputs, but may leave some of their bytes as they are.
    WritesPart,
    /// It does not read its outputs, and writes every byte of them.
    Replaces,
}

/// What an operation does to one range of a resource.
struct DataUse<'a> {
    resource: &'a Resource,
    range: ByteRange,
    reads: bool,
    writes: bool,
    /// The resource is a module, and the operation launches one of its kernels.
    is_launch: bool,
}

impl<'a> DataUse<'a> {
    /// `None` if the use touches none of the user's data, as that of a graph or a library's handle.
    fn new(used: Use<'a>, effect: Effect) -> Option<Self> {
        let resource = &**used.resource;
        let access = used.access_to_data()?;
        if resource.bytes == 0 && !resource.has_hidden_writes {
            return None;
        }
        if used.range == ByteRange::NO_PART {
            // An `args::Unordered` declares no bytes, and may read and write any.
            let range = ByteRange::ALL;
            return Some(Self { resource, range, reads: true, writes: true, is_launch: false });
        }
        Some(Self {
            resource,
            range: used.range,
            reads: access == Access::Read || effect == Effect::Updates,
            writes: access == Access::Write,
            is_launch: resource.has_hidden_writes && used.range.is_all(),
        })
    }

    fn collect(&self, into: &mut Taints) {
        // Otherwise one tainted kernel would taint every later launch from its module.
        let least = if self.is_launch { Certainty::Declared } else { Certainty::Possible };
        if self.reads {
            self.resource.taints.collect(self.range, least, into);
        }
    }
}

/// The taints of the bytes that a use covers.
pub(crate) fn of(used: Use<'_>) -> Taints {
    if any_can_fail() { of_inputs(Effect::Updates, [used]) } else { Taints::default() }
}

fn of_inputs<'u>(effect: Effect, uses: impl IntoIterator<Item = Use<'u>>) -> Taints {
    let mut taints = Taints::default();
    for data in uses.into_iter().filter_map(|used| DataUse::new(used, effect)) {
        data.collect(&mut taints);
    }
    taints
}

/// Refuses work that would read what failed work wrote, or that needs a source which has failed.
pub(crate) fn check<'u>(effect: Effect, uses: impl Iterator<Item = Use<'u>> + Clone) -> Result<()> {
    if !source::any_has_failed() {
        return Ok(());
    }
    for source in uses.clone().filter_map(|used| used.resource.taints.source()) {
        source.check()?;
    }
    of_inputs(effect, uses).check_data()
}

/// Passes the taints of the inputs on to the outputs, the stream and the device, for work that ends at
/// `end`. The work gets a new taint for each source that it uses.
pub(crate) fn spread<'u>(
    device: &Device,
    end: &Position,
    effect: Effect,
    uses: impl Iterator<Item = Use<'u>> + Clone,
) {
    let mut taints = of_inputs(effect, uses.clone());
    let sources = uses.clone().filter_map(|used| used.resource.taints.source());
    for source in sources.clone() {
        taints.insert(source.add_work(end.clone()));
    }
    for source in sources {
        taints.note_sent_through(source);
    }
    for data in uses.filter_map(|used| DataUse::new(used, effect)) {
        let marks = &data.resource.taints;
        if data.is_launch {
            marks.add(data.range, &taints, Certainty::Possible);
        } else if data.writes {
            if effect == Effect::Replaces {
                marks.clear(data.range, data.resource.current_bytes());
            }
            marks.add(data.range, &taints, Certainty::Declared);
        }
    }
    taints.note_queued_by_this_thread();
    for waits in [&end.timeline.taints, device.taints()] {
        waits.note_new_work();
        waits.add(&taints);
    }
}
