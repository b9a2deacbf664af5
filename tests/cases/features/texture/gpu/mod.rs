//! Textures, surfaces and arrays.

mod arrays;
mod ordering;
mod sampling;

use std::ops::Deref;

use cuda_rt::texture::{Shape, Surface, Texture};
use cuda_rt::{DeviceBuffer, Kernel, LaunchConfig, Module, Result, Stream, TypedKernel};
use cuda_tests::Case;

use crate::support::{Gpu, load};

pub fn cases() -> Vec<Case> {
    [arrays::cases(), ordering::cases(), sampling::cases()].concat()
}

/// In the order of the kernels' `Way`, with sizes that no alignment divides.
const SHAPES: [Shape; 7] = [
    Shape::D1 { width: 37 },
    Shape::D2 { width: 37, height: 11 },
    Shape::D3 { width: 13, height: 7, depth: 5 },
    Shape::Layered1D { width: 37, layers: 3 },
    Shape::Layered2D { width: 13, height: 7, layers: 3 },
    Shape::Cubemap { width: 5 },
    Shape::LayeredCubemap { width: 5, layers: 2 },
];
const D1: u32 = 0;
const D2: u32 = 1;
const CUBEMAP: u32 = 5;
const FETCH: u32 = 7;
const LEVEL: u32 = 8;
const GATHER: u32 = 9;
const GRADIENT: u32 = 10;

type Float4 = [f32; 4];
type Sample = fn(*mut Float4, Texture, *const Float4, u32);

/// The shared fixture, and the kernels of `kernels.cu`.
struct Rig {
    gpu: Gpu,
    kernels: Module,
    sample: TypedKernel<Sample>,
    double_up: Kernel,
}

impl Rig {
    fn new() -> Result<Self> {
        let gpu = Gpu::new()?;
        let kernels = load(&gpu.device, include_str!("kernels.cu"))?;
        let (sample, double_up) = (kernels.typed_kernel("sample")?, kernels.kernel("double_up")?);
        Ok(Self { gpu, kernels, sample, double_up })
    }

    fn queue_samples(
        &self,
        stream: &Stream,
        texture: &Texture,
        way: u32,
        places: &[Float4],
    ) -> Result<DeviceBuffer<Float4>> {
        let (mut out, config) = (stream.alloc(places.len())?, LaunchConfig::new(places.len(), 1));
        // SAFETY: there is a block for each place, and the case knows the texture's kind.
        unsafe {
            self.sample.launch(stream, config, (&mut out, texture, &stream.upload(places)?, way))
        }?;
        Ok(out)
    }

    /// All four channels at each place.
    fn channels(&self, texture: &Texture, way: u32, places: &[Float4]) -> Result<Vec<Float4>> {
        self.stream.download(&self.queue_samples(&self.stream, texture, way, places)?)
    }

    /// The first channel at each place.
    fn values(&self, texture: &Texture, way: u32, places: &[Float4]) -> Result<Vec<f32>> {
        self.channels(texture, way, places).map(first_channels)
    }

    /// Makes the texels of a surface of `f32` [`doubled_up`].
    fn double_up(&self, stream: &Stream, surface: &mut Surface, shape: Shape) -> Result<()> {
        let is_same_kind = |kind| std::mem::discriminant(kind) == std::mem::discriminant(&shape);
        let way = SHAPES.iter().position(is_same_kind).expect("every kind is there") as u32;
        let [x, y, z] = shape.extent();
        // SAFETY: there is a block for each texel.
        unsafe { stream.launch(&self.double_up, LaunchConfig::new((x, y, z), 1), (surface, way)) }
    }
}

impl Deref for Rig {
    type Target = Gpu;

    fn deref(&self) -> &Gpu {
        &self.gpu
    }
}

fn first_channels(values: Vec<Float4>) -> Vec<f32> {
    values.into_iter().map(|[first, ..]| first).collect()
}

fn doubled_up(texels: &[f32]) -> Vec<f32> {
    texels.iter().enumerate().map(|(at, texel)| texel * 2.0 + at as f32).collect()
}

/// A different value for each texel.
fn ramp(shape: Shape, first: usize) -> Vec<f32> {
    (first..).take(shape.extent().iter().product()).map(|value| value as f32).collect()
}

/// The coordinates of each texel, in the order of a buffer.
fn centres(shape: Shape) -> Vec<Float4> {
    let [width, height, depth] = shape.extent();
    let centre = |at: usize| {
        let (x, y, z) =
            ((at % width) as f32 + 0.5, (at / width % height) as f32 + 0.5, at / width / height);
        let [s, t] = [x, y].map(|along| along * 2.0 / width as f32 - 1.0);
        let faces = [
            [1.0, -t, -s],
            [-1.0, -t, s],
            [s, 1.0, t],
            [s, -1.0, -t],
            [s, -t, 1.0],
            [-s, -t, -1.0],
        ];
        match (shape, faces[z % 6]) {
            (Shape::Cubemap { .. } | Shape::LayeredCubemap { .. }, [x, y, face]) => {
                [x, y, face, (z / 6) as f32]
            }
            _ => [x, y, z as f32 + 0.5, 0.0],
        }
    };
    (0..width * height * depth).map(centre).collect()
}
