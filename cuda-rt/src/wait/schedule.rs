//! When the poller looks at each pending future. No FFI here.
//!
//! Young work is looked at often and old work rarely, so idle futures do not delay the others. Of
//! the work on one timeline, only the first is looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{LATENESS, LONGEST_NAP};

/// Work of up to a millisecond is looked at this often, since its end is expected any moment.
const SHORTEST_NAP: Duration = Duration::from_micros(8);
const YOUNG: Duration = Duration::from_millis(1);
/// Old work is looked at once in this time for each thing to look at, which caps the share of a core.
const NAP_PER_LOOK: Duration = Duration::from_micros(50);
/// However much is pending, a fault is seen well within a second.
const LONGEST_CROWDED_NAP: Duration = Duration::from_millis(256);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    /// `None` for work that is on no timeline.
    timeline: Option<u64>,
    stamp: u64,
    serial: u64,
}

struct Entry<V> {
    value: V,
    /// When its future was first polled.
    since: Instant,
    /// Its place in `Schedule::looks`.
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
        since: Instant,
        now: Instant,
        value: V,
    ) -> Key {
        self.serial += 1;
        let (timeline, stamp) = place.unzip();
        let key = Key { timeline, stamp: stamp.unwrap_or(0), serial: self.serial };
        self.entries.insert(key, Entry { value, since, next_look: None });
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
        let Some(entry) = self.entries.get(&key) else { return };
        let age = now.saturating_duration_since(entry.since);
        let is_first = key.timeline.is_none_or(|timeline| self.first_of(timeline) == Some(key));
        let when = is_first.then(|| self.after_nap(age, now));
        self.set_look(key, when);
    }

    fn after_nap(&mut self, age: Duration, now: Instant) -> Instant {
        if age < YOUNG {
            return now + SHORTEST_NAP;
        }
        let crowded = NAP_PER_LOOK.saturating_mul(self.looks.len().try_into().unwrap_or(u32::MAX));
        let nap = (age / LATENESS).min(crowded.clamp(LONGEST_NAP, LONGEST_CROWDED_NAP));
        let step = 1 << nap.as_nanos().ilog2();
        let past_step =
            now.saturating_duration_since(*self.epoch.get_or_insert(now)).as_nanos() % step;
        now + Duration::from_nanos((step - past_step) as u64)
    }

    fn first_of(&self, timeline: u64) -> Option<Key> {
        let start = Key { timeline: Some(timeline), stamp: 0, serial: 0 };
        self.entries
            .range(start..)
            .next()
            .map(|(&key, _)| key)
            .filter(|key| key.timeline == start.timeline)
    }

    fn set_look(&mut self, key: Key, when: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let Some(before) = std::mem::replace(&mut entry.next_look, when) {
            self.looks.remove(&(before, key));
        }
        self.looks.extend(when.map(|when| (when, key)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let (mut schedule, start) = (Schedule::new(), Instant::now());
        let now = start + Duration::from_secs(5);
        (0..1000).for_each(|_| _ = schedule.insert(None, start, now, 0));
        let now = now + Duration::from_secs(1);
        count_looks(&mut schedule, now);
        schedule.insert(Some((1, 1)), now, now, 1);
        let [idle, young] = count_looks(&mut schedule, now + YOUNG);
        assert!(young > 100 && idle <= 1000, "{young} and {idle}");
        let [idle, _] = count_looks(&mut schedule, now + Duration::from_secs(1));
        assert!((10_000..40_000).contains(&idle), "{idle}");
    }

    #[test]
    fn only_the_first_work_of_a_timeline_is_looked_at() {
        let (mut schedule, now) = (Schedule::new(), Instant::now());
        schedule.insert(Some((1, 20)), now, now, 1);
        let first = schedule.insert(Some((1, 10)), now, now, 0);
        let later = now + Duration::from_secs(1);
        let [at_first, at_second] = count_looks(&mut schedule, later);
        assert!(at_first > 100 && at_second <= 1, "{at_first} and {at_second}");
        assert_eq!(schedule.remove(first, later), Some(0));
        assert_eq!(schedule.next().map(|(when, _, &value)| (when, value)), Some((later, 1)));
    }
}
