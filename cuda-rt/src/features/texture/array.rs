//! Texels in the device's own layout.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{
    CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY3D_SURFACE_LDST, CUDA_ARRAY3D_TEXTURE_GATHER,
    CUDA_RESOURCE_DESC, CUarray, CUmipmappedArray, CUresourcetype,
};

use super::texel::Format;
use super::{Shape, Texel};
use crate::base::error::{Error, Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Resource, Use, with_reclaim};
use crate::driver::Context;
use crate::memory::Loan;
use crate::track::{Access, ByteRange, deferred};

/// Texels in a layout that suits the texture units. Kernels reach them only through a
/// [`Texture`](super::Texture) or a [`Surface`](super::Surface).
///
/// Its uses are ordered across streams, as a buffer's are, each mipmap level apart. It may be dropped
/// while work on it is queued. The driver frees one by waiting for the whole device, so that is put
/// off while any stream is held: keep arrays, and copy new texels into them.
///
/// ```no_run
/// use cuda_rt::texture::{Array, Part, Shape};
/// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
/// let mut array = Array::new(stream.device(), Shape::D2 { width: 2, height: 2 })?;
/// stream.copy_to_array(&mut array, &stream.upload(&[1u8, 2, 3, 4])?, Part::ALL)?;
/// assert_eq!(stream.download_array(&array)?, [1, 2, 3, 4]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "CUarray", alias = "CUmipmappedArray", alias = "cudaArray_t")]
pub struct Array<T> {
    pub(super) levels: Levels,
    _texels: PhantomData<T>,
}

/// All the levels of an allocation, or one of them.
#[derive(Clone)]
pub(super) struct Levels {
    pub(super) resource: Arc<Resource>,
    pub(super) allocation: Arc<Allocation>,
    /// The one level of several, or `None` for all.
    only: Option<usize>,
}

/// The driver's array. Texture and surface objects share it, so that they are destroyed first.
pub(super) struct Allocation {
    context: Context,
    /// `None` if there is only one level.
    mipmap: Option<Raw<CUmipmappedArray>>,
    levels: Vec<Raw<CUarray>>,
    shape: Shape,
    pub(super) format: Format,
    pub(super) allows_surfaces: bool,
    /// Without the driver's padding.
    bytes: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A mipmap owns its levels. With neither, the allocation has failed.
        if let Some(mipmap) = self.mipmap {
            // SAFETY: this value owns the mipmap, and is dropped only after the last use has ended.
            let destroy = move || unsafe { driver!(cuMipmappedArrayDestroy(mipmap.get())) };
            deferred::free_when_idle(&self.context, self.bytes, destroy);
        } else if let Some(&array) = self.levels.first() {
            // SAFETY: this value owns the array, and is dropped only after the last use has ended.
            let destroy = move || unsafe { driver!(cuArrayDestroy(array.get())) };
            deferred::free_when_idle(&self.context, self.bytes, destroy);
        }
    }
}

impl Allocation {
    /// Has the driver make the array. The context must be current.
    fn create(&mut self, descriptor: &CUDA_ARRAY3D_DESCRIPTOR, levels: usize) -> Result<()> {
        if levels == 1 {
            let mut raw = null_mut();
            // SAFETY: `raw` is writable.
            unsafe { driver!(cuArray3DCreate_v2(&mut raw, descriptor)) }?;
            self.levels.push(Raw::new(raw));
            return Ok(());
        }
        let mut mipmap = null_mut();
        // SAFETY: `mipmap` is writable.
        unsafe { driver!(cuMipmappedArrayCreate(&mut mipmap, descriptor, levels as _)) }?;
        self.mipmap = Some(Raw::new(mipmap));
        for level in 0..levels {
            let mut raw = null_mut();
            // SAFETY: the mipmap has that level, and `raw` is writable.
            unsafe { driver!(cuMipmappedArrayGetLevel(&mut raw, mipmap, level as _)) }?;
            self.levels.push(Raw::new(raw));
        }
        Ok(())
    }
}

impl Levels {
    fn new(
        call: &'static str,
        device: &Device,
        shape: Shape,
        count: usize,
        format: Format,
    ) -> Result<Self> {
        let _current = device.context().enter(call)?;
        shape.check(call, device, count > 1)?;
        if !(1..=shape.max_levels()).contains(&count) {
            let why =
                format!("{shape:?} can have 1 to {} levels, and not {count}", shape.max_levels());
            return Err(Error::invalid(call, why));
        }
        let mut descriptor = shape.descriptor(format);
        // Neither of these flags costs anything, but each lowers the limits.
        let allows_surfaces = shape.fits_surface(device)?;
        if allows_surfaces {
            descriptor.Flags |= CUDA_ARRAY3D_SURFACE_LDST;
        }
        if count == 1 && shape.fits_gather(device)? {
            descriptor.Flags |= CUDA_ARRAY3D_TEXTURE_GATHER;
        }
        // The device's limits keep this far from overflow.
        let bytes = (0..count).map(|level| shape.at_level(level).texels() * format.bytes()).sum();
        deferred::limit_backlog();
        let allocation = Arc::new(with_reclaim(device, bytes, || {
            let mut allocation = Allocation {
                context: device.context().clone(),
                mipmap: None,
                levels: Vec::new(),
                shape,
                format,
                allows_surfaces,
                bytes,
            };
            allocation.create(&descriptor, count)?;
            Ok(allocation)
        })?);
        let resource = Arc::new(Resource::owning(device, bytes, allocation.clone()));
        Ok(Self { resource, allocation, only: None })
    }

