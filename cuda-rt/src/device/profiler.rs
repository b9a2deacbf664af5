//! Telling a profiler which part of a program to record.

use super::Device;
use crate::error::{Result, driver};

impl Device {
    /// Starts recording, in a profiler that waits for this: `nsys profile -c cudaProfilerApi`, or
    /// `ncu --profile-from-start off`. With no profiler it does nothing.
    ///
    /// # Errors
    /// If the device has faulted, or the profiler refuses.
    #[doc(alias = "cuProfilerStart", alias = "cudaProfilerStart")]
    pub fn start_profiler(&self) -> Result<()> {
        let _current = self.context().enter("Device::start_profiler")?;
        // SAFETY: it takes no argument.
        unsafe { driver!(cuProfilerStart()) }
    }

    /// Stops the recording. A profiler may wait here for the device's work.
    ///
    /// # Errors
    /// If the device has faulted, or the profiler refuses.
    #[doc(alias = "cuProfilerStop", alias = "cudaProfilerStop")]
    pub fn stop_profiler(&self) -> Result<()> {
        let _current = self.context().enter("Device::stop_profiler")?;
        // SAFETY: it takes no argument.
        unsafe { driver!(cuProfilerStop()) }
    }
}
