//! Behind a gate, a call is queued or refused, and never blocks. One that does never returns, so the
//! time limit is these cases' check too.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use cuda_rt::{ErrorKind, HostSignal, MemOp, Result, Stream};
use cuda_tests::rig::{A_WHILE, GATE_PATIENCE, ROOM, creations_wait, finish, rig};
use cuda_tests::{Case, Outcome, cases};

/// More launches than `cuda-rt` lets the host run ahead by, and fewer than a driver's queue takes.
const BACKLOG: usize = 700;

pub fn cases() -> Vec<Case> {
    let own_gates: Vec<Case> = cases![
        a_capture_is_refused_until_the_gate_opens,
        streams_that_come_and_go_are_never_refused
    ];
    let others = cases![
        another_thread_makes_streams_and_loads_code_without_stalling_us,
        another_thread_fills_the_queue_without_stalling_us,
        another_thread_waits_for_the_device_while_we_capture,
        an_unstaged_download_races_gates,
        throttling_gives_way_behind_a_send_gate_and_a_signal_wait,
        no_drop_waits_behind_a_waiting_loan,
    ];
    own_gates.into_iter().map(creations_wait).chain(others).collect()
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

/// In the driver, each of these could wait for the gate, and stall the launch that comes before its
/// opening.
fn another_thread_makes_streams_and_loads_code_without_stalling_us() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let gate = a.gate()?;
    let start = Instant::now();
    thread::scope(|scope| {
        let streams =
            scope.spawn(|| (0..40).map(|_| Stream::new(&device)).collect::<Result<Vec<_>>>());
        let module = scope.spawn(|| kernels.reload());
        thread::sleep(A_WHILE * 6);
        assert!(!streams.is_finished() || start.elapsed() >= GATE_PATIENCE);
        assert!(!module.is_finished());
        kernels.dawdle(&a, 1)?;
        gate.open();
        assert_eq!(streams.join().expect("no panic")?.len(), 40);
        module.join().expect("no panic")?.dawdle(&a, 1)?;
        Ok(a.synchronize()?)
    })
}

fn another_thread_fills_the_queue_without_stalling_us() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let (gate, queued) = (a.gate()?, AtomicUsize::new(0));
    thread::scope(|scope| {
        let filler = scope.spawn(|| {
            (0..1500)
                .try_for_each(|_| kernels.dawdle(&a, 1).map(|()| _ = queued.fetch_add(1, SeqCst)))
        });
        while queued.load(SeqCst) <= ROOM {
            thread::yield_now();
        }
        thread::sleep(A_WHILE);
        assert_eq!(kernels.dawdle(&a, 1).unwrap_err().kind(), ErrorKind::WouldDeadlock);
        assert!(queued.load(SeqCst) < BACKLOG, "the filler should wait outside the driver");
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
fn throttling_gives_way_behind_a_send_gate_and_a_signal_wait() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let gate = a.gate()?.into_send();
    (0..BACKLOG).try_for_each(|_| kernels.dawdle(&a, 1))?;
    gate.open();
    a.synchronize()?;

    let signal = HostSignal::new(&device, 0u32)?;
    a.mem_op(MemOp::wait(&signal, cuda_rt::Until::Equal(1)))?;
    (0..BACKLOG).try_for_each(|_| kernels.dawdle(&a, 1))?;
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
