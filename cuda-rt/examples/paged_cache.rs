//! A paged cache that grows in place. Two streams each extend a sequence in it, while a third swaps
//! their cold pages out to pinned memory.
//!
//! Each use names its own pages, so the streams wait for each other only when a page changes hands.

use std::collections::VecDeque;

use cuda_rt::args::{Reaching, Unordered};
use cuda_rt::host::HostBuffer;
use cuda_rt::scatter::Piece;
use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{Device, Kernel, LaunchConfig, Loan, Module, Result, Stream, nvrtc};

/// In elements.
const PAGE: usize = 1 << 16;
/// A step works on so many of a sequence's latest pages. Older ones are cold.
const WINDOW: usize = 4;
const STEPS: usize = 100;
const SWAP_EVERY: usize = 6;

/// Each block has one page. It starts the newest, and adds 1 to the others.
const SOURCE: &str = r#"
extern "C" __global__ void step(unsigned *cache, const size_t *table, size_t page, unsigned first) {
    unsigned *own = cache + table[blockIdx.x] * page;
    for (size_t i = threadIdx.x; i < page; i += blockDim.x)
        own[i] = blockIdx.x == gridDim.x - 1 ? first : own[i] + 1;
}"#;

struct Cache {
    memory: GrowableBuffer<u32>,
    free: VecDeque<usize>,
}

impl Cache {
    fn take_page(&mut self) -> Result<usize> {
        let count = self.memory.len() / PAGE;
        match self.free.pop_front() {
            Some(page) => Ok(page),
            None => self.memory.resize((count + 1) * PAGE).map(|()| count),
        }
    }
}

struct Sequence {
    stream: Stream,
    /// Its pages in the cache, oldest first.
    pages: Vec<usize>,
    /// The page of the swap space that the oldest will go to.
    next_place: usize,
}

impl Sequence {
    fn step(&mut self, kernel: &Kernel, cache: &mut Cache) -> Result<()> {
        let first = 1000 * (self.next_place + self.pages.len()) as u32;
        self.pages.push(cache.take_page()?);
        let hot = &self.pages[self.pages.len().saturating_sub(WINDOW)..];
        let loan = |page: &usize| cache.memory.slice_mut(page * PAGE..(page + 1) * PAGE);
        let loans = hot.iter().map(|page| loan(page).map(Loan::write));
        let (loans, table) = (loans.collect::<Result<Vec<_>>>()?, self.stream.upload(hot)?);
        // SAFETY: the kernel touches only the pages in the table, which the loans order.
        unsafe {
            let arguments = (Unordered::new(&cache.memory), &table, PAGE, first);
            self.stream.launch(
                kernel,
                LaunchConfig::new(hot.len(), 1024),
                Reaching(arguments, &loans),
            )
        }
    }

    /// Gives up all but the latest pages, and says where they belong in the swap space.
    fn evict(&mut self, keep: usize) -> impl Iterator<Item = Piece> {
        self.pages.drain(..self.pages.len().saturating_sub(keep)).map(|page| {
            self.next_place += 1;
            Piece { to: (self.next_place - 1) * PAGE, from: page * PAGE, len: PAGE }
        })
    }
}

fn main() -> Result<()> {
    let device = Device::new(0)?;
    let module = Module::load(&device, nvrtc::Program::new(SOURCE).compile(&device)?)?;
    let (kernel, swapper) = (module.kernel("step")?, Stream::new(&device)?);
    let sequence = |next_place| {
        Stream::new(&device).map(|stream| Sequence { stream, pages: Vec::new(), next_place })
    };
    let mut sequences = [sequence(0)?, sequence(STEPS)?];

    // Addresses for all the device's memory, and none of that memory yet.
    let memory = GrowableBuffer::with_capacity(&device, device.memory()?.total / size_of::<u32>())?;
    let mut cache = Cache { memory, free: VecDeque::new() };
    let mut swap = HostBuffer::<u32>::zeros(&device, 2 * STEPS * PAGE)?;

    for step in 1..=STEPS {
        sequences.iter_mut().try_for_each(|sequence| sequence.step(&kernel, &mut cache))?;
        if step % SWAP_EVERY == 0 || step == STEPS {
            let keep = if step == STEPS { 0 } else { WINDOW };
            let cold = Vec::from_iter(sequences.iter_mut().flat_map(|it| it.evict(keep)));
            swapper.copy_many(&mut swap, &cache.memory, &cold)?;
            // Whoever writes one of these next is ordered after the copy.
            cache.free.extend(cold.iter().map(|piece| piece.from / PAGE));
        }
    }
    let (pages, most_bytes) = (cache.memory.len() / PAGE, cache.memory.mapped_bytes());
    cache.memory.resize(0)?;

    for (place, page) in swap.map()?.chunks(PAGE).enumerate() {
        let later_steps = (STEPS - 1 - place % STEPS).min(WINDOW - 1);
        assert!(page.iter().all(|&element| element as usize == 1000 * place + later_steps));
    }
    device.synchronize()?;
    assert_eq!(cache.memory.mapped_bytes(), 0);
    println!("{} pages passed through a cache of {pages} ({} MiB)", 2 * STEPS, most_bytes >> 20);
    Ok(())
}
