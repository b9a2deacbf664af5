//! Random numbers on the device, with cuRAND.
//!
//! ```no_run
#![doc = include_str!("../../examples/monte_carlo.rs")]
//! ```

use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys::curand::{self as sys, curandGenerator_t, curandRngType};
use cuda_sys::driver::CUdeviceptr;

use crate::capture;
use crate::device::Device;
use crate::error::{Error, Result, driver};
use crate::interop::{Loan, Loans};
use crate::library::{self, library};
use crate::memory::{Region, ViewMut};
use crate::process::Raw;
use crate::stream::{QueueLoad, Stream, StreamGuard};
use crate::submit::{Operation, submit};
use crate::track::{Access, Resource, Use};

/// cuRAND counts on the host how many numbers it has given.
const INSTEAD_OF_CAPTURE: &str =
    "every replay would give the same numbers, so fill a buffer before each replay";

/// The most numbers in one call of cuRAND, which for 2^31 reports success and leaves some unwritten.
const MOST_AT_ONCE: usize = 1 << 28;

/// `f32` or `f64`.
pub trait Float: Pod + Into<f64> + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}

    impl Sealed for f32 {}
    impl Sealed for f64 {}
}
impl Float for f32 {}
impl Float for f64 {}

/// What a [`Generator`] is asked for.
#[derive(Clone, Copy)]
enum Distribution {
    Bits,
    Uniform,
    Normal { mean: f64, deviation: f64 },
}

/// A seeded sequence of random numbers, from cuRAND's Philox 4x32-10.
///
/// The same seed and the same calls give the same numbers, on whichever streams and threads. It may
/// be dropped while its work is queued.
///
/// It cannot be captured, because every replay would repeat the numbers. Fill the graph's input before
/// each replay instead.
///
/// ```no_run
/// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
/// let mut generator = cuda_rt::curand::Generator::new(stream.device(), 42)?;
/// let mut weights = stream.alloc::<f32>(1001)?;
/// generator.normal(&stream, &mut weights, 0.0, 0.02)?;
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "curandGenerator_t", alias = "CudaRng")]
pub struct Generator {
    raw: Raw<curandGenerator_t>,
    /// Its state on the device, which all its work writes.
    resource: Arc<Resource>,
}

impl Generator {
    /// Loads cuRAND, and starts the sequence of `seed`.
    ///
    /// cuRAND synchronises the device for this, which breaks another library's open capture.
    ///
    /// # Errors
    /// - [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) without libcurand.
    /// - [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind this thread's gate.
    /// - [`Capture`](crate::ErrorKind::Capture) in a capture, or if another thread's lasts for 2 s.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room for its state.
    #[doc(alias = "curandCreateGenerator")]
    pub fn new(device: &Device, seed: u64) -> Result<Self> {
        const CALL: &str = "Generator::new";
        let _current = device.context().enter(CALL)?;
        let (mut raw, kind) = (null_mut(), curandRngType::CURAND_RNG_PSEUDO_PHILOX4_32_10);
        // SAFETY: `raw` is writable.
        unsafe { library!(curandCreateGenerator(&mut raw, kind)) }?;
        let raw = Raw::new(raw);
        // SAFETY: the generator is ours, and its last work has ended.
        let destroy = move || unsafe { library!(curandDestroyGenerator(raw.get())) };
        let generator = Self { raw, resource: library::resource(device, destroy) };
        capture::eagerly(device, |stream| {
            let mut scratch = stream.alloc::<f64>(2)?;
            library::synchronizing(device, CALL, || {
                let loans = [library::loan(generator.used()), Loan::write(&mut scratch)];
                // SAFETY: the generator and the two doubles are lent on that stream.
                stream.lend(loans, |on, [_, scratch]| unsafe {
                    start(raw.get(), on, scratch, seed)
                })?
            })
        })?;
        Ok(generator)
    }

    /// The device that it generates on.
    pub fn device(&self) -> &Device {
        &self.resource.device
    }

