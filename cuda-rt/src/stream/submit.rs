//! The one way by which work reaches a stream.
//!
//! An operation describes itself, and [`submit`] does the rest, in this order:
//!
//! 1. It checks that the stream can reach the memory, and that no output overlaps another operand.
//! 2. It hands the work to an open capture, and then skips to the work itself.
//! 3. It refuses to read what failed work wrote.
//! 4. It raises a blocker, if the work may wait for the host or a peer.
//! 5. It makes the context current, and locks the stream once that has room.
//! 6. It records a checkpoint that is due, orders the uses, and counts the work against closed gates.
//! 7. It spreads taints, and queues the work, between timing events if there is a trace.
//!
//! Only a warm launch, replay, small upload or batch of memory operations goes round this, through
//! `Queue::lock_if_warm`. Allocations and loans have warm paths of their own.

use smallvec::SmallVec;

use super::order::order;
use super::traced::{self, OpenSlice, UnlockedSlice};
use super::{Effect, Operation, Stream, capture, overlap, taints, throttle};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::process;
use crate::device::{Use, check_reach, merge_uses};
use crate::trace;
use crate::track::blocker::{Blocker, Kind};
use crate::track::{CaptureBlock, Position, StreamGuard, taint};

/// An operation's uses. Those of most launches fit with no allocation.
type Uses<'u> = SmallVec<[Use<'u>; 16]>;

/// Calls `work` to queue an operation, after all that conflicts with its `uses`.
///
/// The guard's position is the end of the operation. `work` must not block, nor drop a resource.
#[inline]
pub(crate) fn submit<'u, T>(
    stream: &Stream,
    operation: Operation,
    uses: impl IntoIterator<Item = Use<'u>>,
    work: impl FnOnce(&mut StreamGuard<'_>) -> Result<T>,
) -> Result<T> {
    submit_named(stream, operation, operation.call, uses, work)
}

/// Like [`submit`], for work that the trace shows under a name other than its call's.
#[inline]
pub(crate) fn submit_named<'u, T>(
    stream: &Stream,
    operation: Operation,
    name: &str,
    uses: impl IntoIterator<Item = Use<'u>>,
    work: impl FnOnce(&mut StreamGuard<'_>) -> Result<T>,
) -> Result<T> {
    let uses = Uses::from_iter(uses);
    let mut submission = Submission::begin(stream, &operation, &uses)?;
    submission.spread_taints_before_work(stream, &operation, &uses);
    let branch = capture::branch_off(stream, &operation)?;
    let slice = submission.begin_slice(&operation, name, false);
    let result = work(&mut submission.guard);
    if let Some(slice) = slice {
        slice.end(&submission.guard, &uses);
    }
    drop(branch);
    submission.end(stream, &operation, &uses, result.is_err());
    result.map_err(|error| {
        give_back_after(&error, stream, &operation);
        add_names(error, stream, &uses)
    })
}

/// Lets the caller's next try succeed, where freed memory was all that stood in the way.
#[cold]
fn give_back_after(error: &Error, stream: &Stream, operation: &Operation) {
    if error.kind() == ErrorKind::OutOfMemory && !operation.is_retried {
        let _ = stream.device().give_back();
    }
}

/// Adds the names of the stream and the buffers to an error, where they have any.
#[cold]
fn add_names(error: Error, stream: &Stream, uses: &[Use<'_>]) -> Error {
    let error = stream.name_in(error);
    let mut names = Vec::new();
    for name in uses.iter().filter_map(|used| used.resource.name.get()) {
        names.push(format!("{name:?}"));
    }
    if names.is_empty() {
        return error;
    }
    names.sort_unstable();
    names.dedup();
    error.with_detail(format_args!("using {}", names.join(", ")))
}

/// Like [`submit`], for work that is queued afterwards with no guard, or in several parts.
pub(crate) fn submit_unlocked<'s, 'u>(
    stream: &'s Stream,
    operation: Operation,
    uses: impl IntoIterator<Item = Use<'u>>,
) -> Result<Unlocked<'s>> {
    let uses = Uses::from_iter(uses);
    let submission = Submission::begin(stream, &operation, &uses)?;
    let slice = submission.begin_slice(&operation, operation.call, true);
    let Submission { guard, _blocker } = submission;
    if taint::any_can_fail() {
        spread_taints(stream, &guard, operation.effect, &uses);
    }
    Ok(Unlocked {
        _slice: slice.and_then(|slice| slice.until_drop(stream, &uses)),
        block: guard.into_capture_block(),
    })
}

/// Lives while the work of [`submit_unlocked`] is being queued.
pub(crate) struct Unlocked<'s> {
    /// Dropped first, while no capture can take the stream.
    _slice: Option<UnlockedSlice<'s>>,
    block: CaptureBlock<'s>,
}

impl Unlocked<'_> {
    /// See [`CaptureBlock::for_loan`].
    pub(crate) fn for_loan(self) -> Self {
        Self { block: self.block.for_loan(), ..self }
    }
}

