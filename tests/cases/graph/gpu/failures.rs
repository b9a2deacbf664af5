//! What must not break a capture, and what a broken one leaves behind.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_rt::{
    Error, ErrorKind, HostSignal, Limit, ManagedBuffer, MemOp, PinnedBuffer, Result, Signal, Stream,
};
use cuda_tests::{Case, Outcome, cases, raw};

use super::{Rig, assert_nodes, stirred_by};
use crate::support::{SLOW, load, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        what_cannot_be_captured_is_refused_and_the_capture_survives,
        drops_and_work_on_any_thread_leave_a_capture_intact,
        streams_work_after_an_error_or_a_panic,
        streams_work_after_a_foreign_call_breaks_the_capture.plants_faults(),
    ]
}

#[track_caller]
fn uncapturable<T>(result: Result<T, impl Into<Error>>, advice: &str) {
    refused(result, ErrorKind::Capture, &[advice]);
}

fn what_cannot_be_captured_is_refused_and_the_capture_survives() -> Outcome {
    let rig = Rig::new()?;
    let (device, held) = (&rig.device, rig.new_stream()?);
    let mut data = rig.stream.zeros::<u32>(4)?;
    let mut managed = ManagedBuffer::<u32>::zeros(device, 1)?;
    let (inner, ()) = rig.stream.capture(|_| Ok(()))?;
    let finished = rig.stream.record()?;
    rig.stream.synchronize()?;
    let gate = held.gate()?.into_send();
    let pending = held.record()?;

    let (graph, captured) = rig.stream.capture(|stream| {
        rig.stir(stream, data.view_mut(), 1)?;
        uncapturable(stream.wait_for(&pending), "before the replay");
        gate.open();
        stream.wait_for(&finished)?;
        uncapturable(stream.download(&data), "after a replay");
        uncapturable(stream.download_async(PinnedBuffer::zeros(device, 4)?, &data), "after it");
        uncapturable(stream.upload_async(&mut data, PinnedBuffer::zeros(device, 4)?), "before a");
        uncapturable(stream.synchronize(), "after a replay");
        uncapturable(stream.is_idle(), "after the capture");
        uncapturable(stream.gate(), "before the replay");
        uncapturable(stream.track(|_| Ok(())), "track the replay");
        uncapturable(stream.callback(|| ()), "after each replay");
        uncapturable(stream.upload_graph(&inner), "outer graph");
        uncapturable(held.capture(|_| Ok(())), "capturing already");
        uncapturable(managed.map(), "before the capture");
        uncapturable(device.synchronize(), "after the capture");
        uncapturable(device.set_limit(Limit::StackSize, 4096), "after the capture");
        let captured = stream.record()?;
        uncapturable(captured.wait(), "after a replay");
        uncapturable(captured.is_complete(), "after a replay");
        refused(stream.upload_into(&mut data, &[1]), ErrorKind::InvalidInput, &[]);
        rig.stir(stream, data.view_mut(), 2)?;
        Ok(captured)
    })?;
    uncapturable(held.wait_for(&captured), "after a replay");
    assert_nodes(&graph, [2, 0, 0, 0, 0]);
    rig.stream.replay(&graph)?;
    assert_eq!(rig.stream.download(&data)?, [stirred_by(0, [1, 2]); 4]);
    Ok(())
}

/// One handle of each kind, with its last use queued on `stream`.
fn handles(rig: &Rig, stream: &Stream) -> Result<impl Send + use<>> {
    let (device, reader) = (&rig.device, rig.new_stream()?);
    let module = load(device, "extern \"C\" __global__ void nothing() {}")?;
    let (mut buffer, mut managed) = (stream.zeros::<u32>(4)?, ManagedBuffer::zeros(device, 4)?);
    let signals = (Signal::new(device, 0u32)?, HostSignal::new(device, 0u32)?);
    let (graph, ()) = stream.capture(|stream| rig.stir(stream, buffer.view_mut(), 1))?;
    stream.replay(&graph)?;
    reader.copy(&mut managed, &buffer)?;
    let transfer = stream.download_async(PinnedBuffer::zeros(device, 4)?, &buffer)?;
    let (span, ()) = stream.track(|stream| stream.mem_op(MemOp::write(&signals.0, 1)))?;
    Ok((module, buffer, managed, signals, graph, transfer, span, stream.record()?, reader))
}

