//! Device memory with several owners, as tensors have it.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{DeviceBuffer, View, buffer_methods};
use crate::base::error::Result;

/// A [`DeviceBuffer`], or a part of one, that can be cloned and written through `&`.
///
/// Clones and slices share the memory, which is freed with the last of them. Uses are ordered by
/// the bytes that they cover, in the order in which the calls were made. A call of this crate whose output
/// shares bytes with another of its operands is refused, unless it documents that form. For a kernel
/// or a loan, what such bytes hold is up to that work.
/// Calls that two threads make at the same time may interleave if they queue their work in several
/// steps, as loans to other libraries and large copies do.
///
/// ```no_run
/// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
/// let matrix = cuda_rt::SharedBuffer::from(stream.zeros::<f32>(4)?);
/// let second_row = matrix.slice(2..)?;
/// stream.fill(second_row.view_mut(), 1.5)?;
/// assert_eq!(stream.download(&matrix)?, [0.0, 0.0, 1.5, 1.5]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "tensor")]
pub struct SharedBuffer<T>(DeviceBuffer<T>);

impl<T: Pod> SharedBuffer<T> {
    /// A new owner of the memory that `view` borrows.
    fn of(view: View<'_, T>) -> Self {
        let region = view.region();
        // SAFETY: a view's elements lie within its resource.
        Self(unsafe { DeviceBuffer::new(region.resource.clone(), region.address, view.len()) })
    }

    #[inline]
    fn elements(&self) -> View<'_, T> {
        self.0.view()
    }

    /// A part, which owns the memory too.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range is not within the elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.view().slice(range).map(Self::of)
    }

    /// The same memory as another type.
    ///
    /// # Errors
    /// Those of [`View::cast`].
    pub fn cast<U: Pod>(&self) -> Result<SharedBuffer<U>> {
        self.view().cast().map(SharedBuffer::of)
    }
}

buffer_methods!(SharedBuffer: write());

impl<T: Pod> Clone for SharedBuffer<T> {
    fn clone(&self) -> Self {
        Self::of(self.view())
    }
}

impl<T> From<DeviceBuffer<T>> for SharedBuffer<T> {
    fn from(buffer: DeviceBuffer<T>) -> Self {
        Self(buffer)
    }
}

static_assertions::assert_impl_all!(SharedBuffer<u8>: Send, Sync);
