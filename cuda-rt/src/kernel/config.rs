//! The shape of a launch.

use std::ptr::null_mut;

use cuda_sys::driver::{CUlaunchAttribute, CUlaunchAttributeID as Id, CUlaunchConfig, CUstream};
use smallvec::SmallVec;

use crate::base::error::{Error, Result};

/// The size of a grid, block or cluster. It converts from `n`, `(x, y)` and `(x, y, z)` of `usize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "dim3")]
pub struct Dims([usize; 3]);

impl From<usize> for Dims {
    #[inline]
    fn from(x: usize) -> Self {
        Self([x, 1, 1])
    }
}

impl From<(usize, usize)> for Dims {
    #[inline]
    fn from((x, y): (usize, usize)) -> Self {
        Self([x, y, 1])
    }
}

impl From<(usize, usize, usize)> for Dims {
    #[inline]
    fn from((x, y, z): (usize, usize, usize)) -> Self {
        Self([x, y, z])
    }
}

impl Dims {
    #[inline]
    fn narrow(self, call: &'static str, what: &str) -> Result<[u32; 3]> {
        match self.0.map(u32::try_from) {
            [Ok(x), Ok(y), Ok(z)] => Ok([x, y, z]),
            _ => Err(Error::invalid(call, format!("the {what} {:?} is too large", self.0))),
        }
    }
}

/// How many threads a launch has, and how they run.
///
/// ```
/// use cuda_rt::LaunchConfig;
///
/// let one_thread_each = LaunchConfig::for_elements(1_000_000);
/// let tiled = LaunchConfig::new((64, 64), (16, 16)).shared_memory(96 << 10);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
#[doc(alias = "CUlaunchConfig")]
pub struct LaunchConfig {
    grid: Dims,
    block: Dims,
    shared_bytes: usize,
    mode: Mode,
}

/// What the driver takes as launch attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Mode {
    pub(super) cooperative: bool,
    pub(super) programmatic: bool,
    cluster: Option<Dims>,
}

/// A [`LaunchConfig`] in the driver's types.
pub(crate) struct Shape {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) mode: Mode,
    pub(super) cluster: Option<[u32; 3]>,
}

impl LaunchConfig {
    /// `grid` blocks of `block` threads each. An empty grid launches nothing.
    #[inline]
    pub fn new(grid: impl Into<Dims>, block: impl Into<Dims>) -> Self {
        Self { grid: grid.into(), block: block.into(), shared_bytes: 0, mode: Mode::default() }
    }

    /// At least one thread for each of `count` elements, in blocks of 256. The kernel must skip
    /// the threads past the end.
    #[inline]
    pub fn for_elements(count: usize) -> Self {
        Self::new(count.div_ceil(256), 256)
    }

    /// Gives each block dynamic shared memory, up to all that the device allows.
    pub fn shared_memory(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes, ..self }
    }

    /// Runs all blocks at once, so that the whole grid can synchronise. They must fit: see
    /// [`Kernel::occupancy`](crate::Kernel::occupancy).
    #[doc(alias = "cuLaunchCooperativeKernel")]
    pub fn cooperative(mut self) -> Self {
        self.mode.cooperative = true;
        self
    }

    /// Groups the blocks in clusters of this size, which must divide the grid. It needs compute
    /// capability 9.0.
    #[doc(alias = "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION")]
    pub fn cluster(mut self, blocks: impl Into<Dims>) -> Self {
        self.mode.cluster = Some(blocks.into());
        self
    }

    /// Lets the kernel start before the stream's previous one has ended. It must then call
    /// `cudaGridDependencySynchronize()` before it touches a buffer.
    ///
    /// The overlap is never certain. In an unbroken run of such launches, about one in 400 has none.
    #[doc(alias = "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", alias = "pdl")]
    pub fn programmatic_dependent(mut self) -> Self {
        self.mode.programmatic = true;
        self
    }

    /// The shape, if it is not empty, fits the driver's types, and needs no launch attribute.
    #[inline(always)]
    pub(super) fn plain_shape(&self) -> Option<Shape> {
        let [gx, gy, gz] = self.grid.0;
        let [bx, by, bz] = self.block.0;
        let fits = u32::try_from(gx | gy | gz | bx | by | bz | self.shared_bytes).is_ok();
        let is_plain = fits && gx != 0 && gy != 0 && gz != 0 && self.mode == Mode::default();
        is_plain.then(|| Shape {
            grid: [gx as u32, gy as u32, gz as u32],
            block: [bx as u32, by as u32, bz as u32],
            shared_bytes: self.shared_bytes as u32,
            mode: Mode::default(),
            cluster: None,
        })
    }

    pub(super) fn shape(&self, call: &'static str) -> Result<Shape> {
        let cluster = self.mode.cluster.map(|cluster| cluster.narrow(call, "cluster"));
        Ok(Shape {
            grid: self.grid.narrow(call, "grid")?,
            block: self.block.narrow(call, "block")?,
            // The driver refuses far less than this.
            shared_bytes: self.shared_bytes.try_into().unwrap_or(u32::MAX),
            mode: self.mode,
            cluster: cluster.transpose()?,
        })
    }
}

impl Shape {
    /// The launch attributes for its mode.
    pub(super) fn attributes(&self) -> SmallVec<[CUlaunchAttribute; 3]> {
        let mut attributes = SmallVec::new();
        if self.mode.cooperative {
            let mut cooperative = attribute(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
            cooperative.value.cooperative = 1;
            attributes.push(cooperative);
        }
        if self.mode.programmatic {
            let mut early = attribute(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
            early.value.programmaticStreamSerializationAllowed = 1;
            attributes.push(early);
        }
        attributes.extend(self.cluster_attribute());
        attributes
    }

    pub(super) fn cluster_attribute(&self) -> Option<CUlaunchAttribute> {
        let [x, y, z] = self.cluster?;
        let mut cluster = attribute(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        cluster.value.clusterDim.x = x;
        cluster.value.clusterDim.y = y;
        cluster.value.clusterDim.z = z;
        Some(cluster)
    }

    /// The result points to `attributes`.
    pub(super) fn as_raw(
        &self,
        stream: CUstream,
        attributes: &mut [CUlaunchAttribute],
    ) -> CUlaunchConfig {
        CUlaunchConfig {
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.block[0],
            blockDimY: self.block[1],
            blockDimZ: self.block[2],
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            numAttrs: attributes.len() as _,
            attrs: if attributes.is_empty() { null_mut() } else { attributes.as_mut_ptr() },
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.grid.contains(&0)
    }
}

/// An attribute whose value is all zeros.
fn attribute(id: Id) -> CUlaunchAttribute {
    CUlaunchAttribute { id, ..Default::default() }
}
