//! Giving a resource back after its last use. Neither the host nor any stream waits for that.

use super::Dependency;
use super::resource::Backing;
use super::usage::LastUses;
use crate::cleanup::deferred;
use crate::device::Device;
use crate::memory::PoolBlock;
use crate::stream::{Position, Timeline};

#[inline]
pub(super) fn release(device: &Device, last_uses: LastUses<Timeline>, backing: Backing) {
    match (backing, last_uses) {
        (Backing::Nothing, _) => {}
        (Backing::Owned(value), LastUses::OneStream(last)) => after(vec![last], || drop(value)),
        (Backing::Owned(value), LastUses::Streams(all)) => after(all, || drop(value)),
        (Backing::Pooled(block), LastUses::OneStream(last)) => free(device, block, last),
        (Backing::Pooled(block), LastUses::Streams(mut all)) => {
            all.retain(|last| last.to_tail || !last.timeline.has_reached(last.stamp));
            match <[_; 1]>::try_from(all) {
                Ok([last]) => free(device, block, last),
                Err(all) => free_later(device, block, all),
            }
        }
    }
}

/// Frees in the order of the one stream that may still use the block, if that stream is at hand.
#[inline]
fn free(device: &Device, block: PoolBlock, last: Dependency) {
    let Some(pool) = device.existing_pool() else { return };
    // SAFETY: the block's resource is gone, and its only unfinished uses end at that stamp.
    if !unsafe { pool.try_free(block, &last.timeline, last.stamp) } {
        free_later(device, block, vec![last]);
    }
}

#[cold]
fn free_later(device: &Device, block: PoolBlock, last_uses: Vec<Dependency>) {
    let Some(pool) = device.existing_pool().cloned() else { return };
    // SAFETY: the block's resource is gone, and the host has seen all its uses end by then.
    after(last_uses, move || unsafe { pool.free_unused(block) });
}

/// Runs `job` once the host has seen all of `dependencies` end.
fn after(mut dependencies: Vec<Dependency>, job: impl FnOnce() + Send + 'static) {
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
