//! Several features together, on the stand-in.

mod descriptors;
mod placement;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [descriptors::cases(), placement::cases()].concat()
}
