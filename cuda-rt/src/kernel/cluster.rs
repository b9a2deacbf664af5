//! How many clusters of blocks fit on a device.

use cuda_sys::driver::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig};

use super::{Kernel, LaunchConfig};
use crate::base::error::{Error, Result, driver};
use crate::device::DeviceAttribute;

impl Kernel {
    /// How many clusters of `config` run at once on the whole device. Their size is that of
    /// [`LaunchConfig::cluster`], or else the kernel's own `__cluster_dims__`. With neither, it is 0.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) below compute capability 9.0.
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the grid or the block is empty, the
    /// cluster is too large or does not divide the grid, or a block cannot have that much shared
    /// memory.
    #[doc(alias = "cuOccupancyMaxActiveClusters", alias = "cudaOccupancyMaxActiveClusters")]
    pub fn cluster_occupancy(&self, config: LaunchConfig) -> Result<usize> {
        // SAFETY: the function is alive, the description is whole, and the output is writable.
        self.ask_of_clusters("Kernel::cluster_occupancy", config, &|clusters, launch| unsafe {
            driver!(cuOccupancyMaxActiveClusters(clusters, self.as_raw(), launch))
        })
    }

    /// The most blocks that a cluster can have, with the block size and shared memory of `config`.
    ///
    /// # Errors
    /// As for [`Kernel::cluster_occupancy`].
    #[doc(alias = "cuOccupancyMaxPotentialClusterSize")]
    pub fn max_cluster_size(&self, config: LaunchConfig) -> Result<usize> {
        // SAFETY: the function is alive, the description is whole, and the output is writable.
        self.ask_of_clusters("Kernel::max_cluster_size", config, &|blocks, launch| unsafe {
            driver!(cuOccupancyMaxPotentialClusterSize(blocks, self.as_raw(), launch))
        })
    }

    fn ask_of_clusters(
        &self,
        call: &'static str,
        config: LaunchConfig,
        ask: &dyn Fn(&mut i32, &CUlaunchConfig) -> Result<()>,
    ) -> Result<usize> {
        let _current = self.enter(call)?;
        let has_clusters = DeviceAttribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH;
        self.device().require(call, has_clusters, "clusters, which need 9.0")?;
        let shape = config.shape(call)?;
        if shape.block.contains(&0) || shape.cluster.is_some_and(|cluster| cluster.contains(&0)) {
            let why = format!("the block and the cluster of {config:?} cannot be empty");
            return Err(Error::invalid(call, why));
        }
        self.allow_shared(shape.shared_bytes as usize)?;
        let mut cluster = shape.cluster.map(dimension_attribute);
        let (mut answer, launch) = (0, shape.as_raw(std::ptr::null_mut(), cluster.as_mut_slice()));
        ask(&mut answer, &launch).map_err(|error| {
            error.with_detail(format_args!("for `{}` with {config:?}", self.name()))
        })?;
        Ok(answer.try_into().unwrap_or(0))
    }
}

pub(super) fn dimension_attribute([x, y, z]: [u32; 3]) -> CUlaunchAttribute {
    let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    let mut attribute = CUlaunchAttribute { id, ..Default::default() };
    attribute.value.clusterDim.x = x;
    attribute.value.clusterDim.y = y;
    attribute.value.clusterDim.z = z;
    attribute
}
