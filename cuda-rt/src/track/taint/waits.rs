//! The taints that a wait for a stream or a device reports.

use super::source::any_has_failed;
use super::{Taint, Taints, any_can_fail};
use crate::base::sync::{Mutex, Rank};

/// The taints of all the work that a stream or a device has been given.
///
/// A wait covers all earlier work, so it would report lost work for ever. But a program must be able to
/// recover. So once the communicator has been dropped, a wait leaves lost work out:
///
/// - on a thread that has had the error;
/// - on other threads too, once new work has been queued after some thread has had the error. A thread
///   that queued lost work itself, and recorded no event after that work, still gets the error once.
#[derive(Debug)]
pub(crate) struct WaitTaints(Mutex<Vec<Entry>>);

#[derive(Debug)]
struct Entry {
    taint: Taint,
    /// New work has been queued since the source was given up.
    has_later_work: bool,
}

impl Entry {
    fn concerns_this_thread(&self) -> bool {
        let source = &self.taint.source;
        if !self.taint.has_failed() || !source.is_given_up() {
            return true;
        }
        !source.has_told_this_thread() && (!self.has_later_work || source.must_tell_this_thread())
    }
}

impl WaitTaints {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Rank::Timeline, Vec::new()))
    }

    pub(crate) fn add(&self, taints: &Taints) {
        if taints.is_empty() {
            return;
        }
        let mut entries = self.0.lock();
        entries.retain(|entry| !entry.taint.has_ended_well());
        for taint in taints.iter() {
            if !entries.iter_mut().any(|entry| entry.taint.absorb(taint)) {
                entries.push(Entry { taint: taint.clone(), has_later_work: false });
            }
        }
    }

    pub(crate) fn note_new_work(&self) {
        if !any_has_failed() {
            return;
        }
        self.0.lock().retain_mut(|entry| {
            let source = &entry.taint.source;
            entry.has_later_work |= source.is_given_up();
            !entry.has_later_work || source.must_tell_any_thread()
        });
    }

    /// What this thread must check, after it has waited for the work that is queued now.
    #[inline]
    pub(crate) fn for_this_thread(&self) -> Taints {
        let mut taints = Taints::default();
        if any_can_fail() {
            for entry in self.0.lock().iter() {
                if !entry.taint.has_ended_well() && entry.concerns_this_thread() {
                    taints.insert(entry.taint.clone());
                }
            }
        }
        taints
    }
}
