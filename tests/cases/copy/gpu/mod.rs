//! Copies, on a GPU.

mod slices;
mod transfers;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [slices::cases(), transfers::cases()].concat()
}
