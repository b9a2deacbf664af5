//! Work that can fail silently, and which of it has.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::base::error::{Error, Result, finding};
use crate::base::sync::{Mutex, Rank};
use crate::base::thread::this_thread;
use crate::track::Position;

/// How many sources there are, besides those that closed well.
static CAN_FAIL: AtomicUsize = AtomicUsize::new(0);
/// How many of those have failed.
static FAILED: AtomicUsize = AtomicUsize::new(0);
/// How many of those have not finished their abort.
static ABORTING: AtomicUsize = AtomicUsize::new(0);

/// Whether taints have to be followed.
#[inline]
pub(crate) fn any_can_fail() -> bool {
    CAN_FAIL.load(SeqCst) > 0
}

/// Whether some source has failed, and its abort is still to come or under way.
pub(crate) fn any_is_aborting() -> bool {
    ABORTING.load(SeqCst) > 0
}

pub(crate) fn any_has_failed() -> bool {
    FAILED.load(SeqCst) > 0
}

/// A communicator, as the rest of the crate sees it: a sequence of work, numbered from 1, that ends in
/// order. When the source fails, all of its work that has not ended is lost.
///
/// Invariant: its owner calls [`Self::fail`] before it aborts any work. So whoever has waited for some
/// work, and then finds no failure, has the right result.
#[derive(Debug)]
pub(crate) struct TaintSource {
    /// The number of the last work that has ended well.
    ended: AtomicU64,
    failure: OnceLock<Error>,
    /// The user has dropped the communicator.
    is_dropped: AtomicBool,
    log: Mutex<Log>,
}

#[derive(Debug, Default)]
struct Log {
    /// The end of each piece of work after `TaintSource::ended`.
    pending: VecDeque<Position>,
    /// The threads that have been given the failure.
    told: FxHashSet<u64>,
    /// The threads that have queued tainted work and have no event for it, with the latest taint's number.
    without_event: FxHashMap<u64, u64>,
    senders: Vec<Sender>,
    has_closed_well: bool,
}

/// Another source, whose work passes this source's results on to its peers.
#[derive(Debug)]
struct Sender {
    source: Weak<TaintSource>,
    /// The number of the latest work whose results it sends.
    latest: u64,
}

impl TaintSource {
    pub(crate) fn new() -> Arc<Self> {
        CAN_FAIL.fetch_add(1, SeqCst);
        Arc::new(Self {
            ended: AtomicU64::new(0),
            failure: OnceLock::new(),
            is_dropped: AtomicBool::new(false),
            log: Mutex::new(Rank::Leaf, Log::default()),
        })
    }

    /// Numbers the work that ends at `end`.
    pub(crate) fn add_work(self: &Arc<Self>, end: Position) -> Taint {
        let mut log = self.log.lock();
        let number = self.ended() + log.pending.len() as u64 + 1;
        if !self.has_failed() {
            log.pending.push_back(end);
        }
        Taint { source: self.clone(), number }
    }

    /// The number of the last work that is known to have ended well.
    pub(crate) fn ended(&self) -> u64 {
        self.ended.load(SeqCst)
    }

    /// Asks the device how far the work has come. No lock may be held.
    pub(crate) fn refresh(&self) {
        loop {
            let log = self.log.lock();
            let ended = self.ended();
            let oldest = log.pending.front().cloned();
            drop(log);
            if !oldest.as_ref().is_some_and(Position::is_reached) {
                break;
            }
            let mut log = self.log.lock();
            // Another thread may have noted the same end, or the work may have ended by an abort.
            if self.ended() == ended && !self.has_failed() {
                log.pending.pop_front();
                self.ended.store(ended + 1, SeqCst);
            }
        }
        self.log.lock().without_event.retain(|_, number| *number > self.ended());
    }

    /// Declares all unfinished work lost, unless the source has failed or closed already.
    ///
    /// Taints do not reach other ranks. So a source that is about to send them lost data fails too.
    pub(crate) fn fail(&self, error: Error) {
        self.refresh();
        for sender in self.senders_of_lost_data() {
            sender.refresh();
        }
        self.fail_without_asking(error);
    }

    /// Like [`Self::fail`], with no call of the driver. Work that has ended since the last
    /// [`Self::refresh`] counts as lost too.
    pub(crate) fn fail_without_asking(&self, error: Error) {
        let mut log = self.log.lock();
        if self.has_failed() || log.has_closed_well {
            return;
        }
        FAILED.fetch_add(1, SeqCst);
        ABORTING.fetch_add(1, SeqCst);
        self.failure.get_or_init(|| error.clone());
        let pending = std::mem::take(&mut log.pending);
        drop(log);
        drop(pending);
        for sender in self.senders_of_lost_data() {
            let why = "another communicator was to send its results";
            sender.fail_without_asking(error.clone().with_detail(why));
        }
    }

