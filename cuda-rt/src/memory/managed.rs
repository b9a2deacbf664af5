//! Memory that moves between the host and the device on demand.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys::driver::CUmemAttach_flags;

use super::{DeviceBuffer, View, ViewMut, allocate_plain, size_of_elements};
use crate::cleanup::deferred;
use crate::device::{Device, DeviceAttribute};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::track::Resource;
use crate::{capture, process};

/// An array that kernels use as a buffer, and the host as a slice, with no copy call between.
///
/// It needs a device that can run while the host uses managed memory, which excludes Windows and
/// most Jetsons. More than the device has free is refused, since the driver may hang beyond that.
///
/// ```no_run
/// # let device = cuda_rt::Device::new(0)?;
/// # let stream = cuda_rt::Stream::new(&device)?;
/// let mut numbers = cuda_rt::ManagedBuffer::<u32>::zeros(&device, 4)?;
/// stream.fill(&mut numbers, 7)?;
/// assert_eq!(*numbers.map()?, [7; 4]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "cuMemAllocManaged", alias = "cudaMallocManaged")]
pub struct ManagedBuffer<T>(DeviceBuffer<T>);

/// A [`ManagedBuffer`] as a host slice. Meanwhile a graph that uses the buffer refuses to replay.
///
/// A child that is forked meanwhile does not inherit the memory, and crashes if it reads the slice.
pub struct Mapping<'a, T> {
    elements: &'a mut [T],
    _mapped: Mapped<'a>,
}

struct Mapped<'a>(&'a Resource);

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        if !process::forked() {
            self.0.usage.unmap();
        }
    }
}

impl<T: Pod> ManagedBuffer<T> {
    /// `len` zeroed elements.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        const CALL: &str = "ManagedBuffer::zeros";
        let bytes = size_of_elements::<T>(CALL, len)?.max(1);
        if device.capability(DeviceAttribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? == 0 {
            let why = "the device lacks concurrent managed access; use a `PinnedBuffer` and copies";
            return Err(Error::new(ErrorKind::Unsupported, CALL, why));
        }
        deferred::limit_backlog();
        let free = device.memory()?.free
            + device.pool().usage().map(|pool| pool.reserved.saturating_sub(pool.used))?;
        if bytes > free {
            let why = format!("asked for {bytes} bytes, with {free} free on the device");
            return Err(Error::new(ErrorKind::OutOfMemory, CALL, why));
        }
        let flags = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0 as _;
        // SAFETY: `address` is writable.
        let allocate =
            |address: &mut _| unsafe { driver!(cuMemAllocManaged(address, bytes, flags)) };
        let (memory, address) = allocate_plain(device, CALL, bytes, allocate)?;
        // SAFETY: the host can address managed memory, and nothing else knows of this yet.
        unsafe { (address as *mut u8).write_bytes(0, bytes) };
        Ok(Self(DeviceBuffer::new(Arc::new(Resource::owning(device, bytes, memory)), address, len)))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The device that it was allocated for.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Borrows it for the device to read.
    pub fn view(&self) -> View<'_, T> {
        self.0.view()
    }

    /// Borrows it for the device to write.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.0.view_mut()
    }

    /// Waits for the device's work on the buffer, and gives it to the host.
    pub fn map(&mut self) -> Result<Mapping<'_, T>> {
        const CALL: &str = "ManagedBuffer::map";
        let region = self.0.view().region();
        self.0.device().context().health(CALL)?;
        capture::refuse(CALL, "map the buffer before the capture, or after a replay")?;
        let (last_uses, mapped) = (region.resource.usage.map(), Mapped(region.resource));
        last_uses.iter().try_for_each(|last| last.wait(CALL))?;
        // After a fault, work counts as ended even if it never ran.
        self.0.device().context().health(CALL)?;
        self.0.device().check_peers()?;
        // SAFETY: the memory is aligned and initialised. All work on it has ended, the borrow keeps
        // out the user's, and `mapped` keeps out replays.
        let elements =
            unsafe { std::slice::from_raw_parts_mut(region.address as *mut T, self.0.len()) };
        Ok(Mapping { elements, _mapped: mapped })
    }
}

impl<'a, T: Pod> From<&'a ManagedBuffer<T>> for View<'a, T> {
    fn from(buffer: &'a ManagedBuffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Pod> From<&'a mut ManagedBuffer<T>> for ViewMut<'a, T> {
    fn from(buffer: &'a mut ManagedBuffer<T>) -> Self {
        buffer.view_mut()
    }
}

impl<T> Deref for Mapping<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.elements
    }
}

impl<T> DerefMut for Mapping<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.elements
    }
}

impl<T: Pod> fmt::Debug for ManagedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().describe("ManagedBuffer", f)
    }
}

impl<T: fmt::Debug> fmt::Debug for Mapping<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.elements.fmt(f)
    }
}
