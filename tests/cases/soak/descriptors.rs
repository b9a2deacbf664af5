//! Requests that pass their input on through a texture or a tensor map.

use cuda_rt::tensor_map::{Element, TensorMap, Tiling};
use cuda_rt::texture::{Array, Part, Sampler, Shape, Surface, Texture};
use cuda_rt::{Device, DeviceBuffer, Kernel, LaunchConfig, Module, Result, Stream, nvrtc};

use cuda_tests::sequence::Kernels;

type Buffer = DeviceBuffer<u32>;

/// A copy of `input`, read through a texture over the buffer itself, or over an array.
pub(super) fn sampled(
    kernels: &Kernels,
    [a, b]: [&Stream; 2],
    input: &Buffer,
    has_array: bool,
) -> Result<Buffer> {
    let (device, width) = (a.device(), input.len());
    let texture = if has_array {
        let mut array = Array::new(device, Shape::D2 { width, height: 1 })?;
        a.copy_to_array(&mut array, input, Part::ALL)?;
        drop(Surface::new(&mut array)?);
        Texture::new(&array, Sampler::new())?
    } else {
        Texture::pitched(
            input,
            [width, 1],
            Texture::row_stride::<u32>(device, width)?,
            Sampler::new(),
        )?
    };
    let mut copy = a.alloc(width)?;
    kernels.fetch(b, copy.view_mut(), &texture).map(|()| copy)
}

/// The kernel `stir_tiles` of `tensor_maps.cu`.
pub(super) struct BulkCopies(Kernel);

impl BulkCopies {
    /// `None` where the kernel cannot run.
    pub(super) fn load(device: &Device) -> Result<Option<Self>> {
        if cuda_tests::is_on_stand_in() || device.compute_capability() < (9, 0) {
            return Ok(None);
        }
        let compiled =
            nvrtc::Program::new(include_str!("../../harness/tensor_maps.cu")).compile(device)?;
        Module::load(device, compiled)?.kernel("stir_tiles").map(Self).map(Some)
    }

    /// Five times each element of `input`, which is not empty.
    pub(super) fn times_five(&self, [a, b]: [&Stream; 2], input: &Buffer) -> Result<Buffer> {
        let (len, padded) = (input.len(), input.len().next_multiple_of(4));
        let (mut from, to) = (a.alloc::<u32>(padded)?, a.alloc::<u32>(padded)?);
        a.copy(from.slice_mut(..len)?, input)?;
        let tiling = Tiling::new(Element::U32, &[len, 1, 1], &[32, 16, 1]).strides(&[padded; 2]);
        let args = (&mut TensorMap::tiled(&to, &tiling)?, &TensorMap::tiled(&from, &tiling)?, 0u32);
        // SAFETY: both maps have the tiles that the kernel expects.
        unsafe { b.launch(&self.0, LaunchConfig::new(len.div_ceil(32), 1), args) }?;
        let mut result = a.alloc(len)?;
        a.copy(&mut result, to.slice(..len)?).map(|()| result)
    }
}
