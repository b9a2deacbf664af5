//! The launches and replays that a fault may have come from.
//!
//! A fault kills the whole context, and shows in whichever call comes next. CUDA does not say which
//! work caused it. So each stream keeps its latest launches and replays in a ring, and the error lists
//! those that the host has not seen end.
//!
//! An error may be made under any lock, so the rings are read with none, and a list is only ever tried.
//!
//! Limits: a ring holds [`RING`] entries. Copies, library calls and foreign work are not in it.

use std::fmt::{self, Write};
use std::panic::Location;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use cuda_sys::driver::{self as sys, CUcontext};
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::base::modes::{self, CHECK_VARIABLE};
use crate::base::process;
use crate::base::source_line::SourceLine;
use crate::base::sync::{Mutex, Rank};
use crate::base::time::{self, SHORT_PATIENCE};

const RING: usize = 32;
/// An error lists no more suspects than this, however many streams there are.
const MOST_LINES: usize = 40;

/// What was queued, in words. A ring outlives kernels and graphs, so each text is kept for ever, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label(&'static String);

impl Label {
    pub(crate) fn new(text: String) -> Self {
        static KNOWN: Mutex<FxHashSet<&'static String>> =
            Mutex::new(Rank::Leaf, FxHashSet::with_hasher(FxBuildHasher));
        let mut known = KNOWN.lock();
        if let Some(kept) = known.get(&text) {
            return Self(kept);
        }
        let kept = Box::leak(Box::new(text));
        known.insert(kept);
        Self(kept)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// Each pointer is null or `'static`.
#[derive(Debug, Default)]
struct Slot {
    /// Where the work ends on its stream.
    stamp: AtomicU64,
    label: AtomicPtr<String>,
    line: AtomicPtr<Location<'static>>,
}

/// One stream's latest launches and replays.
#[derive(Debug)]
pub(crate) struct RecentWork {
    /// How many have ever been noted.
    count: AtomicUsize,
    slots: [Slot; RING],
    /// The host has seen the work up to this stamp end, with no fault.
    ended_well: AtomicU64,
    /// The address of the stream's context, or 0 before [`Self::register`].
    context: AtomicUsize,
    stream_name: Mutex<String>,
}

struct Rings {
    all: Vec<Arc<RecentWork>>,
    /// The length of `all` at which the rings of dropped streams are next removed.
    prune_at: usize,
}

static RINGS: Mutex<Rings> = Mutex::new(Rank::Leaf, Rings { all: Vec::new(), prune_at: 0 });

/// Launches or replays of one thing from one line.
struct Suspect {
    label: Label,
    line: SourceLine,
    times: usize,
}

impl RecentWork {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            count: AtomicUsize::new(0),
            slots: Default::default(),
            ended_well: AtomicU64::new(0),
            context: AtomicUsize::new(0),
            stream_name: Mutex::new(Rank::Leaf, String::new()),
        })
    }

    /// Lets the faults of `context` find the ring, even after its stream has been dropped.
    pub(crate) fn register(self: &Arc<Self>, context: CUcontext) {
        self.context.store(context.addr(), Relaxed);
        let mut rings = RINGS.lock();
        if rings.all.len() >= rings.prune_at {
            rings.all.retain(|ring| Arc::strong_count(ring) > 1 || ring.unfinished().count() > 0);
            rings.prune_at = 2 * rings.all.len() + 16;
        }
        rings.all.push(self.clone());
    }

    pub(crate) fn set_stream_name(&self, name: &str) {
        if !process::forked() {
            *self.stream_name.lock() = name.to_owned();
        }
    }

    /// Notes work that has been queued, and ends at `stamp`. The caller has the stream's lock.
    #[inline(always)]
    pub(crate) fn note(&self, stamp: u64, label: Label, line: SourceLine) {
        let count = self.count.load(Relaxed);
        let slot = &self.slots[count % RING];
        slot.stamp.store(stamp, Relaxed);
        slot.label.store(from_ref(label.0).cast_mut(), Release);
        slot.line.store(from_ref(line.0).cast_mut(), Release);
        self.count.store(count.wrapping_add(1), Relaxed);
    }

    #[inline]
    pub(crate) fn note_ended_well(&self, stamp: u64) {
        if self.ended_well.load(Relaxed) < stamp {
            self.ended_well.fetch_max(stamp, Relaxed);
        }
    }

    /// Oldest first.
    fn unfinished(&self) -> impl Iterator<Item = &Slot> {
        let (newer, older) = self.slots.split_at(self.count.load(Relaxed) % RING);
        let ended_well = self.ended_well.load(Relaxed);
        older.iter().chain(newer).filter(move |slot| slot.stamp.load(Relaxed) > ended_well)
    }

    fn suspects(&self) -> Vec<Suspect> {
        let mut suspects = Vec::<Suspect>::new();
        for slot in self.unfinished() {
            // SAFETY: `note` stores only `'static` references.
            let Some(label) = unsafe { slot.label.load(Acquire).as_ref() }.map(Label) else {
                continue;
            };
            // SAFETY: likewise.
            let Some(line) = unsafe { slot.line.load(Acquire).as_ref() }.map(SourceLine) else {
                continue;
            };
            match suspects.iter_mut().find(|known| known.label == label && known.line == line) {
                Some(known) => known.times += 1,
                None => suspects.push(Suspect { label, line, times: 1 }),
            }
        }
        suspects
    }

    fn lines(&self) -> Vec<String> {
        let name = self.stream_name.try_lock().map(|name| name.clone()).unwrap_or_default();
        let mut lines = Vec::new();
        if self.unfinished().count() == RING && self.count.load(Relaxed) > RING {
            lines.push(format!("perhaps earlier work, since a stream remembers only {RING}"));
        }
        for Suspect { label, line, times } in self.suspects() {
            let mut text = format!("{label} at {line}");
            if !name.is_empty() {
                let _ = write!(text, " on stream {name:?}");
            }
            if times > 1 {
                let _ = write!(text, " ({times} times)");
            }
            lines.push(text);
        }
        lines
    }
}

/// The rings of the current context, or all of them if no context is current.
fn rings_of_this_context() -> Vec<Arc<RecentWork>> {
    let look = |_| RINGS.try_lock().map(|rings| rings.all.clone());
    let mut rings = time::poll(SHORT_PATIENCE, look).unwrap_or_default();
    let mut context = null_mut();
    if !rings.is_empty() && process::may_call() {
        // SAFETY: `context` is writable.
        let _ = unsafe { sys::cuCtxGetCurrent(&mut context) };
    }
    rings.retain(|ring| context.is_null() || ring.context.load(Relaxed) == context.addr());
    rings
}

/// The lines that end a fault's message: the suspects, and how to learn more.
#[cold]
pub(super) fn describe() -> String {
    let lines = Vec::from_iter(rings_of_this_context().iter().flat_map(|ring| ring.lines()));
    let mut text = String::from(if lines.is_empty() {
        "No launch or replay of this crate was unfinished, so suspect a library call or foreign work."
    } else {
        "These were not known to have ended, each stream's oldest first:"
    });
    for line in lines.iter().take(MOST_LINES) {
        let _ = write!(text, "\n  {line}");
    }
    if lines.len() > MOST_LINES {
        let _ = write!(text, "\n  and {} more", lines.len() - MOST_LINES);
    }
    if !modes::is_checking() {
        let _ = write!(text, "\nSet {CHECK_VARIABLE}=1 to stop at the launch that faults.");
    }
    text + "\nTo find the line in the kernel, run under compute-sanitizer."
}
