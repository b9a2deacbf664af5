//! Making a cuBLAS handle, and preparing it for a call.

use cuda_sys::cublas::{
    self as sys, cublasContext, cublasHandle_t, cublasPointerMode_t as PointerMode,
};
use cuda_sys::cublaslt::cublasLtHandle_t;

use crate::base::error::Result;
use crate::features::library::handle::{self, Object};
use crate::features::library::{Binding, library};

pub(super) type Handle = handle::Handle<cublasContext>;

impl Object for cublasContext {
    /// Graphs use our workspaces, and not the handle's.
    const IS_USED_BY_GRAPHS: bool = false;

    fn create(raw: &mut cublasHandle_t) -> Result<()> {
        // SAFETY: `raw` is writable.
        unsafe { library!(cublasCreate_v2(raw)) }
    }

    unsafe fn destroy(raw: cublasHandle_t) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { library!(cublasDestroy_v2(raw)) }
    }
}

impl Handle {
    pub(super) fn as_lt(&self) -> cublasLtHandle_t {
        self.raw().cast()
    }

    /// Prepares for one call. Without our workspace, cuBLAS would add allocations to a graph.
    ///
    /// # Safety
    /// The workspace is ordered for work on the stream. Until that call ends, other threads use the
    /// handle only through [`Self::as_lt`].
    pub(super) unsafe fn bind(
        &self,
        binding: Binding,
        mode: PointerMode,
    ) -> Result<cublasHandle_t> {
        let raw = self.raw();
        // SAFETY: the caller's promise. Setting the stream resets the workspace, so that comes first.
        unsafe {
            library!(cublasSetStream_v2(raw, binding.stream))?;
            library!(cublasSetWorkspace_v2(raw, binding.workspace as _, binding.workspace_bytes))?;
            library!(cublasSetPointerMode_v2(raw, mode))?;
        }
        Ok(raw)
    }
}
