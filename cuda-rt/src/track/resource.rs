//! Something that device work uses: an allocation, a signal, a module or an executable graph.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::access::{Access, ByteRange};
use super::release::release;
use super::usage::{LastUses, Request, Usage};
use crate::capture::{BufferState, Part};
use crate::device::Device;
use crate::memory::PoolBlock;
use crate::process;
use crate::stream::{Position, Timeline};
use crate::taint::ResourceTaints;

/// One piece of work that uses more parts of a resource than this is tracked as using their hull.
pub(crate) const MOST_RANGES: usize = 16;

/// What is given back after a resource's last use.
#[derive(Default)]
pub(crate) enum Backing {
    #[default]
    Nothing,
    /// Freed in stream order where that needs no wait.
    Pooled(PoolBlock),
    /// A piece of a graph's arena.
    Part(Box<Part>),
    /// Dropped when the host has seen the last use end. It should hold no `Device`, which would
    /// stay open until then.
    Owned(Box<dyn Send + Sync>),
}

pub(crate) struct Resource {
    pub(crate) usage: Usage<Timeline>,
    pub(crate) taints: ResourceTaints,
    /// The size of its memory. 0 if every use is of the whole, and none is of the user's data.
    pub(crate) bytes: usize,
    /// Kernels write it without saying so, as they do a module's globals.
    pub(crate) has_hidden_writes: bool,
    /// Set if it was allocated in a capture.
    pub(crate) captured: Option<Arc<BufferState>>,
    /// It is pinned host memory.
    pub(crate) is_on_host: bool,
    #[cfg(feature = "vmm")]
    pub(crate) growth: crate::vmm::Growth,
    /// The user has its address, and may have passed that to work which we do not track.
    is_address_taken: AtomicBool,
    backing: Backing,
    pub(crate) device: Device,
}

impl Resource {
    /// `made` is the work that creates it, if any.
    #[inline]
    pub(crate) fn new(
        device: &Device,
        bytes: usize,
        made: Option<Position>,
        backing: Backing,
    ) -> Self {
        let usage = Usage::new(made.map(|made| (made.timeline, made.stamp)));
        Self {
            usage,
            taints: ResourceTaints::default(),
            bytes,
            has_hidden_writes: false,
            is_on_host: false,
            #[cfg(feature = "vmm")]
            growth: Default::default(),
            captured: None,
            is_address_taken: AtomicBool::new(false),
            backing,
            device: device.clone(),
        }
    }

    #[inline]
    pub(crate) fn note_address_taken(&self) {
        if !self.is_address_taken.load(Relaxed) {
            self.is_address_taken.store(true, Relaxed);
        }
    }

    /// Marks a buffer that was allocated in a capture, from memory that is ready at `made`.
    ///
    /// It is left with no owner, so its first real use cannot take a warm path round `submit`.
    pub(crate) fn set_captured(&mut self, state: Arc<BufferState>, made: Option<&Position>) {
        self.captured = Some(state);
        if let Some(made) = made {
            self.usage.add_unordered(&made.timeline, made.stamp);
        }
    }

    /// Where a buffer that was made with this resource and address is now.
    #[inline]
    pub(crate) fn locate(self: &Arc<Self>, address: u64) -> (&Arc<Self>, u64) {
        let moved = self.captured.as_ref().and_then(|state| state.new_place(address));
        moved.unwrap_or((self, address))
    }

    /// How many bytes a view of the whole has now.
    #[inline]
    pub(crate) fn current_bytes(&self) -> usize {
        #[cfg(feature = "vmm")]
        return self.bytes - self.growth.room();
        #[cfg(not(feature = "vmm"))]
        self.bytes
    }

    /// A resource that is ready at once, and drops `value` after its last use.
    pub(crate) fn owning(device: &Device, bytes: usize, value: impl Send + Sync + 'static) -> Self {
        Self::new(device, bytes, None, Backing::Owned(Box::new(value)))
    }
}

