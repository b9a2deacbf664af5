//! The memory under a growable buffer: reserved addresses, of which the first are mapped.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cuda_sys::driver::CUdeviceptr;

use super::RESIZE;
use crate::base::error::Result;
use crate::base::sync::{Mutex, Rank};
use crate::device::{Backing, Device, Resource, ResourceKind, StaysMapped, Use, with_reclaim};
use crate::memory::virtual_range::VirtualRange;
use crate::memory::{Holder, Page, map_pages};
use crate::track::deferred::{When, defer};
use crate::track::{Access, ByteRange, LastUses};

/// Only whole pages can be unmapped. So each is at most this share of all before it, and at most
/// [`LARGEST_PAGE`], which is what a shrink can fail to give back.
const PAGE_SHARE: usize = 8;
const LARGEST_PAGE: usize = 256 << 20;

pub(super) struct Pages {
    resource: Arc<Resource>,
    shared: Arc<Shared>,
    address: CUdeviceptr,
}

impl Pages {
    /// Reserves addresses for `bytes`, and maps none.
    pub(super) fn reserve(device: &Device, call: &'static str, bytes: usize) -> Result<Self> {
        let range = Arc::new(VirtualRange::reserve(device, call, bytes)?);
        let address = range.start();
        let claims =
            Claims { address, granularity: range.granularity(), bytes: 0, by_end: BTreeMap::new() };
        let memory = Memory { range, pages: Vec::new(), shrinks: BTreeMap::new(), next_shrink: 0 };
        let memory = Mutex::new(Rank::Object, memory);
        let claims = Mutex::new(Rank::Leaf, claims);
        let shared = Arc::new(Shared { memory, claims });
        let resource = Resource::new(device, 0, None, Some(Box::new(shared.clone())));
        let resource = Arc::new(resource.with_kind(ResourceKind::DeviceMemory));
        Ok(Self { resource, shared, address })
    }

    #[inline]
    pub(super) fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    #[inline]
    pub(super) fn address(&self) -> CUdeviceptr {
        self.address
    }

    pub(super) fn mapped_bytes(&self) -> usize {
        self.shared.memory.lock().mapped()
    }

    /// Changes the bytes in use from `before` to `bytes`, which is within the reservation.
    pub(super) fn resize(&mut self, before: usize, bytes: usize) -> Result<()> {
        let device = &self.resource.device;
        if bytes > before {
            let grow = || self.shared.memory.lock().grow_to(device, bytes);
            with_reclaim(device, bytes - before, grow)?;
        }
        if bytes < before {
            let cut_off =
                ByteRange { start: self.address + bytes as u64, end: self.address + before as u64 };
            self.resource.taints.clear(cut_off, before);
        }
        self.resource.set_bytes(bytes);
        let needed = self.shared.claims.lock().resize(bytes);
        self.release_past(needed);
        Ok(())
    }

    /// Unmaps the pages past the first `bytes`, after the work that is queued now.
    fn release_past(&self, bytes: usize) {
        let mut memory = self.shared.memory.lock();
        if memory.pages_for(bytes) == memory.pages.len() {
            return;
        }
        let id = memory.next_shrink;
        memory.next_shrink += 1;
        memory.shrinks.insert(id, bytes);
        drop(memory);
        let shared = self.shared.clone();
        let mut last_uses = self.resource.usage.unfinished(ByteRange::ALL);
        last_uses.extend(Use::whole(&self.resource, Access::Write).open_loans());
        defer(When::After(last_uses), move || {
            let mut memory = shared.memory.lock();
            if let Some(keep) = memory.shrinks.remove(&id) {
                // SAFETY: the work from before the shrink has ended. Later work keeps below `keep`,
                // and so does all that holds some of the buffer.
                unsafe { memory.shrink_to(keep) };
            }
        });
    }
}

/// What a buffer shares with its resource.
struct Shared {
    memory: Mutex<Memory>,
    claims: Mutex<Claims>,
}

/// The bytes that graphs, textures and tensor maps have been given.
struct Claims {
    address: CUdeviceptr,
    granularity: usize,
    /// The buffer's length, which is as far as a use of all of it reaches.
    bytes: usize,
    /// By the offset at which they end, rounded up to the granularity.
    by_end: BTreeMap<usize, Weak<()>>,
}

impl Claims {
    fn add(&mut self, range: ByteRange) -> StaysMapped {
        let end = range.end.saturating_sub(self.address).min(self.bytes as u64) as usize;
        let shared_claim = self.by_end.entry(end.next_multiple_of(self.granularity)).or_default();
        let claim = shared_claim.upgrade().unwrap_or_default();
        *shared_claim = Arc::downgrade(&claim);
        claim
    }

    /// Notes the buffer's new length. Returns how many bytes must stay mapped.
    fn resize(&mut self, bytes: usize) -> usize {
        self.bytes = bytes;
        while let Some(last) = self.by_end.last_entry() {
            if last.get().strong_count() > 0 {
                return bytes.max(*last.key());
            }
            last.remove();
        }
        bytes
    }
}

impl Backing for Arc<Shared> {
    fn release(self: Box<Self>, _: &Device, last_uses: LastUses) {
        defer(When::Unused(last_uses.into_vec()), move || drop(self));
    }

    fn keep_mapped(&self, range: ByteRange) -> Option<StaysMapped> {
        Some(self.claims.lock().add(range))
    }
}

struct Memory {
    range: Arc<VirtualRange>,
    /// Side by side, from the start of the range.
    pages: Vec<Page>,
    /// For each shrink that waits for earlier work, the most bytes that were in use since.
    shrinks: BTreeMap<u64, usize>,
    next_shrink: u64,
}

impl Memory {
    fn mapped(&self) -> usize {
        self.pages.last().map_or(0, |last| last.offset() + last.bytes())
    }

    /// How many pages hold some of the first `bytes`.
    fn pages_for(&self, bytes: usize) -> usize {
        self.pages.partition_point(|page| page.offset() < bytes)
    }

    /// Unmaps each page that lies wholly past the first `bytes`.
    ///
    /// # Safety
    /// The host has seen every use of those pages end, and no more can be queued.
    unsafe fn shrink_to(&mut self, bytes: usize) {
        self.pages.truncate(self.pages_for(bytes));
    }

    /// Maps the first `bytes`, or changes nothing.
    fn grow_to(&mut self, device: &Device, bytes: usize) -> Result<()> {
        let offsets = self.mapped()..bytes.next_multiple_of(self.range.granularity());
        if !offsets.is_empty() {
            let page_bytes_at = |offset: usize| (offset / PAGE_SHARE).min(LARGEST_PAGE);
            let pages =
                map_pages(device, RESIZE, Holder::Growable, &self.range, offsets, page_bytes_at)?;
            self.pages.extend(pages);
        }
        self.shrinks.values_mut().for_each(|keep| *keep = bytes.max(*keep));
        Ok(())
    }
}
