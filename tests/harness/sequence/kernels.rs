//! Safe launches of the kernels in `kernels.cu`.

use std::sync::Arc;

use cuda_rt::texture::Texture;
use cuda_rt::{
    Device, Kernel, LaunchConfig, Module, Result, Stream, TypedKernel, View, ViewMut, nvrtc,
};

/// The signature of the kernel `mix`.
pub type Mix = fn(*mut u32, *const u32, *const u32, u32, u32);

/// The kernels of `kernels.cu`, loaded on one device.
#[derive(Clone, Debug)]
pub struct Kernels {
    pub module: Module,
    image: Arc<[u8]>,
    mix: TypedKernel<Mix>,
    stir: Kernel,
    add: Kernel,
    fetch: Kernel,
    dawdle: Kernel,
    crash: Kernel,
}

impl Kernels {
    /// Compiles them for a real device.
    pub fn compile(device: &Device) -> Result<Self> {
        let compiled = nvrtc::Program::new(include_str!("../kernels.cu")).compile(device)?;
        Self::new(device, compiled.as_ref().into())
    }

    /// Takes those that the stand-in driver has built in.
    pub fn built_in(device: &Device) -> Result<Self> {
        Self::new(device, b".version 8.0\n.target sm_90\n"[..].into())
    }

    /// Whichever of those two the driver in use needs.
    pub fn load(device: &Device) -> Result<Self> {
        if crate::is_on_stand_in() { Self::built_in(device) } else { Self::compile(device) }
    }

    /// The same kernels in a module of their own.
    pub fn reload(&self) -> Result<Self> {
        Self::new(self.module.device(), self.image.clone())
    }

    fn new(device: &Device, image: Arc<[u8]>) -> Result<Self> {
        let module = Module::load(device, &image)?;
        Ok(Self {
            mix: module.typed_kernel("mix")?,
            stir: module.kernel("stir")?,
            add: module.kernel("add")?,
            fetch: module.kernel("fetch")?,
            dawdle: module.kernel("dawdle")?,
            crash: module.kernel("crash")?,
            module,
            image,
        })
    }

    /// `out[i] = a[i] * 3 + b[i] + salt`
    pub fn mix(
        &self,
        stream: &Stream,
        out: ViewMut<u32>,
        [a, b]: [View<u32>; 2],
        salt: u32,
    ) -> Result<()> {
        let n = out.len().min(a.len()).min(b.len());
        // SAFETY: the kernel stays below `n`, and writes only `out`.
        unsafe {
            self.mix.launch(stream, LaunchConfig::for_elements(n), (out, a, b, salt, n as u32))
        }
    }

    /// `data[i] = data[i] * 5 + salt`
    pub fn stir(&self, stream: &Stream, data: ViewMut<u32>, salt: u32) -> Result<()> {
        let n = data.len();
        // SAFETY: the kernel stays below `n`.
        unsafe { stream.launch(&self.stir, LaunchConfig::for_elements(n), (data, salt, n as u32)) }
    }

    /// `data[i] += amount`, slowly and not atomically.
    pub fn add(&self, stream: &Stream, data: ViewMut<u32>, amount: u32) -> Result<()> {
        let n = data.len();
        // SAFETY: the kernel stays below `n`.
        unsafe { stream.launch(&self.add, LaunchConfig::for_elements(n), (data, amount, n as u32)) }
    }

    /// Copies the first row of a 2D texture of `u32`.
    pub fn fetch(&self, stream: &Stream, out: ViewMut<u32>, row: &Texture) -> Result<()> {
        let n = out.len();
        // SAFETY: the kernel stays below `n`, and a texture clamps its coordinates.
        unsafe { stream.launch(&self.fetch, LaunchConfig::for_elements(n), (out, row, n as u32)) }
    }

    /// Keeps the stream busy for some clock cycles.
    pub fn dawdle(&self, stream: &Stream, cycles: u32) -> Result<()> {
        // SAFETY: the kernel touches no memory.
        unsafe { stream.launch(&self.dawdle, LaunchConfig::new(1, 1), (cycles,)) }
    }

    /// Kills the context with an illegal address.
    pub fn crash(&self, stream: &Stream) -> Result<()> {
        // SAFETY: nothing is mapped at the one address that the kernel writes.
        unsafe { stream.launch(&self.crash, LaunchConfig::new(1, 1), ()) }
    }
}
