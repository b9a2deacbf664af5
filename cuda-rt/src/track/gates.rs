//! Which closed gates stand before a piece of work, so that a deadlock is an error.
//!
//! A stream is *behind* a gate if the gate is on it, or if it waits for an event that is. Streams
//! also share a few hardware queues, in a way that CUDA does not document. So once a thread's gates
//! hold as many streams as there are queues, all other work of that thread counts as behind them too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashSet;

use super::{Stamp, room};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::{Mutex, Rank};
use crate::base::thread::{OWN_GATES, this_thread};
use crate::driver::settings::{MAX_CONNECTIONS, SCALE_LAUNCH_QUEUES, SETTINGS};

/// Every closed gate, by its serial number.
static CLOSED: Mutex<BTreeMap<u64, GateState>> = Mutex::new(Rank::Leaf, BTreeMap::new());

/// Whether a gate is closed, and who can open it. A clone is the same gate.
#[derive(Clone, Debug)]
pub(crate) struct GateState(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    serial: u64,
    ordinal: usize,
    /// The thread that closed it.
    maker: u64,
    is_closed: AtomicBool,
    /// It is a `SendGate`, which any thread may open.
    is_send: AtomicBool,
    /// The ids of the streams that are behind it.
    streams: Mutex<FxHashSet<u64>>,
}

impl GateState {
    /// A closed gate that only this thread can open.
    pub(crate) fn new(ordinal: usize) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let gate = Self(Arc::new(Shared {
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            ordinal,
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

    /// Whether it is closed, and only its maker can open it.
    pub(crate) fn is_bound_to_a_thread(&self) -> bool {
        self.is_closed() && !self.0.is_send.load(Relaxed)
    }

    /// Whether this thread closed it. As a `SendGate`, it may belong to a task that waits for this thread.
    pub(super) fn is_from_this_thread(&self) -> bool {
        self.0.maker == this_thread()
    }

    /// Whether it is closed, and only this thread can open it.
    pub(super) fn is_own(&self) -> bool {
        self.is_bound_to_a_thread() && self.is_from_this_thread()
    }

    /// Whether it is closed, and only another thread can open it.
    pub(crate) fn is_another_threads(&self) -> bool {
        self.is_bound_to_a_thread() && !self.is_from_this_thread()
    }
}

/// Whether `test` holds for a closed gate of one device, or of any.
pub(super) fn any_closed(ordinal: Option<usize>, test: fn(&GateState) -> bool) -> bool {
    let is_on_device = |gate: &GateState| ordinal.is_none_or(|ordinal| ordinal == gate.0.ordinal);
    CLOSED.lock().values().any(|gate| is_on_device(gate) && test(gate))
}

/// Fails while a gate that only this thread can open is closed on the device.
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
    /// The stream is behind it only if the two share a hardware queue.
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
    /// Puts the stream with this id behind a gate, from the stamp `since` on.
    pub(super) fn add(&mut self, gate: &GateState, stream: u64, since: Stamp) {
        self.add_as(gate, stream, since, false);
    }

    fn add_as(&mut self, gate: &GateState, stream: u64, since: Stamp, is_presumed: bool) {
        if gate.is_closed() && gate.0.streams.lock().insert(stream) {
            self.0.push(PendingGate { state: gate.clone(), since, is_presumed });
        }
    }

    /// Adds the gates of an event that the stream now waits for.
    pub(super) fn inherit(&mut self, of_event: &Self, stream: u64, since: Stamp) {
        for gate in &of_event.0 {
            self.add_as(&gate.state, stream, since, gate.is_presumed);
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
        gates.add(&first, 1, 0);
        gates.check_room("test", full).unwrap();
        gates.add(&second, 1, full);
        assert!(gates.check_room("test", full + room::stamps(1)).is_err());
        first.open();
        gates.check_room("test", 2 * full + room::stamps(0)).unwrap();
        assert!(gates.check_room("test", 2 * full + room::stamps(1)).is_err());
        second.open();
        assert_eq!(OWN_GATES.get(), 0);
    }

    #[test]
    fn other_streams_count_as_held_once_each_hardware_queue_may_be() {
        let gate = GateState::new(1);
        for stream in 0..SETTINGS.connections as u64 {
            assert!(PendingGates::presumed(1).is_empty());
            PendingGates::default().add(&gate, stream, 0);
        }
        let error = PendingGates::presumed(1).check("test").unwrap_err();
        assert!(error.to_string().contains(MAX_CONNECTIONS), "{error}");
        assert!(PendingGates::presumed(2).is_empty());
        gate.let_any_thread_open();
        assert!(PendingGates::presumed(1).is_empty());
    }
}
