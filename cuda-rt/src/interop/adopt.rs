//! Taking in other libraries' handles.
//!
//! Each comes with an owner: any value that keeps the handle alive, or `()`. We drop it after our
//! last use of the handle has ended on the device, in the next call that waits while no gate, signal
//! wait, callback or capture is pending.

use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys::driver::{CUdeviceptr, CUevent, CUfunction, CUstream};

use crate::base::error::{Error, Result, driver};
use crate::device::{Device, Resource};
use crate::kernel::Kernel;
use crate::memory::{DeviceBuffer, size_of_elements};
use crate::signal::{Signal, SignalWord};
use crate::stream::{Event, Stream, capture};
use crate::track::deferred::{self, Owner};
use crate::track::{FIRST, Position, QueueHandle, TrackedEvent};

impl Stream {
    /// Adopts another library's stream, or the NULL stream, and keeps `owner` until its work ends.
    /// While a handle lives, work that must follow ours on this stream follows all that it holds.
    ///
    /// `CU_STREAM_PER_THREAD` is the calling thread's stream. Other threads may use and drop the buffers
    /// that it has worked on, and drop the handle, but their calls on the stream itself fail with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput). Adopt it once on each thread.
    ///
    /// For the number that `__dlpack__` is given, see `dlpack::consumer_stream`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a stream of another context.
    ///
    /// # Safety
    /// `raw` is valid until we drop `owner`: at the latest, until this handle and all that was used
    /// on it are dropped, and the device has been synchronised. If another library captures the
    /// stream, what we use in its graph is dropped either by the capturing thread during that capture,
    /// or after the last replay.
    pub unsafe fn from_raw(
        device: &Device,
        raw: CUstream,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        const CALL: &str = "Stream::from_raw";
        let _current = device.context().enter(CALL)?;
        let number = raw.addr().cast_signed();
        if number < 0 {
            let why =
                format!("{number} is no stream; for DLPack's -1, use `dlpack::consumer_stream`");
            return Err(Error::invalid(CALL, why));
        }
        let mut context = std::ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and `context` is writable.
        unsafe { driver!(cuStreamGetCtx(raw, &mut context)) }?;
        if context != device.as_raw() {
            let why =
                format!("the stream is not in the primary context of device {}", device.ordinal());
            return Err(Error::invalid(CALL, why));
        }
        // SAFETY: the stream is in this context, and the caller promises that `owner` keeps it alive.
        let queue = unsafe { QueueHandle::adopt(device.context(), CALL, raw, Owner::new(owner)) }?;
        Ok(Self::from_queue(device, queue))
    }
}

impl Event {
    /// Adopts another library's event, and keeps `owner` while it is in use. It always stands for
    /// the latest record.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is null.
    ///
    /// # Safety
    /// `raw` is an event of the device's primary context while `owner` lives.
    pub unsafe fn from_raw(
        device: &Device,
        raw: CUevent,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::invalid("Event::from_raw", "the event is null"));
        }
        // SAFETY: the caller's promise.
        let event = unsafe { TrackedEvent::adopt(device.context(), raw, Owner::new(owner)) };
        Ok(Self::foreign(device, event))
    }
}

impl Kernel {
    /// Adopts another library's function, and keeps `owner` until its last launch has ended. `name`
    /// is for error messages.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is null.
    ///
    /// # Safety
    /// `raw` is a function of the device's primary context while `owner` lives.
    pub unsafe fn from_raw(
        device: &Device,
        raw: CUfunction,
        name: &str,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::invalid("Kernel::from_raw", "the function is null"));
        }
        let module = Arc::new(Resource::owning(device, 0, Owner::new(owner)));
        // SAFETY: the caller promises that `owner` keeps the function alive.
        unsafe { Self::new(module, raw, name) }
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Adopts another library's device memory, and keeps `owner` until our last use of it has
    /// ended. That use may be a graph's, after this buffer is dropped.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address is null or not aligned for
    /// `T`, or the size overflows. [`Capture`](crate::ErrorKind::Capture) in a capture.
    ///
    /// # Safety
    /// `len` elements at `address` are memory of the stream's device while `owner` lives. All
    /// unfinished work on them is ordered before the tail of `stream`. Until `owner` is dropped,
    /// any other use of them that conflicts with ours happens inside [`Stream::lend`].
    pub unsafe fn from_raw(
        stream: &Stream,
        address: CUdeviceptr,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        const CALL: &str = "DeviceBuffer::from_raw";
        let bytes = size_of_elements::<T>(CALL, len)?;
        check_address(CALL, address, bytes, align_of::<T>())?;
        capture::refuse(CALL, "adopt the memory before the capture")?;
        deferred::limit_backlog();
        // The stamp does not matter, since a use of foreign memory lasts until its stream's tail.
        let ready = Position { timeline: stream.queue().timeline().clone(), stamp: FIRST };
        let resource =
            Resource::owning_after(stream.device(), bytes, Some(ready), Owner::new(owner));
        resource.usage.set_foreign();
        // SAFETY: the caller's promise, and the address is aligned.
        Ok(unsafe { Self::new(Arc::new(resource), address, len) })
    }
}

impl<W: SignalWord> Signal<W> {
    /// Adopts a foreign word, such as a network card's doorbell or another process's memory, and
    /// keeps `owner` until every operation on it has passed.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address is null, or not aligned to
    /// the word's size.
    ///
    /// # Safety
    /// The device may read and write the word at `address` while `owner` lives, and no value that
    /// it writes there can break anything. The driver refuses managed memory, and that of its pools.
    pub unsafe fn from_raw(
        device: &Device,
        address: CUdeviceptr,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        check_address("Signal::from_raw", address, size_of::<W>(), size_of::<W>())?;
        // SAFETY: the caller's promise, and the address is aligned.
        Ok(unsafe { Self::at(address, Resource::owning(device, 0, Owner::new(owner))) })
    }
}

fn check_address(
    call: &'static str,
    address: CUdeviceptr,
    bytes: usize,
    align: usize,
) -> Result<()> {
    if bytes > 0 && (address == 0 || address.checked_add(bytes as CUdeviceptr).is_none()) {
        Err(Error::invalid(call, format!("{bytes} bytes at {address:#x} are no device memory")))
    } else if !address.is_multiple_of(align as CUdeviceptr) {
        Err(Error::invalid(
            call,
            format!("the address {address:#x} is not aligned to {align} bytes"),
        ))
    } else {
        Ok(())
    }
}
