//! `cuda_rt::nccl`, with a process for each rank, all on one GPU and on the loopback.

mod closing;
mod failures;
mod results;

use std::io::Read;
use std::process::{Child, Stdio};
use std::time::Duration;

use cuda_rt::nccl::{Communicator, Op, Reduce, UniqueId};
use cuda_rt::{Result, Stream};
use cuda_tests::{Case, Outcome, again, role, stretched};

/// NCCL's variable that overrides our choice of its non-blocking mode.
const BLOCKING: &str = "NCCL_COMM_BLOCKING";

pub fn cases() -> Vec<Case> {
    let cases = [results::cases(), closing::cases(), failures::cases()].concat().into_iter();
    let cases: Vec<Case> = cases
        .map(|case| cuda_tests::libraries::on_loopback(case).env("NCCL_HOSTID", "rank0"))
        .collect();
    cases.into_iter().map(|case| crate::checks::using(cuda_sys::Library::Nccl, case)).collect()
}

/// For setting up, on a busy machine. Under the sanitizer, NCCL needs over half a minute on an idle one.
fn patience() -> Duration {
    stretched(Duration::from_secs(40))
}

fn blocking(case: Case) -> Case {
    case.env(BLOCKING, "1").variant("blocking")
}

/// One process of a case. The case's own is rank 0, which starts the others.
struct Rank {
    world: Communicator,
    stream: Stream,
}

/// The other ranks' processes, if this is rank 0.
struct Peers(Vec<Child>);

impl Rank {
    fn join(ranks: usize) -> Result<(Self, Peers), Box<dyn std::error::Error>> {
        let (mut bytes, mut peers) = ([0; 128], Peers(Vec::new()));
        let rank = role().map_or(Ok(0), |rank| rank.parse())?;
        if rank == 0 {
            bytes = UniqueId::new()?.to_bytes();
            for peer in 1..ranks {
                // NCCL takes ranks on one GPU only if they seem to be on different machines.
                let mut command = again(&peer.to_string())?;
                command.env("NCCL_HOSTID", format!("rank{peer}")).stdin(Stdio::piped());
                peers.0.push(command.spawn()?);
                std::io::Write::write_all(peers.0[peer - 1].stdin.as_mut().unwrap(), &bytes)?;
            }
        } else {
            std::io::stdin().read_exact(&mut bytes)?;
        }
        let (stream, id) = (crate::checks::stream()?, UniqueId::from_bytes(bytes));
        let world = Communicator::new(stream.device(), id, rank, ranks, patience())?;
        assert_eq!((world.rank(), world.ranks()), (rank, ranks));
        Ok((Self { world, stream }, peers))
    }
}

/// An all-reduce, which also brings the ranks into step.
fn meet(world: &Communicator, stream: &Stream) -> Result<()> {
    let mut count = stream.upload(&[1_u32])?;
    world.run(stream, [Op::all_reduce_in_place(&mut count, Reduce::Sum)])?;
    assert_eq!(stream.download(&count)?, [world.ranks() as u32]);
    Ok(())
}

/// Holds a rank other than 0 until that calls [`Peers::release`], or ends.
fn await_release() {
    let _ = std::io::stdin().read(&mut [0]);
}

impl Peers {
    fn release(&mut self) {
        self.0.iter_mut().for_each(|peer| peer.stdin = None);
    }

    /// Requires each to end well.
    fn finish(mut self) -> Outcome {
        for peer in &mut self.0 {
            let status = peer.wait()?;
            assert!(status.success(), "a peer ended with {status}");
        }
        Ok(())
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        for peer in &mut self.0 {
            let _ = (peer.kill(), peer.wait());
        }
    }
}
