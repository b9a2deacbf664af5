//! Nothing blocks behind a closed wait. The stand-in objects to any call that would.

use cuda_rt::host::HostBuffer;
use cuda_rt::{Device, ErrorKind, HostSignal, MemOp, PinnedBuffer, Stream, Until};
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases};

use crate::driver::{self, Live};
use crate::rig::{assert_mentions, every_handle, failure, rig};

pub fn cases() -> Vec<Case> {
    cases![
        a_device_wait_behind_another_devices_gate_is_refused,
        drops_behind_a_closed_gate_return_at_once,
        drops_behind_a_closed_gate_return_at_once
            .variant("no_pools")
            .first(driver::only_plain_memory),
        drops_behind_a_signal_wait_return_at_once,
        drops_behind_a_replayed_signal_wait_return_at_once,
        the_last_handle_drops_behind_a_signal_wait,
        calls_that_would_deadlock_are_refused,
        a_wait_through_a_late_checkpoint_is_refused.env("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
        a_reader_behind_a_gate_does_not_hold_the_stream_that_frees,
        a_first_launch_behind_a_gate_completes,
        a_dropped_or_forgotten_transfer_keeps_its_pages,
    ]
}

/// Drops every handle while `hold` holds the stream, and checks that all is released afterwards.
fn drop_while_held<Release: FnOnce()>(
    hold: impl FnOnce(&Stream) -> cuda_rt::Result<Release>,
) -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let (mut handles, mut buffer) = (every_handle(&stream)?, stream.zeros::<u32>(1)?);
    let elsewhere = every_handle(&Stream::new(&Device::new(1)?)?)?;
    let release = hold(&stream)?;
    stream.fill(&mut buffer, 1)?;
    let waits = driver::device_waits();
    std::thread::spawn({
        let half = handles.split_off(handles.len() / 2);
        move || drop(half)
    })
    .join()
    .unwrap();
    drop((handles, buffer, elsewhere));
    assert_eq!(driver::device_waits(), waits);
    assert!(!stream.is_idle()?);

    release();
    stream.synchronize()?;
    drop(stream);
    assert_eq!(driver::live(), Live::default());
    Ok(())
}

fn drops_behind_a_closed_gate_return_at_once() -> Outcome {
    drop_while_held(|stream| stream.gate().map(|gate| || gate.open()))
}

fn drops_behind_a_signal_wait_return_at_once() -> Outcome {
    drop_while_held(|stream| {
        let signal = HostSignal::new(stream.device(), 0_u32)?;
        stream.mem_op(MemOp::wait(&signal, Until::Equal(1)))?;
        Ok(move || signal.store(1))
    })
}

fn drops_behind_a_replayed_signal_wait_return_at_once() -> Outcome {
    drop_while_held(|stream| {
        let signal = HostSignal::new(stream.device(), 0_u32)?;
        stream.replay(
            &stream.capture(|stream| stream.mem_op(MemOp::wait(&signal, Until::Equal(1))))?.0,
        )?;
        Ok(move || signal.store(1))
    })
}

fn the_last_handle_drops_behind_a_signal_wait() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let handles = every_handle(&stream)?;
    stream.mem_op(MemOp::wait(&*HostSignal::new(stream.device(), 0_u32)?, Until::Equal(1)))?;
    let waits = driver::device_waits();
    drop((handles, stream));
    assert_eq!(driver::device_waits(), waits);
    Ok(())
}

fn calls_that_would_deadlock_are_refused() -> Outcome {
    let (device, [a, b, c], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    let gate = a.gate()?;
    a.fill(&mut buffer, 1)?;
    // `b` follows `a` only through the buffer.
    let results = [
        a.synchronize(),
        a.record()?.wait(),
        b.download(&buffer).map(drop),
        b.fill(&mut buffer, 1).and_then(|()| b.synchronize()),
        device.synchronize(),
        Kernels::built_in(&device).map(drop),
    ];
    results.into_iter().for_each(|result| _ = failure(ErrorKind::WouldDeadlock, result));
    assert_eq!(c.download(&c.upload(&[2])?)?, [2]);
    gate.open();
    assert_eq!(b.download(&buffer)?, [1]);
    Ok(())
}

fn a_reader_behind_a_gate_does_not_hold_the_stream_that_frees() -> Outcome {
    let (_device, [a, b, _], _) = rig()?;
    let (source, mut copy) = (a.upload(&[3])?, b.alloc(1)?);
    let gate = b.gate()?;
    b.copy(&mut copy, &source)?;
    drop(source);
    a.synchronize()?;
    gate.open();
    assert_eq!(b.download(&copy)?, [3]);
    b.synchronize()?;
    assert_eq!(driver::live().allocations, 1);
    Ok(())
}

fn a_first_launch_behind_a_gate_completes() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let gate = a.gate()?;
    let mut buffer = a.upload(&[1])?;
    kernels.stir(&a, buffer.view_mut(), 2)?;
    gate.open();
    assert_eq!(a.download(&buffer)?, [7]);
    Ok(())
}

fn a_dropped_or_forgotten_transfer_keeps_its_pages() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let mut buffer = a.zeros::<u32>(2)?;
    let gate = a.gate()?;
    drop(a.upload_async(buffer.slice_mut(..1)?, PinnedBuffer::from_slice(&device, &[1])?)?);
    std::mem::forget(
        a.upload_async(buffer.slice_mut(1..)?, PinnedBuffer::from_slice(&device, &[2])?)?,
    );
    let _reuse =
        [PinnedBuffer::from_slice(&device, &[9_u32])?, PinnedBuffer::from_slice(&device, &[9])?];
    gate.open();
    assert_eq!(a.download(&buffer)?, [1, 2]);
    Ok(())
}

fn a_device_wait_behind_another_devices_gate_is_refused() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let far = cuda_rt::Stream::new(&cuda_rt::Device::new(1)?)?;
    let _gate = far.gate()?;
    a.wait_for(&far.record()?)?;
    failure(ErrorKind::WouldDeadlock, device.synchronize());
    Ok(())
}

/// The fills come before the gate, but the events that would show their end come after it.
fn a_wait_through_a_late_checkpoint_is_refused() -> Outcome {
    driver::pace(driver::Pace::OnDemand);
    let (device, [held, untouched, used_again], _) = rig()?;
    let mut buffers = [HostBuffer::<u32>::zeros(&device, 1)?, HostBuffer::zeros(&device, 1)?];
    let mut other = used_again.alloc::<u32>(1)?;
    untouched.fill(&mut buffers[0], 7)?;
    used_again.fill(&mut buffers[1], 7)?;
    let gate = held.gate()?;
    used_again.fill(&mut other, 1)?;
    for buffer in &mut buffers {
        let error = failure(ErrorKind::WouldDeadlock, buffer.map());
        assert_mentions(&error, &["CUDA_DEVICE_MAX_CONNECTIONS"]);
    }
    gate.open();
    for buffer in &mut buffers {
        assert_eq!(*buffer.map()?, [7]);
    }
    Ok(())
}
