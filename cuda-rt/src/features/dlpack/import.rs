//! Taking over another library's tensor.

use std::ffi::c_void;

use super::abi::{self, Description, Legacy, Versioned};
use super::{MAX_DIMENSIONS, Tensor, elements, row_major};
use crate::base::error::{Error, Result};
use crate::base::process::Raw;
use crate::memory::DeviceBuffer;
use crate::stream::Stream;

const CALL: &str = "Tensor::from_raw";

impl Tensor {
    /// Takes over a `DLManagedTensorVersioned` that its producer has made ready on `stream`.
    ///
    /// The tensor must be writable, row-major with no gaps, and on the stream's device. Its deleter
    /// is called exactly once: after our last use of the memory has ended, or when it is refused.
    ///
    /// DLPack has no hand-back. Before the producer reads what we wrote, make its stream
    /// [wait for](Stream::wait_for) ours.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the reason, for a tensor that is
    /// refused. [`Capture`](crate::ErrorKind::Capture) in a capture.
    ///
    /// # Safety
    ///
    /// - `managed` must be null, which is an error, or a valid managed tensor that the caller gives
    ///   up. Any thread may call its deleter.
    /// - The producer's writes must be ordered before later work on `stream`, as after
    ///   `__dlpack__(stream=…)`, and it must not use the memory while our work on it runs.
    pub unsafe fn from_raw(stream: &Stream, managed: *mut c_void) -> Result<Self> {
        let managed = non_null::<Versioned>(managed)?;
        // SAFETY: every version starts with these fields.
        let major = unsafe { (*managed).major };
        // SAFETY: as above.
        let minor = unsafe { (*managed).minor };
        // SAFETY: as above.
        let deleter = unsafe { (*managed).deleter };
        let owner = Managed { raw: Raw::new(managed), deleter };
        if major != abi::MAJOR_VERSION {
            return Err(refuse(format!(
                "it is of DLPack {major}.{minor}; ask the producer for `max_version=(1, 0)`"
            )));
        }
        // SAFETY: the version has our layout, and the caller vouches for the rest.
        unsafe {
            if (*managed).flags & abi::READ_ONLY != 0 {
                return Err(refuse("it is read-only, and a buffer can be written; pass a copy"));
            }
            adopt((*managed).description, stream, owner)
        }
    }

    /// Like [`from_raw`](Self::from_raw), for the `DLManagedTensor` of DLPack before 1.0.
    ///
    /// # Errors
    /// As for [`from_raw`](Self::from_raw).
    ///
    /// # Safety
    ///
    /// As for `from_raw`. The memory must also be writable, which this form cannot say.
    pub unsafe fn from_raw_legacy(stream: &Stream, managed: *mut c_void) -> Result<Self> {
        let managed = non_null::<Legacy>(managed)?;
        // SAFETY: the caller vouches for the tensor.
        unsafe {
            let owner = Managed { raw: Raw::new(managed), deleter: (*managed).deleter };
            adopt((*managed).description, stream, owner)
        }
    }
}

/// Calls a managed tensor's deleter when dropped.
struct Managed<T> {
    raw: Raw<*mut T>,
    deleter: Option<unsafe extern "C" fn(*mut T)>,
}

impl<T> Drop for Managed<T> {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: the tensor was given up to us, and is not used again.
            unsafe { deleter(self.raw.get()) }
        }
    }
}

fn refuse(why: impl std::fmt::Display) -> Error {
    Error::invalid(CALL, format!("the tensor is refused: {why}"))
}

fn non_null<T>(managed: *mut c_void) -> Result<*mut T> {
    if managed.is_null() { Err(refuse("the pointer to it is null")) } else { Ok(managed.cast()) }
}

/// # Safety
///
/// `description` is valid while `owner` lives, and ready on `stream`.
unsafe fn adopt(
    description: Description,
    stream: &Stream,
    owner: impl Send + 'static,
) -> Result<Tensor> {
    check_device(&description, stream.device().ordinal()).map_err(refuse)?;
    // SAFETY: the description is valid.
    let shape = unsafe { dense_shape(&description) }.map_err(refuse)?;
    let (address, len) = extent(&description, &shape).map_err(refuse)?;
    // SAFETY: a dense tensor owns all of these bytes, and `owner` keeps them alive.
    let bytes = unsafe { DeviceBuffer::from_raw(stream, address, len, owner) }?;
    Ok(Tensor { bytes, data_type: description.data_type, shape })
}

fn check_device(description: &Description, ordinal: usize) -> Result<(), String> {
    match (description.device_type, description.device_id) {
        (abi::CUDA, id) if usize::try_from(id) == Ok(ordinal) => Ok(()),
        (abi::CUDA, id) => Err(format!("it is on device {id}, and the stream on device {ordinal}")),
        (abi::CUDA_MANAGED, _) => Ok(()),
        (abi::CPU, _) => Err("it is on the CPU; move it to the GPU first".into()),
        (other, _) => {
            Err(format!("its device type is {other}, not CUDA; move it to the GPU first"))
        }
    }
}

/// # Safety
///
/// The description's shape and strides are null, or have `ndim` entries.
unsafe fn dense_shape(description: &Description) -> Result<Vec<usize>, String> {
    let dimensions = match usize::try_from(description.ndim) {
        Ok(count @ ..=MAX_DIMENSIONS) => count,
        _ => {
            return Err(format!(
                "it has {} dimensions, not 0 to {MAX_DIMENSIONS}",
                description.ndim
            ));
        }
    };
    let entries = |array: *const i64| match dimensions {
        0 => Some(&[][..]),
        _ if array.is_null() => None,
        // SAFETY: the caller vouches for the length.
        _ => Some(unsafe { std::slice::from_raw_parts(array, dimensions) }),
    };
    let lengths = entries(description.shape).ok_or("its shape is null")?;
    let shape: Result<Vec<_>, _> = lengths.iter().map(|&len| usize::try_from(len)).collect();
    let shape = shape.map_err(|_| format!("its shape {lengths:?} has a negative length"))?;

    if elements(&shape)? > 0
        && let Some(strides) = entries(description.strides)
    {
        // Producers give any stride to a dimension that is never stepped along.
        let dense = row_major(&shape);
        if (0..dimensions).any(|axis| shape[axis] > 1 && strides[axis] != dense[axis]) {
            return Err(format!(
                "its shape {shape:?} has the strides {strides:?}, not {dense:?}; make it contiguous first"
            ));
        }
    }
    Ok(shape)
}

/// The address and number of the tensor's bytes.
fn extent(description: &Description, shape: &[usize]) -> Result<(u64, usize), String> {
    let data_type = description.data_type;
    let size = data_type
        .size()
        .ok_or_else(|| format!("an element of {data_type} is no whole number of bytes"))?;
    let len = elements(shape)?;
    if len == 0 {
        return Ok((0, 0));
    }
    if description.data.is_null() {
        return Err(format!("it has {len} elements, and its data is null"));
    }
    if let Some(start) = (description.data as u64).checked_add(description.byte_offset)
        && let Some(bytes) = len.checked_mul(size)
        && start.checked_add(bytes as u64).is_some()
    {
        return Ok((start, bytes));
    }
    let offset = description.byte_offset;
    Err(format!("{len} elements at offset {offset} overflow the address space"))
}
