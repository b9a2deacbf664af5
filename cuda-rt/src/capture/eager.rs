//! Real work in the middle of a capture.

use super::{IS_ACTIVE, is_active};
use crate::device::Device;
use crate::error::Result;
use crate::stream::Stream;

/// Keeps this thread's work out of its capture, until it is dropped.
struct Paused {
    was_active: bool,
}

impl Paused {
    fn new() -> Self {
        Self { was_active: IS_ACTIVE.replace(false) }
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        IS_ACTIVE.set(self.was_active);
    }
}

/// Does real work on the device's internal stream, also in the middle of a capture.
pub(crate) fn eagerly<T>(device: &Device, work: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
    let _paused = Paused::new();
    work(&device.internal_stream())
}

impl Stream {
    /// Runs `work` for real, even in a capture. This is for set-up on first use, such as the upload of
    /// a table, which would otherwise happen only when that one graph is replayed.
    ///
    /// Outside a capture `work` gets this stream. Inside one it gets a new stream, and may wait for it.
    /// What it reads has the values from before the capture, since captured work has not run.
    ///
    /// ```no_run
    /// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
    /// let (_graph, table) = stream.capture(|stream| stream.eagerly(|now| now.upload(&[1, 2])))?;
    /// assert_eq!(stream.download(&table)?, [1, 2]); // With no replay.
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `work` and of [`Stream::new`]. In `work`, a stream that the capture has taken in gives
    /// a [`Capture`](crate::ErrorKind::Capture) error, and so does another capture.
    pub fn eagerly<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        if !is_active() {
            return work(self);
        }
        let _paused = Paused::new();
        work(&Stream::new(self.device())?)
    }
}
