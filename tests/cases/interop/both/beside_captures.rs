//! Another library captures in global mode, as PyTorch does, and nothing of ours breaks that.

use std::ptr::null_mut;
use std::thread;

use cuda_rt::dlpack::{DataType, Tensor};
use cuda_rt::{
    ExecutionStatus, HostSignal, ManagedBuffer, MemOp, PinnedBuffer, Result, Signal, Stream, Until,
};
use cuda_sys::driver::{CUstream, CUstreamCaptureMode as Mode};

use cuda_tests::rig::{A_WHILE, PATIENCE, rig};
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, block_on, cases, raw_ok};

pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        every_call_on_any_thread_leaves_a_foreign_capture_intact.unsanitized(),
        pending_futures_leave_a_foreign_capture_intact.unsanitized(),
        clean_up_keeps_off_our_stream_while_another_library_captures_it,
        a_threads_capture_mode_is_put_back,
    ];
    cases.into_iter().map(Case::cached).collect()
}

/// Runs `work` during a capture of `stream`, and returns how many nodes the graph has.
fn during_capture(
    stream: CUstream,
    work: impl FnOnce() -> Outcome,
) -> Result<usize, Box<dyn std::error::Error>> {
    raw_ok!(cuStreamBeginCapture_v2(stream, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL));
    work()?;
    let (mut graph, mut nodes) = (null_mut(), 0);
    raw_ok!(cuStreamEndCapture(stream, &mut graph));
    raw_ok!(cuGraphGetNodes(graph, null_mut(), &mut nodes));
    raw_ok!(cuGraphDestroy(graph));
    Ok(nodes)
}

fn use_everything(stream: &Stream) -> Result<()> {
    let device = stream.device();
    let (other, kernels) = (Stream::new(device)?, Kernels::load(device)?);
    for len in [4, 100_000, 2 << 20] {
        let mut buffer = stream.upload(&vec![1; len])?;
        kernels.stir(&other, buffer.view_mut(), 2)?;
        assert!(stream.download(&buffer)? == vec![7; len]);
    }
    let (graph, output) = stream.capture(|stream| stream.upload(&[3u32]))?;
    let (span, ()) = stream.track(|stream| stream.replay(&graph))?;
    span.wait_timeout(PATIENCE)?;
    assert_eq!(*block_on(other.download_async(PinnedBuffer::zeros(device, 1)?, &output)?)?, [3]);

    let mut managed = ManagedBuffer::<u32>::zeros(device, 1)?;
    stream.fill(&mut managed, 5)?;
    assert_eq!(*managed.map()?, [5]);
    drop(PinnedBuffer::<u8>::zeros(device, 257 << 20)?);
    stream.mem_op(MemOp::wait(&Signal::new(device, 1u32)?, Until::Equal(1)))?;
    stream.callback(|| ())?;
    stream.gate()?.open();

    let exported = Tensor::new(output, DataType::U32, &[1])?.into_raw(&other)?;
    // SAFETY: the tensor was just made ready on that stream. Dropping it runs our deleter.
    drop(unsafe { Tensor::from_raw(&other, exported) }?);
    let event = stream.record()?;
    event.wait()?;
    other.synchronize()?;
    assert_eq!((event.status(), stream.is_idle()?), (ExecutionStatus::Complete, true));
    device.pool().trim()
}

fn every_call_on_any_thread_leaves_a_foreign_capture_intact() -> Outcome {
    let (_device, [ours, theirs], _) = rig()?;
    let nodes = during_capture(theirs.as_raw(), || {
        use_everything(&ours)?;
        Ok(thread::scope(|scope| scope.spawn(|| use_everything(&ours)).join())
            .expect("no panic")?)
    })?;
    assert_eq!(nodes, 0);
    Ok(())
}

fn pending_futures_leave_a_foreign_capture_intact() -> Outcome {
    let (device, [ours, theirs], _) = rig()?;
    let (signal, gate) = (HostSignal::new(&device, 0u32)?, ours.gate()?);
    ours.mem_op(MemOp::write(&signal, 1))?;
    let event = ours.record()?;
    thread::scope(|scope| {
        let waiters = [
            scope.spawn(|| block_on(&event)),
            scope.spawn(|| block_on(signal.when(Until::Equal(1)))),
        ];
        during_capture(theirs.as_raw(), || {
            thread::sleep(A_WHILE);
            assert_eq!(event.status(), ExecutionStatus::Submitted);
            gate.open();
            Ok(waiters.into_iter().try_for_each(|waiter| waiter.join().expect("no panic"))?)
        })
        .map(drop)
    })
}

fn clean_up_keeps_off_our_stream_while_another_library_captures_it() -> Outcome {
    let (device, [shared, other], kernels) = rig()?;
    device.pool().set_retained_limit(0)?;
    let (buffer, mut managed) = (shared.zeros::<u32>(4)?, ManagedBuffer::<u32>::zeros(&device, 4)?);
    shared.copy(&mut managed, &buffer)?;
    let nodes = during_capture(shared.as_raw(), || {
        drop((buffer, managed));
        other.synchronize()?;
        // These go into their graph, with no checkpoint among them that we would query later.
        (0..300).try_for_each(|_| kernels.dawdle(&shared, 1))?;
        drop(shared.record()?);
        Ok(other.record()?.wait()?)
    })?;
    assert_eq!(nodes, 300);
    assert_eq!(super::used_once_graphs_are_gone(&shared, 0)?, 0);
    Ok(())
}

fn a_threads_capture_mode_is_put_back() -> Outcome {
    let (_device, [stream, _], _) = rig()?;
    let mut mode = Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    raw_ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    assert_eq!(mode, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL);
    use_everything(&stream)?;
    raw_ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    assert_eq!(mode, Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    Ok(())
}
