//! Signals and gates, on both drivers.

mod bystanders;
mod gates;
mod room;
mod settings;

use cuda_tests::Case;

pub fn cases() -> Vec<Case> {
    let cases = [bystanders::cases(), gates::cases(), room::cases(), settings::cases()].concat();
    cases.into_iter().map(|case| case.unsanitized().cached()).collect()
}
