//! Real transforms that are computed as complex ones, so that the signals of a batch stay apart.
//!
//! At many lengths cuFFT transforms two real rows at once, as the real and the imaginary part of one
//! complex row. If they belong to different signals, one's NaN or rounding error spoils the other. cuFFT's
//! complex transforms never do that. So we widen the data to complex numbers in a temporary buffer,
//! transform that in place, and keep what is needed.

use std::ops::Range;

use super::plan::Plan;
use super::{Complex, Direction, Float};
use crate::base::error::Result;
use crate::device::Device;
use crate::kernel::{Kernel, LaunchConfig, Module};
use crate::memory::{DeviceBuffer, View, ViewMut};
use crate::stream::Stream;

/// Whether cuFFT may pair the rows of different signals. It does not if a row's length is even, and has
/// no prime factor above 7. It then treats each row as half as many complex numbers.
pub(super) fn may_mix_signals(row_len: usize, batch: usize) -> bool {
    let mut rest = row_len;
    for factor in [2, 3, 5, 7] {
        while rest > 1 && rest.is_multiple_of(factor) {
            rest /= factor;
        }
    }
    batch > 1 && (rest > 1 || !row_len.is_multiple_of(2))
}

/// A copy that cuts each row short or pads it with zeros. All counts are of real numbers.
struct Resize {
    from_width: usize,
    to_width: usize,
    /// The columns that are multiplied by 2.
    doubled: Range<usize>,
}

impl Resize {
    fn new(from_width: usize, to_width: usize) -> Self {
        Self { from_width, to_width, doubled: 0..0 }
    }
}

#[derive(Debug)]
pub(super) struct ViaComplex {
    plan: Plan,
    resize_rows: Kernel,
    /// The points in the last dimension.
    row_len: usize,
}

impl ViaComplex {
    /// `plan` is for complex numbers, with the real signals' shape and batch.
    pub(super) fn new<T: Float>(device: &Device, plan: Plan, row_len: usize) -> Result<Self> {
        let source = include_str!("resize_rows.ptx")
            .replace("REAL", &format!("f{}", 8 * size_of::<T>()))
            .replace("BYTES", &size_of::<T>().to_string());
        let resize_rows = Module::load(device, source)?.kernel("cuda_rt_resize_rows")?;
        Ok(Self { plan, resize_rows, row_len })
    }

    /// The caller has checked the views against the real plan.
    pub(super) fn forward<T: Float>(
        &self,
        stream: &Stream,
        call: &'static str,
        spectrum: ViewMut<'_, Complex<T>>,
        signal: View<'_, T>,
    ) -> Result<()> {
        let widen = Resize::new(1, 2);
        let whole = self.transform(stream, call, signal, widen, Direction::Forward)?;
        let keep_first_half = Resize::new(2 * self.row_len, self.half_spectrum_width());
        self.resize(stream, spectrum.cast()?, whole.view(), keep_first_half)
    }

    /// The caller has checked the views against the real plan.
    pub(super) fn inverse<T: Float>(
        &self,
        stream: &Stream,
        call: &'static str,
        signal: ViewMut<'_, T>,
        spectrum: View<'_, Complex<T>>,
    ) -> Result<()> {
        // Each frequency that is left out would add as much to the real part as its mirror image does.
        // Only 0 and, at an even length, the highest frequency have no such image.
        let pad = Resize {
            doubled: 2..2 * self.row_len.div_ceil(2),
            ..Resize::new(self.half_spectrum_width(), 2 * self.row_len)
        };
        let whole = self.transform(stream, call, spectrum.cast()?, pad, Direction::Inverse)?;
        let keep_real_part = Resize::new(2, 1);
        self.resize(stream, signal, whole.view(), keep_real_part)
    }

    fn half_spectrum_width(&self) -> usize {
        2 * (self.row_len / 2 + 1)
    }

    /// Makes whole complex rows of `input`, and transforms them.
    fn transform<T: Float>(
        &self,
        stream: &Stream,
        call: &'static str,
        input: View<'_, T>,
        to_complex: Resize,
        direction: Direction,
    ) -> Result<DeviceBuffer<T>> {
        let mut whole = stream.scratch(2 * self.plan.out_len())?;
        self.resize(stream, whole.view_mut(), input, to_complex)?;
        let region = whole.view().region();
        self.plan.run(stream, call, region, region, direction)?;
        Ok(whole)
    }

    fn resize<T: Float>(
        &self,
        stream: &Stream,
        to: ViewMut<'_, T>,
        from: View<'_, T>,
        resize: Resize,
    ) -> Result<()> {
        let Resize { from_width, to_width, doubled } = resize;
        let len = to.len();
        assert_eq!(len / to_width * from_width, from.len(), "the plan has checked the lengths");
        let arguments = (to, from, len, to_width, from_width, doubled.start, doubled.end);
        // SAFETY: the kernel is for `T`, stays below `len`, and `from` has as many rows as `to`.
        unsafe { stream.launch(&self.resize_rows, LaunchConfig::for_elements(len), arguments) }
    }
}
