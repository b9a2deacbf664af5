//! Peers that are killed, late or absent.

use std::time::{Duration, Instant};

use cuda_rt::ErrorKind::PeerLost;
use cuda_rt::nccl::{Communicator, Op, Reduce, UniqueId};
use cuda_rt::partition::Partition;
use cuda_rt::{Error, ManagedBuffer, PinnedBuffer, Result, Stream};
use cuda_sys::driver::{cuMemHostRegister_v2, cuMemHostUnregister};
use cuda_tests::{Case, Outcome, block_on, case, cases};

use super::{Rank, await_release, blocking, meet, patience};
use crate::support::{Gpu, load, refused};

const TIMEOUT: Duration = Duration::from_secs(2);
/// What the docs add to the time limit, and as much again for a busy machine.
const SLACK: Duration = Duration::from_secs(4);

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        set_up_with_an_absent_peer_ends_in_time,
        connecting_to_an_idle_peer_ends_in_time,
        a_late_peer_fails_every_wait_until_the_drop,
        no_drop_blocks_behind_a_pending_collective,
        a_foreign_free_does_not_keep_the_abort_away,
        a_lost_sum_is_refused_whoever_waits_first,
        lost_data_does_not_reach_the_peers_of_another_communicator,
        own_work_before_a_collective_is_not_a_late_peer,
    ];
    cases.push(blocking(case!(a_late_peer_fails_every_wait_until_the_drop)));
    for (ranks, is_replayed) in [(2, true), (4, false)] {
        let case = move || survive_a_kill(ranks, is_replayed);
        cases
            .push(Case::in_module(module_path!(), "a_killed_peer_ends_a_run", case).variant(ranks));
    }
    cases.into_iter().map(Case::unsanitized).collect()
}

#[track_caller]
fn assert_lost<T>(work: impl FnOnce() -> Result<T, Error>) {
    let start = Instant::now();
    let error = refused(work(), PeerLost, &[]);
    println!("after {:?}: {error}", start.elapsed());
    assert!(start.elapsed() < TIMEOUT + SLACK);
}

/// The device works, and can have another communicator.
fn assert_recovered(stream: &Stream) -> Result<()> {
    meet(&Communicator::new(stream.device(), UniqueId::new()?, 0, 1, patience())?, stream)
}

fn set_up_with_an_absent_peer_ends_in_time() -> Outcome {
    let stream = crate::checks::stream()?;
    let alone = |on: &Stream| Communicator::new(on.device(), UniqueId::new()?, 0, 1, patience());
    meet(&stream.capture(alone)?.1, &Partition::split(stream.device(), &[8])?[0].stream()?)?;
    assert_lost(|| Communicator::new(stream.device(), UniqueId::new()?, 0, 2, TIMEOUT));
    Ok(assert_recovered(&stream)?)
}

fn connecting_to_an_idle_peer_ends_in_time() -> Outcome {
    let (Rank { world, stream }, peers) = Rank::join(2)?;
    if world.rank() > 0 {
        await_release();
        return Ok(());
    }
    world.set_timeout(TIMEOUT);
    assert_lost(|| meet(&world, &stream));
    drop(world);
    assert_recovered(&stream)?;
    peers.finish()
}

fn a_late_peer_fails_every_wait_until_the_drop() -> Outcome {
    let (Rank { world, stream }, peers) = Rank::join(2)?;
    let (mut data, other) = (stream.zeros::<f32>(4)?, Stream::new(stream.device())?);
    let mut managed = ManagedBuffer::<f32>::zeros(stream.device(), 4)?;
    let sum = Op::all_reduce_in_place(&mut data, Reduce::Sum);
    let (graph, ()) = stream.capture(|stream| world.run(stream, [sum]))?;
    meet(&world, &stream)?;
    if world.rank() > 0 {
        await_release();
        return Ok(());
    }
    world.set_timeout(TIMEOUT);
    let (span, ()) = stream.track(|stream| stream.replay(&graph))?;
    other.copy(&mut managed, &data)?;
    let (event, pinned) = (other.record()?, PinnedBuffer::zeros(stream.device(), 4)?);
    let transfer = other.download_async(pinned, &data)?;
    assert_lost(|| block_on(event.clone().into_future()));
    assert_lost(|| event.wait());
    assert_lost(|| span.wait());
    assert_lost(|| Ok(transfer.wait()?));
    assert_lost(|| other.download(&data));
    assert_lost(|| managed.map());
    assert_lost(|| stream.synchronize());
    assert_lost(|| stream.is_idle());
    assert_lost(|| stream.device().synchronize());
    assert_lost(|| meet(&world, &stream));

    drop(world);
    assert_lost(|| stream.replay(&graph));
    assert_lost(|| other.download(&data));
    assert_lost(|| managed.map());
    stream.synchronize()?;
    assert_eq!(other.download(&other.upload(&[7])?)?, [7]);
    drop(graph);
    assert_recovered(&stream)?;
    peers.finish()
}

