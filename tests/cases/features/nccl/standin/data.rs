//! Which bytes a lost peer spoils, and what makes them good again.

use std::sync::mpsc;

use cuda_rt::ErrorKind::PeerLost;
use cuda_rt::args::Unordered;
use cuda_rt::host::HostBuffer;
use cuda_rt::nccl::{Op, Reduce};
use cuda_rt::scatter::Piece;
use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{LaunchConfig, Loan, ManagedBuffer, PinnedBuffer, Stream};
use cuda_tests::{Case, Outcome, block_on, cases};

use crate::driver::{self};
use crate::rig::{assert_mentions, failure, rig};

use super::{LIMIT, abandoned, give_up, join, on_another_thread, spoiled, sum};

pub fn cases() -> Vec<Case> {
    cases![
        lost_data_is_refused_whoever_has_waited_and_after_the_drop,
        all_that_was_computed_from_lost_data_is_refused,
        other_data_and_other_streams_go_on_working,
        overwriting_makes_a_buffer_good_again,
        a_replay_spoils_its_outputs_and_is_then_refused,
        an_empty_upload_overwrites_nothing,
        an_empty_collective_overwrites_nothing,
        copy_many_overwrites,
        an_empty_collective_keeps_a_survivor,
        a_buffer_cut_back_to_its_good_part_can_be_read,
        rows_between_spoiled_rows_stay_good,
        a_callback_gets_no_lost_data,
        a_graphs_callback_gets_no_lost_data,
        a_callback_that_runs_before_its_call_returns_gets_no_lost_data,
    ]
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

fn an_empty_upload_overwrites_nothing() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let mut data = spoiled(&a)?;
    drop(a.upload_async(data.slice_mut(..0)?, PinnedBuffer::zeros(&device, 0)?));
    failure(PeerLost, a.download(&data));
    Ok(())
}

fn an_empty_collective_overwrites_nothing() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let mut data = spoiled(&a)?;
    let (world, input) = (join(&a)?, a.zeros::<f32>(4)?);
    let out = data.slice_mut(..0)?.cast::<f32>()?;
    world.run(&a, [Op::all_reduce(out, input.slice(..0)?, Reduce::Sum)])?;
    failure(PeerLost, a.download(&data));
    Ok(())
}

fn copy_many_overwrites() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let mut data = spoiled(&a)?;
    a.copy_many(&mut data, &a.upload(&[3; 8])?, &[Piece { to: 0, from: 0, len: 8 }])?;
    assert_eq!(a.download(&data)?, [3; 8]);
    Ok(())
}

fn a_buffer_cut_back_to_its_good_part_can_be_read() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let mut cache = GrowableBuffer::<f32>::with_capacity(&device, 64)?;
    cache.resize(8)?;
    a.fill(cache.view_mut(), 1.0)?;
    let world = abandoned(&a)?;
    world.run(&a, [Op::all_reduce_in_place(cache.slice_mut(4..)?, Reduce::Sum)])?;
    give_up(world);
    failure(PeerLost, a.synchronize());
    cache.resize(4)?;
    assert_eq!(a.download(cache.view())?, [1.0; 4]);
    Ok(())
}

fn rows_between_spoiled_rows_stay_good() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let mut rows = a.upload(&[7_u32; 600])?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    for row in (0..600).step_by(2) {
        a.copy(rows.slice_mut(row..row + 1)?, data.slice(..1)?)?;
    }
    give_up(world);
    failure(PeerLost, a.synchronize());
    for row in (0..600).step_by(2) {
        a.fill(rows.slice_mut(row..row + 1)?, 7)?;
    }
    assert_eq!(a.download(&rows)?, [7; 600]);
    Ok(())
}

fn an_empty_collective_keeps_a_survivor() -> Outcome {
    let (device, [a, _, _], kernels) = rig()?;
    let (world, input) = (join(&a)?, a.zeros::<f32>(4)?);
    let work = |a: &Stream| {
        a.fill(&mut a.alloc::<u32>(128)?, 666)?;
        let mut count = a.alloc::<u32>(2)?;
        let out = count.slice_mut(..0)?.cast::<f32>()?;
        world.run(a, [Op::all_reduce(out, input.slice(..0)?, Reduce::Sum)])?;
        kernels.add(a, count.view_mut(), 1)?;
        Ok(count)
    };
    let pool = cuda_rt::GraphPool::new(&device);
    for (graph, mut count) in [a.capture(work)?, pool.capture(&a, work)?] {
        a.fill(&mut count, 10)?;
        a.replay(&graph)?;
        assert_eq!(a.download(&count)?, [11, 11]);
    }
    Ok(())
}

fn a_callback_gets_no_lost_data() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let mut on_host = HostBuffer::<u32>::zeros(&device, 4)?;
    let mut data = a.upload(&[1; 4])?;
    let good = a.upload(&[2; 4])?;
    let world = abandoned(&a)?;
    sum(&world, &a, &mut data)?;
    let (sender, received) = mpsc::channel();
    // By the time of the failure, the buffer's last queued write is a good one.
    for source in [&data, &good] {
        a.copy(&mut on_host, source)?;
        let sender = sender.clone();
        a.read_in_callback(&on_host, move |values| _ = sender.send(values[0]))?;
    }
    give_up(world);
    failure(PeerLost, a.synchronize());
    assert_eq!(Vec::from_iter(received.try_iter()), [2]);
    Ok(())
}

fn a_graphs_callback_gets_no_lost_data() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let mut on_host = HostBuffer::<u32>::zeros(&device, 4)?;
    let mut data = a.upload(&[1; 4])?;
    let world = join(&a)?;
    let (sender, received) = mpsc::channel();
    let (step, ()) = a.capture(|a| {
        sum(&world, a, &mut data)?;
        a.copy(&mut on_host, &data)?;
        a.read_in_callback(&on_host, move |values| _ = sender.send(values.to_vec()))
    })?;
    a.replay(&step)?;
    let first_result = a.download(&data)?;

    driver::nccl_peers(false);
    a.replay(&step)?;
    a.fill(&mut on_host, 0)?;
    world.set_timeout(LIMIT);
    failure(PeerLost, a.synchronize());
    assert_eq!(Vec::from_iter(received.try_iter()), [first_result]);
    Ok(())
}

fn a_callback_that_runs_before_its_call_returns_gets_no_lost_data() -> Outcome {
    let (device, [a, b, _], _) = rig()?;
    driver::early_host_functions();
    for is_replayed in [false, true] {
        let mut on_host = HostBuffer::<u32>::zeros(&device, 4)?;
        let mut data = a.upload(&[1; 4])?;
        let (sender, received) = mpsc::channel();
        let read = |on_host: &HostBuffer<u32>| {
            let sender = sender.clone();
            b.read_in_callback(on_host, move |values| _ = sender.send(values[0]))
        };
        let (graph, ()) = b.capture(|_| read(&on_host))?;
        let world = abandoned(&a)?;
        sum(&world, &a, &mut data)?;
        a.copy(&mut on_host, &data)?;
        give_up(world);
        // On a slow machine the failure comes first, and the call is refused.
        let queued = if is_replayed { b.replay(&graph) } else { read(&on_host) };
        failure(PeerLost, queued.and_then(|()| b.synchronize()));
        assert_eq!(received.try_recv().ok(), None, "replayed: {is_replayed}");
    }
    Ok(())
}
