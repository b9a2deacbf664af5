//! How soon a future ends after its kernel, and what waiting costs.

use std::ffi::c_void;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use cuda_rt::sys::driver as sys;
use cuda_rt::{HostSignal, Until};

use crate::All;
use crate::libraries::{Library, ok};
use crate::measure::{Contender, compare, time};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on<T>(waker: &Waker, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

/// Marks a future done and wakes it, as bindings do from a host function.
extern "C" fn complete(shared: *mut c_void) {
    // SAFETY: this is the count that `awaiting` gave the driver.
    let shared = unsafe { Arc::from_raw(shared.cast::<(AtomicBool, Waker)>()) };
    shared.0.store(true, Ordering::Release);
    shared.1.wake_by_ref();
}

pub fn run(all: &All) {
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    for microseconds in [0, 50, 500, 5000] {
        awaiting(all, &waker, microseconds, "");
    }
    share_of_a_core(all, &waker, "");

    let never = HostSignal::new(&all.ours.device, 0u32).unwrap();
    let mut idle: Vec<_> = (0..1000).map(|_| never.when(Until::Equal(1))).collect();
    // A future leaves its waker with the crate once it is not new.
    for _ in 0..2 {
        for future in &mut idle {
            assert!(Pin::new(future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    awaiting(all, &waker, 500, ", 1000 idle futures");
    share_of_a_core(all, &waker, ", 1000 idle futures");
}

/// Kernels take up to a tenth more or less, so that no rhythm of polling is favoured.
fn awaiting(all: &All, waker: &Waker, microseconds: u64, beside: &str) {
    let stream = all.ours.stream();
    let repeats = if microseconds < 5000 { 21 } else { 3 };
    let round = |wait: &dyn Fn()| {
        let mut lengths = (0..repeats).map(|at| microseconds * (900 + 200 * at / (repeats - 1)));
        time(repeats as usize, || {
            all.ours.spin(&stream, Duration::from_nanos(lengths.next().unwrap()));
            wait();
        })
    };
    let host_function = || {
        let shared = Arc::new((AtomicBool::new(false), waker.clone()));
        // SAFETY: `complete` takes the count back.
        ok(unsafe {
            sys::cuLaunchHostFunc(
                stream.as_raw(),
                Some(complete),
                Arc::into_raw(shared.clone()) as _,
            )
        });
        let done = |_: &mut Context<'_>| {
            if shared.0.load(Ordering::Acquire) { Poll::Ready(()) } else { Poll::Pending }
        };
        block_on(waker, std::future::poll_fn(done));
    };
    let future = || block_on(waker, stream.record().unwrap().into_future()).unwrap();
    let contenders: Vec<Contender<'_>> = vec![
        ("spinning", Box::new(|| round(&|| stream.synchronize().unwrap()))),
        ("host function", Box::new(|| round(&host_function))),
        ("cuda-rt", Box::new(|| round(&future))),
    ];
    compare(&format!("await a {microseconds} us kernel{beside}"), 21, None, contenders);
}

/// The processor time of all threads so far.
fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn share_of_a_core(all: &All, waker: &Waker, beside: &str) {
    let stream = all.ours.stream();
    for (length, count) in [(Duration::from_micros(500), 1000), (Duration::from_secs(2), 1)] {
        let before = cpu_time();
        let seconds = time(count, || {
            all.ours.spin(&stream, length);
            block_on(waker, stream.record().unwrap().into_future()).unwrap();
        });
        let share = cpu_time().saturating_sub(before).as_secs_f64() / (seconds * count as f64);
        println!("awaiting kernels of {length:?}{beside} | {:.1}% of a core", share * 100.0);
    }
}
