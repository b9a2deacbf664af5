//! Whether an instantiation will wait for the whole device. No FFI here.
//!
//! The driver keeps the kernel nodes of all executable graphs in one table. When that is full, it
//! waits for the device, stalling other threads' launches, and grows the table. It never shrinks.

use std::sync::Arc;

use crate::sync::{Mutex, Rank};

/// The table's first size, and the step by which it grows, as measured with driver 580.
const STEP: usize = 4096;

/// Bounds on the room that a graph takes in the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct NodeRoom {
    pub(super) least: usize,
    pub(super) most: usize,
}

#[derive(Debug)]
pub(crate) struct NodeTable(Mutex<State>);

#[derive(Debug)]
struct State {
    taken: NodeRoom,
    /// The table has this size at least, or has held as much before by the upper bounds.
    size: usize,
}

/// One graph's room, which is given back on drop.
pub(super) struct Reservation {
    table: Arc<NodeTable>,
    room: NodeRoom,
    /// With this graph, by the upper bounds.
    all_taken: usize,
    pub(super) may_grow_table: bool,
}

impl NodeTable {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, State { taken: NodeRoom::default(), size: STEP }))
    }

    pub(super) fn reserve(self: &Arc<Self>, most: usize) -> Reservation {
        let mut state = self.0.lock();
        state.taken.most += most;
        let (all_taken, room) = (state.taken.most, NodeRoom { least: 0, most });
        let may_grow_table = most > 0 && all_taken > state.size;
        Reservation { table: self.clone(), room, all_taken, may_grow_table }
    }
}

impl Reservation {
    /// Notes that the graph has been instantiated, and takes at least `least`.
    pub(super) fn confirm(&mut self, least: usize) {
        let mut state = self.table.0.lock();
        self.room.least = least;
        state.taken.least += least;
        state.size = state.size.max(state.taken.least.next_multiple_of(STEP)).max(self.all_taken);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let taken = &mut self.table.0.lock().taken;
        taken.least -= self.room.least;
        taken.most -= self.room.most;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_comes_where_it_was_measured() {
        let table = Arc::new(NodeTable::new());
        let instantiate = |count| {
            let mut graphs = Vec::new();
            for _ in 0..count {
                graphs.push(table.reserve(3001));
                graphs.last_mut().unwrap().confirm(3001);
            }
            Vec::from_iter(graphs.iter().map(|graph| u8::from(graph.may_grow_table)))
        };
        assert_eq!(instantiate(8), [0, 1, 1, 0, 1, 1, 1, 0]);
        assert_eq!(instantiate(9), [0, 0, 0, 0, 0, 0, 0, 0, 1]);
    }

    #[test]
    fn loose_bounds_do_not_leave_the_table_full_for_good() {
        let table = Arc::new(NodeTable::new());
        let mut kept = table.reserve(5000);
        kept.confirm(3000);
        table.reserve(2).confirm(2);
        assert!(!table.reserve(2).may_grow_table);
    }
}
