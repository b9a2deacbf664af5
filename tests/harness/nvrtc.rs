//! Running cases against the fetched NVRTC of each major version.

use crate::{Case, cache};

/// Each case once for each NVRTC.
pub fn with_each_nvrtc(cases: Vec<Case>) -> Vec<Case> {
    let on = |(major, minor)| {
        let library = cache().join(format!("cuda/{major}.{minor}/lib/libnvrtc.so.{major}"));
        cases.iter().cloned().map(move |case| {
            case.variant(format_args!("nvrtc_{major}"))
                .env("CUDA_SYS_NVRTC", &library)
                .needs_file(&library)
        })
    };
    [(12, 9), (13, 0)].into_iter().flat_map(on).collect()
}
