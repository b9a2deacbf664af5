//! Importing memory, as a buffer or as an array.
//!
//! Each import has exactly one mapping. Two mappings of the same bytes would be two resources, whose
//! uses nothing orders.

use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys::driver::{
    CUDA_ARRAY3D_COLOR_ATTACHMENT, CUDA_EXTERNAL_MEMORY_BUFFER_DESC,
    CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC, CUdeviceptr, CUexternalMemory, CUmipmappedArray,
};

use super::handle::MemoryHandle;
use crate::base::error::{Error, Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Resource, with_reclaim};
use crate::driver::Context;
use crate::features::texture::{Array, Layout, Shape, Texel};
use crate::memory::{DeviceBuffer, size_of_elements};
use crate::track::deferred;

/// An allocation that another API has exported, for [`import_buffer`] or [`import_array`].
#[derive(Debug)]
#[must_use]
#[doc(alias = "CUDA_EXTERNAL_MEMORY_HANDLE_DESC", alias = "CUexternalMemory")]
pub struct Memory {
    handle: MemoryHandle,
    bytes: usize,
    is_dedicated: bool,
}

impl Memory {
    /// `bytes` is the size of the whole allocation, such as Vulkan's `allocationSize`.
    pub fn new(handle: MemoryHandle, bytes: usize) -> Self {
        Self { handle, bytes, is_dedicated: false }
    }

    /// Says that it was allocated for one buffer or image, with `VkMemoryDedicatedAllocateInfo`. That
    /// goes without saying for Direct3D's resources.
    pub fn dedicated(self) -> Self {
        Self { is_dedicated: true, ..self }
    }

    fn check_holds(&self, call: &'static str, offset: usize, bytes: usize) -> Result<()> {
        if self.bytes == 0 {
            return Err(Error::invalid(call, "the memory has 0 bytes; give its allocation's size"));
        }
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            let why = format!(
                "{bytes} bytes at the offset {offset} are not within the memory's {}",
                self.bytes
            );
            return Err(Error::invalid(call, why));
        }
        Ok(())
    }
}

/// How an image lies in exported memory. All of it must match what the other API made.
///
/// ```
/// use cuda_rt::{external::Image, texture::Shape};
///
/// let image = Image::new(Shape::D2 { width: 1920, height: 1080 }).color_attachment();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
#[doc(alias = "CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC")]
pub struct Image {
    shape: Shape,
    levels: usize,
    offset: usize,
    is_color_attachment: bool,
}

impl Image {
    /// An image of one level, at the start of the memory.
    pub const fn new(shape: Shape) -> Self {
        Self { shape, levels: 1, offset: 0, is_color_attachment: false }
    }

    /// Says that it has so many mipmap levels.
    pub const fn levels(self, levels: usize) -> Self {
        Self { levels, ..self }
    }

    /// Says that it is bound so many bytes into the memory.
    pub const fn offset(self, bytes: usize) -> Self {
        Self { offset: bytes, ..self }
    }

    /// Says that the other API may render to it, as with `VK_IMAGE_USAGE_COLOR_ATTACHMENT_BIT`.
    pub const fn color_attachment(self) -> Self {
        Self { is_color_attachment: true, ..self }
    }
}

#[derive(Clone, Copy)]
enum Mapped {
    Nothing,
    Buffer(CUdeviceptr),
    Mipmap(Raw<CUmipmappedArray>),
}

/// The driver's import and its mapping. Whoever drops it has seen the last use of the memory end.
struct Import {
    context: Context,
    raw: Raw<CUexternalMemory>,
    mapped: Mapped,
    bytes: usize,
}

impl Import {
    /// # Safety
    /// `memory` says truly what its handle stands for. The device's context is current.
    unsafe fn new(device: &Device, memory: Memory) -> Result<Self> {
        deferred::limit_backlog();
        let Memory { handle, bytes, is_dedicated } = memory;
        let mut raw = null_mut();
        // SAFETY: the caller's promise, and `raw` is writable.
        let imported =
            handle.hand_over("cuImportExternalMemory", bytes, is_dedicated, |description| unsafe {
                driver!(cuImportExternalMemory(&mut raw, description))
            });
        imported.map_err(|error| {
            error.with_detail("check the handle's type, the size, and that the GPU is the same")
        })?;
        let context = device.context().clone();
        Ok(Self { context, raw: Raw::new(raw), mapped: Mapped::Nothing, bytes })
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let Self { raw, mapped, .. } = *self;
        // SAFETY: this value owned the import and the mapping, which no work uses any more.
        deferred::free_when_idle(&self.context, self.bytes, move || unsafe {
            let unmapped = match mapped {
                Mapped::Nothing => Ok(()),
                Mapped::Buffer(address) => driver!(cuMemFree_v2(address)),
                Mapped::Mipmap(mipmap) => driver!(cuMipmappedArrayDestroy(mipmap.get())),
            };
            driver!(cuDestroyExternalMemory(raw.get()))?;
            unmapped
        });
    }
}

