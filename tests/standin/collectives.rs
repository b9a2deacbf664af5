//! Lost peers, old versions and overlapping buffers, on the stand-in for NCCL.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use cuda_rt::ErrorKind::{InvalidInput, PeerLost, Unsupported};
use cuda_rt::args::Unordered;
use cuda_rt::nccl::{Communicator, Op, Reduce, UniqueId};
use cuda_rt::{
    DeviceBuffer, HostSignal, LaunchConfig, Loan, ManagedBuffer, MemOp, PinnedBuffer, Result,
    SharedBuffer, Stream, Until,
};
use cuda_sys::nccl::ncclResult_t;
use cuda_tests::server::busy;
use cuda_tests::{Case, Outcome, block_on, case, cases};

use crate::driver::{self, OnStandIn};
use crate::rig::{assert_mentions, failure, rig};

const LIMIT: Duration = Duration::from_millis(100);
const LONG: Duration = Duration::from_secs(3600);

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        lost_data_is_refused_whoever_has_waited_and_after_the_drop,
        all_that_was_computed_from_lost_data_is_refused,
        other_data_and_other_streams_go_on_working,
        overwriting_makes_a_buffer_good_again,
        a_replay_spoils_its_outputs_and_is_then_refused,
        every_wait_for_lost_work_fails_on_every_thread,
        a_thread_that_queued_lost_work_hears_of_it_after_the_recovery,
        a_global_that_a_kernel_may_have_written_is_refused,
        own_work_before_a_collective_is_not_a_late_peer,
        an_error_of_nccl_comes_with_its_words,
        outputs_that_overlap_are_refused_unless_in_place,
        graph_registration_is_off.env_remove("NCCL_GRAPH_REGISTER"),
    ];
    for (code, name) in [("22105", "2.21.5"), ("22602", "2.26.2")] {
        let case = case!(an_old_nccl_is_refused_with_the_version_to_install);
        cases.push(case.env("STANDIN_NCCL_VERSION", code).env("EXPECTED", name).variant(name));
    }
    cases.into_iter().map(Case::with_nccl).collect()
}

/// Rank 1 of 3.
fn join(stream: &Stream) -> Result<Communicator> {
    Communicator::new(stream.device(), UniqueId::new()?, 1, 3, LONG)
}

fn sum(world: &Communicator, stream: &Stream, data: &mut DeviceBuffer<u32>) -> Result<()> {
    world.run(stream, [Op::all_reduce_in_place(data.view_mut().cast::<f32>()?, Reduce::Sum)])
}

/// A communicator whose peers are gone. It does not time out before [`give_up`].
fn abandoned(stream: &Stream) -> Result<Communicator> {
    let world = join(stream)?;
    sum(&world, stream, &mut stream.zeros(4)?)?;
    stream.synchronize()?;
    driver::nccl_peers(false);
    Ok(world)
}

fn give_up(world: Communicator) {
    world.set_timeout(LIMIT);
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().expect("no panic"))
}

fn lost_data_is_refused_whoever_has_waited_and_after_the_drop() -> Outcome {
    let (device, [a, b, _], _) = rig()?;
    let world = abandoned(&a)?;
    let mut data = a.upload(&[1; 4])?;
    sum(&world, &a, &mut data)?;
    give_up(world);
    failure(PeerLost, on_another_thread(|| a.synchronize()));
    for stream in [&a, &b, &a] {
        let error = failure(PeerLost, stream.download(&data));
        assert_mentions(&error, &["peer", "overwrite"]);
        failure(PeerLost, stream.download(data.slice(3..)?));
        let transfer = stream.download_async(PinnedBuffer::zeros(&device, 4)?, &data);
        failure(PeerLost, transfer.map_err(Into::into));
        failure(PeerLost, stream.lend([Loan::read(&data)], |_, _| ()));
        failure(PeerLost, stream.lend_each(|lend| lend.read(&data).map(drop)));
    }
    Ok(())
}

