//! What makes a device-wide wait dangerous.
//!
//! Some driver calls wait for all work on the device, and stall every other thread's launches
//! meanwhile: frees outside a pool, loading and unloading code, setting a limit, and now and then
//! making a stream. If that work waits for the host, such a call can deadlock. So work of that kind
//! raises a [`SyncBlocker`], and such a call takes a [`SyncPermit`].
//!
//! Invariant: a permit and a blocker within its scope never exist at the same time.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::capture;
use crate::device::RelaxedCaptureMode;
use crate::error::{Error, ErrorKind, Result};
use crate::process::{self, lock};
use crate::stream::{GateState, Position};
use crate::sync;
use crate::wait::Backoff;

/// How long a new blocker yields to a thread that waits for a permit. Without this, a busy server
/// would never be free of blockers.
const YIELD_TO_PERMIT: Duration = Duration::from_millis(50);
/// How long a new gate yields to [`without_captures`], whose wait it might join. Whoever is to open
/// the gate may want to capture first.
const YIELD_TO_DEVICE_WAIT: Duration = Duration::from_millis(500);
/// How long a call that cannot be put off waits for blockers that may never go.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) enum Kind {
    /// Closed until its `Gate` or `SendGate` is dropped.
    Gate(GateState),
    Capture,
    /// Work that may wait for the host or a peer: a signal wait, a kernel that takes a signal, a
    /// callback, or a waiting loan.
    Wait,
    /// A call is using the room that the stream reserve has made, which no other may take.
    Reserve,
}

/// Which blockers matter to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// All in the process, since freeing pinned memory waits for every device.
    Frees,
    /// Those on one device, but not captures, which such a call leaves intact.
    Device(usize),
    /// The gates on one device. Whoever is to open one may first need to raise another blocker,
    /// or share a thread with a task that does.
    Gates(usize),
    GatesAndCaptures(usize),
}

impl Scope {
    fn includes(self, ordinal: usize, kind: &Kind) -> bool {
        match self {
            Self::Frees => true,
            Self::Device(on) => on == ordinal && !matches!(kind, Kind::Capture),
            Self::Gates(on) => on == ordinal && matches!(kind, Kind::Gate(_)),
            Self::GatesAndCaptures(on) => {
                on == ordinal && matches!(kind, Kind::Gate(_) | Kind::Capture)
            }
        }
    }
}

/// Names one blocker.
#[derive(Clone)]
enum Outlasting {
    /// A key of `State::open`.
    Open(u64),
    Queued(Position),
}

struct State {
    /// Each [`SyncBlocker`] by its serial number, with its device.
    open: FxHashMap<u64, (usize, Kind)>,
    serial: u64,
    /// The end of each stream's last [`Kind::Wait`], by the timeline's id.
    queued_waits: FxHashMap<u64, Position>,
    prune_at: usize,
    /// The blockers that a call has waited for in vain, with their devices. Some may have gone since.
    outlasting: Vec<(usize, Outlasting)>,
    permits: Vec<Scope>,
    /// The permits that threads are waiting for.
    wanted: Vec<Scope>,
    /// The device of each [`without_captures`] in progress.
    excluding_captures: Vec<usize>,
}

static STATE: Mutex<State> = Mutex::new(State {
    open: FxHashMap::with_hasher(FxBuildHasher),
    serial: 0,
    queued_waits: FxHashMap::with_hasher(FxBuildHasher),
    prune_at: 0,
    outlasting: Vec::new(),
    permits: Vec::new(),
    wanted: Vec::new(),
    excluding_captures: Vec::new(),
});
/// An entry has left one of the last three lists of [`State`].
static CHANGED: Condvar = Condvar::new();

fn wait_while(
    state: MutexGuard<'static, State>,
    at_most: Duration,
    condition: impl FnMut(&mut State) -> bool,
) -> MutexGuard<'static, State> {
    CHANGED.wait_timeout_while(state, at_most, condition).unwrap_or_else(PoisonError::into_inner).0
}

