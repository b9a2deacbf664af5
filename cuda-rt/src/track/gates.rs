//! Which closed gates stand before a piece of work, so that a deadlock is an error.
//!
//! A stream is *behind* a gate if the gate is on it, or if it waits for an event that is. Streams
//! also share a few hardware queues, in a way that CUDA does not document. So once a thread's gates
//! hold as many streams as there are queues, all other work of that thread counts as behind them too.
//!
//! Limits: a stream that waits for a signal is not known to be behind the gate of the signal's writer. And
//! a wait is checked when it begins, so it misses a gate that another thread's work brings in just then.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{Stamp, Timeline, room};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::{Mutex, Rank};
use crate::base::thread::{OWN_GATES, this_thread};
use crate::driver::settings::{MAX_CONNECTIONS, SCALE_LAUNCH_QUEUES, SETTINGS};

/// Every closed gate, by its serial number.
static CLOSED: Mutex<FxHashMap<u64, GateState>> =
    Mutex::new(Rank::Leaf, FxHashMap::with_hasher(FxBuildHasher));

/// Whether a gate is closed, and who can open it. A clone is the same gate.
#[derive(Clone, Debug)]
pub(crate) struct GateState(Arc<SharedGate>);

#[derive(Debug)]
struct SharedGate {
    serial: u64,
    /// The device of the stream that the gate is on.
    ordinal: usize,
    /// The [`device_bit`] of each device that has a stream behind the gate.
    held_devices: AtomicU64,
    /// The thread that closed the gate.
    maker: u64,
    is_closed: AtomicBool,
    /// The gate is a `SendGate`, which any thread may open.
    is_send: AtomicBool,
    /// The ids of the streams that are behind the gate.
    streams: Mutex<FxHashSet<u64>>,
}

/// Beyond 64 devices some share a bit, which errs towards a refusal.
fn device_bit(ordinal: usize) -> u64 {
    1 << (ordinal % 64)
}

impl GateState {
    /// A closed gate that only this thread can open.
    pub(crate) fn new(ordinal: usize) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let gate = Self(Arc::new(SharedGate {
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            ordinal,
            held_devices: AtomicU64::new(device_bit(ordinal)),
            maker: this_thread(),
            is_closed: AtomicBool::new(true),
            is_send: AtomicBool::new(false),
            streams: Mutex::new(Rank::Leaf, FxHashSet::default()),
        }));
        CLOSED.lock().insert(gate.0.serial, gate.clone());
        OWN_GATES.set(OWN_GATES.get() + 1);
        gate
    }

    pub(crate) fn let_any_thread_open(&self) {
        if self.is_own() {
            OWN_GATES.set(OWN_GATES.get() - 1);
        }
        self.0.is_send.store(true, Relaxed);
    }

    pub(crate) fn open(&self) {
        self.let_any_thread_open();
        self.0.is_closed.store(false, Relaxed);
        CLOSED.lock().remove(&self.0.serial);
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed.load(Relaxed)
    }

    fn holds_work_on(&self, ordinal: usize) -> bool {
        self.0.held_devices.load(Relaxed) & device_bit(ordinal) != 0
    }

    /// Whether the gate is closed, and only its maker can open it.
    pub(crate) fn is_bound_to_a_thread(&self) -> bool {
        self.is_closed() && !self.0.is_send.load(Relaxed)
    }

    /// Whether this thread closed the gate. As a `SendGate`, it may belong to a task that waits for this thread.
    pub(super) fn is_from_this_thread(&self) -> bool {
        self.0.maker == this_thread()
    }

    /// Whether the gate is closed, and only this thread can open it.
    pub(super) fn is_own(&self) -> bool {
        self.is_bound_to_a_thread() && self.is_from_this_thread()
    }

    /// Whether the gate is closed, and any thread can open it.
    pub(crate) fn is_any_threads(&self) -> bool {
        self.is_closed() && !self.is_bound_to_a_thread()
    }

    /// Whether the gate is closed, and only another thread can open it.
    pub(crate) fn is_another_threads(&self) -> bool {
        self.is_bound_to_a_thread() && !self.is_from_this_thread()
    }
}

/// Whether `test` holds for a closed gate that holds work on one device, or on any.
pub(super) fn any_closed(ordinal: Option<usize>, test: fn(&GateState) -> bool) -> bool {
    let is_on_device = |gate: &GateState| ordinal.is_none_or(|ordinal| gate.holds_work_on(ordinal));
    CLOSED.lock().values().any(|gate| is_on_device(gate) && test(gate))
}

/// Fails while a gate that only this thread can open holds work on the device.
pub(super) fn check_device(ordinal: usize, call: &'static str) -> Result<()> {
    if OWN_GATES.get() > 0 && any_closed(Some(ordinal), GateState::is_own) {
        return Err(would_deadlock(call));
    }
    Ok(())
}

/// This thread's gates on a device, if they may hold all its hardware queues. Otherwise none.
fn gates_that_may_hold_all(ordinal: usize) -> Vec<GateState> {
    let is_own = |gate: &&GateState| gate.0.ordinal == ordinal && gate.is_own();
    let own = Vec::from_iter(CLOSED.lock().values().filter(is_own).cloned());
    let mut held_streams = FxHashSet::<u64>::default();
    for gate in &own {
        held_streams.extend(gate.0.streams.lock().iter().take(SETTINGS.connections));
    }
    if held_streams.len() >= SETTINGS.connections { own } else { Vec::new() }
}

fn would_deadlock(call: &'static str) -> Error {
    let why = "this would wait behind a gate that only this thread can open; open it first";
    Error::new(ErrorKind::WouldDeadlock, call, why)
}

