//! Signals, and the stream memory operations on them.

use std::collections::HashSet;
use std::sync::Arc;

use cuda_rt::{
    BarrierScope, Device, DeviceAttribute, ErrorKind, HostSignal, LaunchConfig, MemOp, MemOpBatch,
    Reduction, Result, Signal, SignalWord, Stream, Until,
};
use cuda_sys::driver::CUdeviceptr;
use cuda_tests::{Case, Outcome, cases, raw_new, raw_ok};

use crate::support::{A_WHILE, Gpu, PATIENCE, SLOW, refused};

pub fn cases() -> Vec<Case> {
    cases![
        each_condition_holds_a_stream_until_it_is_met,
        kernels_and_streams_see_each_others_values,
        a_long_batch_runs_in_order_and_again,
        a_missing_capability_is_named_before_anything_is_queued,
        a_dropped_signal_is_not_reused_before_its_write,
        a_foreign_word_keeps_its_owner_until_its_operations_pass,
    ]
}

/// Reads a signal as the device sees it.
fn peek<W: SignalWord>(stream: &Stream, signal: &Signal<W>) -> Result<u64> {
    let mut value = 0u64;
    stream.lend([], |stream, []| {
        let to = (&raw mut value).cast();
        raw_ok!(cuMemcpyDtoHAsync_v2(to, signal.as_raw(), size_of::<W>(), stream));
        raw_ok!(cuStreamSynchronize(stream));
    })?;
    Ok(value)
}

/// A wait for `until` must stand at `unmet` and pass at `met`, in both kinds of memory.
fn check_condition<W: SignalWord>(device: &Device, until: Until<W>, unmet: W, met: W) -> Outcome {
    let (waiter, writer) = (Stream::new(device)?, Stream::new(device)?);
    let check = |signal: &Signal<W>, release: &dyn Fn() -> Result<()>| -> Outcome {
        let reached = waiter.record()?;
        waiter.mem_op(MemOp::wait(signal, until))?;
        let passed = waiter.record()?;
        reached.wait_timeout(PATIENCE)?;
        assert!(passed.wait_timeout(A_WHILE).is_err(), "{until:x?} passed at {unmet:x?}");
        release()?;
        assert!(passed.wait_timeout(PATIENCE).is_ok(), "{until:x?} stands at {met:x?}");
        Ok(())
    };
    let (on_device, on_host) = (Signal::new(device, unmet)?, HostSignal::new(device, unmet)?);
    check(&on_device, &|| writer.mem_op(MemOp::write(&on_device, met)))?;
    check(&on_host, &|| writer.mem_op(MemOp::write(&on_host, met)))?;
    on_host.wait_timeout(until, PATIENCE)?;

    on_host.store(unmet);
    refused(on_host.wait_timeout(until, A_WHILE), ErrorKind::TimedOut, &["pending"]);
    check(&on_host, &|| {
        on_host.store(met);
        Ok(())
    })
}

fn each_condition_holds_a_stream_until_it_is_met() -> Outcome {
    let device = Device::new(0)?;
    check_condition(&device, Until::AtLeast(5u32), 4, 6)?;
    check_condition(&device, Until::AtLeast(5u32), 0xffff_fff0, 5)?;
    check_condition(&device, Until::AtLeast(0xffff_fff0u32), 0xffff_ffef, 5)?;
    check_condition(&device, Until::Equal(5u32), 6, 5)?;
    check_condition(&device, Until::And(0b0110u32), 0b1001, 0b0100)?;
    check_condition(&device, Until::Nor(!0b0110u32), 0b0110, 0b0100)?;
    // These differ only in their upper halves.
    check_condition(&device, Until::AtLeast(5u64 << 32), 4 << 32, 6 << 32)?;
    check_condition(&device, Until::Equal(5u64 << 32), 6 << 32, 5 << 32)?;
    check_condition(&device, Until::And(0b0110u64 << 32), 0b1001 << 32, 0b0100 << 32)?;
    check_condition(&device, Until::Nor(!(0b0110u64 << 32)), 0b0110 << 32, 0b0100 << 32)
}

fn kernels_and_streams_see_each_others_values() -> Outcome {
    const SOURCE: &str = r#"
    extern "C" __global__ void widen(volatile unsigned long long *to, volatile unsigned *from) {
        *to += *from;
    }"#;
    let gpu = Gpu::new()?;
    let (widen, stream) = (gpu.kernel(SOURCE, "widen")?, &gpu.stream);
    let (narrow, wide) = (Signal::new(&gpu.device, 3u32)?, Signal::new(&gpu.device, 7u64 << 40)?);
    let on_host = HostSignal::new(&gpu.device, 9u64 << 40)?;
    assert_eq!((peek(stream, &narrow)?, peek(stream, &wide)?), (3, 7 << 40));

    stream.mem_op(MemOp::write(&narrow, u32::MAX))?;
    stream.mem_op(MemOp::barrier(BarrierScope::Device))?;
    // SAFETY: the kernel uses one word of each width.
    unsafe {
        stream.launch(&widen, LaunchConfig::new(1, 1), (&wide, &narrow))?;
        stream.launch(&widen, LaunchConfig::new(1, 1), (&on_host, &narrow))?;
    }
    stream.mem_op(MemOp::barrier(BarrierScope::System))?;
    on_host.wait_timeout(Until::Equal(9 << 40 | 0xffff_ffff), PATIENCE)?;
    assert_eq!(peek(stream, &wide)?, 7 << 40 | 0xffff_ffff);
    Ok(())
}

