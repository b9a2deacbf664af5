//! Making a stream wait for the work that conflicts with its next operation.

use super::{Operation, traced};
use crate::base::error::{Error, ErrorKind, Result};
use crate::device::{Use, merge_uses};
use crate::trace;
use crate::track::{self, Access, Dependency, Stamper, StreamGuard};

/// Like [`order`], for buffers that pass whole from one writing stream to the next, which needs no
/// list. `None` if the stream still lacks the right to some use.
fn try_take_over(
    guard: &mut StreamGuard<'_>,
    call: &'static str,
    uses: &[Use<'_>],
) -> Result<Option<bool>> {
    let mut has_taken = false;
    for &used in uses {
        has_taken |= take_over(guard, call, used)?;
    }
    if !has_taken {
        return Ok(None);
    }
    Ok(guard.try_repeat(|stamper| try_repeat_all(stamper, uses)))
}

fn try_repeat_all(stamper: &mut Stamper<'_>, uses: &[Use<'_>]) -> bool {
    uses.iter().all(|used| used.request().try_repeat(stamper))
}

/// Makes the stream the owner, by a write that queues nothing but a wait for the last owner. False if
/// the use is no write of the whole, or the resource has no other owner, further uses or an open loan.
#[inline]
pub(crate) fn take_over(
    guard: &mut StreamGuard<'_>,
    call: &'static str,
    used: Use<'_>,
) -> Result<bool> {
    if used.access != Access::Write || !used.range.is_all() {
        return Ok(false);
    }
    take_over_write(guard, call, used)
}

fn take_over_write(
    guard: &mut StreamGuard<'_>,
    call: &'static str,
    write: Use<'_>,
) -> Result<bool> {
    if !write.resource.borrowers.is_empty() && !loans_elsewhere(guard, write).is_empty() {
        return Ok(false);
    }
    let usage = &write.resource.usage;
    let Some(earlier) = usage.try_take_over(guard.timeline(), guard.next_stamp()) else {
        return Ok(false);
    };
    let followed = if earlier.is_over() { Ok(false) } else { guard.follow(call, &earlier, false) };
    if followed.is_err() {
        usage.add_unordered(&earlier.timeline, earlier.stamp);
    }
    guard.advance(1, false);
    followed.map(|_| true)
}

/// Stamps the uses with the guard's next stamp, and makes the stream wait for what they conflict
/// with. Returns whether they want a checkpoint.
pub(super) fn order(
    guard: &mut StreamGuard<'_>,
    operation: &Operation,
    uses: &[Use<'_>],
) -> Result<bool> {
    let mut repeated = guard.try_repeat(|stamper| match operation.graph {
        Some(version) => stamper.try_replay(version),
        None => try_repeat_all(stamper, uses),
    });
    // The trace needs the list of what is waited for.
    let may_take_over =
        operation.graph.is_none() && !operation.is_awaited && !trace::is_recording();
    if repeated.is_none() && may_take_over {
        repeated = try_take_over(guard, operation.call, uses)?;
    }
    if let Some(wants_checkpoint) = repeated {
        return Ok(wants_checkpoint);
    }
    let uses = merge_uses(uses.to_vec());
    let requests: Vec<_> = uses.iter().map(|used| used.request()).collect();
    let timeline = guard.timeline();
    let Some(mut acquired) =
        track::acquire(timeline, guard.next_stamp(), &requests, operation.graph)
    else {
        let why = "a buffer that this uses is mapped on the host; drop the mapping first";
        return Err(Error::new(ErrorKind::InUse, operation.call, why));
    };
    for &used in &uses {
        acquired.dependencies.extend(loans_elsewhere(guard, used));
    }
    for (at, dependency) in acquired.dependencies.iter().enumerate() {
        let has_waited = guard.follow(operation.call, dependency, operation.is_awaited);
        if matches!(has_waited, Ok(true)) && trace::is_recording() {
            traced::note_wait(guard, &dependency.timeline, dependency.stamp, &uses);
        }
        if let Err(error) = has_waited {
            // The uses are recorded as if they followed these too, so later work has to do that itself.
            for missed in &acquired.dependencies[at..] {
                for used in &uses {
                    used.resource.usage.add_unordered(&missed.timeline, missed.stamp);
                }
            }
            guard.advance(1, false);
            return Err(error);
        }
    }
    Ok(acquired.wants_checkpoint)
}

/// The tails of the other streams whose open loans conflict with a use.
fn loans_elsewhere(guard: &StreamGuard<'_>, used: Use<'_>) -> Vec<Dependency> {
    let mut tails = used.open_loans();
    tails.retain(|tail| tail.timeline.id() != guard.timeline().id());
    tails
}
