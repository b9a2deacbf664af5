//! Behind a gate, a call is queued or refused, and never blocks. One that does never returns, so the
//! time limit is these cases' check too.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;

use cuda_rt::{DeviceBuffer, ErrorKind, Gate, Graph, HostSignal, MemOp, Result, Stream};

use cuda_tests::rig::{A_WHILE, finish, rig};
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    let mut cases = cases![
        new_streams_are_made_or_refused,
        a_capture_is_refused_until_the_gate_opens,
        streams_that_come_and_go_are_never_refused,
        another_thread_makes_streams_and_loads_code_without_stalling_us,
        another_thread_fills_the_queue_without_stalling_us,
        another_thread_waits_for_the_device_while_we_capture,
        an_unstaged_download_races_gates,
        a_send_gate_takes_all_that_the_driver_does,
        no_drop_waits_behind_a_waiting_loan,
    ];
    cases.extend(ROUNDS.map(|(name, least, round)| {
        let case = move || fill_queue(least, round);
        Case::in_module(module_path!(), "a_full_queue_is_refused", case).variant(name)
    }));
    cases
}

/// What a round of work has to work with.
struct Scene {
    streams: [Stream; 2],
    kernels: Kernels,
    counter: DeviceBuffer<u32>,
    scratch: DeviceBuffer<u32>,
    signal: HostSignal<u32>,
    graph: Option<Graph>,
    gate: Option<Gate>,
}

impl Scene {
    fn launch(&mut self) -> Result<()> {
        self.kernels.stir(&self.streams[0], self.counter.view_mut(), 1)
    }

    fn fill(&mut self, len: usize) -> Result<()> {
        self.streams[0].fill(self.scratch.slice_mut(..len)?, 1)
    }

    fn callback(&mut self) -> Result<()> {
        self.streams[0].callback(|| ())
    }

    /// Replays a graph of `count` rounds, which it captures the first time, before the gate.
    fn replay(&mut self, count: usize, round: Round) -> Result<()> {
        let stream = self.streams[0].clone();
        match &self.graph {
            Some(graph) => stream.replay(graph),
            None => {
                self.gate = None;
                self.graph = Some(stream.capture(|_| (0..count).try_for_each(|_| round(self)))?.0);
                stream.synchronize()?;
                self.gate = Some(stream.gate()?);
                self.replay(count, round)
            }
        }
    }
}

type Round = fn(&mut Scene) -> Result<()>;

/// Each has the least number of rounds that must be queued, which is about what the driver takes.
const ROUNDS: [(&str, usize, Round); 13] = [
    ("launches", 1020, Scene::launch),
    ("fills", 1020, |scene| scene.fill(64)),
    ("uploads", 1020, |scene| scene.streams[0].upload_into(scene.scratch.slice_mut(..1)?, &[1])),
    ("signal_writes", 1020, |scene| scene.streams[0].mem_op(MemOp::write(&scene.signal, 1))),
    ("two_streams_in_turn", 1020, |scene| {
        scene.launch()?;
        scene.kernels.stir(&scene.streams[1], scene.counter.view_mut(), 1)
    }),
    ("launches_and_callbacks", 56, |scene| scene.launch().and_then(|()| scene.callback())),
    ("replays_and_callbacks", 28, |scene| {
        scene.replay(1, Scene::launch).and_then(|()| scene.callback())
    }),
    ("replays_of_1000_launches", 240, |scene| scene.replay(1000, Scene::launch)),
    ("replays_of_3000_launches", 240, |scene| scene.replay(3000, Scene::launch)),
    ("replays_of_10000_launches", 0, |scene| scene.replay(10_000, Scene::launch)),
    ("replays_of_small_fills", 51, |scene| {
        scene.replay(10, |scene| scene.fill(1024).and_then(|()| scene.launch()))
    }),
    ("replays_of_large_fills", 240, |scene| {
        scene.replay(10, |scene| scene.fill(2048).and_then(|()| scene.launch()))
    }),
    ("replays_of_signal_writes", 340, |scene| {
        scene.replay(1, |scene| {
            scene.launch()?;
            scene.streams[0].mem_op(MemOp::write(&scene.signal, 1))?;
            scene.launch()
        })
    }),
];

/// Repeats `call` until it is refused as a deadlock, and counts the times before.
fn count_until_refused(mut call: impl FnMut() -> Result<()>) -> usize {
    let (count, error) = (0..).find_map(|count| Some(count).zip(call().err())).expect("no end");
    assert_eq!(error.kind(), ErrorKind::WouldDeadlock, "{error}");
    count
}

fn fill_queue(least: usize, round: Round) -> Outcome {
    let (device, streams, kernels) = rig()?;
    let (counter, scratch) = (streams[0].zeros(1)?, streams[0].zeros(2048)?);
    let signal = HostSignal::new(&device, 0)?;
    let gate = Some(streams[0].gate()?);
    let mut scene = Scene { streams, kernels, counter, scratch, signal, graph: None, gate };
    let count = count_until_refused(|| round(&mut scene));
    assert!(count >= least, "only {count} rounds were queued");
    // The stand-in would take long to run it all.
    if cuda_tests::is_on_stand_in() && scene.graph.is_some() {
        std::process::exit(0);
    }
    scene.gate = None;
    round(&mut scene)?;
    Ok(device.synchronize()?)
}

