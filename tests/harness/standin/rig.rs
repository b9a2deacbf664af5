//! What most cases start with.

use cuda_rt::{Device, ErrorKind, Result, Stream};
use cuda_tests::sequence::Kernels;

/// The first device, three streams on it, and the built-in kernels.
pub fn rig() -> Result<(Device, [Stream; 3], Kernels)> {
    let device = Device::new(0)?;
    let streams = [Stream::new(&device)?, Stream::new(&device)?, Stream::new(&device)?];
    let kernels = Kernels::built_in(&device)?;
    Ok((device, streams, kernels))
}

/// The error of a call that must fail in this way.
#[track_caller]
pub fn failure<T>(kind: ErrorKind, result: Result<T>) -> cuda_rt::Error {
    let Err(error) = result else { panic!("the call should fail with {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

#[track_caller]
pub fn assert_mentions(error: &cuda_rt::Error, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} should be in: {text}");
}

/// One of every kind of handle, each with work queued.
pub fn every_handle(stream: &Stream) -> Result<Vec<Box<dyn Send>>> {
    use cuda_rt::{HostSignal, ManagedBuffer, MemOp, MemOpBatch, PinnedBuffer, Signal};

    let device = stream.device();
    let (other, kernels) = (Stream::new(device)?, Kernels::built_in(device)?);
    let mut buffer = stream.upload(&[1_u32; 8])?;
    let mut managed = ManagedBuffer::<u32>::zeros(device, 8)?;
    let mut global = kernels.module.global::<u32>("table")?;
    let (signal, host_signal) = (Signal::new(device, 0_u32)?, HostSignal::new(device, 0_u64)?);
    let (graph, ()) = stream.capture(|stream| kernels.stir(stream, buffer.view_mut(), 1))?;
    stream.replay(&graph)?;
    other.copy(&mut managed, &buffer)?;
    other.fill(&mut global, 1)?;
    let mut batch = MemOpBatch::new();
    batch.push(MemOp::write(&signal, 1));
    batch.push(MemOp::write(&host_signal, 1));
    let (span, ()) = stream.track(|stream| stream.mem_ops(&mut batch))?;
    let transfer = stream.download_async(PinnedBuffer::zeros(device, 8)?, &buffer)?;
    // Too large for the pool of pinned buffers to keep, so that its drop unregisters it.
    let pinned = PinnedBuffer::<u8>::zeros(device, 300 << 20)?;
    let event = other.record()?;

    macro_rules! boxed {
        ($($handle:ident),*) => { vec![$(Box::new($handle)),*] };
    }
    Ok(boxed![
        buffer,
        managed,
        global,
        signal,
        host_signal,
        batch,
        graph,
        span,
        transfer,
        pinned,
        event,
        kernels,
        other
    ])
}
