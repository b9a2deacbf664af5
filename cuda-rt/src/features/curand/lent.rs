//! cuRAND's own generator, which [`Generator::lend`](super::Generator::lend) hands out.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::curand::{self as sys, curandGenerator_t, curandRngType};

use crate::base::error::Result;
use crate::base::process::Raw;
use crate::device::{Device, Resource, Use};
use crate::features::library::{self, library};
use crate::stream::capture;
use crate::track::Access;
use crate::track::blocker::DeviceWait;

/// Loans draw from this far into the sequence, which fills never reach.
const OFFSET: u64 = 1 << 62;

pub(super) struct LentGenerator {
    raw: Raw<curandGenerator_t>,
    /// Its state on the device, which all its work writes.
    resource: Arc<Resource>,
}

impl LentGenerator {
    /// This waits for the whole device.
    pub(super) fn new(device: &Device, call: &'static str, seed: u64) -> Result<Self> {
        let _current = device.context().enter(call)?;
        let kind = curandRngType::CURAND_RNG_PSEUDO_PHILOX4_32_10;
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        unsafe { library!(curandCreateGenerator(&mut raw, kind)) }?;
        let raw = Raw::new(raw);
        // SAFETY: the generator is ours, and its last work has ended.
        let destroy = move || unsafe { library!(curandDestroyGenerator(raw.get())) };
        let generator = Self { raw, resource: library::resource(device, destroy) };
        capture::eagerly(device, |stream| {
            library::set_up(device, call, DeviceWait::Reconfigure, || {
                // SAFETY: no other thread has the generator, and its state is lent on that stream.
                stream.lend([library::loan(generator.used())], |on, _| unsafe {
                    library!(curandSetStream(raw.get(), on))?;
                    library!(curandSetPseudoRandomGeneratorSeed(raw.get(), seed))?;
                    library!(curandSetGeneratorOffset(raw.get(), OFFSET))?;
                    library!(curandGenerateSeeds(raw.get()))
                })?
            })
        })?;
        Ok(generator)
    }

    pub(super) fn raw(&self) -> curandGenerator_t {
        self.raw.get()
    }

    pub(super) fn used(&self) -> Use<'_> {
        Use::whole(&self.resource, Access::Write)
    }
}
