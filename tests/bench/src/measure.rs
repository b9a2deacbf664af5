//! Interleaved timing, and its report.

use std::time::Instant;

/// A name, and a round of work that returns seconds for one operation.
pub type Contender<'a> = (&'static str, Box<dyn FnMut() -> f64 + 'a>);

/// Seconds for each of `count` calls.
pub fn time(count: usize, mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..count).for_each(|_| work());
    start.elapsed().as_secs_f64() / count as f64
}

fn percentiles(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [0.1, 0.5, 0.9].map(|share| samples[((samples.len() - 1) as f64 * share).round() as usize])
}

/// Runs a round of each in turn, starting with another each time, and prints a row. With `bytes`
/// it prints speeds too.
pub fn compare(
    title: &str,
    rounds: usize,
    bytes: Option<usize>,
    mut contenders: Vec<Contender<'_>>,
) {
    let count = contenders.len();
    let mut samples = vec![Vec::new(); count];
    let warm_up = 1 + rounds / 10;
    for round in 0..warm_up + rounds {
        for at in (0..count).map(|at| (at + round) % count) {
            let seconds = contenders[at].1();
            samples[at].extend((round >= warm_up).then_some(seconds));
        }
    }
    print!("{title}");
    for ((name, _), own) in contenders.iter().zip(&samples) {
        let [low, median, high] = percentiles(own.clone()).map(|seconds| seconds * 1e6);
        let [_, ratio, _] =
            percentiles(own.iter().zip(&samples[0]).map(|(own, first)| own / first).collect());
        let digits = if median < 100.0 { 2 } else { 0 };
        print!(" | {name} {median:.digits$} us [{low:.digits$}..{high:.digits$}] {ratio:.3}x");
        bytes.into_iter().for_each(|bytes| print!(" {:.1} GB/s", bytes as f64 / median / 1e3));
    }
    println!();
}
