//! Devices and their contexts, on a GPU.

pub mod devices;
#[cfg(unix)]
mod fork;
mod threads;
mod tuning;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [
        devices::cases(),
        #[cfg(unix)]
        fork::cases(),
        threads::cases(),
        tuning::cases(),
    ]
    .concat()
}
