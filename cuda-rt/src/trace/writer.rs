//! Reading the device's times, and turning notes into records.
//!
//! That takes longer than a launch, and would often leave the device idle. So a thread of the trace does
//! it in *passes*. A pass first reads the times of all work that has ended, which corrects the clocks, and
//! then writes that work in the order of its submission. So no work is placed before what it waited for.
//! An arrow is written when both its ends have been.
//!
//! Limit: after a fault the driver gives no times, even of work that ended before it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::clock::{Clock, DeviceTime, Interval, Nanoseconds, now};
use super::notes::{self, Note};
use super::rows::MOST_ROWS;
use super::work::{RowId, SHORTEST, Timing, Work};
use super::{events, file};
use crate::base::error::{Error, Result};
use crate::base::sync::{Mutex, Rank};
use crate::base::time::PATIENCE;

/// With more work than this waiting in a row, the oldest is written with no times.
const MOST_PENDING: usize = 4096;

/// `None` while there is no trace. It is never taken under another lock.
static WRITER: Mutex<Option<Writer>> = Mutex::new(Rank::Stream, None);

/// Work that has not been written.
struct Pending {
    /// Counts the submissions of all rows.
    number: u64,
    work: Work,
    timing: Timing,
    /// The work is known to have ended at this time or later.
    ends_after: Nanoseconds,
    /// The file says that the row stands at this work.
    is_shown_unfinished: bool,
}

/// Work whose times have been read.
struct Ended {
    number: u64,
    work: Work,
    /// Or why there are none.
    times: Result<DeviceInterval, &'static str>,
}

#[derive(Clone, Copy)]
struct DeviceInterval {
    /// `None` if the work follows other work whose end is not known.
    start: Option<DeviceTime>,
    end: DeviceTime,
}

#[derive(Default)]
struct Backlog {
    pending: VecDeque<Pending>,
    /// The end of the work that was read last.
    last_end: Option<DeviceTime>,
    /// The times of the slice that was written last.
    last_slice: Option<Interval>,
}

/// By the device's ordinal.
type Clocks = FxHashMap<usize, Clock>;

#[derive(Default)]
pub(super) struct Writer {
    rows: FxHashMap<RowId, Backlog>,
    clocks: Clocks,
    submissions: u64,
    /// Work that has been written, and whose arrows have not.
    lacks_arrows: Vec<Work>,
    arrows_written: u64,
}

pub(super) fn open() {
    *WRITER.lock() = Some(Writer::default());
}

pub(super) fn close() {
    let _dropped_unlocked = WRITER.lock().take();
}

/// `None` if there is no trace. No lock may be held.
pub(super) fn with_writer<T>(work: impl FnOnce(&mut Writer) -> T) -> Option<T> {
    WRITER.lock().as_mut().map(work)
}

/// Writes all that is known by now. No lock may be held.
pub(super) fn write_ended() {
    with_writer(|writer| writer.pass(&|_| false));
}

impl Writer {
    /// Writes the notes, and the work that has ended. Where `is_last_chance` holds for a device's ordinal,
    /// its unfinished work is written too, and all its events are dropped.
    pub(super) fn pass(&mut self, is_last_chance: &dyn Fn(usize) -> bool) {
        self.take_notes();
        let mut ended = Vec::new();
        loop {
            let known = ended.len();
            for (id, row) in &mut self.rows {
                row.read_ended(&mut self.clocks, is_last_chance(id.ordinal), &mut ended);
            }
            // What this work waited for has ended too, but maybe only after its row was looked at.
            if ended[known..].iter().all(|new| new.work.waits.is_empty()) {
                break;
            }
        }
        ended.sort_unstable_by_key(|ended| ended.number);
        for ended in ended {
            self.write(ended);
        }
        self.write_arrows();
        for row in self.rows.values_mut() {
            row.show_standstill();
        }
        file::flush();

        self.clocks.retain(|&ordinal, _| !is_last_chance(ordinal));
        self.rows.retain(|id, _| !is_last_chance(id.ordinal));
        if self.rows.len() > MOST_ROWS {
            self.rows.retain(|_, row| !row.pending.is_empty());
        }
    }

    /// Whether a device whose ordinal passes the test has work that has not been written.
    pub(super) fn has_pending(&self, is_meant: impl Fn(usize) -> bool) -> bool {
        self.rows.iter().any(|(id, row)| is_meant(id.ordinal) && !row.pending.is_empty())
    }

    fn take_notes(&mut self) {
        for note in notes::take() {
            match note {
                Note::Work(work, timing) => {
                    self.submissions += 1;
                    let row = self.rows.entry(work.row).or_default();
                    row.pending.push_back(Pending {
                        number: self.submissions,
                        ends_after: work.queued,
                        is_shown_unfinished: false,
                        work,
                        timing,
                    });
                }
                Note::EarlierWork(work) => {
                    let times = Interval { start: work.queued, end: work.queued + SHORTEST };
                    work.write(times, Some("it is not in the trace"));
                }
                Note::RowName(row, name) => events::name_row(row, name.as_deref()),
                Note::Memory(figures) => events::write_memory(&figures),
                Note::Blocked(blocked) => events::write_blocked(&blocked),
            }
        }
    }

