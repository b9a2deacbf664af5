//! Launches a `<<<>>>` kernel that nvcc built, and checks the launches from Rust.

use cuda_rt::{ErrorKind, cudaDeviceSynchronize, cudaGetLastError, cudaPeekAtLastError};
use cuda_sys::Library;

unsafe extern "C" {
    safe fn launch(threads: u32);
    safe fn read_total() -> u32;
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Library::Runtime.load()?;
    println!("runtime: {} ({})", runtime.path().display(), runtime.found_by());

    launch(64);
    cudaGetLastError()?;
    cudaDeviceSynchronize()?;
    assert_eq!(read_total(), (0..64).sum());
    println!("a block of 64 threads: ran");

    launch(4096);
    assert!(cudaPeekAtLastError().is_err());
    let error = cudaGetLastError().expect_err("no device has blocks of 4096 threads");
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    println!("a block of 4096 threads: {error}");
    Ok(cudaGetLastError()?)
}
