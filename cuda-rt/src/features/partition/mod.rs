//! Partitions of a device's multiprocessors, which CUDA calls green contexts.
//!
//! A priority lets a kernel go first only when a running block ends. A partition keeps
//! multiprocessors free for it. That holds only if the other work is confined too: an ordinary
//! stream uses the whole device.
//!
//! ```no_run
//! use cuda_rt::partition::Partition;
//! # let device = cuda_rt::Device::new(0)?;
//! let parts = Partition::split(&device, &[16])?;
//! let (urgent, bulk) = (parts[0].stream()?, parts[1].stream()?);
//! let numbers = bulk.upload(&[1, 2, 3])?;
//! assert_eq!(urgent.download(&numbers)?, [1, 2, 3]);
//! # Ok::<(), cuda_rt::Error>(())
//! ```

mod green;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use cuda_sys::driver::CUgreenCtx;
use green::GreenContexts;

use crate::base::error::{Error, Result};
use crate::device::Device;
use crate::driver::Green;
use crate::stream::Stream;

const SPLIT: &str = "Partition::split";

/// Some of a device's multiprocessors. The [module](self) has an example.
///
/// Its streams are ordinary ones, which share buffers, kernels, events and libraries with all others.
/// A captured kernel stays in the partition of the stream that it was captured on, wherever the graph
/// is replayed. Streams and graphs may outlive the partition.
#[derive(Clone)]
#[doc(alias = "CUgreenCtx", alias = "green context")]
pub struct Partition {
    green: Arc<Green>,
    multiprocessors: usize,
    device: Device,
}

impl Partition {
    /// Divides a device into one partition for each of `counts`, and a last one with all that is left.
    /// Each count of multiprocessors is rounded up to the device's step, which is 8 on an H100.
    ///
    /// Every call divides the whole device, so the partitions of two calls overlap. A partition
    /// takes about 5 MiB until the device is closed, and is reused if it is asked for again. To make
    /// a new one the driver waits for the device's work, so split at start-up.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a count is 0, or nothing would be left.
    /// [`Unsupported`](crate::ErrorKind::Unsupported) before CUDA 12.5.
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind a gate of this thread.
    #[doc(alias = "cuGreenCtxCreate", alias = "cuDevSmResourceSplitByCount")]
    pub fn split(device: &Device, counts: &[usize]) -> Result<Vec<Self>> {
        let _current = device.context().enter(SPLIT)?;
        let contexts = device.local::<GreenContexts>()?;
        let sizes = contexts.group_sizes();
        let mut partitions = Vec::new();
        for groups in share_out(&sizes, counts)? {
            let multiprocessors = sizes[groups.clone()].iter().sum();
            let green = contexts.get(device, groups)?;
            partitions.push(Self { green, multiprocessors, device: device.clone() });
        }
        Ok(partitions)
    }

    /// Makes a stream whose kernels run only here. While a gate, a signal wait or a callback is pending,
    /// as many can be made without waiting for the device as with [`Stream::new`].
    ///
    /// # Errors
    /// As for [`Stream::new`].
    #[doc(alias = "cuGreenCtxStreamCreate")]
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with_priority(0)
    }

    /// Like [`Partition::stream`], with a priority as in [`Stream::with_priority`].
    ///
    /// # Errors
    /// As for [`Stream::new`].
    pub fn stream_with_priority(&self, priority: i32) -> Result<Stream> {
        Stream::create(&self.device, Some(&self.green), "Partition::stream", priority)
    }

    /// How many multiprocessors it has. Size a cooperative or persistent grid by this.
    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// The device that it is a part of.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The driver's handle, valid while the device is open.
    pub fn as_raw(&self) -> CUgreenCtx {
        self.green.raw.get()
    }
}

/// Divides groups of these `sizes` into runs: one with at least each count of multiprocessors, and a
/// last one with the groups that are left.
fn share_out(sizes: &[usize], counts: &[usize]) -> Result<Vec<Range<usize>>> {
    let mut shares = Vec::new();
    let mut start = 0;
    for &count in counts {
        if count == 0 {
            return Err(Error::invalid(SPLIT, "a partition cannot have 0 multiprocessors"));
        }
        let sum = |end: usize| sizes[start..end].iter().sum::<usize>();
        // The end stays below `sizes.len()`, so that a group is left for the last partition.
        let Some(end) = (start..sizes.len()).find(|&end| sum(end) >= count) else {
            let left = sum(sizes.len());
            let step = sizes.first().unwrap_or(&0);
            let why = format!(
                "a partition of {count} multiprocessors, in steps of {step}, leaves none of the \
                 remaining {left} for the last one"
            );
            return Err(Error::invalid(SPLIT, why));
        };
        shares.push(start..end);
        start = end;
    }
    shares.push(start..sizes.len());
    Ok(shares)
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition")
            .field("multiprocessors", &self.multiprocessors)
            .field("device", &self.device)
            .finish()
    }
}

static_assertions::assert_impl_all!(Partition: Send, Sync);