    /// Queues a fill with random bits.
    ///
    /// # Errors
    /// - [`Capture`](crate::ErrorKind::Capture) in a capture, another library's too.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for another device's stream.
    #[doc(alias = "curandGenerate")]
    pub fn bits<'a>(&mut self, stream: &Stream, out: impl Into<ViewMut<'a, u32>>) -> Result<()> {
        self.fill(stream, "Generator::bits", out.into().region(), 4, Distribution::Bits)
    }

    /// Queues a fill with numbers that are uniform above 0, and up to and including 1.
    ///
    /// # Errors
    /// As [`Generator::bits`].
    #[doc(alias = "curandGenerateUniform")]
    pub fn uniform<'a, T: Float>(
        &mut self,
        stream: &Stream,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let out = out.into().region();
        self.fill(stream, "Generator::uniform", out, size_of::<T>(), Distribution::Uniform)
    }

    /// Queues a fill with normal numbers of this mean and standard deviation.
    ///
    /// # Errors
    /// As [`Generator::bits`]. Also [`InvalidInput`](crate::ErrorKind::InvalidInput) unless both are
    /// finite, and the deviation is not negative.
    #[doc(alias = "curandGenerateNormal")]
    pub fn normal<'a, T: Float>(
        &mut self,
        stream: &Stream,
        out: impl Into<ViewMut<'a, T>>,
        mean: T,
        deviation: T,
    ) -> Result<()> {
        const CALL: &str = "Generator::normal";
        let (mean, deviation): (f64, f64) = (mean.into(), deviation.into());
        if !(mean.is_finite() && deviation.is_finite() && deviation >= 0.0) {
            let why = format!("no distribution has the mean {mean} and the deviation {deviation}");
            return Err(Error::invalid(CALL, why));
        }
        let normal = Distribution::Normal { mean, deviation };
        self.fill(stream, CALL, out.into().region(), size_of::<T>(), normal)
    }

    /// Like [`Stream::lend`], for cuRAND's other distributions: `work` gets the generator, set to the
    /// stream. The first use of each loads a kernel, so keep that away from closed gates.
    ///
    /// # Errors
    /// As [`Generator::bits`].
    pub fn lend<'a, L: Loans<'a>, R>(
        &mut self,
        stream: &Stream,
        loans: L,
        work: impl FnOnce(curandGenerator_t, L::Addresses) -> R,
    ) -> Result<R> {
        const CALL: &str = "Generator::lend";
        library::check_device(CALL, self.device(), stream)?;
        let operation = operation(CALL, 1);
        submit(stream, operation, [], |guard| self.bind(CALL, guard))?;
        stream.lend_as(operation, [library::loan(self.used())], |_, _| {
            library::lend(stream, CALL, loans, |addresses| work(self.raw.get(), addresses))
        })?
    }

    fn used(&self) -> Use<'_> {
        Use::whole(&self.resource, Access::Write)
    }

    /// Only methods with `&mut self` call this.
    fn bind(&self, call: &'static str, guard: &StreamGuard<'_>) -> Result<()> {
        guard.refuse_foreign_capture(call)?;
        // SAFETY: no other thread has the generator, and the stream is alive.
        unsafe { library!(curandSetStream(self.raw.get(), guard.raw())) }
    }

    /// Fills `out`, whose elements have `size` bytes.
    fn fill(
        &mut self,
        stream: &Stream,
        call: &'static str,
        out: Region<'_>,
        size: usize,
        distribution: Distribution,
    ) -> Result<()> {
        library::check_device(call, self.device(), stream)?;
        capture::refuse(call, INSTEAD_OF_CAPTURE)?;
        // Normal numbers come in aligned pairs. One more pair, made apart, serves both ends.
        let (len, is_paired) =
            (out.bytes / size, matches!(distribution, Distribution::Normal { .. }));
        let head =
            usize::from(is_paired && len > 0 && !(out.address as usize).is_multiple_of(2 * size));
        let tail = if is_paired { (len - head) % 2 } else { 0 };
        let pair = (head + tail > 0).then(|| stream.alloc::<f64>(2)).transpose()?;
        let pair = pair.as_ref().map(|pair| pair.view().region());
        let uses = [self.used(), out.write()].into_iter().chain(pair.map(Region::write));
        let at = |index: usize| out.address + (index * size) as CUdeviceptr;
        let queue = |guard: &mut StreamGuard<'_>| {
            self.bind(call, guard)?;
            // SAFETY: each part lies within `out` or `pair`, which are among the uses.
            unsafe {
                for start in (head..len - tail).step_by(MOST_AT_ONCE) {
                    let count = MOST_AT_ONCE.min(len - tail - start);
                    generate(self.raw.get(), distribution, size, at(start), count)?;
                }
                let Some(Region { address: pair, .. }) = pair else { return Ok(()) };
                generate(self.raw.get(), distribution, size, pair, 2)?;
                let ends = [(head, at(0), pair), (tail, at(len - 1), pair + size as CUdeviceptr)];
                ends.into_iter().filter(|end| end.0 > 0).try_for_each(|(_, to, from)| {
                    driver!(cuMemcpyDtoDAsync_v2(to, from, size, guard.raw()))
                })
            }
        };
        let entries = len / MOST_AT_ONCE + if pair.is_some() { 4 } else { 1 };
        submit(stream, operation(call, entries), uses, queue)
            .map_err(|error| library::or_fault(self.device().context(), error))
    }
}

