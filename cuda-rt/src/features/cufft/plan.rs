//! cuFFT's plan, without its element types.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::cufft::{self as sys, cufftHandle, cufftType};

use super::Direction;
use crate::base::error::{Error, Result, driver};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Local, Resource, Use};
use crate::features::library::{self, Binding, Lending, library};
use crate::interop::Loans;
use crate::memory::Region;
use crate::stream::overlap::{self, Operand};
use crate::stream::{Effect, Operation, Stream};
use crate::track::Access;
use crate::track::blocker::DeviceWait;

/// The most kernels that a transform is assumed to launch for each dimension.
const KERNELS_PER_DIMENSION: usize = 12;

/// What a plan reads or writes.
#[derive(Clone, Copy, Debug)]
struct Side {
    len: usize,
    /// Of one element, in bytes.
    size: usize,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// Locked from the setting of its stream to the end of the call, which loads nothing and so does
    /// not block.
    raw: Mutex<cufftHandle>,
    resource: Arc<Resource>,
    input: Side,
    out: Side,
    dimensions: usize,
    workspace_bytes: usize,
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
        let (&[last] | &[_, last] | &[_, _, last]) = shape else {
            let why = format!("a shape has 1 to 3 dimensions, and this has {}", shape.len());
            return Err(Error::invalid(call, why));
        };
        let points = shape.iter().fold(batch, |points, &len| points.saturating_mul(len));
        let most = device.memory()?.total / size;
        if !(1..=most).contains(&points) {
            let why = format!("{batch} signals of {shape:?} must have 1 to {most} points in all");
            return Err(Error::invalid(call, why));
        }
        let real = Side { len: points, size };
        let complex = Side { len: points, size: 2 * size };
        let half = Side { len: points / last * (last / 2 + 1), ..complex };
        let (input, out) = match kind {
            cufftType::CUFFT_R2C | cufftType::CUFFT_D2Z => (real, half),
            cufftType::CUFFT_C2R | cufftType::CUFFT_Z2D => (half, real),
            _ => (complex, complex),
        };
        let (raw, workspace_bytes) =
            library::set_up(device, call, DeviceWait::Reconfigure, || create(kind, shape, batch))?;
        // SAFETY: only the resource destroys the plan, after its last work has ended.
        let resource = library::resource(device, move || unsafe { library!(cufftDestroy(raw)) });
        device.local::<RetainedContext>()?;
        let raw = Mutex::new(Rank::Object, raw);
        Ok(Self { raw, resource, input, out, dimensions: shape.len(), workspace_bytes })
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
        library::check_stream(call, &self.resource.device, stream)?;
        let refuse = |why| Err(Error::invalid(call, why));
        let alignment = self.input.size.max(self.out.size) as u64;
        for (name, region, side) in [("input", input, self.input), ("output", out, self.out)] {
            let len = region.bytes / side.size;
            let needed = side.len;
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
        let workspace = stream.scratch::<u8>(self.workspace_bytes)?;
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
        library::enqueue(stream, operation, &uses, None, &|raw_stream| {
            let raw = self.raw.lock();
            // SAFETY: the plan is locked, the regions have its lengths, and all are among the uses.
            unsafe {
                bind(*raw, Binding::new(raw_stream, Some(workspace)))?;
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
        library::check_stream(call, &self.resource.device, stream)?;
        let raw = *self.raw.get_mut();
        let lending = Lending {
            operation: self.operation(call),
            object: Some(self.used()),
            workspace_bytes: self.workspace_bytes,
        };
        library::lend(stream, lending, &loans, |binding, addresses| {
            // SAFETY: no other thread has the plan, and the workspace is lent on that stream.
            unsafe { bind(raw, binding) }?;
            library::run_users_call(call, || work(raw, addresses))
        })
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
unsafe fn bind(raw: cufftHandle, binding: Binding) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        library!(cufftSetStream(raw, binding.stream))?;
        if binding.workspace_bytes > 0 {
            library!(cufftSetWorkArea(raw, binding.workspace as _))?;
        }
    }
    Ok(())
}

/// Stands for a reference to the device's context that is never released. cuFFT keeps tables there until
/// the process ends, and unlike the libraries that use the CUDA runtime, does not retain the context.
struct RetainedContext;

impl Local for RetainedContext {
    fn new(device: &Device) -> Result<Self> {
        // SAFETY: the output is writable.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut null_mut(), device.context().handle())) }?;
        Ok(Self)
    }
}

/// A plan that allocates no workspace, and the bytes of the one that it needs.
fn create(kind: cufftType, shape: &[usize], batch: usize) -> Result<(cufftHandle, usize)> {
    let mut raw = 0;
    // SAFETY: `raw` is writable.
    unsafe { library!(cufftCreate(&mut raw)) }?;
    // SAFETY: the plan is new.
    let workspace_bytes = unsafe { configure(raw, kind, shape, batch) };
    if workspace_bytes.is_err() {
        // SAFETY: nothing else has the plan.
        let _ = unsafe { library!(cufftDestroy(raw)) };
    }
    Ok((raw, workspace_bytes?))
}

/// Plans the transform, and returns the bytes of its workspace.
///
/// # Safety
/// `raw` is fresh from `cufftCreate`.
unsafe fn configure(
    raw: cufftHandle,
    kind: cufftType,
    shape: &[usize],
    batch: usize,
) -> Result<usize> {
    let mut shape = Vec::from_iter(shape.iter().map(|&len| len as i64));
    // With no storage dimensions the data has no gaps, and the strides and distances are ignored.
    let no_gaps = null_mut();
    let mut workspace_bytes = 0;
    // SAFETY: the caller's promise. The shape has the length given, and the output is writable.
    unsafe {
        library!(cufftSetAutoAllocation(raw, 0))?;
        library!(cufftMakePlanMany64(
            raw,
            shape.len() as i32,
            shape.as_mut_ptr(),
            no_gaps,
            1,
            0,
            no_gaps,
            1,
            0,
            kind,
            batch as i64,
            &mut workspace_bytes
        ))?;
    }
    Ok(workspace_bytes)
}
