//! The toolkit headers that NVRTC carries inside itself, from CUDA 13.3.

use std::path::PathBuf;

use cuda_sys::Version;

use super::{folder, raw};

/// The name of the folder, inside the cache folder, that holds this NVRTC's headers.
pub(super) fn folder_name(version: Version) -> String {
    format!("headers-{version}")
}

/// Unpacks the headers into the cache folder, unless they are there, and gives the folders to search.
/// Gives `None` if this NVRTC has none.
pub(super) fn unpack() -> Result<Option<[PathBuf; 2]>, String> {
    let Some(version) = raw::version() else { return Ok(None) };
    if !raw::has_bundled_headers() {
        return Ok(None);
    }
    let advice = |why: String| {
        format!(
            "or set CUDA_RT_CACHE to a folder into which NVRTC can unpack its own headers ({why})"
        )
    };
    let cache = folder::create().map_err(|why| advice(why.to_string()))?;
    let root = cache.join(folder_name(version));
    raw::install_bundled_headers(&root).map_err(advice)?;
    Ok(Some([root.clone(), root.join("cccl")]))
}
