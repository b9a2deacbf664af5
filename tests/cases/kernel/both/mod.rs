//! Arguments and signatures, on both drivers.

pub mod arguments;
pub mod typed;
