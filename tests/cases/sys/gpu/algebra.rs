//! Linear algebra. The numbers are small integers, so every precision gives the same products.

use std::ptr::{from_ref, null_mut};

use cuda_rt::Loan;
use cuda_rt::cusolver::Solver;
use cuda_rt::cusparse::Sparse;
use cuda_sys::cublas::*;
use cuda_sys::cublaslt::*;
use cuda_sys::cusolver::*;
use cuda_sys::cusparse::*;
use cuda_tests::{Outcome, call, create};

use crate::checks::stream;

const N: usize = 16;
const AS_IS: cublasOperation_t = cublasOperation_t::CUBLAS_OP_N;
const FLOAT: cudaDataType = cudaDataType::CUDA_R_32F;

/// A column-major `N` by `N` matrix of 0 to 6, which is not symmetric.
fn matrix(step: usize) -> Vec<f32> {
    (0..N * N).map(|i| ((i * step + i / N) % 7) as f32).collect()
}

fn product(a: &[f32], b: &[f32]) -> Vec<f32> {
    let element = |i: usize| (0..N).map(|k| a[i % N + k * N] * b[k + i / N * N]).sum();
    (0..b.len()).map(element).collect()
}

/// The bits of each as a 16-bit float, for whole numbers up to 2048.
fn halves(floats: &[f32]) -> Vec<u16> {
    floats.iter().map(|it| (it.to_bits() >> 13).saturating_sub(112 << 10) as u16).collect()
}

pub fn cublas_multiplies_floats_and_halves() -> Outcome {
    let (stream, a, b, n) = (stream()?, matrix(3), matrix(5), N as i32);
    let floats = [stream.upload(&a)?, stream.upload(&b)?];
    let shorts = [stream.upload(&halves(&a))?, stream.upload(&halves(&b))?];
    let (mut c, mut half_c) = (stream.zeros::<f32>(N * N)?, stream.zeros::<u16>(N * N)?);
    let loans = [
        Loan::read(&floats[0]),
        Loan::read(&floats[1]),
        Loan::write(&mut c),
        Loan::read(&shorts[0]),
        Loan::read(&shorts[1]),
        Loan::write(&mut half_c),
    ];
    stream.lend(loans, |raw, [a, b, c, half_a, half_b, half_c]| {
        let handle = create!(cublasCreate());
        call!(cublasSetStream(handle, raw));
        call!(cublasSgemm(
            handle, AS_IS, AS_IS, n, n, n, &1.0, a as _, n, b as _, n, &0.0, c as _, n
        ));
        let scalars = halves(&[1.0, 0.0]);
        let [one, zero] = [0, 1].map(|index| from_ref(&scalars[index]).cast());
        let (a, b, c) = (half_a as _, half_b as _, half_c as _);
        call!(cublasHgemm(handle, AS_IS, AS_IS, n, n, n, one, a, n, b, n, zero, c, n));
        call!(cublasDestroy(handle));
    })?;
    assert_eq!(stream.download(&c)?, product(&a, &b));
    assert_eq!(stream.download(&half_c)?, halves(&product(&a, &b)));
    Ok(())
}

pub fn cublaslt_multiplies_with_its_heuristics_choice() -> Outcome {
    let (stream, a, b) = (stream()?, matrix(3), matrix(5));
    let (inputs, mut c) = ([stream.upload(&a)?, stream.upload(&b)?], stream.zeros::<f32>(N * N)?);
    let loans = [Loan::read(&inputs[0]), Loan::read(&inputs[1]), Loan::write(&mut c)];
    stream.lend(loans, |raw, [a, b, c]| {
        let handle = create!(cublasLtCreate());
        let op = create!(cublasLtMatmulDescCreate(cublasComputeType_t::CUBLAS_COMPUTE_32F, FLOAT));
        let square = create!(cublasLtMatrixLayoutCreate(FLOAT, N as _, N as _, N as _));
        let preference = create!(cublasLtMatmulPreferenceCreate());
        let (mut best, mut count) = (cublasLtMatmulHeuristicResult_t::default(), 0);
        call!(cublasLtMatmulAlgoGetHeuristic(
            handle, op, square, square, square, square, preference, 1, &mut best, &mut count
        ));
        assert_eq!((count, best.state.result(), best.workspaceSize), (1, Ok(()), 0));
        let [two, zero] = [&2.0_f32, &0.0].map(|scalar| from_ref(scalar).cast());
        let (a, b, c, d) = (a as _, b as _, c as _, c as _);
        call!(cublasLtMatmul(
            handle,
            op,
            two,
            a,
            square,
            b,
            square,
            zero,
            c,
            square,
            d,
            square,
            &best.algo,
            null_mut(),
            0,
            raw
        ));
    })?;
    assert_eq!(stream.download(&c)?, Vec::from_iter(product(&a, &b).iter().map(|it| 2.0 * it)));
    Ok(())
}

