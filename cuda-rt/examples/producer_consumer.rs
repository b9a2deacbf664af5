//! Two streams pass blocks through a ring of two slots, kept in step by signals alone.
//!
//! A buffer passed as `&ring` or `&mut ring` would be ordered between the streams for us, with
//! events. Here the kernels get its raw address, so only the two counters order them.

use cuda_rt::{Device, LaunchConfig, MemOp, Module, Signal, Stream, Until, nvrtc};

const SOURCE: &str = r#"
__device__ void dawdle() {
    for (long long start = clock64(); clock64() - start < 200000;) {}
}

// The two take turns at being slow, so each would overtake the other if it could.
extern "C" __global__ void produce(unsigned *slot, unsigned round) {
    if (round / 16 % 2 == 0) dawdle();
    slot[threadIdx.x] = round * blockDim.x + threadIdx.x;
}

extern "C" __global__ void consume(unsigned *out, const volatile unsigned *slot, unsigned round) {
    if (round / 16 % 2 == 1) dawdle();
    out[round * blockDim.x + threadIdx.x] = slot[threadIdx.x];
}"#;

const ROUNDS: u32 = 256;
const SLOTS: u32 = 2;
const BLOCK: usize = 128;

fn main() -> cuda_rt::Result<()> {
    let device = Device::new(0)?;
    let module = Module::load(&device, nvrtc::Program::new(SOURCE).compile(&device)?)?;
    let (produce, consume) = (module.kernel("produce")?, module.kernel("consume")?);
    let (producer, consumer) = (Stream::new(&device)?, Stream::new(&device)?);

    let (filled, emptied) = (Signal::new(&device, 0u32)?, Signal::new(&device, 0u32)?);
    let ring = producer.zeros::<[u32; BLOCK]>(SLOTS as usize)?;
    let mut out = consumer.zeros::<u32>(ROUNDS as usize * BLOCK)?;
    let config = LaunchConfig::new(1, BLOCK);

    for round in 0..ROUNDS {
        let slot = ring.slice((round % SLOTS) as usize..)?.as_raw();

        if round >= SLOTS {
            producer.mem_op(MemOp::wait(&emptied, Until::AtLeast(round - SLOTS + 1)))?;
        }
        // SAFETY: the slot has `BLOCK` elements and outlives the work. Its last reader has finished.
        unsafe { producer.launch(&produce, config, (slot, round)) }?;
        producer.mem_op(MemOp::write(&filled, round + 1))?;

        consumer.mem_op(MemOp::wait(&filled, Until::AtLeast(round + 1)))?;
        // SAFETY: the slot has been filled, and `out` has `BLOCK` elements for each round.
        unsafe { consumer.launch(&consume, config, (&mut out, slot, round)) }?;
        consumer.mem_op(MemOp::write(&emptied, round + 1))?;
    }

    assert!(consumer.download(&out)?.into_iter().eq(0..ROUNDS * BLOCK as u32));
    println!("{ROUNDS} blocks passed through {SLOTS} slots in order");
    Ok(())
}
