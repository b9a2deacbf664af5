//! Another library in the process, which captures in global mode as PyTorch does.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cuda_rt::Stream;
use cuda_sys::driver::{CUresult, CUstreamCaptureMode};

use super::Server;
use cuda_tests::raw;

/// Returns how many captures it made, or why one failed.
pub(super) fn capture_again_and_again(server: &Server) -> Result<usize, String> {
    let check = |code| {
        if code == CUresult::CUDA_SUCCESS {
            Ok(())
        } else {
            Err(format!("a foreign capture got {code:?}"))
        }
    };
    let stream = Stream::new(&server.device).map_err(|error| error.to_string())?;
    let mut captures = 0;
    while !server.is_stopping.load(SeqCst) {
        let capturing = server.foreign_capture.read().expect("no panic");
        let (mode, mut graph) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, null_mut());
        check(raw!(cuStreamBeginCapture_v2(stream.as_raw(), mode)))?;
        std::thread::sleep(Duration::from_millis(5));
        check(raw!(cuStreamEndCapture(stream.as_raw(), &mut graph)))?;
        check(raw!(cuGraphDestroy(graph)))?;
        drop(capturing);
        captures += 1;
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(captures)
}
