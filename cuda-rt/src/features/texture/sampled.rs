//! Texture objects.

use std::fmt;
use std::ptr::null;
use std::sync::Arc;

use cuda_sys::driver::{
    CUDA_RESOURCE_DESC, CUDA_RESOURCE_DESC_st_res_linear, CUDA_RESOURCE_DESC_st_res_pitch2D,
    CUDA_TEXTURE_DESC, CUresourcetype, CUtexObject,
};

use super::array::{Allocation, Levels};
use super::object::Object;
use super::texel::Format;
use super::{Array, Sampler, Texel, limits};
use crate::base::error::{Error, Result, driver};
use crate::device::{Device, DeviceAttribute as A, Use};
use crate::kernel::args::{ArgFor, Argument, AsArgument};
use crate::memory::{Loan, Region, View};
use crate::track::Access;

const PITCHED: &str = "Texture::pitched";

/// An array or a buffer, as a kernel's `cudaTextureObject_t`. Pass `&texture`.
///
/// It keeps its memory alive but does not borrow it, so write new texels between launches, on any
/// stream: each launch sees the last. One kernel must not both sample and write the same texels.
/// The [module](super) has an example.
#[doc(alias = "CUtexObject", alias = "cudaTextureObject_t")]
pub struct Texture(Object);

impl Texture {
    /// A texture over an array, with all its levels.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the sampler does not suit the array.
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) once the device has about a million textures.
    #[doc(alias = "cuTexObjectCreate", alias = "cudaCreateTextureObject")]
    pub fn new<T: Texel>(array: &Array<T>, sampler: Sampler) -> Result<Self> {
        Self::over_array(&array.levels, sampler)
    }

    /// A texture over a buffer, for `tex1Dfetch`. An index outside it gives 0. Of the sampler's
    /// settings, only [`normalized_values`](Sampler::normalized_values) and [`srgb`](Sampler::srgb) apply.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the view is empty, too long for the device
    /// or not aligned to `CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT`, or the sampler asks for more.
    #[doc(alias = "CU_RESOURCE_TYPE_LINEAR")]
    pub fn linear<'a, T: Texel>(texels: impl Into<View<'a, T>>, sampler: Sampler) -> Result<Self> {
        const CALL: &str = "Texture::linear";
        Self::over_buffer(CALL, texels.into().region(), Format::of::<T>(CALL)?, sampler)
    }

    /// A texture over rows in a buffer, for `tex2D`, with no copy. They start `row_stride` elements
    /// apart: see [`Texture::row_stride`].
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the rows do not fit the view or the device's
    /// limits, the view or the stride is misaligned, or the sampler does not suit the texels.
    #[doc(alias = "CU_RESOURCE_TYPE_PITCH2D")]
    pub fn pitched<'a, T: Texel>(
        texels: impl Into<View<'a, T>>,
        [width, height]: [usize; 2],
        row_stride: usize,
        sampler: Sampler,
    ) -> Result<Self> {
        let format = Format::of::<T>(PITCHED)?;
        Self::over_rows(texels.into().region(), format, [width, height], row_stride, sampler)
    }

    /// The least stride, in elements, that [`Texture::pitched`] takes for rows of `width`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `T` has not 1, 2 or 4 channels, or the
    /// stride overflows.
    #[doc(alias = "cuMemAllocPitch", alias = "cudaMallocPitch")]
    pub fn row_stride<T: Texel>(device: &Device, width: usize) -> Result<usize> {
        const CALL: &str = "Texture::row_stride";
        let step = stride_step(device, Format::of::<T>(CALL)?)?;
        width.checked_next_multiple_of(step).ok_or_else(|| {
            Error::invalid(CALL, format!("a row of {width} overflows the address space"))
        })
    }

    /// The device whose kernels can use it.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// The driver's handle, valid while the texture lives. To pass it in a struct or a table,
    /// convert a reference to a [`Loan`], for [`Reaching`](crate::args::Reaching).
    pub fn as_raw(&self) -> CUtexObject {
        self.0.raw
    }

    fn over_array(levels: &Levels, sampler: Sampler) -> Result<Self> {
        const CALL: &str = "Texture::new";
        let channel = levels.allocation.layout.format.channel;
        let is_cubemap = levels.shape().is_cubemap();
        let sampling = sampler.descriptor(CALL, channel, levels.count(), is_cubemap)?;
        let memory = levels.used(Access::Read);
        // SAFETY: the description is of those levels.
        unsafe {
            Self::create(CALL, memory, Some(&levels.allocation), &levels.descriptor(), &sampling)
        }
    }

    fn over_buffer(
        call: &'static str,
        texels: Region<'_>,
        format: Format,
        sampler: Sampler,
    ) -> Result<Self> {
        let device = &texels.resource.device;
        let _current = device.context().enter(call)?;
        if !sampler.only_converts() {
            let why = "a texture over a plain buffer has no filter or addressing; use `Texture::pitched` or an array";
            return Err(Error::invalid(call, why));
        }
        let sampling = sampler.descriptor(call, format.channel, 1, false)?;
        let len = texels.bytes / format.bytes();
        let mut most = 0;
        // SAFETY: `most` is writable.
        unsafe {
            driver!(cuDeviceGetTexture1DLinearMaxWidth(
                &mut most,
                format.channel.raw(),
                format.channels,
                device.context().handle()
            ))
        }?;
        if !(1..=most).contains(&len) {
            return Err(Error::invalid(
                call,
                format!("the view has {len} texels, and the device allows 1 to {most}"),
            ));
        }
        check_alignment(call, texels)?;
        let mut source = CUDA_RESOURCE_DESC {
            resType: CUresourcetype::CU_RESOURCE_TYPE_LINEAR,
            ..Default::default()
        };
        source.res.linear = CUDA_RESOURCE_DESC_st_res_linear {
            devPtr: texels.address,
            format: format.channel.raw(),
            numChannels: format.channels,
            sizeInBytes: texels.bytes,
        };
        // SAFETY: the description is of that region.
        unsafe { Self::create(call, texels.read(), None, &source, &sampling) }
    }

    fn over_rows(
        texels: Region<'_>,
        format: Format,
        size: [usize; 2],
        stride: usize,
        sampler: Sampler,
    ) -> Result<Self> {
        let sampling = sampler.descriptor(PITCHED, format.channel, 1, false)?;
        let texels = check_rows(texels, format, size, stride)?;
        check_alignment(PITCHED, texels)?;
        let mut source = CUDA_RESOURCE_DESC {
            resType: CUresourcetype::CU_RESOURCE_TYPE_PITCH2D,
            ..Default::default()
        };
        source.res.pitch2D = CUDA_RESOURCE_DESC_st_res_pitch2D {
            devPtr: texels.address,
            format: format.channel.raw(),
            numChannels: format.channels,
            width: size[0],
            height: size[1],
            pitchInBytes: stride * format.bytes(),
        };
        // SAFETY: every row lies within that region.
        unsafe { Self::create(PITCHED, texels.read(), None, &source, &sampling) }
    }

    /// # Safety
    /// `source` describes nothing outside `memory`. If it describes an array, `array` is that array.
    unsafe fn create(
        call: &'static str,
        memory: Use<'_>,
        array: Option<&Arc<Allocation>>,
        source: &CUDA_RESOURCE_DESC,
        sampling: &CUDA_TEXTURE_DESC,
    ) -> Result<Self> {
        // SAFETY: the memory is alive, and `raw` is writable.
        let create =
            |raw: &mut u64| unsafe { driver!(cuTexObjectCreate(raw, source, sampling, null())) };
        // SAFETY: the promise of `Destroy`.
        let destroy = |raw| unsafe { driver!(cuTexObjectDestroy(raw)) };
        // SAFETY: the caller's promise, and both closures are for a texture.
        unsafe { Object::new(call, memory, array, &create, destroy) }.map(Self)
    }
}

