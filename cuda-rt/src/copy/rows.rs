//! The shape of a strided copy.

use crate::base::error::{Error, Result};

/// The driver's greatest pitch, in bytes: `CU_DEVICE_ATTRIBUTE_MAX_PITCH` on every device.
pub(super) const MAX_PITCH: usize = i32::MAX as usize;

/// The shape of a [`Stream::copy_2d`](crate::Stream::copy_2d) or a
/// [`Stream::upload_2d`](crate::Stream::upload_2d), in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// How many rows are copied.
    pub count: usize,
    /// How many elements of each are copied.
    pub width: usize,
    /// From the start of one row to the next, in the destination.
    pub to_stride: usize,
    /// From the start of one row to the next, in the source.
    pub from_stride: usize,
}

impl Rows {
    /// Checks that the rows fit both sides, and gives their shape in bytes. `None` if they have no bytes.
    pub(super) fn check<T>(
        self,
        call: &'static str,
        to_len: usize,
        from_len: usize,
    ) -> Result<Option<Self>> {
        if self.count == 0 || self.width == 0 || size_of::<T>() == 0 {
            return Ok(None);
        }
        self.check_side(call, "destination", self.to_stride, to_len)?;
        self.check_side(call, "source", self.from_stride, from_len)?;
        // A lone row's stride is unused, and may be any number. Nothing else can overflow.
        let pitch = |stride| size_of::<T>() * if self.count == 1 { self.width } else { stride };
        Ok(Some(Self {
            count: self.count,
            width: size_of::<T>() * self.width,
            to_stride: pitch(self.to_stride),
            from_stride: pitch(self.from_stride),
        }))
    }

    /// Checks that the rows, of which there is at least one, fit the `len` elements of one side.
    fn check_side(self, call: &'static str, side: &str, stride: usize, len: usize) -> Result<()> {
        let Self { count, width, .. } = self;
        if width > stride {
            let why = format!("the width {width} exceeds the {side}'s stride of {stride}");
            return Err(Error::invalid(call, why));
        }
        let end = (count - 1).checked_mul(stride).and_then(|last| last.checked_add(width));
        if end.is_none_or(|end| end > len) {
            let rows = format!("{count} rows of {width} with a stride of {stride}");
            let why = format!("{rows} do not fit the {side}'s {len} elements");
            return Err(Error::invalid(call, why));
        }
        Ok(())
    }

    /// From the start of the first row to the end of the last, on the side with this stride. The rows
    /// have passed [`Self::check`].
    pub(super) fn span(self, stride: usize) -> usize {
        (self.count - 1) * stride + self.width
    }
}