fn remove_one<T: PartialEq>(list: impl FnOnce(&mut State) -> &mut Vec<T>, value: &T) {
    let mut state = lock(&STATE);
    let list = list(&mut state);
    if let Some(at) = list.iter().position(|entry| entry == value) {
        list.swap_remove(at);
    }
    CHANGED.notify_all();
}

impl State {
    /// The closed gates of one device, or of all.
    fn gates(&self, ordinal: Option<usize>) -> impl Iterator<Item = &GateState> {
        self.open.values().filter_map(move |(on, kind)| match kind {
            Kind::Gate(gate) if ordinal.is_none_or(|ordinal| ordinal == *on) => Some(gate),
            _ => None,
        })
    }

    fn check_gates(&self, ordinal: usize, call: &'static str) -> Result<()> {
        self.gates(Some(ordinal)).try_for_each(|gate| gate.check(call))
    }

    fn check_captures(&self, ordinal: usize, call: &'static str) -> Result<()> {
        if self.open.values().any(|(on, kind)| *on == ordinal && matches!(kind, Kind::Capture)) {
            let why = "this waits for the whole device, which would break an open capture; call it after the capture";
            return Err(capture::error(call, why));
        }
        Ok(())
    }

    /// Whether a `SendGate` that this thread made by `serial` is still closed, and no other thread's
    /// `Gate` is.
    fn is_held_by_send_gate(&self, ordinal: usize, serial: u64) -> bool {
        let is_ours = |kind: &Kind| matches!(kind, Kind::Gate(gate) if gate.is_from_this_thread());
        self.open
            .iter()
            .any(|(made, (on, kind))| *made <= serial && *on == ordinal && is_ours(kind))
            && !self.gates(Some(ordinal)).any(GateState::is_another_threads)
    }

    /// Every blocker within `Scope::Device`, as far as the host knows.
    fn blockers(&self, ordinal: usize) -> Vec<Outlasting> {
        let open =
            self.open.iter().filter(|(_, (on, kind))| Scope::Device(ordinal).includes(*on, kind));
        let open = open.map(|(serial, _)| Outlasting::Open(*serial));
        let queued = self.queued_waits.values().filter(|end| end.timeline.ordinal() == ordinal);
        open.chain(queued.cloned().map(Outlasting::Queued)).collect()
    }

    fn excludes(&self, ordinal: usize, kind: &Kind) -> bool {
        self.permits.iter().any(|scope| scope.includes(ordinal, kind))
            || matches!(kind, Kind::Capture) && self.excluding_captures.contains(&ordinal)
    }

    fn add(&mut self, ordinal: usize, kind: Kind) -> SyncBlocker {
        self.serial += 1;
        self.open.insert(self.serial, (ordinal, kind));
        SyncBlocker(self.serial)
    }
}

/// Keeps calls that wait for the whole device away, until it is dropped.
#[derive(Debug)]
pub(crate) struct SyncBlocker(u64);

impl SyncBlocker {
    /// Waits for such calls in progress to end.
    pub(crate) fn raise(ordinal: usize, call: &'static str, kind: Kind) -> Result<Self> {
        process::check(call)?;
        sync::assert_unlocked();
        let mut state = lock(&STATE);
        let is_wanted =
            |state: &mut State| state.wanted.iter().any(|it| it.includes(ordinal, &kind));
        if is_wanted(&mut state) && !state.gates(None).any(GateState::is_from_this_thread) {
            state = wait_while(state, YIELD_TO_PERMIT, is_wanted);
        }
        if matches!(kind, Kind::Gate(_)) {
            let is_waiting = |state: &mut State| state.excluding_captures.contains(&ordinal);
            state = wait_while(state, YIELD_TO_DEVICE_WAIT, is_waiting);
        }
        while state.excludes(ordinal, &kind) {
            state.check_gates(ordinal, call)?;
            state = wait_while(state, PATIENCE, |state| state.excludes(ordinal, &kind));
            if state.excludes(ordinal, &kind)
                && state.gates(Some(ordinal)).any(GateState::is_from_this_thread)
            {
                let why = "another thread waits for the whole device, behind a gate that this thread closed; open it first";
                return Err(Error::new(ErrorKind::WouldDeadlock, call, why));
            }
        }
        Ok(state.add(ordinal, kind))
    }

