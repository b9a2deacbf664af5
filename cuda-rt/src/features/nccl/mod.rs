//! Collectives between GPUs and machines, with NCCL.
//!
//! ```no_run
#![doc = include_str!("../../../examples/all_reduce.rs")]
//! ```
//!
//! Each rank is a process or a thread with a GPU of its own. It needs NCCL 2.27 or later.
//!
//! All ranks make the same calls in the same order, with the same types and lengths. Nothing can check
//! that. Ranks that disagree get wrong data or a time-out, but none touches memory beyond its own
//! buffers. For that, this feature sets `NCCL_GRAPH_REGISTER=0` when the program starts. If you set that
//! variable to 1 yourself, captured operations may be faster, and you answer for the ranks' lengths.
//!
//! # When a peer is lost
//! A communicator *fails* when NCCL reports an error, or when the device has been in one collective for
//! longer than the time limit. This rank's own work before the collective does not count. Within a
//! further 2 s all its unfinished collectives are aborted, and leave wrong data. Another communicator
//! that has queued work on that data fails too, so that its peers do not get the data.
//!
//! These then fail on every thread, usually with [`PeerLost`](crate::ErrorKind::PeerLost):
//!
//! | What | Until |
//! |---|---|
//! | The communicator's calls, and replays of its graphs | For ever |
//! | Any read of what those collectives wrote, or of what was computed from that: a download, a mapping, or new work. A kernel or a replay counts as reading all that it writes | A fill, an upload, a copy or a collective has overwritten the bytes |
//! | An event or a span that follows such work on its stream, and its future | For ever |
//! | A wait for such a stream or for the device, and a new event on such a stream | The communicator is dropped, and either this thread has had the error or the program has gone on to new work there |
//!
//! All other buffers and streams go on working. To recover, drop the communicator and the graphs that ran
//! on the lost data, and overwrite or drop the spoiled buffers.

mod beacon;
mod op;
mod setup;
mod status;
mod watchdog;

use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use beacon::Beacon;
use cuda_sys::driver::CUstream;
use cuda_sys::nccl::{self as sys, ncclComm_t, ncclResult_t, ncclUniqueId};
pub use op::{Element, Op, Reduce};
use rustc_hash::FxHashSet;
use status::Progress;
use watchdog::Watched;

use crate::base::error::{Error, Result};
use crate::base::process::{self, Raw, lock};
use crate::base::time;
use crate::device::{Device, Resource, Use};
use crate::features::library;
use crate::interop::Loans;
use crate::memory::Loan;
use crate::stream::{Effect, Operation, Stream, capture, overlap};
use crate::track::blocker::{Blocker, Kind, Permit, Scope};
use crate::track::room::HOST_OPERATIONS;
use crate::track::{Access, ends_of_own_work};

/// A group is taken to launch a kernel for each operation, and at most so many.
const MOST_KERNELS: usize = 32;

/// Where the ranks of one communicator meet. One rank makes it, and sends its bytes to the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "ncclUniqueId")]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    /// Loads NCCL, and has this process listen for the ranks. It serves for one communicator.
    ///
    /// # Errors
    /// [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) without libnccl, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) before NCCL 2.27. If NCCL finds no network to
    /// listen on, [`Error::log`] says why.
    #[doc(alias = "ncclGetUniqueId")]
    pub fn new() -> Result<Self> {
        const CALL: &str = "UniqueId::new";
        process::check(CALL)?;
        setup::check_version(CALL)?;
        let mut id = ncclUniqueId::default();
        // SAFETY: `id` is writable.
        status::call("ncclGetUniqueId", || unsafe { sys::ncclGetUniqueId(&mut id) })?;
        Ok(Self(bytemuck::cast(id.internal)))
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// What to send to the other ranks. It holds the address that they connect to.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").finish_non_exhaustive()
    }
}

