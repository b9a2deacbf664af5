//! Streams, events and host callbacks.

use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use cuda_rt::ErrorKind::{InvalidInput, TimedOut, WouldDeadlock};
use cuda_rt::{Device, ExecutionStatus, ManagedBuffer, PinnedBuffer, Stream};
use cuda_tests::{Case, Outcome, cases};

use crate::device::gpu::devices::reset;
use crate::support::{Gpu, SLOW, refused};

const PATIENCE: Duration = Duration::from_secs(10);

pub fn cases() -> Vec<Case> {
    cases![
        priorities_are_granted_or_clamped,
        a_wait_holds_one_stream_and_not_the_host.unsanitized(),
        elapsed_time_is_the_kernels,
        callbacks_run_in_order_and_outlive_a_panic,
        a_callback_cannot_call_cuda,
        a_callback_may_drop_the_last_handles,
    ]
}

fn priorities_are_granted_or_clamped() -> Outcome {
    let device = Device::new(0)?;
    let range = device.stream_priorities()?;
    assert!(range.start() < range.end(), "{range:?}");
    for asked in range.clone().chain([-1000, 1000]) {
        let granted = Stream::with_priority(&device, asked)?.priority()?;
        assert_eq!(granted, asked.clamp(*range.start(), *range.end()));
    }
    let stream = Stream::new(&device)?;
    assert_eq!(stream.priority()?, 0);
    assert_eq!(stream, stream.clone());
    assert_ne!(stream, Stream::new(&device)?);
    Ok(())
}

fn a_wait_holds_one_stream_and_not_the_host() -> Outcome {
    let gpu = Gpu::new()?;
    let (waiter, free) = (gpu.new_stream()?, gpu.new_stream()?);
    assert!(gpu.stream.is_idle()?);
    let latch = gpu.latch(&gpu.stream)?;
    let event = gpu.stream.record()?;
    waiter.wait_for(&event)?;
    gpu.spin(&waiter, Duration::ZERO)?;
    let behind = waiter.record()?;
    gpu.spin(&free, Duration::ZERO)?;
    free.synchronize()?;

    refused(behind.wait_timeout(SLOW), TimedOut, &[]);
    assert!(!gpu.stream.is_idle()? && !waiter.is_idle()? && !event.is_complete()?);
    assert_eq!(event.status(), ExecutionStatus::Submitted);
    latch.release();
    behind.wait()?;
    assert_eq!(event.status(), ExecutionStatus::Complete);
    gpu.device.synchronize()?;
    assert!(gpu.stream.is_idle()? && waiter.is_idle()?);
    Ok(())
}

fn elapsed_time_is_the_kernels() -> Outcome {
    let gpu = Gpu::new()?;
    let on_host = Instant::now();
    let start = gpu.stream.record_timed()?;
    gpu.spin(&gpu.stream, SLOW)?;
    let end = gpu.stream.record_timed()?;
    let elapsed = end.elapsed_since(&start)?;
    let bounds = SLOW.mul_f64(0.99)..on_host.elapsed().mul_f64(1.01);
    assert!(bounds.contains(&elapsed), "{elapsed:?} is not in {bounds:?}");
    refused(start.elapsed_since(&end), InvalidInput, &["after the end"]);
    refused(gpu.stream.record()?.elapsed_since(&start), InvalidInput, &["record_timed"]);
    Ok(())
}

fn callbacks_run_in_order_and_outlive_a_panic() -> Outcome {
    struct PanicsAgain;
    impl Drop for PanicsAgain {
        fn drop(&mut self) {
            panic!("planted in a payload");
        }
    }
    let gpu = Gpu::new()?;
    let (stream, (sender, receiver)) = (gpu.new_stream()?, channel());
    let start = Instant::now();
    gpu.spin(&stream, SLOW)?;
    for number in 0..100 {
        let sender = sender.clone();
        stream.callback(move || {
            sender.send((number, start.elapsed())).unwrap();
            match number {
                10 => panic!("planted in a callback"),
                20 => std::panic::panic_any(PanicsAgain),
                _ => {}
            }
        })?;
    }
    let end = stream.record()?;
    drop(stream);
    end.wait()?;
    let (order, times): (Vec<_>, Vec<_>) = receiver.try_iter().unzip();
    assert_eq!(order, Vec::from_iter(0..100));
    assert!(times[0] >= SLOW.mul_f64(0.99), "it overtook the kernel, at {:?}", times[0]);
    Ok(())
}

fn a_callback_cannot_call_cuda() -> Outcome {
    let gpu = Gpu::new()?;
    let (stream, buffer) = (gpu.stream.clone(), gpu.stream.upload(&[1u8])?);
    let (sender, receiver) = channel();
    gpu.stream.callback(move || {
        let results = [
            stream.synchronize(),
            stream.device().synchronize(),
            stream.download(&buffer).map(drop),
            stream.alloc::<u8>(1).map(drop),
            stream.callback(|| ()),
            Device::new(0).map(drop),
        ];
        sender.send(results).unwrap();
    })?;
    for result in receiver.recv_timeout(PATIENCE)? {
        refused(result, WouldDeadlock, &["callback", "another thread"]);
    }
    gpu.stream.synchronize()?;
    assert_eq!(gpu.stream.download(&gpu.stream.upload(&[2u8])?)?, [2]);
    Ok(())
}

fn a_callback_may_drop_the_last_handles() -> Outcome {
    let gpu = Gpu::new()?;
    let mut buffer = gpu.stream.upload(&[1u32; 100])?;
    gpu.stir(&gpu.new_stream()?, buffer.view_mut(), 1)?;
    let transfer = gpu.stream.download_async(PinnedBuffer::zeros(&gpu.device, 100)?, &buffer)?;
    let (managed, event) = (ManagedBuffer::<u8>::zeros(&gpu.device, 1)?, gpu.stream.record()?);

    let ((give, take), (done, is_done)) = (channel(), channel());
    gpu.stream.callback(move || {
        drop(take.recv());
        done.send(()).unwrap();
    })?;
    give.send((buffer, transfer, managed, event, gpu)).map_err(|_| "the callback is gone")?;
    is_done.recv_timeout(PATIENCE)?;
    // It is refused if anything was leaked instead of released later.
    Ok(reset()?)
}
