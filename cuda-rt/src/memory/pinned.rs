//! Host arrays that the device copies directly, and their pool.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Pod;

use super::{Pages, size_of_elements};
use crate::device::{Device, PerDevice, Slot, chores};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{self, lock};

/// The most memory of dropped pinned buffers that a device keeps for reuse.
const RETAINED: usize = 256 << 20;

#[derive(Debug, Default)]
struct Spare {
    /// Oldest first.
    pages: VecDeque<Pages>,
    bytes: usize,
}

struct Cache(Arc<Mutex<Spare>>);

impl PerDevice for Cache {
    const SLOT: Slot = Slot::Pinned;

    fn new(_: &Device) -> Result<Self> {
        Ok(Self(Arc::default()))
    }
}

/// Pages that go back to the pool when dropped.
#[derive(Debug)]
pub(crate) struct Lease {
    /// `None` for no bytes.
    pages: Option<Pages>,
    pool: Weak<Mutex<Spare>>,
}

impl Lease {
    /// Also says whether the pages are new, and so zeroed.
    fn new(device: &Device, call: &'static str, bytes: usize) -> Result<(Self, bool)> {
        process::check(call)?;
        let pool = &device.cache::<Cache>()?.0;
        let lease = |pages| Self { pages, pool: Arc::downgrade(pool) };
        if bytes == 0 {
            return Ok((lease(None), true));
        }
        let reuse = || {
            let mut spare = lock(pool);
            let at =
                spare.pages.iter().rposition(|pages| pages.size() == Pages::size_for(bytes))?;
            spare.bytes -= spare.pages[at].size();
            spare.pages.remove(at)
        };
        let reused = reuse().or_else(|| {
            chores::tidy();
            reuse()
        });
        if reused.is_some() {
            return Ok((lease(reused), false));
        }
        let pages = match Pages::new(device.context(), call, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                let spare = std::mem::take(&mut *lock(pool));
                drop(spare);
                chores::run();
                Pages::new(device.context(), call, bytes)
            }
            pages => pages,
        };
        Ok((lease(Some(pages?)), true))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade().filter(|_| !process::forked()) else { return };
        let Some(pages) = self.pages.take_if(|pages| pages.size() <= RETAINED) else { return };
        // Dropped after the lock, since that may wait for the device.
        let mut evicted = Vec::new();
        let mut spare = lock(&pool);
        spare.bytes += pages.size();
        spare.pages.push_back(pages);
        while spare.bytes > RETAINED
            && let Some(oldest) = spare.pages.pop_front()
        {
            spare.bytes -= oldest.size();
            evicted.push(oldest);
        }
    }
}

/// A host array in page-locked memory, for copies that overlap with other work.
///
/// It is an ordinary slice until it moves into [`Stream::upload_async`] or
/// [`Stream::download_async`], which give it back at the end. Pinning is slow, so up to 256 MiB of
/// dropped buffers are kept for reuse.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// let mut pixels = cuda_rt::PinnedBuffer::<u8>::zeros(&device, 1 << 20)?;
/// pixels[0] = 255;
/// # Ok::<(), cuda_rt::Error>(())
/// ```
///
/// [`Stream::upload_async`]: crate::Stream::upload_async
/// [`Stream::download_async`]: crate::Stream::download_async
#[doc(alias = "cuMemHostAlloc", alias = "cuMemHostRegister", alias = "cudaMallocHost")]
pub struct PinnedBuffer<T> {
    lease: Lease,
    len: usize,
    capacity: usize,
    _device: Device,
    _elements: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    fn new(device: &Device, call: &'static str, len: usize) -> Result<(Self, bool)> {
        let (lease, zeroed) = Lease::new(device, call, size_of_elements::<T>(call, len)?)?;
        Ok((
            Self { lease, len, capacity: len, _device: device.clone(), _elements: PhantomData },
            zeroed,
        ))
    }

    /// `len` zeroed elements. Any device can copy them.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        let (mut buffer, zeroed) = Self::new(device, "PinnedBuffer::zeros", len)?;
        if !zeroed {
            bytemuck::fill_zeroes(&mut buffer);
        }
        Ok(buffer)
    }

    /// A pinned copy of `elements`.
    pub fn from_slice(device: &Device, elements: &[T]) -> Result<Self> {
        let (mut buffer, _) = Self::new(device, "PinnedBuffer::from_slice", elements.len())?;
        buffer.copy_from_slice(elements);
        Ok(buffer)
    }
}

impl<T> PinnedBuffer<T> {
    /// The length that it was made with.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Changes the length, up to the capacity, as for a short last batch. Elements past the length
    /// keep their values.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            let why = format!(
                "{len} elements exceed the capacity of {}; make a larger buffer",
                self.capacity
            );
            return Err(Error::invalid("PinnedBuffer::set_len", why));
        }
        self.len = len;
        Ok(())
    }

    /// Valid for the elements without borrowing them, so the device may use it after a move.
    pub(crate) fn start(&self) -> *mut T {
        self.lease.pages.as_ref().map_or(std::ptr::dangling_mut(), |pages| pages.start().cast())
    }

    pub(crate) fn into_lease(self) -> Lease {
        self.lease
    }
}

impl<T: Pod> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the pages are aligned and initialised, any bytes are a `T`, and the device uses
        // them only while a `Transfer` hides the buffer.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T: Pod> AsRef<[T]> for PinnedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for PinnedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer([{}; {}])", std::any::type_name::<T>(), self.len)
    }
}

static_assertions::assert_impl_all!(PinnedBuffer<u8>: Send, Sync);