fn a_long_batch_runs_in_order_and_again() -> Outcome {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let (progress, go) = (HostSignal::new(&device, 0u32)?, HostSignal::new(&device, 0u32)?);
    let mut batch = MemOpBatch::new();
    stream.mem_ops(&mut batch)?;
    // A wait ends the first part that the driver takes, and another starts the third.
    let stops = [254, 510, 999];
    batch.extend((0..1001).map(|at| match stops.contains(&at) {
        true => MemOp::wait(&go, Until::AtLeast(at)),
        false => MemOp::write(&progress, at),
    }));
    for _ in 0..2 {
        go.store(0);
        stream.mem_ops(&mut batch)?;
        for stop in stops {
            progress.wait_timeout(Until::Equal(stop - 1), PATIENCE)?;
            std::thread::sleep(A_WHILE);
            assert_eq!(progress.load(), stop - 1);
            go.store(stop);
        }
        stream.synchronize()?;
        assert_eq!(progress.load(), 1000);
    }
    Ok(())
}

fn a_missing_capability_is_named_before_anything_is_queued() -> Outcome {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let (before, word) = (HostSignal::new(&device, 0u32)?, HostSignal::new(&device, 0u32)?);
    let flush =
        (DeviceAttribute::CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES, "FLUSH_REMOTE_WRITES");
    let reduce =
        (DeviceAttribute::CU_DEVICE_ATTRIBUTE_ATOMIC_REDUCTION_SUPPORTED, "ATOMIC_REDUCTION");
    for (op, (attribute, name), result) in [
        (MemOp::flush_remote_writes(), flush, 6),
        (MemOp::wait_and_flush(&word, Until::Equal(6)), flush, 6),
        (MemOp::reduce(&word, Reduction::Add, 3), reduce, 9),
        (MemOp::reduce(&word, Reduction::And, 3), reduce, 2),
        (MemOp::reduce(&word, Reduction::Or, 3), reduce, 7),
    ] {
        before.store(0);
        word.store(6);
        let writes = (1..=300).map(|value| MemOp::write(&before, value));
        let queued = stream.mem_ops(&mut writes.chain([op]).collect());
        stream.synchronize()?;
        if device.attribute(attribute).is_ok_and(|has| has != 0) {
            queued?;
            assert_eq!((before.load(), word.load()), (300, result), "{op:?}");
        } else {
            refused(queued, ErrorKind::Unsupported, &[name, device.name()]);
            refused(stream.mem_op(op), ErrorKind::Unsupported, &[name]);
            assert_eq!((before.load(), word.load()), (0, 6), "{op:?}");
        }
    }
    Ok(())
}

fn a_dropped_signal_is_not_reused_before_its_write() -> Outcome {
    let gpu = Gpu::new()?;
    let doomed = (HostSignal::new(&gpu.device, 0u32)?, Signal::new(&gpu.device, 0u32)?);
    let mut batch = [MemOp::write(&doomed.0, 7), MemOp::write(&doomed.1, 7)].into_iter().collect();
    drop(doomed);
    gpu.spin(&gpu.stream, SLOW)?;
    gpu.stream.mem_ops(&mut batch)?;
    drop(batch);

    let on_host: Vec<_> =
        (0..2000).map(|_| HostSignal::new(&gpu.device, 1u32)).collect::<Result<_>>()?;
    let on_device = Signal::new(&gpu.device, 1u32)?;
    gpu.stream.synchronize()?;
    assert!(on_host.iter().all(|signal| signal.load() == 1));
    assert_eq!(peek(&gpu.stream, &on_device)?, 1);

    let words: HashSet<_> = on_host.iter().map(|signal| signal.as_raw()).collect();
    let pages: HashSet<_> = words.iter().map(|address| address >> 12).collect();
    assert_eq!(words.len(), 2000);
    assert!(pages.len() < 100, "2,000 signals take {} pages", pages.len());
    Ok(())
}

fn a_foreign_word_keeps_its_owner_until_its_operations_pass() -> Outcome {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let address: CUdeviceptr = stream.lend([], |_, []| raw_new!(cuMemAlloc_v2(8)))?;
    let owner = Arc::new(());
    // SAFETY: the allocation outlives the signals, and nothing else uses it.
    let (doorbell, observer, odd) = unsafe {
        (
            Signal::<u64>::from_raw(&device, address, owner.clone())?,
            Signal::<u64>::from_raw(&device, address, ())?,
            Signal::<u64>::from_raw(&device, address + 4, ()),
        )
    };
    refused(odd, ErrorKind::InvalidInput, &["aligned to 8"]);

    let gate = stream.gate()?;
    stream.mem_op(MemOp::write(&doorbell, u64::MAX - 1))?;
    drop(doorbell);
    assert_eq!(Arc::strong_count(&owner), 2);
    gate.open();
    stream.synchronize()?;
    assert_eq!(Arc::strong_count(&owner), 1);
    assert_eq!(peek(&stream, &observer)?, u64::MAX - 1);
    _ = stream.lend([], |_, []| cuda_tests::raw!(cuMemFree_v2(address)))?;
    Ok(())
}
