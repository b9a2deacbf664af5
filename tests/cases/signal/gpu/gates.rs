//! Gates. A call that blocks behind one never returns, so the time limit is these cases' check too.

use cuda_rt::{
    CacheConfig, ErrorKind, HostSignal, LaunchConfig, Limit, ManagedBuffer, MemOp, MemOpBatch,
    Module, PinnedBuffer, Result, Signal, Stream, Until, nvrtc,
};
use cuda_tests::{Case, Outcome, case, cases};

use crate::support::{A_WHILE, PATIENCE};
use crate::support::{Gpu, load, refused, stirred};

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        work_waits_until_the_gate_opens_on_any_thread,
        every_drop_behind_a_gate_returns,
        every_drop_behind_a_signal_wait_returns,
        every_call_that_only_queues_returns_behind_a_gate,
        every_blocking_call_behind_a_gate_is_refused,
        a_stream_that_depends_on_a_held_one_is_held_too,
        a_full_queue_of_launches_or_batches_is_refused,
        a_full_queue_of_copies_or_long_graphs_is_refused,
        only_work_behind_a_closed_gate_fills_the_queue,
    ];
    cases.extend(["LAZY", "EAGER"].map(|mode| {
        case!(a_first_launch_behind_a_gate_completes).variant(mode).env("CUDA_MODULE_LOADING", mode)
    }));
    cases.into_iter().map(Case::unsanitized).collect()
}

const ROOM: u32 = cuda_tests::rig::ROOM as u32;
/// More than is staged in one piece.
const LARGE: usize = 4 << 20;

const KERNELS: &str = r#"
extern "C" __global__ void one(unsigned *out) { *out = 1; }

extern "C" __global__ void deep(unsigned *out, unsigned at) {
    volatile unsigned stack[2048];
    for (unsigned i = 0; i < 2048; i++) stack[i] = i * 3;
    *out = stack[at];
}

struct Bulk { unsigned words[1000]; };
extern "C" __global__ void bulky(unsigned *out, Bulk bulk) { *out += bulk.words[999]; }
"#;

#[track_caller]
fn deadlocks<T>(result: Result<T, impl Into<cuda_rt::Error>>) {
    refused(result, ErrorKind::WouldDeadlock, &["gate", "open it"]);
}

fn single() -> LaunchConfig {
    LaunchConfig::new(1, 1)
}

fn work_waits_until_the_gate_opens_on_any_thread() -> Outcome {
    let gpu = Gpu::new()?;
    let (stream, passed) = (&gpu.stream, HostSignal::new(&gpu.device, 0u32)?);
    let mut gates = Vec::new();
    for count in 1..=3 {
        gates.push(stream.gate()?);
        stream.mem_op(MemOp::write(&passed, count))?;
    }
    let stands_at = |count| -> Outcome {
        passed.wait_timeout(Until::AtLeast(count), PATIENCE)?;
        std::thread::sleep(A_WHILE);
        assert_eq!((passed.load(), stream.is_idle()?), (count, false));
        Ok(())
    };
    stands_at(0)?;
    gates.remove(0).open();
    stands_at(1)?;
    drop(gates.remove(0));
    stands_at(2)?;

    let last = gates.remove(0).into_send();
    let opener = std::thread::spawn(move || {
        std::thread::sleep(A_WHILE);
        last.open();
    });
    stream.synchronize()?;
    assert_eq!(passed.load(), 3);
    assert!(opener.join().is_ok());
    Ok(())
}

