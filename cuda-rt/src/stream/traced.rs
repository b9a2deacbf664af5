//! Showing submissions in the trace, and recording the timing events around them.
//!
//! A timing event takes room in the driver's queue, as a launch does, and a call that finds that queue
//! full behind a gate never returns. Counting the events as operations would refuse work that fits
//! without a trace. So they have an allowance of their own, within the margin that `track::room` leaves.
//! When it is used up the host waits a moment, or if the stream may be held, the work goes untimed.
//! Behind a `SendGate` or a wait for a `HostSignal`, a program may fill the queue to the brim before it
//! lets the stream go. So work there gets no timing events at all.
//!
//! Limits: captured work is seen only as part of a replay. An event ends the overlap of a programmatic
//! dependent launch with the kernel before it. Where something else holds a stream, such as a kernel that
//! spins, the events that were queued before the stall showed do take room.

use std::sync::Arc;

use super::{Effect, Operation, Stream};
use crate::base::source_line::SourceLine;
use crate::base::time::{self, SHORT_PATIENCE};
use crate::device::{ResourceKind, Use, merge_uses};
use crate::driver::RawEvent;
use crate::trace::{self, Row, RowId, Rows, Submitted, Timing, Touched, Wait, Work, with_rows};
use crate::track::blocker::{self, Scope};
use crate::track::{Access, GateState, Stamp, StreamGuard, Timeline, room};

/// A slice names so many of its buffers at most.
const MOST_NAMES: usize = 8;
/// The use that a wait is for is looked for among so many submissions. A loan's end is not one itself.
const MOST_SEARCHED: usize = 16;

const NO_EVENT: &str = "no event could be recorded";

fn row_id(timeline: &Timeline) -> RowId {
    RowId { ordinal: timeline.ordinal(), stream: timeline.id() }
}

fn row<'r>(rows: &'r mut Rows, timeline: &Timeline) -> &'r mut Row {
    rows.row(row_id(timeline), timeline.name.get())
}

/// `None` if there is no trace.
fn with_row<T>(timeline: &Timeline, work: impl FnOnce(&mut Row) -> T) -> Option<T> {
    with_rows(|rows| work(row(rows, timeline)))
}

/// Whether the stream has room for one operation's events.
fn has_room(row: &mut Row) -> bool {
    row.has_at_most_events(room::most_timing_events().saturating_sub(2))
}

/// Waits until the stream has room for an operation's events, unless it may be held. No lock may be held.
#[cold]
pub(super) fn make_room(stream: &Stream, operation: &Operation) {
    trace::help_the_writer();
    if !is_timed(operation) {
        return;
    }
    let timeline = stream.queue().timeline();
    let most = room::most_timing_events();
    // With room for many, the next operations need no query.
    let has_ample_room = |row: &mut Row| row.has_at_most_events(most * 3 / 4);
    let is_settled =
        |row: &mut Row| row.unreached_events() + 2 <= most || has_ample_room(row) || row.is_stalled;
    if with_row(timeline, is_settled).unwrap_or(true)
        || !blocker::is_clear(Scope::Device(timeline.ordinal()))
    {
        return;
    }
    let wait = || {
        if !time::poll_until(SHORT_PATIENCE, || with_row(timeline, has_ample_room).unwrap_or(true))
        {
            with_row(timeline, |row| row.is_stalled = !has_room(row));
        }
        Ok(())
    };
    let _ = trace::blocked(
        operation.call,
        format_args!("the trace has too many unfinished events on {timeline}"),
        wait,
    );
}

/// Callbacks are among the work with no effect. An event between two would make the second take more room.
fn is_timed(operation: &Operation) -> bool {
    operation.count > 0 && operation.effect != Effect::Nothing
}

/// Work whose slice has begun.
pub(super) struct OpenSlice {
    work: Work,
    start: Start,
    first_stamp: Stamp,
    /// It has no count and follows no wait, so it needs a slice only for an arrow to start from.
    runs_nothing: bool,
    waits_for_host_signal: bool,
}

