//! Signals and gates, on both drivers.

mod bystanders;
mod gates;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    let cases = [bystanders::cases(), gates::cases()].concat();
    cases.into_iter().map(|case| case.unsanitized().cached()).collect()
}
