//! How many blocks, and clusters of blocks, run at once.

use cuda_sys::driver::CUlaunchConfig;

use super::{Kernel, LaunchConfig};
use crate::base::error::{Error, Result, driver};
use crate::device::DeviceAttribute;

impl Kernel {
    /// How many blocks of this size and dynamic shared memory run at once on one multiprocessor.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the block is empty, or cannot have that much
    /// shared memory.
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor")]
    pub fn occupancy(&self, block_threads: usize, shared_bytes: usize) -> Result<usize> {
        const CALL: &str = "Kernel::occupancy";
        let _current = self.enter(CALL)?;
        let Ok(threads @ 1..) = i32::try_from(block_threads) else {
            let why = format!("a block cannot have {block_threads} threads");
            return Err(Error::invalid(CALL, why));
        };
        self.allow_shared(shared_bytes)?;
        let mut blocks = 0;
        // SAFETY: the function is alive, and `blocks` is writable.
        unsafe {
            driver!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                self.as_raw(),
                threads,
                shared_bytes
            ))
        }?;
        Ok(blocks.try_into().unwrap_or(0))
    }

    /// The block size that keeps the most threads running, with this much dynamic shared memory.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a block cannot have that much shared memory.
    #[doc(alias = "cuOccupancyMaxPotentialBlockSize")]
    pub fn best_block_size(&self, shared_bytes: usize) -> Result<usize> {
        let _current = self.enter("Kernel::best_block_size")?;
        self.allow_shared(shared_bytes)?;
        let mut grid = 0;
        let mut block = 0;
        // SAFETY: the function is alive, and both outputs are writable.
        unsafe {
            driver!(cuOccupancyMaxPotentialBlockSize(
                &mut grid,
                &mut block,
                self.as_raw(),
                None,
                shared_bytes,
                0
            ))
        }?;
        Ok(block.try_into().unwrap_or(0))
    }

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

    /// Checks `config`, and returns the number that the driver call `ask` writes for it.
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
        let mut cluster = shape.cluster_attribute();
        let launch = shape.as_raw(std::ptr::null_mut(), cluster.as_mut_slice());
        let mut answer = 0;
        ask(&mut answer, &launch).map_err(|error| {
            error.with_detail(format_args!("for `{}` with {config:?}", self.name()))
        })?;
        Ok(answer.try_into().unwrap_or(0))
    }
}
