//! Awaiting events, spans, signals and transfers.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use cuda_rt::{ErrorKind, HostSignal, MemOp, PinnedBuffer, Result, Stream, Until};
use cuda_tests::{Case, Outcome, block_on, cases};

use crate::support::{A_WHILE, PATIENCE};
use crate::support::{Gpu, refused};

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        every_kind_ends_after_its_work_on_each_executor,
        every_kind_ends_after_a_fault.alone(),
        a_lone_signal_future_ends_after_a_fault.alone(),
        cancelling_or_forgetting_leaves_the_work_running.plants_faults(),
        a_panicking_waker_harms_no_other_future,
        exit_with_futures_pending_is_silent.silent().plants_faults(),
    ];
    #[cfg(target_os = "linux")]
    cases.extend(cases![
        ten_thousand_pending_futures_share_one_thread,
        waiting_takes_little_cpu_and_idling_none.alone(),
        a_large_copy_sleeps_behind_another_threads_work.alone(),
        device_printf_appears_once_a_wait_has_polled.unsanitized(),
    ]);
    cases
}

type Pending = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// One future of each kind, for work queued on `stream` now.
fn one_of_each(stream: &Stream) -> Result<Vec<Pending>> {
    let signal = HostSignal::new(stream.device(), 0u64)?;
    let mut buffer = stream.alloc::<u32>(4)?;
    let (span, ()) = stream.track(|stream| stream.mem_op(MemOp::write(&signal, 1 << 40)))?;
    let up =
        stream.upload_async(&mut buffer, PinnedBuffer::from_slice(stream.device(), &[7; 4])?)?;
    let down = stream.download_async(PinnedBuffer::zeros(stream.device(), 4)?, &buffer)?;
    let transfers = [up, down].map(|transfer| -> Pending {
        Box::pin(async {
            assert_eq!(*transfer.await?, [7; 4]);
            Ok(())
        })
    });
    let others =
        [stream.record()?.into_future(), span.into_future(), signal.when(Until::AtLeast(1 << 40))];
    Ok(others.into_iter().map(|future| Box::pin(future) as Pending).chain(transfers).collect())
}

