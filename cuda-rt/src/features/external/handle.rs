//! The operating system's handles, and who closes them.
//!
//! The driver takes a file descriptor over if the import succeeds. After a failure CUDA does not say who
//! has it, and drivers close it for some errors. It never takes a Windows handle over.

#[cfg(unix)]
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
#[cfg(windows)]
use std::os::windows::io::{AsRawHandle, OwnedHandle, RawHandle};

use cuda_sys::driver::{
    CUDA_EXTERNAL_MEMORY_DEDICATED, CUDA_EXTERNAL_MEMORY_HANDLE_DESC,
    CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC, CUexternalMemoryHandleType as MemoryType,
    CUexternalSemaphoreHandleType as SemaphoreType,
};

use crate::base::error::Result;
#[cfg(unix)]
use crate::base::error::{Error, ErrorKind};

/// A handle of memory that another API has exported. An import uses it up, even one that fails.
///
/// On Windows the variants are `OpaqueWin32`, `D3D12Heap`, `D3D12Resource` and `D3D11Resource`, each
/// with an `OwnedHandle`, and `OpaqueWin32Kmt` and `D3D11ResourceKmt`, with a `RawHandle`.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "CUexternalMemoryHandleType")]
pub enum MemoryHandle {
    /// From `vkGetMemoryFdKHR`, for the handle type `OPAQUE_FD`.
    #[cfg(unix)]
    OpaqueFd(OwnedFd),
    /// From `vkGetMemoryWin32HandleKHR`, for the handle type `OPAQUE_WIN32`.
    #[cfg(windows)]
    OpaqueWin32(OwnedHandle),
    /// The same for `OPAQUE_WIN32_KMT`. Such a handle is never closed, and keeps nothing alive.
    #[cfg(windows)]
    OpaqueWin32Kmt(RawHandle),
    /// From `ID3D12Device::CreateSharedHandle`, for a heap.
    #[cfg(windows)]
    D3D12Heap(OwnedHandle),
    /// From `ID3D12Device::CreateSharedHandle`, for a committed resource.
    #[cfg(windows)]
    D3D12Resource(OwnedHandle),
    /// From `IDXGIResource1::CreateSharedHandle`.
    #[cfg(windows)]
    D3D11Resource(OwnedHandle),
    /// From `IDXGIResource::GetSharedHandle`. Such a handle is never closed, and keeps nothing alive.
    #[cfg(windows)]
    D3D11ResourceKmt(RawHandle),
}

impl MemoryHandle {
    /// Calls `import` with the driver's description of the memory.
    #[cfg_attr(windows, allow(unused_variables))]
    pub(super) fn hand_over(
        self,
        call: &'static str,
        bytes: usize,
        is_dedicated: bool,
        import: impl FnOnce(&CUDA_EXTERNAL_MEMORY_HANDLE_DESC) -> Result<()>,
    ) -> Result<()> {
        let description = self.describe(bytes, is_dedicated);
        match self {
            #[cfg(unix)]
            Self::OpaqueFd(fd) => hand_over_fd(call, fd, || import(&description)),
            #[cfg(windows)]
            _ => import(&description),
        }
    }

