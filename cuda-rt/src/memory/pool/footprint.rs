//! Which of the driver's blocks the cache's segments lie in. No FFI here.
//!
//! One segment keeps its whole block reserved, so scattered ones can keep 16 times their size.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

/// The driver's pool takes and gives back memory in aligned blocks of this size.
pub(super) const DRIVER_BLOCK: usize = 32 << 20;

/// The bytes of segments in each block that has any, by the block's number.
#[derive(Default)]
pub(super) struct Footprint(FxHashMap<u64, u64>);

/// Each block that a segment lies in, with the bytes that it has there.
fn parts(&Range { start, end }: &Range<u64>) -> impl Iterator<Item = (u64, u64)> + use<> {
    let size = DRIVER_BLOCK as u64;
    (start / size..end.div_ceil(size))
        .map(move |block| (block, end.min((block + 1) * size) - start.max(block * size)))
}

impl Footprint {
    pub(super) fn add(&mut self, segment: &Range<u64>) {
        parts(segment).for_each(|(block, bytes)| *self.0.entry(block).or_default() += bytes);
    }

    pub(super) fn remove(&mut self, segment: &Range<u64>) {
        for (block, bytes) in parts(segment) {
            if let Some(rest) = self.0.remove(&block).filter(|&all| all > bytes) {
                self.0.insert(block, rest - bytes);
            }
        }
    }

    /// Which of the `unused` segments to remove, so that the blocks which hold only such segments
    /// come to `limit`, rounded up. The emptiest blocks go first.
    pub(super) fn surplus<T>(&self, limit: usize, unused: Vec<(T, Range<u64>)>) -> Vec<T> {
        let mut of_unused = Self::default();
        unused.iter().for_each(|(_, segment)| of_unused.add(segment));
        let mut idle = Vec::from_iter(of_unused.0);
        idle.retain(|(block, bytes)| self.0.get(block) == Some(bytes));
        idle.sort_unstable_by_key(|&(block, bytes)| (bytes, block));
        idle.truncate(idle.len().saturating_sub(limit.div_ceil(DRIVER_BLOCK)));
        let chosen = FxHashSet::from_iter(idle.into_iter().map(|(block, _)| block));
        let is_chosen = |segment: &_| parts(segment).any(|(block, _)| chosen.contains(&block));
        unused.into_iter().filter(|(_, segment)| is_chosen(segment)).map(|(id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_emptiest_blocks_with_no_segment_in_use_are_emptied() {
        let in_mib = |range: Range<u64>| range.start << 20..range.end << 20;
        let unused = [('a', 0..8), ('b', 32..34), ('c', 40..42), ('d', 64..66), ('e', 94..130)];
        let unused = unused.map(|(name, range)| (name, in_mib(range)));
        let in_use = [in_mib(70..72), in_mib(140..142)];
        let mut footprint = Footprint::default();
        unused.iter().map(|it| &it.1).chain(&in_use).for_each(|segment| footprint.add(segment));

        let names = |footprint: &Footprint, blocks: usize| {
            String::from_iter(footprint.surplus(blocks * DRIVER_BLOCK, unused.to_vec()))
        };
        assert_eq!([3, 2, 1, 0].map(|blocks| names(&footprint, blocks)), ["", "bc", "abc", "abce"]);
        in_use.iter().for_each(|segment| footprint.remove(segment));
        assert_eq!([4, 3, 0].map(|blocks| names(&footprint, blocks)), ["e", "bce", "abcde"]);
        unused.iter().for_each(|(_, segment)| footprint.remove(segment));
        assert!(footprint.0.is_empty());
    }
}
