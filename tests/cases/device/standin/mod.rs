//! Devices and their contexts, on the stand-in.

mod contexts;
mod leaks;
mod versions;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [contexts::cases(), leaks::cases(), versions::cases()].concat()
}