fn all_that_was_computed_from_lost_data_is_refused() -> Outcome {
    let (device, [a, b, c], kernels) = rig()?;
    let mut data = a.upload(&[1; 4])?;
    let [mut copied, mut replayed, mut mixed, mut lent, unordered] =
        [(); 5].map(|()| a.zeros::<u32>(4).unwrap());
    let mut managed = ManagedBuffer::<u32>::zeros(&device, 4)?;
    let (graph, ()) = c.capture(|c| c.copy(&mut replayed, &copied))?;
    c.replay(&graph)?;
    let world = abandoned(&a)?;
    sum(&world, &a, &mut data)?;
    b.copy(&mut copied, &data)?;
    c.replay(&graph)?;
    kernels.mix(&a, mixed.view_mut(), [replayed.view(); 2], 0)?;
    b.lend_each(|lend| lend.write(&mut lent).and(lend.read(&mixed)).map(drop))?;
    // SAFETY: `mix(out, a, b, salt, n)` stays below `n`, and nothing else uses `unordered` meanwhile.
    unsafe {
        let arguments = (Unordered::new(&unordered), &lent, &lent, 0_u32, 4_u32);
        b.launch(&kernels.module.kernel("mix")?, LaunchConfig::new(1, 4), arguments)?;
    }
    c.copy(&mut managed, &lent)?;
    let transfer = c.download_async(PinnedBuffer::zeros(&device, 4)?, &lent)?;
    give_up(world);

    // This download is queued before the failure.
    failure(PeerLost, b.download(&lent));
    failure(PeerLost, block_on(transfer).map_err(Into::into));
    failure(PeerLost, managed.map());
    for buffer in [&copied, &replayed, &mixed, &unordered] {
        failure(PeerLost, a.download(buffer));
    }
    failure(PeerLost, kernels.add(&a, mixed.view_mut(), 1));
    failure(PeerLost, a.copy(&mut a.alloc(4)?, &mixed));
    Ok(())
}

fn other_data_and_other_streams_go_on_working() -> Outcome {
    let (_device, [a, b, _], kernels) = rig()?;
    let world = join(&a)?;
    let mut earlier = a.upload(&[5; 4])?;
    sum(&world, &a, &mut earlier)?;
    let before = a.record()?;
    before.wait()?;
    driver::nccl_peers(false);

    let input = a.upload(&[1.0_f32; 4])?;
    let mut halves = a.upload(&[2.0_f32; 8])?;
    world.run(&a, [Op::all_reduce(halves.slice_mut(..4)?, &input, Reduce::Sum)])?;
    let mut behind = a.zeros::<u32>(4)?;
    kernels.add(&a, behind.view_mut(), 3)?;
    world.set_timeout(LIMIT);
    failure(PeerLost, a.synchronize());

    // The communicator is still held.
    before.wait()?;
    assert_eq!(b.download(&earlier)?, [5; 4]);
    assert_eq!(b.download(&input)?, [1.0; 4]);
    assert_eq!(b.download(halves.slice(4..)?)?, [2.0; 4]);
    assert_eq!(b.download(&behind)?, [3; 4]);
    b.record()?.wait()?;
    b.synchronize()?;
    failure(PeerLost, b.download(halves.slice(3..)?));
    failure(PeerLost, a.synchronize());
    Ok(())
}

