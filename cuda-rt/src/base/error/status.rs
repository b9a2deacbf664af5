//! The status of a raw call, as this crate's error.

use std::error::Error as _;

use cuda_sys::driver::CUresult;
use cuda_sys::nvrtc::nvrtcResult;
use cuda_sys::runtime::cudaError_t;
use cuda_sys::{Library, StatusError};

use super::{Error, ErrorCode, ErrorKind};

/// Lets `?` follow the `result()` of any status. A status does not know which function returned it,
/// so [`Error::call`] is `"raw call"`.
///
/// ```no_run
/// fn start_profiling() -> cuda_rt::Result<()> {
///     // SAFETY: the call takes no arguments.
///     unsafe { cuda_rt::sys::driver::cuProfilerStart() }.result()?;
///     Ok(())
/// }
/// ```
impl From<StatusError> for Error {
    #[cold]
    fn from(status: StatusError) -> Self {
        let code = match status.library() {
            Library::Driver => ErrorCode::Driver(CUresult(status.value() as _)),
            Library::Runtime => ErrorCode::Runtime(cudaError_t(status.value() as _)),
            Library::Nvrtc => ErrorCode::Nvrtc(nvrtcResult(status.value() as _)),
            _ => ErrorCode::Library(status),
        };
        let error = Self::from_code("raw call", code);
        match status.source() {
            Some(why) => error.with_kind(ErrorKind::LibraryNotFound).with_detail(why),
            None => error,
        }
    }
}
