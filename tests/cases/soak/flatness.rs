//! Measures the memory of a run, and judges whether it stays flat.

use cuda_rt::{Device, Result};
use cuda_tests::{Case, Outcome, cases};

const MIB: usize = 1 << 20;

/// Memory that rises by more than so many MiB in every sixth of a run is leaking.
const STEADY_RISE: usize = 8;
/// So is memory that rises by more than this between the last two thirds.
const MOST_RISE: usize = 64;
/// For managed memory, the Linux driver takes this much from the device at once, and returns it page by
/// page (its parameter `uvm_perf_pma_batch_nonpinned_order`). So free memory is a sawtooth of this height.
const MANAGED_BATCH: usize = 128;

pub(super) fn cases() -> Vec<Case> {
    cases![a_leak_is_told_from_the_drivers_batches]
}

/// In MiB.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) host: usize,
    /// What the device's pool has reserved.
    pub(super) pool: usize,
    /// All other device memory: the driver's, the libraries', arrays and managed buffers.
    pub(super) other: usize,
}

impl Sample {
    pub(super) fn take(device: &Device) -> Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        let host = resident.and_then(|kib| kib.trim().parse().ok()).unwrap_or(0) / 1024;
        let pool = device.pool().usage()?.reserved;
        let memory = device.memory()?;
        let other = (memory.total - memory.free).saturating_sub(pool);
        Ok(Self { host, pool: pool / MIB, other: other / MIB })
    }
}

/// The median of each of `PARTS` equal parts of `values`.
fn medians<const PARTS: usize>(values: &[usize]) -> [usize; PARTS] {
    let len = values.len() / PARTS;
    std::array::from_fn(|part| {
        let mut part = values[part * len..][..len].to_vec();
        *part.select_nth_unstable(len / 2).1
    })
}

fn grows(values: &[usize], most_rise: usize) -> bool {
    let sixths = medians::<6>(values);
    let rises_steadily = sixths.windows(2).all(|pair| pair[1] > pair[0] + STEADY_RISE);
    let [_, middle, last] = medians(values);
    rises_steadily || last > middle + most_rise
}

/// A run that is too short to tell has no samples.
pub(super) fn assert_flat(samples: &[Sample]) {
    if samples.len() < 6 {
        return println!("memory is judged only in a long run on a GPU");
    }
    let series = |of: fn(&Sample) -> usize| Vec::from_iter(samples.iter().map(of));
    for (name, values, most_rise) in [
        ("host memory", series(|sample| sample.host), MOST_RISE),
        ("the pool", series(|sample| sample.pool), MOST_RISE),
        ("other device memory", series(|sample| sample.other), MOST_RISE + MANAGED_BATCH),
    ] {
        println!("{name}: {:?} MiB in the sixths of the run", medians::<6>(&values));
        assert!(!grows(&values, most_rise), "{name} grows");
    }
}

fn a_leak_is_told_from_the_drivers_batches() -> Outcome {
    const SAMPLES: usize = 600;
    let is_leak = |at: &dyn Fn(usize) -> usize| {
        grows(&Vec::from_iter((0..SAMPLES).map(at)), MOST_RISE + MANAGED_BATCH)
    };
    for period in (20..2 * SAMPLES).step_by(7) {
        for phase in (0..period).step_by(11) {
            let sawtooth = |time| MANAGED_BATCH - (time + phase) % period * MANAGED_BATCH / period;
            assert!(!is_leak(&sawtooth), "period {period}, phase {phase}");
        }
    }
    assert!(is_leak(&|time| time / 10), "10 MiB in each sixth");
    assert!(is_leak(&|time| if time < 400 { 0 } else { 200 }), "one large step");
    Ok(())
}
