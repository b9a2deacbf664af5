//! One owner's free blocks, in a list for each class of sizes. Each doubling has 8 classes.

use super::{BlockId, GRANULE};

/// The first block of each list. The blocks themselves link to the rest.
#[derive(Debug, Default)]
pub(super) struct Classes {
    firsts: Vec<Option<BlockId>>,
    /// A bit for each list that has a block.
    occupied: [u64; 7],
}

#[inline]
pub(super) fn class_of(bytes: usize) -> usize {
    let granules = bytes / GRANULE;
    let shift = (granules | 8).ilog2() as usize - 3;
    shift * 8 + (granules >> shift)
}

impl Classes {
    #[inline]
    pub(super) fn first(&self, class: usize) -> Option<BlockId> {
        *self.firsts.get(class)?
    }

    /// Returns the block that was first.
    #[inline]
    pub(super) fn set_first(&mut self, class: usize, first: Option<BlockId>) -> Option<BlockId> {
        if self.firsts.len() <= class {
            self.firsts.resize(class + 1, None);
        }
        let word = &mut self.occupied[class / 64];
        *word = *word & !(1 << (class % 64)) | u64::from(first.is_some()) << (class % 64);
        std::mem::replace(&mut self.firsts[class], first)
    }

    /// The first block of the smallest class above `class` that has one.
    #[inline]
    pub(super) fn first_above(&self, class: usize) -> Option<BlockId> {
        let mut mask = !1 << (class % 64);
        for word in class / 64..self.occupied.len() {
            match self.occupied[word] & mask {
                0 => mask = u64::MAX,
                bits => return self.first(word * 64 + bits.trailing_zeros() as usize),
            }
        }
        None
    }

    pub(super) fn firsts(&self) -> &[Option<BlockId>] {
        &self.firsts
    }

    pub(super) fn is_empty(&self) -> bool {
        self.occupied == [0; 7]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_with_size_and_all_have_a_bit() {
        let classes =
            [1, 7, 8, 15, 16, 17, 18, 31, 32].map(|granules| class_of(granules * GRANULE));
        assert_eq!(classes, [1, 7, 8, 15, 16, 16, 17, 23, 24]);
        assert!(class_of(usize::MAX) < Classes::default().occupied.len() * 64);
    }
}
