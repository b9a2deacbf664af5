//! The kinds and sizes of arrays.

use cuda_sys::driver::{CUDA_ARRAY3D_CUBEMAP, CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY3D_LAYERED};

use super::texel::Format;

const FACES: usize = 6;

/// The kind of an [`Array`](super::Array), and its size in texels.
///
/// In a buffer or a slice, x changes fastest, then y, and then the depth, layer or face.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUDA_ARRAY3D_DESCRIPTOR", alias = "cudaExtent")]
#[allow(missing_docs, reason = "the fields are sizes, named as CUDA names them")]
pub enum Shape {
    /// For `tex1D` and `surf1Dread`.
    D1 { width: usize },
    /// For `tex2D`, `tex2Dgather` and `surf2Dread`.
    D2 { width: usize, height: usize },
    /// For `tex3D` and `surf3Dread`.
    D3 { width: usize, height: usize, depth: usize },
    /// For `tex1DLayered`. Nothing is filtered between layers.
    Layered1D { width: usize, layers: usize },
    /// For `tex2DLayered`.
    Layered2D { width: usize, height: usize, layers: usize },
    /// Six square faces, in the order +x, -x, +y, -y, +z, -z, for `texCubemap`.
    Cubemap { width: usize },
    /// A cubemap in each layer, for `texCubemapLayered`.
    LayeredCubemap { width: usize, layers: usize },
}

impl Shape {
    /// The texels along x, y and z, where z counts layers and faces too.
    pub fn extent(self) -> [usize; 3] {
        match self {
            Self::D1 { width } => [width, 1, 1],
            Self::D2 { width, height } => [width, height, 1],
            Self::D3 { width, height, depth } => [width, height, depth],
            Self::Layered1D { width, layers } => [width, 1, layers],
            Self::Layered2D { width, height, layers } => [width, height, layers],
            Self::Cubemap { width } => [width, width, FACES],
            Self::LayeredCubemap { width, layers } => [width, width, layers.saturating_mul(FACES)],
        }
    }

    /// The levels of a whole mipmap, whose last is one texel wide, high and deep.
    pub fn max_levels(self) -> usize {
        let [width, height, depth] = self.extent();
        // Layers and faces do not shrink.
        let depth = if matches!(self, Self::D3 { .. }) { depth } else { 1 };
        let longest = width.max(height).max(depth);
        longest.max(1).ilog2() as usize + 1
    }

    /// The shape of a mipmap level. `level` is below [`Self::max_levels`].
    pub(super) fn at_level(self, level: usize) -> Self {
        let shrunk = |size: usize| (size >> level).max(1);
        let [width, height, depth] = self.extent().map(shrunk);
        match self {
            Self::D1 { .. } => Self::D1 { width },
            Self::D2 { .. } => Self::D2 { width, height },
            Self::D3 { .. } => Self::D3 { width, height, depth },
            Self::Layered1D { layers, .. } => Self::Layered1D { width, layers },
            Self::Layered2D { layers, .. } => Self::Layered2D { width, height, layers },
            Self::Cubemap { .. } => Self::Cubemap { width },
            Self::LayeredCubemap { layers, .. } => Self::LayeredCubemap { width, layers },
        }
    }

    pub(super) fn texels(self) -> usize {
        self.extent().into_iter().fold(1, usize::saturating_mul)
    }

    pub(super) fn is_cubemap(self) -> bool {
        matches!(self, Self::Cubemap { .. } | Self::LayeredCubemap { .. })
    }

    pub(super) fn descriptor(self, format: Format) -> CUDA_ARRAY3D_DESCRIPTOR {
        let [width, height, depth] = self.extent();
        let (height, depth, flags) = match self {
            Self::D1 { .. } => (0, 0, 0),
            Self::D2 { .. } => (height, 0, 0),
            Self::D3 { .. } => (height, depth, 0),
            Self::Layered1D { .. } => (0, depth, CUDA_ARRAY3D_LAYERED),
            Self::Layered2D { .. } => (height, depth, CUDA_ARRAY3D_LAYERED),
            Self::Cubemap { .. } => (height, depth, CUDA_ARRAY3D_CUBEMAP),
            Self::LayeredCubemap { .. } => {
                (height, depth, CUDA_ARRAY3D_CUBEMAP | CUDA_ARRAY3D_LAYERED)
            }
        };
        CUDA_ARRAY3D_DESCRIPTOR {
            Width: width,
            Height: height,
            Depth: depth,
            Format: format.channel.raw(),
            NumChannels: format.channels,
            Flags: flags,
        }
    }
}
