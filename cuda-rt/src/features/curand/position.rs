//! Where a generator is in its sequence, so that no random word is used twice. No FFI here.
//!
//! The order is cuRAND's. A *round* is one Philox block of four 32-bit words from each subsequence.
//! The subsequences take turns to give four numbers each, so `f64`s use two rounds at a time. Normal
//! numbers are made from aligned pairs.
//!
//! Numbers of one size therefore form a *run*. Another size, or a pair that would share a word with the
//! number before it, starts a new run at the next unused round.

pub(super) const SUBSEQUENCES: u64 = 65_536;
const NUMBERS_PER_TURN: u64 = 4;

/// The numbers of one fill.
#[derive(Clone, Copy)]
pub(super) struct Draw {
    pub(super) count: u64,
    /// The words in one number.
    pub(super) width: u64,
    pub(super) is_in_pairs: bool,
}

/// A place in a run.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub(super) first_round: u64,
    /// The numbers drawn in this run.
    count: u64,
    /// The words in each of those numbers.
    width: u64,
}

impl Position {
    /// Moves past `draw`, and returns where it starts.
    pub(super) fn advance(&mut self, draw: Draw) -> Self {
        let splits_a_pair = draw.is_in_pairs && !self.count.is_multiple_of(2);
        if self.width != draw.width || splits_a_pair {
            let rounds_used = self.count.div_ceil(NUMBERS_PER_TURN * SUBSEQUENCES) * self.width;
            let first_round = self.first_round + rounds_used;
            *self = Self { first_round, count: 0, width: draw.width };
        }
        let start = *self;
        self.count += if draw.is_in_pairs { draw.count.next_multiple_of(2) } else { draw.count };
        start
    }

    pub(super) fn words_drawn(self) -> u64 {
        self.count * self.width
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_another_size_or_a_split_pair() {
        let mut position = Position::default();
        let mut start_of = |count, width, is_in_pairs| {
            let start = position.advance(Draw { count, width, is_in_pairs });
            (start.first_round, start.words_drawn())
        };
        assert_eq!(start_of(4 * SUBSEQUENCES, 2, false), (0, 0));
        assert_eq!(start_of(1, 2, false), (0, 8 * SUBSEQUENCES));
        assert_eq!(start_of(4, 1, false), (4, 0));
        assert_eq!(start_of(3, 1, true), (4, 4));
        assert_eq!(start_of(1, 1, false), (4, 8));
        assert_eq!(start_of(2, 1, true), (5, 0));
    }
}
