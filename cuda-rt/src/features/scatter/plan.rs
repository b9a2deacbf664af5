//! Checking the pieces, and cutting them into tiles for the kernel. No FFI here.

use std::ops::Range;

use super::Piece;
use crate::device::MOST_RANGES;

/// One block of the kernel copies at most this many bytes at a time.
const TILE: u64 = 64 << 10;
/// The kernel's widest load and store.
pub(super) const WIDEST: u64 = 16;
/// A misaligned piece of this size or more gets tiles of their own for its two ends.
const WORTH_ALIGNING: u64 = 256;

/// The destination or the source.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) address: u64,
    /// In elements.
    pub(super) len: usize,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// The destination, source and size in bytes of each. There are fewer than 2³¹.
    pub(super) tiles: Vec<[u64; 3]>,
    pub(super) total_bytes: u64,
    /// At most [`MOST_RANGES`] ranges of addresses that cover all destinations.
    pub(super) written: Vec<Range<u64>>,
    /// The same for the sources.
    pub(super) read: Vec<Range<u64>>,
}

impl Plan {
    /// The error says which pieces are wrong.
    pub(super) fn new(sides: [Side; 2], size: usize, pieces: &[Piece]) -> Result<Self, String> {
        let [to, from] = sides;
        let mut written = addresses("destination", to, size, pieces, |piece| piece.to)?;
        let mut read = addresses("source", from, size, pieces, |piece| piece.from)?;
        let copies = Vec::from_iter(
            written
                .iter()
                .zip(&read)
                .map(|((to, _), (from, _))| [to.start, from.start, to.end - to.start]),
        );
        written.sort_unstable_by_key(|(range, _)| range.start);
        read.sort_unstable_by_key(|(range, _)| range.start);
        check_overlaps(&written, &read)?;

        // The destinations are disjoint, so their sum is bounded.
        let total_bytes = copies.iter().map(|[_, _, bytes]| bytes).sum();
        let mut tiles = Vec::with_capacity(copies.len());
        copies.into_iter().for_each(|copy| cut(copy, &mut tiles));
        if i32::try_from(tiles.len()).is_err() {
            return Err(format!("{} pieces are too many for one call", pieces.len()));
        }
        Ok(Self { tiles, total_bytes, written: cover(written), read: cover(read) })
    }
}

/// Some addresses, and the index of their piece.
type Located = (Range<u64>, usize);

/// Of each piece that has any bytes.
fn addresses(
    name: &str,
    side: Side,
    size: usize,
    pieces: &[Piece],
    start: impl Fn(&Piece) -> usize,
) -> Result<Vec<Located>, String> {
    let address = |index: usize| side.address + (index * size) as u64;
    let mut all = Vec::with_capacity(pieces.len());
    for (at, piece) in pieces.iter().enumerate() {
        let Some(end) = start(piece).checked_add(piece.len).filter(|&end| end <= side.len) else {
            let len = side.len;
            return Err(format!("piece {at}, {piece:?}, exceeds the {name}'s {len} elements"));
        };
        all.extend((piece.len * size > 0).then(|| (address(start(piece))..address(end), at)));
    }
    Ok(all)
}

/// Both lists are sorted by their starts.
fn check_overlaps(written: &[Located], read: &[Located]) -> Result<(), String> {
    if let Some([(_, a), (_, b)]) = written.windows(2).find(|two| two[0].0.end > two[1].0.start) {
        return Err(format!("the destinations of pieces {} and {} overlap", a.min(b), a.max(b)));
    }
    let mut written = written.iter().peekable();
    for (source, reader) in read {
        while written.next_if(|(destination, _)| destination.end <= source.start).is_some() {}
        if let Some((_, writer)) = written.peek().filter(|(next, _)| next.start < source.end) {
            return Err(format!(
                "the destination of piece {writer} overlaps the source of piece {reader}"
            ));
        }
    }
    Ok(())
}