/// Row strides are multiples of so many texels.
fn stride_step(device: &Device, format: Format) -> Result<usize> {
    let alignment = limits::read(device, A::CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT)?;
    Ok((alignment / format.bytes()).max(1))
}

/// Returns the part of `texels` that the rows span. The driver accepts rows beyond the allocation.
fn check_rows(
    texels: Region<'_>,
    format: Format,
    [width, height]: [usize; 2],
    stride: usize,
) -> Result<Region<'_>> {
    let device = &texels.resource.device;
    let widest = limits::read(device, A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_WIDTH)?;
    let highest = limits::read(device, A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_HEIGHT)?;
    if !(1..=widest).contains(&width) || !(1..=highest).contains(&height) {
        let why = format!(
            "the size is {width} by {height}, and the device allows from 1 by 1 to {widest} by {highest}"
        );
        return Err(Error::invalid(PITCHED, why));
    }

    let most_pitch = limits::read(device, A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_PITCH)?;
    let most_stride = most_pitch / format.bytes();
    let step = stride_step(device, format)?;
    if !(width..=most_stride).contains(&stride) || !stride.is_multiple_of(step) {
        let why = format!(
            "the row stride {stride} is not a multiple of {step} from {width} to {most_stride}; see \
             `Texture::row_stride`"
        );
        return Err(Error::invalid(PITCHED, why));
    }

    let len = texels.bytes / format.bytes();
    let spanned = (height - 1) * stride + width;
    if spanned > len {
        let why = format!(
            "{height} rows of {width} with a stride of {stride} do not fit the view's {len} elements"
        );
        return Err(Error::invalid(PITCHED, why));
    }
    Ok(texels.part(0, spanned * format.bytes()))
}

fn check_alignment(call: &'static str, texels: Region<'_>) -> Result<()> {
    let address = texels.address;
    let alignment =
        limits::read(&texels.resource.device, A::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT)?;
    if address.is_multiple_of(alignment as u64) {
        return Ok(());
    }
    let why = format!(
        "the view starts at {address:#x}, which is not aligned to {alignment} bytes; slice it elsewhere"
    );
    Err(Error::invalid(call, why))
}

impl AsArgument for &Texture {
    #[inline]
    fn as_argument(&self) -> Argument<'_> {
        self.0.argument(Access::Read)
    }
}

impl ArgFor<Texture> for &Texture {
    #[inline]
    fn as_argument_for(&self) -> Argument<'_> {
        self.as_argument()
    }
}

impl<'a> From<&'a Texture> for Loan<'a> {
    fn from(texture: &'a Texture) -> Self {
        texture.0.loan(Access::Read)
    }
}

impl fmt::Debug for Texture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Texture")
            .field("raw", &self.as_raw())
            .field("device", self.device())
            .finish()
    }
}

static_assertions::assert_impl_all!(Texture: Send, Sync);
