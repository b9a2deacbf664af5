//! Threads, foreign contexts, two devices, and the end of a process.

use std::cell::RefCell;
use std::task::{Context, Waker};

use cuda_rt::{Device, ErrorKind, Stream};
use cuda_sys::driver::CUcontext;
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases, raw_new, raw_ok};

use crate::driver::{self, Live, Pace};
use crate::rig::{assert_mentions, every_handle, failure, rig};

pub fn cases() -> Vec<Case> {
    cases![
        each_handle_drops_on_a_new_thread,
        a_foreign_context_is_current_afterwards,
        the_second_device_leaves_no_context_current,
        copies_between_devices_need_no_peer_access,
        work_on_a_peers_memory_needs_peer_access,
        handles_drop_inside_a_callback,
        a_buffer_dropped_in_a_callback_keeps_no_device_open,
        peer_access_ends_when_the_device_closes,
        a_copy_between_devices_is_captured_only_with_peer_access,
        a_capture_cleans_up_after_its_closure_has_changed_the_device,
        a_reset_is_refused_while_handles_live,
        exit_with_thread_locals_and_a_pending_future_is_silent.silent(),
        use_after_fork_is_an_error,
        a_child_does_not_wait_for_the_allocators_lock.cached(),
    ]
}

fn current() -> CUcontext {
    raw_new!(cuCtxGetCurrent())
}

fn each_handle_drops_on_a_new_thread() -> Outcome {
    for ordinal in 0..2 {
        for handle in every_handle(&Stream::new(&Device::new(ordinal)?)?)? {
            std::thread::spawn(move || drop(handle)).join().unwrap();
        }
        assert_eq!(driver::live(), Live::default());
    }
    Ok(())
}

fn a_foreign_context_is_current_afterwards() -> Outcome {
    let device = Device::new(0)?;
    let foreign = raw_new!(cuCtxCreate_v2(0, 0));
    let stream = Stream::new(&device)?;
    let handles = every_handle(&stream)?;
    assert_eq!(stream.download(&stream.upload(&[1, 2])?)?, [1, 2]);
    failure(ErrorKind::OutOfMemory, stream.alloc::<u8>(1 << 31));
    assert_eq!(current(), foreign);
    drop((handles, stream, device));
    assert_eq!(current(), foreign);
    assert_eq!(driver::live(), Live { contexts: 1, ..Live::default() });
    Ok(())
}

/// A context left current would change the device of the thread's later runtime calls.
fn the_second_device_leaves_no_context_current() -> Outcome {
    let _handles = every_handle(&Stream::new(&Device::new(1)?)?)?;
    assert!(current().is_null());
    Ok(())
}

fn copies_between_devices_need_no_peer_access() -> Outcome {
    driver::pace(Pace::OnDemand);
    let (first, second) = (Stream::new(&Device::new(0)?)?, Stream::new(&Device::new(1)?)?);
    let (mut there, mut back) = (second.alloc(3)?, first.alloc(3)?);
    second.copy(&mut there, &first.upload(&[1, 2, 3])?)?;
    second.copy(&mut back, &there)?;
    drop(there);
    assert_eq!(first.download(&back)?, [1, 2, 3]);
    assert_eq!(driver::calls("cuMemcpyPeerAsync"), 2);
    Ok(())
}

fn work_on_a_peers_memory_needs_peer_access() -> Outcome {
    let (device, [a, _, _], kernels) = rig()?;
    let peer = Device::new(1)?;
    let there = Stream::new(&peer)?;
    let mut buffer = there.upload(&[1_u32])?;
    let error = failure(ErrorKind::InvalidInput, kernels.stir(&a, buffer.view_mut(), 2));
    assert_mentions(&error, &["peer access"]);
    let error = failure(ErrorKind::InvalidInput, Kernels::built_in(&peer)?.dawdle(&a, 1));
    assert_mentions(&error, &["device 1", "device 0"]);

    device.enable_peer_access(&peer)?;
    device.enable_peer_access(&peer)?;
    kernels.stir(&a, buffer.view_mut(), 2)?;
    assert_eq!(there.download(&buffer)?, [7]);
    Ok(())
}

fn handles_drop_inside_a_callback() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let (handles, inside) = (every_handle(&stream)?, stream.clone());
    let (sender, receiver) = std::sync::mpsc::channel();
    stream.callback(move || {
        drop(handles);
        sender.send(inside.synchronize()).unwrap();
    })?;
    stream.synchronize()?;
    failure(ErrorKind::WouldDeadlock, receiver.recv()?);
    drop(stream);
    assert_eq!(driver::live(), Live::default());
    Ok(())
}

fn a_buffer_dropped_in_a_callback_keeps_no_device_open() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let buffer = stream.zeros::<u32>(4)?;
    let (dropped, has_dropped) = std::sync::mpsc::channel::<()>();
    stream.callback(move || drop((buffer, dropped)))?;
    has_dropped.recv().expect_err("the sender is dropped after the buffer");
    drop(stream);
    assert_eq!(driver::live(), Live::default());
    Ok(())
}