    /// It is valid while the handle is open.
    fn describe(&self, bytes: usize, is_dedicated: bool) -> CUDA_EXTERNAL_MEMORY_HANDLE_DESC {
        let mut raw = CUDA_EXTERNAL_MEMORY_HANDLE_DESC { size: bytes as _, ..Default::default() };
        if is_dedicated {
            raw.flags = CUDA_EXTERNAL_MEMORY_DEDICATED;
        }
        // The driver requires the flag `DEDICATED` for each of Direct3D's resources.
        match self {
            #[cfg(unix)]
            Self::OpaqueFd(fd) => {
                raw.type_ = MemoryType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD;
                raw.handle.fd = fd.as_raw_fd();
            }
            #[cfg(windows)]
            Self::OpaqueWin32(handle) => {
                raw.type_ = MemoryType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_WIN32;
                raw.handle.win32.handle = handle.as_raw_handle();
            }
            #[cfg(windows)]
            Self::OpaqueWin32Kmt(handle) => {
                raw.type_ = MemoryType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_WIN32_KMT;
                raw.handle.win32.handle = *handle;
            }
            #[cfg(windows)]
            Self::D3D12Heap(handle) => {
                raw.type_ = MemoryType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_D3D12_HEAP;
                raw.handle.win32.handle = handle.as_raw_handle();
            }
            #[cfg(windows)]
            Self::D3D12Resource(handle) => {
                raw.type_ = MemoryType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_D3D12_RESOURCE;
                raw.handle.win32.handle = handle.as_raw_handle();
                raw.flags = CUDA_EXTERNAL_MEMORY_DEDICATED;
            }
            #[cfg(windows)]
            Self::D3D11Resource(handle) => {
                raw.type_ = MemoryType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_D3D11_RESOURCE;
                raw.handle.win32.handle = handle.as_raw_handle();
                raw.flags = CUDA_EXTERNAL_MEMORY_DEDICATED;
            }
            #[cfg(windows)]
            Self::D3D11ResourceKmt(handle) => {
                raw.type_ = MemoryType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_D3D11_RESOURCE_KMT;
                raw.handle.win32.handle = *handle;
                raw.flags = CUDA_EXTERNAL_MEMORY_DEDICATED;
            }
        }
        raw
    }
}

/// A handle of a semaphore that another API has exported. An import uses it up, even one that fails.
///
/// On Windows the variants are `BinaryWin32`, `TimelineWin32`, `D3D12Fence` and `D3D11Fence`, each with
/// an `OwnedHandle`, and `BinaryWin32Kmt`, with a `RawHandle`.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "CUexternalSemaphoreHandleType")]
pub enum SemaphoreHandle {
    /// From `vkGetSemaphoreFdKHR`, for a binary semaphore and the handle type `OPAQUE_FD`.
    #[cfg(unix)]
    BinaryFd(OwnedFd),
    /// The same for a timeline semaphore.
    #[cfg(unix)]
    TimelineFd(OwnedFd),
    /// From `vkGetSemaphoreWin32HandleKHR`, for a binary semaphore and the handle type `OPAQUE_WIN32`.
    #[cfg(windows)]
    BinaryWin32(OwnedHandle),
    /// The same for `OPAQUE_WIN32_KMT`. Such a handle is never closed, and keeps nothing alive.
    #[cfg(windows)]
    BinaryWin32Kmt(RawHandle),
    /// From `vkGetSemaphoreWin32HandleKHR`, for a timeline semaphore and the handle type `OPAQUE_WIN32`.
    #[cfg(windows)]
    TimelineWin32(OwnedHandle),
    /// From `ID3D12Device::CreateSharedHandle`, for a fence. It works as a timeline semaphore.
    #[cfg(windows)]
    D3D12Fence(OwnedHandle),
    /// From `ID3D11Fence::CreateSharedHandle`. It works as a timeline semaphore.
    #[cfg(windows)]
    D3D11Fence(OwnedHandle),
}

impl SemaphoreHandle {
    pub(super) fn is_binary(&self) -> bool {
        #[cfg(unix)]
        return matches!(self, Self::BinaryFd(_));
        #[cfg(windows)]
        return matches!(self, Self::BinaryWin32(_) | Self::BinaryWin32Kmt(_));
    }

    /// Calls `import` with the driver's description of the semaphore.
    #[cfg_attr(windows, allow(unused_variables))]
    pub(super) fn hand_over(
        self,
        call: &'static str,
        import: impl FnOnce(&CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC) -> Result<()>,
    ) -> Result<()> {
        let description = self.describe();
        match self {
            #[cfg(unix)]
            Self::BinaryFd(fd) | Self::TimelineFd(fd) => {
                hand_over_fd(call, fd, || import(&description))
            }
            #[cfg(windows)]
            _ => import(&description),
        }
    }