/// Drops one handle of each kind with work pending on it, while `hold`'s value holds the stream.
fn drop_everything<H>(hold: impl FnOnce(&Stream) -> Result<H>, open: impl FnOnce(H)) -> Outcome {
    let gpu = Gpu::new()?;
    let (device, held, reader) = (gpu.device.clone(), gpu.new_stream()?, gpu.new_stream()?);
    let module = load(&device, KERNELS)?;
    let (one, unused_module) = (module.kernel("one")?, load(&device, KERNELS)?);
    let (mut buffer, mut result) = (held.zeros::<u32>(1)?, held.zeros::<u32>(1)?);
    let mut managed = ManagedBuffer::<u32>::zeros(&device, 1)?;
    let unused_managed = ManagedBuffer::<u32>::zeros(&device, 1)?;
    let pinned = PinnedBuffer::<u32>::zeros(&device, 1)?;
    // Too large for the pool to keep.
    let unused_pinned = PinnedBuffer::<u8>::zeros(&device, 257 << 20)?;
    let signals = (Signal::new(&device, 0u32)?, HostSignal::new(&device, 0u64)?);
    let mut batch: MemOpBatch =
        [MemOp::write(&signals.0, 1), MemOp::write(&signals.1, 1)].into_iter().collect();
    let (graph, ()) = held.capture(|stream| gpu.stir(stream, buffer.view_mut(), 2))?;
    let (idle_graph, ()) = reader.capture(|stream| gpu.spin(stream, A_WHILE))?;
    held.replay(&graph)?;
    reader.replay(&idle_graph)?;
    device.synchronize()?;

    let hold = hold(&held)?;
    // SAFETY: the kernel writes one word.
    unsafe { held.launch(&one, single(), (&mut buffer,)) }?;
    held.replay(&graph)?;
    held.copy(&mut managed, &buffer)?;
    let transfer = held.download_async(pinned, &buffer)?;
    let (span, ()) = held.track(|stream| stream.mem_ops(&mut batch))?;
    reader.copy(&mut result, &managed)?;
    let (event, end) = (held.record_timed()?, reader.record()?);
    let future = signals.1.when(Until::Equal(1));

    drop((unused_module, unused_managed, unused_pinned, idle_graph));
    drop((one, module, graph, buffer, managed));
    drop((transfer, span, event, future, batch, signals, held, reader, gpu));
    let later = Stream::new(&device)?;
    drop(device);
    assert!(!end.is_complete()?);
    open(hold);
    assert_eq!(later.download(&result)?, [stirred(1, 2)]);
    Ok(())
}

fn every_drop_behind_a_gate_returns() -> Outcome {
    drop_everything(Stream::gate, drop)
}

fn every_drop_behind_a_signal_wait_returns() -> Outcome {
    let hold = |stream: &Stream| {
        let go = HostSignal::new(stream.device(), 0u32)?;
        stream.mem_op(MemOp::wait(&go, Until::Equal(1))).map(|()| go)
    };
    drop_everything(hold, |go| go.store(1))
}

fn every_call_that_only_queues_returns_behind_a_gate() -> Outcome {
    let gpu = Gpu::new()?;
    let (device, stream) = (&gpu.device, &gpu.stream);
    let mut small = stream.alloc::<u32>(4)?;
    let (graph, ()) = stream.capture(|stream| gpu.stir(stream, small.view_mut(), 3))?;
    let gate = stream.gate()?;
    // The output shows which call hung.
    dbg!(stream.upload_into(&mut small, &[1; 4]))?;
    let mut medium = dbg!(stream.upload(&vec![2u32; 1 << 18]))?;
    let mut zeros = dbg!(stream.zeros::<u64>(1 << 20))?;
    dbg!(stream.fill(zeros.slice_mut(1..)?, 0x0102_0304_0506_0708))?;
    dbg!(stream.copy(medium.slice_mut(..4)?, &small))?;
    let pinned = dbg!(PinnedBuffer::zeros(device, 5))?;
    let transfer = dbg!(stream.download_async(pinned, medium.slice(..5)?))?;
    let signal = dbg!(Signal::new(device, 1u32))?;
    dbg!(stream.mem_op(MemOp::wait(&signal, Until::Equal(1))))?;
    dbg!(ManagedBuffer::<u8>::zeros(device, 1))?;
    dbg!(stream.callback(|| ()))?;
    dbg!(stream.replay(&graph))?;
    dbg!(device.pool().trim())?;
    assert!(!transfer.event().is_complete()?);

    gate.open();
    assert_eq!(*transfer.wait()?, [1, 1, 1, 1, 2]);
    assert_eq!(stream.download(&small)?, [stirred(1, 3); 4]);
    assert_eq!(stream.download(zeros.slice(..2)?)?, [0, 0x0102_0304_0506_0708]);
    Ok(())
}

