//! Which lines of the user's source hold a device's memory, while tracing or checking.

use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::{Device, Resource};
use crate::base::name::Name;
use crate::base::source_line::SourceLine;
use crate::base::sync::{Mutex, Rank};
use crate::base::{modes, process};
use crate::trace;
use crate::track::Timeline;

/// An `OutOfMemory` error lists so many lines, and so many names for each.
const MOST_IN_ERROR: usize = 5;

/// The live memory that one line of the source has allocated. See [`Device::memory_holders`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryHolder {
    /// The call that allocated it.
    pub location: &'static Location<'static>,
    /// The bytes of all its allocations.
    pub bytes: usize,
    /// How many those are.
    pub allocations: usize,
    /// The names that they have, sorted and without repeats.
    pub names: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Allocation {
    pub(crate) line: SourceLine,
    /// The id of the stream in whose order it was allocated.
    pub(crate) stream: Option<u64>,
    bytes: usize,
    name: Name,
}

/// A device's allocations, by their resources' serial numbers.
pub(super) struct Allocations(Mutex<FxHashMap<u64, Allocation>>);

impl Allocations {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, FxHashMap::default()))
    }
}

impl Resource {
    /// Counts `bytes` for the user's current line until the resource is dropped, in place of any earlier count.
    #[inline]
    pub(crate) fn note_allocation(&self, bytes: usize, stream: Option<&Timeline>) {
        if modes::is_any_on() {
            self.add_allocation(bytes, stream);
        }
    }

    #[cold]
    fn add_allocation(&self, bytes: usize, stream: Option<&Timeline>) {
        let line = SourceLine::caller();
        let allocation =
            Allocation { line, stream: stream.map(Timeline::id), bytes, name: self.name.share() };
        self.device.shared().allocations.0.lock().insert(self.serial(), allocation);
        self.device.trace_memory();
    }

    pub(crate) fn allocation(&self) -> Option<Allocation> {
        self.device.shared().allocations.0.lock().get(&self.serial()).cloned()
    }

    /// For the drop of a resource that has a serial number.
    #[cold]
    pub(super) fn forget_allocation(&self) {
        self.device.shared().allocations.0.lock().remove(&self.serial());
        self.device.trace_memory();
    }

    /// A number that no other resource has. It is given out only when it is asked for.
    pub(crate) fn serial(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        if self.serial.load(Relaxed) == 0 {
            let _ = self.serial.compare_exchange(0, NEXT.fetch_add(1, Relaxed), Relaxed, Relaxed);
        }
        self.serial.load(Relaxed)
    }
}

impl Device {
    /// The device's live memory by the source line that allocated it, the most first. `None` unless a
    /// [`Trace`](crate::Trace) is running or `CUDA_RT_CHECK` is set.
    ///
    /// It covers the buffers, arrays and graphs' temporaries that were allocated meanwhile. A buffer
    /// counts until it is dropped, and for as long as a graph keeps it.
    ///
    /// ```no_run
    /// # let device = cuda_rt::Device::new(0)?;
    /// for holder in device.memory_holders().unwrap_or_default() {
    ///     println!("{}: {} bytes {:?}", holder.location, holder.bytes, holder.names);
    /// }
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    pub fn memory_holders(&self) -> Option<Vec<MemoryHolder>> {
        if !modes::is_any_on() || process::forked() {
            return None;
        }
        let allocations = Vec::from_iter(self.shared().allocations.0.lock().values().cloned());
        let mut by_line = FxHashMap::default();
        for allocation in allocations.iter().filter(|allocation| allocation.bytes > 0) {
            let location = allocation.line.0;
            let empty = MemoryHolder { location, bytes: 0, allocations: 0, names: Vec::new() };
            let holder = by_line.entry((location.file(), location.line())).or_insert(empty);
            holder.bytes += allocation.bytes;
            holder.allocations += 1;
            holder.names.extend(allocation.name.get().as_deref().map(String::from));
        }
        let mut holders = Vec::from_iter(by_line.into_values());
        for holder in &mut holders {
            holder.names.sort_unstable();
            holder.names.dedup();
        }
        holders.sort_unstable_by_key(|holder| (std::cmp::Reverse(holder.bytes), holder.location));
        Some(holders)
    }

    /// The largest holders in words, for an `OutOfMemory` error.
    pub(super) fn describe_holders(&self) -> String {
        let Some(holders) = self.memory_holders() else {
            return "set CUDA_RT_TRACE to a file's name, and this error lists the lines that hold memory"
                .to_owned();
        };
        let mut text = String::from("live bytes by the line that allocated them:");
        for holder in holders.iter().take(MOST_IN_ERROR) {
            let line = SourceLine(holder.location);
            text += &format!(
                "\n  {} bytes at {line}, in {} allocation(s)",
                holder.bytes, holder.allocations
            );
            for name in holder.names.iter().take(MOST_IN_ERROR) {
                text += &format!(" {name:?}");
            }
        }
        let rest: usize = holders.iter().skip(MOST_IN_ERROR).map(|holder| holder.bytes).sum();
        if rest > 0 || holders.is_empty() {
            text += &format!("\n  {rest} at other lines");
        }
        text
    }

    /// Shows in the trace how much memory the device's pool has now.
    #[inline]
    pub(super) fn trace_memory(&self) {
        if trace::is_recording()
            && let Some(memory) =
                self.shared().locals.iter().find_map(|local| local.pooled_memory())
        {
            trace::note_memory(self.ordinal(), memory.used, memory.reserved);
        }
    }
}
