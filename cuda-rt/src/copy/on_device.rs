//! Copies from one buffer to another.

use bytemuck::Pod;
use cuda_sys::driver::{CUDA_MEMCPY2D, CUmemorytype};

use super::check_lengths;
use crate::base::error::{Error, Result, driver};
use crate::device::{can_reach, check_reach};
use crate::memory::{DeviceBuffer, Region, View, ViewMut};
use crate::stream::overlap::{self, Dimension, Operand};
use crate::stream::{Effect, Operation, Stream, capture, submit};

/// The driver's greatest pitch, in bytes: `CU_DEVICE_ATTRIBUTE_MAX_PITCH` on every device.
const MAX_PITCH: usize = i32::MAX as usize;

/// The shape of a [`Stream::copy_2d`], in elements.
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
    /// There is at least one row.
    fn check(self, call: &'static str, side: &str, stride: usize, len: usize) -> Result<()> {
        let Self { count, width, .. } = self;
        let end = (count - 1).checked_mul(stride).and_then(|last| last.checked_add(width));
        if width > stride {
            Err(Error::invalid(
                call,
                format!("the width {width} exceeds the {side}'s stride of {stride}"),
            ))
        } else if end.is_none_or(|end| end > len) {
            let rows = format!("{count} rows of {width} with a stride of {stride}");
            Err(Error::invalid(call, format!("{rows} do not fit the {side}'s {len} elements")))
        } else {
            Ok(())
        }
    }
}

impl Stream {
    /// Copies between buffers of the same length, on one device or two. In a capture, a copy
    /// between two needs [peer access](crate::Device::enable_peer_access). Either side may be a
    /// `HostBuffer` (feature `host`).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lengths differ, or the two overlap.
    #[doc(
        alias = "cuMemcpyDtoDAsync",
        alias = "cuMemcpyPeerAsync",
        alias = "cudaMemcpyPeerAsync",
        alias = "memcpy_dtod"
    )]
    pub fn copy<'a, 'b, T: Pod>(
        &self,
        to: impl Into<ViewMut<'a, T>>,
        from: impl Into<View<'b, T>>,
    ) -> Result<()> {
        const CALL: &str = "Stream::copy";
        let (to, from) = (to.into(), from.into());
        check_lengths(CALL, to.len(), from.len())?;
        let (to, from) = (to.region(), from.region());
        overlap::check(CALL, &mut operands(to, from))?;
        copy(self, CALL, to, from)
    }

    /// Copies a rectangle between two row-major arrays. It starts at each view's first element, so
    /// slice them to move its corner.
    ///
    /// ```no_run
    /// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
    /// let matrix = stream.upload(&[1, 2, 3, 4, 5, 6])?;
    /// let mut right = stream.alloc(4)?;
    /// let rows = cuda_rt::Rows { count: 2, width: 2, to_stride: 2, from_stride: 3 };
    /// stream.copy_2d(&mut right, matrix.slice(1..)?, rows)?;
    /// assert_eq!(stream.download(&right)?, [2, 3, 5, 6]);
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the width exceeds a stride, the rows do
    /// not fit a view, or the two rectangles share an element. Also those of [queued
    /// work](crate::Error#errors-of-queued-work).
    #[doc(alias = "cuMemcpy2DAsync", alias = "cudaMemcpy2D", alias = "cudaMemcpy2DAsync")]
    pub fn copy_2d<'a, 'b, T: Pod>(
        &self,
        to: impl Into<ViewMut<'a, T>>,
        from: impl Into<View<'b, T>>,
        rows: Rows,
    ) -> Result<()> {
        const CALL: &str = "Stream::copy_2d";
        let (to, from) = (to.into(), from.into());
        if rows.count == 0 || rows.width == 0 || size_of::<T>() == 0 {
            return Ok(());
        }
        rows.check(CALL, "destination", rows.to_stride, to.len())?;
        rows.check(CALL, "source", rows.from_stride, from.len())?;
        // A lone row's stride is unused, and may be any number.
        let pitch =
            |stride: usize| size_of::<T>() * if rows.count == 1 { rows.width } else { stride };
        let (to, from) = (to.region(), from.region());
        let width = rows.width * size_of::<T>();
        let rectangle = |operand: Operand, stride| {
            let rows = Dimension { count: rows.count, stride: pitch(stride) };
            operand.strided(width, rows, Dimension::ONE)
        };
        let [output, input] = operands(to, from);
        let output = rectangle(output, rows.to_stride);
        let input = rectangle(input, rows.from_stride);
        overlap::check(CALL, &mut [output, input])?;
        let between_hosts = to.resource.is_on_host() && from.resource.is_on_host();
        let rows_bytes = (rows.count - 1) * pitch(rows.from_stride) + width;
        let detour = between_hosts.then(|| via_device(self, CALL, from.part(0, rows_bytes)));
        let detour = detour.transpose()?;
        let from = detour.as_ref().map_or(from, |detour| detour.view().region());
        let shape = CUDA_MEMCPY2D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcDevice: from.address,
            srcPitch: pitch(rows.from_stride),
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstDevice: to.address,
            dstPitch: pitch(rows.to_stride),
            WidthInBytes: width,
            Height: rows.count,
            ..Default::default()
        };
        if shape.srcPitch.max(shape.dstPitch) > MAX_PITCH {
            check_reach(CALL, self.device(), &to.resource.device)?;
            check_reach(CALL, self.device(), &from.resource.device)?;
            // Few rows this far apart fit in any device.
            return (0..rows.count).try_for_each(|row| {
                let to = to.part(row * shape.dstPitch, shape.WidthInBytes);
                copy(self, CALL, to, from.part(row * shape.srcPitch, shape.WidthInBytes))
            });
        }
        let effect =
            if width * rows.count == to.bytes { Effect::Replaces } else { Effect::WritesPart };
        let operation = Operation { may_overlap: true, effect, ..operation(CALL, to, from) };
        // SAFETY: every row lies within both views, which the stream may use.
        submit(self, operation, [to.write(), from.read()], |guard| unsafe {
            driver!(cuMemcpy2DAsync_v2(&shape, guard.raw()))
        })
    }
}