    /// Like [`Self::raise`], but never waits.
    pub(crate) fn try_raise(ordinal: usize, kind: Kind) -> Option<Self> {
        let mut state = lock(&STATE);
        (!state.excludes(ordinal, &kind)).then(|| state.add(ordinal, kind))
    }

    /// Leaves the blocker standing until the device reaches `end`.
    pub(crate) fn until(self, end: Position) {
        let mut state = lock(&STATE);
        if state.queued_waits.len() >= state.prune_at {
            state.queued_waits.retain(|_, end| !end.is_known_reached());
            state.prune_at = state.queued_waits.len() * 2 + 16;
        }
        let stamp = end.stamp;
        let last = state.queued_waits.entry(end.timeline.id()).or_insert(end);
        last.stamp = last.stamp.max(stamp);
    }
}

impl Drop for SyncBlocker {
    fn drop(&mut self) {
        if !process::forked() {
            lock(&STATE).open.remove(&self.0);
        }
    }
}

/// Forgets the queued waits that `matters` picks and the device has passed. If none is left, it
/// returns with the lock held.
fn lock_without_waits(matters: impl Fn(usize) -> bool) -> Option<MutexGuard<'static, State>> {
    let mut state = lock(&STATE);
    loop {
        let waits = state.queued_waits.values();
        let Some(end) = waits.into_iter().find(|end| matters(end.timeline.ordinal())).cloned()
        else {
            return Some(state);
        };
        drop(state);
        if !end.is_reached() {
            return None;
        }
        state = lock(&STATE);
        let id = end.timeline.id();
        if state.queued_waits.get(&id).is_some_and(Position::is_known_reached) {
            state.queued_waits.remove(&id);
        }
    }
}

fn lock_if_clear(scope: Scope) -> Option<MutexGuard<'static, State>> {
    lock_without_waits(|ordinal| scope.includes(ordinal, &Kind::Wait))
        .filter(|state| !state.open.values().any(|(ordinal, kind)| scope.includes(*ordinal, kind)))
}

/// Whether there is no blocker within `scope`, at this moment.
pub(crate) fn is_clear(scope: Scope) -> bool {
    lock_if_clear(scope).is_some()
}

/// Whether a gate that this thread made is closed, on any device.
pub(crate) fn has_closed_gate() -> bool {
    lock(&STATE).gates(None).any(GateState::is_from_this_thread)
}

/// Whether this thread's own gate or capture makes it pointless to wait for a permit.
pub(super) fn is_blocked_by_this_thread() -> bool {
    capture::is_open() || has_closed_gate()
}

/// Gives queued waits and callbacks time to pass, on one device or all. They may never do so.
pub(super) fn await_queued_waits(ordinal: Option<usize>, patience: Duration) {
    let backoff = Backoff::new();
    while lock_without_waits(|on| ordinal.is_none_or(|ordinal| ordinal == on)).is_none()
        && backoff.elapsed() < patience
    {
        backoff.pause();
    }
}

/// Keeps blockers out while it lives, so that a device-wide wait is sure to end.
pub(crate) struct SyncPermit(Scope);

impl SyncPermit {
    pub(crate) fn try_new(scope: Scope) -> Option<Self> {
        sync::assert_unlocked();
        lock_if_clear(scope)?.permits.push(scope);
        Some(Self(scope))
    }