/// `stream` stands behind a gate of this thread.
fn check_stream_refuses(stream: &Stream, managed: &mut ManagedBuffer<u32>) -> Outcome {
    let (small, mut large) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(LARGE)?);
    let start = stream.record_timed()?;
    let (span, ()) = stream.track(|stream| stream.fill(&mut *managed, 7))?;
    let end = stream.record_timed()?;
    deadlocks(stream.synchronize());
    deadlocks(stream.download(&small));
    deadlocks(stream.download(&large));
    deadlocks(stream.upload_into(&mut large, &vec![1; LARGE]));
    deadlocks(stream.download_async(PinnedBuffer::zeros(stream.device(), 1)?, &small)?.wait());
    deadlocks(stream.run_if(&small, |_| Ok(())));
    deadlocks(end.wait());
    deadlocks(end.elapsed_since(&start));
    deadlocks(span.wait());
    deadlocks(managed.map());
    refused(end.wait_timeout(A_WHILE), ErrorKind::TimedOut, &[]);
    refused(span.wait_timeout(A_WHILE), ErrorKind::TimedOut, &[]);
    Ok(())
}

fn every_blocking_call_behind_a_gate_is_refused() -> Outcome {
    let gpu = Gpu::new()?;
    let (device, free) = (&gpu.device, gpu.new_stream()?);
    let image = nvrtc::Program::new(KERNELS).compile(device)?;
    let mut managed = ManagedBuffer::zeros(device, 1)?;
    let before = gpu.stream.record()?;

    let gate = gpu.stream.gate()?;
    check_stream_refuses(&gpu.stream, &mut managed)?;
    deadlocks(device.synchronize());
    deadlocks(device.set_limit(Limit::StackSize, 4096));
    deadlocks(device.set_cache_config(CacheConfig::PreferL1));
    deadlocks(Module::load(device, &image));
    deadlocks(gpu.module.kernel("mix"));
    gpu.module.kernel("stir")?; // Loaded already.
    before.wait()?;
    assert_eq!(free.download(&free.upload(&[5u32])?)?, [5]);

    gate.open();
    device.synchronize()?;
    assert_eq!(*managed.map()?, [7]);
    Ok(())
}

fn a_stream_that_depends_on_a_held_one_is_held_too() -> Outcome {
    let gpu = Gpu::new()?;
    let (by_buffer, by_event, reader) = (gpu.new_stream()?, gpu.new_stream()?, gpu.new_stream()?);
    let mut managed = ManagedBuffer::zeros(&gpu.device, 1)?;
    let (mut first, mut second) = (gpu.stream.zeros::<u32>(1)?, by_buffer.zeros::<u32>(1)?);

    let gate = gpu.stream.gate()?;
    gpu.stream.fill(&mut first, 9)?;
    deadlocks(reader.download(&first));
    by_buffer.copy(&mut second, &first)?;
    by_event.wait_for(&by_buffer.record()?)?;
    check_stream_refuses(&by_event, &mut managed)?;
    check_stream_refuses(&by_buffer, &mut managed)?;

    gate.open();
    assert_eq!(by_event.download(&second)?, [9]);
    Ok(())
}

/// Repeats `queue` behind a gate until it is refused, lets it all run, and gives the count.
pub fn fill_queue(
    stream: &Stream,
    what: &str,
    mut queue: impl FnMut() -> Result<()>,
) -> Result<u32> {
    println!("filling the queue with {what}");
    let (gate, mut count) = (stream.gate()?, 0);
    let error = loop {
        match queue() {
            Ok(()) => count += 1,
            Err(error) => break error,
        }
    };
    refused(Err::<(), _>(error), ErrorKind::WouldDeadlock, &["gate has room for"]);
    assert!(count > 0, "no {what} fit");
    gate.open();
    stream.synchronize().map(|()| count)
}

