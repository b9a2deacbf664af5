//! Names for fixed sets of uses, such as a graph's.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::Resource;
use crate::base::process;

/// Names one set of uses in streams' grants (see `GrantKey::Graph`). Those grants stay open, however
/// many there are, until this is dropped.
#[derive(Debug)]
pub(crate) struct Version {
    number: u64,
    /// Any resource of the set. A grant is shared by all of them, so it can be revoked through one.
    member: Weak<Resource>,
}

impl Version {
    pub(crate) fn new(member: &Arc<Resource>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { number: NEXT.fetch_add(1, Relaxed), member: Arc::downgrade(member) }
    }

    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        // A resource that is gone has revoked all its grants.
        if !process::forked()
            && let Some(member) = self.member.upgrade()
        {
            member.usage.revoke_version(self.number);
        }
    }
}
