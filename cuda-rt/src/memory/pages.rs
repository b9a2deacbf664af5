//! Pinned host memory.
//!
//! These are our own pages, registered, and not `cuMemHostAlloc`'s: they stay readable whatever
//! happens to the context.

use std::alloc::{self, Layout};

use cuda_sys::driver::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CUdeviceptr};

use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process::Raw;
use crate::driver::Context;
use crate::track::deferred;

/// The largest page size of the target, so that no two registrations share a page.
const PAGE: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
const HUGE_PAGE: usize = 2 << 20;

/// Initialised, pinned bytes. Whoever drops them has seen their last use end.
#[derive(Debug)]
pub(crate) struct Pages {
    context: Context,
    start: Raw<*mut u8>,
    layout: Layout,
}

impl Pages {
    /// The size that `bytes` are rounded up to: whole pages, in eight classes to a power of two.
    pub(super) fn size_for(bytes: usize) -> usize {
        let step = (1usize << bytes.max(1).ilog2().saturating_sub(3)).max(PAGE);
        bytes.max(1).checked_next_multiple_of(step).unwrap_or(usize::MAX)
    }

    /// Zeroed pages. [`pin_pages`](super::pin_pages) also makes room for them.
    pub(super) fn new(context: &Context, call: &'static str, bytes: usize) -> Result<Self> {
        let _current = context.enter(call)?;
        let no_memory = || {
            Error::new(ErrorKind::OutOfMemory, call, format!("no host memory for {bytes} bytes"))
        };
        let align = if bytes >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let layout =
            Layout::from_size_align(Self::size_for(bytes), align).map_err(|_| no_memory())?;
        // SAFETY: the size is not 0.
        let start = unsafe { alloc::alloc(layout) };
        if start.is_null() {
            return Err(no_memory());
        }
        advise_huge_pages(start, layout.size());
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is the allocation above, which `drop` unregisters before it frees it.
        let pinned =
            unsafe { driver!(cuMemHostRegister_v2(start.cast(), layout.size(), flags as _)) };
        if let Err(error) = pinned {
            // SAFETY: allocated above, and known to nothing else.
            unsafe { alloc::dealloc(start, layout) };
            return Err(error.with_detail(format_args!("pinning {bytes} bytes of host memory")));
        }
        // Only now, so that the driver has refused an absurd size before any page is touched.
        // SAFETY: the range is the allocation above.
        unsafe { start.write_bytes(0, layout.size()) };
        Ok(Self { context: context.clone(), start: Raw::new(start), layout })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.get()
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.layout.size()
    }
}

/// Where the device sees pinned memory. The context must be current.
pub(crate) fn device_address(start: *mut u8) -> Result<CUdeviceptr> {
    let mut address = 0;
    // SAFETY: `address` is writable, and the driver only looks `start` up.
    unsafe { driver!(cuMemHostGetDevicePointer_v2(&mut address, start.cast(), 0)) }?;
    Ok(address)
}

impl Drop for Pages {
    fn drop(&mut self) {
        let start = self.start;
        let layout = self.layout;
        // SAFETY: registered and allocated in `new`. Pages that stay registered are leaked.
        deferred::free_when_idle(&self.context, layout.size(), move || unsafe {
            driver!(cuMemHostUnregister(start.get().cast()))?;
            alloc::dealloc(start.get(), layout);
            Ok(())
        });
    }
}

/// Asks for huge pages within a fresh allocation, which makes its page faults several times cheaper.
pub(crate) fn advise_huge_pages(start: *mut u8, bytes: usize) {
    let skip = start.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        #[cfg(target_os = "linux")]
        {
            // SAFETY: this advice changes no contents, whatever the range.
            unsafe { libc::madvise(start.wrapping_add(skip).cast(), whole, libc::MADV_HUGEPAGE) };
        }
    }
}
