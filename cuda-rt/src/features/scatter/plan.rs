//! Checking the pieces, and cutting them into tiles for the kernel. No FFI here.

use std::cmp::Reverse;
use std::ops::Range;

use super::Piece;
use crate::device::MOST_RANGES;

/// One block of the kernel copies at most this many bytes at a time.
const TILE: u64 = 64 << 10;
/// The kernel's widest load and store.
pub(super) const WIDEST: u64 = 16;
/// A misaligned piece of this size or more gets tiles of their own for its two ends.
const WORTH_ALIGNING: u64 = 256;

/// A destination, a source and a size in bytes, as the kernel reads them from its table.
pub(super) type Tile = [u64; 3];

/// The destination or the source.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) address: u64,
    /// In elements.
    pub(super) len: usize,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// There are fewer than 2³¹.
    pub(super) tiles: Vec<Tile>,
    pub(super) total_bytes: u64,
    /// At most [`MOST_RANGES`] ranges of addresses that cover all destinations.
    pub(super) written: Vec<Range<u64>>,
    /// The same for the sources.
    pub(super) read: Vec<Range<u64>>,
}

impl Plan {
    /// The error says which pieces are wrong.
    pub(super) fn new(
        to: Side,
        from: Side,
        element_size: usize,
        pieces: &[Piece],
    ) -> Result<Self, String> {
        let mut written = locate("destination", to, element_size, pieces, |piece| piece.to)?;
        let mut read = locate("source", from, element_size, pieces, |piece| piece.from)?;
        // Taken now, while both lists are in the order of the pieces.
        let copies = Vec::from_iter(
            written.iter().zip(&read).map(|(to, from)| [to.start, from.start, to.end - to.start]),
        );
        written.sort_unstable_by_key(|extent| extent.start);
        read.sort_unstable_by_key(|extent| extent.start);
        check_overlaps(&written, &read)?;

        // The destinations are disjoint, so their sum is bounded.
        let total_bytes = copies.iter().map(|[_, _, bytes]| bytes).sum();
        let mut tiles = Vec::with_capacity(copies.len());
        for copy in copies {
            cut(copy, &mut tiles);
        }
        if i32::try_from(tiles.len()).is_err() {
            return Err(format!("{} pieces are too many for one call", pieces.len()));
        }
        Ok(Self { tiles, total_bytes, written: cover(&written), read: cover(&read) })
    }
}

/// The addresses of one piece, on one side.
struct Extent {
    start: u64,
    end: u64,
    /// The piece's index in the caller's list.
    piece: usize,
}

/// The extent of each piece that has any bytes. `start_of` gives a piece's first element on this side.
fn locate(
    side_name: &str,
    side: Side,
    element_size: usize,
    pieces: &[Piece],
    start_of: impl Fn(&Piece) -> usize,
) -> Result<Vec<Extent>, String> {
    let address = |element: usize| side.address + (element * element_size) as u64;
    let mut extents = Vec::with_capacity(pieces.len());
    for (index, piece) in pieces.iter().enumerate() {
        let start = start_of(piece);
        let Some(end) = start.checked_add(piece.len).filter(|&end| end <= side.len) else {
            let len = side.len;
            return Err(format!(
                "piece {index}, {piece:?}, exceeds the {side_name}'s {len} elements"
            ));
        };
        if piece.len * element_size > 0 {
            extents.push(Extent { start: address(start), end: address(end), piece: index });
        }
    }
    Ok(extents)
}

/// Both lists are sorted by their starts.
fn check_overlaps(written: &[Extent], read: &[Extent]) -> Result<(), String> {
    for (before, after) in written.iter().zip(written.iter().skip(1)) {
        if before.end > after.start {
            let first = before.piece.min(after.piece);
            let second = before.piece.max(after.piece);
            return Err(format!("the destinations of pieces {first} and {second} overlap"));
        }
    }
    let mut destinations = written.iter().peekable();
    for source in read {
        // A destination that ends before this source also ends before all later ones.
        while destinations.next_if(|destination| destination.end <= source.start).is_some() {}
        if let Some(destination) = destinations.peek()
            && destination.start < source.end
        {
            return Err(format!(
                "the destination of piece {} overlaps the source of piece {}",
                destination.piece, source.piece
            ));
        }
    }
    Ok(())
}

/// Cuts one copy into tiles.
///
/// The kernel copies a tile in the widest words that divide all three of its numbers. So the
/// misaligned head and tail of a copy are set apart from its middle.
fn cut([mut to, mut from, bytes]: Tile, tiles: &mut Vec<Tile>) {
    // The widest word to which both sides can be aligned at once.
    let width =
        if bytes < WORTH_ALIGNING { 1 } else { 1 << ((to ^ from) | WIDEST).trailing_zeros() };
    let head = to.wrapping_neg() % width;
    let tail = (bytes - head) % width;
    for mut left in [head, bytes - head - tail, tail] {
        while left > 0 {
            let step = left.min(TILE);
            tiles.push([to, from, step]);
            to += step;
            from += step;
            left -= step;
        }
    }
}

/// Joins sorted extents across all gaps but the largest.
fn cover(sorted: &[Extent]) -> Vec<Range<u64>> {
    let Some(&Extent { mut start, mut end, .. }) = sorted.first() else { return Vec::new() };
    let mut gaps = Vec::with_capacity(sorted.len());
    for extent in sorted {
        if end < extent.start {
            gaps.push(end..extent.start);
        }
        end = end.max(extent.end);
    }
    if gaps.len() >= MOST_RANGES {
        gaps.select_nth_unstable_by_key(MOST_RANGES - 1, |gap| Reverse(gap.end - gap.start));
        gaps.truncate(MOST_RANGES - 1);
        gaps.sort_unstable_by_key(|gap| gap.start);
    }
    let mut ranges = Vec::with_capacity(gaps.len() + 1);
    for gap in gaps {
        ranges.push(start..gap.start);
        start = gap.end;
    }
    ranges.push(start..end);
    ranges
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
                pair.iter()
                    .filter(|piece| (start(piece)..start(piece) + piece.len).contains(&element))
                    .count()
            };
            let is_right = pair.iter().all(|piece| piece.to.max(piece.from) + piece.len <= 5)
                && (0..5).all(|at| {
                    count(|piece| piece.to, at) + count(|piece| piece.from, at).min(1) <= 1
                });
            assert_eq!(Plan::new(side, side, 4, &pair).is_ok(), is_right, "{pair:?}");
        }
    }

    #[test]
    fn tiles_add_up_to_the_piece_and_its_middle_is_as_aligned_as_can_be() {
        for (to, from) in (0..32).flat_map(|to| (0..32).map(move |from| (to, from))) {
            let mut tiles = Vec::new();
            let mut done = 0;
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
        let to = Side { address: 0, len: 2000 };
        let from = Side { address: 5000, len: 1 };
        let plan = Plan::new(to, from, 1, &pieces).unwrap();
        let alone = (25..40).map(|at| at * at + at..at * at + at + 1);
        assert_eq!(plan.written, Vec::from_iter(std::iter::once(0..601).chain(alone)));
        assert_eq!(plan.read, Vec::from_iter(std::iter::once(5000..5001)));
    }
}
