//! Which streams use a resource, and when, so that conflicting uses can be ordered.

mod access;
#[cfg(test)]
mod exhaustive;
mod grant;
mod release;
mod resource;
mod usage;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use access::{Access, AccessTracker, ByteRange};
pub(crate) use grant::{FINAL, FIRST, Progress, Stamp, Stamper};
pub(crate) use release::after;
#[cfg(feature = "scatter")]
pub(crate) use resource::MOST_RANGES;
pub(crate) use resource::{Backing, KeptUse, Resource, Use, merge_uses};
pub(crate) use usage::acquire;

/// Work on another stream that must end first.
pub(crate) type Dependency = usage::Dependency<crate::stream::Timeline>;

/// A number that names a fixed set of uses, such as a graph's. See `GrantKey::Graph`.
pub(crate) fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}
