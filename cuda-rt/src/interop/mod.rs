//! Working beside other CUDA libraries.

mod adopt;
mod lend;
mod loan_guard;

pub use lend::{Lender, Loans};
pub use loan_guard::LoanGuard;
