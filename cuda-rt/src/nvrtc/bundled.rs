//! The toolkit headers that NVRTC carries inside itself, from CUDA 13.3.

use std::path::PathBuf;

use cuda_sys::{Library, Version};

use super::{folder, raw};

/// The name of the folder, inside the cache folder, that holds this NVRTC's headers.
pub(super) fn folder_name(version: Version) -> String {
    format!("headers-{version}")
}

/// Unpacks them into the cache folder, unless they are there, and gives the folders to search.
/// Gives `None` if this NVRTC has none.
pub(super) fn unpack() -> Result<Option<[PathBuf; 2]>, String> {
    let version = Library::Nvrtc.load().ok().and_then(|nvrtc| nvrtc.version());
    let Some(version) = version.filter(|_| raw::has_bundled_headers()) else {
        return Ok(None);
    };
    let unpack = || {
        let root = folder::create().map_err(|why| why.to_string())?.join(folder_name(version));
        raw::install_bundled_headers(&root)?;
        Ok(Some([root.clone(), root.join("cccl")]))
    };
    unpack().map_err(|why: String| {
        format!(
            "or set CUDA_RT_CACHE to a folder into which NVRTC can unpack its own headers ({why})"
        )
    })
}
