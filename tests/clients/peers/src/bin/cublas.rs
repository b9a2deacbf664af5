//! cuBLAS, through cudarc, multiplies our buffers on our stream: eagerly, and in one of our graphs.

use std::error::Error;

use cuda_rt::{Device, DeviceBuffer, Loan, Stream};
use cudarc::cublas::result::{self as blas, CublasError};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::sys::{cublasHandle_t, cublasSetWorkspace_v2};

/// `C` is `M` by `N`, and all matrices are column-major.
const M: usize = 192;
const N: usize = 160;
const K: usize = 256;

struct Blas {
    handle: cublasHandle_t,
    /// Without one of ours, cuBLAS would add allocations of its own to a graph.
    workspace: DeviceBuffer<u8>,
}

impl Blas {
    /// `c = a * b`. The outer error is ours, and the inner one cuBLAS's.
    fn multiply(
        &mut self,
        stream: &Stream,
        c: &mut DeviceBuffer<f32>,
        a: &DeviceBuffer<f32>,
        b: &DeviceBuffer<f32>,
    ) -> cuda_rt::Result<Result<(), CublasError>> {
        assert_eq!([a.len(), b.len(), c.len()], [M * K, K * N, M * N]);
        let (handle, room) = (self.handle, self.workspace.len());
        let [m, n, k] = [M, N, K].map(|len| len as i32);
        let loans =
            [Loan::write(c), Loan::read(a), Loan::read(b), Loan::write(&mut self.workspace)];
        // SAFETY: the handle is live, and each buffer has the size given.
        stream.lend(loans, |stream, [c, a, b, workspace]| unsafe {
            blas::set_stream(handle, stream.cast())?;
            cublasSetWorkspace_v2(handle, workspace as _, room).result()?;
            let (a, b, c, plain) = (a as _, b as _, c as _, CUBLAS_OP_N);
            blas::sgemm(handle, plain, plain, m, n, k, &1.0, a, m, b, k, &0.0, c, m)
        })
    }
}

/// Small whole numbers, so that the product is exact in any order of summation.
fn matrix(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * i / 7 + i * seed) % 13) as f32 - 6.0).collect()
}

fn product(a: &[f32], b: &[f32]) -> Vec<f32> {
    let element = |at: usize| (0..K).map(|k| a[k * M + at % M] * b[at / M * K + k]).sum();
    (0..M * N).map(element).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::new(0)?;
    let (stream, other) = (Stream::new(&device)?, Stream::new(&device)?);
    let mut blas = Blas { handle: blas::create_handle()?, workspace: stream.alloc(32 << 20)? };
    let host_b = matrix(K * N, 1);
    let b = stream.upload(&host_b)?;
    let (mut a, mut c) = (stream.zeros(M * K)?, stream.zeros(M * N)?);

    // Writes `a` late and on another stream, so that a product which did not wait would be wrong.
    let mut ballast = other.alloc::<u8>(1 << 30)?;
    let mut change = |a: &mut DeviceBuffer<f32>, seed| {
        let host_a = matrix(M * K, seed);
        let staged = other.upload(&host_a)?;
        (0..100).try_for_each(|_| other.fill(&mut ballast, 0))?;
        other.copy(a, &staged).map(|()| host_a)
    };

    for seed in [2, 3] {
        let host_a = change(&mut a, seed)?;
        blas.multiply(&stream, &mut c, &a, &b)??;
        assert!(other.download(&c)? == product(&host_a, &host_b), "eager product {seed} is wrong");
    }
    println!("cuBLAS matches the CPU eagerly");

    let (graph, outcome) = stream.capture(|stream| blas.multiply(stream, &mut c, &a, &b))?;
    outcome?;
    drop(b);
    for seed in [4, 5] {
        let host_a = change(&mut a, seed)?;
        stream.replay(&graph)?;
        assert!(other.download(&c)? == product(&host_a, &host_b), "replay {seed} is wrong");
    }
    println!("cuBLAS matches the CPU in a graph");

    drop(graph);
    // SAFETY: the handle's work has ended, and it is not used again.
    Ok(unsafe { blas::destroy_handle(blas.handle) }?)
}
