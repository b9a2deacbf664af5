//! Jobs that wait for stamps, in one queue for each timeline. No FFI here.
//!
//! Only the head of a queue is looked at, so the time does not grow with the number of jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::sync::{Mutex, Rank};
use crate::track::{Progress, Stamp};

pub(crate) struct Queues<T, J>(Mutex<Lists<T, J>>);

struct Lists<T, J> {
    /// By the timeline's id. None is empty.
    queues: BTreeMap<u64, JobList<T>>,
    /// By their serial numbers. They are kept apart, so that the sorted maps are compiled only once.
    jobs: FxHashMap<u64, J>,
    /// How many jobs have ever been pushed.
    serial: u64,
    /// The id of the timeline that was polled last, so that each gets its turn.
    cursor: u64,
}

struct JobList<T> {
    timeline: Arc<T>,
    /// Each job's stamp and serial number.
    keys: BTreeSet<(Stamp, u64)>,
}

impl<T: AsRef<Progress>, J> Queues<T, J> {
    pub(crate) fn new() -> Self {
        let lists =
            Lists { queues: BTreeMap::new(), jobs: FxHashMap::default(), serial: 0, cursor: 0 };
        Self(Mutex::new(Rank::Leaf, lists))
    }

    pub(crate) fn push(&self, timeline: &Arc<T>, stamp: Stamp, job: J) {
        let mut lists = self.0.lock();
        lists.serial += 1;
        let serial = lists.serial;
        lists.jobs.insert(serial, job);
        let new = || JobList { timeline: timeline.clone(), keys: BTreeSet::new() };
        let queue = lists.queues.entry((**timeline).as_ref().id).or_insert_with(new);
        queue.keys.insert((stamp, serial));
    }

    /// Takes the jobs whose stamps are complete. It stops after `most_unfinished` timelines that
    /// had nothing to give.
    ///
    /// `poll` is called with no lock held. It raises the timeline's completed stamp to the one given
    /// and returns true, if the device has come that far.
    pub(crate) fn take_due(
        &self,
        mut most_unfinished: usize,
        poll: impl Fn(&Arc<T>, Stamp) -> bool,
    ) -> Vec<J> {
        let mut due = Vec::new();
        let lists = self.0.lock();
        let mut id = lists.cursor;
        let count = lists.queues.len();
        drop(lists);
        for _ in 0..count {
            let Some((timeline, mut head)) = self.next_after(id) else { break };
            id = (*timeline).as_ref().id;
            let taken_before = due.len();
            while poll(&timeline, head)
                && let Some(next) = self.take_completed(id, &mut due)
            {
                head = next;
            }
            if due.len() == taken_before {
                most_unfinished -= 1;
            }
            if most_unfinished == 0 {
                break;
            }
        }
        due
    }

    /// The timeline that follows `id`, going round, with the stamp of its first job.
    fn next_after(&self, id: u64) -> Option<(Arc<T>, Stamp)> {
        let lists = &mut *self.0.lock();
        let (&next, queue) = lists.queues.range(id + 1..).chain(&lists.queues).next()?;
        lists.cursor = next;
        let &(stamp, _) = queue.keys.first()?;
        Some((queue.timeline.clone(), stamp))
    }

    /// Moves a timeline's completed jobs to `due`. Returns the stamp of the first job that is left.
    fn take_completed(&self, id: u64, due: &mut Vec<J>) -> Option<Stamp> {
        let lists = &mut *self.0.lock();
        let queue = lists.queues.get_mut(&id)?;
        let completed = (*queue.timeline).as_ref().completed();
        while let Some(&(stamp, serial)) = queue.keys.first() {
            if stamp > completed {
                return Some(stamp);
            }
            queue.keys.pop_first();
            due.extend(lists.jobs.remove(&serial));
        }
        lists.queues.remove(&id);
        None
    }

    /// Takes a timeline's last job, whether or not it is due.
    pub(crate) fn pop_last(&self, timeline: &Arc<T>) -> Option<(Stamp, J)> {
        let id = (**timeline).as_ref().id;
        let lists = &mut *self.0.lock();
        let queue = lists.queues.get_mut(&id)?;
        let (stamp, serial) = queue.keys.pop_last()?;
        if queue.keys.is_empty() {
            lists.queues.remove(&id);
        }
        Some((stamp, lists.jobs.remove(&serial)?))
    }

    /// Each timeline that has jobs, with the stamp of its last one.
    pub(crate) fn tails(&self) -> Vec<(Arc<T>, Stamp)> {
        let mut tails = Vec::new();
        for queue in self.0.lock().queues.values() {
            if let Some(&(stamp, _)) = queue.keys.last() {
                tails.push((queue.timeline.clone(), stamp));
            }
        }
        tails
    }
}
