//! The checks that a launch and `Graph::set_launch` share.

use std::ffi::c_void;

use super::{Argument, Kernel, LaunchConfig, Shape};
use crate::base::error::{Error, Result};
use crate::device::{Device, check_reach};
use crate::driver::Green;
use crate::memory::Loan;

impl Kernel {
    /// Whether the arguments have the right number and sizes, as far as the driver can tell.
    #[inline(always)]
    pub(super) fn takes(&self, arguments: &[Argument<'_>]) -> bool {
        self.parameter_sizes().is_none_or(|sizes| {
            sizes.len() == arguments.len()
                && arguments.iter().zip(sizes).all(|(argument, &size)| argument.size == size)
        })
    }

    /// Checks a launch on `device`, and points `pointers` at `arguments`. The context must be current.
    #[inline]
    pub(crate) fn prepare(
        &self,
        call: &'static str,
        device: &Device,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
        pointers: &mut [*mut c_void],
    ) -> Result<Shape> {
        if self.device() != device {
            return Err(self.wrong_device(call, device));
        }
        let passed = &arguments[..pointers.len()];
        if !self.takes(passed) {
            return Err(self.wrong_arguments(call, passed));
        }
        for (argument, pointer) in passed.iter().zip(pointers) {
            *pointer = argument.location();
        }
        for loan in arguments.iter().filter_map(|argument| argument.loan.as_ref()) {
            check_loan(call, device, loan)?;
        }
        let shape = config.shape(call)?;
        self.allow_shared(shape.shared_bytes as usize)?;
        Ok(shape)
    }

    /// Refuses a cooperative grid that is too large for a partition. In a graph the driver compares
    /// the grid with the whole device, and the replay then never ends.
    pub(crate) fn check_fits_partition(
        &self,
        call: &'static str,
        partition: &Green,
        shape: &Shape,
    ) -> Result<()> {
        if !shape.mode.cooperative {
            return Ok(());
        }
        let blocks = volume(shape.grid);
        let multiprocessors = partition.multiprocessors;
        let per_multiprocessor =
            self.occupancy(volume(shape.block), shape.shared_bytes as usize)?;
        let most = per_multiprocessor * multiprocessors;
        if blocks <= most {
            return Ok(());
        }
        let why = format!(
            "the cooperative grid of `{}` has {blocks} blocks, and {most} fit the partition's \
             {multiprocessors} multiprocessors",
            self.name()
        );
        Err(Error::invalid(call, why))
    }

    #[cold]
    fn wrong_device(&self, call: &'static str, device: &Device) -> Error {
        let why = format!(
            "`{}` is loaded on device {}; load its module on device {} too",
            self.name(),
            self.device().ordinal(),
            device.ordinal()
        );
        Error::invalid(call, why)
    }

    #[cold]
    fn wrong_arguments(&self, call: &'static str, arguments: &[Argument<'_>]) -> Error {
        let name = self.name();
        let sizes = self.parameter_sizes().unwrap_or_default();
        let wrong = sizes.iter().zip(arguments).position(|(&size, argument)| size != argument.size);
        let why = match wrong {
            Some(index) if sizes.len() == arguments.len() => format!(
                "parameter {index} of `{name}` (counting from 0) has {} bytes, but the argument has {}",
                sizes[index], arguments[index].size
            ),
            _ => format!(
                "`{name}` takes {} arguments, of {sizes:?} bytes, but got {}",
                sizes.len(),
                arguments.len()
            ),
        };
        Error::invalid(call, why)
    }
}

/// Refuses a loan that a kernel on `device` cannot use. Peer access does not extend to the handles of
/// textures and surfaces.
fn check_loan(call: &'static str, device: &Device, loan: &Loan<'_>) -> Result<()> {
    check_reach(call, device, &loan.uses.resource.device)?;
    if let Some(object) = loan.object
        && object.device != *device
    {
        let why = format!(
            "a texture or surface of device {} cannot be used on device {}; copy its data there",
            object.device.ordinal(),
            device.ordinal()
        );
        return Err(Error::invalid(call, why));
    }
    Ok(())
}

/// The blocks of a grid, or the threads of a block.
fn volume(dims: [u32; 3]) -> usize {
    dims.into_iter().map(|size| size as usize).fold(1, usize::saturating_mul)
}
