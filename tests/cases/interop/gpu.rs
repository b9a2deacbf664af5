//! Adopting and lending handles, with the raw driver as the other library.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cuda_rt::ErrorKind::{InvalidInput, TimedOut};
use cuda_rt::nvrtc::Program;
use cuda_rt::{DeviceBuffer, Event, Kernel, LaunchConfig, Loan, Stream};
use cuda_sys::driver::{CU_STREAM_LEGACY, CUcontext, CUdeviceptr, CUevent, CUmodule, CUstream};
use cuda_tests::{Case, Outcome, cases, raw_new, raw_ok};

use crate::support::{Gpu, SLOW, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        an_adopted_stream_is_ordered_and_released_after_its_work.unsanitized(),
        the_null_stream_is_adopted_and_strangers_are_refused,
        adopted_memory_is_released_after_its_last_reader.unsanitized(),
        an_adopted_event_stands_for_its_latest_record.unsanitized(),
        an_adopted_kernel_is_released_after_its_last_launch.unsanitized(),
        lent_buffers_are_ordered_on_both_sides,
        a_loan_that_panics_still_orders_the_free,
    ]
}

/// Stands for another library's handle, and tells when it is dropped.
struct Owner(Arc<AtomicBool>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// An owner, and a function that tells whether it is gone.
fn owner() -> (Owner, impl Fn() -> bool) {
    let dropped = Arc::new(AtomicBool::new(false));
    (Owner(dropped.clone()), move || dropped.load(SeqCst))
}

/// With the primary context current, as the runtime would leave it.
fn open() -> cuda_rt::Result<Gpu> {
    let gpu = Gpu::new()?;
    raw_ok!(cuCtxSetCurrent(gpu.device.as_raw()));
    Ok(gpu)
}

fn an_adopted_stream_is_ordered_and_released_after_its_work() -> Outcome {
    let gpu = open()?;
    let (raw, (owner, released)): (CUstream, _) = (raw_new!(cuStreamCreate(1)), owner());
    // SAFETY: the stream is destroyed only once the owner is gone.
    let adopted = unsafe { Stream::from_raw(&gpu.device, raw, owner) }?;
    assert_eq!(adopted.as_raw(), raw);
    let mut buffer = gpu.stream.upload(&[3u32])?;
    let latch = gpu.latch(&adopted)?;
    gpu.stir(&adopted, buffer.view_mut(), 1)?;
    gpu.stir(&gpu.stream, buffer.view_mut(), 2)?;
    drop(adopted);
    assert!(!released());
    latch.release();
    assert_eq!(gpu.stream.download(&buffer)?, [stirred(stirred(3, 1), 2)]);

    // The kernels' module remembers the stream too.
    let device = gpu.device.clone();
    drop((buffer, gpu));
    device.synchronize()?;
    assert!(released());
    raw_ok!(cuStreamSynchronize(raw));
    raw_ok!(cuStreamDestroy_v2(raw));
    Ok(())
}

fn the_null_stream_is_adopted_and_strangers_are_refused() -> Outcome {
    let gpu = open()?;
    // SAFETY: each stream outlives its use here.
    let adopt = |raw| unsafe { Stream::from_raw(&gpu.device, raw, ()) };
    for raw in [std::ptr::null_mut(), CU_STREAM_LEGACY] {
        let null = adopt(raw)?;
        let mut buffer = null.upload(&[3u32])?;
        gpu.spin(&null, SLOW)?;
        gpu.stir(&null, buffer.view_mut(), 1)?;
        assert_eq!(gpu.stream.download(&buffer)?, [stirred(3, 1)]);
    }
    let context: CUcontext = raw_new!(cuCtxCreate_v2(0, 0));
    refused(adopt(raw_new!(cuStreamCreate(1))), InvalidInput, &["primary context"]);
    raw_ok!(cuCtxDestroy_v2(context));
    Ok(())
}

fn adopted_memory_is_released_after_its_last_reader() -> Outcome {
    let gpu = open()?;
    let (address, (owner, released)): (CUdeviceptr, _) = (raw_new!(cuMemAlloc_v2(400)), owner());
    for (address, len) in [(0, 1), (address + 1, 1), (address, usize::MAX), (u64::MAX - 3, 2)] {
        // SAFETY: the buffer is never used.
        let adopted = unsafe { DeviceBuffer::<u32>::from_raw(&gpu.stream, address, len, ()) };
        refused(adopted, InvalidInput, &[]);
    }
    let reader = gpu.new_stream()?;
    let mut copy = reader.zeros(100)?;
    gpu.spin(&gpu.stream, SLOW)?;
    raw_ok!(cuMemsetD32Async(address, 7, 100, gpu.stream.as_raw()));
    // SAFETY: the memory is freed only once the owner is gone, and was last used on this stream.
    let adopted = unsafe { DeviceBuffer::<u32>::from_raw(&gpu.stream, address, 100, owner) }?;
    reader.copy(copy.slice_mut(..50)?, adopted.slice(..50)?)?;
    let latch = gpu.latch(&reader)?;
    reader.copy(copy.slice_mut(50..)?, adopted.slice(50..)?)?;
    drop(adopted);
    gpu.stream.synchronize()?;
    assert!(!released());
    latch.release();
    reader.synchronize()?;
    gpu.device.synchronize()?;
    assert!(released());
    raw_ok!(cuMemFree_v2(address));
    assert_eq!(reader.download(&copy)?, [7; 100]);
    Ok(())
}

fn an_adopted_event_stands_for_its_latest_record() -> Outcome {
    let gpu = open()?;
    let (raw, (owner, released)): (CUevent, _) = (raw_new!(cuEventCreate(0)), owner());
    // SAFETY: the event is destroyed only once the owner is gone.
    let event = unsafe { Event::from_raw(&gpu.device, raw, owner) }?;
    let waiter = gpu.new_stream()?;
    for _ in 0..2 {
        let latch = gpu.latch(&gpu.stream)?;
        raw_ok!(cuEventRecord(raw, gpu.stream.as_raw()));
        waiter.wait_for(&event)?;
        assert!(!event.is_complete()?);
        refused(waiter.record()?.wait_timeout(SLOW), TimedOut, &[]);
        latch.release();
        cuda_tests::block_on(&event)?;
        assert!(event.is_complete()? && !released());
    }
    drop(event);
    // The polling thread may still be letting go of it.
    for _ in (0..100).take_while(|_| !released()) {
        std::thread::sleep(SLOW / 10);
        gpu.device.synchronize()?;
    }
    assert!(released());
    raw_ok!(cuEventDestroy_v2(raw));
    Ok(())
}

fn an_adopted_kernel_is_released_after_its_last_launch() -> Outcome {
    let gpu = open()?;
    let source = r#"extern "C" __global__ void set(unsigned *out) { *out = 7; }"#;
    let cubin = Program::new(source).compile(&gpu.device)?;
    let module: CUmodule = raw_new!(cuModuleLoadData(cubin.as_ref().as_ptr().cast()));
    let (raw, (owner, released)) =
        (raw_new!(cuModuleGetFunction(module, c"set".as_ptr())), owner());
    // SAFETY: the module is unloaded only once the owner is gone.
    let kernel = unsafe { Kernel::from_raw(&gpu.device, raw, "set", owner) }?;
    let mut out = gpu.stream.zeros::<u32>(1)?;
    let latch = gpu.latch(&gpu.stream)?;
    // SAFETY: the kernel writes one word.
    unsafe { gpu.stream.launch(&kernel, LaunchConfig::new(1, 1), (&mut out,)) }?;
    drop(kernel);
    assert!(!released());
    latch.release();
    gpu.stream.synchronize()?;
    assert!(released());
    raw_ok!(cuModuleUnload(module));
    assert_eq!(gpu.stream.download(&out)?, [7]);
    Ok(())
}

fn lent_buffers_are_ordered_on_both_sides() -> Outcome {
    let gpu = Gpu::new()?;
    let (ours, theirs) = (&gpu.stream, gpu.new_stream()?);
    let (mut from, mut to) = (ours.zeros::<u32>(3)?, ours.zeros::<u32>(4)?);
    gpu.spin(ours, SLOW)?;
    gpu.stir(ours, from.view_mut(), 1)?;
    theirs.lend(
        [Loan::write(to.slice_mut(1..)?), Loan::read(&from)],
        |stream, [to, from]| {
            gpu.spin(&theirs, SLOW).map(|()| raw_ok!(cuMemcpyDtoDAsync_v2(to, from, 12, stream)))
        },
    )??;
    ours.fill(&mut from, 2)?;
    assert_eq!(ours.download(&to)?, [0, 1, 1, 1]);
    Ok(())
}

fn a_loan_that_panics_still_orders_the_free() -> Outcome {
    let gpu = Gpu::new()?;
    let theirs = gpu.new_stream()?;
    let (from, mut to) = (gpu.stream.upload(&[7u32; 4])?, theirs.zeros::<u32>(4)?);
    gpu.spin(&theirs, SLOW)?;
    let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        theirs.lend([Loan::write(&mut to), Loan::read(&from)], |stream, [to, from]| {
            raw_ok!(cuMemcpyDtoDAsync_v2(to, from, 16, stream));
            panic!("planted in a loan")
        })
    }));
    assert!(unwound.is_err());
    drop(from);
    let _heir = gpu.stream.zeros::<u32>(4)?;
    assert_eq!(theirs.download(&to)?, [7; 4]);
    Ok(())
}
