//! The copies that carry a buffer's contents through a replay, beside what only a GPU has.

use cuda_rt::partition::Partition;
use cuda_rt::{Device, DeviceBuffer, GraphPool, LaunchConfig, Result, Stream};
use cuda_tests::{Case, Outcome, cases};

use super::{Rig, stirred_by};
use crate::support::hopper_or_later;

const GIB: usize = 1 << 30;

pub fn cases() -> Vec<Case> {
    cases![
        a_programmatic_dependent_finds_a_survivors_contents.needs_hardware(hopper_or_later),
        a_survivor_keeps_its_contents_in_a_partition.needs_hardware(hopper_or_later),
        a_survivor_of_over_4_gib_keeps_its_contents.needs_hardware(has_16_gib).alone(),
    ]
}

fn has_16_gib() -> Result<(), String> {
    let bytes: usize = cuda_tests::raw_new!(cuDeviceTotalMem_v2(0));
    if bytes >= 16 * GIB { Ok(()) } else { Err("needs 16 GiB of device memory".into()) }
}

/// Captures `work` with no pool and in one, and replays each graph twice on a survivor that holds 10.
fn check_two_replays(
    stream: &Stream,
    work: impl Fn(&Stream) -> Result<DeviceBuffer<u32>>,
    expected: u32,
) -> Outcome {
    let pool = GraphPool::new(stream.device());
    for (graph, mut survivor) in [stream.capture(&work)?, pool.capture(stream, &work)?] {
        stream.fill(&mut survivor, 10)?;
        stream.replay(&graph)?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&survivor)?, [expected]);
    }
    Ok(())
}

fn a_programmatic_dependent_finds_a_survivors_contents() -> Outcome {
    let rig = Rig::new()?;
    let count = rig.kernel(include_str!("../../../harness/gpu/kernels.cu"), "counting_follower")?;
    let config = LaunchConfig::new(1, 1).programmatic_dependent();
    // SAFETY: the kernel adds 1 to one word.
    let add_one = |stream: &Stream, word: &mut DeviceBuffer<u32>| unsafe {
        stream.launch(&count, config, (word,))
    };
    let work = |stream: &Stream| {
        let mut temporary = stream.zeros(1)?;
        add_one(stream, &mut temporary)?;
        add_one(stream, &mut temporary)?;
        drop(temporary);
        let mut survivor = stream.alloc(1)?;
        add_one(stream, &mut survivor)?;
        add_one(stream, &mut survivor)?;
        Ok(survivor)
    };
    check_two_replays(&rig.stream, work, 14)
}

fn a_survivor_keeps_its_contents_in_a_partition() -> Outcome {
    let rig = Rig::new()?;
    let stream = Partition::split(&rig.device, &[8])?[0].stream()?;
    let work = |stream: &Stream| {
        rig.stir(stream, stream.zeros(1)?.view_mut(), 1)?;
        let mut survivor = stream.alloc(1)?;
        rig.stir(stream, survivor.view_mut(), 2)?;
        Ok(survivor)
    };
    check_two_replays(&stream, work, stirred_by(10, [2, 2]))
}

fn a_survivor_of_over_4_gib_keeps_its_contents() -> Outcome {
    const BYTES: usize = 4 * GIB + 3;
    let stream = Stream::new(&Device::new(0)?)?;
    let (graph, mut survivor) = stream.capture(|stream| {
        stream.zeros::<u8>(BYTES)?;
        stream.alloc::<u8>(BYTES)
    })?;
    stream.fill(&mut survivor, 7)?;
    stream.replay(&graph)?;
    for start in [0, 2 * GIB, BYTES - 4] {
        assert_eq!(stream.download(survivor.slice(start..start + 4)?)?, [7; 4]);
    }
    Ok(())
}
