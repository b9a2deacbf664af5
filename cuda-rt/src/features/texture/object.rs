//! What textures and surfaces share: a handle of the driver, and the memory behind it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::array::Allocation;
use crate::base::error::Result;
use crate::device::{Device, KeptUse, Resource, Use, with_reclaim};
use crate::driver::Context;
use crate::kernel::Argument;
use crate::memory::Loan;
use crate::track::Access;

/// Destroys an object.
///
/// # Safety
/// The object is alive and unused, and its context is current.
pub(super) type Destroy = unsafe fn(u64) -> Result<()>;

pub(super) struct Object {
    pub(super) raw: u64,
    /// Destroys the object after its last use, which the driver would not wait for.
    handle: Arc<Resource>,
    memory: KeptUse,
}

/// Owns the driver's object.
struct Created {
    context: Context,
    raw: u64,
    destroy: Destroy,
    /// The array that the object is over, which must be freed after it.
    array: Option<Arc<Allocation>>,
}

impl Drop for Created {
    fn drop(&mut self) {
        let Self { raw, destroy, .. } = *self;
        // If the object has to be leaked, so is its array.
        let array = ManuallyDrop::new(self.array.take());
        self.context.destroy(move || {
            let _freed_afterwards = ManuallyDrop::into_inner(array);
            // SAFETY: this value owned the object, and is dropped only after the last launch has ended.
            unsafe { destroy(raw) }
        });
    }
}

impl Object {
    /// Calls `create` with the context current.
    ///
    /// # Safety
    /// `create` writes the handle of a new object, which reaches nothing outside `memory`, and which
    /// `destroy` can destroy. If the object is over an array, `array` is that array.
    pub(super) unsafe fn new(
        call: &'static str,
        memory: Use<'_>,
        array: Option<&Arc<Allocation>>,
        create: &dyn Fn(&mut u64) -> Result<()>,
        destroy: Destroy,
    ) -> Result<Self> {
        let device = &memory.resource.device;
        let _current = device.context().enter(call)?;
        let mut raw = 0;
        with_reclaim(device, 0, || create(&mut raw))?;
        let created =
            Created { context: device.context().clone(), raw, destroy, array: array.cloned() };
        Ok(Self {
            raw,
            handle: Arc::new(Resource::owning(device, 0, created)),
            memory: memory.keep_mapped(),
        })
    }

    pub(super) fn device(&self) -> &Device {
        &self.handle.device
    }

    #[inline]
    pub(super) fn loan(&self, access: Access) -> Loan<'_> {
        let memory = self.memory.as_use();
        let uses = if access == Access::Write { Use { access, ..memory } } else { memory };
        Loan { address: self.raw, uses, object: Some(&self.handle) }
    }

    #[inline]
    pub(super) fn argument(&self, access: Access) -> Argument<'_> {
        Argument::lending(self.loan(access))
    }
}
