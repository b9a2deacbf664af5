//! Which streams use a resource, and when, so that conflicting uses can be ordered. No FFI here.

pub(super) mod access;
#[cfg(test)]
mod exhaustive;
pub(super) mod grant;
#[cfg(test)]
mod growth;
pub(super) mod loans;
pub(super) mod ranges;
pub(super) mod usage;
