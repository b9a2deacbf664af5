//! The allocator on mixed sizes, and the memory of graphs.

use std::ptr::null_mut;
use std::sync::Barrier;

use cuda_rt::sys::driver::{self as sys, CUmemPool_attribute as Attr};
use cuda_rt::{GraphPool, Result, Stream};

use crate::All;
use crate::common::{BURST, Bench};
use crate::libraries::{Library, THREADS, ok};
use crate::measure::{Contender, compare, time};

const MIB: usize = 1 << 20;
const ALIVE: usize = 32;

/// The size of the nth buffer, given a random fraction.
type Sizes = fn(usize, f64) -> usize;

const RANDOM: [(&str, Sizes); 2] = [
    ("uniform", |_, random| 1024 + (random * (48 * MIB - 1024) as f64) as usize),
    ("log-uniform", |_, random| (1024.0 * (48.0 * 1024f64).powf(random)) as usize),
];
const GROWING: (&str, Sizes) = ("growing", |nth, _| 1024 + nth * 48 * MIB / TRACE);
const TRACE: usize = 20_000;

/// Each step drops one of the live buffers at random, and allocates another.
struct Trace<L: Library> {
    live: Vec<Option<L::Buffer>>,
    inputs: Bench<L, 1>,
    rng: fastrand::Rng,
    steps: usize,
}

impl<L: Library> Trace<L> {
    fn new(library: &L, seed: u64) -> Self {
        let (live, inputs) =
            (Vec::from_iter((0..ALIVE).map(|_| None)), Bench::new(library, THREADS));
        Self { live, inputs, rng: fastrand::Rng::with_seed(seed), steps: 0 }
    }

    fn step(&mut self, library: &L, sizes: Sizes, launches: bool) {
        let (slot, (stream, [input])) =
            (&mut self.live[self.rng.usize(..ALIVE)], self.inputs.parts());
        *slot = None;
        let new = slot.insert(library.alloc(stream, sizes(self.steps, self.rng.f64()) / 4));
        if launches {
            library.launch(stream, new, input, input);
        }
        self.steps += 1;
    }
}

fn timed<L: Library>(library: &L, sizes: Sizes, launches: bool) -> Contender<'_> {
    let mut trace = Trace::new(library, 0);
    let round = move || {
        let seconds = time(BURST, || trace.step(library, sizes, launches));
        library.synchronize(&trace.inputs.stream);
        seconds
    };
    (L::NAME, Box::new(round))
}

fn run_trace<L: Library>(library: &L, sizes: Sizes, seed: u64) {
    let mut trace = Trace::new(library, seed);
    (0..TRACE).for_each(|_| trace.step(library, sizes, false));
    trace.live.clear();
    library.synchronize(&trace.inputs.stream);
}

/// The device's default pool, which keeps its memory until this is dropped.
pub struct RawPool(sys::CUmemoryPool);

impl RawPool {
    pub fn new() -> Self {
        let mut pool = Self(null_mut());
        // SAFETY: the handle is writable.
        ok(unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool.0, 0) });
        pool.set(Attr::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        pool.set(Attr::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0);
        pool
    }

    fn set(&self, which: Attr, mut value: u64) {
        // SAFETY: both attributes that are set here have 64 bits.
        ok(unsafe { sys::cuMemPoolSetAttribute(self.0, which, (&raw mut value).cast()) });
    }

    fn peak(&self) -> usize {
        let (which, mut value) = (Attr::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0u64);
        // SAFETY: this attribute has 64 bits.
        ok(unsafe { sys::cuMemPoolGetAttribute(self.0, which, (&raw mut value).cast()) });
        value as usize
    }
}

impl Drop for RawPool {
    fn drop(&mut self) {
        self.set(Attr::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0);
        // SAFETY: the default pool is always alive.
        ok(unsafe { sys::cuMemPoolTrimTo(self.0, 0) });
    }
}

/// The most that our pool reserves during `work`, beyond what it had before.
fn peak<T>(all: &All, work: impl FnOnce() -> Result<T>) -> Result<usize> {
    let pool = all.ours.device.pool();
    pool.trim()?;
    pool.reset_peaks()?;
    let (before, _kept) = (pool.usage()?.reserved, work()?);
    Ok(pool.usage()?.peak_reserved - before)
}

