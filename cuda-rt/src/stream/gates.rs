//! Which closed gates stand before a piece of work, so that a deadlock is an error.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::QueueLoad;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::Backoff;

const OPEN: u64 = 0;
const ANY_THREAD: u64 = 1;
/// Like [`ANY_THREAD`], and it has stayed closed for [`SEND_GATE_PATIENCE`] with a full queue.
const OVERRUN: u64 = 2;

/// How long work waits for a `SendGate` behind which the queue seems full. Then it goes to the
/// driver, since our count errs on the high side, and this thread may be the one to open the gate.
const SEND_GATE_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(OVERRUN + 1);
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Relaxed));
    }
    ID.get()
}

/// The state of one gate: open, or closed along with who can open it.
#[derive(Clone, Debug)]
pub(crate) struct GateState {
    opener: Arc<AtomicU64>,
    /// The thread that closed it.
    maker: u64,
}

impl GateState {
    /// A closed gate that only this thread can open.
    pub(crate) fn new() -> Self {
        Self { opener: Arc::new(AtomicU64::new(this_thread())), maker: this_thread() }
    }

    pub(crate) fn let_any_thread_open(&self) {
        self.opener.store(ANY_THREAD, Relaxed);
    }

    pub(crate) fn open(&self) {
        self.opener.store(OPEN, Relaxed);
    }

    fn is_closed(&self) -> bool {
        self.opener.load(Relaxed) != OPEN
    }

    /// Closed, and only this thread can open it.
    pub(crate) fn is_this_threads(&self) -> bool {
        self.opener.load(Relaxed) == this_thread()
    }

    /// Closed by this thread. As a `SendGate`, it may belong to a task that waits for its turn here.
    pub(crate) fn is_from_this_thread(&self) -> bool {
        self.is_closed() && self.maker == this_thread()
    }

    /// Closed, and only another thread can open it.
    pub(crate) fn is_another_threads(&self) -> bool {
        ![OPEN, ANY_THREAD, OVERRUN, this_thread()].contains(&self.opener.load(Relaxed))
    }

    fn is_worth_waiting_for(&self) -> bool {
        self.is_another_threads() || self.opener.load(Relaxed) == ANY_THREAD
    }

    /// Waits for a gate that [`PendingGates::admit`] has returned. No lock may be held.
    pub(crate) fn await_opening(&self) {
        let backoff = Backoff::new();
        while self.is_worth_waiting_for() {
            if backoff.elapsed() > SEND_GATE_PATIENCE {
                let _ = self.opener.compare_exchange(ANY_THREAD, OVERRUN, Relaxed, Relaxed);
            }
            backoff.pause();
        }
    }

    /// Fails if waiting behind this gate, on this thread, can never end.
    pub(crate) fn check(&self, call: &'static str) -> Result<()> {
        if !self.is_this_threads() {
            return Ok(());
        }
        let why = "this would wait behind a gate that only this thread can open; open it first";
        Err(Error::new(ErrorKind::WouldDeadlock, call, why))
    }
}

#[derive(Clone, Debug)]
struct PendingGate {
    state: GateState,
    /// What this stream has queued behind it.
    queued: QueueLoad,
}

/// The gates before a stream's tail or an event, its own and other streams'. Nearly always none.
#[derive(Clone, Debug, Default)]
pub(crate) struct PendingGates(Vec<PendingGate>);

impl PendingGates {
    pub(super) fn add(&mut self, gate: &GateState) {
        if gate.is_closed()
            && !self.0.iter().any(|known| Arc::ptr_eq(&known.state.opener, &gate.opener))
        {
            let state = gate.clone();
            self.0.push(PendingGate { state, queued: QueueLoad::NONE });
        }
    }

    /// Adds the gates of an event that the stream now waits for.
    pub(super) fn inherit(&mut self, other: &Self) {
        other.0.iter().for_each(|gate| self.add(&gate.state));
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Counts `load` behind each closed gate, unless the driver would block until one opens.
    ///
    /// That is an error for a gate of this thread. Any other is returned, to be waited for outside
    /// the driver, where a blocked call would stall every use of this stream's events.
    pub(super) fn admit(
        &mut self,
        call: &'static str,
        load: QueueLoad,
    ) -> Result<Option<GateState>> {
        self.0.retain(|gate| gate.state.is_closed());
        self.check_room(call, load)?;
        let mut full = self.0.iter().filter(|gate| !load.fits_after(gate.queued));
        if let Some(gate) = full.find(|gate| gate.state.is_worth_waiting_for()) {
            return Ok(Some(gate.state.clone()));
        }
        self.0.iter_mut().for_each(|gate| gate.queued = gate.queued + load);
        Ok(None)
    }

    /// Fails if `load` does not fit behind a gate of this thread.
    pub(crate) fn check_room(&self, call: &'static str, load: QueueLoad) -> Result<()> {
        let mut full = self.0.iter().filter(|gate| !load.fits_after(gate.queued));
        full.try_for_each(|gate| gate.state.check(call)).map_err(|error| {
            error.with_detail(match load.fits_after(QueueLoad::NONE) {
                true => "the stream's queue is full",
                false => "the stream's queue is full with this call alone",
            })
        })
    }

    pub(crate) fn any_closed(&self) -> bool {
        self.0.iter().any(|gate| gate.state.is_closed())
    }

    /// Fails if this thread may not wait for the work.
    #[inline]
    pub(crate) fn check(&self, call: &'static str) -> Result<()> {
        self.0.iter().try_for_each(|gate| gate.state.check(call))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: QueueLoad = QueueLoad::entries(QueueLoad::CAPACITY.entries);

    #[test]
    fn work_behind_an_opened_gate_takes_no_room_behind_the_next() {
        let (mut gates, first, second) =
            (PendingGates::default(), GateState::new(), GateState::new());
        gates.add(&first);
        gates.admit("test", FULL).unwrap();
        gates.add(&second);
        assert!(gates.admit("test", QueueLoad::ONE).is_err());
        first.open();
        gates.admit("test", FULL).unwrap();
        assert!(gates.admit("test", QueueLoad::ONE).is_err());
        gates.admit("test", QueueLoad::NONE).unwrap();
    }

    #[test]
    fn another_threads_gate_is_waited_for_and_a_send_gate_for_a_while() {
        let mut gates = PendingGates::default();
        let gate = std::thread::spawn(GateState::new).join().unwrap();
        gates.add(&gate);
        assert!(gates.admit("test", FULL).unwrap().is_none());
        assert!(gates.admit("test", QueueLoad::ONE).unwrap().is_some());
        gate.let_any_thread_open();
        gates.admit("test", QueueLoad::ONE).unwrap().unwrap().await_opening();
        assert!(gates.admit("test", QueueLoad::ONE).unwrap().is_none());
    }
}
