//! The caching allocator, its limit, and running out of memory.

use std::ffi::c_void;
use std::time::Instant;

use cuda_rt::dlpack::{DataType, Tensor};
use cuda_rt::{DeviceBuffer, ErrorKind, HostSignal, MemOp, Result, Stream, Until};
use cuda_sys::driver::{CUdeviceptr, CUstream};

use cuda_tests::rig::{A_WHILE, PATIENCE, busy, fill_the_device, finish, is_held, rig};
use cuda_tests::{Case, Outcome, block_on, cases, raw_ok};

const MIB: usize = 1 << 20;

pub fn cases() -> Vec<Case> {
    let with_cache = cases![
        mixed_sizes_on_many_threads_keep_their_data,
        a_block_goes_to_another_stream_only_once_its_use_has_ended.unsanitized(),
        a_block_whose_address_was_taken_outlasts_all_work_of_its_stream.unsanitized(),
        freed_blocks_are_split_and_joined.counts_memory(),
        the_limit_holds_in_a_program_that_only_awaits.alone(),
        the_peaks_last_until_they_are_reset.counts_memory(),
        freed_memory_is_found_beside_captures_and_held_streams.alone().unsanitized(),
        a_full_device_is_emptied_for_streams_modules_and_graphs.alone().unsanitized(),
        a_gated_stream_does_not_trap_the_cache.alone().unsanitized(),
        a_cached_block_follows_foreign_work_on_an_adopted_stream.unsanitized(),
        an_exported_block_is_reused_only_after_its_consumer.unsanitized(),
    ];
    let variable = cases![
        the_limit_comes_from_a_variable.env("CUDA_RT_RETAINED_LIMIT", "12345"),
        a_limit_that_is_no_number_is_refused.env("CUDA_RT_RETAINED_LIMIT", "1 GiB"),
    ];
    with_cache.into_iter().map(Case::cached).chain(variable).collect()
}

