//! The list of blockers and permits. No FFI here, so that loom can check it.
//!
//! Invariant: a permit and a blocker within its scope never exist at the same time.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::base::sync::{Mutex, MutexGuard, Rank};

/// What a blocker stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Gate,
    Capture,
    /// Work that may wait for the host or a peer: a signal wait, a kernel that takes a signal, a
    /// callback, or a waiting loan.
    Wait,
}

/// Which blockers matter to a call. The number is a device's ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// All in the process, since freeing pinned memory waits for every device.
    Frees,
    /// Gates and waits, but not captures, which a call that only loads code leaves intact.
    Device(usize),
    Gates(usize),
    Captures(usize),
    GatesAndCaptures(usize),
}

impl Scope {
    pub(crate) fn includes(self, ordinal: usize, kind: Kind) -> bool {
        match self {
            Self::Frees => true,
            Self::Device(device) => device == ordinal && kind != Kind::Capture,
            Self::Gates(device) => device == ordinal && kind == Kind::Gate,
            Self::Captures(device) => device == ordinal && kind == Kind::Capture,
            Self::GatesAndCaptures(device) => device == ordinal && kind != Kind::Wait,
        }
    }
}

/// The end of some [`Kind::Wait`] work that has been queued.
pub(crate) trait WaitEnd: Clone {
    fn stream_id(&self) -> u64;
    fn ordinal(&self) -> usize;
    fn stamp(&self) -> u64;
    /// Whether the host has seen the device get here.
    fn is_known_reached(&self) -> bool;
    /// Asks the device. No lock may be held.
    fn is_reached(&self) -> bool;
}

/// Names one blocker.
#[derive(Clone)]
pub(crate) enum BlockerId<E> {
    /// By its serial number.
    Raised(u64),
    Queued(E),
}

struct Raised {
    ordinal: usize,
    kind: Kind,
    thread: u64,
}

pub(crate) struct Table<E>(Mutex<Lists<E>>);

struct Lists<E> {
    /// The blockers that a thread still owns, by their serial numbers.
    raised: FxHashMap<u64, Raised>,
    last_serial: u64,
    /// Those that stand until the device has passed them: the last of each stream, by its id.
    /// `lock_if_none_queued` removes the first entry again and again, which is quadratic in a hash map.
    queued: BTreeMap<u64, E>,
    /// The length of `queued` at which passed entries are next removed.
    prune_at: usize,
    permits: Vec<Scope>,
}

impl<E: WaitEnd> Table<E> {
    pub(crate) fn new() -> Self {
        let lists = Lists {
            raised: FxHashMap::default(),
            last_serial: 0,
            queued: BTreeMap::new(),
            prune_at: 0,
            permits: Vec::new(),
        };
        Self(Mutex::new(Rank::Leaf, lists))
    }

    /// Adds a blocker and returns its serial number, unless a permit keeps it out.
    pub(crate) fn try_raise(&self, ordinal: usize, kind: Kind, thread: u64) -> Option<u64> {
        let mut lists = self.0.lock();
        if lists.permits.iter().any(|scope| scope.includes(ordinal, kind)) {
            return None;
        }
        lists.last_serial += 1;
        let serial = lists.last_serial;
        lists.raised.insert(serial, Raised { ordinal, kind, thread });
        Some(serial)
    }

    pub(crate) fn lower(&self, serial: u64) {
        self.0.lock().raised.remove(&serial);
    }

    /// Adds a blocker that stands until the device reaches `end`. The caller still owns one for the
    /// same work, so no permit can be in the way.
    pub(crate) fn add_queued(&self, end: E) {
        let mut lists = self.0.lock();
        if lists.queued.len() >= lists.prune_at {
            lists.queued.retain(|_, end| !end.is_known_reached());
            lists.prune_at = lists.queued.len() * 2 + 16;
        }
        if lists.queued.get(&end.stream_id()).is_none_or(|last| last.stamp() < end.stamp()) {
            lists.queued.insert(end.stream_id(), end);
        }
    }

    /// Locks the table, if the device has passed every queued blocker within `scope`.
    fn lock_if_none_queued(&self, scope: Scope) -> Option<MutexGuard<'_, Lists<E>>> {
        let is_in_scope = |end: &&E| scope.includes(end.ordinal(), Kind::Wait);
        let mut lists = self.0.lock();
        while let Some(end) = lists.queued.values().find(is_in_scope).cloned() {
            drop(lists);
            if !end.is_reached() {
                return None;
            }
            lists = self.0.lock();
            // The stream may have got a later wait meanwhile.
            if lists.queued.get(&end.stream_id()).is_some_and(E::is_known_reached) {
                lists.queued.remove(&end.stream_id());
            }
        }
        Some(lists)
    }

    fn lock_if_clear(&self, scope: Scope) -> Option<MutexGuard<'_, Lists<E>>> {
        let lists = self.lock_if_none_queued(scope)?;
        let is_blocked =
            lists.raised.values().any(|raised| scope.includes(raised.ordinal, raised.kind));
        if is_blocked { None } else { Some(lists) }
    }

    /// Whether there is no blocker within `scope`, at this moment.
    pub(crate) fn is_clear(&self, scope: Scope) -> bool {
        self.lock_if_clear(scope).is_some()
    }

    /// Like [`Self::is_clear`], for queued blockers only.
    pub(crate) fn has_none_queued(&self, scope: Scope) -> bool {
        self.lock_if_none_queued(scope).is_some()
    }

    /// Adds a permit, unless there is a blocker within its scope.
    pub(crate) fn try_permit(&self, scope: Scope) -> bool {
        let Some(mut lists) = self.lock_if_clear(scope) else { return false };
        lists.permits.push(scope);
        true
    }

    pub(crate) fn end_permit(&self, scope: Scope) {
        let permits = &mut self.0.lock().permits;
        if let Some(index) = permits.iter().position(|permit| *permit == scope) {
            permits.swap_remove(index);
        }
    }

    pub(crate) fn has_permit(&self, scope: Scope) -> bool {
        self.0.lock().permits.contains(&scope)
    }

    /// Whether `thread` owns a blocker within `scope`.
    pub(crate) fn is_blocked_by(&self, thread: u64, scope: Scope) -> bool {
        let is_match = |raised: &Raised| {
            raised.thread == thread && scope.includes(raised.ordinal, raised.kind)
        };
        self.0.lock().raised.values().any(is_match)
    }

    /// The blockers within `scope`, as far as the host knows.
    pub(crate) fn blockers(&self, scope: Scope) -> Vec<BlockerId<E>> {
        let lists = self.0.lock();
        let mut blockers = Vec::new();
        for (&serial, raised) in &lists.raised {
            if scope.includes(raised.ordinal, raised.kind) {
                blockers.push(BlockerId::Raised(serial));
            }
        }
        for end in lists.queued.values() {
            if scope.includes(end.ordinal(), Kind::Wait) {
                blockers.push(BlockerId::Queued(end.clone()));
            }
        }
        blockers
    }

    pub(crate) fn still_stands(&self, blocker: &BlockerId<E>) -> bool {
        match blocker {
            BlockerId::Raised(serial) => self.0.lock().raised.contains_key(serial),
            BlockerId::Queued(end) => !end.is_reached(),
        }
    }
}
