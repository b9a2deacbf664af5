//! Host arrays that the device copies directly.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::pinned_pool::PooledMemory;
use super::size_of_elements;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::device::Device;

/// A host array in page-locked memory, for copies that overlap with other work.
///
/// It is an ordinary slice until it moves into [`Stream::upload_async`] or
/// [`Stream::download_async`], which give it back at the end. Pinning is slow, so up to 256 MiB of
/// dropped buffers are kept for reuse.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// let mut pixels = cuda_rt::PinnedBuffer::<u8>::zeros(&device, 1 << 20)?;
/// pixels[0] = 255;
/// # Ok::<(), cuda_rt::Error>(())
/// ```
///
/// [`Stream::upload_async`]: crate::Stream::upload_async
/// [`Stream::download_async`]: crate::Stream::download_async
#[doc(alias = "cuMemHostAlloc", alias = "cuMemHostRegister", alias = "cudaMallocHost")]
pub struct PinnedBuffer<T> {
    /// `None` for no bytes.
    memory: Option<PooledMemory>,
    len: usize,
    capacity: usize,
    device: Device,
    _elements: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    /// The elements hold any value.
    fn new(device: &Device, call: &'static str, len: usize) -> Result<Self> {
        let bytes = size_of_elements::<T>(call, len)?;
        process::check(call)?;
        let memory = if bytes > 0 { Some(PooledMemory::new(device, call, bytes)?) } else { None };
        Ok(Self { memory, len, capacity: len, device: device.clone(), _elements: PhantomData })
    }

    /// `len` zeroed elements. Any device can copy them.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if that much cannot be pinned, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the size overflows.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Self::zeroed(device, "PinnedBuffer::zeros", len)
    }

    pub(crate) fn zeroed(device: &Device, call: &'static str, len: usize) -> Result<Self> {
        let mut buffer = Self::new(device, call, len)?;
        if buffer.memory.as_ref().is_some_and(|memory| !memory.is_new()) {
            bytemuck::fill_zeroes(&mut buffer);
        }
        Ok(buffer)
    }

    /// A pinned copy of `elements`.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if that much cannot be pinned.
    pub fn from_slice(device: &Device, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::new(device, "PinnedBuffer::from_slice", elements.len())?;
        buffer.copy_from_slice(elements);
        Ok(buffer)
    }
}

impl<T> PinnedBuffer<T> {
    /// The device that it was made for. Any device can copy it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The length that it was made with.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Changes the length, up to the capacity, as for a short last batch. Elements past the length
    /// keep their values.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) beyond the capacity.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            let why = format!(
                "{len} elements exceed the capacity of {}; make a larger buffer",
                self.capacity
            );
            return Err(Error::invalid("PinnedBuffer::set_len", why));
        }
        self.len = len;
        Ok(())
    }

    /// Valid for the elements without borrowing them, so the device may use it after a move.
    pub(crate) fn start(&self) -> *mut T {
        self.memory.as_ref().map_or(std::ptr::dangling_mut(), |memory| memory.start().cast())
    }

    /// The memory alone, which does not keep the device open.
    pub(crate) fn into_memory(self) -> Option<PooledMemory> {
        self.memory
    }
}

impl<T: Pod> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned and initialised, any bytes are a `T`, and the device uses
        // it only while a `Transfer` hides the buffer.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T: Pod> AsRef<[T]> for PinnedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for PinnedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer([{}; {}])", std::any::type_name::<T>(), self.len)
    }
}

static_assertions::assert_impl_all!(PinnedBuffer<u8>: Send, Sync);