    /// Waits for the blockers to go, and holds new ones back a little.
    pub(crate) fn wait_for(scope: Scope, patience: Duration) -> Option<Self> {
        lock(&STATE).wanted.push(scope);
        let backoff = Backoff::new();
        let mut permit = Self::try_new(scope);
        while permit.is_none() && backoff.elapsed() < patience {
            backoff.pause();
            permit = Self::try_new(scope);
        }
        remove_one(|state| &mut state.wanted, &scope);
        permit
    }
}

impl Drop for SyncPermit {
    fn drop(&mut self) {
        remove_one(|state| &mut state.permits, &self.0);
    }
}

impl Outlasting {
    fn stands(&self) -> bool {
        match self {
            Self::Open(serial) => lock(&STATE).open.contains_key(serial),
            Self::Queued(end) => !end.is_reached(),
        }
    }
}

/// Waits for a permit for all of a device, but not for a blocker that has outlasted such a wait before.
fn await_permit_once(ordinal: usize) -> Option<SyncPermit> {
    let scope = Scope::Device(ordinal);
    let mut state = lock(&STATE);
    let known = Vec::from_iter(state.outlasting.iter().filter(|(on, _)| *on == ordinal).cloned());
    let at_start = state.blockers(ordinal);
    drop(state);
    if known.iter().any(|(_, blocker)| blocker.stands()) {
        return SyncPermit::try_new(scope);
    }
    let permit = SyncPermit::wait_for(scope, PATIENCE);
    let still_standing = Vec::from_iter(at_start.into_iter().filter(Outlasting::stands));
    state = lock(&STATE);
    state.outlasting.retain(|(on, _)| *on != ordinal);
    state.outlasting.extend(still_standing.into_iter().map(|blocker| (ordinal, blocker)));
    permit
}

/// Makes a call that may wait for a device's work while it stalls other threads' launches.
///
/// It first waits, outside the driver, until no work waits for the host. A signal wait, or a
/// `SendGate` that this thread made, may be this thread's to end, and the driver does not always
/// block. So after [`PATIENCE`] the call is made despite those, and later calls do not wait for them.
pub(crate) fn with_device_stalled<T>(
    ordinal: usize,
    call: &'static str,
    stalling_call: impl FnOnce() -> Result<T>,
) -> Result<T> {
    process::check(call)?;
    lock(&STATE).check_gates(ordinal, call)?;
    let _permit = loop {
        let serial = lock(&STATE).serial;
        let permit = await_permit_once(ordinal)
            .or_else(|| SyncPermit::wait_for(Scope::Gates(ordinal), YIELD_TO_PERMIT));
        if permit.is_some() || lock(&STATE).is_held_by_send_gate(ordinal, serial) {
            break permit;
        }
    };
    let _relaxed = RelaxedCaptureMode::enter();
    stalling_call()
}

/// Fails while a gate that only this thread can open is closed on the device.
pub(crate) fn check_own_gates(ordinal: usize, call: &'static str) -> Result<()> {
    lock(&STATE).check_gates(ordinal, call)
}

/// Fails if waiting for all of a device's work would deadlock, or break a capture of ours.
pub(crate) fn check_device_wait(ordinal: usize, call: &'static str) -> Result<()> {
    process::check(call)?;
    let state = lock(&STATE);
    state.check_gates(ordinal, call).and_then(|()| state.check_captures(ordinal, call))
}

/// Makes a call that waits for a device's work, after [`check_device_wait`]. No capture of ours
/// starts meanwhile.
///
/// It first waits for closed gates, since the thread that is to open one may want to capture first.
pub(crate) fn without_captures<T>(
    ordinal: usize,
    call: &'static str,
    waiting_call: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let permit = SyncPermit::wait_for(Scope::GatesAndCaptures(ordinal), PATIENCE);
    let mut state = lock(&STATE);
    state.check_captures(ordinal, call)?;
    state.excluding_captures.push(ordinal);
    drop(state);
    drop(permit);
    let result = waiting_call();
    remove_one(|state| &mut state.excluding_captures, &ordinal);
    result
}
