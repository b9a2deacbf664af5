//! Seeded random sequences of operations, checked against a model of the data on the host.
//!
//! Threads share a few streams, buffers and graphs, and order nothing on the device themselves.
//! The stand-in driver and a real GPU run the same sequences. With one thread a seed always gives
//! the same one.

mod actor;
mod buffers;
mod kernels;
mod programs;
mod race;
mod step;

use std::ops::Range;
use std::sync::{Arc, Mutex, RwLock};

use actor::Actor;
use buffers::{Buffer, Part};
use cuda_rt::{Device, Graph, Result, Stream};
use fastrand::Rng;
pub use kernels::{Kernels, Mix};
pub use programs::Programs;
pub use race::replays_race_other_threads;
use step::{Step, noise};

const STREAMS: usize = 4;
const BUFFERS: usize = 6;
const GRAPHS: usize = 2;

/// What sequences are made of.
#[derive(Clone, Debug)]
pub struct Plan {
    /// By ordinal. Each can reach the others' memory.
    pub devices: Vec<(Device, Kernels)>,
    pub threads: usize,
    /// How many things each thread does.
    pub actions: usize,
    /// How many words a buffer has.
    pub lengths: Range<usize>,
    pub graphs: bool,
    /// Only for one thread and short buffers: nothing may wait while a gate is closed.
    pub gates: bool,
}

struct Replayable {
    graph: Graph,
    steps: Vec<Step>,
}

/// Streams are locked first and buffers' contents second, each kind in order.
struct World<'a> {
    plan: &'a Plan,
    seed: u64,
    /// A capture locks its streams for writing, since no other thread may use them.
    streams: Vec<RwLock<Stream>>,
    buffers: Mutex<Vec<Arc<Buffer>>>,
    graphs: Mutex<[Option<Arc<Replayable>>; GRAPHS]>,
}

impl Plan {
    /// One thread, short buffers and graphs, on one device.
    pub fn new(device: &Device, kernels: Kernels) -> Self {
        let devices = vec![(device.clone(), kernels)];
        Self { devices, threads: 1, actions: 300, lengths: 1..600, graphs: true, gates: false }
    }

    /// Runs a sequence for each seed, and panics where the data differs from the model.
    pub fn run(&self, seeds: Range<u64>) -> Result<()> {
        seeds.into_iter().try_for_each(|seed| {
            // Seen only if the case fails, when the last one is the culprit.
            eprint!("{seed} ");
            self.run_one(seed)
        })
    }

    fn run_one(&self, seed: u64) -> Result<()> {
        let mut rng = Rng::with_seed(seed);
        let devices = self.devices.iter().cycle().take(STREAMS);
        let streams: Vec<_> =
            devices.map(|(device, _)| Stream::new(device)).collect::<Result<_>>()?;
        let buffers =
            streams.iter().cycle().take(BUFFERS).map(|stream| self.new_buffer(&mut rng, stream));
        let buffers = Mutex::new(buffers.collect::<Result<_>>()?);
        let streams = streams.into_iter().map(RwLock::new).collect();
        let world = World { plan: self, seed, streams, buffers, graphs: Mutex::default() };

        std::thread::scope(|scope| {
            let actors = (0..self.threads).map(|_| Actor::new(&world, rng.fork()));
            let threads: Vec<_> = actors.map(|actor| scope.spawn(|| actor.run())).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        for (buffer, stream) in
            world.buffers.lock().unwrap().iter().zip(world.streams.iter().cycle())
        {
            world.compare(&stream.read().unwrap(), buffer)?;
        }
        drop(world);
        self.devices.iter().try_for_each(|(device, _)| device.synchronize())
    }

    fn new_buffer(&self, rng: &mut Rng, stream: &Stream) -> Result<Arc<Buffer>> {
        let len = rng.usize(self.lengths.clone());
        if rng.bool() {
            return Ok(Buffer::new(stream.zeros(len)?, vec![0; len]));
        }
        let words = noise(rng.u32(..), len);
        Ok(Buffer::new(stream.upload(&words)?, words))
    }
}

impl World<'_> {
    fn any_buffer(&self, rng: &mut Rng) -> Arc<Buffer> {
        self.buffers.lock().unwrap()[rng.usize(..BUFFERS)].clone()
    }

    fn three_parts(&self, rng: &mut Rng) -> [Part; 3] {
        let mut buffers = self.buffers.lock().unwrap().clone();
        rng.shuffle(&mut buffers);
        std::array::from_fn(|place| Part { buffer: buffers[place].clone(), start: 0 })
    }

    fn compare(&self, stream: &Stream, buffer: &Buffer) -> Result<()> {
        let contents = buffer.contents.read().unwrap();
        if let Some(on_device) = &contents.device {
            self.expect(&stream.download(on_device)?, &contents.model);
        }
        Ok(())
    }

    fn expect(&self, found: &[u32], expected: &[u32]) {
        if found != expected {
            let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
            let (seed, len, found, expected) =
                (self.seed, expected.len(), found.get(at), expected.get(at));
            panic!("with seed {seed}, word {at} of {len} is {found:x?} and not {expected:x?}");
        }
    }
}
