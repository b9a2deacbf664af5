//! A callback that reads a [`HostBuffer`].
//!
//! The callback counts as a read of the buffer, so writes on any stream, and mappings, are ordered
//! against it. Two cases escape that order:
//!
//! - After a device fault the callback counts as finished while it may still be running. So it keeps
//!   the memory itself while it reads.
//! - Another thread's replay may overlap a library's work on the buffer. So the user's closure gets a
//!   copy, which nothing changes while it is borrowed.
//!
//! The closure must not get what an aborted collective wrote. When it runs, the buffer's taints are those
//! of the last *queued* write, which may be a later one. So the callback also counts as writing a resource
//! with no memory, which gathers the taints of its input and which nothing else overwrites.

use std::sync::Arc;

use bytemuck::Pod;

use super::HostBuffer;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::source_line::SourceLine;
use crate::device::{Resource, ResourceKind, Use};
use crate::stream::Stream;
use crate::track::Access;

impl Stream {
    /// Like [`Stream::repeatable_callback`], and `callback` gets a copy of the elements of `buffer`. It is ordered
    /// as a kernel that reads them: it sees every earlier write, and later writes wait until it returns.
    ///
    /// In a capture it runs at each replay. So a graph can hand each step's result to the host, while
    /// further replays are queued behind it.
    ///
    /// It is skipped after a device fault, and if the elements come from a collective that has lost a peer.
    /// A wait for the stream then gives the error.
    ///
    /// ```no_run
    /// # use cuda_rt::{host::HostBuffer, *};
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let token = stream.upload(&[7u32])?;
    /// let mut on_host = HostBuffer::<u32>::zeros(stream.device(), 1)?;
    /// let (sender, tokens) = std::sync::mpsc::channel();
    /// let (step, ()) = stream.capture(|stream| {
    ///     stream.copy(&mut on_host, &token)?;
    ///     stream.read_in_callback(&on_host, move |token| _ = sender.send(token[0]))
    /// })?;
    /// stream.replay(&step)?;
    /// assert_eq!(tokens.recv(), Ok(7));
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Capture`](crate::ErrorKind::Capture) in a conditional's body and in another library's capture,
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for the copy, and those
    /// of [queued work](crate::Error#errors-of-queued-work).
    #[track_caller]
    pub fn read_in_callback<T: Pod + Send>(
        &self,
        buffer: &HostBuffer<T>,
        mut callback: impl FnMut(&[T]) + Send + 'static,
    ) -> Result<()> {
        const CALL: &str = "Stream::read_in_callback";
        let _line = SourceLine::enter();
        let start = buffer.0.on_host;
        let memory = buffer.0.memory.clone();
        let len = buffer.len();
        let mut copy = Vec::new();
        if copy.try_reserve_exact(len).is_err() {
            let why = format!("the host has no room for a copy of {len} elements");
            return Err(Error::new(ErrorKind::OutOfMemory, CALL, why));
        }
        copy.resize(len, T::zeroed());
        let result = Resource::new(self.device(), 0, None, None);
        let result = Arc::new(result.with_kind(ResourceKind::HostMemory));
        // Unlike the resource, these do not keep the device open.
        let taints = result.taints.share();
        let read = move || {
            if taints.any_has_failed() {
                return;
            }
            let Some(memory) = memory.upgrade() else { return };
            // SAFETY: `memory` keeps the elements valid, `copy` is as long, and any bytes are a `T`.
            unsafe { start.get().copy_to_nonoverlapping(copy.as_mut_ptr(), len) };
            drop(memory);
            callback(&copy);
        };
        let uses = [buffer.view().region().read(), Use::whole(&result, Access::Write)];
        self.repeatable_callback_on(Box::new(read), &uses, CALL)
    }
}
