//! Ordering the uses of a resource across streams.
//!
//! All device work passes through [`enqueue`], which names what it uses. Locks are taken in this
//! order: resources, by address; then one stream's turn at a time.

mod ledger;
pub(crate) mod recording;
mod release;
mod resource;

use std::any::Any;
use std::sync::Arc;

pub(crate) use ledger::Access;
pub(crate) use resource::{Backing, Resource, fence};

use crate::device::obstacle::{Kind, Obstacle};
use crate::error::{Error, ErrorKind, Result};
use crate::stream::{Queue, Stream, Turn, capture};

/// Readers are checked for dropped streams once there are this many.
const MANY_READERS: usize = 8;

/// One resource that a piece of work uses.
pub(crate) type Use<'a> = (&'a Arc<Resource>, Access);

/// Adds `work` to a stream, after all that conflicts with its `uses`.
#[inline]
pub(crate) fn enqueue<'a, T>(
    stream: &Stream,
    call: &'static str,
    uses: impl IntoIterator<Item = Use<'a>, IntoIter: Clone>,
    work: impl FnOnce(&mut Turn<'_>) -> Result<T>,
) -> Result<T> {
    let _current = stream.queue().context().enter(call)?;
    let mut turn = order(stream, call, uses)?;
    turn.occupy(call, 1)?;
    work(&mut turn)
}

/// A turn whose work follows all that conflicts with `uses`. The context must be current.
#[inline]
pub(crate) fn order<'s, 'a>(
    stream: &'s Stream,
    call: &'static str,
    uses: impl IntoIterator<Item = Use<'a>, IntoIter: Clone>,
) -> Result<Turn<'s>> {
    let (queue, uses) = (stream.queue(), uses.into_iter());
    if capture::is_active() {
        return recording::order(queue, call, merged(uses));
    }
    let turn = queue.turn(call)?;
    if uses.clone().all(|(resource, access)| resource.allows(queue, access)) {
        return Ok(turn);
    }
    drop(turn);
    hand_over(queue, call, merged(uses))
}

/// Like [`enqueue`], for work that waits for a signal, and so may hold the stream for any time.
pub(crate) fn enqueue_wait<'a>(
    stream: &Stream,
    call: &'static str,
    uses: impl IntoIterator<Item = Use<'a>, IntoIter: Clone>,
    work: impl FnOnce(&mut Turn<'_>) -> Result<()>,
) -> Result<()> {
    if capture::is_active() {
        recording::note_wait(call)?;
        return enqueue(stream, call, uses, work);
    }
    let obstacle = Obstacle::raise(stream.device().ordinal(), call, Kind::Wait)?;
    let (result, behind) =
        enqueue(stream, call, uses, |turn| Ok((work(turn), turn.record(false))))?;
    match behind {
        Ok(behind) => obstacle.until(behind),
        Err(error) if error.is_fatal() => {}
        Err(_) => drop_behind(stream.queue(), obstacle),
    }
    result
}

/// Drops `value` once a stream's work so far has ended, where recording a fence has just failed.
/// It tries again until one can be recorded. Call it outside any turn.
#[cold]
pub(crate) fn drop_behind(queue: &Arc<Queue>, value: impl Any + Send + Sync) {
    drop(Resource::new(queue.device(), Some(queue), Backing::Owned { _value: Box::new(value) }));
}

/// Sorts by address, and keeps the strongest use of each resource.
pub(crate) fn merged<'a>(uses: impl Iterator<Item = Use<'a>>) -> Vec<Use<'a>> {
    let mut uses: Vec<_> = uses.collect();
    uses.sort_unstable_by_key(|&(resource, access)| {
        (Arc::as_ptr(resource), std::cmp::Reverse(access))
    });
    uses.dedup_by_key(|(resource, _)| Arc::as_ptr(resource));
    uses
}

#[cold]
fn hand_over<'s>(
    queue: &'s Arc<Queue>,
    call: &'static str,
    uses: Vec<Use<'_>>,
) -> Result<Turn<'s>> {
    // A ledger may hold the last reference to a stream, whose drop must come after the locks'.
    let mut outlive_locks = Vec::new();
    let mut states: Vec<_> = uses.iter().map(|(resource, _)| resource.revoke()).collect();
    if states.iter().any(|state| state.mapped) {
        let why = "a managed buffer that this uses is mapped on the host; drop the mapping first";
        return Err(Error::new(ErrorKind::InUse, call, why));
    }
    // Every ledger is revoked already, so one wait for a stream's tail serves them all.
    let mut followed = Vec::new();
    for (&(resource, access), state) in uses.iter().zip(&mut states) {
        outlive_locks.extend(state.ledger.holders().map(|holder| holder.stream.clone()));
        if state.ledger.readers().len() >= MANY_READERS {
            state.ledger.forget_readers(|reader| reader.is_spent());
        }
        state.ledger.acquire(queue, access, |holder| {
            if !followed.contains(&holder.stream.id()) {
                let fence = fence(holder, call)?;
                queue.turn(call)?.wait(&fence)?;
                followed.extend(holder.mark.is_none().then(|| holder.stream.id()));
            }
            Ok::<_, Error>(())
        })?;
        resource.publish(state);
    }
    Ok(queue.turn(call)?.keeping(std::mem::take(&mut outlive_locks)))
}

/// Marks the end of a stream's uses of `resource` so far, so that others wait for no more.
pub(crate) fn mark(stream: &Stream, call: &'static str, resource: &Arc<Resource>) -> Result<()> {
    let queue = stream.queue();
    let _current = queue.context().enter(call)?;
    if capture::is_active() {
        return recording::mark(queue, call, resource);
    }
    let mut state = resource.revoke();
    let mark = queue.turn(call)?.record(false)?;
    state.ledger.mark(queue, &mark);
    resource.publish(&state);
    Ok(())
}
