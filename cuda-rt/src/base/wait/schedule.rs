//! When the poller looks at each pending future. No FFI here.
//!
//! Young work is looked at often and old work rarely, so idle futures do not delay the others. Of
//! the work on one timeline, only the first is looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::base::time::SLEEP_DIVISOR;
use crate::base::time::futures::{
    LONGEST_CROWDED_NAP, LONGEST_NAP, NAP_PER_LOOK, SHORTEST_NAP, YOUNG,
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Times {
    /// When the future was first polled.
    pub(super) since: Instant,
    /// When its task is woken although the work is pending. See `Forecast`.
    pub(super) wake_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    /// `None` for work that is on no timeline.
    timeline: Option<u64>,
    stamp: u64,
    serial: u64,
}

struct Entry<V> {
    value: V,
    times: Times,
    /// The entry's place in `Schedule::looks`.
    next_look: Option<Instant>,
}

pub(super) struct Schedule<V> {
    entries: BTreeMap<Key, Entry<V>>,
    looks: BTreeSet<(Instant, Key)>,
    serial: u64,
    /// Looks at old work fall on multiples of their nap from here, so that many share one wake-up.
    epoch: Option<Instant>,
}

impl<V> Schedule<V> {
    pub(super) const fn new() -> Self {
        Self { entries: BTreeMap::new(), looks: BTreeSet::new(), serial: 0, epoch: None }
    }

    /// `place` is as `Watch::place` gives it.
    pub(super) fn insert(
        &mut self,
        place: Option<(u64, u64)>,
        times: Times,
        now: Instant,
        value: V,
    ) -> Key {
        self.serial += 1;
        let (timeline, stamp) = place.unzip();
        let key = Key { timeline, stamp: stamp.unwrap_or(0), serial: self.serial };
        self.entries.insert(key, Entry { value, times, next_look: None });
        self.postpone(key, now);
        key
    }

    /// The next work on its timeline is looked at at once, since it may have ended too.
    pub(super) fn remove(&mut self, key: Key, now: Instant) -> Option<V> {
        self.set_look(key, None);
        let removed = self.entries.remove(&key)?;
        if let Some(first) = key.timeline.and_then(|timeline| self.first_of(timeline))
            && first > key
        {
            self.set_look(first, Some(now));
        }
        Some(removed.value)
    }

    /// The work to look at next, and when.
    pub(super) fn next(&self) -> Option<(Instant, Key, &V)> {
        let &(when, key) = self.looks.first()?;
        Some((when, key, &self.entries.get(&key)?.value))
    }

    /// Sets the next look at work that is still pending.
    pub(super) fn postpone(&mut self, key: Key, now: Instant) {
        let Some(&Entry { times, .. }) = self.entries.get(&key) else { return };
        if key.timeline.is_some_and(|timeline| self.first_of(timeline) != Some(key)) {
            return self.set_look(key, None);
        }
        let when = match times.wake_at {
            // The end is not expected yet, so a few looks will do.
            Some(wake_at) => wake_at.min(now + SHORTEST_NAP * 4),
            None => self.after_nap(now.saturating_duration_since(times.since), now),
        };
        self.set_look(key, Some(when));
    }

    pub(super) fn is_time_to_wake(&self, key: Key, now: Instant) -> bool {
        let Some(entry) = self.entries.get(&key) else { return false };
        entry.times.wake_at.is_some_and(|wake_at| wake_at <= now)
    }

    /// When to look next at work of this age.
    fn after_nap(&mut self, age: Duration, now: Instant) -> Instant {
        if age < YOUNG {
            return now + SHORTEST_NAP;
        }
        let crowded = NAP_PER_LOOK.saturating_mul(self.looks.len().try_into().unwrap_or(u32::MAX));
        let nap = (age / SLEEP_DIVISOR).min(crowded.clamp(LONGEST_NAP, LONGEST_CROWDED_NAP));
        let step = 1 << nap.as_nanos().ilog2();
        let epoch = *self.epoch.get_or_insert(now);
        let past_step = now.saturating_duration_since(epoch).as_nanos() % step;
        now + Duration::from_nanos((step - past_step) as u64)
    }

    fn first_of(&self, timeline: u64) -> Option<Key> {
        let start = Key { timeline: Some(timeline), stamp: 0, serial: 0 };
        let (&first, _) = self.entries.range(start..).next()?;
        (first.timeline == start.timeline).then_some(first)
    }

    fn set_look(&mut self, key: Key, when: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let Some(before) = std::mem::replace(&mut entry.next_look, when) {
            self.looks.remove(&(before, key));
        }
        if let Some(when) = when {
            self.looks.insert((when, key));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn since(since: Instant) -> Times {
        Times { since, wake_at: None }
    }

    /// Follows the schedule up to `end` with nothing ending, and counts the looks at each value.
    fn count_looks(schedule: &mut Schedule<usize>, end: Instant) -> [usize; 2] {
        let mut looks = [0; 2];
        while let Some((when, key, &value)) = schedule.next().filter(|&(when, ..)| when < end) {
            looks[value] += 1;
            schedule.postpone(key, when);
        }
        looks
    }

    #[test]
    fn idle_futures_take_few_looks_from_a_young_one() {
        let mut schedule = Schedule::new();
        let start = Instant::now();
        let now = start + Duration::from_secs(5);
        for _ in 0..1000 {
            schedule.insert(None, since(start), now, 0);
        }
        let now = now + Duration::from_secs(1);
        count_looks(&mut schedule, now);
        schedule.insert(Some((1, 1)), since(now), now, 1);
        let [idle, young] = count_looks(&mut schedule, now + YOUNG);
        assert!(young > 50 && idle <= 1000, "{young} and {idle}");
        let [idle, _] = count_looks(&mut schedule, now + Duration::from_secs(1));
        assert!((5_000..20_000).contains(&idle), "{idle}");
    }

    #[test]
    fn only_the_first_work_of_a_timeline_is_looked_at() {
        let mut schedule = Schedule::new();
        let now = Instant::now();
        schedule.insert(Some((1, 20)), since(now), now, 1);
        let first = schedule.insert(Some((1, 10)), since(now), now, 0);
        let later = now + Duration::from_secs(1);
        let [at_first, at_second] = count_looks(&mut schedule, later);
        assert!(at_first > 50 && at_second <= 1, "{at_first} and {at_second}");
        assert_eq!(schedule.remove(first, later), Some(0));
        assert_eq!(schedule.next().map(|(when, _, &value)| (when, value)), Some((later, 1)));
    }

    #[test]
    fn work_with_a_forecast_takes_few_looks_until_its_task_is_woken() {
        let mut schedule = Schedule::new();
        let now = Instant::now();
        let wake_at = now + YOUNG / 2;
        let key = schedule.insert(None, Times { since: now, wake_at: Some(wake_at) }, now, 0);
        assert_eq!(count_looks(&mut schedule, wake_at), [7, 0]);
        assert_eq!(schedule.next().map(|(when, ..)| when), Some(wake_at));
        assert!(!schedule.is_time_to_wake(key, now) && schedule.is_time_to_wake(key, wake_at));
    }
}
