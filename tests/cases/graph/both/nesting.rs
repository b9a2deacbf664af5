//! Graphs that the driver ties to each other, used and destroyed from several threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use cuda_rt::{Result, Stream};
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    cases![
        threads_nest_and_replay_one_graph.waits_often(),
        graphs_are_dropped_while_other_threads_clean_up.waits_often(),
    ]
}

/// Each thread's outer graphs are destroyed while the other threads copy the inner one. A race there
/// crashes a real driver about once in 2,000 rounds.
fn threads_nest_and_replay_one_graph() -> Outcome {
    let rounds = if cuda_tests::is_on_stand_in() { 20 } else { 1000 };
    let (device, [first, _], kernels) = rig()?;
    let mut sums = first.zeros::<u32>(4)?;
    let calls = Arc::new(AtomicU32::new(0));
    let counted = calls.clone();
    let (inner, ()) = first.capture(|stream| {
        kernels.add(stream, sums.view_mut(), 1)?;
        stream.repeatable_callback(move || _ = counted.fetch_add(1, SeqCst))
    })?;
    let serve = || -> Result<()> {
        let stream = Stream::new(&device)?;
        for _ in 0..rounds {
            let (outer, ()) = stream.capture(|stream| {
                stream.replay(&inner)?;
                stream.replay(&inner)
            })?;
            stream.upload_graph(&inner)?;
            stream.replay(&outer)?;
            stream.replay(&inner)?;
        }
        stream.synchronize()
    };
    std::thread::scope(|scope| {
        let threads = [(); 6].map(|()| scope.spawn(serve));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    let replays = 6 * 3 * rounds;
    assert_eq!(first.download(&sums)?, [replays; 4]);
    assert_eq!(calls.load(SeqCst), replays);
    Ok(())
}

/// A graph that is dropped during its replay leaves its executable to whichever thread waits next.
/// The driver crashes if that thread destroys it while the owner destroys the source.
fn graphs_are_dropped_while_other_threads_clean_up() -> Outcome {
    let rounds = if cuda_tests::is_on_stand_in() { 50 } else { 5000 };
    let (device, [stream, _], kernels) = rig()?;
    let mut sums = stream.zeros::<u32>(4)?;
    let is_done = AtomicBool::new(false);
    let clean_up = || -> Result<()> {
        let other = Stream::new(&device)?;
        while !is_done.load(SeqCst) {
            stream.is_idle()?;
            other.synchronize()?;
            std::thread::yield_now();
        }
        Ok(())
    };
    let mut replay_and_drop = || -> Result<()> {
        let capturing = Stream::new(&device)?;
        for _ in 0..rounds {
            let (graph, ()) =
                capturing.capture(|stream| kernels.add(stream, sums.view_mut(), 1))?;
            stream.replay(&graph)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let cleaners = [(); 3].map(|()| scope.spawn(clean_up));
        let outcome = replay_and_drop();
        is_done.store(true, SeqCst);
        cleaners.into_iter().try_for_each(|thread| thread.join().expect("no panic")).and(outcome)
    })?;
    assert_eq!(stream.download(&sums)?, [rounds; 4]);
    Ok(())
}
