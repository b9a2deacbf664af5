//! Buffers and the allocator, on both drivers.

mod allocator;
mod graph_memory;
mod methods;
mod pages;
mod tensors;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    let tensors = tensors::cases().into_iter().map(Case::cached).collect();
    [allocator::cases(), graph_memory::cases(), methods::cases(), pages::cases(), tensors].concat()
}