#[derive(Clone, Debug)]
struct PendingGate {
    state: GateState,
    /// The stream's stamp when it came to be behind the gate.
    since: Stamp,
    /// The stream is behind the gate only if the two share a hardware queue.
    is_presumed: bool,
}

impl PendingGate {
    fn would_deadlock(&self, call: &'static str) -> Error {
        if !self.is_presumed {
            return would_deadlock(call);
        }
        would_deadlock(call).with_detail(format_args!(
            "its gates may hold every stream, since they hold as many as the device has hardware \
             queues ({MAX_CONNECTIONS} is {})",
            SETTINGS.connections
        ))
    }
}

/// The gates before a stream's tail or an event. There are nearly always none.
#[derive(Clone, Debug, Default)]
pub(crate) struct PendingGates(Vec<PendingGate>);

impl PendingGates {
    /// Puts a stream behind a gate, from the stamp `since` on.
    pub(super) fn add(&mut self, gate: &GateState, stream: &Timeline, since: Stamp) {
        self.insert(stream, PendingGate { state: gate.clone(), since, is_presumed: false });
    }

    /// Adds the gates of an event that the stream now waits for.
    pub(super) fn inherit(&mut self, of_event: &Self, stream: &Timeline, since: Stamp) {
        for gate in &of_event.0 {
            self.insert(stream, PendingGate { since, ..gate.clone() });
        }
    }

    /// Does nothing if the gate is open, or the stream is behind it already.
    fn insert(&mut self, stream: &Timeline, gate: PendingGate) {
        let shared = &gate.state.0;
        if gate.state.is_closed() && shared.streams.lock().insert(stream.id()) {
            shared.held_devices.fetch_or(device_bit(stream.ordinal()), Relaxed);
            self.0.push(gate);
        }
    }

    /// The gates that this thread's next work on a device is presumed to be behind.
    pub(super) fn presumed(ordinal: usize) -> Self {
        if OWN_GATES.get() == 0 {
            return Self::default();
        }
        let presume = |state| PendingGate { state, since: 0, is_presumed: true };
        Self(gates_that_may_hold_all(ordinal).into_iter().map(presume).collect())
    }

    /// The gates before an event that this thread records now, on a stream that has these. An event may
    /// share a gate's hardware queue even if all of the stream's work came before that gate.
    pub(super) fn for_new_event(&self, ordinal: usize) -> Self {
        let mut gates = self.clone();
        gates.0.extend(Self::presumed(ordinal).0);
        gates
    }

    pub(super) fn forget_open(&mut self) {
        self.0.retain(|gate| gate.state.is_closed());
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn any(&self, test: fn(&GateState) -> bool) -> bool {
        self.0.iter().any(|gate| test(&gate.state))
    }

    pub(crate) fn any_closed(&self) -> bool {
        self.any(GateState::is_closed)
    }

    /// Fails if this thread may not wait for the work.
    #[inline]
    pub(crate) fn check(&self, call: &'static str) -> Result<()> {
        match self.0.iter().find(|gate| gate.state.is_own()) {
            Some(gate) => Err(gate.would_deadlock(call)),
            None => Ok(()),
        }
    }

    /// Fails if work up to the stamp `end` is more than may stand behind a gate of this thread.
    pub(super) fn check_room(&self, call: &'static str, end: Stamp) -> Result<()> {
        for gate in self.0.iter().filter(|gate| gate.state.is_own()) {
            let most = room::behind_a_gate();
            let wanted = room::operations(end - gate.since);
            if wanted <= most {
                continue;
            }
            let mut why = format!("a gate has room for {most} operations, and this makes {wanted}");
            if SETTINGS.queue_scale < 1.0 {
                why += &format!("; {SCALE_LAUNCH_QUEUES} has made that room smaller");
            }
            return Err(gate.would_deadlock(call).with_detail(why));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_behind_an_opened_gate_takes_no_room_behind_the_next() {
        let full = room::stamps(room::behind_a_gate());
        let first = GateState::new(0);
        let second = GateState::new(0);
        let mut gates = PendingGates::default();
        let stream = Timeline::new(0, false);
        gates.add(&first, &stream, 0);
        gates.check_room("test", full).unwrap();
        gates.add(&second, &stream, full);
        assert!(gates.check_room("test", full + room::stamps(1)).is_err());
        first.open();
        gates.check_room("test", 2 * full + room::stamps(0)).unwrap();
        assert!(gates.check_room("test", 2 * full + room::stamps(1)).is_err());
        second.open();
        assert_eq!(OWN_GATES.get(), 0);
    }

    #[test]
    fn a_device_cannot_be_waited_for_once_its_stream_follows_another_devices_gate() {
        let gate = GateState::new(3);
        let mut of_event = PendingGates::default();
        of_event.add(&gate, &Timeline::new(3, false), 0);
        check_device(4, "test").unwrap();
        PendingGates::default().inherit(&of_event, &Timeline::new(4, false), 0);
        assert_eq!(check_device(4, "test").unwrap_err().kind(), ErrorKind::WouldDeadlock);
        check_device(5, "test").unwrap();
        gate.open();
        check_device(4, "test").unwrap();
    }

    #[test]
    fn other_streams_count_as_held_once_each_hardware_queue_may_be() {
        let gate = GateState::new(1);
        for _ in 0..SETTINGS.connections {
            assert!(PendingGates::presumed(1).is_empty());
            PendingGates::default().add(&gate, &Timeline::new(1, false), 0);
        }
        let error = PendingGates::presumed(1).check("test").unwrap_err();
        assert!(error.to_string().contains(MAX_CONNECTIONS), "{error}");
        assert!(PendingGates::presumed(2).is_empty());
        gate.let_any_thread_open();
        assert!(PendingGates::presumed(1).is_empty());
    }
}
