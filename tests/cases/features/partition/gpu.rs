//! Partitions of the device's multiprocessors.

use std::collections::BTreeSet;
use std::thread;

use cuda_rt::ErrorKind::{InvalidInput, WouldDeadlock};
use cuda_rt::partition::Partition;
use cuda_rt::{
    Device, DeviceAttribute, DeviceBuffer, Graph, GraphUpdate, Kernel, LaunchConfig, Result, Stream,
};
use cuda_tests::{Case, Outcome, cases};

use crate::signal::gpu::gates::fill_queue;
use crate::support::{Gpu, SLOW, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        the_parts_are_disjoint_and_cover_the_device,
        buffers_and_events_are_ordered_across_parts,
        a_graph_keeps_its_partition_through_changes,
        a_cooperative_grid_in_a_graph_must_fit_its_partition,
        a_conditional_runs_in_its_streams_partition.alone(),
        threads_split_capture_and_replay,
        threads_split_capture_and_replay_behind_gates.unsanitized(),
        streams_and_graphs_are_made_behind_a_gate_or_refused.unsanitized(),
        a_full_queue_of_replays_across_parts_is_refused.unsanitized(),
        a_closed_device_lets_its_partitions_go,
    ]
}

const MARK: &str = r#"
extern "C" __global__ void mark(unsigned *seen) {
    unsigned multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    seen[multiprocessor] = 1;
    for (long long start = clock64(); clock64() - start < 50000;) {}
}"#;
const MOST_MULTIPROCESSORS: usize = 1024;

struct Rig {
    gpu: Gpu,
    mark: Kernel,
    parts: Vec<Partition>,
}

/// Enough blocks to reach every multiprocessor.
fn everywhere() -> LaunchConfig {
    LaunchConfig::new(2000, 32)
}

impl Rig {
    fn new() -> Result<Self> {
        let gpu = Gpu::new()?;
        Ok(Self {
            mark: gpu.kernel(MARK, "mark")?,
            parts: Partition::split(&gpu.device, &[8, 3])?,
            gpu,
        })
    }

    /// A new buffer, in which a kernel marks the multiprocessors that it runs on.
    fn mark(&self, stream: &Stream) -> Result<DeviceBuffer<u32>> {
        let mut seen = stream.zeros(MOST_MULTIPROCESSORS)?;
        // SAFETY: there is a word for each multiprocessor.
        unsafe { stream.launch(&self.mark, everywhere(), (&mut seen,)) }.map(|()| seen)
    }

    fn marked(&self, stream: &Stream, seen: &DeviceBuffer<u32>) -> Result<BTreeSet<usize>> {
        Ok((0..)
            .zip(stream.download(seen)?)
            .filter(|&(_, mark)| mark == 1)
            .map(|(at, _)| at)
            .collect())
    }

    fn multiprocessors_of(&self, stream: &Stream) -> Result<BTreeSet<usize>> {
        self.marked(stream, &self.mark(stream)?)
    }

    fn replayed(&self, graph: &Graph, seen: &DeviceBuffer<u32>) -> Result<BTreeSet<usize>> {
        self.gpu.stream.replay(graph)?;
        self.marked(&self.gpu.stream, seen)
    }
}

fn the_parts_are_disjoint_and_cover_the_device() -> Outcome {
    let rig = Rig::new()?;
    let (device, mut all) = (&rig.gpu.device, BTreeSet::new());
    let total =
        device.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
    for (part, least) in rig.parts.iter().zip([8, 3, 1]) {
        let own = rig.multiprocessors_of(&part.stream()?)?;
        assert!(
            own.len() == part.multiprocessors() && own.len() >= least && own.is_disjoint(&all),
            "{part:?}: {own:?}"
        );
        all.extend(own);
    }
    assert_eq!((all.len(), all), (total, rig.multiprocessors_of(&rig.gpu.stream)?));
    assert_eq!(rig.parts[0].stream_with_priority(-1)?.priority()?, -1);
    assert_eq!(Partition::split(device, &[8])?[0].as_raw(), rig.parts[0].as_raw());
    assert_eq!(Partition::split(device, &[])?[0].multiprocessors(), total);
    refused(Partition::split(device, &[8, 0]), InvalidInput, &["0 multiprocessors"]);
    for counts in [&[total][..], &[usize::MAX], &[1; 1000]] {
        refused(Partition::split(device, counts), InvalidInput, &["leaves none"]);
    }
    let (mut seen, too_many) =
        (rig.gpu.stream.zeros::<u32>(MOST_MULTIPROCESSORS)?, everywhere().cooperative());
    // SAFETY: there is a word for each multiprocessor.
    assert!(unsafe { rig.parts[0].stream()?.launch(&rig.mark, too_many, (&mut seen,)) }.is_err());
    Ok(())
}

