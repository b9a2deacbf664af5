//! From source to results through `cuda-sys` alone, with each libcudart in the same binary.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use cuda_rt::{ErrorKind, Limit};
use cuda_sys::driver::*;
use cuda_sys::nvrtc::*;
use cuda_tests::{Case, Outcome, cases, raw, raw_new, raw_ok};

use crate::runtime::gpu::with_each_runtime;

const THREADS: usize = 64;

pub fn cases() -> Vec<Case> {
    with_each_runtime(cases![a_held_kernel_runs_when_released_and_limits_work])
}

/// Compiles a kernel called `kernel` for device 0, and loads it into the current context.
pub fn load_kernel(source: &CStr) -> CUfunction {
    let [major, minor]: [i32; 2] = [
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    ]
    .map(|attribute| raw_new!(cuDeviceGetAttribute(attribute, 0)));
    let option = CString::new(format!("--gpu-architecture=sm_{major}{minor}")).unwrap();
    let ok = |code| assert_eq!(code, nvrtcResult::NVRTC_SUCCESS);
    let (mut program, mut size) = (null_mut(), 0);
    // SAFETY: the strings are C strings, the lists have the stated lengths, and the cubin's buffer
    // has the size that NVRTC asked for.
    let cubin = unsafe {
        ok(nvrtcCreateProgram(&mut program, source.as_ptr(), null(), 0, null(), null()));
        ok(nvrtcCompileProgram(program, 1, &option.as_ptr()));
        ok(nvrtcGetCUBINSize(program, &mut size));
        let mut cubin = vec![0u64; size.div_ceil(8)];
        ok(nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()));
        ok(nvrtcDestroyProgram(&mut program));
        cubin
    };
    let module = raw_new!(cuModuleLoadData(cubin.as_ptr().cast()));
    raw_new!(cuModuleGetFunction(module, c"kernel".as_ptr()))
}

/// Launches one block of a kernel whose only parameter is a pointer.
pub fn launch(kernel: CUfunction, threads: u32, stream: CUstream, mut pointer: CUdeviceptr) {
    let mut arguments = [(&raw mut pointer).cast()];
    raw_ok!(cuLaunchKernel(
        kernel,
        1,
        1,
        1,
        threads,
        1,
        1,
        0,
        stream,
        arguments.as_mut_ptr(),
        null_mut()
    ));
}

fn wait_for_one(address: CUdeviceptr) -> CUstreamBatchMemOpParams {
    let mut op = CUstreamBatchMemOpParams::default();
    op.waitValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_32;
    op.waitValue.address = address;
    op.waitValue.__bindgen_anon_1.value = 1;
    op.waitValue.flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ.0;
    op
}

fn write(address: CUdeviceptr, value: u32) -> CUstreamBatchMemOpParams {
    let mut op = CUstreamBatchMemOpParams::default();
    op.writeValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
    op.writeValue.address = address;
    op.writeValue.__bindgen_anon_1.value = value;
    op
}

fn a_held_kernel_runs_when_released_and_limits_work() -> Outcome {
    let [stream, _] = cuda_tests::raw::start();
    let kernel = load_kernel(
        c"extern \"C\" __global__ void kernel(unsigned *out) { out[threadIdx.x] = 3 * threadIdx.x + 1; }",
    );
    let len = 3 + THREADS;
    let host = raw_new!(cuMemHostAlloc(len * 4, CU_MEMHOSTALLOC_DEVICEMAP));
    let device: CUdeviceptr = raw_new!(cuMemHostGetDevicePointer_v2(host, 0));
    // SAFETY: the allocation has `len` words, zeroed here, and is freed after their last use.
    let words: &[AtomicU32] = unsafe {
        <*mut _>::cast::<u32>(host).write_bytes(0, len);
        std::slice::from_raw_parts(host.cast(), len)
    };
    let [arrived, gate, passed, results @ ..] = words else { unreachable!() };
    let read_results = || results.iter().map(|it| it.load(SeqCst)).collect::<Vec<_>>();

    let mut batch = [write(device, 7), wait_for_one(device + 4), write(device + 8, 9)];
    raw_ok!(cuStreamBatchMemOp_v2(stream, 3, batch.as_mut_ptr(), 0));
    launch(kernel, THREADS as u32, stream, device + 12);
    while arrived.load(SeqCst) != 7 {
        assert_eq!(raw!(cuStreamQuery(stream)), CUresult::CUDA_ERROR_NOT_READY);
    }
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(raw!(cuStreamQuery(stream)), CUresult::CUDA_ERROR_NOT_READY);
    assert_eq!((passed.load(SeqCst), read_results()), (0, vec![0; THREADS]));

    gate.store(1, SeqCst);
    raw_ok!(cuStreamSynchronize(stream));
    assert_eq!(passed.load(SeqCst), 9);
    assert!(read_results().into_iter().eq((0..THREADS as u32).map(|i| 3 * i + 1)));
    raw_ok!(cuMemFreeHost(host));

    limits_work_under_both_names()
}

#[expect(deprecated)]
fn limits_work_under_both_names() -> Outcome {
    cuda_rt::cudaDeviceSetLimit(Limit::StackSize, 2048)?;
    assert_eq!(cuda_rt::cudaThreadGetLimit(Limit::StackSize)?, 2048);
    cuda_rt::cudaThreadSetLimit(Limit::StackSize, 4096)?;
    assert_eq!(cuda_rt::cudaDeviceGetLimit(Limit::StackSize)?, 4096);
    cuda_rt::cudaPeekAtLastError()?;

    let refused = cuda_rt::cudaThreadSetLimit(Limit::StackSize, 1 << 30).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    assert_eq!(cuda_rt::cudaPeekAtLastError().unwrap_err().code(), refused.code());
    assert_eq!(cuda_rt::cudaPeekAtLastError().unwrap_err().code(), refused.code());
    assert_eq!(cuda_rt::cudaGetLastError().unwrap_err().code(), refused.code());
    Ok(cuda_rt::cudaGetLastError()?)
}
