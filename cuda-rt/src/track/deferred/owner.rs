//! A user's value that keeps a foreign handle alive.

use std::fmt;

use super::{When, defer};

/// Drops the value only where that is safe, since its drop may block or call CUDA.
pub(crate) struct Owner(Option<Box<dyn Send>>);

// SAFETY: a shared reference gives no access to the value.
unsafe impl Sync for Owner {}

impl Owner {
    pub(crate) fn new(owner: impl Send + 'static) -> Self {
        Self(Some(Box::new(owner)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let value = self.0.take();
        defer(When::Unblocked, move || drop(value));
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Owner")
    }
}
