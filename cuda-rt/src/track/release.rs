//! Giving a resource back after its last use. Neither the host nor any stream waits for that.

use super::Dependency;
use super::resource::Backing;
use super::usage::LastUses;
use crate::cleanup::deferred;
use crate::device::Device;
use crate::stream::{Position, Timeline};

#[inline]
pub(super) fn release(device: &Device, last_uses: LastUses<Timeline>, backing: Backing) {
    match (backing, last_uses) {
        (Backing::Nothing, _) => {}
        (Backing::Owned(value), LastUses::OneStream(last)) => after(vec![last], || drop(value)),
        (Backing::Owned(value), LastUses::Streams(all)) => after(all, || drop(value)),
        (Backing::Part(part), LastUses::OneStream(last)) => part.release(vec![last]),
        (Backing::Part(part), LastUses::Streams(all)) => part.release(all),
        (Backing::Pooled(block), last_uses) => {
            let Some(pool) = device.existing_pool() else { return };
            // SAFETY: the block's resource is gone, and those are its only unfinished uses.
            unsafe {
                match only_unfinished(last_uses) {
                    Ok(last) => pool.free(block, last),
                    Err(all) => pool.clone().free_later(block, all),
                }
            }
        }
    }
}

/// The one stream that may still use a resource, or else all such.
#[inline]
fn only_unfinished(last_uses: LastUses<Timeline>) -> Result<Dependency, Vec<Dependency>> {
    match last_uses {
        LastUses::OneStream(last) => Ok(last),
        LastUses::Streams(mut all) => {
            all.retain(|last| last.to_tail || !last.timeline.has_reached(last.stamp));
            <[_; 1]>::try_from(all).map(|[last]| last)
        }
    }
}

/// Runs `job` once the host has seen all of `dependencies` end.
pub(crate) fn after(mut dependencies: Vec<Dependency>, job: impl FnOnce() + Send + 'static) {
    dependencies.retain(|dependency| !dependency.is_over());
    for dependency in dependencies.iter_mut().filter(|dependency| dependency.to_tail) {
        let Some(tail) = dependency.timeline.try_stamp_tail() else {
            return deferred::retry(move || after(dependencies, job));
        };
        (dependency.stamp, dependency.to_tail) = (tail, false);
    }
    let position = |Dependency { timeline, stamp, .. }| Position { timeline, stamp };
    deferred::after_all(dependencies.into_iter().map(position).collect(), Box::new(job));
}
