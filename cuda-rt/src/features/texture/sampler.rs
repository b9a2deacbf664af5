//! How a texture turns coordinates into values.

use cuda_sys::driver::{
    CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION, CU_TRSF_NORMALIZED_COORDINATES,
    CU_TRSF_READ_AS_INTEGER, CU_TRSF_SEAMLESS_CUBEMAP, CU_TRSF_SRGB, CUDA_TEXTURE_DESC,
    CUaddress_mode, CUfilter_mode,
};

use super::Channel;
use crate::base::error::{Error, Result};

const MOST_ANISOTROPY: u32 = 16;

/// What a coordinate outside the texture gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUaddress_mode", alias = "cudaTextureAddressMode")]
pub enum Addressing {
    /// The nearest texel of the edge.
    #[default]
    Clamp,
    /// The [border colour](Sampler::border).
    Border,
    /// The texture repeats. It needs [normalized coordinates](Sampler::normalized_coordinates).
    Wrap,
    /// It repeats, reflected every other time. It needs normalized coordinates.
    Mirror,
}

/// What a coordinate between texels, or a level between two of a mipmap's, gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUfilter_mode", alias = "cudaTextureFilterMode")]
pub enum Filter {
    /// The nearest one.
    #[default]
    Point,
    /// A blend of its neighbours, with weights in steps of 1/256. The values must be floats, or
    /// [normalized](Sampler::normalized_values).
    Linear,
}

/// How a [`Texture`](super::Texture) is read. At first, coordinates count texels and are clamped,
/// nothing is filtered, and values have the texel's type.
///
/// What the driver would silently ignore, such as wrapping without normalized coordinates, is an
/// error when the texture is made.
///
/// ```
/// use cuda_rt::texture::{Addressing, Filter, Sampler};
///
/// let tiled = Sampler::new().normalized_coordinates().addressing(Addressing::Wrap).filter(Filter::Linear);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
#[doc(alias = "CUDA_TEXTURE_DESC", alias = "cudaTextureDesc")]
pub struct Sampler {
    addressing: [Addressing; 3],
    border: [f32; 4],
    filter: Filter,
    level_filter: Filter,
    level_bias: f32,
    anisotropy: Option<u32>,
    has_normalized_coordinates: bool,
    has_normalized_values: bool,
    is_srgb: bool,
    is_seamless: bool,
}

impl Sampler {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the addressing of all axes.
    pub fn addressing(self, all: Addressing) -> Self {
        self.addressing_by_axis([all; 3])
    }

    /// Sets the addressing of x, y and z.
    pub fn addressing_by_axis(self, addressing: [Addressing; 3]) -> Self {
        Self { addressing, ..self }
    }

    /// Sets the channels that [`Addressing::Border`] gives. They are 0 at first.
    pub fn border(self, border: [f32; 4]) -> Self {
        Self { border, ..self }
    }

    /// Sets the filter between texels. A texel's centre is half a texel past its index.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// Sets the filter between a mipmap's levels.
    pub fn level_filter(self, level_filter: Filter) -> Self {
        Self { level_filter, ..self }
    }

    /// Is added to the mipmap level that a kernel asks for.
    pub fn level_bias(self, level_bias: f32) -> Self {
        Self { level_bias, ..self }
    }

    /// Allows anisotropic filtering up to this ratio, from 1 to 16, for `tex2DGrad` and its like.
    pub fn anisotropy(self, ratio: u32) -> Self {
        Self { anisotropy: Some(ratio), ..self }
    }

    /// Makes coordinates run from 0 to 1 across the texture. A mipmap needs this.
    #[doc(alias = "CU_TRSF_NORMALIZED_COORDINATES")]
    pub fn normalized_coordinates(self) -> Self {
        Self { has_normalized_coordinates: true, ..self }
    }

    /// Reads 8-bit and 16-bit integers as floats: from 0 to 1, or from -1 to 1 if they are signed.
    #[doc(alias = "cudaReadModeNormalizedFloat")]
    pub fn normalized_values(self) -> Self {
        Self { has_normalized_values: true, ..self }
    }

    /// Like [`Sampler::normalized_values`] for `u8`, and decodes sRGB to linear light before filtering.
    #[doc(alias = "CU_TRSF_SRGB")]
    pub fn srgb(self) -> Self {
        Self { is_srgb: true, ..self.normalized_values() }
    }

    /// Filters across the edges of a cubemap's faces.
    #[doc(alias = "CU_TRSF_SEAMLESS_CUBEMAP")]
    pub fn seamless(self) -> Self {
        Self { is_seamless: true, ..self }
    }