enum Start {
    Event(Arc<RawEvent>),
    /// The event after the work before serves.
    EndOfLast,
    Untimed(&'static str),
}

/// Begins the slice of a submission whose uses have been ordered. `None` in a capture.
///
/// The device may be idle now, so all that can wait is left for the slice's end.
/// With `is_loan`, the stream is unlocked before that.
#[cold]
pub(super) fn begin(
    guard: &StreamGuard<'_>,
    operation: &Operation,
    name: &str,
    is_loan: bool,
) -> Option<OpenSlice> {
    if guard.is_captured() || guard.is_captured_by_others() {
        return None;
    }
    let timeline = guard.timeline();
    let mut work = Work::new(row_id(timeline), name, operation.call, operation.line);
    work.is_loan = is_loan;
    let waits_for_host_signal = operation.waits_for_host_signal;
    let start_without_event = with_row(timeline, |row| {
        work.waits = std::mem::take(&mut row.waits);
        let may_have_foreign_work = is_loan || guard.blocks_captures() || timeline.is_exposed();
        let follows_directly = work.waits.is_empty() && !may_have_foreign_work;
        if !is_timed(operation) {
            Some(Start::Untimed("it runs no kernel or copy"))
        } else if waits_for_host_signal
            || guard.gates().any(GateState::is_any_threads)
            || row.is_held()
        {
            Some(Start::Untimed("the stream was held by a `SendGate` or a `HostSignal`"))
        } else if !has_room(row) {
            Some(Start::Untimed("the stream was held, and had no room for more timing events"))
        } else if follows_directly && row.can_continue(work.queued) {
            Some(Start::EndOfLast)
        } else {
            None
        }
    })?;
    let record = || guard.record_for_trace(true).map_or(Start::Untimed(NO_EVENT), Start::Event);
    Some(OpenSlice {
        start: start_without_event.unwrap_or_else(record),
        first_stamp: guard.next_stamp().saturating_sub(operation.stamps(guard)),
        runs_nothing: operation.count == 0 && work.waits.is_empty(),
        waits_for_host_signal,
        work,
    })
}

impl OpenSlice {
    /// Ends the slice after its work has been queued.
    #[cold]
    pub(super) fn end(mut self, guard: &StreamGuard<'_>, uses: &[Use<'_>]) {
        let timing = self.record_end(Some(guard));
        if self.waits_for_host_signal {
            let hold = guard.record_for_trace(false);
            with_row(guard.timeline(), |row| row.hold = hold);
        }
        if self.note_uses(guard.timeline(), &merge_uses(uses.to_vec())) {
            with_row(guard.timeline(), |row| row.add(self.work, timing));
        }
    }

    /// For work that is queued after the stream has been unlocked. `None` if it gets no slice.
    #[cold]
    pub(super) fn until_drop<'s>(
        mut self,
        stream: &'s Stream,
        uses: &[Use<'_>],
    ) -> Option<UnlockedSlice<'s>> {
        let has_own_slice = self.note_uses(stream.queue().timeline(), &merge_uses(uses.to_vec()));
        has_own_slice.then(|| UnlockedSlice { stream, slice: Some(self) })
    }

    /// With no guard, the stream could not be had.
    fn record_end(&self, guard: Option<&StreamGuard<'_>>) -> Timing {
        let start = match &self.start {
            Start::Event(event) => Some(event.clone()),
            Start::EndOfLast => None,
            Start::Untimed(why) => return Timing::Untimed(why),
        };
        match guard.and_then(|guard| guard.record_for_trace(true)) {
            Some(end) => Timing::Events { start, end },
            None => Timing::Untimed(NO_EVENT),
        }
    }

    /// Lets later waits find the submission. Returns whether it needs a slice of its own.
    fn note_uses(&mut self, timeline: &Timeline, uses: &[Use<'_>]) -> bool {
        if self.runs_nothing && uses.is_empty() {
            return false;
        }
        describe(&mut self.work, uses);
        let touched = Vec::from_iter(uses.iter().map(touched));
        let remember = |row: &mut Row| {
            let earlier = row.history(Stamp::MAX).next().filter(|_| self.runs_nothing);
            let has_own_slice = earlier.is_none();
            let slice = earlier.map_or_else(|| self.work.place(), |earlier| earlier.slice.clone());
            let submitted =
                Submitted { first_stamp: self.first_stamp, line: self.work.line, touched, slice };
            row.remember(submitted, timeline.progress().completed());
            has_own_slice
        };
        with_row(timeline, remember).unwrap_or(false)
    }
}

/// Ends its slice when dropped. No lock may be held then.
pub(super) struct UnlockedSlice<'s> {
    stream: &'s Stream,
    slice: Option<OpenSlice>,
}

impl Drop for UnlockedSlice<'_> {
    fn drop(&mut self) {
        let Some(slice) = self.slice.take() else { return };
        let queue = self.stream.queue();
        let guard = queue.lock("Trace").ok();
        let timing = slice.record_end(guard.as_ref());
        with_row(queue.timeline(), |row| row.add(slice.work, timing));
    }
}