fn spread_taints(stream: &Stream, guard: &StreamGuard<'_>, effect: Effect, uses: &[Use<'_>]) {
    // Captured work spreads its taints at each replay.
    if effect != Effect::Nothing && !guard.is_captured() {
        taints::spread(stream.device(), &guard.position(), effect, uses);
    }
}

/// An operation that may be queued now.
struct Submission<'s> {
    guard: StreamGuard<'s>,
    /// Dropped after the guard, when the work has been queued.
    _blocker: Option<QueuedBlocker>,
}

/// Leaves a blocker standing until the device has passed the work, even if queueing it failed.
struct QueuedBlocker(Option<(Blocker, Position)>);

impl Drop for QueuedBlocker {
    fn drop(&mut self) {
        if let Some((blocker, end)) = self.0.take() {
            blocker.until(end);
        }
    }
}

impl<'s> Submission<'s> {
    fn begin(stream: &'s Stream, operation: &Operation, uses: &[Use<'_>]) -> Result<Self> {
        let _line = operation.line.make_current();
        Self::try_begin(stream, operation, uses).map_err(|error| add_names(error, stream, uses))
    }

    #[inline]
    fn begin_slice(&self, operation: &Operation, name: &str, is_loan: bool) -> Option<OpenSlice> {
        if !trace::is_recording() {
            return None;
        }
        traced::begin(&self.guard, operation, name, is_loan)
    }

    /// A callback looks at its taints, and may run before the call that queues it has returned. Only work
    /// that replaces bytes is left to [`Self::end`], since their old taints stay if queueing it fails.
    fn spread_taints_before_work(&self, stream: &Stream, operation: &Operation, uses: &[Use<'_>]) {
        if taint::any_can_fail() && operation.effect != Effect::Replaces {
            spread_taints(stream, &self.guard, operation.effect, uses);
        }
    }

    /// Unlocks the stream, after the work has been queued or has failed.
    fn end(self, stream: &Stream, operation: &Operation, uses: &[Use<'_>], has_failed: bool) {
        if taint::any_can_fail() && operation.effect == Effect::Replaces {
            let effect = if has_failed { Effect::WritesPart } else { Effect::Replaces };
            spread_taints(stream, &self.guard, effect, uses);
        }
        if operation.may_wait && stream.device().holds_work_back() {
            self.guard.flush();
        }
    }

    fn try_begin(stream: &'s Stream, operation: &Operation, uses: &[Use<'_>]) -> Result<Self> {
        let call = operation.call;
        let device = stream.device();
        if !operation.reaches_any_device {
            for used in uses {
                check_reach(call, device, &used.resource.device)?;
            }
        }
        if !operation.may_overlap {
            overlap::check_uses(call, uses)?;
        }
        if capture::is_active() {
            if let Some(advice) = operation.instead_of_capture {
                capture::refuse(call, advice)?;
            }
            let guard = capture::order(stream, operation, merge_uses(uses.to_vec()))?;
            return Ok(Self { guard, _blocker: None });
        }
        for &used in uses {
            capture::check_real_use(operation, used)?;
        }
        if taint::any_can_fail() && operation.effect != Effect::Nothing && !operation.is_queued {
            process::check(call)?;
            taints::check(operation.effect, uses)?;
        }
        if trace::is_recording() {
            traced::make_room(stream, operation);
        }
        let mut blocker = None;
        if operation.may_wait {
            blocker = Some(Blocker::raise(device.context(), call, Kind::Wait)?);
        }
        let guard = lock_and_order(stream, operation, uses)?;
        for &used in uses {
            capture::note_real_use(used);
            if let Some(watched) = &used.resource.watched {
                watched.note_use(&guard, used.range, used.access);
            }
        }
        let queued = blocker.map(|blocker| QueuedBlocker(Some((blocker, guard.position()))));
        Ok(Self { guard, _blocker: queued })
    }
}

fn lock_and_order<'s>(
    stream: &'s Stream,
    operation: &Operation,
    uses: &[Use<'_>],
) -> Result<StreamGuard<'s>> {
    let call = operation.call;
    let is_work = operation.count > 0;
    let mut guard = throttle::lock_with_room(stream, operation)?;
    if operation.instead_of_capture.is_some() || operation.is_awaited {
        guard.refuse_foreign_capture(call)?;
    }
    if !operation.follows_directly || (is_work && guard.is_checkpoint_overdue()) {
        guard.checkpoint_if_due(call, operation.stamps(&guard), operation.may_wait)?;
    }
    // Refused before its uses are ordered, a call leaves nothing behind the gate.
    if operation.is_awaited {
        guard.gates().check(call)?;
    }
    let wants_checkpoint = order(&mut guard, operation, uses)?;

    // Ordering may have put the stream behind a gate.
    let stamps = operation.stamps(&guard);
    if is_work && let Err(error) = guard.check_room(call, stamps) {
        // The uses have their stamp, which now stands for no work.
        guard.advance(1, false);
        return Err(error);
    }
    if operation.may_wait {
        guard.note_wait();
    }
    guard.advance(stamps, wants_checkpoint || operation.wants_checkpoint || operation.may_wait);
    Ok(guard)
}