fn operation(call: &'static str, entries: usize) -> Operation {
    let (load, instead_of_capture) = (QueueLoad::entries(entries), Some(INSTEAD_OF_CAPTURE));
    Operation { load, instead_of_capture, ..Operation::new(call) }
}

/// Seeds a new generator. Each kernel is run once first, so that no later call has to load one.
///
/// # Safety
/// No other thread has the generator, and it and 16 bytes at `scratch` are ordered on the stream.
unsafe fn start(
    raw: curandGenerator_t,
    stream: sys::cudaStream_t,
    scratch: CUdeviceptr,
    seed: u64,
) -> Result<()> {
    use Distribution::*;
    let normal = Normal { mean: 0.0, deviation: 1.0 };
    // SAFETY: the caller's promise.
    unsafe {
        library!(curandSetStream(raw, stream))?;
        for (distribution, size) in
            [(Bits, 4), (Uniform, 4), (Uniform, 8), (normal, 4), (normal, 8)]
        {
            generate(raw, distribution, size, scratch, 2)?;
        }
        library!(curandSetPseudoRandomGeneratorSeed(raw, seed))?;
        library!(curandSetGeneratorOffset(raw, 0))?;
        library!(curandGenerateSeeds(raw))
    }
}

/// # Safety
/// No other thread has the generator. It, and `len` elements of `size` bytes at `out`, are ordered on
/// its stream. Normal numbers are whole, aligned pairs.
unsafe fn generate(
    raw: curandGenerator_t,
    distribution: Distribution,
    size: usize,
    out: CUdeviceptr,
    len: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match (distribution, size) {
            (Distribution::Bits, _) => library!(curandGenerate(raw, out as _, len)),
            (Distribution::Uniform, 4) => library!(curandGenerateUniform(raw, out as _, len)),
            (Distribution::Uniform, _) => library!(curandGenerateUniformDouble(raw, out as _, len)),
            (Distribution::Normal { mean, deviation }, 4) => {
                library!(curandGenerateNormal(raw, out as _, len, mean as f32, deviation as f32))
            }
            (Distribution::Normal { mean, deviation }, _) => {
                library!(curandGenerateNormalDouble(raw, out as _, len, mean, deviation))
            }
        }
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("device", self.device()).finish_non_exhaustive()
    }
}

static_assertions::assert_impl_all!(Generator: Send, Sync);