impl Drop for Resource {
    #[inline]
    fn drop(&mut self) {
        let backing = std::mem::take(&mut self.backing);
        if process::forked() {
            return std::mem::forget((
                backing,
                std::mem::replace(&mut self.usage, Usage::new(None)),
            ));
        }
        let mut last_uses = self.usage.finish();
        // Such memory is freed as `cuMemFreeAsync` would: after all that its stream has queued.
        if let (Backing::Pooled(_), LastUses::OneStream(last)) = (&backing, &mut last_uses) {
            last.to_tail |= *self.is_address_taken.get_mut();
        }
        release(&self.device, last_uses, backing);
    }
}

impl std::fmt::Debug for Resource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Resource").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

/// One use that a piece of work makes of a resource.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use<'a> {
    pub(crate) resource: &'a Arc<Resource>,
    pub(crate) range: ByteRange,
    pub(crate) access: Access,
    pub(crate) touch: Touch,
}

/// How a use's effect on the data differs from the range and access by which it is ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Touch {
    AsOrdered,
    /// It only reads a global. That is ordered as a write, since the module's kernels may write it.
    OnlyReads,
    /// Its view is empty. That is ordered as the whole, so that it follows the allocation.
    Nothing,
}

impl<'a> Use<'a> {
    #[inline]
    pub(crate) fn new(resource: &'a Arc<Resource>, range: ByteRange, access: Access) -> Self {
        Self { resource, range, access, touch: Touch::AsOrdered }
    }

    /// What the work does to the bytes of `range`.
    #[inline]
    pub(crate) fn access_to_data(self) -> Option<Access> {
        match self.touch {
            Touch::AsOrdered => Some(self.access),
            Touch::OnlyReads => Some(Access::Read),
            Touch::Nothing => None,
        }
    }

    #[inline]
    pub(crate) fn whole(resource: &'a Arc<Resource>, access: Access) -> Self {
        Self::new(resource, ByteRange::ALL, access)
    }

    #[inline]
    pub(crate) fn request(self) -> Request<'a, Timeline> {
        Request { usage: &self.resource.usage, range: self.range, access: self.access }
    }

    pub(crate) fn keep(self) -> KeptUse {
        KeptUse { resource: self.resource.clone(), range: self.range, access: self.access }
    }

    /// Like [`Self::keep`], for a use that outlasts the borrow of its view. A `GrowableBuffer` then
    /// keeps those bytes mapped when it shrinks.
    pub(crate) fn keep_mapped(self) -> KeptUse {
        #[cfg(feature = "vmm")]
        self.resource.growth.note_captured(self.range);
        self.keep()
    }
}

impl PartialEq for Use<'_> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.resource, other.resource)
            && (self.range, self.access) == (other.range, other.access)
    }
}

/// A [`Use`] that keeps its resource alive, as a graph's do.
pub(crate) struct KeptUse {
    resource: Arc<Resource>,
    range: ByteRange,
    access: Access,
}

impl KeptUse {
    pub(crate) fn as_use(&self) -> Use<'_> {
        Use::new(&self.resource, self.range, self.access)
    }
}

/// Sorts uses by resource, without repeats, and with at most [`MOST_RANGES`] of each kind for one.
pub(crate) fn merge_uses(mut uses: Vec<Use<'_>>) -> Vec<Use<'_>> {
    let group = |of: &Use<'_>| (Arc::as_ptr(of.resource), std::cmp::Reverse(of.access));
    uses.sort_unstable_by_key(|of| (group(of), of.range));
    uses.dedup();
    if uses.len() > MOST_RANGES {
        for parts in uses.chunk_by_mut(|a, b| group(a) == group(b)) {
            if parts.len() > MOST_RANGES {
                let hull = parts.iter().fold(parts[0].range, |hull, part| hull.hull(part.range));
                parts.iter_mut().for_each(|part| part.range = hull);
            }
        }
        uses.dedup();
    }
    uses
}