fn overwriting_makes_a_buffer_good_again() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let world = abandoned(&a)?;
    let [mut filled, mut uploaded, mut reduced] = [(); 3].map(|()| a.zeros::<u32>(4).unwrap());
    for buffer in [&mut filled, &mut uploaded, &mut reduced] {
        sum(&world, &a, buffer)?;
    }
    give_up(world);
    failure(PeerLost, a.synchronize());

    a.fill(&mut filled, 7)?;
    kernels.add(&a, filled.view_mut(), 1)?;
    assert_eq!(a.download(&filled)?, [8; 4]);

    a.upload_into(uploaded.slice_mut(..3)?, &[1, 2, 3])?;
    assert_eq!(a.download(uploaded.slice(..3)?)?, [1, 2, 3]);
    failure(PeerLost, a.download(&uploaded));
    a.upload_into(uploaded.slice_mut(3..)?, &[4])?;
    assert_eq!(a.download(&uploaded)?, [1, 2, 3, 4]);

    let world = join(&a)?;
    failure(PeerLost, sum(&world, &a, &mut reduced));
    let out = reduced.view_mut().cast::<f32>()?;
    world.run(&a, [Op::all_reduce(out, filled.view().cast()?, Reduce::Sum)])?;
    assert_eq!(a.download(&reduced)?, [8; 4]);
    Ok(a.synchronize()?)
}

fn a_replay_spoils_its_outputs_and_is_then_refused() -> Outcome {
    let (device, [a, b, _], _) = rig()?;
    let world = join(&a)?;
    let input = a.upload(&[1; 4])?;
    let pool = cuda_rt::GraphPool::new(&device);
    let step = |stream: &Stream, is_reduced: bool| {
        let mut temporary = stream.alloc(4)?;
        stream.copy(&mut temporary, &input)?;
        if is_reduced {
            sum(&world, stream, &mut temporary)?;
        }
        let mut out = stream.alloc(4)?;
        stream.copy(&mut out, &temporary).map(|()| out)
    };
    let (graph, out) = pool.capture(&a, |a| step(a, true))?;
    let (local_graph, local_out) = pool.capture(&a, |a| step(a, false))?;
    a.replay(&graph)?;
    assert_eq!(b.download(&out)?, [1; 4]);
    driver::nccl_peers(false);
    a.replay(&graph)?;
    give_up(world);
    failure(PeerLost, b.download(&out));
    failure(PeerLost, a.replay(&graph));
    // The pool's memory holds nothing that outlasts a replay.
    a.replay(&local_graph)?;
    assert_eq!(b.download(&local_out)?, [1; 4]);
    Ok(())
}

fn every_wait_for_lost_work_fails_on_every_thread() -> Outcome {
    let (device, [a, b, _], _) = rig()?;
    let signal = HostSignal::new(&device, 0_u32)?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    let (span, ()) = a.track(|a| sum(&world, a, &mut data))?;
    let event = a.record()?;
    b.wait_for(&event)?;
    b.mem_op(MemOp::write(&signal, 1))?;
    give_up(world);
    let waits: [&(dyn Fn() -> Result<()> + Sync); 7] = [
        &|| event.wait(),
        &|| block_on(&span),
        &|| a.synchronize(),
        &|| b.synchronize(),
        &|| b.record()?.wait(),
        &|| device.synchronize(),
        &|| signal.wait_timeout(Until::Equal(1), LONG),
    ];
    for wait in waits.iter().chain(&waits) {
        failure(PeerLost, on_another_thread(wait));
    }

    // The communicator is dropped, so a thread that has had the error can go on.
    failure(PeerLost, a.synchronize());
    a.synchronize()?;
    device.synchronize()?;
    // Once there is new work, so can all others.
    a.fill(&mut data, 0)?;
    on_another_thread(|| a.record()?.wait().and(a.synchronize()).and(device.synchronize()))?;
    failure(PeerLost, event.wait());
    Ok(())
}

fn a_thread_that_queued_lost_work_hears_of_it_after_the_recovery() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let world = abandoned(&a)?;
    let (hand_over, handed_over) = mpsc::channel();
    thread::scope(|scope| {
        let a = &a;
        let recovery = scope.spawn(move || {
            give_up(handed_over.recv().expect("it is sent"));
            failure(PeerLost, a.synchronize());
            a.zeros::<u8>(1).and_then(|_| a.synchronize())
        });
        sum(&world, a, &mut a.zeros(4)?)?;
        hand_over.send(world).expect("it is received");
        recovery.join().expect("no panic")
    })?;
    failure(PeerLost, a.synchronize());
    Ok(a.synchronize()?)
}

