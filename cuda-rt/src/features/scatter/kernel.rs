//! The kernel that copies a table of tiles, as PTX that the driver compiles.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUdeviceptr, CUfunction};

use super::CALL;
use super::plan::{Plan, WIDEST};
use crate::base::error::{Result, driver};
use crate::base::process::Raw;
use crate::device::{Device, Local};
use crate::image::Image;
use crate::kernel::{Loaded, Module};
use crate::track::StreamGuard;

const WARP: u64 = 32;
const MOST_THREADS: u64 = 256;
/// So many threads keep the bus busy. More would only keep other kernels off the device.
const THREADS_FOR_THE_BUS: u32 = 64 * MOST_THREADS as u32;

/// Each block takes every `gridDim.x`th tile, and copies it in the widest words that fit.
fn source() -> String {
    let words = [(16, "v2.u64", "{%a, %b}"), (4, "u32", "%c"), (2, "u16", "%c"), (1, "u8", "%c")];
    let loops = words.map(|(width, kind, word)| {
        format!(
            "
    and.b64 %a, %bits, {width} - 1;
    setp.ne.u64 %no, %a, 0;
    @%no bra NARROWER_THAN_{width};
    mul.wide.u32 %at, %thread, {width};
    mul.wide.u32 %step, %threads, {width};
WORD_OF_{width}:
    setp.ge.u64 %no, %at, %bytes;
    @%no bra NEXT_TILE;
    add.u64 %place, %from, %at;
    ld.global.{kind} {word}, [%place];
    add.u64 %place, %to, %at;
    st.global.{kind} [%place], {word};
    add.u64 %at, %at, %step;
    bra WORD_OF_{width};
NARROWER_THAN_{width}:"
        )
    });
    let loops = loops.concat();
    format!(
        "
.version 7.0
.target sm_50
.address_size 64
.visible .entry cuda_rt_copy_tiles(.param .u64 table, .param .u32 count)
{{
    .reg .pred %no;
    .reg .u32 %count, %tile, %blocks, %thread, %threads, %c;
    .reg .b64 %table, %place, %to, %from, %bytes, %bits, %at, %step, %a, %b;
    ld.param.u64 %table, [table];
    ld.param.u32 %count, [count];
    mov.u32 %tile, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
TILE:
    mad.wide.u32 %place, %tile, 24, %table;
    ld.global.u64 %to, [%place];
    ld.global.u64 %from, [%place + 8];
    ld.global.u64 %bytes, [%place + 16];
    or.b64 %bits, %to, %from;
    or.b64 %bits, %bits, %bytes;{loops}
NEXT_TILE:
    add.u32 %tile, %tile, %blocks;
    setp.ge.u32 %no, %tile, %count;
    @!%no bra TILE;
    ret;
}}
"
    )
}

/// The kernel of [`source`], loaded on one device until it is closed. Unloading waits for its last launch.
pub(crate) struct TileCopier {
    function: Raw<CUfunction>,
    _module: Arc<Loaded>,
}

impl Local for TileCopier {
    fn new(device: &Device) -> Result<Self> {
        let module = Loaded::new(device, CALL, &Image::parse(source().as_bytes())?)?;
        let kernel = Module::from_loaded(device, module.clone()).kernel("cuda_rt_copy_tiles")?;
        Ok(Self { function: Raw::new(kernel.as_raw()), _module: module })
    }
}

impl TileCopier {
    /// # Safety
    /// `table` holds the plan's tiles, of which there are some. The stream may make those copies.
    pub(super) unsafe fn launch(
        &self,
        guard: &StreamGuard<'_>,
        mut table: CUdeviceptr,
        plan: &Plan,
        crosses_bus: bool,
    ) -> Result<()> {
        let mut count = plan.tiles.len() as u32;
        let words_in_a_tile = plan.total_bytes / u64::from(count) / WIDEST;
        let threads = words_in_a_tile.next_power_of_two().clamp(WARP, MOST_THREADS) as u32;
        let blocks = if crosses_bus { count.min(THREADS_FOR_THE_BUS / threads) } else { count };
        let mut arguments = [(&raw mut table).cast(), (&raw mut count).cast()];
        // SAFETY: the caller's promise, and each block has a first tile.
        unsafe {
            driver!(cuLaunchKernel(
                self.function.get(),
                blocks,
                1,
                1,
                threads,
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
