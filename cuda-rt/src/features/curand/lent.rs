//! cuRAND's own generator, which [`Generator::lend`](super::Generator::lend) hands out.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::curand::{self as sys, curandGenerator_t, curandRngType};
use cuda_sys::driver::CUstream;

use crate::base::error::Result;
use crate::base::process::Raw;
use crate::device::{Device, Resource, Use};
use crate::features::library::{self, library};
use crate::stream::{Stream, capture};
use crate::track::Access;
use crate::track::blocker::DeviceWait;

/// Loans draw from this far into the sequence, which fills never reach.
const OFFSET: u64 = 1 << 62;

pub(super) struct LentGenerator {
    raw: Raw<curandGenerator_t>,
    /// The generator's state on the device, which all its work writes.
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
        // SAFETY: only the resource destroys the generator, after its last work has ended.
        let destroy = move || unsafe { library!(curandDestroyGenerator(raw.get())) };
        let mut generator = Self { raw, resource: library::resource(device, destroy) };
        capture::eagerly(device, |stream| {
            let set_state = || generator.set_state(stream, seed);
            library::set_up(device, call, DeviceWait::Reconfigure, set_state)
        })?;
        Ok(generator)
    }

    fn set_state(&mut self, stream: &Stream, seed: u64) -> Result<()> {
        // SAFETY: no other thread has the generator, and its state is lent on that stream.
        stream.lend([library::loan(self.used())], |raw_stream, _| unsafe {
            let raw = self.bind(raw_stream)?;
            library!(curandSetPseudoRandomGeneratorSeed(raw, seed))?;
            library!(curandSetGeneratorOffset(raw, OFFSET))?;
            library!(curandGenerateSeeds(raw))
        })?
    }

    /// Sets the generator to a stream.
    ///
    /// # Safety
    /// No other thread has the generator, and [`Self::used`] is ordered on the stream.
    pub(super) unsafe fn bind(&self, stream: CUstream) -> Result<curandGenerator_t> {
        // SAFETY: the caller's promise.
        unsafe { library!(curandSetStream(self.raw.get(), stream)) }?;
        Ok(self.raw.get())
    }

    pub(super) fn used(&self) -> Use<'_> {
        Use::whole(&self.resource, Access::Write)
    }
}