fn a_global_that_a_kernel_may_have_written_is_refused() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut global = kernels.module.global::<u32>("table")?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    kernels.add(&a, data.view_mut(), 1)?;
    give_up(world);
    failure(PeerLost, a.download(&global));
    // The module's kernels, and uploads of its constants, still work.
    a.fill(&mut global, 1)?;
    let mut fresh = a.zeros::<u32>(4)?;
    kernels.add(&a, fresh.view_mut(), 2)?;
    assert_eq!(a.download(&fresh)?, [2; 4]);
    Ok(())
}

fn own_work_before_a_collective_is_not_a_late_peer() -> Outcome {
    let (device, [a, b, _], kernels) = rig()?;
    let world = join(&a)?;
    let mut data = a.upload(&[1; 4])?;
    let signal = HostSignal::new(&device, 0_u32)?;
    let (graph, ()) = a.capture(|a| {
        sum(&world, a, &mut data)?;
        a.mem_op(MemOp::wait(&signal, Until::Equal(1)))?;
        sum(&world, a, &mut data)
    })?;
    world.set_timeout(LIMIT * 5);

    let long_kernel = busy(&b)?;
    kernels.add(&b, data.view_mut(), 1)?;
    sum(&world, &a, &mut data)?;
    a.replay(&graph)?;
    thread::sleep(LIMIT * 10);
    drop(long_kernel);
    thread::sleep(LIMIT * 10);
    signal.store(1);
    assert_eq!(a.download(&data)?, [2; 4]);
    Ok(())
}

fn an_error_of_nccl_comes_with_its_words() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    driver::nccl_error(ncclResult_t::ncclRemoteError, c"the peer closed \xff its socket");
    let error = failure(PeerLost, a.download(&data));
    assert_eq!(error.log(), Some("the peer closed \u{fffd} its socket"));
    Ok(())
}

fn outputs_that_overlap_are_refused_unless_in_place() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let world = join(&a)?;
    let all = SharedBuffer::from(a.upload(&[0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0])?);
    let part = |start: usize| all.slice(start..start + 2).expect("it fits");
    let parts = [part(0), part(1), part(2), part(4)];
    let [first, shifted, own, last] = &parts;
    let reduce =
        |out, input| Op::all_reduce::<f32>(SharedBuffer::view_mut(out), input, Reduce::Sum);
    let refused = [
        vec![reduce(shifted, first)],
        vec![reduce(own, first), reduce(own, last)],
        vec![reduce(own, first), reduce(last, own)],
        vec![Op::all_gather(all.view_mut(), first)],
        vec![Op::reduce_scatter(last.view_mut(), &all, Reduce::Sum)],
    ];
    for group in refused {
        assert_mentions(&failure(InvalidInput, world.run(&a, group)), &["0x", "overlap"]);
    }
    world.run(&a, [reduce(first, first)])?;
    world.run(&a, [Op::all_gather(all.view_mut(), own)])?;
    world.run(&a, [Op::reduce_scatter(own.view_mut(), &all, Reduce::Sum)])?;
    world.run(&a, [reduce(own, first), reduce(last, first)])?;
    assert_eq!(a.download(&all)?, [0.0, 1.0, 0.0, 1.0, 0.0, 1.0]);
    Ok(())
}

fn graph_registration_is_off() -> Outcome {
    assert_eq!(std::env::var("NCCL_GRAPH_REGISTER")?, "0");
    Ok(())
}

fn an_old_nccl_is_refused_with_the_version_to_install() -> Outcome {
    let (device, ..) = rig()?;
    let joined = Communicator::new(&device, UniqueId::from_bytes([0; 128]), 0, 1, LONG);
    for error in [failure(Unsupported, UniqueId::new()), failure(Unsupported, joined)] {
        assert_mentions(&error, &[&std::env::var("EXPECTED")?, "crashes", "install 2.27"]);
    }
    Ok(())
}