/// Polls a future until it leaves its waker with the crate, as it does once it is not new.
fn register(future: &mut (impl Future + Unpin), waker: &Waker) {
    assert!(Pin::new(&mut *future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    thread::sleep(Duration::from_millis(1));
    assert!(Pin::new(future).poll(&mut Context::from_waker(waker)).is_pending());
}

fn every_kind_ends_after_its_work_on_each_executor() -> Outcome {
    let gpu = Gpu::new()?;
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build()?;
    let gate = gpu.stream.gate()?;
    let tasks: Vec<_> = one_of_each(&gpu.stream)?.into_iter().map(|f| tokio.spawn(f)).collect();
    let threads: Vec<_> =
        one_of_each(&gpu.stream)?.into_iter().map(|f| thread::spawn(|| block_on(f))).collect();
    thread::sleep(A_WHILE * 3);
    assert!(!tasks.iter().any(|task| task.is_finished()));
    assert!(!threads.iter().any(|thread| thread.is_finished()));

    // The workers are free, though there are more futures than workers.
    let gate = gate.into_send();
    tokio.spawn(async { gate.open() });
    for task in tasks {
        tokio.block_on(task)??;
    }
    for thread in threads {
        thread.join().expect("no panic")?;
    }
    Ok(())
}

/// Lets a queued fault happen once `queue`'s futures are pending, and calls CUDA no more itself.
fn check_fault_ends(queue: impl FnOnce(&Gpu) -> Result<Vec<Pending>>) -> Outcome {
    let gpu = Gpu::new()?;
    let go = HostSignal::new(&gpu.device, 0u32)?;
    gpu.stream.mem_op(MemOp::wait(&go, Until::Equal(1)))?;
    gpu.fault(&gpu.stream)?;
    let threads: Vec<_> =
        queue(&gpu)?.into_iter().map(|future| thread::spawn(|| block_on(future))).collect();
    thread::sleep(A_WHILE * 3);
    assert!(!threads.iter().any(|thread| thread.is_finished()));
    go.store(1);
    for thread in threads {
        refused(thread.join().expect("no panic"), ErrorKind::DeviceFault, &["ILLEGAL_ADDRESS"]);
    }
    Ok(())
}

fn every_kind_ends_after_a_fault() -> Outcome {
    check_fault_ends(|gpu| {
        // This stream waits for ever, and has no part in the fault.
        let (bystander, never) = (gpu.new_stream()?, HostSignal::new(&gpu.device, 0u32)?);
        bystander.mem_op(MemOp::wait(&never, Until::Equal(1)))?;
        Ok(one_of_each(&gpu.stream)?.into_iter().chain(one_of_each(&bystander)?).collect())
    })
}

fn a_lone_signal_future_ends_after_a_fault() -> Outcome {
    check_fault_ends(|gpu| {
        Ok(vec![Box::pin(HostSignal::new(&gpu.device, 0u32)?.when(Until::Equal(1)))])
    })
}

fn cancelling_or_forgetting_leaves_the_work_running() -> Outcome {
    const LEN: usize = 1 << 20;
    let gpu = Gpu::new()?;
    let (device, stream) = (&gpu.device, &gpu.stream);
    for let_go in [drop::<Pending>, std::mem::forget::<Pending>] {
        let mut buffer = stream.zeros::<u32>(LEN)?;
        let gate = stream.gate()?;
        let up =
            stream.upload_async(&mut buffer, PinnedBuffer::from_slice(device, &vec![1; LEN])?)?;
        let down = stream.download_async(PinnedBuffer::zeros(device, LEN)?, &buffer)?;
        let mut futures = one_of_each(stream)?;
        for transfer in [up, down] {
            futures.push(Box::pin(async { Ok(transfer.await.map(drop)?) }));
        }
        for mut future in futures {
            register(&mut future, Waker::noop());
            let_go(future);
        }
        // These would get the transfers' memory, had it gone back to the pool.
        let others = [(); 2].map(|()| PinnedBuffer::from_slice(device, &vec![2u32; LEN]));
        gate.open();
        block_on(stream.record()?)?;
        assert!(stream.download(&buffer)?.iter().all(|&element| element == 1));
        for other in others {
            assert!(other?.iter().all(|&element| element == 2));
        }
    }
    Ok(())
}

#[derive(Default)]
struct Counter {
    wakes: AtomicUsize,
    panics: bool,
}

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.wakes.fetch_add(1, SeqCst);
        assert!(!self.panics, "this waker panics on purpose");
    }
}

impl Counter {
    #[track_caller]
    fn reaches(&self, count: usize) {
        let start = Instant::now();
        while self.wakes.load(SeqCst) < count && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(self.wakes.load(SeqCst), count);
    }
}

fn a_panicking_waker_harms_no_other_future() -> Outcome {
    let gpu = Gpu::new()?;
    for panics in [true, false] {
        let counter = Arc::new(Counter { panics, ..Counter::default() });
        let gate = gpu.stream.gate()?;
        let mut futures = one_of_each(&gpu.stream)?;
        futures.iter_mut().for_each(|future| register(future, &counter.clone().into()));
        gate.open();
        counter.reaches(futures.len());
        futures.into_iter().try_for_each(block_on)?;
    }
    Ok(())
}

fn exit_with_futures_pending_is_silent() -> Outcome {
    thread_local!(static KEPT: RefCell<Option<(Gpu, Vec<Pending>)>> = const { RefCell::new(None) });
    let gpu = Gpu::new()?;
    std::mem::forget(gpu.stream.gate()?);
    for future in one_of_each(&gpu.stream)? {
        thread::spawn(|| block_on(future));
    }
    let mut futures = one_of_each(&gpu.stream)?;
    futures.iter_mut().for_each(|future| register(future, Waker::noop()));
    KEPT.set(Some((gpu, futures)));
    Ok(())
}

#[cfg(target_os = "linux")]
fn ten_thousand_pending_futures_share_one_thread() -> Outcome {
    let threads = || std::fs::read_dir("/proc/self/task").map(Iterator::count);
    let gpu = Gpu::new()?;
    let signal = HostSignal::new(&gpu.device, 0u32)?;
    let gate = gpu.stream.gate()?;
    gpu.stream.mem_op(MemOp::write(&signal, 5000))?;
    let mut futures = Vec::new();
    for value in 1..=5000 {
        futures.extend([gpu.stream.record()?.into_future(), signal.when(Until::AtLeast(value))]);
    }
    let (before, counter) = (threads()?, Arc::new(Counter::default()));
    for waker in [Waker::noop(), &counter.clone().into()] {
        for future in &mut futures {
            assert!(Pin::new(future).poll(&mut Context::from_waker(waker)).is_pending());
        }
        thread::sleep(A_WHILE);
    }
    assert!(threads()? <= before + 1, "{before} threads became {}", threads()?);
    counter.reaches(0);
    gate.open();
    counter.reaches(10_000);
    Ok(futures.into_iter().try_for_each(block_on)?)
}

