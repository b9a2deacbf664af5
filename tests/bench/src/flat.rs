//! Costs and memory that must not grow.

use crate::All;
use crate::common::{Bench, allocate, launch};
use crate::libraries::{Library, THREADS};
use crate::measure::compare;

/// The process's resident memory, in KiB.
fn resident() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

pub fn run(all: &All) {
    let (stream, mut live) = (all.ours.stream(), Vec::new());
    for count in [10_000, 100_000] {
        live.resize_with(count, || all.ours.alloc(&stream, 256));
        compare(
            &format!("{count} live: launch"),
            101,
            None,
            vec![launch(&all.raw), launch(&all.ours)],
        );
        let pair = vec![allocate(&all.raw, 1 << 20, false), allocate(&all.ours, 1 << 20, false)];
        compare(&format!("{count} live: allocate and drop"), 101, None, pair);
    }
    drop(live);

    let mut bench = Bench::<_, 3>::new(&all.ours, THREADS);
    let (stream, [c, a, b]) = bench.parts();
    let mut after = |launches: usize| {
        (0..launches).for_each(|_| all.ours.launch(stream, c, a, b));
        stream.synchronize().unwrap();
        (resident(), all.ours.device.memory().unwrap().free >> 10)
    };
    let (before, after) = (after(100_000), after(10_000_000));
    println!(
        "ten million launches | host {} to {} KiB | device free {} to {} KiB",
        before.0, after.0, before.1, after.1
    );
    // A leak of one byte a launch would be ten times this.
    assert!(after.0 <= before.0 + 1024 && after.1 + 1024 >= before.1, "memory grew");
}
