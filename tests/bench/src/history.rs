//! Costs that must not grow with what a program has done before, or with what else it runs.

use std::time::{Duration, Instant};

use cuda_rt::nccl::{Communicator, UniqueId};
use cuda_rt::sys::driver::cuGraphLaunch;
use cuda_rt::{DeviceBuffer, Graph, LaunchConfig, Stream, ViewMut};

use crate::All;
use crate::common::{BURST, launch};
use crate::libraries::{Library, Ours, ok};
use crate::measure::{Contender, compare, time};

/// The elements in a row of a cache.
const ROW: usize = 16;

pub fn run(all: &All) {
    let ours = &all.ours;
    let rows = vec![
        append_on_adopted_stream(ours, "row 500", 500),
        append_on_adopted_stream(ours, "row 50,000", 50_000),
    ];
    compare("launch on an adopted stream", 11, None, rows);

    let slices = vec![write_slices(ours, "1 stream", 1), write_slices(ours, "160 streams", 160)];
    compare("launch with 40,000 slices", 3, None, slices);

    for count in [60, 600] {
        let ways = ["raw", "cuda-rt"].map(|way| replay_in_turn(ours, way, count));
        compare(&format!("replay {count} graphs over the same 100 buffers"), 11, None, ways.into());
    }

    let changes = ["update", "set_launch", AFTER_UPDATE].map(|way| change_launches(ours, way));
    compare("move 3,000 launches to other buffers", 5, None, changes.into());

    crate::stalls::run(ours);

    let id = UniqueId::new().unwrap();
    let _open = Communicator::new(&ours.device, id, 0, 1, Duration::from_secs(60)).unwrap();
    compare("launch while a communicator is open", 101, None, vec![launch(&all.raw), launch(ours)]);
}

/// Queues a kernel that adds 1 to the first element.
fn touch(ours: &Ours, stream: &Stream, out: ViewMut<'_, f32>) -> cuda_rt::Result<()> {
    // SAFETY: the kernel writes one element, and every view here has one.
    unsafe { stream.launch(&ours.slow_write, LaunchConfig::new(1, 1), (out, 0_u64)) }
}

fn touch_each(ours: &Ours, stream: &Stream, all: &mut [DeviceBuffer<f32>]) -> cuda_rt::Result<()> {
    all.iter_mut().try_for_each(|buffer| touch(ours, stream, buffer.view_mut()))
}

fn small_buffers(stream: &Stream, count: usize) -> Vec<DeviceBuffer<f32>> {
    Vec::from_iter((0..count).map(|_| stream.zeros(1).unwrap()))
}

/// Each round takes a new cache, fills it up to `first_row`, and times the next rows.
fn append_on_adopted_stream<'a>(
    ours: &'a Ours,
    name: &'static str,
    first_row: usize,
) -> Contender<'a> {
    let owner = ours.stream();
    // SAFETY: the owner keeps the stream alive, and nothing else uses it.
    let stream = unsafe { Stream::from_raw(&ours.device, owner.as_raw(), owner) }.unwrap();
    let round = move || {
        let mut cache = stream.zeros((first_row + BURST) * ROW).unwrap();
        let mut start = 0;
        let mut append = || {
            touch(ours, &stream, cache.slice_mut(start..start + ROW).unwrap()).unwrap();
            start += ROW;
        };
        time(first_row, &mut append);
        stream.synchronize().unwrap();
        time(BURST, append)
    };
    (name, Box::new(round))
}

fn write_slices<'a>(ours: &'a Ours, name: &'static str, streams: usize) -> Contender<'a> {
    const ROWS: usize = 40_000;
    let streams = Vec::from_iter((0..streams).map(|_| ours.stream()));
    let round = move || {
        let mut cache = streams[0].zeros(ROWS * ROW).unwrap();
        ours.device.synchronize().unwrap();
        let mut row = 0;
        time(ROWS, || {
            let slice = cache.slice_mut(row * ROW..(row + 1) * ROW).unwrap();
            touch(ours, &streams[row % streams.len()], slice).unwrap();
            row += 1;
        })
    };
    (name, Box::new(round))
}

/// `way` is "raw" or "cuda-rt".
fn replay_in_turn<'a>(ours: &'a Ours, way: &'static str, count: usize) -> Contender<'a> {
    let stream = ours.stream();
    let mut buffers = small_buffers(&stream, 100);
    let capture = |_| stream.capture(|stream| touch_each(ours, stream, &mut buffers)).unwrap().0;
    let graphs = Vec::from_iter((0..count).map(capture));
    let round = move || {
        let mut seconds = 0.0;
        for burst in graphs.chunks(20) {
            seconds += if way == "raw" {
                let executables = Vec::from_iter(burst.iter().map(Graph::as_raw));
                let raw_stream = stream.as_raw();
                // SAFETY: the graphs keep their buffers, and only this stream uses those.
                let launch = |&executable| ok(unsafe { cuGraphLaunch(executable, raw_stream) });
                time(1, || executables.iter().for_each(launch))
            } else {
                time(1, || burst.iter().for_each(|graph| stream.replay(graph).unwrap()))
            };
            stream.synchronize().unwrap();
        }
        seconds / count as f64
    };
    (way, Box::new(round))
}

const AFTER_UPDATE: &str = "set_launch after an update";

/// `way` is "update", "set_launch" or [`AFTER_UPDATE`]. The time includes the next replay's call.
fn change_launches<'a>(ours: &'a Ours, way: &'static str) -> Contender<'a> {
    let stream = ours.stream();
    let mut sets = [(); 2].map(|()| small_buffers(&stream, 3000));
    let (mut graph, ()) = stream.capture(|stream| touch_each(ours, stream, &mut sets[0])).unwrap();
    let round = move || {
        if way == AFTER_UPDATE {
            graph.update(&stream, |stream| touch_each(ours, stream, &mut sets[0])).unwrap();
        }
        sets.swap(0, 1);
        let start = Instant::now();
        if way == "update" {
            graph.update(&stream, |stream| touch_each(ours, stream, &mut sets[0])).unwrap();
        } else {
            set_each_launch(&mut graph, &mut sets[0]);
        }
        stream.replay(&graph).unwrap();
        let seconds = start.elapsed().as_secs_f64();
        stream.synchronize().unwrap();
        seconds
    };
    (way, Box::new(round))
}

fn set_each_launch(graph: &mut Graph, buffers: &mut [DeviceBuffer<f32>]) {
    for (index, buffer) in buffers.iter_mut().enumerate() {
        // SAFETY: as in `touch`, and the graph has one branch.
        unsafe { graph.set_launch(index, LaunchConfig::new(1, 1), (buffer, 0_u64)) }.unwrap();
    }
}
