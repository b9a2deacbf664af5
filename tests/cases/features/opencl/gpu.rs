//! OpenCL events on NVIDIA's platform.

#[path = "shared/mod.rs"]
mod shared;

use cuda_tests::Case;

const NVIDIA: &str = "NVIDIA";

pub fn cases() -> Vec<Case> {
    let refine = |case: Case| {
        case.unsanitized().needs_hardware(|| shared::client::platform(NVIDIA).map(drop))
    };
    shared::on(NVIDIA).into_iter().map(refine).collect()
}
