//! A small kernel beside one that saturates the device.

use std::time::{Duration, Instant};

use cuda_rt::partition::Partition;
use cuda_rt::{LaunchConfig, Stream};

use crate::All;
use crate::common::Bench;
use crate::libraries::{Library, THREADS};
use crate::measure::{Contender, compare};

/// Each block of the saturating kernel takes this long, and there are about 8 waves of them.
const BLOCK_TIME: Duration = Duration::from_millis(1);
const WAVES: usize = 8;

pub fn run(all: &All) {
    let ours = &all.ours;
    let parts = Partition::split(&ours.device, &[16]).unwrap();
    let (urgent, bulk) = (parts[0].stream().unwrap(), parts[1].stream().unwrap());
    let (plain, other) = (ours.stream(), ours.stream());
    let first =
        Stream::with_priority(&ours.device, *ours.device.stream_priorities().unwrap().start());
    let multiprocessors: usize = parts.iter().map(Partition::multiprocessors).sum();
    let blocks = multiprocessors * ours.spin.occupancy(1024, 0).unwrap() * WAVES;

    let scene = |name, small: Stream, large: Option<Stream>| -> Contender<'_> {
        let mut bench = Bench::<_, 3>::new(ours, THREADS);
        let round = move || {
            if let Some(large) = &large {
                let (config, time) =
                    (LaunchConfig::new(blocks, 1024), BLOCK_TIME.as_nanos() as u64);
                // SAFETY: the kernel touches no memory.
                unsafe { large.launch(&ours.spin, config, (time,)) }.unwrap();
            }
            let queued = Instant::now();
            while queued.elapsed() < BLOCK_TIME / 2 {}
            let (start, (_, [c, a, b])) = (Instant::now(), bench.parts());
            ours.launch(&small, c, a, b);
            small.synchronize().unwrap();
            let seconds = start.elapsed().as_secs_f64();
            ours.device.synchronize().unwrap();
            seconds
        };
        (name, Box::new(round))
    };
    let contenders = vec![
        scene("alone", plain.clone(), None),
        scene("partitions of 16 and the rest", urgent, Some(bulk)),
        scene("highest priority", first.unwrap(), Some(other.clone())),
        scene("plain streams", plain, Some(other)),
    ];
    compare("a small kernel beside a saturating one", 41, None, contenders);
}
