//! Signals and gates, on a GPU.

pub mod gates;
mod signals;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [gates::cases(), signals::cases()].concat()
}
