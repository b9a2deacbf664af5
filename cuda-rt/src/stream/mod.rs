//! Streams: queues of device work.
//!
//! The work itself is added by the modules that know it: `memory`, `copy`, `kernel` and so on.

mod callback;
pub(crate) mod capture;
mod queue;
mod spares;
mod turn;

use std::fmt;
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUstream, CUstream_flags};
pub(crate) use queue::{Queue, SLOTS};
pub(crate) use turn::{Borrow, Turn};

use crate::device::{Device, chores};
use crate::error::{Result, driver};

/// A queue of work that runs in order on a device.
///
/// Calls add work and return without waiting for it, unless their docs say otherwise. Work on
/// different streams runs concurrently, except where it shares a buffer: then a write is ordered
/// after all earlier uses, and a read after the last write. A clone is the same stream, and any
/// thread may use it. Work still runs after its stream is dropped.
///
/// ```no_run
/// # use cuda_rt::{Device, Stream};
/// let device = Device::new(0)?;
/// let (first, second) = (Stream::new(&device)?, Stream::new(&device)?);
/// let numbers = first.upload(&[1, 2, 3])?;
/// assert_eq!(second.download(&numbers)?, [1, 2, 3]); // Ordered after the upload.
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "CUstream", alias = "cudaStream_t")]
pub struct Stream(Arc<Queue>);

impl Stream {
    /// A stream of default priority. It never synchronises with the NULL stream.
    #[doc(alias = "cuStreamCreate", alias = "cudaStreamCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// A stream whose kernels go before those of streams with a **greater** number. The driver
    /// clamps the priority to [`Device::stream_priorities`].
    #[doc(alias = "cuStreamCreateWithPriority")]
    pub fn with_priority(device: &Device, priority: i32) -> Result<Self> {
        let _current = device.context().enter("Stream::new")?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0 as _;
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and then a new stream of this device that nothing else owns.
        unsafe {
            driver!(cuStreamCreateWithPriority(&mut raw, flags, priority))?;
            Ok(Self::from_queue(&Queue::new(device, raw, None)))
        }
    }

    pub(crate) fn from_queue(queue: &Arc<Queue>) -> Self {
        queue.add_handle();
        Self(queue.clone())
    }

    /// The device that runs the work.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// The priority that the driver granted.
    #[doc(alias = "cuStreamGetPriority")]
    pub fn priority(&self) -> Result<i32> {
        let _current = self.0.context().enter("Stream::priority")?;
        let mut priority = 0;
        // SAFETY: the stream is alive, and `priority` is writable.
        unsafe { driver!(cuStreamGetPriority(self.0.raw(), &mut priority)) }?;
        Ok(priority)
    }

    /// Waits for all work queued so far.
    #[doc(alias = "cuStreamSynchronize", alias = "cudaStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize("Stream::synchronize")?;
        chores::run();
        Ok(())
    }

    /// Whether all work queued so far has finished.
    #[doc(alias = "cuStreamQuery", alias = "cudaStreamQuery")]
    pub fn is_idle(&self) -> Result<bool> {
        const CALL: &str = "Stream::is_idle";
        let _current = self.0.context().enter(CALL)?;
        capture::refuse(CALL, "ask after the capture")?;
        self.0.turn(CALL)?.is_idle()
    }

    /// The driver's handle, valid while the stream lives: for binding another library to it once.
    /// Foreign work that touches our buffers belongs inside [`Stream::lend`].
    pub fn as_raw(&self) -> CUstream {
        self.0.raw()
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.0
    }
}

impl Device {
    /// The stream priorities, from the most urgent to the least: `-5..=0` on an H100.
    #[doc(alias = "cuCtxGetStreamPriorityRange")]
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let _current = self.context().enter("Device::stream_priorities")?;
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: both outputs are writable.
        unsafe { driver!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest)) }?;
        Ok(greatest..=least)
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        Self::from_queue(&self.0)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.0.remove_handle() {
            // Buffers may keep the queue for long, but it will need its attachment no more.
            if let Ok(_current) = self.0.context().enter("drop") {
                let detached =
                    self.0.prompt_turn().and_then(|mut turn| turn.detach().ok().flatten());
                if let Some((attachment, behind)) = detached {
                    chores::after(vec![behind], move || drop(attachment));
                }
            }
            chores::tidy();
        }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("raw", &self.0.raw()).field("device", self.device()).finish()
    }
}

static_assertions::assert_impl_all!(Stream: Send, Sync);
