//! Memory from outside the pool, which `cuMemFree` gives back.

use std::sync::Arc;

use cuda_sys::driver::CUdeviceptr;

use super::ledger::{Charge, Holder, Ledger};
use crate::base::error::{Result, driver};
use crate::device::{Device, Resource, with_reclaim};
use crate::driver::Context;
use crate::track::deferred::{self, Collect};

/// A buffer's memory on a device without pools.
#[cold]
pub(super) fn allocate_without_pool(
    device: &Device,
    ledger: &Arc<Ledger>,
    call: &'static str,
    bytes: usize,
) -> Result<(Arc<Resource>, CUdeviceptr)> {
    deferred::collect(Collect::Most);
    deferred::limit_backlog();
    let charge = with_reclaim(device, bytes, || ledger.charge(call, Holder::Uncached, bytes))?;
    let (mut memory, address) = allocate_plain(device, call, bytes, |address| {
        // SAFETY: `address` is writable.
        unsafe { driver!(cuMemAlloc_v2(address, bytes)) }
    })?;
    memory.charge = Some(charge);
    ledger.note_peaks();
    Ok((Arc::new(Resource::owning(device, bytes, memory)), address))
}

/// Memory that goes back through `cuMemFree`.
#[derive(Debug)]
pub(crate) struct Plain {
    context: Context,
    address: CUdeviceptr,
    bytes: usize,
    charge: Option<Charge>,
}

impl Drop for Plain {
    fn drop(&mut self) {
        let address = self.address;
        let charge = self.charge.take();
        deferred::free_when_idle(&self.context, self.bytes, move || {
            drop(charge);
            // SAFETY: it is ours, and its holder has seen its last use end.
            unsafe { driver!(cuMemFree_v2(address)) }
        });
    }
}

/// Allocates outside the pool, with a call whose memory `cuMemFree` frees.
pub(crate) fn allocate_plain(
    device: &Device,
    call: &'static str,
    bytes: usize,
    allocate: impl Fn(&mut CUdeviceptr) -> Result<()>,
) -> Result<(Plain, CUdeviceptr)> {
    let _current = device.context().enter(call)?;
    let mut address = 0;
    with_reclaim(device, bytes, || allocate(&mut address))?;
    Ok((Plain { context: device.context().clone(), address, bytes, charge: None }, address))
}
