//! Safe CUDA.

mod limits;

pub use limits::{CacheConfig, Limit};
