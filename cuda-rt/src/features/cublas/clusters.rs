//! Whether an algorithm's clusters of blocks fit a partition.
//!
//! cuBLASLt's heuristic takes a number of multiprocessors, but assumes that they are grouped as the
//! whole device's are. The launch of a cluster that is too large fails.

use cuda_sys::cublaslt::{cublasLtClusterShape_t as Shape, cublasLtMatmulAlgo_t};

use super::algorithm::cluster_shape;
use crate::base::error::Result;
use crate::driver::Green;

/// What a product's kernels have to fit into.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PartitionSize {
    pub(super) multiprocessors: usize,
    largest_cluster: usize,
}

impl PartitionSize {
    pub(super) fn of(green: &Green) -> Self {
        Self { multiprocessors: green.multiprocessors, largest_cluster: green.largest_cluster }
    }

    /// A partition that is only as large as this one's largest cluster.
    pub(super) fn one_cluster(self) -> Self {
        Self { multiprocessors: self.largest_cluster, ..self }
    }

    pub(super) fn fits(self, algorithm: &cublasLtMatmulAlgo_t) -> Result<bool> {
        let blocks = blocks(cluster_shape(algorithm)?);
        Ok(blocks.is_some_and(|blocks| blocks <= self.largest_cluster))
    }
}

/// The blocks in a cluster. `None` for more than 8, which no partition is sure to have room for.
fn blocks(shape: Shape) -> Option<usize> {
    match shape {
        Shape::CUBLASLT_CLUSTER_SHAPE_AUTO | Shape::CUBLASLT_CLUSTER_SHAPE_1x1x1 => Some(1),
        Shape::CUBLASLT_CLUSTER_SHAPE_1x2x1 | Shape::CUBLASLT_CLUSTER_SHAPE_2x1x1 => Some(2),
        Shape::CUBLASLT_CLUSTER_SHAPE_1x3x1 | Shape::CUBLASLT_CLUSTER_SHAPE_3x1x1 => Some(3),
        Shape::CUBLASLT_CLUSTER_SHAPE_1x4x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_2x2x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_4x1x1 => Some(4),
        Shape::CUBLASLT_CLUSTER_SHAPE_1x5x1 | Shape::CUBLASLT_CLUSTER_SHAPE_5x1x1 => Some(5),
        Shape::CUBLASLT_CLUSTER_SHAPE_1x6x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_2x3x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_3x2x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_6x1x1 => Some(6),
        Shape::CUBLASLT_CLUSTER_SHAPE_1x7x1 | Shape::CUBLASLT_CLUSTER_SHAPE_7x1x1 => Some(7),
        Shape::CUBLASLT_CLUSTER_SHAPE_1x8x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_2x4x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_4x2x1
        | Shape::CUBLASLT_CLUSTER_SHAPE_8x1x1 => Some(8),
        _ => None,
    }
}