    /// The other sources that have queued work on what this one's unfinished work writes.
    pub(crate) fn senders_of_lost_data(&self) -> Vec<Arc<Self>> {
        let log = self.log.lock();
        let senders = log.senders.iter().filter(|sender| sender.latest > self.ended());
        senders.filter_map(|sender| sender.source.upgrade()).collect()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Gives the failure, if there is one, and notes that this thread has had it.
    pub(crate) fn check(&self) -> Result<()> {
        let Some(failure) = self.failure.get() else { return Ok(()) };
        self.log.lock().told.insert(this_thread());
        Err(failure.clone())
    }

    /// Called once by the owner, when it has aborted the work of a failed source.
    pub(crate) fn note_aborted(&self) {
        ABORTING.fetch_sub(1, SeqCst);
    }

    /// The user's handle is gone, which is the first step of a recovery.
    pub(crate) fn note_dropped(&self) {
        self.is_dropped.store(true, SeqCst);
    }

    /// Notes that all work has ended, and no more can come. False if the source has failed.
    pub(crate) fn close_well(&self) -> bool {
        let mut log = self.log.lock();
        if self.has_failed() {
            return false;
        }
        log.has_closed_well = true;
        self.ended.store(u64::MAX, SeqCst);
        CAN_FAIL.fetch_sub(1, SeqCst);
        let pending = std::mem::take(&mut log.pending);
        drop(log);
        drop(pending);
        true
    }

    /// Whether some thread has had the failure, and the user has dropped the communicator.
    pub(crate) fn is_given_up(&self) -> bool {
        self.is_dropped.load(SeqCst) && !self.log.lock().told.is_empty()
    }

    pub(crate) fn has_told_this_thread(&self) -> bool {
        self.log.lock().told.contains(&this_thread())
    }

    /// Whether this thread has queued lost work, and only a wait for a stream can tell it so.
    pub(crate) fn must_tell_this_thread(&self) -> bool {
        let number = self.log.lock().without_event.get(&this_thread()).copied();
        number.is_some_and(|number| number > self.ended())
    }

    /// Like [`Self::must_tell_this_thread`], for any thread that has not been told.
    pub(crate) fn must_tell_any_thread(&self) -> bool {
        let log = self.log.lock();
        let mut threads = log.without_event.iter();
        threads.any(|(thread, number)| *number > self.ended() && !log.told.contains(thread))
    }
}

impl Drop for TaintSource {
    fn drop(&mut self) {
        if self.has_failed() {
            FAILED.fetch_sub(1, SeqCst);
        }
        if !self.log.get_mut().has_closed_well {
            CAN_FAIL.fetch_sub(1, SeqCst);
        }
    }
}

/// Says that something is right only if one piece of a source's work ends well. It stands for the
/// source's earlier work too.
#[derive(Clone, Debug)]
pub(crate) struct Taint {
    pub(crate) source: Arc<TaintSource>,
    number: u64,
}

impl Taint {
    pub(crate) fn has_ended_well(&self) -> bool {
        self.number <= self.source.ended()
    }

    pub(crate) fn has_failed(&self) -> bool {
        // In this order, since `TaintSource::ended` is final once the source has failed.
        self.source.has_failed() && !self.has_ended_well()
    }

    /// Makes `self` stand for `other` too. False if `other` is from another source.
    pub(crate) fn absorb(&mut self, other: &Self) -> bool {
        let is_same_source = Arc::ptr_eq(&self.source, &other.source);
        if is_same_source {
            self.number = self.number.max(other.number);
        }
        is_same_source
    }
}

/// At most one taint from each source.
#[derive(Clone, Debug, Default)]
pub(crate) struct Taints(SmallVec<[Taint; 2]>);

impl Taints {
    pub(crate) fn insert(&mut self, taint: Taint) {
        if !self.0.iter_mut().any(|known| known.absorb(&taint)) {
            self.0.push(taint);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Taint> {
        self.0.iter()
    }

    /// Fails if any of the work was lost. The answer is final once the tainted work has ended.
    ///
    /// Every wait of the user's ends here, so this also gives what the checked mode has found.
    pub(crate) fn check(&self) -> Result<()> {
        finding::check()?;
        match self.iter().find(|taint| taint.has_failed()) {
            Some(taint) => taint.source.check(),
            None => Ok(()),
        }
    }

    /// Like [`Self::check`], for the taints of a buffer.
    pub(crate) fn check_data(&self) -> Result<()> {
        finding::check()?;
        self.check().map_err(|error| {
            error.with_detail(
                "a buffer holds what it wrote, or what was computed from that; \
                 overwrite that buffer with a fill, an upload or a copy, or use a new one",
            )
        })
    }

    /// Notes that work of `sender` has these taints, and so passes the tainted data on to its peers.
    pub(crate) fn note_sent_through(&self, sender: &Arc<TaintSource>) {
        for taint in self.iter().filter(|taint| !Arc::ptr_eq(&taint.source, sender)) {
            let mut log = taint.source.log.lock();
            log.senders.retain(|known| known.latest > taint.source.ended());
            let source = Arc::downgrade(sender);
            match log.senders.iter_mut().find(|known| known.source.ptr_eq(&source)) {
                Some(known) => known.latest = known.latest.max(taint.number),
                None => log.senders.push(Sender { source, latest: taint.number }),
            }
        }
    }

    pub(crate) fn note_queued_by_this_thread(&self) {
        for taint in self.iter() {
            let mut log = taint.source.log.lock();
            let latest = log.without_event.entry(this_thread()).or_default();
            *latest = taint.number.max(*latest);
        }
    }

    /// This thread has recorded an event with these taints, which will tell it of their failure.
    pub(crate) fn note_event_of_this_thread(&self) {
        for taint in self.iter() {
            let thread = this_thread();
            let mut log = taint.source.log.lock();
            if log.without_event.get(&thread).is_some_and(|latest| *latest <= taint.number) {
                log.without_event.remove(&thread);
            }
        }
    }
}