/// One rank's end of a set of GPUs that exchange data.
///
/// It works from any thread and on any stream of its device, and its operations take turns. It may be
/// dropped while they are queued or in a graph, and is then closed after the last. Closing waits for
/// NCCL for at most 2 s, and then goes on in the background.
///
/// ```no_run
/// # use cuda_rt::{nccl::*, *};
/// # fn demo(stream: &Stream, id: UniqueId, rank: usize) -> Result<()> {
/// let timeout = std::time::Duration::from_secs(60);
/// let world = Communicator::new(stream.device(), id, rank, 8, timeout)?;
/// let (own, mut all) = (stream.upload(&[rank as u32])?, stream.alloc(8)?);
/// world.run(stream, [Op::all_gather(&mut all, &own)])?;
/// assert_eq!(stream.download(&all)?, [0, 1, 2, 3, 4, 5, 6, 7]);
/// # Ok(()) }
/// ```
#[doc(alias = "ncclComm_t", alias = "Comm")]
pub struct Communicator {
    watched: Arc<Watched>,
    resource: Arc<Resource>,
    /// Held while one collective and its beacon's writes are queued.
    turn: Mutex<()>,
    /// The operations that have run.
    variants: Mutex<FxHashSet<op::Variant>>,
    rank: usize,
    ranks: usize,
}

impl Communicator {
    /// Joins as `rank` of `ranks`, and waits for the others. New gates on the device wait meanwhile.
    ///
    /// `timeout` limits this, and [every later wait for a peer](self#when-a-peer-is-lost). Leave room
    /// for NCCL's start, which takes seconds.
    ///
    /// NCCL sets up and closes on threads of its own, which breaks another library's capture in global
    /// mode.
    ///
    /// # Errors
    /// - [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) without libnccl.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) before NCCL 2.27.
    /// - [`PeerLost`](crate::ErrorKind::PeerLost) if a rank has not joined in time, or the network
    ///   fails.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `rank` is below `ranks`.
    /// - [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind this thread's gate.
    /// - [`Other`](crate::ErrorKind::Other) for what else NCCL refuses, such as two ranks on one GPU.
    ///   [`Error::log`] says why.
    #[doc(alias = "ncclCommInitRank", alias = "ncclCommInitRankConfig")]
    pub fn new(
        device: &Device,
        id: UniqueId,
        rank: usize,
        ranks: usize,
        timeout: Duration,
    ) -> Result<Self> {
        const CALL: &str = "Communicator::new";
        if rank >= ranks || i32::try_from(ranks).is_err() {
            return Err(Error::invalid(CALL, format!("there can be no rank {rank} of {ranks}")));
        }
        let _current = device.context().enter(CALL)?;
        setup::check_version(CALL)?;
        let _no_gates = keep_gates_out(device, CALL)?;
        let (watched, resource) = watchdog::start(device, CALL, timeout)?;
        let id = ncclUniqueId { internal: bytemuck::cast(id.0) };
        // Only a non-blocking communicator may be aborted while it waits for a peer.
        let mut config = sys::ncclConfig_t { blocking: 0, ..sys::NCCL_CONFIG_INITIALIZER };
        let mut raw = null_mut();
        // SAFETY: `raw` is written, and the configuration is read, before the call returns.
        let started = status::call("ncclCommInitRankConfig", || unsafe {
            sys::ncclCommInitRankConfig(&mut raw, ranks as _, id, rank as _, &mut config)
        });
        started.map_err(|error| library::or_fault(device.context(), error))?;
        Self::await_start(CALL, watched, resource, raw)
    }