/// The communicator is dropped before it fails, and other threads wait all the while.
fn a_lost_sum_is_refused_whoever_waits_first() -> Outcome {
    let (Rank { world, stream }, peers) = Rank::join(2)?;
    let gpu = Gpu::new()?;
    let unrelated = gpu.stream.upload(&[7_u8])?;
    let (mut sum, mut computed) = (stream.upload(&[1_u32])?, stream.zeros::<u32>(1)?);
    gpu.stir(&stream, computed.view_mut(), 1)?;
    meet(&world, &stream)?;
    if world.rank() > 0 {
        await_release();
        return Ok(());
    }
    world.set_timeout(TIMEOUT);
    world.run(&stream, [Op::all_reduce_in_place(&mut sum, Reduce::Sum)])?;
    stream.copy(&mut computed, &sum)?;
    gpu.stir(&stream, computed.view_mut(), 1)?;
    drop(world);
    std::thread::scope(|scope| {
        let first = scope.spawn(|| assert_lost(|| stream.synchronize()));
        while !first.is_finished() {
            assert_eq!(gpu.stream.download(&unrelated)?, [7]);
        }
        gpu.stream.synchronize()
    })?;
    assert_lost(|| stream.synchronize());
    for buffer in [&sum, &computed, &sum] {
        assert_lost(|| gpu.stream.download(buffer));
    }
    stream.fill(&mut sum, 5)?;
    assert_eq!(stream.download(&sum)?, [5]);
    assert_recovered(&stream)?;
    peers.finish()
}

/// Rank 1 stays away from a sum, and then waits for rank 0 to send the result.
fn lost_data_does_not_reach_the_peers_of_another_communicator() -> Outcome {
    let (Rank { world, stream }, mut peers) = Rank::join(2)?;
    let second = world.split(Some(0), 0)?.expect("it has a color");
    let mut data = stream.upload(&[1_u32])?;
    meet(&world, &stream)?;
    second.run(&stream, [Op::broadcast_in_place(&mut data, 0)])?;
    stream.synchronize()?;
    if world.rank() == 0 {
        world.set_timeout(TIMEOUT);
        world.run(&stream, [Op::all_reduce_in_place(&mut data, Reduce::Sum)])?;
    } else {
        second.set_timeout(2 * TIMEOUT);
    }
    second.run(&stream, [Op::broadcast_in_place(&mut data, 0)])?;
    refused(stream.download(&data), PeerLost, &[]);
    peers.release();
    peers.finish()
}

/// The rank computes for longer than the limit: before a first operation, a later one, and in a graph.
fn own_work_before_a_collective_is_not_a_late_peer() -> Outcome {
    let (Rank { world, stream }, _none) = Rank::join(1)?;
    let gpu = Gpu::new()?;
    let (input, mut out) = (stream.upload(&[3_u32])?, stream.alloc::<u32>(1)?);
    let mut step = |stream: &Stream| {
        gpu.spin(stream, TIMEOUT + TIMEOUT / 2)?;
        world.run(stream, [Op::send(&input, 0), Op::receive(&mut out, 0)])
    };
    world.set_timeout(TIMEOUT);
    step(&stream)?;
    step(&stream)?;
    let (graph, ()) = stream.capture(step)?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&out)?, [3]);
    Ok(())
}