    fn write(&mut self, Ended { work, times, .. }: Ended) {
        let sources = work.waits.iter().filter_map(|wait| wait.from.times.get());
        let mut start = work.queued;
        let mut end = work.queued;
        if let (Ok(times), Some(clock)) = (times, self.clocks.get(&work.row.ordinal)) {
            start = times.start.map_or(start, |time| clock.on_host(time).max(start));
            // Another device's clock has an error of its own.
            start = sources.map(|source| source.start).fold(start, Nanoseconds::max);
            end = clock.on_host(times.end);
        } else {
            start = sources.map(|source| source.end).fold(start, Nanoseconds::max);
        }
        let row = self.rows.entry(work.row).or_default();
        if let Some(last) = row.last_slice {
            // A loan of the stream encloses the work that was queued meanwhile. Other slices may not overlap.
            let encloses_last = work.is_loan && start < last.start && end >= last.end;
            if !encloses_last {
                start = start.max(last.end);
            }
        }
        let slice = Interval { start, end: end.max(start + SHORTEST) };
        row.last_slice = Some(slice);
        work.write(slice, times.err());
        if !work.waits.is_empty() {
            self.lacks_arrows.push(work);
        }
    }

    fn write_arrows(&mut self) {
        self.lacks_arrows.retain(|work| {
            let sources = work.waits.iter().map(|wait| wait.from.times.get());
            let (Some(sources), Some(to)) = (sources.collect::<Option<Vec<_>>>(), work.times.get())
            else {
                return true;
            };
            for (wait, from) in work.waits.iter().zip(sources) {
                // An arrow must not point backwards, which the two events' own delays could make it do.
                let head = (to.start + 1).max(from.end).min(to.end - 1);
                let tail = (from.end - 1).min(head - 1).max(from.start + 1);
                if tail > head {
                    // The source has no times, or is a loan that ended later. The slice still lists the wait.
                    continue;
                }
                self.arrows_written += 1;
                let ends = [(wait.from.row, tail), (work.row, head)];
                events::write_arrow(self.arrows_written, wait, ends);
            }
            false
        });
    }
}

impl Backlog {
    /// Names the work at which the row has stood for long. If the program hangs, that work gets no slice.
    fn show_standstill(&mut self) {
        let Some(first) = self.pending.front_mut() else { return };
        let since = first.work.queued.max(self.last_slice.map_or(0, |last| last.end));
        if !first.is_shown_unfinished && now() - since > PATIENCE.as_nanos() as Nanoseconds {
            first.is_shown_unfinished = true;
            events::write_unfinished(&first.work);
        }
    }

    /// Moves the work that has ended to `ended`.
    fn read_ended(&mut self, clocks: &mut Clocks, is_last_chance: bool, ended: &mut Vec<Ended>) {
        // One query often answers for the whole row.
        let has_all_ended = self.pending.back_mut().is_some_and(|last| {
            matches!(last.timing, Timing::Events { .. }) && matches!(last.has_ended(), Ok(true))
        });
        while let Some(mut first) = self.pending.pop_front() {
            let has_ended = if has_all_ended { Ok(true) } else { first.has_ended() };
            let times = match has_ended {
                Ok(true) => first.read_times(clocks, self.last_end),
                Ok(false) if is_last_chance || self.pending.len() >= MOST_PENDING => {
                    Err("it had not ended yet")
                }
                Ok(false) => {
                    self.pending.push_front(first);
                    return;
                }
                Err(why) => Err(why),
            };
            self.last_end = times.ok().map(|times| times.end);
            ended.push(Ended { number: first.number, work: first.work, times });
        }
    }
}

impl Pending {
    /// Work with no events counts as ended.
    fn has_ended(&mut self) -> Result<bool, &'static str> {
        let Timing::Events { end, .. } = &self.timing else { return Ok(true) };
        let asked = now();
        let has_ended = end.query("Trace").map_err(why_untimed)?;
        if !has_ended {
            self.ends_after = asked;
        }
        Ok(has_ended)
    }

    /// `last_end` is the end of the work before. This work has ended.
    fn read_times(
        &self,
        clocks: &mut Clocks,
        last_end: Option<DeviceTime>,
    ) -> Result<DeviceInterval, &'static str> {
        let (start_event, end_event) = match &self.timing {
            Timing::Events { start, end } => (start, end),
            Timing::Untimed(why) => return Err(why),
        };
        let new_clock = || Clock::new(end_event, self.ends_after);
        let clock = clocks.entry(self.work.row.ordinal).or_insert_with(new_clock);
        let start = match start_event {
            Some(event) => Some(clock.read(event, self.work.queued).map_err(why_untimed)?),
            None => last_end,
        };
        let end = clock.read(end_event, self.ends_after).map_err(why_untimed)?;
        Ok(DeviceInterval { start, end })
    }
}

fn why_untimed(error: Error) -> &'static str {
    if error.is_fatal() { "the device has faulted" } else { "the driver gave no time" }
}
