//! Buffers and the allocator, on a GPU.

mod buffers;
mod pool;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    [buffers::cases(), pool::cases()].concat()
}
