//! The free parts of one block of memory. No FFI here.

use std::ops::Range;

/// Ranges of offsets, in order, of which no two touch.
#[derive(Debug)]
pub(super) struct FreeList(Vec<Range<usize>>);

impl FreeList {
    pub(super) fn new(bytes: usize) -> Self {
        Self(std::iter::once(0..bytes).collect())
    }

    /// The first free range of this size.
    pub(super) fn take(&mut self, bytes: usize) -> Option<Range<usize>> {
        let at = self.0.iter().position(|free| free.len() >= bytes)?;
        let start = self.0[at].start;
        self.0[at].start += bytes;
        if self.0[at].is_empty() {
            self.0.remove(at);
        }
        Some(start..start + bytes)
    }

    pub(super) fn give_back(&mut self, mut range: Range<usize>) {
        let at = self.0.partition_point(|free| free.start < range.start);
        if self.0.get(at).is_some_and(|next| next.start == range.end) {
            range.end = self.0.remove(at).end;
        }
        match self.0[..at].last_mut() {
            Some(previous) if previous.end == range.start => previous.end = range.end,
            _ => self.0.insert(at, range),
        }
    }

    pub(super) fn has(&self, bytes: usize) -> bool {
        self.0.iter().any(|free| free.len() >= bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::FreeList;

    #[test]
    fn parts_never_overlap_and_join_again_in_any_order() {
        for order in 0..4usize.pow(4) {
            let mut list = FreeList::new(10);
            let mut parts = Vec::from([1, 2, 3, 4].map(|bytes| list.take(bytes).unwrap()));
            assert_eq!(parts, [0..1, 1..3, 3..6, 6..10]);
            assert_eq!(list.take(1), None);
            for digit in 0..4 {
                assert!(!list.has(10));
                list.give_back(parts.remove(order / 4usize.pow(digit) % parts.len()));
            }
            assert_eq!(list.take(10), Some(0..10));
        }
    }
}
