//! Work that passes between streams, and programs with very many streams.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cuda_rt::sys::driver as sys;
use cuda_rt::{DeviceBuffer, LaunchConfig, Stream, View, ViewMut};

use crate::All;
use crate::common::{BURST, Bench};
use crate::libraries::{Library, Ours, THREADS, ok};
use crate::measure::{Contender, compare, time};

const MIB: usize = 1 << 20;

pub fn run(all: &All) {
    false_waits(&all.ours);
    in_turn(all);
    for microseconds in [0, 50] {
        disjoint_slices(&all.ours, microseconds);
    }
    kept_results(&all.ours);
    live_streams(all);
}

fn axpy(ours: &Ours, stream: &Stream, c: ViewMut<'_, f32>, a: View<'_, f32>) {
    // SAFETY: each view has an element for each thread.
    unsafe { stream.launch(&ours.axpy, LaunchConfig::new(1, THREADS), (c, a, a, 2.0f32)) }.unwrap();
}

/// How long a small launch takes to end on a stream that needs nothing of the other's 200 ms.
fn false_waits(ours: &Ours) {
    let (a, b) = (ours.stream(), ours.stream());
    let until_idle = |stream: &Stream, work: &mut dyn FnMut()| {
        let start = Instant::now();
        work();
        stream.synchronize().unwrap();
        let seconds = start.elapsed().as_secs_f64();
        ours.device.synchronize().unwrap();
        seconds
    };
    let scene = |drops: bool| {
        let weights = a.upload(&[1.0f32; THREADS]).unwrap();
        let (mut on_a, mut on_b) = (ours.alloc(&a, THREADS), ours.alloc(&b, THREADS));
        a.synchronize().unwrap();
        if drops {
            axpy(ours, &b, on_b.view_mut(), weights.view());
            ours.spin(&b, Duration::from_millis(200));
            let mut weights = Some(weights);
            until_idle(&a, &mut || {
                weights = None;
                a.fill(&mut on_a, 0.0).unwrap();
            })
        } else {
            ours.spin(&a, Duration::from_millis(200));
            until_idle(&b, &mut || axpy(ours, &b, on_b.view_mut(), weights.view()))
        }
    };
    compare(
        "read beside 200 ms on the uploading stream",
        5,
        None,
        vec![("cuda-rt", Box::new(|| scene(false)))],
    );
    compare(
        "drop beside 200 ms on the reading stream",
        5,
        None,
        vec![("cuda-rt", Box::new(|| scene(true)))],
    );
}

fn in_turn(all: &All) {
    let raw_streams = [all.raw.stream(), all.raw.stream()];
    let (mut raw, mut event) = (Bench::<_, 3>::new(&all.raw, THREADS), null_mut());
    // SAFETY: `event` is writable.
    ok(unsafe {
        sys::cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING.0 as _)
    });
    let streams = [all.ours.stream(), all.ours.stream()];
    let mut ours = Bench::<_, 3>::new(&all.ours, THREADS);
    let round = |launch: &mut dyn FnMut(usize)| {
        let mut turns = (0..2).cycle();
        let seconds = time(BURST, || launch(turns.next().unwrap()));
        all.ours.device.synchronize().unwrap();
        seconds
    };
    let mut raw_launch = |turn: usize| {
        let (_, [c, a, b]) = raw.parts();
        // SAFETY: the event and both streams are alive.
        unsafe {
            ok(sys::cuEventRecord(event, raw_streams[1 - turn].get()));
            ok(sys::cuStreamWaitEvent(raw_streams[turn].get(), event, 0));
        }
        all.raw.launch(&raw_streams[turn], c, a, b);
    };
    let mut our_launch = |turn: usize| {
        let (_, [c, a, b]) = ours.parts();
        all.ours.launch(&streams[turn], c, a, b);
    };
    let contenders: Vec<Contender<'_>> = vec![
        ("raw", Box::new(|| round(&mut raw_launch))),
        ("cuda-rt", Box::new(|| round(&mut our_launch))),
    ];
    compare("a buffer written on two streams in turn", 201, None, contenders);
    // SAFETY: it is ours, and idle.
    ok(unsafe { sys::cuEventDestroy_v2(event) });
}

/// Each stream keeps writing its own part, with a kernel that takes so long.
fn disjoint_slices(ours: &Ours, microseconds: u64) {
    let streams = [(); 4].map(|()| ours.stream());
    let mut four = streams.each_ref().map(|stream| stream.zeros::<f32>(THREADS).unwrap());
    let mut one = streams[0].zeros::<f32>(4 * THREADS).unwrap();
    let round = |launch: &mut dyn FnMut(usize)| {
        time(1, || {
            (0..BURST).for_each(|at| launch(at % 4));
            streams.iter().for_each(|stream| stream.synchronize().unwrap());
        }) / BURST as f64
    };
    let write = |at: usize, part: ViewMut<'_, f32>| {
        // SAFETY: the kernel writes one element.
        unsafe {
            streams[at].launch(
                &ours.slow_write,
                LaunchConfig::new(1, 1),
                (part, microseconds * 1000),
            )
        }
        .unwrap();
    };
    let contenders: Vec<Contender<'_>> = vec![
        ("four buffers", Box::new(|| round(&mut |at| write(at, four[at].view_mut())))),
        (
            "slices of one",
            Box::new(|| {
                round(&mut |at| write(at, one.slice_mut(at * THREADS..(at + 1) * THREADS).unwrap()))
            }),
        ),
    ];
    compare(&format!("four streams, {microseconds} us kernels"), 101, None, contenders);
}

/// Each request has a stream of its own and a temporary of 3 MiB, and only its result is kept.
fn kept_results(ours: &Ours) {
    let free = || ours.device.memory().unwrap().free;
    ours.device.pool().trim().unwrap();
    let before = free();
    let request = |_| {
        let stream = ours.stream();
        let (temporary, mut result) =
            (stream.zeros::<f32>(3 * MIB / 4).unwrap(), ours.alloc(&stream, 256));
        axpy(ours, &stream, result.view_mut(), temporary.view());
        drop(temporary);
        stream.synchronize().unwrap();
        result
    };
    let _results: Vec<DeviceBuffer<f32>> = (0..4000).map(request).collect();
    println!(
        "4000 results of 1 KiB from dropped streams | device {} MiB",
        before.saturating_sub(free()) / MIB
    );
}

/// All streams read the same weights, and the launches are on the newest.
fn live_streams(all: &All) {
    fn launch<'a, L: Library>(library: &'a L, weights: &'a L::Buffer) -> Contender<'a> {
        let mut bench = Bench::<L, 1>::new(library, THREADS);
        let round = move || {
            let (stream, [c]) = bench.parts();
            let seconds = time(BURST, || library.launch(stream, c, weights, weights));
            library.synchronize(stream);
            seconds
        };
        (L::NAME, Box::new(round))
    }
    let (raw, ours) =
        (Bench::<_, 1>::new(&all.raw, THREADS), Bench::<_, 1>::new(&all.ours, THREADS));
    let reader = |_| {
        let stream = all.ours.stream();
        axpy(
            &all.ours,
            &stream,
            all.ours.alloc(&stream, THREADS).view_mut(),
            ours.buffers[0].view(),
        );
        stream
    };
    let _streams: Vec<_> = (0..4000).map(reader).collect();
    all.ours.device.synchronize().unwrap();
    let contenders = vec![launch(&all.raw, &raw.buffers[0]), launch(&all.ours, &ours.buffers[0])];
    compare("4000 live streams: launch with shared weights", 301, None, contenders);
}
