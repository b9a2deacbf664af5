//! Copies and fills. Every call takes its destination first.

mod crew;
mod download;
mod fill;
mod on_device;
mod staging;
mod transfer;
mod upload;
mod workers;

pub use on_device::Rows;
pub use staging::Staging;
pub use transfer::Transfer;

use crate::error::{Error, Result, driver};
use crate::memory::Region;
use crate::ordering::{self, Use};
use crate::stream::{Borrow, Stream, Turn};

#[inline]
fn check_lengths(call: &'static str, to: usize, from: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    Err(Error::invalid(
        call,
        format!("the destination has {to} elements and the source {from}; slice the longer"),
    ))
}

/// # Safety
/// `from` is readable for the region's length until the copy ends, and the turn may write `to`.
#[inline]
unsafe fn send(turn: &Turn<'_>, to: Region<'_>, from: *const u8) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { driver!(cuMemcpyHtoDAsync_v2(to.address, from.cast(), to.bytes, turn.raw())) }
}

/// # Safety
/// `to` is writable for the region's length until the copy ends, and the turn may read `from`.
#[inline]
unsafe fn fetch(turn: &Turn<'_>, to: *mut u8, from: Region<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { driver!(cuMemcpyDtoHAsync_v2(to.cast(), from.address, from.bytes, turn.raw())) }
}

/// A turn for a copy that blocks inside the driver. It waits for earlier work first, since other
/// threads may need the stream before that work can end.
fn idle_turn<'s>(stream: &'s Stream, call: &'static str, uses: Use<'_>) -> Result<Turn<'s>> {
    let turn = ordering::order(stream, call, [uses])?;
    if turn.is_idle()? {
        return Ok(turn);
    }
    drop(turn);
    stream.queue().synchronize(call)?;
    ordering::order(stream, call, [uses])
}

/// Copies straight from or to borrowed memory, and returns only once the device is done with it.
fn directly(
    turn: Turn<'_>,
    call: &'static str,
    copy: impl FnOnce(&Turn<'_>) -> Result<()>,
) -> Result<()> {
    turn.holds().check(call)?;
    let queued = copy(&turn);
    let stream: Borrow<'_> = turn.into_borrow();
    queued.and(stream.synchronize_surely())
}

/// Unlike `bytemuck::cast_slice`, this takes elements of no size.
#[inline]
fn as_bytes<T: bytemuck::Pod>(elements: &[T]) -> &[u8] {
    // SAFETY: a `Pod` has no padding.
    unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) }
}
