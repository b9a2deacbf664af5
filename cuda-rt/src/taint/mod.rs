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
//! Limits: only declared uses are followed, and every output counts as computed from every input. A
//! process with no [`Source`] pays one atomic load for each operation. With one, no launch is warm.
#![cfg_attr(not(feature = "nccl"), allow(dead_code, reason = "only NCCL makes a `Source`"))]

mod data;
mod source;
mod waits;

pub(crate) use data::ResourceTaints;
pub(crate) use source::{Source, Taint, Taints, any_can_fail};
pub(crate) use waits::WaitTaints;

use crate::device::Device;
use crate::error::Result;
use crate::stream::Position;
use crate::track::{Access, ByteRange, Use};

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

impl Effect {
    fn reads(self, used: Use<'_>) -> bool {
        self == Self::Updates || used.access == Access::Read
    }
}

/// The taints of the bytes that a use covers.
pub(crate) fn of(used: Use<'_>) -> Taints {
    let mut taints = Taints::default();
    if any_can_fail() {
        collect(used, &mut taints);
    }
    taints
}

/// An `args::Unordered` declares no bytes, and may read and write any.
fn as_touched(used: Use<'_>) -> Use<'_> {
    if used.range == ByteRange::NO_PART { Use::whole(used.resource, Access::Write) } else { used }
}

/// A launch reads its module, and any use of a global writes it.
fn is_launch_from_module(used: Use<'_>) -> bool {
    used.resource.has_hidden_writes && used.access == Access::Read
}

fn collect(used: Use<'_>, into: &mut Taints) {
    let used = as_touched(used);
    used.resource.taints.collect(used.range, !is_launch_from_module(used), into);
}

/// Refuses work that would read what failed work wrote, or that needs a source which has failed.
pub(crate) fn check<'u>(effect: Effect, uses: impl Iterator<Item = Use<'u>>) -> Result<()> {
    if !source::any_has_failed() {
        return Ok(());
    }
    let mut taints = Taints::default();
    for used in uses {
        if let Some(source) = used.resource.taints.source() {
            source.check()?;
        }
        if effect.reads(used) {
            collect(used, &mut taints);
        }
    }
    taints.check_data()
}

/// Passes the taints of the inputs on to the outputs, the stream and the device, for work that ends at
/// `end`. The work gets a new taint for each source that it uses.
pub(crate) fn spread<'u>(
    device: &Device,
    end: &Position,
    effect: Effect,
    uses: impl Iterator<Item = Use<'u>> + Clone,
) {
    let modules = uses.clone().filter(|used| used.resource.has_hidden_writes);
    let others = uses.filter(|used| !used.resource.has_hidden_writes);
    let mut taints = Taints::default();
    for used in others.clone() {
        if let Some(source) = used.resource.taints.source() {
            taints.insert(source.add_work(end.clone()));
        }
        if effect.reads(used) {
            collect(used, &mut taints);
        }
    }
    // The uses do not say which global is touched, nor how. So a module is never cleared, and what it
    // passes on must not flow back into it.
    let from_others = taints.clone();
    for used in modules {
        collect(used, &mut taints);
        used.resource.taints.add(ByteRange::ALL, &from_others, is_launch_from_module(used));
    }
    // A resource with no bytes, such as a graph or a library's handle, holds none of the user's data.
    let outputs = others.map(as_touched);
    for used in outputs.filter(|used| used.access == Access::Write && used.resource.bytes > 0) {
        if effect == Effect::Replaces {
            used.resource.taints.clear(used.range, used.resource.current_bytes());
        }
        used.resource.taints.add(used.range, &taints, false);
    }
    taints.note_queued_by_this_thread();
    for waits in [&end.timeline.taints, device.taints()] {
        waits.note_new_work();
        waits.add(&taints);
    }
}
