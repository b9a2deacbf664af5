//! Making host memory a resource, and pinning memory that a value of the user's owns.
//!
//! Unpinning waits for the whole device, so it is put off. The user's value must last until then.
//! So a dropped buffer goes in three steps: its last use ends, its memory is unpinned, and the value
//! is dropped.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use cuda_sys::driver::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY,
    CUdeviceptr, CUresult,
};

use crate::base::error::{Error, ErrorKind, ErrorWith, Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Resource, ResourceKind};
use crate::driver::Context;
use crate::memory::{DeviceBuffer, device_address, size_of_elements, with_unpinning};
use crate::track::deferred::{self, Collect, Owner, When, defer};

const ALREADY_REGISTERED: CUresult = CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;

/// Pinned elements, as the device and the host see them.
pub(crate) struct Pinned<T> {
    pub(crate) on_device: DeviceBuffer<T>,
    pub(crate) on_host: Raw<*mut T>,
    /// Keeps the elements valid while it is upgraded. The resource owns it.
    pub(super) memory: Weak<dyn Send + Sync>,
}

impl<T: Pod> Pinned<T> {
    /// # Safety
    /// While `keep` lives, `elements` are valid and pinned, and the device sees them at `address`.
    pub(super) unsafe fn new(
        device: &Device,
        elements: NonNull<[T]>,
        address: CUdeviceptr,
        keep: impl Send + Sync + 'static,
    ) -> Self {
        let keep: Arc<dyn Send + Sync> = Arc::new(keep);
        let memory = Arc::downgrade(&keep);
        let resource = Resource::owning(device, elements.len() * size_of::<T>(), keep);
        let resource = resource.with_kind(ResourceKind::HostMemory);
        // SAFETY: the caller's promise.
        let on_device = unsafe { DeviceBuffer::new(Arc::new(resource), address, elements.len()) };
        Self { on_device, on_host: Raw::new(elements.cast().as_ptr()), memory }
    }

    /// A second owner of the memory, which sees it as another type.
    pub(super) fn alias_as<U: Pod>(&self) -> Result<Pinned<U>> {
        let on_device = self.on_device.alias_as::<U>()?;
        let on_host = if on_device.is_empty() {
            std::ptr::dangling_mut()
        } else {
            self.on_host.get().cast::<U>()
        };
        // The host's address may differ from the device's, which has been checked.
        if !on_host.is_aligned() {
            let why =
                format!("the address {on_host:p} is not aligned to {} bytes", align_of::<U>());
            return Err(Error::invalid("cast", why));
        }
        Ok(Pinned { on_device, on_host: Raw::new(on_host), memory: self.memory.clone() })
    }
}

/// What the host may do with the pages that are to be pinned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HostAccess {
    Writable,
    MaybeReadOnly,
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
        let start = self.start;
        // If the memory stays registered, the owner is leaked.
        let owner = ManuallyDrop::new(self.owner.take());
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

/// Pins the elements that `borrow` gets from `owner`, and keeps `owner` until they are unpinned.
///
/// # Safety
/// The elements stay valid while `owner` is left alone. Work may write them only if they are
/// writable, and this process reaches them in no other way.
pub(crate) unsafe fn register<T: Pod, O: Send + 'static>(
    device: &Device,
    call: &'static str,
    access: HostAccess,
    owner: O,
    borrow: impl FnOnce(&mut O) -> NonNull<[T]>,
) -> Result<Pinned<T>, ErrorWith<O>> {
    let owner = Borrowed(Raw::new(Box::into_raw(Box::new(owner))));
    // SAFETY: nothing else refers to the boxed value, and it stays where it is.
    let elements = borrow(unsafe { &mut *owner.0.get() });
    let start = elements.cast::<u8>().as_ptr();
    deferred::limit_backlog();
    let enter = || -> Result<_> {
        let bytes = size_of_elements::<T>(call, elements.len())?;
        Ok((bytes, device.context().enter(call)?))
    };
    let (bytes, _current) = match enter() {
        Ok(entered) => entered,
        Err(error) => return Err(error.giving_back(Some(owner.into_inner()))),
    };
    if bytes == 0 {
        // SAFETY: there are no bytes to pin.
        return Ok(unsafe { Pinned::new(device, elements, 0, Owner::new(owner)) });
    }
    // SAFETY: the context is current, and `Registration` keeps the owner until it has unpinned the range.
    let try_pin = || with_unpinning(device, || unsafe { pin(start, bytes, access) });
    let mut outcome = try_pin();
    if outcome.as_ref().is_err_and(|error| error.is(ALREADY_REGISTERED)) {
        // A dropped buffer may still be waiting to unpin the range.
        deferred::collect(Collect::All);
        outcome = try_pin();
    }
    if let Err(error) = outcome {
        return Err(explain(error, bytes).giving_back(Some(owner.into_inner())));
    }
    let registration = Registration {
        context: device.context().clone(),
        start: Raw::new(start),
        bytes,
        owner: Some(Owner::new(owner)),
    };
    let address = device_address(start).map_err(|error| error.giving_back(None))?;
    // SAFETY: the registration keeps the owner, and its elements pinned.
    Ok(unsafe { Pinned::new(device, elements, address, registration) })
}

/// # Safety
/// A context is current, and the range stays valid until it is unregistered.
unsafe fn pin(start: *mut u8, bytes: usize, access: HostAccess) -> Result<()> {
    let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the caller's promise.
    let pin_with = |flags| unsafe { driver!(cuMemHostRegister_v2(start.cast(), bytes, flags)) };
    // Writable pages stay writable for the device, since another registration may share one.
    match pin_with(flags) {
        Err(error)
            if access == HostAccess::MaybeReadOnly
                && error.is(CUresult::CUDA_ERROR_INVALID_VALUE) =>
        {
            pin_with(flags | CU_MEMHOSTREGISTER_READ_ONLY)
        }
        outcome => outcome,
    }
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
