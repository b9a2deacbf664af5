//! Where signals live: many words to one allocation, since the driver refuses pool memory for them.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cuda_sys::driver::{CUdeviceptr, CUstream, CUstream_flags};

use super::SignalWord;
use crate::device::{Context, Device, Fence, Holds, PerDevice, Slot, chores};
use crate::error::{Result, driver};
use crate::memory::{Pages, allocate_plain};
use crate::process::{self, Raw, lock};
use crate::wait::{self, Watch};

const SLAB: usize = 64 << 10;
/// A cache line each, so that polling one word does not slow its neighbours.
const STRIDE: usize = 64;
/// A new word's value is written at once, unless the device's queues are all behind waits.
const WRITE_LIMIT: Duration = Duration::from_secs(10);

/// A word of pinned memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostWord(Raw<*mut u8>);

impl HostWord {
    /// # Safety
    /// The word is leased, and the host uses it at this width only.
    pub(super) unsafe fn load<W: SignalWord>(self) -> W {
        let word = self.0.get();
        // SAFETY: the word is aligned, and the caller vouches for the rest.
        W::truncate(unsafe {
            if W::WIDE {
                AtomicU64::from_ptr(word.cast()).load(Ordering::Acquire)
            } else {
                AtomicU32::from_ptr(word.cast()).load(Ordering::Acquire).into()
            }
        })
    }

    /// # Safety
    /// As for [`Self::load`].
    pub(super) unsafe fn store<W: SignalWord>(self, value: W) {
        let (word, value) = (self.0.get(), value.into());
        // SAFETY: as in `load`.
        unsafe {
            if W::WIDE {
                AtomicU64::from_ptr(word.cast()).store(value, Ordering::Release);
            } else {
                AtomicU32::from_ptr(word.cast()).store(value as u32, Ordering::Release);
            }
        }
    }
}

#[derive(Clone, Debug)]
struct Place {
    address: CUdeviceptr,
    /// Null in device memory.
    host: HostWord,
    _slab: Arc<dyn Any + Send + Sync>,
}

type Free = Arc<Mutex<Vec<Place>>>;

/// One word, which can be leased again after this is dropped.
#[derive(Debug)]
pub(super) struct Lease(Place, Weak<Mutex<Vec<Place>>>);

impl Lease {
    pub(super) fn address(&self) -> CUdeviceptr {
        self.0.address
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(free) = self.1.upgrade() {
            lock(&free).push(self.0.clone());
        }
    }
}

struct Words {
    context: Context,
    on_host: Free,
    on_device: Free,
    /// Writes the first values of words in device memory, clear of the user's streams.
    writer: Mutex<Option<Raw<CUstream>>>,
}

impl PerDevice for Words {
    const SLOT: Slot = Slot::Words;

    fn new(device: &Device) -> Result<Self> {
        let (on_host, on_device, writer) = Default::default();
        Ok(Self { context: device.context().clone(), on_host, on_device, writer })
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        if let Some(writer) = lock(&self.writer).take() {
            // SAFETY: the stream is ours, and this is its last use.
            self.context.destroy(move || unsafe { driver!(cuStreamDestroy_v2(writer.get())) });
        }
    }
}

/// `grow` returns the first place of a new slab.
fn lease(free: &Free, grow: impl FnOnce() -> Result<Place>) -> Result<Lease> {
    let take = || lock(free).pop();
    let spare = take().or_else(|| {
        chores::tidy();
        take()
    });
    let place = match spare {
        Some(place) => place,
        None => {
            let first = grow()?;
            lock(free).extend((STRIDE..SLAB).step_by(STRIDE).rev().map(|offset| Place {
                address: first.address + offset as CUdeviceptr,
                host: HostWord(Raw::new(first.host.0.get().wrapping_add(offset))),
                ..first.clone()
            }));
            first
        }
    };
    Ok(Lease(place, Arc::downgrade(free)))
}

pub(super) fn on_host(device: &Device, call: &'static str) -> Result<(Lease, HostWord)> {
    let _current = device.context().enter(call)?;
    let lease = lease(&device.cache::<Words>()?.on_host, || {
        let pages = Pages::new(device.context(), call, SLAB)?;
        Ok(Place {
            address: pages.device_address()?,
            host: HostWord(Raw::new(pages.start())),
            _slab: Arc::new(pages),
        })
    })?;
    let word = lease.0.host;
    Ok((lease, word))
}

pub(super) fn on_device(device: &Device, call: &'static str, value: u64) -> Result<Lease> {
    let _current = device.context().enter(call)?;
    let words = device.cache::<Words>()?;
    let mut lease = lease(&words.on_device, || {
        // SAFETY: `address` is writable.
        let (slab, address) = allocate_plain(device, call, SLAB, |address| unsafe {
            driver!(cuMemAlloc_v2(address, SLAB))
        })?;
        Ok(Place { address, host: HostWord(Raw::new(null_mut())), _slab: Arc::new(slab) })
    })?;
    let writer = words.writer()?;
    // SAFETY: the word is ours and 8 bytes long, and the stream lives as long as the device.
    let (written, fence) = unsafe {
        let low = driver!(cuMemsetD32Async(lease.address(), value as u32, 1, writer));
        let high = driver!(cuMemsetD32Async(lease.address() + 4, (value >> 32) as u32, 1, writer));
        (low.and(high), Fence::record(device.context(), writer, false, Holds::default()))
    };
    let fence = match fence {
        Ok(fence) => Arc::new(fence),
        Err(error) => {
            // A write may be queued, so the word is never leased again. Freeing its slab waits.
            lease.1 = Weak::new();
            return Err(error);
        }
    };
    match written.and_then(|()| wait::block(call, &Written(fence.clone()), WRITE_LIMIT)) {
        Ok(()) => Ok(lease),
        Err(error) => {
            chores::after(vec![fence], move || drop(lease));
            Err(error)
        }
    }
}

struct Written(Arc<Fence>);

impl Watch for Written {
    fn outcome(&self) -> Option<Result<()>> {
        self.0.query("Signal::new").map(|done| done.then_some(())).transpose()
    }
}

impl Words {
    fn writer(&self) -> Result<CUstream> {
        let mut writer = process::lock(&self.writer);
        if let Some(writer) = *writer {
            return Ok(writer.get());
        }
        let (mut raw, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING.0 as _);
        // SAFETY: `raw` is writable.
        unsafe { driver!(cuStreamCreateWithPriority(&mut raw, flags, 0)) }?;
        Ok(writer.insert(Raw::new(raw)).get())
    }
}