fn peer_access_ends_when_the_device_closes() -> Outcome {
    let there = Stream::new(&Device::new(1)?)?;
    let mut buffer = there.zeros::<u32>(1)?;
    let here = Stream::new(&Device::new(0)?)?;
    here.device().enable_peer_access(there.device())?;
    here.fill(&mut buffer, 1)?;
    drop(here);
    assert_eq!(driver::live().contexts, 1, "the buffer should not keep the other device open");
    let here = Stream::new(&Device::new(0)?)?;
    assert_mentions(&failure(ErrorKind::InvalidInput, here.fill(&mut buffer, 2)), &["peer access"]);
    assert_eq!(there.download(&buffer)?, [1]);
    Ok(())
}

fn a_copy_between_devices_is_captured_only_with_peer_access() -> Outcome {
    let (here, there) = (Stream::new(&Device::new(0)?)?, Stream::new(&Device::new(1)?)?);
    let (source, mut copy) = (there.upload(&[7_u32])?, here.zeros(1)?);
    here.capture(|here| {
        assert_mentions(
            &failure(ErrorKind::Capture, here.copy(&mut copy, &source)),
            &["peer access"],
        );
        Ok(())
    })?;
    here.device().enable_peer_access(there.device())?;
    here.replay(&here.capture(|here| here.copy(&mut copy, &source))?.0)?;
    assert_eq!(here.download(&copy)?, [7]);
    Ok(())
}

fn a_capture_cleans_up_after_its_closure_has_changed_the_device() -> Outcome {
    let ((_device, [a, b, _], _), other) = (rig()?, Device::new(1)?);
    let mut buffer = a.zeros::<u32>(1)?;
    let failed = a.capture(|_| {
        b.fill(&mut buffer, 1)?;
        raw_ok!(cuCtxSetCurrent(other.as_raw()));
        Err::<(), _>(cuda_rt::Error::caller("planted"))
    });
    failure(ErrorKind::Caller, failed);
    assert_eq!([a.download(&buffer)?, b.download(&buffer)?], [[0]; 2]);
    Ok(())
}

fn a_reset_is_refused_while_handles_live() -> Outcome {
    let buffer = Stream::new(&Device::new(0)?)?.zeros::<u8>(1)?;
    // SAFETY: nothing else in this process uses the device.
    let reset = || unsafe { Device::reset(0) };
    failure(ErrorKind::InUse, reset());
    assert_eq!(driver::calls("Reset"), 0);
    drop(buffer);
    reset()?;
    assert_eq!(driver::calls("Reset"), 1);
    Ok(())
}

fn exit_with_thread_locals_and_a_pending_future_is_silent() -> Outcome {
    thread_local!(static KEPT: RefCell<Vec<Box<dyn Send>>> = const { RefCell::new(Vec::new()) });
    let stream = Stream::new(&Device::new(0)?)?;
    let for_a_thread = every_handle(&stream)?;
    std::thread::spawn(|| KEPT.set(for_a_thread)).join().unwrap();
    KEPT.set(every_handle(&stream)?);

    std::mem::forget(stream.gate()?);
    let mut future = Box::pin(stream.record()?.into_future());
    // A future goes to the polling thread only once it has been pending for a while.
    for _ in 0..2 {
        assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    std::mem::forget(future);
    Ok(())
}

#[cfg(unix)]
fn use_after_fork_is_an_error() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let (handles, mut buffer) = (every_handle(&a)?, a.zeros::<u32>(1)?);
    // SAFETY: the other threads hold no lock that the child takes, and it never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let calls = driver::calls("");
        let results = [
            a.fill(&mut buffer, 1),
            a.synchronize(),
            Device::new(0).map(drop),
            device.synchronize(),
        ];
        let refused = results
            .iter()
            .all(|result| result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Forked));
        drop((handles, buffer, a, device));
        std::process::exit(if refused && driver::calls("") == calls { 0 } else { 1 });
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);
    Ok(a.synchronize()?)
}

#[cfg(unix)]
fn a_child_does_not_wait_for_the_allocators_lock() -> Outcome {
    let (_device, [a, ..], _) = rig()?;
    drop(a.alloc::<u8>(1)?);
    // SAFETY: the child never returns, and `status` is writable.
    let status_of_child = || unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(5);
            libc::_exit(!a.alloc::<u8>(1).is_err_and(|it| it.kind() == ErrorKind::Forked) as i32);
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    let failure = std::thread::scope(|scope| {
        let forks = scope.spawn(|| (0..20).map(|_| status_of_child()).find(|&it| it != 0));
        while !forks.is_finished() {
            a.alloc::<u8>(1)?;
        }
        Ok::<_, cuda_rt::Error>(forks.join().expect("no panic"))
    })?;
    assert_eq!(failure, None);
    Ok(())
}

#[cfg(not(unix))]
use use_after_fork_is_an_error as a_child_does_not_wait_for_the_allocators_lock;

#[cfg(not(unix))]
fn use_after_fork_is_an_error() -> Outcome {
    Err("there is no fork here".into())
}
