//! What the driver needs to know of an array.

use cuda_sys::driver::{CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY3D_SURFACE_LDST};

use super::texel::Format;
use super::{Shape, Texel};
use crate::base::error::{Error, Result};
use crate::device::Device;

/// An array's texels and levels, which have been checked against a device's limits.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(super) shape: Shape,
    pub(super) levels: usize,
    pub(super) format: Format,
    pub(super) allows_surfaces: bool,
}

impl Layout {
    pub(crate) fn new<T: Texel>(
        call: &'static str,
        device: &Device,
        shape: Shape,
        levels: usize,
    ) -> Result<Self> {
        let format = Format::of::<T>(call)?;
        shape.check(call, device, levels > 1)?;
        if !(1..=shape.max_levels()).contains(&levels) {
            let why =
                format!("{shape:?} can have 1 to {} levels, and not {levels}", shape.max_levels());
            return Err(Error::invalid(call, why));
        }
        Ok(Self { shape, levels, format, allows_surfaces: shape.fits_surface(device)? })
    }

    /// The size of all levels, without the driver's padding. The device's limits keep it far from overflow.
    pub(crate) fn bytes(self) -> usize {
        let texels: usize = (0..self.levels).map(|level| self.shape.at_level(level).texels()).sum();
        texels * self.format.bytes()
    }

    pub(crate) fn descriptor(self) -> CUDA_ARRAY3D_DESCRIPTOR {
        let mut descriptor = self.shape.descriptor(self.format);
        // This flag costs nothing, but lowers the limits.
        if self.allows_surfaces {
            descriptor.Flags |= CUDA_ARRAY3D_SURFACE_LDST;
        }
        descriptor
    }
}
