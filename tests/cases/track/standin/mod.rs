//! The order of work, and faults, on the stand-in.

mod faults;
mod ordering;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [faults::cases(), ordering::cases()].concat()
}
