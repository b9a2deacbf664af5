//! How much memory the allocator takes and keeps, with default settings. It needs the GPU to itself.

use std::collections::HashMap;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cuda_rt::sys::driver as sys;
use cuda_rt::{DeviceBuffer, MemoryPool, Result, Stream};

use crate::All;
use crate::libraries::{Library, Ours, ok};
use crate::measure::{Contender, compare, time};
use crate::memory::RawPool;

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

const TRACES: [(&str, &str); 2] = [
    ("training", include_str!("../traces/training.txt")),
    ("serving", include_str!("../traces/serving.txt")),
];

/// Empties the pool, and starts its peaks again.
fn emptied_pool(ours: &Ours) -> Result<MemoryPool<'_>> {
    let pool = ours.device.pool();
    pool.trim()?;
    pool.reset_peaks()?;
    Ok(pool)
}

/// A step fills so many bytes of 64 MiB temporaries, drops them, and reads one result.
fn steps(ours: &Ours, stream: &Stream, bytes: usize) {
    const TEMPORARY: usize = 64 * MIB;
    let _keeps_its_memory = RawPool::new();
    let result = stream.zeros::<u32>(1).unwrap();
    let raw_stream = ours.stream();
    let raw_step = || {
        let on = raw_stream.as_raw();
        let mut temporaries = vec![0; bytes / TEMPORARY];
        let mut on_host = 0u32;
        // SAFETY: each address is used between its allocation and its free, on one stream.
        unsafe {
            for address in &mut temporaries {
                ok(sys::cuMemAllocAsync(address, TEMPORARY, on));
                ok(sys::cuMemsetD8Async(*address, 0, TEMPORARY, on));
            }
            temporaries.iter().for_each(|&address| ok(sys::cuMemFreeAsync(address, on)));
            ok(sys::cuMemcpyDtoHAsync_v2((&raw mut on_host).cast(), result.as_raw(), 4, on));
            ok(sys::cuStreamSynchronize(on));
        }
    };
    let our_step = || {
        let temporaries = (0..bytes / TEMPORARY).map(|_| stream.zeros::<u8>(TEMPORARY).unwrap());
        drop(Vec::from_iter(temporaries));
        stream.download(&result).unwrap();
    };
    let pair: Vec<Contender<'_>> =
        vec![("raw", Box::new(|| time(1, raw_step))), ("cuda-rt", Box::new(|| time(1, our_step)))];
    compare(&format!("a step with {} GiB of temporaries", bytes / GIB), 21, None, pair);
}

fn first_allocation(ours: &Ours, stream: &Stream, count: usize, bytes: usize) {
    let raw_stream = ours.stream();
    let raw = || {
        let _emptied_afterwards = RawPool::new();
        let mut addresses = vec![0; count];
        let on = raw_stream.as_raw();
        // SAFETY: the addresses are writable.
        let allocate = |address| ok(unsafe { sys::cuMemAllocAsync(address, bytes, on) });
        let start = Instant::now();
        addresses.iter_mut().for_each(|address| allocate(address));
        let seconds = start.elapsed().as_secs_f64();
        // SAFETY: each was allocated on this stream.
        addresses.iter().for_each(|&address| ok(unsafe { sys::cuMemFreeAsync(address, on) }));
        raw_stream.synchronize().unwrap();
        seconds
    };
    let our = || {
        let start = Instant::now();
        let buffers = Vec::from_iter((0..count).map(|_| stream.alloc::<u8>(bytes).unwrap()));
        let seconds = start.elapsed().as_secs_f64();
        drop(buffers);
        ours.device.pool().trim().unwrap();
        seconds
    };
    let pair: Vec<Contender<'_>> = vec![("raw", Box::new(raw)), ("cuda-rt", Box::new(our))];
    compare(&format!("a first allocation of {count} x {} MiB", bytes / MIB), 3, None, pair);
}

fn survivors(ours: &Ours, stream: &Stream, kept_bytes: usize, dropped_bytes: usize) -> Result<()> {
    let pool = emptied_pool(ours)?;
    let mut dropped = Vec::new();
    let mut kept = Vec::new();
    for _ in 0..(8 * GIB / dropped_bytes).min(400) {
        dropped.push(stream.alloc::<u8>(dropped_bytes)?);
        kept.push(stream.alloc::<u8>(kept_bytes)?);
    }
    drop(dropped);
    pool.trim()?;
    let usage = pool.usage()?;
    println!(
        "{} survivors of {} KiB between dropped ones of {} KiB | reserved {:.2}x used, {} KiB each",
        kept.len(),
        kept_bytes >> 10,
        dropped_bytes >> 10,
        usage.reserved as f64 / usage.used as f64,
        (usage.reserved / kept.len()) >> 10
    );
    Ok(())
}

/// Replays a trace of `traces/traces.py`, with work on each buffer. Returns the peak of reserved bytes.
fn replay(ours: &Ours, stream: &Stream, trace: &str) -> Result<usize> {
    let pool = emptied_pool(ours)?;
    let mut dropped_after = HashMap::<usize, Vec<DeviceBuffer<u8>>>::new();
    let mut number = 0;
    for line in trace.lines() {
        let Some((bytes, outlives)) = line.split_once(' ') else {
            stream.synchronize()?;
            continue;
        };
        let buffer = stream.zeros(bytes.parse().unwrap())?;
        dropped_after.entry(number + outlives.parse::<usize>().unwrap()).or_default().push(buffer);
        dropped_after.remove(&number);
        number += 1;
    }
    Ok(pool.usage()?.peak_reserved)
}

