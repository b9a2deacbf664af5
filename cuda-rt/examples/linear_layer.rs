//! A linear layer with cuBLAS: `y = relu(x * wᵀ + bias)`, with every matrix row-major.

use cuda_rt::cublas::{Activation, Blas, Layout, Matrix, MatrixMut, Precision, Product};
use cuda_rt::{Device, Stream};

fn main() -> cuda_rt::Result<()> {
    let device = Device::new(0)?;
    let (stream, blas) = (Stream::new(&device)?, Blas::new(&device)?);
    let (tokens, inputs, outputs) = (2, 3, 2);
    let x = stream.upload(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let w = stream.upload(&[1.0_f32, 0.0, 1.0, 0.0, -1.0, 0.0])?;
    let bias = stream.upload(&[0.5_f32, 3.0])?;
    let mut y = stream.alloc(tokens * outputs)?;

    blas.matmul(
        &stream,
        MatrixMut::new(&mut y, Layout::row_major(tokens, outputs))?,
        Matrix::new(&x, Layout::row_major(tokens, inputs))?,
        Matrix::new(&w, Layout::row_major(outputs, inputs).transposed())?,
        Product::new(Precision::F32).bias(&bias).activation(Activation::Relu),
    )?;

    let y = stream.download(&y)?;
    assert_eq!(y, [4.5, 1.0, 10.5, 0.0]);
    println!("{y:?}");
    Ok(())
}
