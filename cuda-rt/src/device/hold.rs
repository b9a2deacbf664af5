//! Which closed gates stand before a piece of work, so that a deadlock is an error.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Error, ErrorKind, Result};

/// The driver blocks once about 1,020 small operations wait in a stream (measured on an H200).
const ROOM_BEHIND_A_GATE: usize = 960;

const OPEN: u64 = 0;
const ANY_THREAD: u64 = 1;

fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(2);
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Relaxed));
    }
    ID.get()
}

/// The state of one gate: open, or closed along with who can open it.
#[derive(Clone, Debug)]
pub(crate) struct Hold(Arc<AtomicU64>);

impl Hold {
    /// A closed gate that only this thread can open.
    pub(crate) fn new() -> Self {
        Self(Arc::new(AtomicU64::new(this_thread())))
    }

    pub(crate) fn let_any_thread_open(&self) {
        self.0.store(ANY_THREAD, Relaxed);
    }

    pub(crate) fn open(&self) {
        self.0.store(OPEN, Relaxed);
    }

    fn is_closed(&self) -> bool {
        self.0.load(Relaxed) != OPEN
    }

    /// Fails if waiting behind this gate, on this thread, can never end.
    pub(super) fn check(&self, call: &'static str) -> Result<()> {
        if self.0.load(Relaxed) != this_thread() {
            return Ok(());
        }
        let why = "this would wait behind a gate that only this thread can open; open it first";
        Err(Error::new(ErrorKind::WouldDeadlock, call, why))
    }
}

/// The gates before some work, each with the entries of the driver's queue that wait behind it in
/// this stream. Nearly always none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Holds(Vec<(Hold, usize)>);

impl Holds {
    pub(crate) fn add(&mut self, hold: &Hold) {
        if hold.is_closed() && !self.0.iter().any(|(known, _)| Arc::ptr_eq(&known.0, &hold.0)) {
            self.0.push((hold.clone(), 0));
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(hold, _)| self.add(hold));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Counts `entries` behind each closed gate, unless they overfill the queue behind one that only
    /// this thread can open.
    #[cold]
    pub(crate) fn occupy(&mut self, call: &'static str, entries: usize) -> Result<()> {
        self.0.retain(|(hold, _)| hold.is_closed());
        let mut full = self.0.iter().filter(|(_, behind)| behind + entries > ROOM_BEHIND_A_GATE);
        full.try_for_each(|(hold, _)| hold.check(call)).map_err(|error| {
            error.with_detail("the stream's queue is full, and a graph would fit more")
        })?;
        self.0.iter_mut().for_each(|(_, behind)| *behind += entries);
        Ok(())
    }

    pub(crate) fn any_closed(&self) -> bool {
        self.0.iter().any(|(hold, _)| hold.is_closed())
    }

    /// Fails if this thread may not wait for the work.
    #[inline]
    pub(crate) fn check(&self, call: &'static str) -> Result<()> {
        self.0.iter().try_for_each(|(hold, _)| hold.check(call))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_behind_an_opened_gate_takes_no_room_behind_the_next() {
        let (mut holds, first, second) = (Holds::default(), Hold::new(), Hold::new());
        holds.add(&first);
        holds.occupy("test", ROOM_BEHIND_A_GATE).unwrap();
        holds.add(&second);
        assert!(holds.occupy("test", 1).is_err());
        first.open();
        holds.occupy("test", ROOM_BEHIND_A_GATE).unwrap();
        assert!(holds.occupy("test", 1).is_err());
    }
}
