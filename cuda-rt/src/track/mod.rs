//! How far each stream's work has come, and what has to wait for it.
//!
//! | Module | Job |
//! |---|---|
//! | [`rules`] | Which uses of a resource conflict. It has no FFI |
//! | [`timeline`] | A stream's checkpoints, and how far the host has seen it come |
//! | [`queue`], [`guard`] | The driver's stream, and the right to add work to it |
//! | [`default_streams`] | The per-thread and legacy streams, whose handles are constants |
//! | [`gates`], [`room`] | Which gates stand before some work, and how much work may be unfinished |
//! | [`blocker`] | What forbids a wait for the whole device |
//! | [`deferred`] | Clean-up that has to wait |
//! | [`taint`] | What depends on work that may yet be aborted |

pub(crate) mod blocker;
mod default_streams;
pub(crate) mod deferred;
mod event;
pub(crate) mod gates;
mod guard;
mod queue;
pub(crate) mod room;
mod rules;
mod tail;
pub(crate) mod taint;
mod timeline;

pub(crate) use event::TrackedEvent;
pub(crate) use gates::{GateState, PendingGates};
pub(crate) use guard::{CaptureBlock, ForeignCapture, StreamGuard};
pub(crate) use queue::{Queue, QueueHandle, live_queues};
pub(crate) use rules::access::{Access, AccessTracker, ByteRange, StreamUse};
pub(crate) use rules::grant::{FINAL, FIRST, Progress, Stamp, Stamper};
pub(crate) use rules::loans::{OpenLoan, OpenLoans};
pub(crate) use rules::ranges::UseSet;
pub(crate) use rules::usage::acquire;
pub(crate) use tail::{ends_of_own_work, wait_past_holds};
pub(crate) use timeline::{Checkpoint, Position, Timeline};

// The rules are generic over the timeline, so that their tests need no driver.
pub(crate) type Dependency = rules::usage::Dependency<Timeline>;
pub(crate) type LastUses = rules::usage::LastUses<Timeline>;
pub(crate) type Request<'a> = rules::usage::Request<'a, Timeline>;
pub(crate) type Usage = rules::usage::Usage<Timeline>;
