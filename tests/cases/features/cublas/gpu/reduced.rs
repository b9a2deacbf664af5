//! `Precision::F16` and `Precision::Bf16`.

use cuda_rt::ErrorKind::InvalidInput;
use cuda_rt::Result;
use cuda_rt::cublas::{Float, Layout, Matrix, MatrixMut, Precision, Product};
use cuda_rt::half::{bf16, f16};
use cuda_tests::{Case, Outcome, cases};
use fastrand::Rng;

use super::open;
use super::random::{Values, check_product};
use crate::checks::{Number, download, upload};
use crate::support::refused;

pub fn cases() -> Vec<Case> {
    cases![
        reduced_precisions_round_as_cublas_does,
        f16_sums_take_every_option,
        bf16_takes_every_option
    ]
}

fn reduced_precisions_round_as_cublas_does() -> Outcome {
    const SIDE: usize = 512;

    /// One element of the product of a matrix of `value`s and a matrix of ones.
    fn sum<T: Float + Number>(value: f64, product: Product<'_, T>) -> Result<f64> {
        let (blas, stream) = open()?;
        let square = Layout::row_major(SIDE, SIDE);
        let a = upload::<T>(&stream, &vec![value; SIDE * SIDE])?;
        let b = upload::<T>(&stream, &vec![1.0; SIDE * SIDE])?;
        let mut out = stream.alloc::<T>(SIDE * SIDE)?;
        blas.matmul(
            &stream,
            MatrixMut::new(&mut out, square)?,
            Matrix::new(&a, square)?,
            Matrix::new(&b, square)?,
            product,
        )?;
        Ok(download(&stream, &out)?[7])
    }

    let _keeps_the_device_open = open()?;
    // The sum overflows `f16`, and a quarter of it does not.
    assert_eq!(sum::<f16>(128.0, Product::new(Precision::F32).alpha(0.25))?, 16384.0);
    let overflowed = sum::<f16>(128.0, Product::new(Precision::F16).alpha(0.25))?;
    println!("in f16, a quarter of 65,536 is {overflowed}");
    assert!([f64::INFINITY, 16384.0].contains(&overflowed));
    assert_eq!(sum::<f16>(2.0, Product::new(Precision::F16).alpha(0.25))?, 256.0);

    // `bf16` rounds this to 1, and TF32 keeps it. cuBLAS may choose either.
    let value = 1.0 + 2.0_f64.powi(-10);
    let fast = sum::<f32>(value, Product::new(Precision::Bf16))? / SIDE as f64;
    println!("in the fast mode, {value} counts as {fast}");
    assert!([1.0, value].contains(&fast));
    assert_eq!(sum::<bf16>(2.0, Product::new(Precision::Bf16))?, 1024.0);

    refused(sum::<bf16>(1.0, Product::new(Precision::F16)), InvalidInput, &["F16", "BF16"]);
    refused(sum::<f16>(1.0, Product::new(Precision::Bf16)), InvalidInput, &["Bf16", "F16"]);
    refused(sum::<f64>(1.0, Product::new(Precision::Bf16)), InvalidInput, &["Bf16", "F64"]);
    Ok(())
}

fn f16_sums_take_every_option() -> Outcome {
    let (blas, stream) = open()?;
    let rng = &mut Rng::with_seed(1);
    for _ in 0..60 {
        check_product::<f16, f16>(&blas, &stream, rng, Precision::F16, Values::Finite)?;
    }
    Ok(())
}

fn bf16_takes_every_option() -> Outcome {
    let (blas, stream) = open()?;
    let rng = &mut Rng::with_seed(2);
    for _ in 0..30 {
        check_product::<bf16, bf16>(&blas, &stream, rng, Precision::Bf16, Values::Finite)?;
        check_product::<bf16, f32>(&blas, &stream, rng, Precision::Bf16, Values::Finite)?;
        check_product::<f32, f32>(&blas, &stream, rng, Precision::Bf16, Values::Finite)?;
    }
    Ok(())
}
