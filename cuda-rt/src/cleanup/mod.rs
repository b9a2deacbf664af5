//! Clean-up that cannot be done at the moment of a drop, and what forbids a device-wide wait.

pub(crate) mod blocker;
pub(crate) mod deferred;
mod queues;

use crate::process;

/// A user's value that keeps a foreign handle alive. Its drop may block or call CUDA.
pub(crate) struct Owner(std::sync::Mutex<Option<Box<dyn Send>>>);

impl Owner {
    pub(crate) fn new(owner: impl Send + 'static) -> Self {
        Self(std::sync::Mutex::new(Some(Box::new(owner))))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let owner = process::lock(&self.0).take();
        owner.into_iter().for_each(deferred::drop_when_unblocked);
    }
}

impl std::fmt::Debug for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Owner")
    }
}