fn mixed_sizes_on_many_threads_keep_their_data() -> Outcome {
    let (device, streams, kernels) = rig()?;
    let client = |seed: u64| -> Result<()> {
        let (mut rng, own) = (fastrand::Rng::with_seed(seed), Stream::new(&device)?);
        let mut live: Vec<(DeviceBuffer<u32>, u32)> = Vec::new();
        for value in (0..150).map(|round| seed as u32 * 1000 + round) {
            let [first, second] =
                [(); 2].map(|()| [&own, &streams[0], &streams[1]][rng.usize(..3)]);
            let most = 1 << rng.u32(1..20);
            let mut buffer = first.alloc(rng.usize(1..most))?;
            first.fill(&mut buffer, value)?;
            kernels.stir(second, buffer.view_mut(), 1)?;
            live.push((buffer, value * 5 + 1));
            if live.len() > 6 {
                let (buffer, expected) = live.swap_remove(rng.usize(..live.len()));
                if rng.bool() {
                    assert!(own.download(&buffer)?.iter().all(|&it| it == expected));
                }
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..4).map(|seed| scope.spawn(move || client(seed))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    device.pool().trim()?;
    let usage = device.pool().usage()?;
    assert_eq!((usage.used, usage.reserved), (0, 0));
    Ok(())
}

fn a_block_goes_to_another_stream_only_once_its_use_has_ended() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let (held, signal) = (Stream::new(&device)?, HostSignal::new(&device, 0u32)?);
    held.mem_op(MemOp::wait(&signal, Until::Equal(1)))?;
    let address = held.zeros::<u8>(4 * MIB)?.as_raw();
    assert_eq!(held.alloc::<u8>(4 * MIB)?.as_raw(), address, "its own stream is in order");
    let other = b.zeros::<u8>(4 * MIB)?;
    assert_ne!(other.as_raw(), address);
    finish(&b)?;
    signal.store(1);
    // The allocator has to find out by itself that the stream has moved on.
    std::thread::sleep(A_WHILE);
    assert_eq!(a.alloc::<u8>(4 * MIB)?.as_raw(), address);
    Ok(())
}

fn a_block_whose_address_was_taken_outlasts_all_work_of_its_stream() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let (add, untracked) = (kernels.module.kernel("add")?, a.zeros::<u32>(MIB)?);
    a.synchronize()?;
    let gate = a.gate()?;
    // SAFETY: the kernel writes one element, and the buffer is freed in the order of this stream.
    unsafe { a.launch(&add, cuda_rt::LaunchConfig::new(1, 1), (untracked.as_raw(), 1u32, 1u32)) }?;
    drop(untracked);
    let next = b.zeros::<u32>(MIB)?;
    finish(&b)?;
    drop(gate);
    finish(&a)?;
    assert_eq!(b.download(next.slice(..1)?)?, [0]);
    Ok(())
}

fn freed_blocks_are_split_and_joined() -> Outcome {
    let (device, [a, _], _) = rig()?;
    device.pool().set_retained_limit(256 * MIB)?;
    let start = a.alloc::<u8>(24 * MIB)?.as_raw();
    let parts = [a.alloc::<u8>(5 * MIB)?, a.alloc(7 * MIB - 1)?, a.alloc(12 * MIB)?];
    assert_eq!(
        parts.each_ref().map(|part| (part.as_raw() - start) as usize),
        [0, 5 * MIB, 12 * MIB]
    );
    drop(parts);
    assert_eq!(a.alloc::<u8>(24 * MIB)?.as_raw(), start);
    Ok(())
}

fn the_limit_holds_in_a_program_that_only_awaits() -> Outcome {
    let (device, [a, b], _) = rig()?;
    device.pool().set_retained_limit(64 * MIB)?;
    // On large pages, on several small ones, and within one.
    let sizes = [256 * MIB, 4 * MIB, MIB / 2];
    for (size, is_shuffled) in [false, true].into_iter().flat_map(|it| sizes.map(|size| (size, it)))
    {
        let mut buffers =
            (0..512 * MIB / size).map(|_| a.alloc(size)).collect::<Result<Vec<_>>>()?;
        // This leaves the halves of a segment with different streams.
        for (buffer, stream) in buffers.iter_mut().zip([&a, &b].into_iter().cycle()) {
            stream.fill(buffer.slice_mut(..4)?, 1u8)?;
        }
        if is_shuffled {
            // What the cache keeps is then spread over all of its pages.
            fastrand::Rng::with_seed(1).shuffle(&mut buffers);
        }
        drop(buffers);
        // A wait may queue frees, which a later one sees end.
        let start = Instant::now();
        while device.pool().usage()?.reserved > 96 * MIB {
            let usage = device.pool().usage()?;
            assert!(
                start.elapsed() < PATIENCE,
                "{usage:?} for {size} bytes, shuffled: {is_shuffled}"
            );
            block_on(a.record()?.into_future())?;
        }
    }
    Ok(())
}

fn the_peaks_last_until_they_are_reset() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let (pool, kept) = (device.pool(), a.alloc::<u8>(1000)?);
    drop([a.alloc::<u8>(3 * MIB)?, a.alloc(200 * MIB)?]);
    pool.trim()?;
    let usage = pool.usage()?;
    assert_eq!((usage.used, usage.peak_used), (kept.len(), 203 * MIB + 1000));
    assert!(usage.peak_reserved >= usage.peak_used && usage.reserved < 100 * MIB, "{usage:?}");
    pool.reset_peaks()?;
    let reset = pool.usage()?;
    assert_eq!((reset.peak_used, reset.peak_reserved), (usage.used, usage.reserved));
    Ok(())
}

fn freed_memory_is_found_beside_captures_and_held_streams() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let (held, most) = (Stream::new(&device)?, device.memory()?.free / 5 * 3);
    let work = |stream: &Stream| {
        let mut scratch = stream.alloc::<u8>(most)?;
        stream.fill(scratch.slice_mut(most - 4..)?, 1)?;
        kernels.dawdle(stream, 200_000_000)
    };
    work(&a)?;
    let (graph, ()) = a.capture(work)?;
    a.replay(&graph)?;
    drop(graph);
    work(&b)?;
    b.callback(|| ())?;
    work(&a)?;
    a.callback(|| ())?;
    work(&a)?;
    let gate = a.gate()?;
    work(&b)?;
    drop(gate);
    finish(&b)?;

    let gate = held.gate()?;
    let mut scratch = held.alloc::<u8>(most)?;
    held.fill(scratch.slice_mut(..4)?, 1)?;
    drop(scratch);
    assert_eq!(work(&a).unwrap_err().kind(), ErrorKind::OutOfMemory, "its use is behind the gate");
    drop(gate);
    Ok(work(&a)?)
}

