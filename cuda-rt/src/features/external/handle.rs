//! The operating system's handles, and who closes them.
//!
//! The driver takes a file descriptor over if the import succeeds, and only then. It never takes a
//! Windows handle over.

#[cfg(unix)]
use std::os::fd::{AsRawFd, OwnedFd};
#[cfg(windows)]
use std::os::windows::io::{AsRawHandle, OwnedHandle, RawHandle};

use cuda_sys::driver::{
    CUDA_EXTERNAL_MEMORY_DEDICATED, CUDA_EXTERNAL_MEMORY_HANDLE_DESC,
    CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC, CUexternalMemoryHandleType as MemoryType,
    CUexternalSemaphoreHandleType as SemaphoreType,
};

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
    /// The driver's description of the memory. It is valid while `self` lives.
    pub(super) fn describe(
        &self,
        bytes: usize,
        is_dedicated: bool,
    ) -> CUDA_EXTERNAL_MEMORY_HANDLE_DESC {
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

    /// The driver's description of the semaphore. It is valid while `self` lives.
    pub(super) fn describe(&self) -> CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC {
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

/// Lets go of a handle that the driver has imported.
pub(super) fn release_imported<Handle>(handle: Handle) {
    if cfg!(unix) {
        // The driver closes the file descriptor.
        std::mem::forget(handle);
    } else {
        drop(handle);
    }
}
