//! A set of uses in which those that overlap a range are found quickly. No FFI here.
//!
//! Most resources have a few uses, which a scan finds fastest. But a cache that is written row by row has
//! tens of thousands. Those go into a sorted map, by the order of their length and then by their start.
//! A use of one order can overlap a range only if it starts less than twice that length before the
//! range, so a search looks at one short run of the map for each order.

use std::collections::BTreeMap;

use super::access::{ByteRange, StreamUse};

/// Further uses go into the map.
const MOST_SCANNED: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The logarithm of the use's length, rounded down.
    order: u32,
    start: u64,
    /// Tells uses of the same bytes apart.
    serial: u64,
}

#[derive(Debug)]
pub(crate) struct UseSet<W> {
    scanned: Vec<StreamUse<W>>,
    /// Boxed, to keep the many resources small that never need it.
    sorted: Option<Box<Sorted<W>>>,
}

#[derive(Debug)]
struct Sorted<W> {
    uses: BTreeMap<Key, StreamUse<W>>,
    /// Has a bit for each order that has been added.
    orders: u64,
    last_serial: u64,
}

impl<W> Default for UseSet<W> {
    #[inline]
    fn default() -> Self {
        Self { scanned: Vec::new(), sorted: None }
    }
}

impl<W> UseSet<W> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.scanned.len() + self.sorted.as_ref().map_or(0, |sorted| sorted.uses.len())
    }

    pub(crate) fn add(&mut self, new: StreamUse<W>) {
        if self.scanned.len() < MOST_SCANNED {
            return self.scanned.push(new);
        }
        let empty = || Box::new(Sorted { uses: BTreeMap::new(), orders: 0, last_serial: 0 });
        let sorted = self.sorted.get_or_insert_with(empty);
        let order = (new.range.end - new.range.start).ilog2();
        sorted.orders |= 1 << order;
        sorted.last_serial += 1;
        sorted.uses.insert(Key { order, start: new.range.start, serial: sorted.last_serial }, new);
    }

    /// In no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &StreamUse<W>> {
        let sorted = self.sorted.iter().flat_map(|sorted| sorted.uses.values());
        self.scanned.iter().chain(sorted)
    }

    /// Removes and returns all uses.
    pub(crate) fn take(&mut self) -> impl Iterator<Item = StreamUse<W>> + use<W> {
        let Self { scanned, sorted } = std::mem::take(self);
        scanned.into_iter().chain(sorted.into_iter().flat_map(|sorted| sorted.uses.into_values()))
    }

    /// `keep` must not change a use's range.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&mut StreamUse<W>) -> bool) {
        self.scanned.retain_mut(&mut keep);
        if let Some(sorted) = &mut self.sorted {
            sorted.uses.retain(|_, entry| keep(entry));
        }
    }

    /// Like [`Self::retain`], but asks only about the uses that overlap `range`.
    pub(crate) fn retain_overlapping(
        &mut self,
        range: ByteRange,
        mut keep: impl FnMut(&mut StreamUse<W>) -> bool,
    ) {
        let mut keep = |entry: &mut StreamUse<W>| !entry.range.overlaps(range) || keep(entry);
        self.scanned.retain_mut(&mut keep);
        let Some(sorted) = &mut self.sorted else { return };
        let mut removed = Vec::new();
        for order in (0..u64::BITS).filter(|order| sorted.orders & (1 << order) != 0) {
            let longest = u64::MAX >> (u64::BITS - 1 - order);
            let first = Key { order, start: range.start.saturating_sub(longest), serial: 0 };
            let end = Key { order, start: range.end, serial: 0 };
            for (key, entry) in sorted.uses.range_mut(first..end) {
                if !keep(entry) {
                    removed.push(*key);
                }
            }
        }
        for key in removed {
            sorted.uses.remove(&key);
        }
    }
}