/// The host is likely to wait for exactly a copy that uses its memory.
fn operation(call: &'static str, to: Region<'_>, from: Region<'_>) -> Operation {
    let wants_checkpoint = to.resource.is_on_host() || from.resource.is_on_host();
    Operation { wants_checkpoint, effect: Effect::Replaces, ..Operation::new(call) }
}

fn operands(to: Region<'_>, from: Region<'_>) -> [Operand; 2] {
    [Operand::output("the destination", to), Operand::input("the source", from)]
}

/// A copy of host memory on the device, on its way to other host memory.
///
/// A direct copy between the two blocks in the driver until the stream has come that far, and so does
/// each replay of a graph that has one.
#[cold]
pub(super) fn via_device(
    stream: &Stream,
    call: &'static str,
    from: Region<'_>,
) -> Result<DeviceBuffer<u8>> {
    let mut detour = stream.scratch(from.bytes)?;
    copy(stream, call, detour.view_mut().region(), from).map(|()| detour)
}

/// `to` and `from` have the same length.
pub(super) fn copy(
    stream: &Stream,
    call: &'static str,
    to: Region<'_>,
    from: Region<'_>,
) -> Result<()> {
    if to.bytes == 0 {
        return Ok(());
    }
    if to.resource.is_on_host() && from.resource.is_on_host() {
        return copy(stream, call, to, via_device(stream, call, from)?.view().region());
    }
    // Every device reaches pinned memory.
    let [target, source] = [to.resource, from.resource]
        .map(|resource| if resource.is_on_host() { stream.device() } else { &resource.device });
    let mut is_direct = target == stream.device() && source == stream.device();
    // `cuMemcpyPeerAsync` would invalidate a capture.
    if !is_direct && capture::is_active() {
        is_direct = [target, source].into_iter().all(|owner| can_reach(stream.device(), owner));
        if !is_direct {
            return capture::refuse(
                call,
                "enable peer access, or copy between the devices outside the capture",
            );
        }
    }
    let operation = Operation { reaches_any_device: true, ..operation(call, to, from) };
    // SAFETY: both regions have that length, and the stream may use them.
    submit(stream, operation, [to.write(), from.read()], |guard| unsafe {
        if is_direct {
            driver!(cuMemcpyDtoDAsync_v2(to.address, from.address, to.bytes, guard.raw()))
        } else {
            driver!(cuMemcpyPeerAsync(
                to.address,
                target.as_raw(),
                from.address,
                source.as_raw(),
                to.bytes,
                guard.raw()
            ))
        }
    })
}
