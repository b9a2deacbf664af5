//! The streams on which a resource has been lent with a guard.
//!
//! Foreign work may use the address on such a stream for as long as the resource lives, and that work
//! has no stamps. So the resource's release follows the tail of each.

use std::sync::{Arc, OnceLock};

use super::Use;
use crate::base::sync::{Mutex, Rank};
use crate::track::{Dependency, FINAL, LastUses, Timeline};

pub(crate) struct Borrowers {
    /// Most resources have no other, and this one needs no lock and no allocation.
    first: OnceLock<Arc<Timeline>>,
    others: Mutex<Vec<Arc<Timeline>>>,
}

fn tail_of(timeline: Arc<Timeline>) -> Dependency {
    Dependency { timeline, stamp: 0, to_tail: true }
}

fn has_ended(timeline: &Timeline) -> bool {
    timeline.progress().completed() == FINAL
}

impl Borrowers {
    #[inline]
    pub(super) fn new() -> Self {
        Self { first: OnceLock::new(), others: Mutex::new(Rank::Leaf, Vec::new()) }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.get().is_none()
    }

    #[inline]
    pub(crate) fn add(&self, timeline: &Arc<Timeline>) {
        if !Arc::ptr_eq(self.first.get_or_init(|| timeline.clone()), timeline) {
            self.add_other(timeline);
        }
    }

    fn add_other(&self, timeline: &Arc<Timeline>) {
        let mut others = self.others.lock();
        if others.iter().any(|other| Arc::ptr_eq(other, timeline)) {
            return;
        }
        let ended = Vec::from_iter(others.extract_if(.., |other| has_ended(other)));
        others.push(timeline.clone());
        // A timeline's drop may take locks.
        drop(others);
        drop(ended);
    }

    /// Makes the last uses of a dropped resource last to each borrower's tail.
    pub(super) fn extend(&mut self, mut last_uses: LastUses) -> LastUses {
        let Some(first) = self.first.take() else { return last_uses };
        let others = std::mem::take(self.others.get_mut());
        if let LastUses::OneStream(last) = &mut last_uses
            && others.is_empty()
            && Arc::ptr_eq(&last.timeline, &first)
        {
            last.to_tail = true;
            return last_uses;
        }
        let mut all = last_uses.into_vec();
        for borrower in others.into_iter().chain([first]).filter(|borrower| !has_ended(borrower)) {
            match all.iter_mut().find(|last| Arc::ptr_eq(&last.timeline, &borrower)) {
                Some(last) => last.to_tail = true,
                None => all.push(tail_of(borrower)),
            }
        }
        LastUses::Streams(all)
    }
}

impl Use<'_> {
    /// The tails of the streams that have an open loan which conflicts with this use.
    pub(crate) fn open_loans(self) -> Vec<Dependency> {
        let Borrowers { first, others } = &self.resource.borrowers;
        let Some(first) = first.get() else { return Vec::new() };
        let resource = Arc::as_ptr(self.resource).cast();
        let conflicts = |timeline: &Arc<Timeline>| {
            let progress = timeline.progress();
            progress.with_loans(|loans| loans.conflict_with(resource, self.range, self.access))
        };
        let others = others.lock().clone();
        others.into_iter().chain([first.clone()]).filter(conflicts).map(tail_of).collect()
    }
}