    pub(super) fn count(&self) -> usize {
        self.only.map_or(self.allocation.levels.len(), |_| 1)
    }

    /// The shape of the first level.
    pub(super) fn shape(&self) -> Shape {
        self.allocation.shape.at_level(self.only.unwrap_or(0))
    }

    /// The handle of the first level.
    pub(super) fn raw(&self) -> CUarray {
        self.allocation.levels[self.only.unwrap_or(0)].get()
    }

    fn level(&self, level: usize) -> Result<Self> {
        if level >= self.count() {
            let why = format!("there is no level {level}; the array has {}", self.count());
            return Err(Error::invalid("Array::level", why));
        }
        if self.count() == 1 {
            return Ok(self.clone());
        }
        Ok(Self { only: Some(level), ..self.clone() })
    }

    /// The first of these levels, alone.
    pub(super) fn first(&self) -> Self {
        if self.count() == 1 { self.clone() } else { Self { only: Some(0), ..self.clone() } }
    }

    /// An array has no addresses, so each of several levels is tracked as one byte. Byte 0 is left to
    /// `ByteRange::NO_PART`.
    pub(super) fn used(&self, access: Access) -> Use<'_> {
        let range = match self.only {
            Some(level) => ByteRange { start: level as u64 + 1, end: level as u64 + 2 },
            None => ByteRange::ALL,
        };
        Use::new(&self.resource, range, access)
    }

    fn loan(&self, access: Access) -> Loan<'_> {
        Loan::new(self.raw() as _, self.used(access))
    }

    pub(super) fn descriptor(&self) -> CUDA_RESOURCE_DESC {
        let mut descriptor = CUDA_RESOURCE_DESC::default();
        if let Some(mipmap) = self.allocation.mipmap
            && self.only.is_none()
        {
            descriptor.resType = CUresourcetype::CU_RESOURCE_TYPE_MIPMAPPED_ARRAY;
            descriptor.res.mipmap.hMipmappedArray = mipmap.get();
        } else {
            descriptor.resType = CUresourcetype::CU_RESOURCE_TYPE_ARRAY;
            descriptor.res.array.hArray = self.raw();
        }
        descriptor
    }
}

impl<T: Texel> Array<T> {
    /// Allocates an array without writing it. [`Stream::upload_array`](crate::Stream::upload_array)
    /// does both.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the shape is empty or beyond the device's
    /// limits, or `T` has not 1, 2 or 4 channels. [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    #[doc(
        alias = "cuArrayCreate",
        alias = "cuArray3DCreate",
        alias = "cudaMallocArray",
        alias = "cudaMalloc3DArray"
    )]
    pub fn new(device: &Device, shape: Shape) -> Result<Self> {
        Self::with_levels("Array::new", device, shape, 1)
    }

    /// Allocates a mipmap, each of whose levels is half as wide, high and deep as the one before.
    /// Nothing fills them for you: write each [`level`](Self::level).
    ///
    /// # Errors
    /// As for [`Array::new`], and if `levels` is not from 1 to [`Shape::max_levels`].
    #[doc(alias = "cuMipmappedArrayCreate", alias = "cudaMallocMipmappedArray")]
    pub fn mipmapped(device: &Device, shape: Shape, levels: usize) -> Result<Self> {
        Self::with_levels("Array::mipmapped", device, shape, levels)
    }

    fn with_levels(
        call: &'static str,
        device: &Device,
        shape: Shape,
        count: usize,
    ) -> Result<Self> {
        let levels = Levels::new(call, device, shape, count, Format::of::<T>(call)?)?;
        Ok(Self { levels, _texels: PhantomData })
    }

    /// One level of a mipmap, as an array that shares its memory and keeps it alive. A copy or a
    /// surface that is given the whole mipmap uses level 0.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such level.
    #[doc(alias = "cuMipmappedArrayGetLevel", alias = "cudaGetMipmappedArrayLevel")]
    pub fn level(&self, level: usize) -> Result<Self> {
        Ok(Self { levels: self.levels.level(level)?, _texels: PhantomData })
    }

    /// How many mipmap levels it has.
    pub fn levels(&self) -> usize {
        self.levels.count()
    }

    /// The shape of its first level.
    pub fn shape(&self) -> Shape {
        self.levels.shape()
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.levels.resource.device
    }

    /// The driver's handle of its first level, valid while the array lives. To order foreign work
    /// on it, convert a reference to a [`Loan`].
    pub fn as_raw(&self) -> CUarray {
        self.levels.raw()
    }
}

impl<'a, T> From<&'a Array<T>> for Loan<'a> {
    fn from(array: &'a Array<T>) -> Self {
        array.levels.loan(Access::Read)
    }
}

impl<'a, T> From<&'a mut Array<T>> for Loan<'a> {
    fn from(array: &'a mut Array<T>) -> Self {
        array.levels.loan(Access::Write)
    }
}

impl<T: Texel> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array")
            .field("texel", &std::any::type_name::<T>())
            .field("shape", &self.shape())
            .field("levels", &self.levels())
            .field("device", self.device())
            .finish()
    }
}

static_assertions::assert_impl_all!(Array<u8>: Send, Sync);
