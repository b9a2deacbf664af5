//! Giving a tensor to another library.

use std::ffi::c_void;
use std::sync::Arc;

use super::abi::{self, Legacy, Versioned, View};
use super::{Tensor, row_major};
use crate::error::{ErrorWith, Result};
use crate::memory::DeviceBuffer;
use crate::stream::{Stream, capture};
use crate::{ordering, process};

const CALL: &str = "Tensor::into_raw";

impl Tensor {
    /// Gives the tensor up as a `DLManagedTensorVersioned` that is ready on `consumer`.
    ///
    /// `consumer` waits for our earlier work on the memory, and the host does not. The receiver
    /// must call the deleter once, from any thread. The free then follows all that is queued on
    /// `consumer`, so a receiver that used other streams must first make `consumer` wait for them.
    ///
    /// The integer that `__dlpack__` is given is a handle for [`Stream::from_raw`], 1 being the
    /// legacy default stream.
    pub fn into_raw(self, consumer: &Stream) -> Result<*mut c_void, ErrorWith<Self>> {
        self.export(consumer, |view| Versioned {
            major: abi::MAJOR_VERSION,
            minor: 0,
            manager: std::ptr::null_mut(),
            deleter: Some(delete),
            flags: 0,
            view,
        })
    }

    /// Like [`into_raw`](Self::into_raw), as the `DLManagedTensor` of DLPack before 1.0.
    pub fn into_raw_legacy(self, consumer: &Stream) -> Result<*mut c_void, ErrorWith<Self>> {
        self.export(consumer, |view| Legacy {
            view,
            manager: std::ptr::null_mut(),
            deleter: Some(delete),
        })
    }

    fn export<M>(
        self,
        consumer: &Stream,
        manage: impl FnOnce(View) -> M,
    ) -> Result<*mut c_void, ErrorWith<Self>> {
        // A write makes the consumer's stream the home, where the free is queued.
        let handed_over =
            capture::refuse(CALL, "export the tensor after a replay").and_then(|()| {
                ordering::enqueue(consumer, CALL, [self.bytes.view().region().write()], |_| Ok(()))
            });
        if let Err(error) = handed_over {
            return Err(error.giving_back(Some(self)));
        }
        let shape: Vec<_> = self.shape.iter().map(|&len| len as i64).collect();
        let strides = row_major(&self.shape);
        let managed = manage(View {
            data: self.bytes.as_raw() as *mut c_void,
            device_type: abi::CUDA,
            device_id: self.device().ordinal() as i32,
            ndim: shape.len() as i32,
            data_type: self.data_type,
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        });
        let export = Export {
            managed,
            _arrays: [shape, strides],
            bytes: self.bytes,
            consumer: consumer.clone(),
        };
        Ok(Box::into_raw(Box::new(export)).cast())
    }
}

/// A managed tensor, followed by all that it points to.
#[repr(C)]
struct Export<M> {
    managed: M,
    _arrays: [Vec<i64>; 2],
    bytes: DeviceBuffer<u8>,
    consumer: Stream,
}

impl<M> Drop for Export<M> {
    /// A replay may have moved the memory's home away from the consumer meanwhile.
    fn drop(&mut self) {
        let resource = self.bytes.view().region().resource;
        if Arc::strong_count(resource) > 1
            || !resource.allows(self.consumer.queue(), ordering::Access::Write)
        {
            ordering::drop_behind(self.consumer.queue(), resource.clone());
        }
    }
}

/// # Safety
///
/// `managed` is null, or came from [`Tensor::export`] and is not used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    if !managed.is_null() {
        // SAFETY: it is the first field of a boxed `Export`.
        let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
        process::contain(move || drop(export));
    }
}
