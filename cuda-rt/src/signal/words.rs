//! Where signals live: many words to one allocation, since the driver refuses pool memory for them.
//!
//! Each word has a cache line, so that polling it does not slow its neighbours. A slab is kept until
//! its device is closed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cuda_sys::driver::CUdeviceptr;

use super::SignalWord;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::base::time::LONG_PATIENCE;
use crate::device::{Device, Local, Resource, Use, Waited};
use crate::memory::slabs::{CACHE_LINE, Part, Slabs};
use crate::memory::{allocate_plain, device_address, pin_pages};
use crate::stream::{Operation, capture, submit};
use crate::track::Access;
use crate::track::deferred::{self, Collect};

const SLAB_BYTES: usize = 64 << 10;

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
        let word = self.0.get();
        let value = value.into();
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

struct Slab {
    address: CUdeviceptr,
    /// Null for device memory.
    on_host: Raw<*mut u8>,
    _memory: Box<dyn Send + Sync>,
}

type WordPool = Arc<Mutex<Slabs<Slab>>>;

/// A device's words.
struct WordPools {
    on_host: WordPool,
    on_device: WordPool,
}

impl Local for WordPools {
    fn new(_: &Device) -> Result<Self> {
        let new_pool = || Arc::new(Mutex::new(Rank::Leaf, Slabs::default()));
        Ok(Self { on_host: new_pool(), on_device: new_pool() })
    }
}

/// One word, which goes back to its pool when dropped.
pub(super) struct PooledWord {
    pool: WordPool,
    part: Part,
    address: CUdeviceptr,
    /// Meaningless for device memory.
    on_host: Raw<*mut u8>,
}

impl PooledWord {
    /// An unused word of the pool, or else the first of a slab from `new_slab`.
    fn new(pool: &WordPool, new_slab: impl FnOnce() -> Result<Slab>) -> Result<Self> {
        if let Some(word) = Self::reuse(pool) {
            return Ok(word);
        }
        deferred::collect(Collect::NonBlocking);
        if let Some(word) = Self::reuse(pool) {
            return Ok(word);
        }
        let slab = new_slab()?;
        let Slab { address, on_host, .. } = slab;
        let part = pool.lock().add_and_take(slab, SLAB_BYTES, CACHE_LINE);
        Ok(Self { pool: pool.clone(), part, address, on_host })
    }

    fn reuse(pool: &WordPool) -> Option<Self> {
        let mut slabs = pool.lock();
        let (part, slab) = slabs.take(CACHE_LINE)?;
        let address = slab.address + part.offset as CUdeviceptr;
        let on_host = Raw::new(slab.on_host.get().wrapping_add(part.offset));
        Some(Self { pool: pool.clone(), part, address, on_host })
    }

    pub(super) fn address(&self) -> CUdeviceptr {
        self.address
    }
}

impl Drop for PooledWord {
    fn drop(&mut self) {
        if !process::forked() {
            self.pool.lock().free(self.part);
        }
    }
}

/// A word of pinned memory that holds any value, and where the host sees it.
pub(super) fn on_host(device: &Device, call: &'static str) -> Result<(PooledWord, HostWord)> {
    let _current = device.context().enter(call)?;
    let pooled = PooledWord::new(&device.local::<WordPools>()?.on_host, || {
        let pages = pin_pages(device, call, SLAB_BYTES)?;
        let address = device_address(pages.start())?;
        Ok(Slab { address, on_host: Raw::new(pages.start()), _memory: Box::new(pages) })
    })?;
    let word = HostWord(pooled.on_host);
    Ok((pooled, word))
}

/// A word of device memory that holds any value.
pub(super) fn on_device(device: &Device, call: &'static str) -> Result<PooledWord> {
    let _current = device.context().enter(call)?;
    PooledWord::new(&device.local::<WordPools>()?.on_device, || {
        // SAFETY: `address` is writable.
        let (memory, address) = allocate_plain(device, call, SLAB_BYTES, |address| unsafe {
            driver!(cuMemAlloc_v2(address, SLAB_BYTES))
        })?;
        Ok(Slab { address, on_host: Raw::new(std::ptr::null_mut()), _memory: Box::new(memory) })
    })
}

/// Sets a new word in device memory, clear of the user's streams, and waits for that.
///
/// # Safety
/// `word` owns the 8 bytes at `address`.
pub(super) unsafe fn write_first_value(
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
        word.device.after_wait(Waited::ByPolling);
        return Ok(());
    }
    let why =
        format!("its value is not written after {LONG_PATIENCE:?}; too many streams may be held");
    Err(Error::new(ErrorKind::TimedOut, call, why))
}
