//! The set-up, kernels and data that the GPU cases share.

use std::time::Duration;

use cuda_rt::nvrtc::Program;
use cuda_rt::{Device, Error, ErrorKind, Kernel, LaunchConfig, Module, Result, Stream, ViewMut};

const KERNELS: &str = concat!(
    include_str!("../src/kernels.cu"),
    r#"
extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}"#
);

/// Long enough that the host gets far ahead of a stream, even on a busy machine.
pub const SLOW: Duration = Duration::from_millis(300);

/// The first device, a stream, and the kernels of `src/kernels.cu`.
pub struct Gpu {
    pub device: Device,
    pub stream: Stream,
    pub module: Module,
    spin: Kernel,
    stir: Kernel,
    crash: Kernel,
}

impl Gpu {
    pub fn new() -> Result<Self> {
        let device = Device::new(0)?;
        let module = load(&device, KERNELS)?;
        Ok(Self {
            stream: Stream::new(&device)?,
            spin: module.kernel("spin")?,
            stir: module.kernel("stir")?,
            crash: module.kernel("crash")?,
            module,
            device,
        })
    }

    /// Another stream.
    pub fn new_stream(&self) -> Result<Stream> {
        Stream::new(&self.device)
    }

    /// Compiles `source`, and gives its kernel `name`.
    pub fn kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        load(&self.device, source)?.kernel(name)
    }

    /// Queues a kernel of one thread that keeps `stream` busy for `time`.
    pub fn spin(&self, stream: &Stream, time: Duration) -> Result<()> {
        // SAFETY: the kernel takes a 64-bit count, and touches no memory.
        unsafe { stream.launch(&self.spin, LaunchConfig::new(1, 1), (time.as_nanos() as u64,)) }
    }

    /// Queues a kernel that replaces each element with [`stirred`]`(element, salt)`.
    pub fn stir(&self, stream: &Stream, data: ViewMut<'_, u32>, salt: u32) -> Result<()> {
        let len = data.len();
        // SAFETY: the arguments have the kernel's types, and it stays below `len`.
        unsafe {
            stream.launch(&self.stir, LaunchConfig::for_elements(len), (data, salt, len as u32))
        }
    }

    /// Queues a kernel that kills the context with code 700.
    pub fn fault(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the kernel writes only to an unmapped address, which the device traps.
        unsafe { stream.launch(&self.crash, LaunchConfig::new(1, 1), ()) }
    }
}

/// Compiles and loads `source`.
pub fn load(device: &Device, source: &str) -> Result<Module> {
    Module::load(device, Program::new(source).compile(device)?)
}

/// What [`Gpu::stir`] makes of an element. The order of two stirs matters.
pub fn stirred(element: u32, salt: u32) -> u32 {
    element.wrapping_mul(5).wrapping_add(salt)
}

/// The error of a call that must fail with `kind`, and mention each of `words`.
#[track_caller]
pub fn refused<T>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("succeeded, but should fail with {kind:?}") };
    let error = error.into();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}