fn drops_and_work_on_any_thread_leave_a_capture_intact() -> Outcome {
    let rig = Rig::new()?;
    let (mut data, shared) = (rig.stream.zeros::<u32>(4)?, rig.stream.upload(&[8u32])?);
    let before = rig.bytes_in_use()?;
    let (here, there) = (handles(&rig, &rig.stream)?, handles(&rig, &rig.stream)?);
    rig.spin(&rig.stream, SLOW)?;
    let (graph, ()) = rig.stream.capture(|stream| {
        rig.stir(stream, data.view_mut(), 1)?;
        drop(here);
        let elsewhere = || -> Result<()> {
            drop(there);
            uncapturable(stream.zeros::<u8>(1), "another thread is capturing");
            uncapturable(stream.synchronize(), "another thread is capturing");
            uncapturable(rig.device.synchronize(), "after the capture");
            let own = rig.new_stream()?;
            assert_eq!(own.download(&shared)?, [8]);
            let (graph, sevens) = own.capture(|own| own.upload(&[7u32]))?;
            own.replay(&graph)?;
            assert_eq!(own.download(&sevens)?, [7]);
            rig.device.pool().trim()
        };
        std::thread::scope(|scope| scope.spawn(elsewhere).join().expect("no panic"))?;
        rig.stir(stream, data.view_mut(), 2)
    })?;
    assert_nodes(&graph, [2, 0, 0, 0, 0]);
    rig.stream.replay(&graph)?;
    assert_eq!(rig.stream.download(&data)?, [stirred_by(0, [1, 2]); 4]);
    assert_eq!(rig.bytes_in_use()?, before);
    Ok(())
}

/// Ends a forked capture with `fail`, which `check` runs, and then uses everything again.
fn check_recovery(
    fail: impl Fn(&Stream) -> Result<()>,
    check: impl FnOnce(&mut dyn FnMut() -> Result<()>),
) -> Outcome {
    let rig = Rig::new()?;
    let (stream, fork) = (&rig.stream, rig.new_stream()?);
    let mut data = stream.upload(&[1u32; 4])?;
    let (before, mut escaped) = (rig.bytes_in_use()?, None);
    check(&mut || {
        let work = |stream: &Stream| {
            rig.stir(stream, data.view_mut(), 1)?;
            let temporary = rig.mix(&fork, &data, &data)?;
            escaped = Some(rig.mix(&fork, &temporary, &stream.upload(&[1; 4])?)?);
            fail(stream)
        };
        stream.capture(work).map(drop)
    });
    assert!(!cuda_rt::Graph::is_capturing());
    assert_eq!(fork.download(&data)?, [1; 4]);
    let mut escaped = escaped.expect("the capture got that far");
    stream.fill(&mut escaped, 3)?;
    assert_eq!(fork.download(&escaped)?, [3; 4]);
    drop(escaped);
    assert_eq!(rig.bytes_in_use()?, before);

    let (graph, ()) = stream.capture(|_| rig.stir(&fork, data.view_mut(), 2))?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&data)?, [stirred(1, 2); 4]);
    Ok(())
}

fn streams_work_after_an_error_or_a_panic() -> Outcome {
    check_recovery(
        |stream| stream.alloc::<u64>(usize::MAX).map(drop),
        |capture| assert_eq!(capture().unwrap_err().call(), "Stream::alloc"),
    )?;
    check_recovery(
        |_| panic!("this closure panics on purpose"),
        |capture| assert!(catch_unwind(AssertUnwindSafe(capture)).is_err()),
    )
}

fn streams_work_after_a_foreign_call_breaks_the_capture() -> Outcome {
    check_recovery(
        |stream| stream.lend([], |stream, []| _ = raw!(cuStreamSynchronize(stream))),
        |capture| uncapturable(capture(), "CAPTURE"),
    )
}