    /// It is valid while the handle is open.
    fn describe(&self) -> CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC {
        let mut raw = CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC::default();
        match self {
            #[cfg(unix)]
            Self::BinaryFd(fd) => {
                raw.type_ = SemaphoreType::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD;
                raw.handle.fd = fd.as_raw_fd();
            }
            #[cfg(unix)]
            Self::TimelineFd(fd) => {
                raw.type_ = SemaphoreType::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD;
                raw.handle.fd = fd.as_raw_fd();
            }
            #[cfg(windows)]
            Self::BinaryWin32(handle) => {
                raw.type_ = SemaphoreType::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_WIN32;
                raw.handle.win32.handle = handle.as_raw_handle();
            }
            #[cfg(windows)]
            Self::BinaryWin32Kmt(handle) => {
                raw.type_ = SemaphoreType::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_WIN32_KMT;
                raw.handle.win32.handle = *handle;
            }
            #[cfg(windows)]
            Self::TimelineWin32(handle) => {
                raw.type_ =
                    SemaphoreType::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_WIN32;
                raw.handle.win32.handle = handle.as_raw_handle();
            }
            #[cfg(windows)]
            Self::D3D12Fence(handle) => {
                raw.type_ = SemaphoreType::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_D3D12_FENCE;
                raw.handle.win32.handle = handle.as_raw_handle();
            }
            #[cfg(windows)]
            Self::D3D11Fence(handle) => {
                raw.type_ = SemaphoreType::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_D3D11_FENCE;
                raw.handle.win32.handle = handle.as_raw_handle();
            }
        }
        raw
    }
}

/// Runs `import`, which passes `fd` to the driver. After a failure it closes `fd`, unless the driver has.
#[cfg(unix)]
fn hand_over_fd(
    call: &'static str,
    fd: OwnedFd,
    import: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let copy = fd.try_clone().map_err(|error| {
        Error::new(ErrorKind::Io, call, format!("cannot duplicate the file descriptor: {error}"))
    })?;
    let number = fd.into_raw_fd();
    let outcome = import();
    if outcome.is_err() && is_same_open_file(number, &copy) {
        // SAFETY: the driver has left it open, so it is still ours.
        unsafe { libc::close(number) };
    }
    outcome
}

/// Whether `number` is still a duplicate of `copy`. If it was closed, another thread may have been given it.
///
/// Comparing inodes would not do, since all of a driver's exports have the same. But only duplicates
/// share their status flags.
#[cfg(unix)]
fn is_same_open_file(number: RawFd, copy: &OwnedFd) -> bool {
    // SAFETY: these calls take no pointer. They only read from `number`, and put the flags of `copy` back.
    unsafe {
        let flags = libc::fcntl(copy.as_raw_fd(), libc::F_GETFL);
        let changed = flags ^ libc::O_NONBLOCK;
        libc::fcntl(copy.as_raw_fd(), libc::F_SETFL, changed);
        let has_followed = libc::fcntl(number, libc::F_GETFL) == changed;
        libc::fcntl(copy.as_raw_fd(), libc::F_SETFL, flags);
        has_followed && libc::fcntl(number, libc::F_GETFL) == flags
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::base::time::LONG_PATIENCE;

    fn refusal() -> Result<()> {
        Err(Error::invalid("import", "refused"))
    }

    #[test]
    fn a_descriptor_that_the_driver_leaves_open_is_closed() {
        let (mut reader, writer) = UnixStream::pair().unwrap();
        reader.set_read_timeout(Some(LONG_PATIENCE)).unwrap();
        hand_over_fd("import", writer.into(), refusal).unwrap_err();
        assert_eq!(reader.read(&mut [0]).unwrap(), 0, "no writer should be left");
    }

    #[test]
    fn a_number_that_has_gone_to_another_file_is_left_alone() {
        let open = || OwnedFd::from(std::fs::File::open("/dev/null").unwrap());
        let (handed, other) = (open(), open());
        let number = handed.as_raw_fd();
        let close_and_reuse = || {
            // SAFETY: `number` has been handed over to this closure.
            assert_eq!(unsafe { libc::dup2(other.as_raw_fd(), number) }, number);
            refusal()
        };
        hand_over_fd("import", handed, close_and_reuse).unwrap_err();
        // SAFETY: the duplicate is this test's.
        assert_eq!(unsafe { libc::close(number) }, 0);
    }
}
