//! The kernels that fill views with random numbers.
//!
//! They compute the numbers of cuRAND's Philox generator, but keep no state on the device. cuRAND's own
//! kernels do, and cuRAND synchronises the device to set that state after each new seed or offset. cuRAND
//! also writes normal numbers only as whole, aligned pairs.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUdeviceptr, CUfunction};

use super::ptx::{self, Output};
use crate::base::error::{Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Resource, Use};
use crate::image::Image;
use crate::kernel::{Loaded, Module};
use crate::track::{Access, StreamGuard};

const THREADS_PER_BLOCK: u64 = 256;
const WORDS_PER_THREAD: u64 = 4;

/// A kernel's arguments.
pub(super) struct Fill {
    pub(super) out: CUdeviceptr,
    /// The size of the output, in 32-bit words.
    pub(super) words: u64,
    pub(super) seed: u64,
    /// The round in which the run starts.
    pub(super) first_round: u64,
    /// The words that the run has given so far.
    pub(super) first_word: u64,
    pub(super) mean: f64,
    pub(super) deviation: f64,
}

pub(super) struct Kernels {
    /// By [`Output::index`].
    functions: Vec<Raw<CUfunction>>,
    /// Keeps the module loaded until its last launch has ended.
    module: Arc<Resource>,
}

impl Kernels {
    pub(super) fn load(device: &Device, call: &'static str) -> Result<Self> {
        let loaded = Loaded::new(device, call, &Image::parse(ptx::source().as_bytes())?)?;
        let module = Module::from_loaded(device, loaded.clone());
        let mut functions = Vec::new();
        for output in Output::ALL {
            functions.push(Raw::new(module.kernel(&output.kernel_name())?.as_raw()));
        }
        Ok(Self { functions, module: Arc::new(Resource::owning(device, 0, loaded)) })
    }

    pub(super) fn used(&self) -> Use<'_> {
        Use::whole(&self.module, Access::Read)
    }

    /// # Safety
    /// The output is not empty. It and [`Self::used`] are ordered on the stream.
    pub(super) unsafe fn launch(
        &self,
        guard: &StreamGuard<'_>,
        output: Output,
        mut fill: Fill,
    ) -> Result<()> {
        let words_skipped = fill.first_word % WORDS_PER_THREAD;
        let blocks = (words_skipped + fill.words).div_ceil(WORDS_PER_THREAD * THREADS_PER_BLOCK);
        let mut arguments: [*mut c_void; 7] = [
            (&raw mut fill.out).cast(),
            (&raw mut fill.words).cast(),
            (&raw mut fill.seed).cast(),
            (&raw mut fill.first_round).cast(),
            (&raw mut fill.first_word).cast(),
            (&raw mut fill.mean).cast(),
            (&raw mut fill.deviation).cast(),
        ];
        // SAFETY: the caller's promise. The kernel takes these arguments, and stays within the output.
        unsafe {
            driver!(cuLaunchKernel(
                self.functions[output.index()].get(),
                // The driver refuses a grid for more than 8 TiB.
                blocks.try_into().unwrap_or(u32::MAX),
                1,
                1,
                THREADS_PER_BLOCK as u32,
                1,
                1,
                0,
                guard.raw(),
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}
