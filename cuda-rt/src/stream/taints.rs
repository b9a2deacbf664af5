//! Checking and spreading taints, as work is queued. See `track::taint`.
//!
//! Taints spread under the stream's guard, after the uses are ordered. Conflicting work on another
//! stream is ordered only once that guard is released, so it always sees them.

use super::Effect;
use crate::base::error::Result;
use crate::device::{Device, Resource, ResourceKind, Use};
use crate::track::taint::{Certainty, Taints, any_can_fail, any_has_failed};
use crate::track::{Access, ByteRange, Position};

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
        if resource.kind == ResourceKind::Object {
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
            is_launch: resource.is_module() && used.range.is_all(),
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
    if any_can_fail() { of_inputs(Effect::Updates, &[used]) } else { Taints::default() }
}

fn of_inputs(effect: Effect, uses: &[Use<'_>]) -> Taints {
    let mut taints = Taints::default();
    for data in uses.iter().filter_map(|&used| DataUse::new(used, effect)) {
        data.collect(&mut taints);
    }
    taints
}

/// Refuses work that would read what failed work wrote, or that needs a source which has failed.
pub(crate) fn check(effect: Effect, uses: &[Use<'_>]) -> Result<()> {
    if !any_has_failed() {
        return Ok(());
    }
    for source in uses.iter().filter_map(|used| used.resource.taints.source()) {
        source.check()?;
    }
    of_inputs(effect, uses).check_data()
}

/// Passes the taints of the inputs on to the outputs, the stream and the device, for work that ends at
/// `end`. The work gets a new taint for each source that it uses.
pub(crate) fn spread(device: &Device, end: &Position, effect: Effect, uses: &[Use<'_>]) {
    let mut taints = of_inputs(effect, uses);
    let sources = uses.iter().filter_map(|used| used.resource.taints.source());
    for source in sources.clone() {
        taints.insert(source.add_work(end.clone()));
    }
    for source in sources {
        taints.note_sent_through(source);
    }
    for data in uses.iter().filter_map(|&used| DataUse::new(used, effect)) {
        let marks = &data.resource.taints;
        if data.is_launch {
            marks.add(data.range, &taints, Certainty::Possible);
        } else if data.writes {
            if effect == Effect::Replaces {
                marks.clear(data.range, data.resource.bytes());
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
