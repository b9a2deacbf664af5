//! Working beside other CUDA libraries.

mod adopt;
mod lend;

pub use lend::{Lender, Loans};
