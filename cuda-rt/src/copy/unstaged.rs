//! Copies straight from or to a borrowed slice.
//!
//! The driver blocks in such a copy until the stream has come that far, and stalls every other call
//! on that stream meanwhile. So one is made only on a stream that has nothing before it.

use std::time::Duration;

use cuda_sys::driver::CUresult;

use super::wait_for_turn;
use crate::capture;
use crate::error::Result;
use crate::stream::{Position, Stream, StreamGuard};
use crate::submit::{Operation, submit};
use crate::track::{Access, Use};

/// Makes the copy and waits for it, if the stream is idle. False if it is not.
pub(super) fn copy_if_idle(
    stream: &Stream,
    call: &'static str,
    on_device: Use<'_>,
    copy: &impl Fn(&StreamGuard<'_>) -> Result<()>,
) -> Result<bool> {
    copy_and_wait(stream, call, on_device, |guard| Ok(guard.has_ended(call)?.then(|| copy(guard))))
}

/// Waits for the stream, makes the copy, and waits for that.
pub(super) fn copy(
    stream: &Stream,
    call: &'static str,
    on_device: Use<'_>,
    copy: &impl Fn(&StreamGuard<'_>) -> Result<()>,
) -> Result<()> {
    wait_for_turn(stream, call, on_device)?;
    if copy_if_idle(stream, call, on_device, copy)? {
        return Ok(());
    }
    // Another thread has added work since, which may be a gate. The attempt counts as a use behind
    // that work, and if it is a write, the internal stream would be held waiting for it.
    if on_device.access == Access::Write {
        wait_for_turn(stream, call, on_device)?;
    }
    capture::eagerly(stream.device(), |internal| {
        copy_and_wait(internal, call, on_device, |guard| Ok(Some(copy(guard)))).map(drop)
    })
}

/// `copy` gives the driver's answer, or `None` if it has not called the driver.
fn copy_and_wait(
    stream: &Stream,
    call: &'static str,
    on_device: Use<'_>,
    copy: impl FnOnce(&StreamGuard<'_>) -> Result<Option<Result<()>>>,
) -> Result<bool> {
    let operation = Operation { is_awaited: true, ..Operation::new(call) };
    let queue =
        |guard: &mut StreamGuard<'_>| Ok(copy(guard)?.map(|queued| (queued, guard.position())));
    match submit(stream, operation, [on_device], queue)? {
        Some((queued, end)) => queued.and(wait_whatever_fails(call, &end)).map(|()| true),
        None => Ok(false),
    }
}

/// Returns the first error, but only once the device cannot use the slice any more.
fn wait_whatever_fails(call: &'static str, end: &Position) -> Result<()> {
    let first = end.wait(call);
    let mut last = first.clone();
    while last.is_err_and(|error| {
        let is_gone =
            [CUresult::CUDA_ERROR_DEINITIALIZED, CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED];
        !error.is_fatal() && !is_gone.into_iter().any(|code| error.is(code))
    }) {
        std::thread::sleep(Duration::from_millis(1));
        last = end.wait(call);
    }
    first
}