/// A decoder's layers, in which each row of a batch needs at most 368 KiB.
fn layers(stream: &Stream, batch: usize) -> Result<cuda_rt::DeviceBuffer<u8>> {
    let new = |kib: usize| stream.zeros::<u8>(batch * kib * 1024);
    let mut hidden = new(16)?;
    for _ in 0..4 {
        let attended = (new(16)?, new(48)?, new(128)?, new(16)?).3;
        let mlp = (attended, new(112)?, new(112)?, new(112)?).3;
        hidden = (mlp, new(16)?).1;
    }
    let mut tokens = stream.alloc(batch)?;
    stream.copy(&mut tokens, hidden.slice(..batch)?).map(|()| tokens)
}

fn graph_memory(all: &All) -> Result<()> {
    let (stream, rising) = (all.ours.stream(), Vec::from_iter(1..=64));
    let mut shuffled = rising.clone();
    fastrand::Rng::with_seed(0).shuffle(&mut shuffled);
    let falling = rising.iter().rev().copied().collect();
    for (order, batches) in [("falling", falling), ("shuffled", shuffled), ("rising", rising)] {
        let pool = GraphPool::new(stream.device());
        let used = || stream.device().pool().usage().map(|usage| usage.used);
        stream.device().pool().trim()?;
        let before = used()?;
        let capture = |batch| pool.capture(&stream, |stream| layers(stream, batch));
        let graphs = batches.into_iter().map(capture).collect::<Result<Vec<_>>>()?;
        graphs.iter().try_for_each(|(graph, _)| stream.replay(graph))?;
        println!(
            "64 graphs in one pool, {order} | {:.1} MiB",
            (used()? - before) as f64 / MIB as f64
        );
    }
    let growing = |stream: &Stream| {
        (0..2000).try_for_each(|nth| stream.zeros::<u8>(MIB + nth * 16384).map(drop))
    };
    let [eager, captured] =
        [peak(all, || growing(&stream))?, peak(all, || stream.capture(growing))?];
    let ratio = captured as f64 / eager as f64;
    println!(
        "2,000 growing temporaries | eager {} MiB | captured {} MiB {ratio:.2}x",
        eager / MIB,
        captured / MIB
    );
    Ok(())
}

/// The total rate of threads that allocate and drop on streams of their own, against one thread's.
fn many_threads(all: &All) {
    let (_, sizes) = RANDOM[1];
    let contender = |name, threads: usize| -> Contender<'_> {
        let round = move || {
            let start_together = Barrier::new(threads);
            let client = |seed| {
                let mut trace = Trace::new(&all.ours, seed);
                (0..TRACE).for_each(|_| trace.step(&all.ours, sizes, false));
                start_together.wait();
                time(TRACE, || trace.step(&all.ours, sizes, false))
            };
            let slowest = std::thread::scope(|scope| {
                let client = &client;
                let handles = Vec::from_iter(
                    (0..threads as u64).map(|seed| scope.spawn(move || client(seed))),
                );
                handles.into_iter().map(|handle| handle.join().unwrap()).fold(0.0, f64::max)
            });
            slowest / threads as f64
        };
        (name, Box::new(round))
    };
    let pair = vec![contender("1 thread", 1), contender("16 threads", 16)];
    compare("allocate and drop, time divided by all threads' steps", 11, None, pair);
}

pub fn run(all: &All) {
    for (name, sizes) in RANDOM {
        for (launches, what) in [(false, "allocate and drop"), (true, "allocate, launch and drop")]
        {
            let _keeps_its_memory = RawPool::new();
            let pair = vec![timed(&all.raw, sizes, launches), timed(&all.ours, sizes, launches)];
            compare(&format!("{what}, {name} sizes"), 201, None, pair);
        }
    }
    for (name, sizes) in RANDOM.into_iter().chain([GROWING]) {
        print!("peak of reserved MiB for three seeds, {name} sizes");
        for seed in 0..3 {
            let raw_pool = RawPool::new();
            run_trace(&all.raw, sizes, seed);
            let trace = || {
                run_trace(&all.ours, sizes, seed);
                Ok(())
            };
            let (raw, ours) = (raw_pool.peak(), peak(all, trace).unwrap());
            print!(" | raw {}, cuda-rt {} {:.2}x", raw / MIB, ours / MIB, ours as f64 / raw as f64);
        }
        println!();
    }
    graph_memory(all).unwrap();
    many_threads(all);
}
