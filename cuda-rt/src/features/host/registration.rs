//! Making host memory a resource, and pinning memory that a value of the user's owns.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys::driver::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY,
    CUdeviceptr, CUresult,
};

use crate::base::error::{Error, ErrorKind, ErrorWith, Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Resource, ResourceKind};
use crate::driver::Context;
use crate::memory::{DeviceBuffer, PinnedPool, size_of_elements};
use crate::track::deferred::{self, Collect, Owner, When, defer};

const ALREADY_REGISTERED: CUresult = CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;

/// Pinned elements, as the device and the host see them.
pub(crate) struct Pinned<T> {
    pub(crate) on_device: DeviceBuffer<T>,
    pub(crate) on_host: Raw<*mut T>,
}

impl<T: Pod> Pinned<T> {
    /// `elements` are pinned at `address` while `keep` lives.
    pub(super) fn new(
        device: &Device,
        elements: NonNull<[T]>,
        address: CUdeviceptr,
        keep: impl Send + Sync + 'static,
    ) -> Self {
        let resource = Resource::owning(device, elements.len() * size_of::<T>(), keep);
        let resource = resource.with_kind(ResourceKind::HostMemory);
        let on_device = DeviceBuffer::new(Arc::new(resource), address, elements.len());
        Self { on_device, on_host: Raw::new(elements.cast().as_ptr()) }
    }
}

/// Where the device sees pinned memory. The context must be current.
pub(super) fn device_address(start: *mut u8) -> Result<CUdeviceptr> {
    let mut address = 0;
    // SAFETY: `address` is writable, and the driver only looks `start` up.
    unsafe { driver!(cuMemHostGetDevicePointer_v2(&mut address, start.cast(), 0)) }?;
    Ok(address)
}

/// A boxed value that is borrowed from. Unlike a `Box`, it can move without ending that borrow.
struct Borrowed<O>(Raw<*mut O>);

impl<O> Borrowed<O> {
    fn into_inner(self) -> O {
        // SAFETY: the pointer came from a `Box`, and `self` is not dropped.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.get()) }
    }
}

impl<O> Drop for Borrowed<O> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a `Box`.
        drop(unsafe { Box::from_raw(self.0.get()) });
    }
}

/// Unpins when dropped, and only then drops the owner. Its holder has seen the last use end.
struct Registration {
    context: Context,
    start: Raw<*mut u8>,
    bytes: usize,
    /// `None` only during the drop.
    owner: Option<Owner>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // Memory that stays registered is leaked.
        let (start, owner) = (self.start, ManuallyDrop::new(self.owner.take()));
        deferred::free_when_idle(&self.context, self.bytes, move || {
            // SAFETY: `register` registered it, and the owner has kept it since.
            unsafe { driver!(cuMemHostUnregister(start.get().cast())) }?;
            // The user's drop must not run under the permit that this call has.
            let owner = ManuallyDrop::into_inner(owner);
            defer(When::Soon, move || drop(owner));
            Ok(())
        });
        deferred::collect(Collect::Most);
    }
}

/// Pins the elements that `borrow` gets from `owner`, and keeps that until they are unpinned.
///
/// # Safety
/// The elements stay valid while `owner` is left alone. Work may write them only if they are
/// writable, and this process reaches them in no other way.
pub(crate) unsafe fn register<T: Pod, O: Send + 'static>(
    device: &Device,
    call: &'static str,
    may_be_read_only: bool,
    owner: O,
    borrow: impl FnOnce(&mut O) -> NonNull<[T]>,
) -> Result<Pinned<T>, ErrorWith<O>> {
    let owner = Borrowed(Raw::new(Box::into_raw(Box::new(owner))));
    // SAFETY: the value is ours alone, and stays where it is.
    let elements = borrow(unsafe { &mut *owner.0.get() });
    let start = elements.cast::<u8>().as_ptr();
    deferred::limit_backlog();
    let entered = size_of_elements::<T>(call, elements.len())
        .and_then(|bytes| Ok((bytes, device.context().enter(call)?)));
    let (bytes, _current) = match entered {
        Ok((0, _)) => return Ok(Pinned::new(device, elements, 0, Owner::new(owner))),
        Ok(entered) => entered,
        Err(error) => return Err(error.giving_back(Some(owner.into_inner()))),
    };
    let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the range is valid until it is unregistered.
    let pin_with = |flags| unsafe { driver!(cuMemHostRegister_v2(start.cast(), bytes, flags)) };
    // Writable pages stay writable for the device, since another registration may share one.
    let pin = || {
        pin_with(flags).or_else(|error| {
            let is_refused = may_be_read_only && error.is(CUresult::CUDA_ERROR_INVALID_VALUE);
            if is_refused { pin_with(flags | CU_MEMHOSTREGISTER_READ_ONLY) } else { Err(error) }
        })
    };
    let pinned = pin().or_else(|error| {
        if error.kind() == ErrorKind::OutOfMemory {
            PinnedPool::of(device)?.unpin_unused();
        } else if error.is(ALREADY_REGISTERED) {
            // A dropped buffer may still be waiting to unpin it.
            deferred::collect(Collect::All);
        } else {
            return Err(error);
        }
        pin()
    });
    if let Err(error) = pinned {
        return Err(explain(error, bytes).giving_back(Some(owner.into_inner())));
    }
    let (context, owner) = (device.context().clone(), Some(Owner::new(owner)));
    let registration = Registration { context, start: Raw::new(start), bytes, owner };
    let address = device_address(start).map_err(|error| error.giving_back(None))?;
    Ok(Pinned::new(device, elements, address, registration))
}

fn explain(error: Error, bytes: usize) -> Error {
    if error.is(ALREADY_REGISTERED) {
        error.with_kind(ErrorKind::InUse).with_detail("some of this memory is pinned already")
    } else {
        error.with_detail(format_args!(
            "pinning {bytes} bytes of host memory; the system may refuse a file's mapping"
        ))
    }
}
