//! A busy server: threads and a tokio runtime mix every kind of call, and check all their data.
//!
//! `CUDA_TESTS_SOAK_SECONDS` sets how long each seed runs.

mod descriptors;
mod flatness;
mod foreign;
mod guards;
mod libraries;
mod monitor;
mod placement;
mod requests;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::thread;
use std::time::Duration;

use cuda_rt::partition::Partition;
use cuda_rt::{Device, DeviceBuffer, ErrorKind, Graph, Result, Stream};
use descriptors::BulkCopies;
use requests::Client;

use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, block_on};

const THREADS: usize = 16;
const TASKS: usize = 8;
const TOKIO_WORKERS: usize = 4;
/// The length of the weights, and the most of an ordinary request.
const LEN: usize = 4096;
const WEIGHT: u32 = 2;

/// Three seeds that end well, and one that ends in a kernel fault.
///
/// `check_closed` runs when every handle has been dropped, to look for leaks in the driver.
pub fn cases(check_closed: fn()) -> Vec<Case> {
    let seconds = std::env::var("CUDA_TESTS_SOAK_SECONDS").map_or(Ok(2), |text| text.parse());
    let length = Duration::from_secs(seconds.expect("CUDA_TESTS_SOAK_SECONDS should be a number"));
    let case = |name, seed, length, ends_in_fault| {
        let soak = move || {
            run(seed, length, ends_in_fault)?;
            if !ends_in_fault {
                check_closed();
            }
            Ok(())
        };
        let case = Case::in_module(module_path!(), name, soak);
        cuda_tests::libraries::on_loopback(case)
            // By default glibc keeps each thread's largest freed blocks, which would look like a leak.
            .env("MALLOC_MMAP_THRESHOLD_", "131072")
            .limit(length + monitor::LONGEST_STALL * 2)
            .alone()
            .cached()
    };
    let healthy = (1..=3)
        .map(|seed| case("data_is_right_and_memory_flat", seed, length, false).variant(seed));
    healthy
        .chain([case("every_thread_gets_a_fault", 4, length.min(Duration::from_secs(3)), true)
            .places_faults()])
        .chain(flatness::cases())
        .collect()
}

/// What all clients share.
struct Server {
    device: Device,
    kernels: Kernels,
    bulk_copies: Option<BulkCopies>,
    /// None on a driver that is too old for them.
    partitions: Vec<Partition>,
    weights: DeviceBuffer<u32>,
    libraries: Option<libraries::Libraries>,
    pool: cuda_rt::GraphPool,
    cache: placement::PagedCache,
    /// Any client may queue work here.
    common_stream: Stream,
    /// Adds 1 to `counter`.
    count: Graph,
    counter: DeviceBuffer<u32>,
    replays: AtomicU32,
    /// A buffer that one client has left for the next, with the value of its elements.
    mailbox: Mutex<Option<(DeviceBuffer<u32>, u32)>>,
    /// Written for `Device::synchronize`, which CUDA does not allow during the foreign capture.
    foreign_capture: RwLock<()>,
    is_stopping: AtomicBool,
    /// For each client: how many requests it has served, and the kind of the one in hand.
    progress: [(AtomicU64, AtomicU32); THREADS + TASKS],
}

impl Server {
    fn new() -> Result<Self> {
        let device = Device::new(0)?;
        let (kernels, common_stream) = (Kernels::load(&device)?, Stream::new(&device)?);
        let mut counter = common_stream.zeros(1)?;
        let (count, ()) =
            common_stream.capture(|stream| kernels.add(stream, counter.view_mut(), 1))?;
        common_stream.copy_many(&mut counter, &common_stream.alloc(0)?, &[])?;
        kernels.dawdle(&common_stream, 1)?;
        common_stream.synchronize()?;
        Ok(Self {
            pool: cuda_rt::GraphPool::new(&device),
            cache: placement::PagedCache::new(&device)?,
            libraries: libraries::Libraries::new(&device)?,
            weights: common_stream.upload(&[WEIGHT; LEN])?,
            bulk_copies: BulkCopies::load(&device)?,
            partitions: match Partition::split(&device, &[2]) {
                Err(error) if error.kind() == ErrorKind::Unsupported => Vec::new(),
                parts => parts?,
            },
            replays: AtomicU32::new(0),
            mailbox: Mutex::new(None),
            foreign_capture: RwLock::new(()),
            is_stopping: AtomicBool::new(false),
            progress: Default::default(),
            device,
            kernels,
            common_stream,
            count,
            counter,
        })
    }
}

fn run(seed: u64, length: Duration, ends_in_fault: bool) -> Outcome {
    println!("seed {seed}");
    let server = Arc::new(Server::new()?);
    let crash_stream = Stream::new(&server.device)?;
    let tokio =
        tokio::runtime::Builder::new_multi_thread().worker_threads(TOKIO_WORKERS).build()?;
    let serve = |id: usize| Client::serve(server.clone(), id, seed, id < THREADS);
    let threads =
        Vec::from_iter((0..THREADS).map(serve).map(|client| thread::spawn(|| block_on(client))));
    let tasks = Vec::from_iter((THREADS..THREADS + TASKS).map(|id| tokio.spawn(serve(id))));
    let foreigner = thread::spawn({
        let server = server.clone();
        move || foreign::capture_again_and_again(&server)
    });

    let has_ended = |id: usize| match id.checked_sub(THREADS) {
        None => threads[id].is_finished(),
        Some(task) => tasks[task].is_finished(),
    };
    let samples = monitor::watch(&server, length, &has_ended)?;
    match ends_in_fault {
        true => server.kernels.crash(&crash_stream)?,
        false => server.is_stopping.store(true, SeqCst),
    }
    monitor::await_end(&server, &has_ended);
    server.is_stopping.store(true, SeqCst);
    let mut outcomes =
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().expect("no panic")));
    outcomes.extend(tasks.into_iter().map(|task| tokio.block_on(task).expect("no panic")));
    let foreign_captures = foreigner.join().expect("no panic");

    if ends_in_fault {
        for outcome in outcomes {
            let error = outcome.expect_err("only the fault ends a client");
            assert_eq!(error.kind(), ErrorKind::DeviceFault, "{error}");
        }
        return Ok(());
    }
    outcomes.into_iter().collect::<Result<()>>()?;
    let (captures, replays) = (foreign_captures?, server.replays.load(SeqCst));
    println!("{captures} foreign captures, {replays} replays of the shared graph");
    assert!(captures > 0 && replays > 0);
    assert_eq!(crash_stream.download(&server.counter)?, [replays]);
    flatness::assert_flat(&samples);

    let device = server.device.clone();
    drop(Arc::into_inner(server).expect("every client has ended"));
    device.pool().trim()?;
    assert_eq!(device.pool().usage()?.used, 0, "buffers have leaked");
    Ok(())
}
