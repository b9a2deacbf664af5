//! Compiles `src/kernel.cu` with the toolkit that cuda-sys found.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=src/kernel.cu");
    // A toolkit made of wheels may have no compiler, which is enough for `cargo clippy`.
    let Some(nvcc) = env::var_os("DEP_CUDA_SYS_TOOLKIT_NVCC") else {
        return println!("cargo::warning=the toolkit has no nvcc, so this crate will not link");
    };
    // SAFETY: this script has no other thread.
    unsafe { env::set_var("NVCC", nvcc) };
    let include = env::var_os("DEP_CUDA_SYS_TOOLKIT_INCLUDE").expect("cuda-sys-toolkit sets it");
    cc::Build::new()
        .cuda(true)
        // cuda-sys links the shared libcudart. A second, static one would have its own last error.
        .cudart("none")
        .flag("-arch=all-major")
        .includes(env::split_paths(&include))
        .file("src/kernel.cu")
        .compile("kernel");
}
