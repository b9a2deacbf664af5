//! cuFFT's plan, without its element types.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cuda_sys::cufft::{self as sys, cufftHandle, cufftType};
use cuda_sys::driver::CUstream;

use super::Direction;
use crate::base::error::{Error, Result, driver};
use crate::base::process::lock;
use crate::device::{Device, Resource, Use};
use crate::features::library::{self, library};
use crate::interop::Loans;
use crate::memory::Region;
use crate::stream::overlap::{self, Operand};
use crate::stream::{Effect, Operation, Stream};
use crate::track::Access;
use crate::track::blocker::DeviceWait;

/// The most kernels that a transform is taken to launch for each dimension.
const KERNELS_PER_DIMENSION: usize = 12;

/// What a plan reads or writes.
#[derive(Clone, Copy, Debug)]
struct Array {
    len: usize,
    /// Of one element, in bytes.
    size: usize,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// Locked from the setting of its stream to the end of the call.
    raw: Mutex<cufftHandle>,
    resource: Arc<Resource>,
    input: Array,
    out: Array,
    dimensions: usize,
    /// In bytes.
    workspace: usize,
}

impl Plan {
    /// A real number has `size` bytes.
    pub(super) fn new(
        device: &Device,
        call: &'static str,
        kind: cufftType,
        size: usize,
        shape: &[usize],
        batch: usize,
    ) -> Result<Self> {
        let Some(&last) = shape.last().filter(|_| shape.len() <= 3) else {
            let why = format!("a shape has 1 to 3 dimensions, and this has {}", shape.len());
            return Err(Error::invalid(call, why));
        };
        let points = shape.iter().fold(batch, |points, &len| points.saturating_mul(len));
        let most = device.memory()?.total / size;
        if !(1..=most).contains(&points) {
            let why = format!("{batch} signals of {shape:?} must have 1 to {most} points in all");
            return Err(Error::invalid(call, why));
        }
        let (real, complex) = (Array { len: points, size }, Array { len: points, size: 2 * size });
        let half = Array { len: points / last * (last / 2 + 1), ..complex };
        let (input, out) = match kind {
            cufftType::CUFFT_R2C | cufftType::CUFFT_D2Z => (real, half),
            cufftType::CUFFT_C2R | cufftType::CUFFT_Z2D => (half, real),
            _ => (complex, complex),
        };
        let (raw, workspace) =
            library::set_up(device, call, DeviceWait::Reconfigure, || create(kind, shape, batch))?;
        // SAFETY: the plan is ours, and its last work has ended.
        let resource = library::resource(device, move || unsafe { library!(cufftDestroy(raw)) });
        keep_context(device)?;
        Ok(Self { raw: Mutex::new(raw), resource, input, out, dimensions: shape.len(), workspace })
    }

    pub(super) fn out_len(&self) -> usize {
        self.out.len
    }

    /// Checks the arguments of [`Self::run`].
    pub(super) fn check(
        &self,
        stream: &Stream,
        call: &'static str,
        out: Region<'_>,
        input: Region<'_>,
    ) -> Result<()> {
        library::check_device(call, &self.resource.device, stream)?;
        let refuse = |why| Err(Error::invalid(call, why));
        let alignment = self.input.size.max(self.out.size) as u64;
        for (name, region, array) in [("input", input, self.input), ("output", out, self.out)] {
            let (len, needed) = (region.bytes / array.size, array.len);
            if len != needed {
                return refuse(format!(
                    "the {name} has {len} elements, and the plan needs {needed}"
                ));
            }
            if !region.address.is_multiple_of(alignment) {
                return refuse(format!("the {name} must start at a multiple of {alignment} bytes"));
            }
        }
        if out.address != input.address {
            let mut operands =
                [Operand::output("the output", out), Operand::input("the input", input)];
            return overlap::check(call, &mut operands);
        }
        // At one address cuFFT works in place, where a real signal's rows are longer.
        if self.input.size != self.out.size {
            return refuse(
                "a real transform's input and output must not be the same memory".into(),
            );
        }
        Ok(())
    }

