//! Requests that use guards, and drop or forget them at awkward moments.

use std::sync::mpsc;

use cuda_rt::host::HostBuffer;
use cuda_rt::{DeviceBuffer, Loan, Result, Stream};
use fastrand::Rng;

use super::Server;
use cuda_tests::guards::{ENDINGS, forget_a_capture, lent_copy};
use cuda_tests::raw::foreign_copy;

type Buffer = DeviceBuffer<u32>;

/// A copy of `input` by foreign work, on either stream or on the common one.
pub(super) fn through_loans(
    server: &Server,
    [a, b]: [&Stream; 2],
    input: &Buffer,
    rng: &mut Rng,
) -> Result<Buffer> {
    let stream = [a, b, &server.common_stream][rng.usize(..3)];
    let copy = b.alloc(input.len())?;
    // Every client lends this buffer, on streams of its own.
    let _weights = a.loan(Loan::read(&server.weights))?;
    lent_copy(stream, copy.view(), input.view(), ENDINGS[rng.usize(..ENDINGS.len())])?;
    Ok(copy)
}

/// A copy of `input` by a graph from a guard, after a capture that has come to nothing.
pub(super) fn through_a_capture(
    server: &Server,
    [a, b]: [&Stream; 2],
    input: &Buffer,
    rng: &mut Rng,
) -> Result<Buffer> {
    let mut copy = a.alloc(input.len())?;
    let mut middle = b.alloc(input.len())?;
    if rng.bool() {
        let _abandoned = b.begin_capture()?;
        a.fill(&mut copy, 0)?;
    } else {
        forget_a_capture(b, || a.fill(&mut copy, 0))?;
    }

    // This loan outlasts the capture, and only it tells the graph of `input`.
    let from = a.loan(Loan::read(input))?;
    let capture = if rng.bool() { a.begin_capture() } else { server.pool.begin_capture(a) }?;
    let to = a.loan(Loan::write(&mut middle))?;
    foreign_copy(a, to.address(), from.address(), input.len())?;
    drop(to);
    lent_copy(b, copy.view(), middle.view(), ENDINGS[rng.usize(..ENDINGS.len())])?;
    let graph = capture.finish()?;
    drop(from);
    b.replay(&graph)?;
    Ok(copy)
}

/// Checks that an updated graph's callback sees `input`.
pub(super) fn read_in_a_callback([a, b]: [&Stream; 2], input: &Buffer) -> Result<()> {
    let mut on_host = HostBuffer::zeros(a.device(), input.len())?;
    let (sender, receiver) = mpsc::channel();
    let (mut graph, ()) = a.capture(|a| a.copy(&mut on_host, input))?;
    let capture = graph.begin_update(a)?;
    a.copy(&mut on_host, input)?;
    b.read_in_callback(&on_host, move |elements| _ = sender.send(elements.to_vec()))?;
    capture.finish_update(&mut graph)?;
    a.replay(&graph)?;
    b.fill(&mut on_host, 0)?;
    drop(on_host);
    a.synchronize()?;
    assert_eq!(receiver.try_recv().ok(), Some(a.download(input)?));
    Ok(())
}