    fn await_start(
        call: &'static str,
        watched: Arc<Watched>,
        resource: Arc<Resource>,
        raw: ncclComm_t,
    ) -> Result<Self> {
        *lock(&watched.raw) = Some(Raw::new(raw));
        let mut new = Self {
            watched,
            resource,
            turn: Mutex::default(),
            variants: Mutex::default(),
            rank: 0,
            ranks: 0,
        };
        new.call(call, |_| ncclResult_t::ncclInProgress)?;
        let (mut rank, mut ranks) = (0, 0);
        // SAFETY: the communicator is locked, and the outputs are writable.
        unsafe {
            new.call("ncclCommUserRank", |raw| sys::ncclCommUserRank(raw, &mut rank))?;
            new.call("ncclCommCount", |raw| sys::ncclCommCount(raw, &mut ranks))?;
        }
        (new.rank, new.ranks) = (rank as usize, ranks as usize);
        Ok(new)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[doc(alias = "world_size")]
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The device of this rank.
    pub fn device(&self) -> &Device {
        &self.resource.device
    }

    /// Changes the time limit. A peer that is still computing counts as late, so leave room for how far one rank may run ahead of another.
    pub fn set_timeout(&self, timeout: Duration) {
        if !process::forked() {
            *lock(&self.watched.timeout) = timeout;
        }
    }

    /// Queues `ops` as one group, in which they run side by side. Two ranks that each send and receive
    /// must do so in one group, or each may wait for the other.
    ///
    /// The first operation of each kind, type, peer and order of size may wait on the host for the
    /// peers and the device, to connect. That is so in a capture too, so ranks capture at the same point.
    ///
    /// While a graph holds this communicator, NCCL queries an event on a thread of its own in each call
    /// outside a capture. That breaks another library's capture in global mode.
    ///
    /// ```no_run
    /// # use cuda_rt::{nccl::*, *};
    /// # fn demo(ring: &Communicator, stream: &Stream, [ours, theirs]: [&mut DeviceBuffer<f32>; 2]) -> Result<()> {
    /// let (rank, ranks) = (ring.rank(), ring.ranks());
    /// let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    /// ring.run(stream, [Op::send(ours, next), Op::receive(theirs, previous)])
    /// # }
    /// ```
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a length or a rank does not fit, if an
    ///   output overlaps another buffer of the group, or if the stream is another device's. Nothing is
    ///   queued then.
    /// - [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) for such a first one behind this thread's gate.
    /// - The communicator's [failure](self#when-a-peer-is-lost).
    #[doc(alias = "ncclGroupStart", alias = "ncclGroupEnd")]
    pub fn run<'a>(&self, stream: &Stream, ops: impl IntoIterator<Item = Op<'a>>) -> Result<()> {
        const CALL: &str = "Communicator::run";
        let ops = ops.into_iter().map(|op| op.check(CALL, self.rank, self.ranks));
        self.run_checked(CALL, stream, &ops.collect::<Result<Vec<_>>>()?)
    }

