//! Sums a vector over all of this machine's GPUs with NCCL, with a thread for each.
//!
//! Processes do the same, and pass the id as bytes.

use std::time::Duration;

use cuda_rt::nccl::{Communicator, Op, Reduce, UniqueId};
use cuda_rt::{Device, Result, Stream};

fn take_part(id: UniqueId, rank: usize, ranks: usize) -> Result<()> {
    let device = Device::new(rank)?;
    let stream = Stream::new(&device)?;
    let world = Communicator::new(&device, id, rank, ranks, Duration::from_secs(120))?;
    let mut data = stream.upload(&[1.0_f32, 2.0])?;
    world.run(&stream, [Op::all_reduce_in_place(&mut data, Reduce::Sum)])?;
    assert_eq!(stream.download(&data)?, [ranks as f32, 2.0 * ranks as f32]);
    println!("rank {rank} of {ranks} has the sum");
    Ok(())
}

fn main() -> Result<()> {
    let (id, ranks) = (UniqueId::new()?, Device::count()?);
    let spawn = |rank| std::thread::spawn(move || take_part(id, rank, ranks));
    let threads = Vec::from_iter((0..ranks).map(spawn));
    threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
}
