//! Frees that are queued in the driver's pool.
//!
//! The driver gives their memory back to the device only after a *synchronising* call on work that
//! follows them. A query does not count. So each is followed by an event, which we synchronise with
//! once a query has shown that this will not block.

use rustc_hash::FxHashMap;

use crate::base::sync::{Mutex, Rank};
use crate::track::{Checkpoint, StreamGuard};

const CALL: &str = "MemoryPool";

pub(super) struct QueuedFrees(Mutex<State>);

#[derive(Default)]
struct State {
    /// The oldest and the newest of each stream, by its timeline's id.
    ends: FxHashMap<u64, [Checkpoint; 2]>,
    /// How many streams were left by the last [`QueuedFrees::observe`].
    left: usize,
}

impl QueuedFrees {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, State::default()))
    }

    /// Follows a free on this stream. If that fails, the memory goes back after a later wait.
    pub(super) fn add(&self, guard: &mut StreamGuard<'_>) {
        guard.stamp_tail();
        let Ok(mut end) = guard.checkpoint(CALL) else { return };
        let mut state = self.0.lock();
        let ends = state.ends.entry(guard.timeline().id());
        std::mem::swap(&mut ends.or_insert_with(|| [end.clone(), end.clone()])[1], &mut end);
        drop(state);
    }

    /// Whether so many streams are listed that it is time to [`Self::observe`].
    pub(super) fn is_crowded(&self) -> bool {
        let state = self.0.lock();
        state.ends.len() > state.left * 2 + 64
    }

    /// Lets the driver know of the frees that have run. No lock may be held.
    pub(super) fn observe(&self) {
        let all: Vec<_> = self.0.lock().ends.values().cloned().collect();
        let has_run = |end: &&Checkpoint| end.event.query(CALL).unwrap_or(true);
        for ends in &all {
            let Some(seen) = ends.iter().rfind(has_run) else { continue };
            // A fault is left for the user's next call to report.
            let _ = seen.wait(CALL);
            let (id, mut state) = (seen.position.timeline.id(), self.0.lock());
            let old = state.ends.remove(&id);
            if let Some([_, newest]) = &old
                && newest.position.stamp > seen.position.stamp
            {
                state.ends.insert(id, [newest.clone(), newest.clone()]);
            }
            drop(state);
        }
        let mut state = self.0.lock();
        state.left = state.ends.len();
    }
}
