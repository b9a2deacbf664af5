//! What the cases that run on both drivers start with.

use std::time::Duration;

use cuda_rt::{Device, HostSignal, Result, Stream};
use cuda_sys::driver::CUresult;

use crate::sequence::Kernels;

/// Far longer than any work here takes, unless it is held.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// Long enough for another thread to have blocked, or for work to have run if it could.
pub const A_WHILE: Duration = Duration::from_millis(150);

/// The first device, two streams and the kernels, on either driver.
pub fn rig() -> Result<(Device, [Stream; 2], Kernels)> {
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
pub fn finish(stream: &Stream) -> Result<()> {
    stream.record()?.wait_timeout(PATIENCE)
}

/// Whether the stream still has work after [`A_WHILE`].
pub fn is_held(stream: &Stream) -> Result<bool> {
    std::thread::sleep(A_WHILE);
    Ok(!stream.is_idle()?)
}
