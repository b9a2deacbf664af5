//! Signals in shared device memory, or in a shared memory file.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::buffers::export;
use super::handle::{Handle, system_error};
use crate::base::error::{Error, Result};
use crate::base::process::Raw;
use crate::device::Device;
use crate::features::host::{HostAccess, register};
use crate::memory::{DeviceBuffer, size_of_elements};
use crate::signal::{HostSignal, Signal, SignalWord};

/// Each word starts a cache line of its own, so that polling it does not slow its neighbours.
type Line = [u64; 8];
/// The most signals of one handle.
const MOST_SIGNALS: usize = 1 << 20;

/// `count` signals in device memory, all 0, that other processes can
/// [import](Handle::import_signals). They lie 64 bytes apart in a [`buffer`](super::buffer).
///
/// A stream that waits for a peer which has died stays held, until you write the signal on another.
///
/// # Errors
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `count` is from 1 to 2²⁰, and those of
/// [`buffer`](super::buffer).
pub fn signals<W: SignalWord>(device: &Device, count: usize) -> Result<(Vec<Signal<W>>, Handle)> {
    const CALL: &str = "ipc::signals";
    let (lines, handle) = export(device, CALL, check_count(CALL, count)?)?;
    Ok((signals_in(&lines).collect(), handle))
}

/// `count` signals in host memory, all 0, that other processes can
/// [import](Handle::import_host_signals), for any device.
///
/// Each host can wait for them with a time limit. If a peer has died, [`HostSignal::store`]
/// releases the streams that wait for it.
///
/// # Errors
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `count` is from 1 to 2²⁰,
/// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), and [`Io`](crate::ErrorKind::Io) if the system gives
/// no shared memory.
pub fn host_signals<W: SignalWord>(
    device: &Device,
    count: usize,
) -> Result<(Vec<HostSignal<W>>, Handle)> {
    const CALL: &str = "ipc::host_signals";
    let bytes = size_of_elements::<Line>(CALL, check_count(CALL, count)?)?;
    let create = || {
        let fd = fs::memfd_create("cuda-rt", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, bytes as u64)?;
        // A peer that shortened the file would make our next load crash.
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(fd)
    };
    let handle = Handle::new(create().map_err(|code| system_error(CALL, code))?, bytes);
    Ok((handle.map_host_signals(device, CALL)?, handle))
}

fn check_count(call: &'static str, count: usize) -> Result<usize> {
    if (1..=MOST_SIGNALS).contains(&count) {
        return Ok(count);
    }
    Err(Error::invalid(call, format!("{count} signals; a handle has from 1 to {MOST_SIGNALS}")))
}

fn signals_in<W: SignalWord>(lines: &DeviceBuffer<Line>) -> impl Iterator<Item = Signal<W>> {
    let region = lines.view().region();
    let addresses = (region.address..).step_by(size_of::<Line>()).take(lines.len());
    // SAFETY: each address starts a line of the buffer, whose resource the signal keeps.
    addresses.map(|address| unsafe { Signal::at(address, region.resource.clone()) })
}

/// A shared mapping of a memory file.
struct MappedFile {
    start: Raw<*mut c_void>,
    bytes: usize,
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and nothing refers to it any more.
        let _ = unsafe { munmap(self.start.get(), self.bytes) };
    }
}

impl Handle {
    /// Maps what [`ipc::signals`](signals) made.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the size is not that of 1 to 2²⁰ signals,
    /// and those of [`import_buffer`](Self::import_buffer).
    ///
    /// # Safety
    /// The size and `W` are the exporter's, and no value that this process writes breaks an order
    /// that another relies on for its safety.
    pub unsafe fn import_signals<W: SignalWord>(&self, device: &Device) -> Result<Vec<Signal<W>>> {
        const CALL: &str = "Handle::import_signals";
        self.signal_count(CALL)?;
        // SAFETY: the caller's promise.
        let lines = unsafe { self.import(device, CALL) }?;
        Ok(signals_in(&lines).collect())
    }

    /// Maps what [`ipc::host_signals`](host_signals) made.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the handle is for anything else, and
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if it cannot be mapped or pinned.
    ///
    /// # Safety
    /// As for [`import_signals`](Self::import_signals).
    pub unsafe fn import_host_signals<W: SignalWord>(
        &self,
        device: &Device,
    ) -> Result<Vec<HostSignal<W>>> {
        self.map_host_signals(device, "Handle::import_host_signals")
    }

    fn signal_count(&self, call: &'static str) -> Result<usize> {
        check_count(call, self.count(call, size_of::<Line>())?)
    }

    fn map_host_signals<W: SignalWord>(
        &self,
        device: &Device,
        call: &'static str,
    ) -> Result<Vec<HostSignal<W>>> {
        let count = self.signal_count(call)?;
        let bytes = self.bytes();
        let is_sealed =
            fs::fcntl_get_seals(self).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let has_size = fs::fstat(self).is_ok_and(|file| file.st_size as u64 == bytes as u64);
        if !is_sealed || !has_size {
            let why = format!("the handle is not for {count} host signals");
            return Err(Error::invalid(call, why));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system chooses the address.
        let start = unsafe { mmap(null_mut(), bytes, access, MapFlags::SHARED, self, 0) }
            .map_err(|code| system_error(call, code))?;
        let first = NonNull::new(start.cast::<Line>()).unwrap_or(NonNull::dangling());
        let lines = NonNull::slice_from_raw_parts(first, count);
        let file = MappedFile { start: Raw::new(start), bytes };
        // SAFETY: the lines last as long as the mapping, and the host uses them only atomically.
        let pinned = unsafe { register(device, call, HostAccess::Writable, file, |_| lines) }?;
        let host_signals = signals_in(&pinned.on_device).enumerate().map(|(line, signal)| {
            // SAFETY: the signal keeps the mapping, in which the host sees its word at that line.
            unsafe { HostSignal::at(signal, first.add(line).cast().as_ptr()) }
        });
        Ok(host_signals.collect())
    }
}
