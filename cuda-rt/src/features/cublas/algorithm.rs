//! Reading the settings of an algorithm that cuBLASLt's heuristic has chosen.

use bytemuck::Pod;
use cuda_sys::cublaslt::{
    self as sys, cublasLtClusterShape_t, cublasLtMatmulAlgo_t,
    cublasLtMatmulAlgoConfigAttributes_t as Key,
};

use crate::base::error::Result;
use crate::features::library::library;

const SETTINGS_OF_32_BITS: [Key; 7] = [
    Key::CUBLASLT_ALGO_CONFIG_ID,
    Key::CUBLASLT_ALGO_CONFIG_TILE_ID,
    Key::CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
    Key::CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
    Key::CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING,
    Key::CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION,
    Key::CUBLASLT_ALGO_CONFIG_STAGES_ID,
];
const SETTINGS_OF_16_BITS: [Key; 2] =
    [Key::CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, Key::CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID];

/// Every documented setting of an algorithm. The algorithm's own bytes are no use for comparing, since
/// they are opaque and may depend on the shape.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Configuration {
    wide: [u32; SETTINGS_OF_32_BITS.len()],
    narrow: [u16; SETTINGS_OF_16_BITS.len()],
}

impl Configuration {
    pub(super) fn of(algorithm: &cublasLtMatmulAlgo_t) -> Result<Self> {
        let mut configuration = Self::default();
        for (value, key) in configuration.wide.iter_mut().zip(SETTINGS_OF_32_BITS) {
            *value = setting(algorithm, key)?;
        }
        for (value, key) in configuration.narrow.iter_mut().zip(SETTINGS_OF_16_BITS) {
            *value = setting(algorithm, key)?;
        }
        Ok(configuration)
    }
}

pub(super) fn cluster_shape(algorithm: &cublasLtMatmulAlgo_t) -> Result<cublasLtClusterShape_t> {
    let shape: u16 = setting(algorithm, Key::CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)?;
    Ok(cublasLtClusterShape_t(shape.into()))
}

/// The library refuses a `T` of the wrong size.
fn setting<T: Pod>(algorithm: &cublasLtMatmulAlgo_t, key: Key) -> Result<T> {
    let mut value = T::zeroed();
    let out = (&raw mut value).cast();
    let mut written = 0;
    // SAFETY: `out` has the size given, and any bytes are a `T`.
    unsafe {
        library!(cublasLtMatmulAlgoConfigGetAttribute(
            algorithm,
            key,
            out,
            size_of::<T>(),
            &mut written
        ))
    }?;
    Ok(value)
}