/// Imports `len` elements that start `offset` bytes into the memory.
///
/// The buffer is ordered, captured and kept alive like any other. For several buffers in one
/// allocation, import all of it and slice a [`SharedBuffer`](crate::SharedBuffer). The driver releases an
/// import by waiting for the whole device, so that is put off while any stream is held: import once, and
/// not for each frame.
///
/// # Errors
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the elements are not within the memory, or
/// `offset` is not aligned for `T`. The driver's, if it refuses the handle.
///
/// # Safety
/// The handle is of the type that its variant names, for memory of this device with the size and the
/// dedication that `memory` gives. Memory behind a KMT handle lives until the import is released.
///
/// Any use of these bytes that conflicts with a use of the buffer, by the other API or through another
/// import, is ordered against that use. [`Stream::wait_semaphore`](crate::Stream::wait_semaphore),
/// [`Stream::signal_semaphore`](crate::Stream::signal_semaphore) and waits on the host can do that.
#[doc(
    alias = "cuImportExternalMemory",
    alias = "cudaImportExternalMemory",
    alias = "cuExternalMemoryGetMappedBuffer"
)]
pub unsafe fn import_buffer<T: Pod>(
    device: &Device,
    memory: Memory,
    offset: usize,
    len: usize,
) -> Result<DeviceBuffer<T>> {
    const CALL: &str = "external::import_buffer";
    let bytes = size_of_elements::<T>(CALL, len)?;
    memory.check_holds(CALL, offset, bytes)?;
    let _current = device.context().enter(CALL)?;
    // SAFETY: the caller's promise.
    let mut import = unsafe { Import::new(device, memory) }?;

    // The driver has rules for the offset of a mapping, which a mapping of the whole always meets.
    let whole = CUDA_EXTERNAL_MEMORY_BUFFER_DESC { size: import.bytes as _, ..Default::default() };
    let mut start = 0;
    // SAFETY: the import is alive, and `start` is writable.
    with_reclaim(device, 0, || unsafe {
        driver!(cuExternalMemoryGetMappedBuffer(&mut start, import.raw.get(), &whole))
    })?;
    import.mapped = Mapped::Buffer(start);

    let address = start + offset as CUdeviceptr;
    let align = align_of::<T>();
    if !address.is_multiple_of(align as CUdeviceptr) {
        let why = format!("the offset {offset} is not aligned to the elements' {align} bytes");
        return Err(Error::invalid(CALL, why));
    }
    let resource = Arc::new(Resource::owning(device, bytes, import));
    // SAFETY: the elements are aligned and within the mapping, which the resource keeps.
    Ok(unsafe { DeviceBuffer::new(resource, address, len) })
}

/// Imports an image of optimal tiling, as an array whose texels are `T`. For one of linear tiling, use
/// [`import_buffer`] and [`Texture::pitched`](crate::texture::Texture::pitched).
///
/// The array serves for copies, textures and surfaces like any other, but not for `tex2Dgather`. It is
/// released as an [imported buffer](import_buffer) is.
///
/// # Errors
/// As for [`Array::mipmapped`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the texels are
/// not within the memory. The driver's, if it refuses the handle or the image.
///
/// # Safety
/// As for [`import_buffer`]. The other API has bound an image to the memory that is as `image` says, with
/// texels of the size of `T`.
#[doc(alias = "cuExternalMemoryGetMappedMipmappedArray")]
pub unsafe fn import_array<T: Texel>(
    device: &Device,
    memory: Memory,
    image: Image,
) -> Result<Array<T>> {
    const CALL: &str = "external::import_array";
    let _current = device.context().enter(CALL)?;
    let layout = Layout::new::<T>(CALL, device, image.shape, image.levels)?;
    memory.check_holds(CALL, image.offset, layout.bytes())?;
    let mut description = CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC {
        offset: image.offset as _,
        arrayDesc: layout.descriptor(),
        numLevels: image.levels as _,
        ..Default::default()
    };
    if image.is_color_attachment {
        description.arrayDesc.Flags |= CUDA_ARRAY3D_COLOR_ATTACHMENT;
    }
    // SAFETY: the caller's promise.
    let mut import = unsafe { Import::new(device, memory) }?;
    let raw = import.raw.get();
    let mut mipmap = null_mut();
    // SAFETY: the import is alive, the caller vouches for the image, and `mipmap` is writable.
    with_reclaim(device, 0, || unsafe {
        driver!(cuExternalMemoryGetMappedMipmappedArray(&mut mipmap, raw, &description))
    })?;
    import.mapped = Mapped::Mipmap(Raw::new(mipmap));
    // SAFETY: the mipmap was made with this layout, which is for `T`, and the import owns the mipmap.
    unsafe { Array::adopt(device, layout, mipmap, import) }
}
