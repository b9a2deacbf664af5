//! The Rust half of `pytorch.py`. Each function returns 0 on failure, and `last_error` says why.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Waker};
use std::time::Duration;

use cuda_rt::dlpack::{DataType, Tensor, consumer_stream};
use cuda_rt::nvrtc::Program;
use cuda_rt::{Device, DeviceBuffer, Kernel, LaunchConfig, ManagedBuffer, Module, Result, Stream};

/// Slow on purpose, so that work which should have waited for it overtakes it.
const SOURCE: &str = r#"
    extern "C" __global__ void scale_and_count(float* x, float factor, size_t n) {
        for (long long start = clock64(); clock64() - start < 300000000;) {}
        size_t i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) x[i] = x[i] * factor + i;
    }"#;

struct Ours {
    stream: Stream,
    kernel: Kernel,
}

static OURS: LazyLock<Result<Ours>> = LazyLock::new(|| {
    let device = Device::new(0)?;
    let module = Module::load(&device, Program::new(SOURCE).compile(&device)?)?;
    Ok(Ours { stream: Stream::new(&device)?, kernel: module.kernel("scale_and_count")? })
});

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

impl Ours {
    /// `x[i] = x[i] * factor + i`.
    fn run(&self, x: &mut DeviceBuffer<f32>, factor: f32) -> Result<()> {
        let n = x.len();
        // SAFETY: these are the kernel's parameters, and it stays below `n`.
        unsafe { self.stream.launch(&self.kernel, LaunchConfig::for_elements(n), (x, factor, n)) }
    }

    /// # Safety
    /// `number` is DLPack's number for one of PyTorch's streams, which are never destroyed.
    unsafe fn adopt(&self, number: usize) -> Result<Stream> {
        // SAFETY: the caller's promise.
        unsafe { consumer_stream(self.stream.device(), Some(number as isize)) }
    }
}

fn call(work: impl FnOnce(&Ours) -> Result<usize>) -> usize {
    OURS.as_ref().map_err(Clone::clone).and_then(work).unwrap_or_else(|error| {
        LAST_ERROR.set(CString::new(error.to_string()).unwrap_or_default());
        0
    })
}

/// This thread's last failure, valid until its next.
#[unsafe(no_mangle)]
pub extern "C" fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|error| error.as_ptr())
}

/// Our stream, for `__dlpack__`.
#[unsafe(no_mangle)]
pub extern "C" fn our_stream() -> usize {
    call(|ours| Ok(ours.stream.as_raw() as usize))
}

/// Waits for our stream, and gives one more than the bytes in use in our pool.
#[unsafe(no_mangle)]
pub extern "C" fn settle() -> usize {
    call(|ours| {
        ours.stream.synchronize()?;
        Ok(ours.stream.device().pool().usage()?.used + 1)
    })
}

/// Runs our kernel on a tensor with a factor of 3, makes the stream `then` wait for it, and gives
/// the address that it wrote.
///
/// # Safety
/// As for [`Tensor::from_raw`] on our stream. `then` is one of PyTorch's streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn change(managed: *mut c_void, versioned: bool, then: usize) -> usize {
    call(|ours| {
        let import = if versioned { Tensor::from_raw } else { Tensor::from_raw_legacy };
        // SAFETY: the caller's promises.
        let (tensor, then) = unsafe { (import(&ours.stream, managed)?, ours.adopt(then)?) };
        let mut buffer = tensor.into_buffer(DataType::F32)?;
        ours.run(&mut buffer, 3.0)?;
        then.wait_for(&ours.stream.record()?)?;
        Ok(buffer.as_raw() as usize)
    })
}

/// A managed tensor that counts from `first`, and is ready on the stream `consumer`.
///
/// # Safety
/// `consumer` is one of PyTorch's streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn produce(
    rows: usize,
    columns: usize,
    first: usize,
    versioned: bool,
    consumer: usize,
) -> usize {
    call(|ours| {
        let mut buffer = ours.stream.alloc(rows * columns)?;
        ours.stream.fill(&mut buffer, 1.0)?;
        ours.run(&mut buffer, first as f32)?;
        let tensor = Tensor::new(buffer, DataType::F32, &[rows, columns])?;
        let export = if versioned { Tensor::into_raw } else { Tensor::into_raw_legacy };
        // SAFETY: the caller's promise.
        Ok(export(tensor, &unsafe { ours.adopt(consumer) }?)? as usize)
    })
}

/// Allocates, launches, polls a future, downloads and drops, on this thread and on a new one. Gives
/// the sum of what was downloaded.
#[unsafe(no_mangle)]
pub extern "C" fn serve() -> usize {
    let request = |ours: &Ours| {
        let (device, other) = (ours.stream.device(), Stream::new(ours.stream.device())?);
        let mut buffer = ours.stream.upload(&[1.0; 4])?;
        ours.run(&mut buffer, 2.0)?;
        let mut future = pin!(ours.stream.record()?.into_future());
        while future.as_mut().poll(&mut Context::from_waker(Waker::noop()))?.is_pending() {
            std::thread::sleep(Duration::from_millis(10));
        }
        other.copy(&mut ManagedBuffer::zeros(device, 4)?, &buffer)?;
        let sum: f32 = other.download(&buffer)?.iter().sum();
        device.pool().trim().map(|()| sum as usize)
    };
    call(|ours| {
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| request(ours)).join());
        Ok(elsewhere.expect("no panic")? + request(ours)?)
    })
}
