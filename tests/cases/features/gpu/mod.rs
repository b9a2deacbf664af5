//! Several features together, on a GPU.

mod exit;
mod full_device;
#[cfg(target_os = "linux")]
mod sharing;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [
        exit::cases(),
        full_device::cases(),
        #[cfg(target_os = "linux")]
        sharing::cases(),
    ]
    .concat()
}
