//! cuRAND's own generator. [`Generator::lend`](super::Generator::lend) hands it out, and it makes the
//! fills of each algorithm that this crate has no kernels for.
//!
//! Its state is on the device, and cuRAND synchronises the device to set that for a seed. So each seed
//! gets a new one. cuRAND writes normal numbers only as whole, aligned pairs, so other views are filled
//! through a temporary buffer.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::curand::{self as sys, curandGenerator_t, curandRngType};
use cuda_sys::driver::{CUdeviceptr, CUstream};
use smallvec::{SmallVec, smallvec};

use super::ptx::{Output, Real};
use super::{Algorithm, Moments};
use crate::base::error::{Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Resource, Use};
use crate::features::library::{self, library};
use crate::memory::{Loan, Region};
use crate::stream::{Operation, Stream, capture, submit};
use crate::track::Access;
use crate::track::blocker::DeviceWait;

/// Philox's loans draw from this far into the sequence, which our own kernels never reach.
const PHILOX_OFFSET: u64 = 1 << 62;

/// The most numbers in one call of cuRAND, which keeps its counts well within 32 bits.
const MOST_AT_ONCE: usize = 1 << 28;

pub(super) struct LibraryGenerator {
    raw: Raw<curandGenerator_t>,
    /// The generator's state on the device, which all its work writes.
    resource: Arc<Resource>,
}

impl LibraryGenerator {
    /// This waits for the whole device.
    pub(super) fn new(
        device: &Device,
        call: &'static str,
        algorithm: Algorithm,
        seed: u64,
    ) -> Result<Self> {
        let kind = match algorithm {
            Algorithm::Philox => curandRngType::CURAND_RNG_PSEUDO_PHILOX4_32_10,
            Algorithm::Xorwow => curandRngType::CURAND_RNG_PSEUDO_XORWOW,
        };
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        let create = || unsafe { library!(curandCreateGenerator(&mut raw, kind)) };
        library::set_up(device, call, DeviceWait::Reconfigure, create)?;
        let raw = Raw::new(raw);
        // SAFETY: only the resource destroys the generator, after its last work has ended.
        let destroy = move || unsafe { library!(curandDestroyGenerator(raw.get())) };
        let mut generator = Self { raw, resource: library::resource(device, destroy) };
        capture::eagerly(device, |stream| {
            if algorithm == Algorithm::Philox {
                return generator.set_state(stream, call, seed, PHILOX_OFFSET);
            }
            generator.load_kernels(stream, call)?;
            generator.set_state(stream, call, seed, 0)
        })?;
        Ok(generator)
    }

    /// Draws each kind of number once, so that no fill has to load a kernel.
    fn load_kernels(&mut self, stream: &Stream, call: &'static str) -> Result<()> {
        let mut pair = stream.scratch::<f64>(2)?;
        let moments = Moments { mean: 0.0, deviation: 1.0 };
        library::set_up(stream.device(), call, DeviceWait::Reconfigure, || {
            let loans = [library::loan(self.used()), Loan::write(&mut pair)];
            // SAFETY: no other thread has the generator. Its state and the pair are lent on that stream.
            stream.lend(loans, |raw_stream, [_, pair]| unsafe {
                self.bind(raw_stream)?;
                for output in Output::ALL {
                    self.generate(output, moments, pair, 2)?;
                }
                Ok(())
            })?
        })
    }

    fn set_state(
        &mut self,
        stream: &Stream,
        call: &'static str,
        seed: u64,
        offset: u64,
    ) -> Result<()> {
        library::set_up(stream.device(), call, DeviceWait::Reconfigure, || {
            // SAFETY: no other thread has the generator, and its state is lent on that stream.
            stream.lend([library::loan(self.used())], |raw_stream, _| unsafe {
                let raw = self.bind(raw_stream)?;
                library!(curandSetPseudoRandomGeneratorSeed(raw, seed))?;
                library!(curandSetGeneratorOffset(raw, offset))?;
                library!(curandGenerateSeeds(raw))
            })?
        })
    }

    /// Queues a fill of `out`, which is not empty and holds numbers of the type of `output`.
    pub(super) fn fill(
        &mut self,
        stream: &Stream,
        operation: Operation,
        out: Region<'_>,
        output: Output,
        moments: Moments,
    ) -> Result<()> {
        let number_bytes = output.width() as usize * size_of::<u32>();
        let pair_bytes = 2 * number_bytes;
        let is_whole_pairs =
            out.bytes.is_multiple_of(pair_bytes) && out.address.is_multiple_of(pair_bytes as u64);
        let needs_temporary = matches!(output, Output::Normal(_)) && !is_whole_pairs;
        let allocate = || stream.scratch::<u8>(out.bytes.next_multiple_of(pair_bytes));
        let temporary = needs_temporary.then(allocate).transpose()?;
        let temporary = temporary.as_ref().map(|buffer| buffer.view().region());

        let mut uses: SmallVec<[_; 3]> = smallvec![self.used(), out.write()];
        uses.extend(temporary.map(Region::write));
        let target = temporary.unwrap_or(out);
        let len = target.bytes / number_bytes;
        let count = len.div_ceil(MOST_AT_ONCE) + usize::from(needs_temporary);
        let outcome =
            submit(stream, Operation { count, ..operation }, uses.iter().copied(), |guard| {
                guard.refuse_foreign_capture(operation.call)?;
                // SAFETY: `&mut self` keeps other threads from the generator, whose state is among the uses.
                unsafe { self.bind(guard.raw()) }?;
                for start in (0..len).step_by(MOST_AT_ONCE) {
                    let address = target.address + (start * number_bytes) as CUdeviceptr;
                    // SAFETY: this part lies within the target, which is among the uses.
                    unsafe {
                        self.generate(output, moments, address, MOST_AT_ONCE.min(len - start))
                    }?;
                }
                if needs_temporary {
                    // SAFETY: both are among the uses, and the temporary is no smaller than the output.
                    unsafe {
                        driver!(cuMemcpyDtoDAsync_v2(
                            out.address,
                            target.address,
                            out.bytes,
                            guard.raw()
                        ))
                    }?;
                }
                Ok(())
            });
        outcome.map_err(|error| library::or_fault(stream.device().context(), error))
    }

    /// # Safety
    /// As for [`Self::bind`], which has been called. `out` has room for `len` numbers and is ordered on
    /// that stream. Normal numbers are whole, aligned pairs.
    unsafe fn generate(
        &self,
        output: Output,
        moments: Moments,
        out: CUdeviceptr,
        len: usize,
    ) -> Result<()> {
        let raw = self.raw.get();
        let Moments { mean, deviation } = moments;
        // SAFETY: the caller's promise.
        unsafe {
            match output {
                Output::Bits => library!(curandGenerate(raw, out as _, len)),
                Output::Uniform(Real::F32) => library!(curandGenerateUniform(raw, out as _, len)),
                Output::Uniform(Real::F64) => {
                    library!(curandGenerateUniformDouble(raw, out as _, len))
                }
                Output::Normal(Real::F32) => {
                    library!(curandGenerateNormal(
                        raw,
                        out as _,
                        len,
                        mean as f32,
                        deviation as f32
                    ))
                }
                Output::Normal(Real::F64) => {
                    library!(curandGenerateNormalDouble(raw, out as _, len, mean, deviation))
                }
            }
        }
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