fn buffers_and_events_are_ordered_across_parts() -> Outcome {
    let Rig { gpu, parts, .. } = Rig::new()?;
    let streams = [parts[0].stream()?, parts[2].stream()?, gpu.new_stream()?, parts[1].stream()?];
    drop(parts);
    let (start, mut data) = (streams[0].record_timed()?, streams[0].upload(&[1u32; 1000])?);
    for (salt, stream) in (0..).zip(&streams) {
        gpu.spin(stream, SLOW / (salt + 1))?;
        gpu.stir(stream, data.view_mut(), salt)?;
    }
    streams[1].wait_for(&streams[3].record()?)?;
    let end = streams[1].record_timed()?;
    drop(streams);
    assert!(end.elapsed_since(&start)? >= SLOW);
    assert_eq!(gpu.stream.download(&data)?, [(0..4).fold(1, stirred); 1000]);
    Ok(())
}

fn a_graph_keeps_its_partition_through_changes() -> Outcome {
    let mut rig = Rig::new()?;
    let (first, second) = (rig.parts[0].stream()?, rig.parts[1].stream()?);
    let (of_first, of_second) = (rig.multiprocessors_of(&first)?, rig.multiprocessors_of(&second)?);
    let (mut graph, seen) = first.capture(|stream| rig.mark(stream))?;
    assert_eq!(rig.replayed(&graph, &seen)?, of_first);
    let (outer, ()) = second.capture(|stream| stream.replay(&graph))?;
    assert_eq!(rig.replayed(&outer, &seen)?, of_first);

    for _ in 0..2 {
        let mut seen = first.zeros(MOST_MULTIPROCESSORS)?;
        // SAFETY: there is a word for each multiprocessor.
        unsafe { graph.set_launch(0, everywhere(), (&mut seen,)) }?;
        assert_eq!(rig.replayed(&graph, &seen)?, of_first);
        assert_eq!(graph.update(&first, |stream| rig.mark(stream))?.0, GraphUpdate::InPlace);
    }
    let (_, seen) = graph.update(&rig.gpu.stream, |_| rig.mark(&second))?;
    drop((first, second, outer));
    rig.parts.clear();
    rig.gpu.device.synchronize()?;
    assert_eq!(rig.replayed(&graph, &seen)?, of_second);
    Ok(())
}

fn a_cooperative_grid_in_a_graph_must_fit_its_partition() -> Outcome {
    let Rig { gpu, parts, .. } = Rig::new()?;
    let (meet, part) =
        (gpu.kernel(include_str!("../../../harness/gpu/kernels.cu"), "meet")?, parts[0].stream()?);
    let (most, mut arrived) =
        (meet.occupancy(256, 0)? * parts[0].multiprocessors(), part.alloc(1)?);
    let config = |blocks: usize| LaunchConfig::new(blocks, 256).cooperative();
    let mut capture = |stream: &Stream, blocks| {
        stream.capture(|stream| {
            stream.fill(&mut arrived, 0u32)?;
            // SAFETY: the kernel uses one word.
            unsafe { stream.launch(&meet, config(blocks), (&mut arrived,)) }
        })
    };
    refused(capture(&part, most + 1), InvalidInput, &["cooperative", &format!("{most} fit")]);
    let (mut confined, unconfined) = (capture(&part, most)?.0, capture(&gpu.stream, most + 1)?.0);
    // SAFETY: as above.
    let grown = unsafe { confined.set_launch(0, config(most + 1), (&mut arrived,)) };
    refused(grown, InvalidInput, &["cooperative"]);
    for (graph, blocks) in [(confined, most), (unconfined, most + 1)] {
        part.replay(&graph)?;
        assert_eq!(part.download(&arrived)?, [blocks as u32]);
    }
    Ok(())
}

fn a_conditional_runs_in_its_streams_partition() -> Outcome {
    let rig = Rig::new()?;
    let (part, plain, flag) =
        (rig.parts[0].stream()?, &rig.gpu.stream, rig.gpu.stream.upload(&[1])?);
    let mut seen = plain.zeros::<u32>(MOST_MULTIPROCESSORS)?;
    // SAFETY: there is a word for each multiprocessor.
    let mark = |part: &Stream| unsafe { part.launch(&rig.mark, everywhere(), (&mut seen,)) };
    let (graph, ()) = plain.capture(|_| part.run_if(&flag, mark))?;
    assert_eq!(rig.replayed(&graph, &seen)?, rig.multiprocessors_of(&part)?);
    for (outside, inside) in [(plain, &part), (&part, plain)] {
        let straddling =
            outside.capture(|outside| outside.run_if(&flag, |_| rig.mark(inside).map(drop)));
        refused(straddling, InvalidInput, &["body", "partition"]);
    }
    Ok(())
}