/// PyTorch's peaks with its own allocator, and with expandable segments.
fn pytorch_peaks(name: &str, trace: &str) -> Option<[usize; 2]> {
    let file = std::env::temp_dir().join(format!("cuda-rt-{}-{name}.txt", std::process::id()));
    std::fs::write(&file, trace).ok()?;
    let peak = |is_expandable| {
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("../traces/traces.py"), "replay"]).arg(&file);
        python.env("PYTORCH_CUDA_ALLOC_CONF", format!("expandable_segments:{is_expandable}"));
        String::from_utf8(python.output().ok()?.stdout).ok()?.trim().parse().ok()
    };
    let peaks = std::thread::scope(|scope| {
        ["False", "True"]
            .map(|setting| scope.spawn(move || peak(setting)))
            .map(|thread| thread.join().unwrap())
    });
    std::fs::remove_file(file).ok()?;
    Some([peaks[0]?, peaks[1]?])
}

fn traces(ours: &Ours, stream: &Stream) -> Result<()> {
    for (name, trace) in TRACES {
        let peak = replay(ours, stream, trace)?;
        ours.device.pool().trim()?;
        print!("peak of reserved MiB, {name} trace | cuda-rt {}", peak / MIB);
        match pytorch_peaks(name, trace) {
            Some([own, expandable]) => println!(
                " | PyTorch {}, with expandable segments {} | {:.3}x the better",
                own / MIB,
                expandable / MIB,
                peak as f64 / own.min(expandable) as f64
            ),
            None => println!(" | PyTorch is not installed"),
        }
    }
    Ok(())
}

/// Fills a new buffer on one stream, and uses it on another after a kernel of `delay`.
fn pass_on(
    ours: &Ours,
    producer: &Stream,
    consumer: &Stream,
    bytes: usize,
    delay: Duration,
) -> Result<()> {
    let mut batch = producer.zeros::<u8>(bytes)?;
    ours.spin(consumer, delay);
    consumer.fill(&mut batch, 1)
}

fn threads_near_the_limit(ours: &Ours, stream: &Stream) -> Result<()> {
    emptied_pool(ours)?;
    let _weights = stream.alloc::<u8>(ours.device.memory()?.free - 9 * GIB)?;
    let calls = AtomicUsize::new(0);
    let failures = AtomicUsize::new(0);
    let start = Instant::now();
    let client = || {
        let streams = [ours.stream(), ours.stream()];
        while start.elapsed() < Duration::from_secs(2) {
            let outcome =
                pass_on(ours, &streams[0], &streams[1], 512 * MIB, Duration::from_millis(1));
            calls.fetch_add(1, Relaxed);
            failures.fetch_add(usize::from(outcome.is_err()), Relaxed);
        }
    };
    std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(client))));
    println!("16 threads with 512 MiB each, in 9 GiB | {failures:?} failures in {calls:?} calls");
    Ok(())
}

fn slow_consumer_and_then_idle(ours: &Ours, stream: &Stream) -> Result<()> {
    let pool = emptied_pool(ours)?;
    let consumer = ours.stream();
    for _ in 0..300 {
        pass_on(ours, stream, &consumer, 32 * MIB, Duration::from_millis(5))?;
    }
    println!(
        "one live 32 MiB buffer behind a slow consumer | {} MiB",
        pool.usage()?.peak_reserved / MIB
    );
    consumer.synchronize()?;
    for _ in 0..3 {
        drop(stream.zeros::<u8>(4 * GIB)?);
        stream.synchronize()?;
    }
    let unused = || pool.usage().map(|usage| (usage.reserved - usage.used) / MIB);
    let at_first = unused()?;
    std::thread::sleep(Duration::from_secs(10));
    println!(
        "reserved beyond what is used | {at_first} MiB after the last work | {} MiB 10 s later",
        unused()?
    );
    Ok(())
}

fn measure(ours: &Ours) -> Result<()> {
    let stream = ours.stream();
    traces(ours, &stream)?;
    for gib in [2, 4, 16] {
        steps(ours, &stream, gib * GIB);
    }
    emptied_pool(ours)?;
    for (count, bytes) in [(1, 32 * GIB), (64, 128 * MIB), (128, 16 * MIB)] {
        first_allocation(ours, &stream, count, bytes);
    }
    let sizes =
        [(2 * MIB, 24 * MIB), (5 * MIB / 2, 7 * MIB), (17 * MIB, 200 * MIB), (64 << 10, MIB)];
    for (kept_bytes, dropped_bytes) in sizes {
        survivors(ours, &stream, kept_bytes, dropped_bytes)?;
    }
    threads_near_the_limit(ours, &stream)?;
    slow_consumer_and_then_idle(ours, &stream)
}

pub fn run(all: &All) {
    measure(&all.ours).unwrap();
}
