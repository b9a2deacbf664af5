//! Lost peers, old versions and overlapping buffers, on the stand-in for NCCL.

mod data;
mod globals;
mod limit;
mod waits;

use std::thread;
use std::time::Duration;

use cuda_rt::ErrorKind::{InvalidInput, PeerLost, Unsupported};
use cuda_rt::nccl::{Communicator, Op, Reduce, UniqueId};
use cuda_rt::{DeviceBuffer, Result, SharedBuffer, Stream};
use cuda_sys::nccl::ncclResult_t;
use cuda_tests::{Case, Outcome, case, cases};

use crate::driver::{self, OnStandIn};
use crate::rig::{assert_mentions, failure, rig};

const LIMIT: Duration = Duration::from_millis(100);
const LONG: Duration = Duration::from_secs(3600);

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        an_error_of_nccl_comes_with_its_words,
        outputs_that_overlap_are_refused_unless_in_place,
        graph_registration_is_off.env_remove("NCCL_GRAPH_REGISTER"),
    ];
    for (code, name) in [("22105", "2.21.5"), ("22602", "2.26.2")] {
        let case = case!(an_old_nccl_is_refused_with_the_version_to_install);
        cases.push(case.env("STANDIN_NCCL_VERSION", code).env("EXPECTED", name).variant(name));
    }
    cases.extend([data::cases(), globals::cases(), limit::cases(), waits::cases()].concat());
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

/// A buffer of 8 elements that an aborted collective wrote. The communicator is dropped.
fn spoiled(stream: &Stream) -> Result<DeviceBuffer<u32>> {
    let world = abandoned(stream)?;
    let mut data = stream.upload(&[1; 8])?;
    sum(&world, stream, &mut data)?;
    give_up(world);
    failure(PeerLost, stream.synchronize());
    Ok(data)
}
