//! How large a device lets each kind of array be.

use super::Shape;
use crate::base::error::{Error, Result};
use crate::device::{Device, DeviceAttribute as A};

/// An attribute for each of a shape's [`sizes`](Shape::sizes).
type Limits = &'static [A];

/// A narrow volume may be deeper than a wide one.
const NARROW_3D: Limits = &[
    A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH_ALTERNATE,
    A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_HEIGHT_ALTERNATE,
    A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_DEPTH_ALTERNATE,
];
const GATHER: Limits = &[
    A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_GATHER_WIDTH,
    A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_GATHER_HEIGHT,
];

pub(super) fn read(device: &Device, limit: A) -> Result<usize> {
    device.attribute(limit).map(|value| usize::try_from(value).unwrap_or(0))
}

fn read_all(device: &Device, limits: Limits) -> Result<Vec<usize>> {
    limits.iter().map(|&limit| read(device, limit)).collect()
}

impl Shape {
    /// Fails unless the device can sample an array of this shape.
    pub(super) fn check(
        self,
        call: &'static str,
        device: &Device,
        is_mipmapped: bool,
    ) -> Result<()> {
        if self.extent().contains(&0) {
            return Err(Error::invalid(
                call,
                format!("{self:?} is empty, which an array cannot be"),
            ));
        }
        let limits = self.texture_limits(is_mipmapped);
        let is_volume = matches!(self, Self::D3 { .. });
        if self.fits(device, limits)? || (is_volume && self.fits(device, NARROW_3D)?) {
            return Ok(());
        }
        let sizes = self.sizes();
        let most = read_all(device, limits)?;
        let why = format!("{self:?} needs {sizes:?}, and the device allows {most:?}; split it");
        Err(Error::invalid(call, why))
    }

    pub(super) fn fits_surface(self, device: &Device) -> Result<bool> {
        self.fits(device, self.surface_limits())
    }

    pub(super) fn fits_gather(self, device: &Device) -> Result<bool> {
        Ok(matches!(self, Self::D2 { .. }) && self.fits(device, GATHER)?)
    }

    fn fits(self, device: &Device, limits: Limits) -> Result<bool> {
        let most = read_all(device, limits)?;
        Ok(self.sizes().into_iter().zip(most).all(|(size, most)| size <= most))
    }

    /// The parts of the extent that are free to choose. A cubemap's layers count as their faces.
    fn sizes(self) -> Vec<usize> {
        let [x, y, z] = self.extent();
        match self {
            Self::D1 { .. } | Self::Cubemap { .. } => vec![x],
            Self::D2 { .. } => vec![x, y],
            Self::Layered1D { .. } | Self::LayeredCubemap { .. } => vec![x, z],
            Self::D3 { .. } | Self::Layered2D { .. } => vec![x, y, z],
        }
    }

    fn texture_limits(self, is_mipmapped: bool) -> Limits {
        match self {
            Self::D1 { .. } if is_mipmapped => {
                &[A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH]
            }
            Self::D2 { .. } if is_mipmapped => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_MIPMAPPED_HEIGHT,
            ],
            Self::D1 { .. } => &[A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_WIDTH],
            Self::D2 { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_HEIGHT,
            ],
            Self::D3 { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_HEIGHT,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_DEPTH,
            ],
            Self::Layered1D { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_LAYERS,
            ],
            Self::Layered2D { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_HEIGHT,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_LAYERS,
            ],
            Self::Cubemap { .. } => &[A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURECUBEMAP_WIDTH],
            Self::LayeredCubemap { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURECUBEMAP_LAYERED_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURECUBEMAP_LAYERED_LAYERS,
            ],
        }
    }

    fn surface_limits(self) -> Limits {
        match self {
            Self::D1 { .. } => &[A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_WIDTH],
            Self::D2 { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_HEIGHT,
            ],
            Self::D3 { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_HEIGHT,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_DEPTH,
            ],
            Self::Layered1D { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_LAYERED_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_LAYERED_LAYERS,
            ],
            Self::Layered2D { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_HEIGHT,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_LAYERS,
            ],
            Self::Cubemap { .. } => &[A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACECUBEMAP_WIDTH],
            Self::LayeredCubemap { .. } => &[
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACECUBEMAP_LAYERED_WIDTH,
                A::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACECUBEMAP_LAYERED_LAYERS,
            ],
        }
    }
}
