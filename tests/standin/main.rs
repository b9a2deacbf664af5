//! Cases that run against the stand-in driver.

mod checker;
mod collectives;
mod contexts;
mod dlpack;
mod driver;
mod faults;
mod features;
mod gates;
mod graphs;
mod images;
mod input;
mod leaks;
mod ordering;
mod placement;
mod report;
mod rig;
mod sequences;
mod spares;
mod staging;
mod versions;

fn main() -> std::process::ExitCode {
    let topics = [
        // One line for each topic.
        cuda_tests::arguments::cases(),
        cuda_tests::typed::cases_for_stand_in(),
        cuda_tests::server::cases(),
        cuda_tests::soak::cases(|| assert_eq!(driver::live(), driver::Live::default())),
        checker::cases(),
        collectives::cases(),
        contexts::cases(),
        dlpack::cases(),
        faults::cases(),
        features::cases(),
        gates::cases(),
        graphs::cases(),
        images::cases(),
        input::cases(),
        leaks::cases(),
        ordering::cases(),
        placement::cases(),
        report::cases(),
        sequences::cases(),
        spares::cases(),
        staging::cases(),
        versions::cases(),
    ];
    cuda_tests::Suite::new(topics.map(driver::by_default)).run()
}