pub fn cusolver_solves_a_system() -> Outcome {
    let (stream, mut a, n) = (stream()?, matrix(3), N as i32);
    a.iter_mut().step_by(N + 1).for_each(|diagonal| *diagonal += 100.0);
    let x: Vec<_> = (1..=N).map(|it| it as f32).collect();
    let (mut lu, mut b) = (stream.upload(&a)?, stream.upload(&product(&a, &x))?);
    let (mut pivots, mut info) = (stream.zeros::<i32>(N)?, stream.upload(&[-1, -1])?);

    let solver = Solver::new(stream.device())?;
    let mut size = 0;
    solver.lend(&stream, [Loan::write(&mut lu)], |handle, [lu]| {
        call!(cusolverDnSgetrf_bufferSize(handle, n, n, lu as _, n, &mut size));
    })?;
    let mut work = stream.zeros::<f32>(size as usize + 1)?;
    let floats = [&mut lu, &mut b, &mut work].map(Loan::write);
    let loans = Vec::from_iter(floats.into_iter().chain([&mut pivots, &mut info].map(Loan::write)));
    solver.lend(&stream, loans, |handle, addresses| {
        let [lu, b, work, pivots, info] = addresses[..] else { unreachable!() };
        call!(cusolverDnSgetrf(handle, n, n, lu as _, n, work as _, pivots as _, info as _));
        let info = (info + 4) as _;
        call!(cusolverDnSgetrs(handle, AS_IS, n, 1, lu as _, n, pivots as _, b as _, n, info));
    })?;
    assert_eq!(stream.download(&info)?, [0, 0]);
    let solved = stream.download(&b)?;
    assert!(solved.iter().zip(&x).all(|(got, x)| (got - x).abs() < 1e-3), "{solved:?}");
    Ok(())
}

pub fn cusparse_multiplies_a_vector() -> Outcome {
    let stream = stream()?;
    // The rows are (1 0 2), (0 0 3) and (4 5 0).
    let (rows, columns) = (stream.upload(&[0, 2, 3, 5])?, stream.upload(&[0, 2, 2, 0, 1])?);
    let values = stream.upload(&[1.0_f32, 2.0, 3.0, 4.0, 5.0])?;
    let (x, mut y) = (stream.upload(&[1.0_f32, 10.0, 100.0])?, stream.zeros::<f32>(3)?);
    let mut work = stream.zeros::<u8>(1 << 20)?;
    let loans = [
        Loan::read::<i32>(&rows),
        Loan::read::<i32>(&columns),
        Loan::read(&values),
        Loan::read(&x),
        Loan::write(&mut y),
        Loan::write(&mut work),
    ];
    let sparse = Sparse::new(stream.device())?;
    sparse.lend(&stream, loans, |handle, [rows, columns, values, x, y, work]| {
        let int = cusparseIndexType_t::CUSPARSE_INDEX_32I;
        let base = cusparseIndexBase_t::CUSPARSE_INDEX_BASE_ZERO;
        let (rows, columns, values) = (rows as _, columns as _, values as _);
        let a =
            create!(cusparseCreateConstCsr(3, 3, 5, rows, columns, values, int, int, base, FLOAT));
        let x = create!(cusparseCreateConstDnVec(3, x as _, FLOAT));
        let y = create!(cusparseCreateDnVec(3, y as _, FLOAT));
        let as_is = cusparseOperation_t::CUSPARSE_OPERATION_NON_TRANSPOSE;
        let (how, mut size) = (cusparseSpMVAlg_t::CUSPARSE_SPMV_ALG_DEFAULT, 0);
        let [one, zero] = [&1.0_f32, &0.0].map(|scalar| from_ref(scalar).cast());
        call!(cusparseSpMV_bufferSize(handle, as_is, one, a, x, zero, y, FLOAT, how, &mut size));
        assert!(size <= 1 << 20, "cuSPARSE wants {size} bytes to work in");
        call!(cusparseSpMV(handle, as_is, one, a, x, zero, y, FLOAT, how, work as _));
    })?;
    assert_eq!(stream.download(&y)?, [201.0, 300.0, 54.0]);
    Ok(())
}
