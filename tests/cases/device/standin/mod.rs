//! Devices and their contexts, on the stand-in.

mod contexts;
mod leaks;
mod settings;
mod versions;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [contexts::cases(), leaks::cases(), settings::cases(), versions::cases()].concat()
}
