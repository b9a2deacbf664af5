//! Terse calls of the raw driver, for cases that test the stand-in and not `cuda-rt`.
#![allow(clippy::not_unsafe_ptr_arg_deref, reason = "cases misuse handles on purpose")]

use std::ptr::null_mut;

use cuda_rt::{Error, Stream};
use cuda_sys::driver::*;

/// Calls a driver function and gives its result.
#[macro_export]
macro_rules! raw {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: every pointer that a case passes is to its own live variable.
        unsafe { cuda_sys::driver::$function($($argument),*) }
    };
}

/// Calls a driver function that must succeed.
#[macro_export]
macro_rules! raw_ok {
    ($function:ident $arguments:tt) => {{
        let code = $crate::raw!($function $arguments);
        assert_eq!(code, cuda_sys::driver::CUresult::CUDA_SUCCESS, stringify!($function));
    }};
}

/// Calls a driver function that must succeed, and gives what it wrote to its first parameter.
#[macro_export]
macro_rules! raw_new {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut output = Default::default();
        $crate::raw_ok!($function(&raw mut output $(, $argument)*));
        output
    }};
}

/// Makes the first device's primary context current, and gives two streams in it.
pub fn start() -> [CUstream; 2] {
    raw_ok!(cuInit(0));
    let context = raw_new!(cuDevicePrimaryCtxRetain(0));
    raw_ok!(cuCtxSetCurrent(context));
    [(); 2].map(|()| raw_new!(cuStreamCreate(CUstream_flags::CU_STREAM_NON_BLOCKING.0 as _)))
}

/// A new untimed event, recorded on a stream.
pub fn record(stream: CUstream) -> CUevent {
    let event = raw_new!(cuEventCreate(CUevent_flags::CU_EVENT_DISABLE_TIMING.0 as _));
    raw_ok!(cuEventRecord(event, stream));
    event
}

/// Memory from a new pool.
pub fn pooled(bytes: usize, stream: CUstream) -> CUdeviceptr {
    let mut properties = CUmemPoolProps {
        allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        ..Default::default()
    };
    properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    let pool = raw_new!(cuMemPoolCreate(&properties));
    raw_new!(cuMemAllocFromPoolAsync(bytes, pool, stream))
}

/// Begins a relaxed capture.
pub fn begin_capture(stream: CUstream) {
    raw_ok!(cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED));
}

/// Ends a capture, and tells how that went.
pub fn end_capture(stream: CUstream) -> CUresult {
    let mut graph = null_mut();
    raw!(cuStreamEndCapture(stream, &mut graph))
}

/// Queues `count` writes of a 32-bit word as one batch.
pub fn write_value(stream: CUstream, address: CUdeviceptr, value: u32, count: usize) -> CUresult {
    batch(stream, CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value, count)
}

/// Holds a stream until a 32-bit word is at least `value`.
pub fn wait_value(stream: CUstream, address: CUdeviceptr, value: u32) -> CUresult {
    batch(stream, CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_32, address, value, 1)
}

fn batch(
    stream: CUstream,
    operation: CUstreamBatchMemOpType,
    address: CUdeviceptr,
    value: u32,
    count: usize,
) -> CUresult {
    let pad = [operation.0 as u64, address, value.into(), 0, 0, 0];
    let mut operations = vec![CUstreamBatchMemOpParams { pad }; count];
    raw!(cuStreamBatchMemOp_v2(stream, count as _, operations.as_mut_ptr(), 0))
}

/// A copy of words that `cuda-rt` knows nothing of. It does not expose the stream, as `as_raw` would.
pub fn foreign_copy(
    stream: &Stream,
    to: CUdeviceptr,
    from: CUdeviceptr,
    words: usize,
) -> cuda_rt::Result<()> {
    if words == 0 {
        return Ok(());
    }
    match stream.lend([], |raw, []| raw!(cuMemcpyDtoDAsync_v2(to, from, words * 4, raw)))? {
        // The next call of `cuda-rt` reports a fault.
        CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_ILLEGAL_ADDRESS => Ok(()),
        code => Err(Error::caller(format!("a foreign copy gave {code:?}"))),
    }
}
