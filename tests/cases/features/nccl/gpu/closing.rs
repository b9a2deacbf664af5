//! NCCL cannot close a communicator while a graph uses it, so each must be destroyed first.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cuda_rt::nccl::{Communicator, Op};
use cuda_rt::{ErrorKind, Graph, Result, Stream};
use cuda_sys::nccl::ncclResult_t;
use cuda_tests::{Case, Outcome, cases};

use super::{Rank, patience};
use crate::support::{Gpu, refused};

/// On a busy machine, closing can outlast the 2 s that a drop waits.
pub fn cases() -> Vec<Case> {
    cases![
        a_communicator_closes_with_its_last_graph.alone(),
        a_communicator_closes_after_a_pending_replay.alone(),
        a_communicator_closes_with_a_graph_that_nested_its_own.alone(),
        a_communicator_closes_with_an_update_that_leaves_it_out.alone(),
        a_communicator_closes_after_a_graph_whose_release_was_put_off.alone(),
        an_abort_frees_nothing_behind_a_gate.alone(),
    ]
}

/// One rank's collectives are plain copies. Only a send ties the graph to the communicator.
fn send_to_itself(world: &Communicator, stream: &Stream) -> Result<()> {
    let (input, mut out) = (stream.zeros::<f32>(8)?, stream.alloc::<f32>(8)?);
    world.run(stream, [Op::send(&input, 0), Op::receive(&mut out, 0)])
}

/// A communicator of one rank, and a graph that has `more` after a send, and has run.
fn open(
    more: impl FnOnce(&Stream) -> Result<()>,
) -> Result<(Rank, Graph), Box<dyn std::error::Error>> {
    let (rank, _none) = Rank::join(1)?;
    let Rank { world, stream } = &rank;
    let (graph, ()) = stream.capture(|stream| {
        send_to_itself(world, stream)?;
        more(stream)
    })?;
    stream.replay(&graph)?;
    stream.synchronize()?;
    Ok((rank, graph))
}

/// The folder in `/proc` of the newest thread that has a watchdog's name.
fn newest_watchdog() -> Option<PathBuf> {
    let tasks = std::fs::read_dir("/proc/self/task").ok()?.flatten().map(|task| task.path());
    let name = |task: &Path| std::fs::read_to_string(task.join("comm")).ok();
    tasks.filter(|task| name(task).as_deref() == Some("cuda-rt-nccl\n")).last()
}

/// Waits for every communicator to have closed, which may go on after its drop.
pub fn await_closing() {
    let start = Instant::now();
    while newest_watchdog().is_some() {
        assert!(start.elapsed() < patience(), "a communicator is still open");
        std::thread::sleep(Duration::from_millis(10));
    }
    println!("closing went on for {:?}", start.elapsed());
}

fn assert_closes(close: impl FnOnce() -> Result<()>) -> Outcome {
    // Only this thread counts, since any that it starts inherit its name.
    let (watchdog, start) = (newest_watchdog().expect("it is open"), Instant::now());
    close()?;
    let took = start.elapsed();
    println!("closing took {took:?}");
    // The thread has been joined, and needs a moment to leave the list.
    std::thread::sleep(Duration::from_millis(100));
    assert!(!watchdog.exists(), "it is still open after {took:?}");
    Ok(())
}

fn a_communicator_closes_with_its_last_graph() -> Outcome {
    // The order in which a graph lets go of its resources may depend on their addresses.
    for _ in 0..4 {
        let (Rank { world, stream: _keeps_the_device }, graph) = open(|_| Ok(()))?;
        assert_closes(|| {
            drop((world, graph));
            Ok(())
        })?;
    }
    Ok(())
}

fn a_communicator_closes_after_a_pending_replay() -> Outcome {
    let (Rank { world, stream }, graph) = open(|_| Ok(()))?;
    let gate = stream.gate()?;
    stream.replay(&graph)?;
    drop((world, graph));
    assert_closes(|| {
        gate.open();
        stream.synchronize()
    })
}

fn a_communicator_closes_with_a_graph_that_nested_its_own() -> Outcome {
    for _ in 0..4 {
        let (Rank { world, stream }, inner) = open(|_| Ok(()))?;
        let (outer, ()) = stream.capture(|stream| stream.replay(&inner))?;
        drop((world, inner));
        stream.replay(&outer)?;
        stream.synchronize()?;
        assert_closes(|| {
            drop(outer);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_communicator_closes_with_an_update_that_leaves_it_out() -> Outcome {
    let (next, _none) = Rank::join(1)?;
    let (Rank { world, stream }, mut graph) = open(|_| Ok(()))?;
    drop(world);
    assert_closes(|| {
        let (how, ()) = graph.update(&stream, |stream| send_to_itself(&next.world, stream))?;
        println!("{how:?}");
        Ok(())
    })
}

/// Destroying a graph that has a conditional node waits for the device, and so not behind a gate.
fn a_communicator_closes_after_a_graph_whose_release_was_put_off() -> Outcome {
    let (Rank { world, stream }, graph) = open(|stream| {
        let (flag, mut data) = (stream.zeros::<u32>(1)?, stream.alloc::<u32>(1)?);
        stream.run_if(&flag, |stream| stream.fill(&mut data, 1))
    })?;
    let gate = stream.gate()?;
    drop(graph);
    gate.open();
    // A wait of ours would destroy the graph.
    std::thread::sleep(Duration::from_millis(200));
    assert_closes(|| {
        drop(world);
        Ok(())
    })
}

/// The abort waits for the graph, and then frees memory. Behind the gate that would stall launches.
fn an_abort_frees_nothing_behind_a_gate() -> Outcome {
    let gpu = Gpu::new()?;
    let (Rank { world, stream }, graph) = open(|stream| gpu.spin(stream, Duration::ZERO))?;
    let failure = world.lend(&stream, [], |_, _, []| ncclResult_t::ncclInternalError);
    refused(failure, ErrorKind::Other, &["ncclInternalError"]);
    let gate = stream.gate()?;
    drop((world, graph));
    for _ in 0..100 {
        gpu.spin(&gpu.stream, Duration::ZERO)?;
        std::thread::sleep(Duration::from_millis(30));
    }
    assert_closes(|| {
        gate.open();
        gpu.stream.synchronize()?;
        stream.synchronize()
    })
}