/// The share of a core that the process uses while this thread sleeps, and its wake-ups a second.
#[cfg(target_os = "linux")]
fn load_on_the_host() -> (f64, f64) {
    const SECONDS: f64 = 2.0;
    let usage = || {
        // SAFETY: all zeros are a valid `rusage`, and it is writable.
        let usage = unsafe {
            let mut usage = std::mem::zeroed();
            assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
            usage
        };
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        (seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_nvcsw as f64)
    };
    thread::sleep(A_WHILE * 5);
    let before = usage();
    thread::sleep(Duration::from_secs_f64(SECONDS));
    let after = usage();
    ((after.0 - before.0) / SECONDS, (after.1 - before.1) / SECONDS)
}

#[cfg(target_os = "linux")]
fn waiting_takes_little_cpu_and_idling_none() -> Outcome {
    let gpu = Gpu::new()?;
    let gate = gpu.stream.gate()?;
    let threads: Vec<_> =
        one_of_each(&gpu.stream)?.into_iter().map(|f| thread::spawn(|| block_on(f))).collect();
    let (waiting, _) = load_on_the_host();
    gate.open();
    for thread in threads {
        thread.join().expect("no panic")?;
    }
    let (idle, wake_ups) = load_on_the_host();
    println!("share of a core: {waiting:.4} waiting, {idle:.4} idle with {wake_ups} wake-ups/s");
    assert!(waiting < 0.05);
    // The driver's own threads wake a few times a second. Polling would wake hundreds of times.
    assert!(idle < 0.015 && wake_ups < 100.0);
    Ok(())
}

#[cfg(target_os = "linux")]
fn a_large_copy_sleeps_behind_another_threads_work() -> Outcome {
    let gpu = Gpu::new()?;
    let host = vec![1u8; 1 << 30];
    let mut buffer = gpu.stream.upload(&host)?;
    // The first gate makes the spare streams, which could wait for the upload.
    gpu.stream.gate()?.open();
    let is_measured = AtomicBool::new(false);
    thread::scope(|scope| {
        let upload = scope.spawn(|| -> Result<()> {
            while !is_measured.load(SeqCst) {
                gpu.stream.upload_into(&mut buffer, &host)?;
            }
            Ok(())
        });
        thread::sleep(Duration::from_millis(8));
        let gate = gpu.stream.gate();
        let (share, _) = load_on_the_host();
        is_measured.store(true, SeqCst);
        let gate = gate?;
        gate.open();
        assert!(share < 0.5, "the upload takes {share:.2} cores while it waits");
        Ok(upload.join().expect("no panic")?)
    })
}

#[cfg(target_os = "linux")]
fn device_printf_appears_once_a_wait_has_polled() -> Outcome {
    use std::os::fd::AsRawFd;

    let gpu = Gpu::new()?;
    let say = gpu.kernel(r#"extern "C" __global__ void say() { printf("x"); }"#, "say")?;
    let output = tempfile::tempfile()?;
    // SAFETY: both are open files.
    assert!(unsafe { libc::dup2(output.as_raw_fd(), libc::STDOUT_FILENO) } >= 0);
    let waits: [fn(&Stream) -> Result<()>; 4] = [
        |stream| stream.record()?.wait_timeout(PATIENCE),
        |stream| block_on(stream.record()?),
        |stream| block_on(stream.track(|_| Ok(()))?.0),
        |stream| {
            let event = stream.record()?;
            while !event.is_complete()? {}
            event.wait()
        },
    ];
    for (wait, printed) in waits.into_iter().zip(1..) {
        // SAFETY: the kernel takes no argument.
        unsafe { gpu.stream.launch(&say, cuda_rt::LaunchConfig::new(1, 1), ()) }?;
        wait(&gpu.stream)?;
        // SAFETY: null flushes all of C's files.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        assert_eq!(output.metadata()?.len(), printed);
    }
    Ok(())
}
