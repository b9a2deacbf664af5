//! Cases that run against the stand-in driver.

mod checker;
#[expect(dead_code)]
mod driver;
mod report;

fn main() -> std::process::ExitCode {
    let topics = [
        // One line for each topic.
        checker::cases(),
        report::cases(),
    ];
    cuda_tests::Suite::new(topics.map(driver::by_default)).run()
}
