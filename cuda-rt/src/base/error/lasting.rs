//! Telling an error that has killed the context from one that concerns a single call.
//!
//! CUDA documents some codes as fatal, but others can last too, such as an ECC error, and each driver
//! adds more. So the context is asked.

use std::ptr::null_mut;

use cuda_sys::driver::{self as sys, CUevent_flags, CUresult};

use super::Result;
use crate::base::process::{self, guarded};
use crate::base::thread::RelaxedCaptureMode;

/// Whether the current context gives `code` for a call that cannot fail while the context lives.
pub(super) fn is_lasting(code: CUresult) -> bool {
    process::may_call() && guarded!(Driver, "cuEventQuery", probe()).is_ok_and(|got| got == code)
}

/// Queries an event that was never recorded, which neither blocks nor disturbs a capture.
fn probe() -> Result<CUresult> {
    let mut context = null_mut();
    // SAFETY: `context` is writable.
    let _ = unsafe { sys::cuCtxGetCurrent(&mut context) };
    if context.is_null() {
        return Ok(CUresult::CUDA_SUCCESS);
    }
    let _relaxed = RelaxedCaptureMode::enter();
    let mut event = null_mut();
    let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING;
    // SAFETY: `event` is writable.
    match unsafe { sys::cuEventCreate(&mut event, flags.0 as _) } {
        CUresult::CUDA_SUCCESS => {}
        // A healthy context may have no room for an event.
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(CUresult::CUDA_SUCCESS),
        code => return Ok(code),
    }
    // SAFETY: the event was created above, and is not used after this.
    unsafe {
        let code = sys::cuEventQuery(event);
        let _ = sys::cuEventDestroy_v2(event);
        Ok(code)
    }
}