fn a_full_device_is_emptied_for_streams_modules_and_graphs() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    device.pool().set_retained_limit(usize::MAX)?;
    let fill_and_drop = || fill_the_device(&a).map(drop);
    fill_and_drop()?;
    let count = if cuda_tests::is_on_stand_in() { 10 } else { 200 };
    let streams = (0..count).map(|_| Stream::new(&device)).collect::<Result<Vec<_>>>()?;
    fill_and_drop()?;
    let modules = (0..50).map(|_| kernels.reload()).collect::<Result<Vec<_>>>()?;
    fill_and_drop()?;
    let (graph, mut result) = a.capture(|a| a.zeros::<u32>(16 * MIB))?;
    streams[count - 1].replay(&graph)?;
    modules[49].stir(&a, result.slice_mut(..2)?, 7)?;
    assert_eq!(a.download(result.slice(..3)?)?, [7, 7, 0]);
    Ok(())
}

fn the_limit_comes_from_a_variable() -> Outcome {
    assert_eq!(cuda_rt::Device::new(0)?.pool().retained_limit()?, 12345);
    Ok(())
}

fn a_limit_that_is_no_number_is_refused() -> Outcome {
    let error = Stream::new(&cuda_rt::Device::new(0)?)?.alloc::<u8>(1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("CUDA_RT_RETAINED_LIMIT is \"1 GiB\""), "{error}");
    Ok(())
}

fn a_gated_stream_does_not_trap_the_cache() -> Outcome {
    let (device, [a, _], _) = rig()?;
    device.pool().set_retained_limit(usize::MAX)?;
    let tenth = device.memory()?.free / 10;
    drop((0..6).map(|_| a.alloc::<u8>(tenth)).collect::<Result<Vec<_>>>()?);
    a.synchronize()?;
    let _gate = a.gate()?;
    assert_eq!(a.alloc::<u8>(8 * tenth)?.len(), 8 * tenth);
    Ok(())
}

/// Queues a fill that `cuda-rt` knows nothing of.
fn foreign_fill(stream: CUstream, address: CUdeviceptr, value: u32) {
    raw_ok!(cuMemsetD32Async(address, value, 4, stream));
}

fn a_cached_block_follows_foreign_work_on_an_adopted_stream() -> Outcome {
    let (device, [a, owner], _) = rig()?;
    // SAFETY: the clone keeps the stream alive.
    let adopted = unsafe { Stream::from_raw(&device, owner.as_raw(), owner.clone()) }?;
    drop(a.zeros::<u32>(4)?);
    a.synchronize()?;
    let (buffer, mut copy) = (adopted.alloc::<u32>(4)?, a.alloc(4)?);
    let earlier_work = busy(&owner)?;
    adopted.lend([], |raw, []| foreign_fill(raw, buffer.as_raw(), 9))?;
    a.copy(&mut copy, &buffer)?;
    assert!(is_held(&a)?);
    drop(earlier_work);
    assert_eq!(a.download(&copy)?, [9; 4]);
    Ok(())
}

fn an_exported_block_is_reused_only_after_its_consumer() -> Outcome {
    let (_device, [consumer, b], _) = rig()?;
    let buffer = consumer.zeros::<u32>(4)?;
    let address = buffer.as_raw();
    let exported = Tensor::new(buffer, DataType::U32, &[4])?.into_raw(&consumer)?;
    consumer.synchronize()?;
    let earlier_work = busy(&consumer)?;
    consumer.lend([], |raw, []| foreign_fill(raw, address, 9))?;
    // SAFETY: a managed tensor has its deleter after a version and a pointer, and this is the last use.
    unsafe { exported.cast::<unsafe extern "C" fn(*mut c_void)>().add(2).read()(exported) };
    let successor = b.zeros::<u32>(4)?;
    finish(&b)?;
    drop(earlier_work);
    finish(&consumer)?;
    assert_eq!(b.download(&successor)?, [0; 4]);
    Ok(())
}
