//! The search for libraries, on real ones laid out as people have them.

mod driver;
mod libraries;
mod old_gpu;
mod runtime;
mod scene;

use std::path::Path;

use cuda_sys::Library;
use cuda_tests::{Case, cache};

pub fn cases() -> Vec<Case> {
    let refine = |case: Case| {
        case.needs_hardware(no_cuda_installed)
            .needs_file(scene::real("12.9", "libnvrtc.so.12"))
            .needs_file(scene::real("13.0", "libnvrtc.so.13"))
            .needs_file(cache().join("wheels"))
            .needs_program("cc")
            .needs_program("python3")
    };
    let topics = [driver::cases(), libraries::cases(), old_gpu::cases(), runtime::cases()];
    topics.into_iter().flatten().map(refine).collect()
}

/// An installed CUDA would be found in the middle of every scene.
fn no_cuda_installed() -> Result<(), String> {
    let installed = Library::Driver.load().is_ok() || Path::new("/usr/local/cuda").exists();
    match cfg!(all(target_os = "linux", target_arch = "x86_64")) && !installed {
        true => Ok(()),
        false => Err("needs x86-64 Linux with no CUDA installed".into()),
    }
}
