//! The loans that are open on one stream. No FFI here.
//!
//! Foreign work may join the stream at any moment of a loan, so its stamp is known only when the loan
//! ends. Until then, whoever conflicts with the loan waits for the stream's tail. A loan whose guard
//! is forgotten stays open for as long as its resource lives.

use std::any::Any;
use std::sync::Weak;

use super::access::{Access, ByteRange};

/// One use that foreign work may be making.
#[derive(Clone, Debug)]
pub(crate) struct OpenLoan {
    /// A `Resource`, which this layer cannot name.
    pub(crate) resource: Weak<dyn Any + Send + Sync>,
    pub(crate) range: ByteRange,
    pub(crate) access: Access,
}

impl OpenLoan {
    #[inline]
    fn is_of(&self, resource: *const ()) -> bool {
        std::ptr::addr_eq(self.resource.as_ptr(), resource)
    }
}

#[derive(Debug, Default)]
pub(crate) struct OpenLoans(Vec<OpenLoan>);

impl OpenLoans {
    #[inline]
    pub(crate) fn open(&mut self, loan: OpenLoan) {
        if self.0.len() == self.0.capacity() {
            self.make_room();
        }
        self.0.push(loan);
    }

    /// Drops the forgotten loans of resources that have gone.
    #[cold]
    fn make_room(&mut self) {
        self.0.retain(|loan| loan.resource.strong_count() > 0);
        self.0.reserve(self.0.len().max(32));
    }

    #[inline]
    pub(crate) fn close(&mut self, resource: *const (), range: ByteRange, access: Access) {
        let is_same =
            |loan: &OpenLoan| loan.is_of(resource) && loan.range == range && loan.access == access;
        if let Some(index) = self.0.iter().rposition(is_same) {
            self.0.swap_remove(index);
        }
    }

    /// Whether a use has to follow the work of some loan.
    pub(crate) fn conflict_with(
        &self,
        resource: *const (),
        range: ByteRange,
        access: Access,
    ) -> bool {
        self.0.iter().any(|loan| {
            let either_writes = loan.access == Access::Write || access == Access::Write;
            loan.is_of(resource) && either_writes && loan.range.overlaps(range)
        })
    }

    /// Each use once, however often it is lent.
    pub(crate) fn distinct(&self) -> Vec<OpenLoan> {
        let key = |loan: &OpenLoan| (loan.resource.as_ptr().addr(), loan.range, loan.access);
        let mut loans = self.0.clone();
        loans.sort_unstable_by_key(key);
        loans.dedup_by_key(|loan| key(loan));
        loans
    }
}
