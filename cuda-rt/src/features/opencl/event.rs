//! An event of any OpenCL library.

use std::ffi::c_void;
use std::fmt;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cuda_sys::opencl::{self as cl, cl_command_queue, cl_event};

use super::{not_forked, opencl};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::process;
use crate::base::status::ExecutionStatus;
use crate::base::wait::{self, Completion, Watch};

/// An OpenCL event. Clones share it, and it can be awaited on any executor.
///
/// See the [module](super) for an example.
#[derive(Clone)]
#[doc(alias = "cl_event")]
pub struct Event {
    handle: Arc<Handle>,
}

/// When a command reached each state, on its device's clock. Only differences have a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Profile {
    /// When the host queued it.
    pub queued: Duration,
    /// When it was submitted to the device.
    pub submitted: Duration,
    /// When it started to run.
    pub started: Duration,
    /// When it ended.
    pub ended: Duration,
}

impl Event {
    /// Takes a reference of its own to a `cl_event`. The caller keeps, and still releases, theirs.
    ///
    /// This flushes the event's queue, since a command that was never flushed may never start.
    /// Flush any other queue that the command waits for yourself.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is null, and
    /// [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) with no OpenCL library.
    ///
    /// # Safety
    ///
    /// `event` must be null, which is an error, or a live event. If its command is unfinished, its
    /// queue must not have been released.
    #[doc(alias = "clRetainEvent")]
    pub unsafe fn from_raw(event: *mut c_void) -> Result<Self> {
        if event.is_null() {
            return Err(Error::invalid("Event::from_raw", "the cl_event is null"));
        }
        // SAFETY: the caller vouches for the event.
        unsafe { opencl!(clRetainEvent(event.cast())) }?;
        // SAFETY: `clRetainEvent` has just given us a reference.
        let event = unsafe { Self::owning(event.cast()) };
        if event.handle.outcome().is_none() {
            let mut queue: cl_command_queue = ptr::null_mut();
            // SAFETY: this property is a queue, which is null for a user event.
            unsafe { event.handle.info(cl::CL_EVENT_COMMAND_QUEUE, &mut queue) }?;
            if !queue.is_null() {
                // SAFETY: the command was unfinished, so the caller vouches for the queue.
                unsafe { opencl!(clFlush(queue)) }?;
            }
        }
        Ok(event)
    }

    /// # Safety
    ///
    /// The caller gives up one reference to the live `event`.
    pub(super) unsafe fn owning(event: cl_event) -> Self {
        process::watch_forks();
        Self { handle: Arc::new(Handle { raw: event }) }
    }

    /// The `cl_event`, for a wait list. It is valid while `self` lives; do not release it.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.raw.cast()
    }

    /// The state of the command now. An event that cannot be asked counts as `Error`.
    #[doc(alias = "clGetEventInfo")]
    pub fn status(&self) -> ExecutionStatus {
        self.handle.status().unwrap_or(ExecutionStatus::Error)
    }

    /// Whether the command has finished.
    ///
    /// # Errors
    /// Where the status is `Error`: [`Other`](crate::ErrorKind::Other), with the event's own
    /// [code](Error::code).
    pub fn is_complete(&self) -> Result<bool> {
        self.handle.is_complete()
    }

    /// Blocks until the command ends, and gives its failure if it has one. What it wrote is visible to
    /// the host afterwards, as it is after an `.await` or a true [`is_complete`](Self::is_complete).
    ///
    /// # Errors
    /// Those of [`is_complete`](Self::is_complete).
    #[doc(alias = "clWaitForEvents")]
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like [`wait`](Self::wait), with a time limit.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`, and those of
    /// [`is_complete`](Self::is_complete).
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        wait::block("opencl::Event::wait", &*self.handle, timeout)
    }

    /// The times of a completed command, from a queue with `CL_QUEUE_PROFILING_ENABLE`.
    ///
    /// # Errors
    /// [`Other`](crate::ErrorKind::Other), with OpenCL's [code](Error::code), for any other event.
    #[doc(alias = "clGetEventProfilingInfo")]
    pub fn profile(&self) -> Result<Profile> {
        let status = self.handle.status()?;
        let time = |name| {
            let mut nanoseconds = 0_u64;
            let size = size_of_val(&nanoseconds);
            let out = (&raw mut nanoseconds).cast();
            // SAFETY: the event is live, and `out` has `size` bytes.
            let outcome = unsafe {
                opencl!(clGetEventProfilingInfo(self.handle.raw, name, size, out, ptr::null_mut()))
            };
            outcome.map_err(|error| {
                error.with_detail(format_args!(
                    "this event is {status}, and only a complete command \
                     from a queue with CL_QUEUE_PROFILING_ENABLE has times"
                ))
            })?;
            Ok::<_, Error>(Duration::from_nanos(nanoseconds))
        };
        Ok(Profile {
            queued: time(cl::CL_PROFILING_COMMAND_QUEUED)?,
            submitted: time(cl::CL_PROFILING_COMMAND_SUBMIT)?,
            started: time(cl::CL_PROFILING_COMMAND_START)?,
            ended: time(cl::CL_PROFILING_COMMAND_END)?,
        })
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        Completion::new(self.handle)
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.clone().into_future()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.handle.raw).finish()
    }
}

static_assertions::assert_impl_all!(Event: Send, Sync);

/// One reference to an event.
struct Handle {
    raw: cl_event,
}

// SAFETY: OpenCL's event calls may be made from any thread.
unsafe impl Send for Handle {}
// SAFETY: they may also be made at the same time.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    ///
    /// `T` must be the type of the property `name`.
    unsafe fn info<T>(&self, name: cl::cl_event_info, value: &mut T) -> Result<()> {
        let out = ptr::from_mut(value).cast();
        // SAFETY: the event is live, and `out` has the size given.
        unsafe { opencl!(clGetEventInfo(self.raw, name, size_of::<T>(), out, ptr::null_mut())) }
    }

    /// A query of the status makes no memory visible, so a complete event is also waited for.
    fn is_complete(&self) -> Result<bool> {
        if self.status()? != ExecutionStatus::Complete {
            return Ok(false);
        }
        // SAFETY: the list holds one live event.
        unsafe { opencl!(clWaitForEvents(1, &self.raw)) }?;
        Ok(true)
    }

    /// A failed command is an `Err`, which keeps its code.
    fn status(&self) -> Result<ExecutionStatus> {
        not_forked("clGetEventInfo")?;
        let mut raw = 0_i32;
        // SAFETY: this property is a `cl_int`.
        unsafe { self.info(cl::CL_EVENT_COMMAND_EXECUTION_STATUS, &mut raw) }?;
        match ExecutionStatus::try_from(raw)? {
            ExecutionStatus::Error => {
                let error = Error::from_code("clGetEventInfo", ErrorCode::OpenCl(raw));
                Err(error.with_detail("the command, or one that it waited for, has failed"))
            }
            status => Ok(status),
        }
    }
}

impl Watch for Handle {
    fn outcome(&self) -> Option<Result<()>> {
        match self.is_complete() {
            Ok(true) => Some(Ok(())),
            Ok(false) => None,
            Err(error) => Some(Err(error)),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !process::forked() {
            // SAFETY: the handle owns this reference, and does not use it again.
            let _ = unsafe { opencl!(clReleaseEvent(self.raw)) };
        }
    }
}