    pub(super) fn run(
        &self,
        stream: &Stream,
        call: &'static str,
        out: Region<'_>,
        input: Region<'_>,
        direction: Direction,
    ) -> Result<()> {
        self.check(stream, call, out, input)?;
        let workspace = stream.scratch::<u8>(self.workspace)?;
        let workspace = workspace.view().region();
        let is_to_real = self.out.size < self.input.size;
        let uses = [
            if is_to_real { input.write() } else { input.read() },
            out.write(),
            self.used(),
            workspace.write(),
        ];
        let writes_its_input = is_to_real || out.address == input.address;
        let effect = if writes_its_input { Effect::Updates } else { Effect::Replaces };
        let operation = Operation { effect, may_overlap: true, ..self.operation(call) };
        // Planning has loaded the kernels.
        library::enqueue(stream, operation, &uses, true, &|on| {
            let raw = lock(&self.raw);
            // SAFETY: the plan is locked, the regions have its lengths, and all are among the uses.
            unsafe {
                bind(*raw, on, workspace)?;
                library!(cufftXtExec(*raw, input.address as _, out.address as _, direction.raw()))
            }
        })
    }

    /// It takes `&mut self`, so that `work` runs under no lock.
    pub(super) fn lend<'a, L: Loans<'a>, R>(
        &mut self,
        stream: &Stream,
        call: &'static str,
        loans: L,
        work: impl FnOnce(cufftHandle, L::Addresses) -> R,
    ) -> Result<R> {
        library::check_device(call, &self.resource.device, stream)?;
        let workspace = stream.scratch::<u8>(self.workspace)?;
        let (raw, workspace) = (*lock(&self.raw), workspace.view().region());
        let own = [self.used(), workspace.write()].map(library::loan);
        stream.lend_as(self.operation(call), own, |on, _| {
            // SAFETY: no other thread has the plan, and the workspace is lent on that stream.
            unsafe { bind(raw, on, workspace) }?;
            library::lend(stream, call, loans, |addresses| work(raw, addresses))
        })?
    }

    fn used(&self) -> Use<'_> {
        Use::whole(&self.resource, Access::Write)
    }

    fn operation(&self, call: &'static str) -> Operation {
        Operation { count: KERNELS_PER_DIMENSION * self.dimensions, ..Operation::new(call) }
    }
}

/// Prepares a plan for one call.
///
/// # Safety
/// No other thread has the plan. The workspace has the size that it needs, and is ordered on the stream.
unsafe fn bind(raw: cufftHandle, stream: CUstream, workspace: Region<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        library!(cufftSetStream(raw, stream))?;
        match workspace.bytes {
            0 => Ok(()),
            _ => library!(cufftSetWorkArea(raw, workspace.address as _)),
        }
    }
}

/// cuFFT keeps tables in the context until the process ends, and unlike the libraries that use the
/// CUDA runtime, does not retain it.
fn keep_context(device: &Device) -> Result<()> {
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let mut kept = lock(&KEPT);
    if !kept.contains(&device.ordinal()) {
        // SAFETY: the output is writable.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut null_mut(), device.context().handle())) }?;
        kept.push(device.ordinal());
    }
    Ok(())
}

/// A plan that allocates no workspace, and the size of the one that it needs.
fn create(kind: cufftType, shape: &[usize], batch: usize) -> Result<(cufftHandle, usize)> {
    let mut shape = Vec::from_iter(shape.iter().map(|&len| len as i64));
    let (mut raw, mut workspace, rank, dense) = (0, 0, shape.len() as i32, null_mut());
    // SAFETY: the outputs are writable, and the shape has `rank` elements.
    unsafe {
        library!(cufftCreate(&mut raw))?;
        library!(cufftSetAutoAllocation(raw, 0))
            .and_then(|()| {
                let (shape, batch) = (shape.as_mut_ptr(), batch as i64);
                library!(cufftMakePlanMany64(
                    raw,
                    rank,
                    shape,
                    dense,
                    1,
                    0,
                    dense,
                    1,
                    0,
                    kind,
                    batch,
                    &mut workspace
                ))
            })
            .inspect_err(|_| _ = library!(cufftDestroy(raw)))?;
    }
    Ok((raw, workspace))
}
