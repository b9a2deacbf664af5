//! Noticing that another library is capturing a stream.
//!
//! Only the driver knows, so it is asked each time, but only of a stream that is *exposed*: one whose handle
//! another library has, or that has waited for an event of such a capture.

use std::ptr::{null, null_mut};

use cuda_sys::Library;
use cuda_sys::driver::{self as sys, CUgraph, CUresult, CUstreamCaptureStatus};

use super::StreamGuard;
use crate::base::error::{Error, Result, driver};
use crate::base::time::PATIENCE;
use crate::track::Queue;

/// One capture by another library. The driver never uses its number again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ForeignCapture(u64);

/// What the driver says of a capture that is under way.
struct CaptureInfo {
    capture: ForeignCapture,
    graph: CUgraph,
}

impl Queue {
    /// A guard if another library is capturing the stream, and this thread can reach it.
    pub(in crate::track) fn lock_if_captured_by_others(&self) -> Option<StreamGuard<'_>> {
        if !self.timeline().is_exposed() || self.thread.is_another() {
            return None;
        }
        let _current = self.context().enter("drop").ok()?;
        if !self.is_captured_in_driver() {
            return None;
        }
        // No call blocks on a stream that is captured, so whoever has the guard soon lets go.
        let guard = self.try_lock("drop", PATIENCE).ok()??;
        (!guard.is_captured()).then_some(guard)
    }

    /// A guard for adding to `capture`, unless that has ended or this thread cannot reach the stream.
    pub(crate) fn try_lock_in(&self, capture: ForeignCapture) -> Option<StreamGuard<'_>> {
        let guard = self.lock_if_captured_by_others()?;
        (guard.foreign_capture("drop").ok()? == Some(capture)).then_some(guard)
    }

    /// The legacy stream counts as captured while any blocking stream is. The context is current.
    fn is_captured_in_driver(&self) -> bool {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and `status` is writable.
        let code = unsafe { sys::cuStreamIsCapturing(self.raw(), &mut status) };
        code == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
            || status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }
}

impl StreamGuard<'_> {
    /// Whether another library is capturing the stream. An event, a query or a free of ours would
    /// end up in that capture, or break it.
    #[inline]
    pub(crate) fn is_captured_by_others(&self) -> bool {
        self.timeline().is_exposed() && !self.is_captured() && self.queue.is_captured_in_driver()
    }

    pub(crate) fn refuse_foreign_capture(&self, call: &'static str) -> Result<()> {
        if self.is_captured_by_others() {
            let why =
                "another library is capturing a stream that this needs; call it after that capture";
            return Err(Error::capture(call, why));
        }
        Ok(())
    }

    /// Called after a wait for another library's event, which takes the stream into the event's capture.
    pub(crate) fn note_if_taken_into_capture(&self) {
        if !self.is_captured() && self.queue.is_captured_in_driver() {
            self.timeline().expose();
        }
    }

    /// The capture by another library that the stream's work goes into. It fails if the stream can take
    /// no work: the capture is broken, or is another stream's and holds up the legacy stream.
    pub(crate) fn foreign_capture(&self, call: &'static str) -> Result<Option<ForeignCapture>> {
        Ok(self.capture_info(call)?.map(|info| info.capture))
    }

    /// The graph of [`Self::foreign_capture`].
    pub(in crate::track) fn foreign_graph(&self, call: &'static str) -> Result<Option<CUgraph>> {
        Ok(self.capture_info(call)?.map(|info| info.graph))
    }

    fn capture_info(&self, call: &'static str) -> Result<Option<CaptureInfo>> {
        if !self.is_captured_by_others() {
            return Ok(None);
        }
        let stream = self.raw();
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut id = 0;
        let mut graph = null_mut();
        // SAFETY: every output is writable, or null and optional. The older call refuses edges with data.
        unsafe {
            if Library::Driver.check("cuStreamGetCaptureInfo_v3").is_ok() {
                driver!(cuStreamGetCaptureInfo_v3(
                    stream,
                    &mut status,
                    &mut id,
                    &mut graph,
                    &mut null(),
                    &mut null(),
                    &mut 0
                ))
            } else {
                driver!(cuStreamGetCaptureInfo_v2(
                    stream,
                    &mut status,
                    &mut id,
                    &mut graph,
                    null_mut(),
                    null_mut()
                ))
            }
        }?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Err(Error::capture(call, "another library's capture of the stream has failed"));
        }
        Ok(Some(CaptureInfo { capture: ForeignCapture(id), graph }))
    }
}
