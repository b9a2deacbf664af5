//! Textures and surfaces, and the arrays that hold their texels.
//!
//! | Type | Is | In a kernel |
//! |---|---|---|
//! | [`Array`] | Texels in the device's own layout, of any [`Shape`], with or without mipmaps | |
//! | [`Texture`] | An array or a buffer, read through a [`Sampler`] | `cudaTextureObject_t` |
//! | [`Surface`] | An array, read and written texel by texel | `cudaSurfaceObject_t` |
//!
//! A texture or surface keeps its memory alive. A launch that takes one is ordered against other
//! uses of that memory, and can be captured, as if it had taken a buffer.
//!
//! ```no_run
//! use cuda_rt::texture::{Filter, Sampler, Shape, Texture};
//! # use cuda_rt::*;
//! # fn demo(stream: &Stream, shrink: &Kernel, pixels: &[f32]) -> Result<()> {
//! let image = stream.upload_array(Shape::D2 { width: 640, height: 480 }, pixels)?;
//! let texture = Texture::new(&image, Sampler::new().filter(Filter::Linear))?;
//! let mut half = stream.alloc::<f32>(320 * 240)?;
//! // SAFETY: `shrink(float *out, cudaTextureObject_t in)` writes one element for each thread.
//! unsafe { stream.launch(shrink, LaunchConfig::new(240, 320), (&mut half, &texture)) }
//! # }
//! ```

mod array;
mod copy;
mod layout;
mod limits;
mod object;
mod sampled;
mod sampler;
mod shape;
mod surface;
mod texel;

pub use array::Array;
pub use copy::Part;
pub(crate) use layout::Layout;
pub use sampled::Texture;
pub use sampler::{Addressing, Filter, Sampler};
pub use shape::Shape;
pub use surface::Surface;
pub use texel::{Channel, Texel};

use crate::kernel::args::parameter;

parameter!([] Texture, Value u64);
parameter!([] Surface, Value u64);
