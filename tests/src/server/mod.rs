//! What a busy server relies on. The stand-in and GPU suites both run these same cases.

mod allocator;
mod bodies;
mod bystanders;
mod captures;
mod gates;
mod graph_memory;
mod growable;
mod host_memory;
mod neighbours;
#[cfg(target_os = "linux")]
mod processes;
mod scatter;
mod set_up;
mod stalls;
mod survivors;
mod tensors;
mod timelines;
mod unreplayed;

use std::time::Duration;

use cuda_rt::{Device, HostSignal, Result, Stream};
use cuda_sys::driver::CUresult;

#[cfg(target_os = "linux")]
pub use processes::connect;

use crate::Case;
use crate::sequence::Kernels;

/// Far longer than any work here takes, unless it is held.
const PATIENCE: Duration = Duration::from_secs(8);
/// Long enough for another thread to have blocked, or for work to have run if it could.
const A_WHILE: Duration = Duration::from_millis(150);

pub fn cases() -> Vec<Case> {
    let held = [bystanders::cases(), gates::cases(), stalls::cases(), timelines::cases()].concat();
    let held = held.into_iter().map(Case::unsanitized).collect();
    let others = [
        bodies::cases(),
        captures::cases(),
        neighbours::cases(),
        tensors::cases(),
        growable::cases(),
        host_memory::cases(),
        #[cfg(target_os = "linux")]
        processes::cases(),
        scatter::cases(),
        set_up::cases(),
        held,
    ]
    .concat();
    let others = others.into_iter().map(Case::cached).collect();
    [allocator::cases(), graph_memory::cases(), survivors::cases(), unreplayed::cases(), others]
        .concat()
}

/// The first device, two streams and the kernels, on either driver.
fn rig() -> Result<(Device, [Stream; 2], Kernels)> {
    let device = Device::new(0)?;
    let (streams, kernels) =
        ([Stream::new(&device)?, Stream::new(&device)?], Kernels::load(&device)?);
    // Other streams' kernels wait for a context's first one, so that must not be held.
    kernels.dawdle(&streams[0], 1)?;
    streams[0].synchronize()?;
    Ok((device, streams, kernels))
}

/// Stands for a long kernel: it holds a stream until it is dropped, and `cuda-rt` does not know.
#[derive(Debug)]
pub struct Busy(HostSignal<u32>);

/// Starts a [`Busy`].
pub fn busy(stream: &Stream) -> Result<Busy> {
    let word = HostSignal::new(stream.device(), 0)?;
    let code = stream.lend([], |raw, []| crate::raw::wait_value(raw, word.as_raw(), 1))?;
    assert_eq!(code, CUresult::CUDA_SUCCESS);
    Ok(Busy(word))
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.store(1);
        // Its word must not be reused before the stream has seen it.
        std::mem::forget(self.0.clone());
    }
}

/// Fails if the stream is held.
fn finish(stream: &Stream) -> Result<()> {
    stream.record()?.wait_timeout(PATIENCE)
}

fn is_held(stream: &Stream) -> Result<bool> {
    std::thread::sleep(A_WHILE);
    Ok(!stream.is_idle()?)
}
