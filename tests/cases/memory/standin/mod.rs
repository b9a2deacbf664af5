//! Buffers and the allocator, on the stand-in.

mod input;
mod lagging;
mod spares;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [input::cases(), lagging::cases(), spares::cases()].concat()
}
