//! Compiles one file to a fatbin, and one with its own launcher to a static library.

use cuda_sys::{Nvcc, NvccError};

fn main() -> Result<(), NvccError> {
    let nvcc = Nvcc::new(["sm_90", "compute_75"]).include("include");
    nvcc.fatbin("kernels", "src/kernels.cu")?;
    nvcc.library("launchers", ["src/launchers.cu"])
}
