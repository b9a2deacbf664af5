//! Streams, on both drivers.

mod stalls;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    stalls::cases().into_iter().map(|case| case.unsanitized().cached()).collect()
}