/// Adds the bytes and the names of `uses`.
fn describe(work: &mut Work, uses: &[Use<'_>]) {
    for used in uses {
        let bytes = bytes_between(used, used.range.start, used.range.end);
        match used.access {
            Access::Read => work.bytes_read += bytes,
            Access::Write => work.bytes_written += bytes,
        }
        if work.buffers.len() < MOST_NAMES
            && let Some(name) = used.resource.name.get()
            && !work.buffers.contains(&name)
        {
            work.buffers.push(name);
        }
    }
}

/// The range of a use of the whole is longer than the resource.
fn bytes_between(used: &Use<'_>, start: u64, end: u64) -> usize {
    (end - start).min(used.resource.bytes() as u64) as usize
}

fn touched(used: &Use<'_>) -> Touched {
    Touched {
        resource: used.resource.serial(),
        start: used.range.start,
        end: used.range.end,
        is_written: used.access == Access::Write,
    }
}

/// Notes that the guard's stream was just made to wait for `stamp` of another, because of one of `uses`.
/// With none, the user has asked for the wait.
#[cold]
pub(super) fn note_wait(guard: &StreamGuard<'_>, other: &Timeline, stamp: Stamp, uses: &[Use<'_>]) {
    let line = SourceLine::caller();
    if with_row(other, Row::is_held).unwrap_or(false) {
        let hold = guard.record_for_trace(false);
        with_row(guard.timeline(), |row| row.hold = hold);
    }
    with_rows(|rows| {
        let history = Vec::from_iter(row(rows, other).history(stamp).take(MOST_SEARCHED));
        let conflict = history.iter().find_map(|earlier| find_conflict(earlier, uses));
        let earlier = conflict.as_ref().map(|found| found.earlier).or(history.first().copied());
        let from = match earlier {
            Some(earlier) => earlier.slice.clone(),
            None => {
                let unknown = Work::new(row_id(other), "earlier work", "Trace", SourceLine::ours());
                let place = unknown.place();
                unknown.show_as_mark();
                place
            }
        };
        let mut wait = Wait {
            from,
            stream: other.to_string(),
            buffer: None,
            bytes: 0,
            earlier_line: earlier.map(|earlier| earlier.line),
            line,
        };
        if let Some(conflict) = conflict {
            wait.buffer = Some(name_of(&conflict.used));
            wait.bytes = conflict.bytes;
        } else if let Some(used) = uses.iter().find(|used| is_allocated_on(used, other)) {
            // The buffer lies where a freed one did, whose last use is the earlier work.
            wait.buffer = Some(name_of(used));
            wait.bytes = used.resource.bytes();
        }
        row(rows, guard.timeline()).waits.push(wait);
    });
}

/// Notes a wait for an event that is not in the trace, after which work needs a start event of its own.
#[cold]
pub(super) fn note_foreign_wait(guard: &StreamGuard<'_>) {
    with_row(guard.timeline(), |row| row.last_end_recorded = None);
}

/// A use that shares bytes with an earlier submission, where either writes.
struct Conflict<'s, 'u> {
    earlier: &'s Submitted,
    used: Use<'u>,
    bytes: usize,
}

/// The conflict with the most bytes.
fn find_conflict<'s, 'u>(earlier: &'s Submitted, uses: &[Use<'u>]) -> Option<Conflict<'s, 'u>> {
    let mut largest: Option<Conflict<'_, '_>> = None;
    for used in uses {
        let ours = touched(used);
        for theirs in earlier.touched.iter().filter(|theirs| theirs.resource == ours.resource) {
            let start = ours.start.max(theirs.start);
            let end = ours.end.min(theirs.end);
            if start >= end || !(ours.is_written || theirs.is_written) {
                continue;
            }
            let bytes = bytes_between(used, start, end);
            if largest.as_ref().is_none_or(|largest| bytes > largest.bytes) {
                largest = Some(Conflict { earlier, used: *used, bytes });
            }
        }
    }
    largest
}

fn is_allocated_on(used: &Use<'_>, stream: &Timeline) -> bool {
    used.resource.allocation().is_some_and(|allocation| allocation.stream == Some(stream.id()))
}

fn name_of(used: &Use<'_>) -> String {
    if let Some(name) = used.resource.name.get() {
        return name.to_string();
    }
    if let Some(allocation) = used.resource.allocation() {
        return format!("the buffer from {}", allocation.line);
    }
    match used.resource.kind {
        ResourceKind::Object => "a graph, a signal or a library's object".to_owned(),
        ResourceKind::Module => "a module's globals".to_owned(),
        ResourceKind::DeviceMemory | ResourceKind::HostMemory => "a buffer".to_owned(),
    }
}
