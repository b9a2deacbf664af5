//! What goes with a wait: before a call that waits for the whole device, after any wait of the
//! host, and after a call that has run out of memory.

use super::Device;
use crate::base::error::{Error, ErrorKind, Result};
use crate::track::blocker::{self, DeviceWait};
use crate::track::deferred::{self, Collect};
use crate::track::live_queues;

/// How the host has waited.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waited {
    /// In the driver, for a stream or an event.
    InDriver,
    /// With queries only, after which the driver does not print kernels' output.
    ByPolling,
    /// For the whole device.
    ForDevice,
}

impl Device {
    /// Does the upkeep that is due when the host has seen some work end. No lock may be held.
    pub(crate) fn after_wait(&self, waited: Waited) {
        if waited == Waited::ByPolling {
            self.context().flush_printf();
        }
        deferred::collect(if waited == Waited::ForDevice { Collect::All } else { Collect::Most });
        for local in self.0.locals.iter() {
            local.after_wait();
        }
    }

    /// Makes a call that may wait for the whole device, and may need memory. The context is current.
    pub(crate) fn with_device_wait<T>(
        &self,
        call: &'static str,
        wait: DeviceWait,
        mut waiting_call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let _current = self.context().enter(call)?;
        with_reclaim(self, 0, || {
            blocker::with_device_wait(self.ordinal(), call, wait, &mut waiting_call)
        })
    }

    /// Gives back all memory that is only kept for reuse, or whose free was put off. No lock may be held.
    #[cold]
    pub(crate) fn give_back(&self) -> Result<()> {
        deferred::collect(Collect::NonBlocking);
        for local in self.0.locals.iter() {
            local.give_back(self)?;
        }
        deferred::collect(Collect::All);
        Ok(())
    }
}

/// Runs `allocate`, and if memory runs out, once more after [`Device::give_back`]. `bytes` is for the
/// error, and 0 if only the driver knows.
#[inline]
pub(crate) fn with_reclaim<T>(
    device: &Device,
    bytes: usize,
    mut allocate: impl FnMut() -> Result<T>,
) -> Result<T> {
    match allocate() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => device.give_back()?,
        result => return result,
    }
    allocate().map_err(|error| explain(error, device, bytes))
}

#[cold]
fn explain(error: Error, device: &Device, bytes: usize) -> Error {
    let memory = device.memory().ok().filter(|_| error.kind() == ErrorKind::OutOfMemory);
    let Some((free, total)) = memory.map(|it| (it.free, it.total)) else { return error };
    match bytes {
        0 => error.with_detail(format_args!("{free} of {total} bytes are free")),
        _ => {
            error.with_detail(format_args!("asked for {bytes} bytes, with {free} of {total} free"))
        }
    }
}

/// Makes a call that waits for all work on a device, and notes on each timeline that the work has ended.
pub(crate) fn synchronize(
    ordinal: usize,
    call: &'static str,
    wait: impl FnOnce() -> Result<()>,
) -> Result<()> {
    blocker::check_device_wait(ordinal, call)?;
    let device = Device::if_open(ordinal);
    let taints = device.as_ref().map(|device| device.taints().for_this_thread());
    let mut ends = Vec::new();
    for queue in live_queues(Some(ordinal)) {
        if let Ok(guard) = queue.lock(call) {
            // The stream may follow a gate on another device.
            guard.gates().check(call)?;
            ends.push(guard.position());
        }
    }
    // Most of the waiting is done first, while other threads can still capture and make gates.
    for end in &ends {
        let _ = end.wait(call);
    }
    blocker::with_device_wait(ordinal, call, DeviceWait::Synchronize, wait)?;
    for end in &ends {
        end.timeline.complete(end.stamp);
    }
    match &device {
        Some(device) => device.after_wait(Waited::ForDevice),
        None => deferred::collect(Collect::All),
    }
    taints.unwrap_or_default().check()
}
