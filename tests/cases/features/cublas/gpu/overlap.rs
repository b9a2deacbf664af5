//! Outputs that lie in the same `SharedBuffer` as an input.

use cuda_rt::ErrorKind::InvalidInput;
use cuda_rt::SharedBuffer;
use cuda_rt::cublas::{Layout, Matrix, MatrixMut, Precision, Product};
use cuda_tests::{Case, Outcome, cases};

use super::open;
use crate::support::{assert_same, refused};

pub fn cases() -> Vec<Case> {
    cases![
        a_product_into_its_own_input_is_refused,
        matrices_that_only_interleave_are_multiplied,
        vectors_may_be_the_same_but_not_shifted,
    ]
}

fn a_product_into_its_own_input_is_refused() -> Outcome {
    let (blas, stream) = open()?;
    let shared = SharedBuffer::from(stream.upload(&[1.0_f32; 32])?);
    let apart = stream.zeros::<f32>(16)?;
    let square = Layout::row_major(4, 4);
    let apart = Matrix::new(&apart, square)?;
    let plain = Product::new(Precision::F32);
    let multiply = |a, b, product| {
        blas.matmul(&stream, MatrixMut::new(shared.view_mut(), square)?, a, b, product)
    };

    let same = Matrix::new(&shared, square)?;
    refused(multiply(same, apart, plain), InvalidInput, &["output", "left input", "overlap"]);
    let from_its_last = Matrix::new(shared.view().slice(15..)?, square)?;
    refused(multiply(apart, from_its_last, plain), InvalidInput, &["right input", "overlap"]);
    let biased = plain.bias(shared.view().slice(4..8)?);
    refused(multiply(apart, apart, biased), InvalidInput, &["bias", "overlap"]);
    let vector = shared.slice(..4)?;
    let in_place = blas.matvec(&stream, vector.view_mut(), apart, &vector, plain);
    refused(in_place, InvalidInput, &["overlap"]);
    assert_eq!(stream.download(&shared)?, [1.0; 32]);
    Ok(())
}

/// The right half of each row is the left half times a matrix that reverses the columns.
fn matrices_that_only_interleave_are_multiplied() -> Outcome {
    const SIDE: usize = 1024;
    let (blas, stream) = open()?;
    let values = Vec::from_iter((0..2 * SIDE * SIDE).map(|at| (at % 251) as f32));
    let shared = SharedBuffer::from(stream.upload(&values)?);
    let is_on_antidiagonal = |at: usize| at / SIDE + at % SIDE == SIDE - 1;
    let reverse = Vec::from_iter((0..SIDE * SIDE).map(|at| f32::from(is_on_antidiagonal(at))));
    let reverse = stream.upload(&reverse)?;
    let square = Layout::row_major(SIDE, SIDE);
    let half = square.stride(2 * SIDE);
    let multiply_into = |column: usize| {
        blas.matmul(
            &stream,
            MatrixMut::new(shared.slice(column..)?.view_mut(), half)?,
            Matrix::new(&shared, half)?,
            Matrix::new(&reverse, square)?,
            Product::new(Precision::F32),
        )
    };
    refused(multiply_into(SIDE - 1), InvalidInput, &["overlap"]);
    multiply_into(SIDE)?;
    let mirrored =
        |row: &[f32]| [&row[..SIDE], &Vec::from_iter(row[..SIDE].iter().rev().copied())].concat();
    let expected = Vec::from_iter(values.chunks(2 * SIDE).flat_map(mirrored));
    assert_same(&stream.download(&shared)?, &expected, "both halves");
    Ok(())
}

fn vectors_may_be_the_same_but_not_shifted() -> Outcome {
    let (blas, stream) = open()?;
    let x = SharedBuffer::from(stream.upload(&[1.0_f32, 2.0, 3.0])?);
    let first = x.slice(..1)?;
    let shifted = blas.axpy(&stream, x.slice(1..)?.view_mut(), -1.0, &x.slice(..2)?);
    refused(shifted, InvalidInput, &["input", "overlap"]);
    refused(blas.scale(&stream, x.view_mut(), first.view()), InvalidInput, &["factor", "overlap"]);
    refused(blas.norm(&stream, first.view_mut(), &x), InvalidInput, &["result", "overlap"]);

    blas.axpy(&stream, x.view_mut(), 2.0, &x)?;
    let rest = x.slice(1..)?;
    blas.dot(&stream, first.view_mut(), &rest, &rest)?;
    assert_eq!(stream.download(&x)?, [117.0, 6.0, 9.0]);
    Ok(())
}
