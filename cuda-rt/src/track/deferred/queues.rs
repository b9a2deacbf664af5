//! Jobs that wait for stamps, in one queue for each timeline. No FFI here.
//!
//! Only the head of a queue is looked at, so the time does not grow with the number of jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::sync::{Mutex, Rank};
use crate::track::{Progress, Stamp};

pub(super) struct Queues<T, J>(Mutex<State<T, J>>);

struct State<T, J> {
    /// By the timeline's id. None is empty.
    queues: BTreeMap<u64, Queue<T, J>>,
    serial: u64,
    /// The id of the timeline that was polled last, so that each gets its turn.
    cursor: u64,
}

struct Queue<T, J> {
    timeline: Arc<T>,
    /// By stamp, and then by order of arrival.
    jobs: BTreeMap<(Stamp, u64), J>,
}

impl<T: AsRef<Progress>, J> Queues<T, J> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, State { queues: BTreeMap::new(), serial: 0, cursor: 0 }))
    }

    pub(super) fn push(&self, timeline: &Arc<T>, stamp: Stamp, job: J) {
        let mut state = self.0.lock();
        state.serial += 1;
        let key = (stamp, state.serial);
        let new = || Queue { timeline: timeline.clone(), jobs: BTreeMap::new() };
        state.queues.entry((**timeline).as_ref().id).or_insert_with(new).jobs.insert(key, job);
    }

    /// Takes the jobs whose stamps are complete. It stops after `most_unfinished` timelines that
    /// had nothing to give.
    ///
    /// `poll` is called with no lock held. It raises the timeline's completed stamp to the one given
    /// and returns true, if the device has come that far.
    pub(super) fn take_due(
        &self,
        mut most_unfinished: usize,
        poll: impl Fn(&Arc<T>, Stamp) -> bool,
    ) -> Vec<J> {
        let mut due = Vec::new();
        let (mut id, count) = {
            let state = self.0.lock();
            (state.cursor, state.queues.len())
        };
        for _ in 0..count {
            let Some((timeline, mut head)) = self.next_after(id) else { break };
            id = (*timeline).as_ref().id;
            let before = due.len();
            while poll(&timeline, head)
                && let Some(next) = self.take_completed(id, &mut due)
            {
                head = next;
            }
            most_unfinished -= usize::from(due.len() == before);
            if most_unfinished == 0 {
                break;
            }
        }
        due
    }

    /// The timeline that follows `id`, going round, with the stamp of its first job.
    fn next_after(&self, id: u64) -> Option<(Arc<T>, Stamp)> {
        let state = &mut *self.0.lock();
        let (&next, queue) = state.queues.range(id + 1..).chain(&state.queues).next()?;
        state.cursor = next;
        Some((queue.timeline.clone(), queue.jobs.first_key_value()?.0.0))
    }

    /// Returns the stamp of the first job that is left.
    fn take_completed(&self, id: u64, due: &mut Vec<J>) -> Option<Stamp> {
        let mut state = self.0.lock();
        let queue = state.queues.get_mut(&id)?;
        let completed = (*queue.timeline).as_ref().completed();
        while let Some(first) = queue.jobs.first_entry() {
            if first.key().0 > completed {
                return Some(first.key().0);
            }
            due.push(first.remove());
        }
        state.queues.remove(&id);
        None
    }

    /// Each timeline that has jobs, with the stamp of its last one.
    pub(super) fn tails(&self) -> Vec<(Arc<T>, Stamp)> {
        let tail =
            |queue: &Queue<T, J>| Some((queue.timeline.clone(), queue.jobs.last_key_value()?.0.0));
        self.0.lock().queues.values().filter_map(tail).collect()
    }
}
