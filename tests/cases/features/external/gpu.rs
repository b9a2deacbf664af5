//! On a GPU, the other API of the `both` cases is Vulkan.

use cuda_tests::Case;

use super::both::{self, vulkan};

pub fn cases() -> Vec<Case> {
    // The sanitizer sees neither Vulkan's writes nor its signals.
    let with_vulkan = |case: Case| case.needs(|| vulkan::device::load().map(drop)).unsanitized();
    both::cases().into_iter().map(with_vulkan).collect()
}
