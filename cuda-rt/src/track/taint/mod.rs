//! Following work that failed silently, through all that was computed from it.
//!
//! An aborted collective ends as if it had succeeded, and leaves wrong data. The abort comes long after
//! later work was queued on that data. So each piece of work that can fail in this way gets a [`Taint`]
//! when it is queued, and `submit` spreads taints from each operation's inputs to its outputs and its
//! stream. A taint is forgotten once its work has ended well. If its work is aborted, it has *failed*:
//!
//! - a read of the tainted bytes, by the host or by new work, gives the error until they are replaced;
//! - a wait for the stream gives the error until the program has recovered (see [`WaitTaints`]).
//!
//! Limits: only declared uses are followed, and every output counts as computed from every input. What
//! one kernel leaves in a global for another is not followed. A process with no [`TaintSource`] pays one
//! atomic load for each operation. With one, no launch is warm.

mod data;
mod source;
mod waits;

pub(crate) use data::{Certainty, ResourceTaints};
pub(crate) use source::{
    Taint, TaintSource, Taints, any_can_fail, any_has_failed, any_is_aborting,
};
pub(crate) use waits::WaitTaints;
