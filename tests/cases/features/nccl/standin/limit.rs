//! What counts against the time limit.

use std::thread;

use cuda_rt::ErrorKind::PeerLost;
use cuda_rt::{HostSignal, MemOp, Until};
use cuda_tests::rig::busy;
use cuda_tests::{Case, Outcome, cases};

use crate::driver::{self};
use crate::rig::{failure, rig};

use super::{LIMIT, abandoned, join, sum};

pub fn cases() -> Vec<Case> {
    cases![
        own_work_before_a_collective_is_not_a_late_peer,
        a_panic_in_a_loan_is_not_a_lost_peer,
        each_run_of_a_nested_collective_has_its_own_limit,
        the_limit_holds_while_every_call_of_the_driver_blocks,
        a_new_communicators_watchdog_has_its_context_already,
    ]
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

fn a_panic_in_a_loan_is_not_a_lost_peer() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let world = join(&a)?;
    let lend = std::panic::AssertUnwindSafe(|| world.lend(&a, [], |_, _, []| panic!("a bug")));
    assert!(std::panic::catch_unwind(lend).is_err());
    a.synchronize()?;
    world.set_timeout(LIMIT);
    thread::sleep(LIMIT * 10);
    Ok(sum(&world, &a, &mut a.zeros(4)?)?)
}

fn each_run_of_a_nested_collective_has_its_own_limit() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    let (step, ()) = a.capture(|a| {
        sum(&world, a, &mut data)?;
        a.repeatable_callback(|| driver::nccl_peers(false))
    })?;
    let (steps, ()) = a.capture(|a| (0..5).try_for_each(|_| a.replay(&step)))?;
    world.set_timeout(LIMIT * 10);
    a.replay(&steps)?;
    let end = a.record()?;
    // The peer is late by less than a third of the limit at each step.
    while end.wait_timeout(LIMIT * 3).is_err() && !end.is_complete()? {
        driver::nccl_peers(true);
    }
    Ok(())
}

fn the_limit_holds_while_every_call_of_the_driver_blocks() -> Outcome {
    let (_device, [a, b, _], _) = rig()?;
    let world = abandoned(&a)?;
    let unrelated = b.upload(&[7_u32])?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    driver::stall_calls_until_an_abort();
    // Whoever asks the device how far it has come is stuck before the time runs out.
    thread::sleep(LIMIT);
    world.set_timeout(LIMIT);
    failure(PeerLost, a.download(&data));
    assert_eq!(b.download(&unrelated)?, [7]);
    Ok(())
}

/// A watchdog that entered its context later could block in that call, and never abort.
fn a_new_communicators_watchdog_has_its_context_already() -> Outcome {
    let (_device, [a, _, _], _) = rig()?;
    for _ in 0..20 {
        let before = driver::calls("cuCtxSetCurrent");
        let _world = join(&a)?;
        assert!(driver::calls("cuCtxSetCurrent") > before);
    }
    Ok(())
}