/// The kernel copies a tile in the widest words that divide all three of its numbers.
fn cut([mut to, mut from, bytes]: [u64; 3], tiles: &mut Vec<[u64; 3]>) {
    let width = match bytes {
        ..WORTH_ALIGNING => 1,
        _ => 1 << (to ^ from | WIDEST).trailing_zeros(),
    };
    let head = to.wrapping_neg() % width;
    let tail = (bytes - head) % width;
    for mut left in [head, bytes - head - tail, tail] {
        while left > 0 {
            let step = left.min(TILE);
            tiles.push([to, from, step]);
            (to, from, left) = (to + step, from + step, left - step);
        }
    }
}

/// Joins sorted ranges across all gaps but the largest.
fn cover(sorted: Vec<Located>) -> Vec<Range<u64>> {
    let Some((Range { start, mut end }, _)) = sorted.first().cloned() else { return Vec::new() };
    let mut gaps = Vec::with_capacity(sorted.len());
    for (range, _) in sorted {
        gaps.extend((end < range.start).then_some(end..range.start));
        end = end.max(range.end);
    }
    if gaps.len() >= MOST_RANGES {
        gaps.select_nth_unstable_by_key(MOST_RANGES - 1, |gap| {
            std::cmp::Reverse(gap.end - gap.start)
        });
        gaps.truncate(MOST_RANGES - 1);
        gaps.sort_unstable_by_key(|gap| gap.start);
    }
    let starts = std::iter::once(start).chain(gaps.iter().map(|gap| gap.end));
    let ends = gaps.iter().map(|gap| gap.start).chain([end]);
    starts.zip(ends).map(|(start, end)| start..end).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(to: usize, from: usize, len: usize) -> Piece {
        Piece { to, from, len }
    }

    #[test]
    fn every_pair_of_pieces_in_one_buffer_is_judged_as_by_brute_force() {
        let side = Side { address: 100, len: 5 };
        let all = Vec::from_iter((0..6 * 6 * 4).map(|at| piece(at % 6, at / 6 % 6, at / 36)));
        for pair in all.iter().flat_map(|&a| all.iter().map(move |&b| [a, b])) {
            let count = |start: fn(&Piece) -> usize, element: usize| {
                pair.iter().filter(|it| (start(it)..start(it) + it.len).contains(&element)).count()
            };
            let is_right = pair.iter().all(|it| it.to.max(it.from) + it.len <= 5)
                && (0..5).all(|at| count(|it| it.to, at) + count(|it| it.from, at).min(1) <= 1);
            assert_eq!(Plan::new([side; 2], 4, &pair).is_ok(), is_right, "{pair:?}");
        }
    }

    #[test]
    fn tiles_add_up_to_the_piece_and_its_middle_is_as_aligned_as_can_be() {
        for (to, from) in (0..32).flat_map(|to| (0..32).map(move |from| (to, from))) {
            let (mut tiles, mut done) = (Vec::new(), 0);
            cut([to, from, 3 * TILE + 5], &mut tiles);
            for &[tile_to, tile_from, bytes] in &tiles {
                assert_eq!((tile_to, tile_from), (to + done, from + done));
                assert!((1..=TILE).contains(&bytes));
                done += bytes;
            }
            assert_eq!(done, 3 * TILE + 5);
            let best = [16, 8, 4, 2, 1].into_iter().find(|width| to % width == from % width);
            assert!(tiles[1].iter().all(|number| number % best.unwrap() == 0));
        }
    }

    #[test]
    fn the_cover_leaves_out_the_largest_gaps() {
        let pieces = Vec::from_iter((0..40).rev().map(|at| piece(at * at + at, 0, 1)));
        let sides = [Side { address: 0, len: 2000 }, Side { address: 5000, len: 1 }];
        let plan = Plan::new(sides, 1, &pieces).unwrap();
        let alone = (25..40).map(|at| at * at + at..at * at + at + 1);
        assert_eq!(plan.written, Vec::from_iter(std::iter::once(0..601).chain(alone)));
        assert_eq!(plan.read, Vec::from_iter(std::iter::once(5000..5001)));
    }
}