fn threads_split_capture_and_replay() -> Outcome {
    serve_from_threads(false)
}

fn threads_split_capture_and_replay_behind_gates() -> Outcome {
    serve_from_threads(true)
}

fn serve_from_threads(has_gates: bool) -> Outcome {
    let gpu = Gpu::new()?;
    let serve = |id: u32| -> Result<()> {
        for round in 0..20 {
            let parts = Partition::split(&gpu.device, &[1 + (id + round) as usize % 3 * 8])?;
            let (first, second) = (parts[0].stream()?, parts[1].stream()?);
            let mut data = first.upload(&[id; 100])?;
            let (graph, ()) = second.capture(|second| {
                gpu.stir(&first, data.view_mut(), round)?;
                gpu.stir(second, data.view_mut(), 1)
            })?;
            let gate = has_gates.then(|| second.gate()).transpose()?;
            second.replay(&graph)?;
            gpu.stir(&first, data.view_mut(), 2)?;
            drop(gate);
            assert_eq!(first.download(&data)?, [[round, 1, 2].into_iter().fold(id, stirred); 100]);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..8).map(|id| scope.spawn(move || serve(id))));
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?)
    })
}

/// Calls `make` behind a gate until it is refused, and returns what it has made.
fn until_refused<T>(
    gpu: &Gpu,
    least: usize,
    mut make: impl FnMut() -> Result<T>,
) -> Result<Vec<T>> {
    let gate = gpu.stream.gate()?;
    let made = Vec::from_iter((0..200).map_while(|_| make().ok()));
    refused(make(), WouldDeadlock, &["gate"]);
    gate.open();
    assert!(made.len() >= least, "only {} were made", made.len());
    gpu.stream.synchronize().map(|()| made)
}

fn streams_and_graphs_are_made_behind_a_gate_or_refused() -> Outcome {
    let Rig { gpu, parts, .. } = Rig::new()?;
    let (mut data, mut streams, mut graphs) = (gpu.stream.zeros::<u32>(1)?, Vec::new(), Vec::new());
    until_refused(&gpu, 0, || Partition::split(&gpu.device, &[17]))?;
    for _ in 0..3 {
        streams.extend(until_refused(&gpu, 16, || parts[0].stream())?);
        let stream = parts[1].stream()?;
        let mut capture = || stream.capture(|stream| gpu.stir(stream, data.view_mut(), 1));
        until_refused(&gpu, 0, &mut capture)?;
        for _ in 0..24 {
            graphs.push(capture()?);
        }
        drop((parts[0].stream()?, gpu.new_stream()?));
    }
    let gate = gpu.stream.gate()?;
    for _ in 0..100 {
        drop(Partition::split(&gpu.device, &[8, 3])?[2].stream()?);
    }
    gate.open();
    graphs
        .iter()
        .zip(streams.iter().cycle())
        .try_for_each(|((graph, ()), stream)| stream.replay(graph))?;
    assert_eq!(gpu.stream.download(&data)?, [graphs.iter().fold(0, |value, _| stirred(value, 1))]);
    Ok(())
}

fn a_full_queue_of_replays_across_parts_is_refused() -> Outcome {
    let Rig { gpu, parts, .. } = Rig::new()?;
    let (streams, mut data) =
        ([parts[0].stream()?, gpu.new_stream()?], gpu.stream.zeros::<u32>(1)?);
    let mut stirs =
        fill_queue(&streams[0], "launches", || gpu.stir(&streams[0], data.view_mut(), 1))?;
    for length in [1, 8] {
        let mut in_turn = streams.iter().cycle().take(length);
        let (graph, ()) = streams[0]
            .capture(|_| in_turn.try_for_each(|stream| gpu.stir(stream, data.view_mut(), 1)))?;
        for stream in &streams {
            stirs += length as u32 * fill_queue(stream, "replays", || stream.replay(&graph))?;
        }
    }
    assert_eq!(gpu.stream.download(&data)?, [(0..stirs).fold(0, |value, _| stirred(value, 1))]);
    Ok(())
}

fn a_closed_device_lets_its_partitions_go() -> Outcome {
    for _ in 0..2 {
        let stream = Partition::split(&Device::new(0)?, &[8])?[0].stream()?;
        assert_eq!(stream.download(&stream.upload(&[1, 2])?)?, [1, 2]);
        drop(stream);
        let (mut flags, mut is_active) = (0, 1);
        cuda_tests::raw_ok!(cuDevicePrimaryCtxGetState(0, &mut flags, &mut is_active));
        assert_eq!(is_active, 0);
    }
    Ok(())
}
