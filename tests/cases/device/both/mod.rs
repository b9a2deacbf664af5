//! Devices and their contexts, on both drivers.

mod settings;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    settings::cases()
}
