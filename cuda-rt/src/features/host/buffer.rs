//! Pinned host memory whose uses are ordered like a device buffer's.

use std::ops::RangeBounds;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::registration::{HostAccess, Pinned, register};
use crate::base::error::{ErrorWith, Result};
use crate::base::source_line::SourceLine;
use crate::device::Device;
use crate::kernel::args::{Argument, pointers};
use crate::memory::{Mapping, PinnedBuffer, View, buffer_methods, device_address};

/// An array in pinned host memory that work takes wherever it takes a
/// [`DeviceBuffer`](crate::DeviceBuffer).
///
/// So [`Stream::copy`] and [`Stream::copy_2d`] move any part of it to or from the device without
/// waiting, in a capture too, and kernels read and write it across the bus. The host uses it through
/// [`map`](Self::map). It may be dropped while work on it is queued.
///
/// Only the kernels of its own device may use it, but [`Stream::copy`] takes it on any device. A copy
/// from host memory to host memory passes through a temporary buffer on the device.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// # let stream = cuda_rt::Stream::new(&device)?;
/// let mut swap = cuda_rt::host::HostBuffer::<u32>::zeros(&device, 4)?;
/// let page = stream.upload(&[7, 8])?;
/// stream.copy(swap.slice_mut(2..)?, &page)?;
/// assert_eq!(*swap.map()?, [0, 0, 7, 8]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
///
/// [`Stream::copy`]: crate::Stream::copy
/// [`Stream::copy_2d`]: crate::Stream::copy_2d
#[doc(alias = "cuMemHostGetDevicePointer", alias = "cudaHostAllocMapped", alias = "zero-copy")]
#[doc(alias = "cudaHostGetDevicePointer")]
pub struct HostBuffer<T>(pub(super) Pinned<T>);

impl<T: Pod> HostBuffer<T> {
    /// `len` zeroed elements, from the pool that [`PinnedBuffer`]s come from.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if that much cannot be pinned, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the size overflows.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        const CALL: &str = "HostBuffer::zeros";
        let _current = device.context().enter(CALL)?;
        let buffer = PinnedBuffer::<T>::zeroed(device, CALL, len)?;
        let start = NonNull::new(buffer.start()).unwrap_or(NonNull::dangling());
        let elements = NonNull::slice_from_raw_parts(start, len);
        let memory = buffer.into_memory();
        let address = if memory.is_some() { device_address(start.cast().as_ptr())? } else { 0 };
        // SAFETY: the elements lie in `memory`, which the device sees at `address`.
        Ok(Self(unsafe { Pinned::new(device, elements, address, memory) }))
    }

    /// Pins the elements of `owner` where they are: a `Vec`, a `Box` or a writable mapping. It is
    /// dropped after their last use, once they are unpinned.
    ///
    /// Unpinning waits for the device, so register memory that lasts.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) if some of it is pinned already,
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), and the driver's error if the system refuses,
    /// as Linux does for a shared, writable mapping of most files. The error gives `owner` back.
    #[doc(alias = "cuMemHostRegister", alias = "cudaHostRegister")]
    pub fn register<O>(device: &Device, owner: O) -> Result<Self, ErrorWith<O>>
    where
        O: AsMut<[T]> + Send + 'static,
    {
        const CALL: &str = "HostBuffer::register";
        let borrow = |owner: &mut O| NonNull::from(owner.as_mut());
        // SAFETY: the elements are borrowed mutably from the owner.
        unsafe { register(device, CALL, HostAccess::Writable, owner, borrow) }.map(Self)
    }

    /// Waits for the device's work on the buffer, and gives it to the host. So as not to block,
    /// first await an [`Event`](crate::Event) that follows that work.
    ///
    /// # Errors
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) if the work is behind this thread's gate,
    /// [`Capture`](crate::ErrorKind::Capture) during a capture, and
    /// [`DeviceFault`](crate::ErrorKind::DeviceFault).
    #[track_caller]
    pub fn map(&mut self) -> Result<Mapping<'_, T>> {
        let _line = SourceLine::enter();
        self.map_slice(..)
    }

    /// Like [`map`](Self::map) for a part, while work on other parts goes on. It does not wait for
    /// an [`Unordered`](crate::args::Unordered) use, unless the part is the whole.
    ///
    /// # Errors
    /// Those of [`slice`](Self::slice) and of [`map`](Self::map).
    #[track_caller]
    pub fn map_slice(&mut self, range: impl RangeBounds<usize>) -> Result<Mapping<'_, T>> {
        let _line = SourceLine::enter();
        let on_host = self.0.on_host.get();
        let on_device = self.as_raw();
        let part = self.slice_mut(range)?;
        let start = on_host.wrapping_byte_add((part.as_raw() - on_device) as usize);
        // SAFETY: the host sees the part at `start`, and only the buffer gives access to it.
        unsafe { Mapping::new("HostBuffer::map", part, start) }
    }

    #[inline]
    fn elements(&self) -> View<'_, T> {
        self.0.on_device.view()
    }

    fn alias_as<U: Pod>(&self) -> Result<HostBuffer<U>> {
        self.0.alias_as().map(HostBuffer)
    }
}

buffer_methods!(HostBuffer: slice, write(mut), cast);

pointers! {
    <T: Pod> &HostBuffer<T>, |buffer| Argument::read(buffer.view()) => *const T;
    <T: Pod> &mut HostBuffer<T>, |buffer| Argument::write(buffer.view()) => *const T, *mut T;
}

static_assertions::assert_impl_all!(HostBuffer<u8>: Send, Sync);
