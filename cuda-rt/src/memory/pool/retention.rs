//! How much freed memory the cache keeps. No FFI here.
//!
//! No fixed amount is right: a training step needs many GiB again at once, and a program that has
//! finished needs none. So by default the amount follows the program. It starts at a limit. It grows by
//! what was given back and soon taken again, and shrinks by what has lain unused for a while.

use std::collections::VecDeque;

use crate::base::time::IDLE_TICKS;

#[derive(Debug)]
pub(super) struct Retention {
    pub(super) limit: usize,
    /// The user has set the limit, so it neither grows nor shrinks.
    is_fixed: bool,
    /// What is kept beyond the limit, because the program takes it again and again.
    learned: usize,
    /// What the limit has sent back to the device lately, and has not been taken again.
    given_back: usize,
    ticks_since_giving_back: usize,
    /// The fewest free bytes during each of the last ticks.
    least_free: VecDeque<usize>,
}

impl Retention {
    pub(super) fn adaptive(limit: usize) -> Self {
        Self {
            limit,
            is_fixed: false,
            learned: 0,
            given_back: 0,
            ticks_since_giving_back: 0,
            least_free: VecDeque::new(),
        }
    }

    pub(super) fn fixed(limit: usize) -> Self {
        Self { is_fixed: true, ..Self::adaptive(limit) }
    }

    pub(super) fn most_kept(&self) -> usize {
        self.limit + self.learned
    }

    /// How many bytes to give back, with `unused` bytes in the cache of which `releasable` are whole pages.
    pub(super) fn excess(&self, unused: usize, releasable: usize) -> usize {
        // Holes between small buffers would use up the default, and so turn off the cache for large ones.
        let counted = if self.is_fixed { unused } else { releasable };
        counted.saturating_sub(self.most_kept()).min(releasable)
    }

    /// The [`Self::excess`] has been given back.
    pub(super) fn note_given_back(&mut self, bytes: usize) {
        self.given_back += bytes;
        self.ticks_since_giving_back = 0;
    }

    pub(super) fn note_taken(&mut self, bytes: usize) {
        let taken_again = bytes.min(self.given_back);
        self.given_back -= taken_again;
        if !self.is_fixed {
            self.learned += taken_again;
        }
    }

    /// Ends a tick during which at least `least_free` bytes were always free. Returns how many have now
    /// lain unused for so long that they should go back.
    pub(super) fn tick(&mut self, least_free: usize) -> usize {
        self.ticks_since_giving_back += 1;
        if self.ticks_since_giving_back > IDLE_TICKS {
            self.given_back = 0;
        }
        self.least_free.push_back(least_free);
        if self.least_free.len() < IDLE_TICKS {
            return 0;
        }
        let unused = self.least_free.iter().copied().min().unwrap_or(0);
        self.least_free.pop_front();
        if self.is_fixed { 0 } else { unused }
    }

    /// So much has been given back because it lay unused, or because all was asked for.
    pub(super) fn note_aged_out(&mut self, bytes: usize) {
        self.learned = self.learned.saturating_sub(bytes);
        for least in &mut self.least_free {
            *least = least.saturating_sub(bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes `bytes`, frees them and waits. Returns what the cache has then.
    fn step(retention: &mut Retention, cached: usize, bytes: usize) -> usize {
        retention.note_taken(bytes.saturating_sub(cached));
        let cached = cached.max(bytes);
        let excess = retention.excess(cached, cached);
        retention.note_given_back(excess);
        cached - excess
    }

    #[test]
    fn what_is_taken_again_is_kept_until_it_lies_unused() {
        let mut retention = Retention::adaptive(10);
        assert_eq!(step(&mut retention, 0, 100), 10);
        assert_eq!(step(&mut retention, 10, 100), 100);
        for _ in 1..IDLE_TICKS {
            assert_eq!(retention.tick(100), 0);
        }
        assert_eq!(retention.tick(60), 60);
        retention.note_aged_out(60);
        assert_eq!(retention.most_kept(), 40);
        assert_eq!(retention.tick(40), 0);
    }

    #[test]
    fn what_is_taken_again_only_much_later_is_not_kept() {
        let mut retention = Retention::adaptive(10);
        step(&mut retention, 0, 100);
        for _ in 0..=IDLE_TICKS {
            retention.tick(0);
        }
        assert_eq!(step(&mut retention, 10, 100), 10);
    }

    #[test]
    fn a_users_limit_holds_both_ways() {
        let mut retention = Retention::fixed(10);
        step(&mut retention, 0, 100);
        assert_eq!(step(&mut retention, 10, 100), 10);
        assert!((0..2 * IDLE_TICKS).all(|_| retention.tick(10) == 0));
        assert_eq!(retention.excess(30, 8), 8);
        assert_eq!(Retention::adaptive(10).excess(30, 8), 0);
    }
}
