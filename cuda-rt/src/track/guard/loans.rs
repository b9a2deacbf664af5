//! The warm ends of a loan, which make no driver call.
//!
//! They need no [`StreamGuard`](super::StreamGuard), and so no current context, since they add
//! nothing to the driver's stream.

use super::StreamState;
use crate::base::process;
use crate::base::thread::{CAPTURING, Capturing, OWN_GATES};
use crate::track::{Queue, Stamper, taint};

impl Queue {
    /// Stamps a loan's uses through `repeat`, which says whether the stream has the right to all of
    /// them. False if the loan needs the general path.
    #[inline(always)]
    pub(crate) fn try_begin_loan(&self, repeat: impl FnOnce(&mut Stamper<'_>) -> bool) -> bool {
        let is_unusual =
            CAPTURING.get() != Capturing::No || OWN_GATES.get() > 0 || self.thread.is_another();
        if is_unusual || taint::any_can_fail() || !process::may_call() {
            return false;
        }
        let mut state = self.state.lock();
        if state.is_captured | state.is_checkpoint_due | self.timeline().wants_checkpoint() {
            return false;
        }
        repeat(&mut self.stamp_foreign_work(&mut state))
    }

    /// Like [`Self::try_begin_loan`], once the foreign work has been queued.
    #[inline(always)]
    pub(crate) fn try_end_loan(&self, repeat: impl FnOnce(&mut Stamper<'_>) -> bool) -> bool {
        if taint::any_can_fail() {
            return false;
        }
        let mut state = self.state.lock();
        if state.is_captured {
            return false;
        }
        let mut stamper = self.stamp_foreign_work(&mut state);
        let is_granted = repeat(&mut stamper);
        state.is_checkpoint_due |= stamper.wants_checkpoint;
        is_granted
    }

    /// Uses up a stamp that stands for work, but takes no room: a call may have any number of loans.
    #[inline(always)]
    fn stamp_foreign_work(&self, state: &mut StreamState) -> Stamper<'_> {
        state.last_stamp += 1;
        state.last_work = state.last_stamp;
        self.timeline().progress().stamper(state.last_stamp)
    }
}