fn a_full_queue_of_launches_or_batches_is_refused() -> Outcome {
    let gpu = Gpu::new()?;
    let (stream, bulky) = (&gpu.stream, gpu.kernel(KERNELS, "bulky")?);
    let (mut data, mut sum) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let (graph, ()) = stream.capture(|stream| gpu.stir(stream, data.view_mut(), 1))?;
    let stirs = fill_queue(stream, "launches", || gpu.stir(stream, data.view_mut(), 1))?
        + fill_queue(stream, "replays", || stream.replay(&graph))?;
    assert_eq!(stirs, ROOM + ROOM / 5);
    assert_eq!(stream.download(&data)?, [(0..stirs).fold(0, |value, _| stirred(value, 1))]);

    let bulk = [[[1u32; 10]; 10]; 10];
    // SAFETY: the kernel takes 1,000 words by value, and adds to one.
    let launch = || unsafe { stream.launch(&bulky, single(), (&mut sum, bulk)) };
    let count = fill_queue(stream, "launches with 4 KB of arguments", launch)?;
    assert_eq!(count, ROOM);
    assert_eq!(stream.download(&sum)?, [count]);

    let word = HostSignal::new(&gpu.device, 0u32)?;
    let mut batch = (1..=255).map(|value| MemOp::write(&word, value)).collect();
    assert_eq!(fill_queue(stream, "full batches", || stream.mem_ops(&mut batch))?, ROOM / 16);
    assert_eq!(word.load(), 255);
    Ok(())
}

fn a_full_queue_of_copies_or_long_graphs_is_refused() -> Outcome {
    let gpu = Gpu::new()?;
    let stream = &gpu.stream;
    let (mut from, mut to) = (stream.zeros::<u32>(64)?, stream.zeros::<u32>(64)?);
    assert_eq!(fill_queue(stream, "fills", || stream.fill(&mut to, 1))?, ROOM);
    assert_eq!(fill_queue(stream, "uploads", || stream.upload_into(&mut from, &[2; 64]))?, ROOM);
    assert_eq!(fill_queue(stream, "copies", || stream.copy(&mut to, &from))?, ROOM);
    assert_eq!(fill_queue(stream, "timed events", || stream.record_timed().map(drop))?, ROOM);
    let (graph, ()) =
        stream.capture(|stream| (0..100).try_for_each(|_| gpu.stir(stream, to.view_mut(), 1)))?;
    let stirs = 100 * fill_queue(stream, "replays of 100 launches", || stream.replay(&graph))?;
    assert_eq!(stream.download(&to)?, [(0..stirs).fold(2, |value, _| stirred(value, 1)); 64]);
    Ok(())
}

fn only_work_behind_a_closed_gate_fills_the_queue() -> Outcome {
    let gpu = Gpu::new()?;
    let stream = &gpu.stream;
    let mut data = stream.zeros::<u32>(1)?;
    let mut gate = stream.gate()?;
    for _ in 0..5 {
        (0..100).try_for_each(|_| gpu.stir(stream, data.view_mut(), 1))?;
        let round = stream.record()?;
        // The next gate closes before the last one opens.
        std::mem::replace(&mut gate, stream.gate()?).open();
        round.wait()?;
    }
    gate.open();
    assert_eq!(stream.download(&data)?, [(0..500).fold(0, |value, _| stirred(value, 1))]);
    Ok(())
}

fn a_first_launch_behind_a_gate_completes() -> Outcome {
    let gpu = Gpu::new()?;
    let module = load(&gpu.device, KERNELS)?;
    let (one, deep) = (module.kernel("one")?, module.kernel("deep")?);
    assert!(gpu.device.limit(Limit::StackSize)? >= 8192);
    let mut out = gpu.stream.alloc::<u32>(2)?;
    let gate = gpu.stream.gate()?;
    // SAFETY: each kernel writes one word, and the index is within the stack array.
    unsafe {
        gpu.stream.launch(&one, single(), (out.slice_mut(..1)?,))?;
        gpu.stream.launch(&deep, single(), (out.slice_mut(1..)?, 2047u32))?;
    }
    gate.open();
    assert_eq!(gpu.stream.download(&out)?, [1, 2047 * 3]);
    Ok(())
}
