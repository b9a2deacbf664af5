//! Real work in the middle of a capture.

use super::{Nested, is_active, with};
use crate::base::error::{Error, Result};
use crate::base::thread::{CAPTURING, Capturing};
use crate::device::{Device, ResourceKind, Use};
use crate::stream::Stream;
use crate::track::Access;

/// Keeps this thread's work out of its capture, until it is dropped.
pub(crate) struct Paused {
    before: Capturing,
    /// Dropped after `before` has been put back, since its drop may end the capture.
    _nested: Nested,
}

impl Paused {
    pub(crate) fn new() -> Self {
        let before = CAPTURING.get();
        if before == Capturing::Yes {
            CAPTURING.set(Capturing::Paused);
        }
        Self { before, _nested: Nested::enter() }
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        CAPTURING.set(self.before);
    }
}

/// Refuses a use by real work that would have to follow work that this thread has captured.
pub(super) fn check_order(call: &'static str, real: Use<'_>) -> Result<()> {
    let real = match real.resource.kind {
        // Set-up and captured work share libraries' handles freely.
        ResourceKind::Object => return Ok(()),
        // Any launch counts as reading its module's globals. Set-up may still write one after that.
        ResourceKind::Module => Use { access: Access::Read, ..real },
        _ => real,
    };
    let conflicts = with(call, |session| {
        session.uses.note_set_up(real.resource);
        Ok(session.uses.conflicts_with(real))
    });
    if conflicts.unwrap_or(false) {
        let why = "this would run before captured work that writes the same bytes, or that reads \
            what this writes; move that work into `Stream::eagerly` too, or capture this";
        return Err(Error::capture(call, why));
    }
    Ok(())
}

/// Does real work on the device's internal stream, also in the middle of a capture.
pub(crate) fn eagerly<T>(device: &Device, work: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
    let _paused = Paused::new();
    work(&Stream::internal(device))
}

impl Stream {
    /// Runs `work` for real, even in a capture. This is for set-up on first use, such as the upload of
    /// a table, which would otherwise happen only when that one graph is replayed.
    ///
    /// Outside a capture `work` gets this stream. Inside one it gets a new stream, and may wait for it.
    /// A buffer that `work` fills keeps those values for every replay.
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
    /// a [`Capture`](crate::ErrorKind::Capture) error, and so does another capture. So does a call that
    /// would have to follow captured work, which has not run: one that uses bytes which that work
    /// writes, or writes bytes which it reads. In a pool or a conditional's body, allocate the
    /// buffers that `work` uses before the capture or in `work`.
    pub fn eagerly<R>(&self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        if !is_active() {
            return work(self);
        }
        let _paused = Paused::new();
        work(&Stream::new(self.device())?)
    }
}
