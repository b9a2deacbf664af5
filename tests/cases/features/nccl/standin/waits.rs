//! Which waits and communicators report a lost peer.

use std::sync::mpsc;
use std::thread;

use cuda_rt::ErrorKind::PeerLost;
use cuda_rt::{HostSignal, MemOp, Result, Until};
use cuda_tests::{Case, Outcome, block_on, cases};

use crate::rig::{failure, rig};

use super::{LONG, abandoned, give_up, join, on_another_thread, sum};

pub fn cases() -> Vec<Case> {
    cases![
        every_wait_for_lost_work_fails_on_every_thread,
        a_thread_that_queued_lost_work_hears_of_it_after_the_recovery,
        lost_data_is_not_sent_to_healthy_peers,
    ]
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

fn lost_data_is_not_sent_to_healthy_peers() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let healthy = join(&a)?;
    sum(&healthy, &a, &mut a.zeros(4)?)?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    sum(&healthy, &a, &mut data)?;
    give_up(world);
    failure(PeerLost, a.synchronize());
    // Its peers are told only if this communicator is aborted too.
    failure(PeerLost, sum(&healthy, &a, &mut a.zeros(4)?));
    Ok(())
}