    /// Whether it asks for nothing that a texture over a plain buffer lacks.
    pub(super) fn only_converts(self) -> bool {
        Self { has_normalized_values: false, is_srgb: false, ..self } == Self::new()
    }

    /// Refuses what the driver would ignore, or would refuse with no reason given.
    fn check(self, channel: Channel, levels: usize, is_cubemap: bool) -> Result<(), String> {
        let repeats = self
            .addressing
            .iter()
            .any(|mode| matches!(mode, Addressing::Wrap | Addressing::Mirror));
        let can_normalize = !channel.is_float() && channel.bytes() <= 2;
        let blends = [self.filter, self.level_filter].contains(&Filter::Linear);
        if repeats && !self.has_normalized_coordinates {
            return Err("wrapping and mirroring need `Sampler::normalized_coordinates`".into());
        }
        if levels > 1 && !self.has_normalized_coordinates {
            return Err("a mipmap needs `Sampler::normalized_coordinates`".into());
        }
        if self.is_srgb && channel != Channel::U8 {
            return Err(format!("sRGB needs channels of U8, and not {channel:?}"));
        }
        if self.has_normalized_values && !can_normalize {
            return Err(format!(
                "only 8-bit and 16-bit integers can be normalized, and not {channel:?}"
            ));
        }
        if blends && !channel.is_float() && !self.has_normalized_values {
            let advice =
                if can_normalize { "add `Sampler::normalized_values`" } else { "use floats" };
            return Err(format!(
                "channels of {channel:?} cannot be filtered as integers; {advice}"
            ));
        }
        if self.is_seamless && !is_cubemap {
            return Err("only a cubemap can be seamless".into());
        }
        if !self.level_bias.is_finite() {
            return Err(format!("the level bias {} is not finite", self.level_bias));
        }
        if let Some(ratio) = self.anisotropy
            && !(1..=MOST_ANISOTROPY).contains(&ratio)
        {
            return Err(format!("the anisotropy {ratio} is not from 1 to {MOST_ANISOTROPY}"));
        }
        Ok(())
    }

    pub(super) fn descriptor(
        self,
        call: &'static str,
        channel: Channel,
        levels: usize,
        is_cubemap: bool,
    ) -> Result<CUDA_TEXTURE_DESC> {
        self.check(channel, levels, is_cubemap).map_err(|why| Error::invalid(call, why))?;
        let gives_integers = !channel.is_float() && !self.has_normalized_values;
        let flags = [
            (gives_integers, CU_TRSF_READ_AS_INTEGER),
            (self.has_normalized_coordinates, CU_TRSF_NORMALIZED_COORDINATES),
            (self.is_srgb, CU_TRSF_SRGB),
            (self.is_seamless, CU_TRSF_SEAMLESS_CUBEMAP),
            // Otherwise the blend between levels is only roughly linear.
            (self.level_filter == Filter::Linear, CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION),
        ];
        Ok(CUDA_TEXTURE_DESC {
            addressMode: self.addressing.map(Addressing::raw),
            filterMode: self.filter.raw(),
            flags: flags.into_iter().filter(|&(is_set, _)| is_set).map(|(_, flag)| flag).sum(),
            maxAnisotropy: self.anisotropy.unwrap_or(1),
            mipmapFilterMode: self.level_filter.raw(),
            mipmapLevelBias: self.level_bias,
            maxMipmapLevelClamp: (levels - 1) as f32,
            borderColor: if gives_integers { self.integer_border(channel) } else { self.border },
            ..Default::default()
        })
    }

    /// The device returns the border's bits as they are.
    fn integer_border(self, channel: Channel) -> [f32; 4] {
        let is_signed = matches!(channel, Channel::I8 | Channel::I16 | Channel::I32);
        self.border.map(|value| {
            f32::from_bits(if is_signed { (value as i32).cast_unsigned() } else { value as u32 })
        })
    }
}

impl Addressing {
    fn raw(self) -> CUaddress_mode {
        match self {
            Self::Clamp => CUaddress_mode::CU_TR_ADDRESS_MODE_CLAMP,
            Self::Border => CUaddress_mode::CU_TR_ADDRESS_MODE_BORDER,
            Self::Wrap => CUaddress_mode::CU_TR_ADDRESS_MODE_WRAP,
            Self::Mirror => CUaddress_mode::CU_TR_ADDRESS_MODE_MIRROR,
        }
    }
}

impl Filter {
    fn raw(self) -> CUfilter_mode {
        match self {
            Self::Point => CUfilter_mode::CU_TR_FILTER_MODE_POINT,
            Self::Linear => CUfilter_mode::CU_TR_FILTER_MODE_LINEAR,
        }
    }
}
