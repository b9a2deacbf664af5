//! Real work on the handles of cuDNN, cuSOLVER and cuSPARSE, and the libraries' own text in errors.

use std::ptr::from_ref;

use cuda_rt::cudnn::Dnn;
use cuda_rt::cusolver::Solver;
use cuda_rt::cusparse::Sparse;
use cuda_rt::{DeviceBuffer, Error, Loan, Result, Stream};
use cuda_sys::Library;
use cuda_sys::cudnn::*;
use cuda_sys::cusolver::*;
use cuda_sys::cusparse::*;
use cuda_sys::driver::cuLaunchKernel;
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, call, case, create};

use crate::checks::{on_threads, stream, using};

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        (Library::Cudnn, case!(cudnn_computes_a_softmax).unsanitized()),
        (Library::Cusolver, case!(cusolver_factorises).unsanitized()),
        (Library::Cusparse, case!(cusparse_compresses_rows).unsanitized()),
        (Library::Cusparse, case!(raw_errors_have_the_librarys_text).plants_faults()),
    ];
    cases.extend(super::both::cases());
    cases.into_iter().map(|(library, case)| using(library, case)).collect()
}

/// Runs `compute` on its own, on several threads, behind a gate and in a graph.
fn check_everywhere<T: bytemuck::Pod + PartialEq + std::fmt::Debug + Send + Sync>(
    expected: &[T],
    compute: impl Fn(&Stream, &mut DeviceBuffer<T>) -> Result<()> + Sync,
) -> Outcome {
    let (device, [stream, other], _) = rig()?;
    let mut out = stream.zeros(expected.len())?;
    compute(&stream, &mut out)?;
    assert_eq!(other.download(&out)?, expected, "alone");

    on_threads(3, |_| {
        let own = Stream::new(&device)?;
        for _ in 0..10 {
            let mut out = own.zeros(expected.len())?;
            compute(&own, &mut out)?;
            assert_eq!(own.download(&out)?, expected, "on a thread");
        }
        Ok(())
    })?;

    println!("behind a gate");
    let gate = stream.gate()?;
    stream.fill(&mut out, T::zeroed())?;
    compute(&stream, &mut out)?;
    gate.open();
    assert_eq!(other.download(&out)?, expected, "behind a gate");

    println!("in a capture");
    let (graph, ()) = stream.capture(|stream| compute(stream, &mut out))?;
    for _ in 0..2 {
        stream.fill(&mut out, T::zeroed())?;
        stream.replay(&graph)?;
        assert_eq!(other.download(&out)?, expected, "in a graph");
    }
    Ok(())
}

fn cudnn_computes_a_softmax() -> Outcome {
    let first = stream()?;
    let dnn = Dnn::new(first.device())?;
    let logits = first.upload(&[5.0_f32, -1000.0, -1000.0, -1000.0])?;
    check_everywhere(&[1.0_f32, 0.0, 0.0, 0.0], |stream, out| {
        dnn.lend(stream, [Loan::write(out), Loan::read(&logits)], |handle, [out, logits]| {
            let shape = create!(cudnnCreateTensorDescriptor());
            let format = cudnnTensorFormat_t::CUDNN_TENSOR_NCHW;
            let float = cudnnDataType_t::CUDNN_DATA_FLOAT;
            call!(cudnnSetTensor4dDescriptor(shape, format, float, 1, 4, 1, 1));
            let how = cudnnSoftmaxAlgorithm_t::CUDNN_SOFTMAX_ACCURATE;
            let over = cudnnSoftmaxMode_t::CUDNN_SOFTMAX_MODE_CHANNEL;
            let [one, zero] = [&1.0_f32, &0.0].map(|scalar| from_ref(scalar).cast());
            call!(cudnnSoftmaxForward(
                handle,
                how,
                over,
                one,
                shape,
                logits as _,
                zero,
                shape,
                out as _
            ));
            call!(cudnnDestroyTensorDescriptor(shape));
        })
    })
}

fn cusolver_factorises() -> Outcome {
    let first = stream()?;
    let solver = Solver::new(first.device())?;
    let matrix = first.upload(&[4.0_f64, 0.0, 0.0, 16.0])?;
    let lower = cublasFillMode_t::CUBLAS_FILL_MODE_LOWER;
    check_everywhere(&[2.0_f64, 0.0, 0.0, 4.0], |stream, out| {
        stream.copy(&mut *out, &matrix)?;
        let mut len = 0;
        solver.lend(stream, [Loan::write(&mut *out)], |handle, [out]| {
            call!(cusolverDnDpotrf_bufferSize(handle, lower, 2, out as _, 2, &mut len));
        })?;
        let mut workspace = stream.alloc::<f64>(len as usize + 1)?;
        let mut info = stream.alloc::<i32>(1)?;
        let loans = [Loan::write(out), Loan::write(&mut workspace), Loan::write(&mut info)];
        solver.lend(stream, loans, |handle, [out, workspace, info]| {
            call!(cusolverDnDpotrf(handle, lower, 2, out as _, 2, workspace as _, len, info as _));
        })
    })
}

fn cusparse_compresses_rows() -> Outcome {
    let first = stream()?;
    let sparse = Sparse::new(first.device())?;
    let rows = first.upload(&[0_i32, 0, 2])?;
    check_everywhere(&[0_i32, 2, 2, 3], |stream, out| {
        sparse.lend(stream, [Loan::write(out), Loan::read(&rows)], |handle, [out, rows]| {
            let mut mode = cusparsePointerMode_t::CUSPARSE_POINTER_MODE_DEVICE;
            call!(cusparseGetPointerMode(handle, &mut mode));
            assert_eq!(mode, cusparsePointerMode_t::CUSPARSE_POINTER_MODE_HOST);
            let base = cusparseIndexBase_t::CUSPARSE_INDEX_BASE_ZERO;
            call!(cusparseXcoo2csr(handle, rows as _, 3, 3, out as _, base));
            call!(cusparseSetPointerMode(
                handle,
                cusparsePointerMode_t::CUSPARSE_POINTER_MODE_DEVICE
            ));
        })
    })
}

fn raw_errors_have_the_librarys_text() -> Outcome {
    let stream = stream()?;
    Sparse::new(stream.device())?;
    let error = Error::from(cusparseStatus_t::CUSPARSE_STATUS_INVALID_VALUE.result().unwrap_err());
    assert!(error.log().is_some_and(|log| log.to_lowercase().contains("invalid")), "{error}");

    let source = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }";
    let kernel = cuda_rt::Module::load(stream.device(), source)?.kernel("idle")?;
    let none = std::ptr::null_mut();
    // SAFETY: the kernel takes no arguments, and the driver refuses so large a block.
    let status = stream.lend([], |raw, []| unsafe {
        cuLaunchKernel(kernel.as_raw(), 1, 1, 1, 2048, 1, 1, 0, raw, none, none)
    })?;
    let error = Error::from(status.result().unwrap_err());
    let log = error.log().ok_or("the driver's error has no text")?;
    assert!(log.starts_with("cuLaunchKernel: ") && log.to_lowercase().contains("block"), "{error}");
    Ok(())
}
