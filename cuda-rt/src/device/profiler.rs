//! Telling a profiler which part of a program to record.

use super::Device;
use crate::base::error::{Result, driver};

impl Device {
    /// Starts recording, in a profiler that waits for this: `nsys profile -c cudaProfilerApi`, or
    /// `ncu --profile-from-start off`. With no profiler it does nothing.
    ///
    /// # Errors
    /// Only those of [any call](crate::Error#errors-of-any-call).
    #[doc(alias = "cuProfilerStart", alias = "cudaProfilerStart")]
    pub fn start_profiler(&self) -> Result<()> {
        let _current = self.context().enter("Device::start_profiler")?;
        // SAFETY: it takes no argument.
        unsafe { driver!(cuProfilerStart()) }
    }

    /// Stops the recording. A profiler may wait here for the device's work.
    ///
    /// # Errors
    /// Only those of [any call](crate::Error#errors-of-any-call).
    #[doc(alias = "cuProfilerStop", alias = "cudaProfilerStop")]
    pub fn stop_profiler(&self) -> Result<()> {
        let _current = self.context().enter("Device::stop_profiler")?;
        // SAFETY: it takes no argument.
        unsafe { driver!(cuProfilerStop()) }
    }
}
