//! Compiles `kernels.cu` for a model's sizes.

use cuda_rt::half::bf16;
use cuda_rt::nvrtc::Program;
use cuda_rt::{Device, Module, Result, TypedKernel};

use crate::config::Config;

pub const THREADS: usize = 256;
/// The tokens in one page of the cache.
pub const PAGE: usize = 16;

/// Its id, its position, and where its sequence's pages start in the page table.
pub type Token = [u32; 3];

type Embed = fn(*mut f32, *const bf16, *const Token);
type Norm = fn(*mut bf16, *const f32, *const u32, *const bf16, f32);
type Rotate = fn(*mut f32, *mut bf16, *const Token, *const u32, *const f32, usize);
type Attend = fn(*mut bf16, *const f32, *const bf16, *const Token, *const u32, usize);

pub struct Kernels {
    pub embed: TypedKernel<Embed>,
    pub rms_norm: TypedKernel<Norm>,
    pub rotate: TypedKernel<Rotate>,
    pub attend: TypedKernel<Attend>,
    pub swiglu: TypedKernel<fn(*mut bf16, *const f32)>,
    pub argmax: TypedKernel<fn(*mut u32, *const f32)>,
}

impl Kernels {
    pub fn load(device: &Device, config: &Config) -> Result<Self> {
        let mut program = Program::new(include_str!("kernels.cu")).cached();
        for (name, value) in [
            ("THREADS", THREADS),
            ("PAGE", PAGE),
            ("VOCABULARY", config.vocabulary),
            ("HIDDEN", config.hidden),
            ("INTERMEDIATE", config.intermediate),
            ("LAYERS", config.layers),
            ("HEADS", config.heads),
            ("KV_HEADS", config.kv_heads),
            ("HEAD_SIZE", config.head_size),
        ] {
            program = program.option(format!("-D{name}={value}"));
        }
        let module = Module::load(device, &program.compile(device)?)?;
        Ok(Self {
            embed: module.typed_kernel("embed")?,
            rms_norm: module.typed_kernel("rms_norm")?,
            rotate: module.typed_kernel("rotate")?,
            attend: module.typed_kernel("attend")?,
            swiglu: module.typed_kernel("swiglu")?,
            argmax: module.typed_kernel("argmax")?,
        })
    }
}
