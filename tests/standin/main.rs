//! Cases that run against the stand-in driver.

mod checker;
mod dlpack;
#[expect(dead_code)]
mod driver;
mod images;
mod report;

fn main() -> std::process::ExitCode {
    let topics = [
        // One line for each topic.
        checker::cases(),
        dlpack::cases(),
        images::cases(),
        report::cases(),
    ];
    cuda_tests::Suite::new(topics.map(driver::by_default)).run()
}
