//! Where signals live: many words to one allocation, since the driver refuses pool memory for them.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use cuda_sys::driver::CUdeviceptr;

use super::SignalWord;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process::Raw;
use crate::base::sync::{Mutex, Rank};
use crate::base::time::LONG_PATIENCE;
use crate::device::{Device, Local, Resource, Use};
use crate::memory::{Pages, allocate_plain};
use crate::stream::{Operation, capture, submit};
use crate::track::Access;
use crate::track::deferred::{self, Collect};

const SLAB: usize = 64 << 10;
/// A cache line each, so that polling one word does not slow its neighbours.
const STRIDE: usize = 64;

/// A word of pinned memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostWord(pub(super) Raw<*mut u8>);

impl HostWord {
    /// # Safety
    /// The word is in use, and the host uses it at this width only.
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

#[derive(Clone)]
struct Place {
    address: CUdeviceptr,
    /// Null in device memory.
    host: HostWord,
    _slab: Arc<dyn Send + Sync>,
}

type Free = Arc<Mutex<Vec<Place>>>;

/// One word, which goes back to its pool when dropped.
pub(super) struct PooledWord(Place, Weak<Mutex<Vec<Place>>>);

impl PooledWord {
    pub(super) fn address(&self) -> CUdeviceptr {
        self.0.address
    }
}

impl Drop for PooledWord {
    fn drop(&mut self) {
        if let Some(free) = self.1.upgrade() {
            free.lock().push(self.0.clone());
        }
    }
}

/// A device's unused words.
struct WordPool {
    on_host: Free,
    on_device: Free,
}

impl Local for WordPool {
    fn new(_: &Device) -> Result<Self> {
        let free = || Arc::new(Mutex::new(Rank::Leaf, Vec::new()));
        Ok(Self { on_host: free(), on_device: free() })
    }
}

/// `grow` returns the first place of a new slab.
fn take(free: &Free, grow: impl FnOnce() -> Result<Place>) -> Result<PooledWord> {
    let pop = || free.lock().pop();
    let spare = pop().or_else(|| {
        deferred::collect(Collect::NonBlocking);
        pop()
    });
    let place = match spare {
        Some(place) => place,
        None => {
            let first = grow()?;
            free.lock().extend((STRIDE..SLAB).step_by(STRIDE).rev().map(|offset| Place {
                address: first.address + offset as CUdeviceptr,
                host: HostWord(Raw::new(first.host.0.get().wrapping_add(offset))),
                ..first.clone()
            }));
            first
        }
    };
    Ok(PooledWord(place, Arc::downgrade(free)))
}

pub(super) fn on_host(device: &Device, call: &'static str) -> Result<(PooledWord, HostWord)> {
    let _current = device.context().enter(call)?;
    let pooled = take(&device.local::<WordPool>()?.on_host, || {
        let pages = Pages::new(device.context(), call, SLAB)?;
        Ok(Place {
            address: pages.device_address()?,
            host: HostWord(Raw::new(pages.start())),
            _slab: Arc::new(pages),
        })
    })?;
    let word = pooled.0.host;
    Ok((pooled, word))
}

pub(super) fn on_device(device: &Device, call: &'static str) -> Result<PooledWord> {
    let _current = device.context().enter(call)?;
    take(&device.local::<WordPool>()?.on_device, || {
        // SAFETY: `address` is writable.
        let (slab, address) = allocate_plain(device, call, SLAB, |address| unsafe {
            driver!(cuMemAlloc_v2(address, SLAB))
        })?;
        Ok(Place { address, host: HostWord(Raw::new(null_mut())), _slab: Arc::new(slab) })
    })
}

/// Sets a new word in device memory, clear of the user's streams, and waits for that.
pub(super) fn write_first_value(
    call: &'static str,
    word: &Arc<Resource>,
    address: CUdeviceptr,
    value: u64,
) -> Result<()> {
    let operation = Operation { count: 2, ..Operation::new(call) };
    let end = capture::eagerly(&word.device, |internal| {
        submit(internal, operation, [Use::whole(word, Access::Write)], |guard| {
            // SAFETY: the word is 8 bytes long, and the stream may write it.
            unsafe {
                driver!(cuMemsetD32Async(address, value as u32, 1, guard.raw()))?;
                driver!(cuMemsetD32Async(address + 4, (value >> 32) as u32, 1, guard.raw()))?;
            }
            guard.checkpoint(call)
        })
    })?;
    if end.position.poll(call, |waited| waited > LONG_PATIENCE)? {
        return Ok(());
    }
    let why =
        format!("its value is not written after {LONG_PATIENCE:?}; too many streams may be held");
    Err(Error::new(ErrorKind::TimedOut, call, why))
}
