//! The set-up, kernels and data that the GPU cases share.

use std::fmt::Debug;
use std::time::Duration;

use cuda_rt::nvrtc::Program;
use cuda_rt::{
    Device, DeviceAttribute, Error, ErrorKind, HostSignal, Kernel, LaunchConfig, Module, Result,
    Stream, ViewMut,
};

const KERNELS: &str = concat!(
    include_str!("../kernels.cu"),
    r#"
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void spin(unsigned long long nanoseconds) {
    for (auto start = now(); now() - start < nanoseconds;) {}
}

// Runs until the host sets the word, or for five seconds.
extern "C" __global__ void latch(volatile unsigned *word) {
    for (auto start = now(); *word == 0;)
        if (now() - start > 5000000000ull) *word = 2;
}"#
);

/// Long enough that the host gets far ahead of a stream, even on a busy machine.
pub const SLOW: Duration = Duration::from_millis(300);
/// How long work that is free to run may take on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// How long work is watched, to see that it is held.
pub const A_WHILE: Duration = Duration::from_millis(30);

/// The first device, a stream, and the kernels of `harness/kernels.cu`.
pub struct Gpu {
    pub device: Device,
    pub stream: Stream,
    pub module: Module,
    spin: Kernel,
    latch: Kernel,
    stir: Kernel,
    crash: Kernel,
}

impl Gpu {
    pub fn new() -> Result<Self> {
        let device = Device::new(0)?;
        cuda_tests::rig::grow_driver_tables(&device)?;
        let module = load(&device, KERNELS)?;
        Ok(Self {
            stream: Stream::new(&device)?,
            spin: module.kernel("spin")?,
            latch: module.kernel("latch")?,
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

    /// Queues a kernel that runs until the result is released or dropped. Unlike a gate, it is
    /// ordinary work to `cuda-rt`. A case that uses one is `unsanitized`.
    pub fn latch(&self, stream: &Stream) -> Result<Latch> {
        let word = HostSignal::new(&self.device, 0)?;
        // SAFETY: the kernel takes a pointer to one 32-bit word.
        unsafe { stream.launch(&self.latch, LaunchConfig::new(1, 1), (&word,)) }?;
        Ok(Latch(word))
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

/// A running kernel, from [`Gpu::latch`].
pub struct Latch(HostSignal<u32>);

impl Latch {
    /// Ends the kernel, and checks that the host has not waited for it meanwhile.
    #[track_caller]
    pub fn release(self) {
        assert_eq!(self.0.load(), 0, "something waited for a busy stream");
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        self.0.store(1);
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

/// Bytes that depend only on `seed`, with no period that could hide a misplaced piece.
pub fn random(len: usize, seed: u64) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut words = vec![0u64; len.div_ceil(8)];
    for word in &mut words {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        *word = state;
    }
    bytemuck::cast_slice(&words)[..len].to_vec()
}

/// Like `assert_eq!`, but prints only the first difference.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(got: &[T], expected: &[T], what: impl Debug) {
    assert_eq!(got.len(), expected.len(), "the length of {what:?}");
    if got != expected {
        let first = got.iter().zip(expected).enumerate().find(|(_, (a, b))| a != b);
        panic!("{what:?} differs: (index, (got, expected)) is {first:?}");
    }
}

/// For [`cuda_tests::Case::needs_hardware`]. It opens no context.
pub fn hopper_or_later() -> Result<(), String> {
    let major = DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    let major: i32 = cuda_tests::raw_new!(cuDeviceGetAttribute(major, 0));
    if major >= 9 { Ok(()) } else { Err("needs compute capability 9.0".into()) }
}