fn new_streams_are_made_or_refused() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let mut streams = Vec::new();
    // The driver's table of streams grows at another point of each round.
    for priority in [0, -1, 0] {
        let gate = a.gate()?;
        let count = count_until_refused(|| {
            Stream::with_priority(&device, priority).map(|new| streams.push(new))
        });
        assert!(count >= 43, "only {count} streams were made");
        gate.open();
        a.synchronize()?;
        streams.push(Stream::new(&device)?);
    }
    for stream in streams.iter().step_by(10) {
        assert_eq!(stream.download(&stream.upload(&[7])?)?, [7]);
    }
    Ok(())
}

fn a_capture_is_refused_until_the_gate_opens() -> Outcome {
    let (_device, [held, free], kernels) = rig()?;
    let mut counter = free.zeros::<u32>(1)?;
    let mut add = |stream: &Stream| kernels.add(stream, counter.view_mut(), 1);
    let (mut graph, ()) = free.capture(&mut add)?;
    let gate = held.gate()?;
    let error = free.capture(&mut add).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldDeadlock, "{error}");
    let reshaped = graph.update(&free, |stream| add(stream).and_then(|()| add(stream)));
    assert_eq!(reshaped.unwrap_err().kind(), ErrorKind::WouldDeadlock);
    held.replay(&graph)?;
    gate.open();
    free.replay(&free.capture(&mut add)?.0)?;
    assert_eq!(free.download(&counter)?, [2]);
    Ok(())
}

fn streams_that_come_and_go_are_never_refused() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let _gate = a.gate()?;
    for _ in 0..200 {
        drop(Stream::new(&device)?);
    }
    Ok(())
}

/// In the driver, each of these would wait for the gate, and stall the launch that comes before its
/// opening.
fn another_thread_makes_streams_and_loads_code_without_stalling_us() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let gate = a.gate()?;
    thread::scope(|scope| {
        let streams =
            scope.spawn(|| (0..100).map(|_| Stream::new(&device)).collect::<Result<Vec<_>>>());
        let module = scope.spawn(|| kernels.reload());
        thread::sleep(A_WHILE * 6);
        kernels.dawdle(&a, 1)?;
        gate.open();
        assert_eq!(streams.join().expect("no panic")?.len(), 100);
        module.join().expect("no panic")?.dawdle(&a, 1)?;
        Ok(a.synchronize()?)
    })
}

fn another_thread_fills_the_queue_without_stalling_us() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let (gate, queued) = (a.gate()?, AtomicU32::new(0));
    thread::scope(|scope| {
        let filler = scope.spawn(|| {
            (0..1500)
                .try_for_each(|_| kernels.dawdle(&a, 1).map(|()| _ = queued.fetch_add(1, SeqCst)))
        });
        while queued.load(SeqCst) < 1020 {
            thread::yield_now();
        }
        thread::sleep(A_WHILE);
        assert_eq!(count_until_refused(|| kernels.dawdle(&a, 1)), 0);
        let end = a.record()?;
        gate.open();
        filler.join().expect("no panic")?;
        Ok(end.wait()?)
    })
}

fn another_thread_waits_for_the_device_while_we_capture() -> Outcome {
    let (device, [held, free], kernels) = rig()?;
    let mut counter = free.zeros(1)?;
    let gate = held.gate()?.into_send();
    let waiter = thread::spawn(move || device.synchronize());
    thread::sleep(A_WHILE);
    let (graph, ()) = free.capture(|free| kernels.add(free, counter.view_mut(), 1))?;
    free.replay(&graph)?;
    assert!(!waiter.is_finished());
    gate.open();
    waiter.join().expect("no panic")?;
    assert_eq!(free.download(&counter)?, [1]);
    Ok(())
}

fn an_unstaged_download_races_gates() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let mut staging = device.staging()?;
    staging.max_bytes = 0;
    device.set_staging(staging)?;
    let (source, mut other) = (a.upload(&[7u32; 1024])?, a.zeros::<u32>(1)?);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let downloader = scope.spawn(|| {
            let outcome = (0..200)
                .try_for_each(|_| a.download(&source).map(|got| assert_eq!(got, [7; 1024])));
            is_done.store(true, SeqCst);
            outcome
        });
        while !is_done.load(SeqCst) {
            let gate = a.gate()?;
            thread::sleep(std::time::Duration::from_micros(50));
            a.fill(&mut other, 1)?;
            gate.open();
        }
        Ok(downloader.join().expect("no panic")?)
    })
}

/// Nothing is refused behind these, so throttling must give way.
fn a_send_gate_takes_all_that_the_driver_does() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let gate = a.gate()?.into_send();
    (0..1000).try_for_each(|_| kernels.dawdle(&a, 1))?;
    gate.open();
    a.synchronize()?;

    let signal = HostSignal::new(&device, 0u32)?;
    a.mem_op(MemOp::wait(&signal, cuda_rt::Until::Equal(1)))?;
    (0..1000).try_for_each(|_| kernels.dawdle(&a, 1))?;
    signal.store(1);
    Ok(finish(&a)?)
}

fn no_drop_waits_behind_a_waiting_loan() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let (unused, peer) = (kernels.reload()?, HostSignal::new(&device, 0u32)?);
    let wait = |a: &Stream| {
        a.lend_waiting([], |raw, []| cuda_tests::raw::wait_value(raw, peer.as_raw(), 1))
    };
    let (graph, _) = a.capture(wait)?;
    wait(&a)?.result()?;
    drop(kernels);
    assert!(!a.is_idle()?);
    peer.store(1);
    a.synchronize()?;

    peer.store(0);
    a.replay(&graph)?;
    drop(unused);
    assert!(!a.is_idle()?);
    peer.store(1);
    Ok(a.synchronize()?)
}
