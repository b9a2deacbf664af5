//! Working beside other CUDA libraries.

mod adopt;
#[cfg(feature = "dlpack")]
pub mod dlpack;
mod lend;

pub use lend::{Lender, Loan, Loans};
