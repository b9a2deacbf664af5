//! What the cases that run on both drivers start with.

use std::time::Duration;

use cuda_rt::{Device, DeviceBuffer, ErrorCode, HostSignal, Result, Stream};
use cuda_sys::driver::{CUresult, CUstream};

use crate::Case;
use crate::sequence::Kernels;

/// Far longer than any work here takes, unless it is held.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// Long enough for another thread to have blocked, or for work to have run if it could.
pub const A_WHILE: Duration = Duration::from_millis(150);
/// How long `cuda-rt` waits for a gate before it leaves the waiting to the driver, as docs/blocking.md says.
pub const GATE_PATIENCE: Duration = Duration::from_secs(2);
/// How many operations may stand behind a thread's own gate, as `Gate` documents.
pub const ROOM: usize = 128;

/// The first device, two streams and the kernels, on either driver.
pub fn rig() -> Result<(Device, [Stream; 2], Kernels)> {
    let device = Device::new(0)?;
    grow_driver_tables(&device)?;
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

/// Allocates buffers until the driver refuses a single page.
///
/// That refusal is the only sure sign of a full device. CUDA may report memory as free that it cannot
/// allocate, and `cuMemAlloc` can find more by shrinking the driver's own tables.
pub fn fill_the_device(stream: &Stream) -> Result<Vec<DeviceBuffer<u8>>> {
    const PAGE: usize = 2 << 20;
    let mut buffers = Vec::new();
    for bytes in [stream.device().memory()?.total / 16, 16 * PAGE] {
        buffers.extend(std::iter::from_fn(|| stream.alloc(bytes).ok()));
    }
    let refusal = loop {
        match stream.alloc(PAGE) {
            Ok(buffer) => buffers.push(buffer),
            Err(error) => break error,
        }
    };
    let out_of_memory = ErrorCode::Driver(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(refusal.code(), Some(out_of_memory), "{refusal}");
    Ok(buffers)
}

/// Makes the stand-in wait for the device each time that a stream or a graph is made, as a real
/// driver may at any time.
pub fn creations_wait(case: Case) -> Case {
    case.env("STANDIN_CREATIONS_WAIT", "1")
}

/// Lets a case make some streams and graphs beside held work that `cuda-rt` cannot refuse to wait for.
///
/// A real driver waits for the device when it has to grow its table of those. It keeps the room of
/// destroyed ones, so this makes it grow now, while nothing is held.
pub fn grow_driver_tables(device: &Device) -> Result<()> {
    if crate::is_on_stand_in() {
        return Ok(());
    }
    device.with_context(|| {
        let streams: [CUstream; 96] = std::array::from_fn(|_| crate::raw_new!(cuStreamCreate(1)));
        for stream in streams {
            crate::raw_ok!(cuStreamDestroy_v2(stream));
        }
    })
}