    fn run_checked(
        &self,
        call: &'static str,
        stream: &Stream,
        ops: &[op::Checked<'_>],
    ) -> Result<()> {
        op::check_own_sends(call, ops, self.rank)?;
        overlap::check(call, &mut Vec::from_iter(ops.iter().flat_map(op::Checked::operands)))?;
        let uses = Vec::from_iter(ops.iter().flat_map(op::Checked::uses));
        process::check(call)?;
        let is_first = ops.iter().any(|op| !lock(&self.variants).contains(&op.variant()));
        let _no_gates = is_first.then(|| keep_gates_out(self.device(), call)).transpose()?;
        // SAFETY: the communicator is locked, and the uses are ordered on that stream. A group that
        // has begun is always ended.
        self.submit(call, stream, &uses, Effect::Replaces, ops.len(), |raw, on| unsafe {
            let _ = sys::ncclGroupStart();
            let is_failure = |status: &ncclResult_t| {
                ![ncclResult_t::ncclSuccess, ncclResult_t::ncclInProgress].contains(status)
            };
            let failure = ops.iter().map(|op| op.queue(raw, on)).find(is_failure);
            let ended = sys::ncclGroupEnd();
            failure.unwrap_or(ended)
        })?;
        if is_first {
            lock(&self.variants).extend(ops.iter().map(op::Checked::variant));
        }
        Ok(())
    }

    /// Like [`Stream::lend_waiting`], for the rest of NCCL: `work` gets the communicator and the raw
    /// stream, makes one call or one group, and returns its status.
    ///
    /// The communicator is non-blocking, and this waits while the status is `ncclInProgress`. It is
    /// locked meanwhile, so `work` must not use `self`. Keep a first operation away from closed gates.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for another device's stream.
    /// - The communicator's [failure](self#when-a-peer-is-lost), which any bad status is.
    pub fn lend<'a, L: Loans<'a>>(
        &self,
        stream: &Stream,
        loans: L,
        work: impl FnOnce(ncclComm_t, CUstream, L::Addresses) -> ncclResult_t,
    ) -> Result<()> {
        let uses = Vec::from_iter(loans.as_ref().iter().flat_map(Loan::all_uses));
        let work = |raw, on| work(raw, on, loans.addresses());
        self.submit("Communicator::lend", stream, &uses, Effect::Updates, 1, work)
    }

    /// Makes a communicator for each `color`, of the ranks that give it, in the order of their `key`s.
    /// Every rank calls this, and one with no color gets none. The time limit is this one's.
    ///
    /// # Errors
    /// - [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind this thread's gate.
    /// - This communicator's [failure](self#when-a-peer-is-lost), also if a rank does not call in time.
    #[doc(alias = "ncclCommSplit")]
    pub fn split(&self, color: Option<u16>, key: i32) -> Result<Option<Self>> {
        const CALL: &str = "Communicator::split";
        let _current = self.device().context().enter(CALL)?;
        let _no_gates = keep_gates_out(self.device(), CALL)?;
        let (watched, resource) = watchdog::start(self.device(), CALL, self.watched.timeout())?;
        // NCCL writes this from its own thread.
        let child = Arc::new(AtomicPtr::new(null_mut()));
        let color = color.map_or(sys::NCCL_SPLIT_NOCOLOR, i32::from);
        // SAFETY: the communicator is locked, and `child` is kept until the call has ended.
        let split =
            |raw| unsafe { sys::ncclCommSplit(raw, color, key, child.as_ptr(), null_mut()) };
        self.call_keeping(CALL, split, || Box::new(child.clone()))?;
        let child = Some(child.load(SeqCst)).filter(|child| !child.is_null());
        child.map(|child| Self::await_start(CALL, watched, resource, child)).transpose()
    }

    /// Has `work` queue about so many kernels, which may wait for peers.
    fn submit(
        &self,
        call: &'static str,
        stream: &Stream,
        uses: &[Use<'_>],
        effect: Effect,
        kernels: usize,
        work: impl FnOnce(ncclComm_t, CUstream) -> ncclResult_t,
    ) -> Result<()> {
        process::check(call)?;
        library::check_device(call, self.device(), stream)?;
        self.watched.source.check()?;
        let is_captured = capture::is_active();
        // Once it has been captured, NCCL puts a host function before its kernels.
        let has_host_function = self.watched.was_captured.fetch_or(is_captured, SeqCst);
        let count = kernels.clamp(1, MOST_KERNELS) + Beacon::OPERATIONS;
        let count = if has_host_function { count.max(HOST_OPERATIONS) } else { count };
        let raise = || Blocker::raise(self.device().context(), call, Kind::Wait);
        let _blocker = (!is_captured).then(raise).transpose()?;
        let all = uses.iter().copied().chain([Use::whole(&self.resource, Access::Write)]);
        let loans = Vec::from_iter(all.map(library::loan));
        let operation =
            Operation { count, may_wait: true, may_overlap: true, effect, ..Operation::new(call) };
        let kept = || -> Box<dyn Send> {
            Box::new((stream.clone(), Vec::from_iter(uses.iter().map(|each| each.keep()))))
        };
        stream.lend_as(operation, loans, |on, _| {
            self.with_beacon(call, stream, || self.call_keeping(call, |raw| work(raw, on), kept))
        })?
    }

    /// Puts the beacon's writes around the collective that `queue` adds to a lent stream.
    fn with_beacon(
        &self,
        call: &'static str,
        stream: &Stream,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // Another thread may have queued a collective since this one's uses were ordered. Its writes must
        // not mix with ours, so the communicator is ordered once more, under the lock.
        let _turn = lock(&self.turn);
        let marker = Operation { follows_directly: true, ..Operation::marker(call) };
        let communicator = library::loan(Use::whole(&self.resource, Access::Write));
        stream.lend_as(marker, [communicator], |on, _| {
            // SAFETY: the stream is lent, and so is the resource that keeps the beacon.
            let _entered = unsafe { self.watched.beacon.enter(on) }?;
            queue()
        })?
    }

    fn call(
        &self,
        call: &'static str,
        work: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        self.call_keeping(call, work, || Box::new(()))
    }

    /// Calls NCCL with the communicator locked, and waits for the part that it does in the background.
    /// If that fails, what `keep` gives lives until the abort has stopped it.
    fn call_keeping(
        &self,
        call: &'static str,
        work: impl FnOnce(ncclComm_t) -> ncclResult_t,
        keep: impl FnOnce() -> Box<dyn Send>,
    ) -> Result<()> {
        let locked = lock(&self.watched.raw);
        // It is taken out only after a failure, or when no handle is left.
        let Some(raw) = locked.filter(|_| self.watched.source.check().is_ok()) else {
            return self.watched.source.check();
        };
        // SAFETY: the communicator is locked.
        if let Err(error) = unsafe { self.await_call(call, raw.get(), work) } {
            lock(&self.watched.kept).push(keep());
            self.watched.source.fail(library::or_fault(self.device().context(), error));
        }
        self.watched.source.check()
    }

    /// Runs `work`, and waits until NCCL has finished it on the host.
    ///
    /// # Safety
    /// `raw` is this communicator, and it is locked.
    unsafe fn await_call(
        &self,
        call: &'static str,
        raw: ncclComm_t,
        work: impl FnOnce(ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        // The status is no guide: `ncclCommSplit` returns success while it is still in progress.
        status::call(call, || work(raw))?;
        let mut waits_since = Instant::now();
        let mut own_work = None;
        let mut has_ended = |waited| {
            // SAFETY: the caller's promise.
            if unsafe { status::progress(raw) }? != Progress::InBackground {
                return Ok(true);
            }
            self.watched.source.check()?;
            // NCCL may be waiting for the device, to load a kernel. That is not the peers' doing.
            if waited > watchdog::TICK {
                let ends =
                    own_work.get_or_insert_with(|| ends_of_own_work(self.device().context(), call));
                if !ends.is_empty() {
                    ends.retain(|end| !end.is_reached());
                    waits_since = Instant::now();
                }
                if waits_since.elapsed() > self.watched.timeout() {
                    return Err(self.watched.timed_out(call));
                }
            }
            // NCCL's own thread does the work, and may need this core.
            std::thread::yield_now();
            Ok(false)
        };
        time::poll_for_ever(|waited| match has_ended(waited) {
            Ok(false) => None,
            outcome => Some(outcome.map(drop)),
        })
    }
}

/// Setting up and connecting wait for the whole device. Only gates are kept out for all that
/// time, since a peer may need this process's other collectives before it can join.
fn keep_gates_out(device: &Device, call: &'static str) -> Result<Option<Permit>> {
    library::first_call(device, call, || Ok(Permit::try_new(Scope::Gates(device.ordinal()))))
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.watched.source.note_dropped();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {} on {:?})", self.rank, self.ranks, self.device())
    }
}

static_assertions::assert_impl_all!(Communicator: Send, Sync);
