//! Which streams use a resource, and when, so that conflicting uses can be ordered.

mod access;
#[cfg(test)]
mod exhaustive;
mod grant;
#[cfg(test)]
mod growth;
mod ranges;
mod release;
mod resource;
mod usage;
mod version;

pub(crate) use access::{Access, AccessTracker, ByteRange, StreamUse};
pub(crate) use grant::{FINAL, FIRST, Progress, Stamp, Stamper};
pub(crate) use ranges::UseSet;
pub(crate) use release::after;
#[cfg(feature = "scatter")]
pub(crate) use resource::MOST_RANGES;
pub(crate) use resource::{Backing, KeptUse, Resource, Touch, Use, merge_uses};
pub(crate) use usage::acquire;
pub(crate) use version::Version;

/// Work on another stream that must end first.
pub(crate) type Dependency = usage::Dependency<crate::stream::Timeline>;