fn no_drop_blocks_behind_a_pending_collective() -> Outcome {
    let (Rank { world, stream }, mut peers) = Rank::join(2)?;
    let device = stream.device();
    let bystanders = (
        load(device, "__global__ void nothing() {}")?,
        ManagedBuffer::<u8>::zeros(device, 1)?,
        PinnedBuffer::<u8>::zeros(device, 257 << 20)?,
        cuda_rt::curand::Generator::new(device, 1)?,
        Communicator::new(device, UniqueId::new()?, 0, 1, patience())?,
    );
    meet(&world, &stream)?;
    let (input, mut sum, mut never) = (stream.upload(&[3])?, stream.alloc(1)?, stream.alloc(1)?);
    let (is_first, lonely) = (world.rank() == 0, Stream::new(device)?);
    if !is_first {
        await_release();
    }
    world.run(&stream, [Op::all_reduce(&mut sum, &input, Reduce::Sum)])?;
    let done = stream.record()?;
    // The peer is released only after these, so a drop that blocked would fail the collective.
    drop(bystanders);
    peers.release();
    done.wait()?;
    assert_eq!(stream.download(&sum)?, [6]);

    // The peer leaves this one out. It is aborted although its communicator has been dropped.
    if is_first {
        world.set_timeout(TIMEOUT);
        world.run(&lonely, [Op::all_reduce(&mut never, &input, Reduce::Sum)])?;
        let start = Instant::now();
        drop((world, input));
        assert!(start.elapsed() < TIMEOUT / 2);
        // The abort comes in the middle of this capture, which must survive.
        stream.capture(|stream| {
            std::thread::sleep(TIMEOUT * 2);
            stream.fill(&mut sum, 0)
        })?;
        assert_lost(|| lonely.download(&never));
        assert_eq!(stream.download(&sum)?, [6]);
    } else {
        std::thread::sleep(TIMEOUT);
    }
    peers.finish()
}

/// Unpinning waits for the stuck collective, and other threads' calls of the driver block meanwhile.
fn a_foreign_free_does_not_keep_the_abort_away() -> Outcome {
    let (Rank { world, stream }, peers) = Rank::join(2)?;
    meet(&world, &stream)?;
    if world.rank() > 0 {
        await_release();
        return Ok(());
    }
    let mut data = stream.upload(&[1_u32])?;
    let mut foreign = vec![0_u8; 1 << 20];
    let pages = foreign.as_mut_ptr().cast();
    let other = Stream::new(stream.device())?;
    // SAFETY: the vector has these bytes, and outlives their registration.
    other.lend([], |_, []| unsafe { cuMemHostRegister_v2(pages, foreign.len(), 0) }.result())??;
    world.set_timeout(TIMEOUT);
    world.run(&stream, [Op::all_reduce_in_place(&mut data, Reduce::Sum)])?;
    // SAFETY: the pages are registered, and no work uses them.
    other.lend([], |_, []| unsafe { cuMemHostUnregister(pages) }.result())??;
    assert_lost(|| stream.download(&data));
    drop(world);
    peers.finish()
}

/// Rank 0 kills the last rank in the middle of a loop of collectives.
fn survive_a_kill(ranks: usize, is_replayed: bool) -> Outcome {
    let (Rank { world, stream }, mut peers) = Rank::join(ranks)?;
    let (ones, mut sum) = (stream.upload(&[1_u32; 4096])?, stream.alloc(4096)?);
    let (graph, ()) = stream
        .capture(|stream| world.run(stream, [Op::all_reduce(&mut sum, &ones, Reduce::Sum)]))?;
    for round in 0.. {
        if round == 5 {
            world.set_timeout(TIMEOUT);
        }
        let start = Instant::now();
        let queued = match is_replayed {
            true => stream.replay(&graph),
            false => world.run(&stream, [Op::all_reduce(&mut sum, &ones, Reduce::Sum)]),
        };
        if let Some(mut victim) = peers.0.pop_if(|_| round == 5) {
            victim.kill()?;
            victim.wait()?;
        }
        match queued.and_then(|()| stream.download(&sum)) {
            Ok(sum) => assert!(sum == [ranks as u32; 4096], "round {round} gave a wrong sum"),
            Err(error) => {
                println!("round {round}, after {:?}: {error}", start.elapsed());
                assert!(
                    error.kind() == PeerLost && round >= 4 && start.elapsed() < TIMEOUT + SLACK
                );
                break;
            }
        }
    }
    drop((world, graph));
    assert_eq!(stream.download(&ones)?, [1; 4096]);
    peers.finish()
}
