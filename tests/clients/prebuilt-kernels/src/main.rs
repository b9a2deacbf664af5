//! Runs kernels that were built ahead of time. With no GPU it says why, and exits with status 2.

use std::ffi::{CStr, c_char};
use std::process::ExitCode;

use cuda_rt::sys::driver::{CUdeviceptr, CUstream};
use cuda_rt::{Device, ErrorKind, LaunchConfig, Loan, Module, Result, Stream};

const KERNELS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));

unsafe extern "C" {
    fn launch_add_offset(x: CUdeviceptr, n: u32, stream: CUstream) -> i32;
    safe fn offset() -> f32;
    safe fn runtime_status() -> *const c_char;
}

fn main() -> Result<ExitCode> {
    // SAFETY: the runtime's names of errors are static C strings.
    let status = unsafe { CStr::from_ptr(runtime_status()) }.to_string_lossy();
    println!("started, with an offset of {}; the static runtime says {status}", offset());
    match Device::new(0) {
        Ok(device) => run(&device).map(|()| ExitCode::SUCCESS),
        Err(error) => {
            println!("there is no GPU to run on: {error}");
            Ok(ExitCode::from(2))
        }
    }
}

fn run(device: &Device) -> Result<()> {
    let module = Module::load(device, KERNELS)?;
    let saxpy = module.typed_kernel::<fn(*mut f32, *const f32, f32, usize)>("saxpy")?;
    let negate = module.typed_kernel::<fn(*mut f32, usize)>("negate<float>")?;
    assert!(saxpy.unchecked().is_empty(), "{saxpy:?}");
    assert!(negate.unchecked().is_empty(), "{negate:?}");
    assert_eq!(saxpy.untyped().parameter_sizes(), Some(&[8, 8, 4, 8][..]));

    // Each size is right, so only the signature can refuse this.
    let wrong = module.typed_kernel::<fn(*mut f32, *const f32, i32, usize)>("saxpy");
    let error = wrong.expect_err("the kernel takes a float");
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    println!("a wrong declaration: {error}");

    let stream = Stream::new(device)?;
    let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    let mut y = stream.upload(&[10.0f32; 3])?;
    let n = x.len();
    let config = LaunchConfig::for_elements(n);
    // SAFETY: both kernels stay below `n`.
    unsafe {
        saxpy.launch(&stream, config, (&mut y, &x, 2.0, n))?;
        negate.launch(&stream, config, (&mut y, n))?;
    }
    assert_eq!(stream.download(&y)?, [-12.0, -14.0, -16.0]);
    println!("the fatbin's kernels: ran");

    let status = stream.lend([Loan::write(&mut y)], |raw, [y]| {
        // SAFETY: the kernel writes `n` elements, on the stream that they are lent for.
        unsafe { launch_add_offset(y, n as u32, raw) }
    })?;
    assert_eq!(status, 0, "the launcher's cudaError_t");
    assert_eq!(stream.download(&y)?, [-12.0, -14.0, -16.0].map(|value| value + offset()));
    println!("the launcher's kernel: ran");
    Ok(())
}
