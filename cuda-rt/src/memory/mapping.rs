//! The host's turn at memory that device work uses too.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::ViewMut;
use crate::base::error::Result;
use crate::base::process;
use crate::device::{Resource, Waited};
use crate::stream::{Operation, capture, taints};

/// A [`ManagedBuffer`](super::ManagedBuffer) or a `HostBuffer` as a host slice. Meanwhile a graph that
/// uses the buffer refuses to replay.
///
/// A child that is forked meanwhile does not inherit the memory, and crashes if it reads the slice.
pub struct Mapping<'a, T> {
    elements: &'a mut [T],
    _mapped: Mapped<'a>,
}

/// Keeps replays away from a resource, until it is dropped.
struct Mapped<'a>(&'a Resource);

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        if !process::forked() {
            self.0.usage.unmap();
        }
    }
}

impl<'a, T: Pod> Mapping<'a, T> {
    /// Waits for the device's work on `part`.
    ///
    /// # Safety
    /// The host sees the initialised elements of `part` at `start`. `part` borrows its whole buffer mutably.
    pub(crate) unsafe fn new(
        call: &'static str,
        part: ViewMut<'a, T>,
        start: *mut T,
    ) -> Result<Self> {
        let write = part.region().write();
        let device = &write.resource.device;
        device.context().health(call)?;
        capture::refuse(call, "map the buffer before the capture, or after a replay")?;
        capture::check_real_use(&Operation::new(call), write)?;
        capture::note_real_use(write);
        let mut last_uses = write.resource.usage.map(write.range);
        last_uses.extend(write.open_loans());
        let mapped = Mapped(write.resource);
        for last_use in last_uses.iter() {
            last_use.wait(call)?;
        }
        device.after_wait(Waited::InDriver);
        // After a fault, work counts as ended even if it never ran.
        device.context().health(call)?;
        taints::of(part.region().read()).check_data()?;
        // SAFETY: all work on the part has ended, the borrow keeps out the user's, and `mapped` keeps
        // out replays.
        let elements = unsafe { std::slice::from_raw_parts_mut(start, part.len()) };
        Ok(Self { elements, _mapped: mapped })
    }
}

impl<T> Deref for Mapping<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.elements
    }
}

impl<T> DerefMut for Mapping<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.elements
    }
}

impl<T: fmt::Debug> fmt::Debug for Mapping<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.elements.fmt(f)
    }
}
