//! Exiting while other threads are in the driver or a library.

use std::sync::mpsc;
use std::thread;

use cuda_rt::cublas::{Blas, Layout, Matrix, MatrixMut, Precision, Product};
use cuda_rt::cufft::{Direction, Fft};
use cuda_rt::curand::Generator;
use cuda_rt::{Loan, Module, PinnedBuffer, nvrtc};
use cuda_sys::Library::{self, Cublas, Cufft, Curand, Nvrtc};
use cuda_sys::cublas::cublasGetVersion_v2;
use cuda_sys::curand::curandGenerateUniform;
use cuda_tests::exit::{exit_from_another_thread, keep_busy};
use cuda_tests::{Case, Outcome, again, call, role};

use crate::checks::{stream, using};

/// Starts threads that stay in some calls, and returns once they have done so many rounds.
type Start = fn(usize) -> Outcome;

pub fn cases() -> Vec<Case> {
    let kinds: [(Library, &str, Start); 6] = [
        (Cublas, "products", products),
        (Cublas, "a_loan_that_never_ends", a_loan_that_never_ends),
        (Curand, "random_numbers", random_numbers),
        (Cufft, "transforms", transforms),
        (Cufft, "new_plans", new_plans),
        (Nvrtc, "driver_calls", driver_calls),
    ];
    let case = |(library, kind, start): (Library, &str, Start)| {
        let name = "the_process_exits_silently_during";
        let case = Case::in_module(module_path!(), name, move || exit_each_way(start));
        using(library, case.variant(kind).plants_faults())
    };
    kinds.into_iter().map(case).collect()
}

fn exit_each_way(start: Start) -> Outcome {
    match role().as_deref() {
        Some("in_first_calls") => start(0),
        Some("from_main") => start(60),
        Some(_) => start(60).and_then(|()| exit_from_another_thread()),
        None => {
            for way in ["in_first_calls", "from_main", "from_another_thread"] {
                let output = again(way)?.output()?;
                assert!(output.status.success() && output.stderr.is_empty(), "{way}: {output:?}");
            }
            Ok(())
        }
    }
}

/// The number of rows keeps changing, so that some calls choose an algorithm.
fn products(rounds: usize) -> Outcome {
    const SIDE: usize = 256;
    keep_busy(rounds, || {
        let stream = stream()?;
        let input = stream.zeros::<f32>(SIDE * SIDE)?;
        let mut out = stream.alloc::<f32>(SIDE * SIDE)?;
        let mut rows = 0;
        Ok(move || {
            rows = rows % SIDE + 1;
            Blas::new(stream.device())?.matmul(
                &stream,
                MatrixMut::new(&mut out, Layout::row_major(rows, SIDE))?,
                Matrix::new(&input, Layout::row_major(rows, SIDE))?,
                Matrix::new(&input, Layout::row_major(SIDE, SIDE))?,
                Product::new(Precision::F32),
            )
        })
    })
}

fn a_loan_that_never_ends(_rounds: usize) -> Outcome {
    let stream = stream()?;
    let blas = Blas::new(stream.device())?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        blas.lend(&stream, [], |handle, []| {
            sender.send(()).unwrap();
            loop {
                call!(cublasGetVersion_v2(handle, &mut 0));
            }
        })
    });
    Ok(receiver.recv()?)
}

fn random_numbers(rounds: usize) -> Outcome {
    keep_busy(rounds, || {
        let stream = stream()?;
        let mut generator = Generator::new(stream.device(), 1)?;
        let mut out = stream.alloc::<f32>(1 << 16)?;
        Ok(move || {
            generator.uniform(&stream, &mut out)?;
            generator.lend(&stream, [Loan::write(&mut out)], |raw, [out]| {
                call!(curandGenerateUniform(raw, out as _, 1 << 16));
            })
        })
    })
}

fn transforms(rounds: usize) -> Outcome {
    const POINTS: usize = 1 << 15;
    keep_busy(rounds, || {
        let stream = stream()?;
        let fft = Fft::<f32>::new(stream.device(), &[POINTS], 1)?;
        let mut data = stream.zeros(POINTS)?;
        Ok(move || fft.transform_in_place(&stream, &mut data, Direction::Forward))
    })
}

fn new_plans(rounds: usize) -> Outcome {
    keep_busy(rounds.min(2), || {
        let stream = stream()?;
        Ok(move || Fft::<f32>::new(stream.device(), &[1000], 1).map(drop))
    })
}

fn driver_calls(rounds: usize) -> Outcome {
    keep_busy(rounds.min(5), || {
        let stream = stream()?;
        let cubin = nvrtc::Program::new("__global__ void idle() {}").compile(stream.device())?;
        Ok(move || {
            Module::load(stream.device(), &cubin)?;
            PinnedBuffer::<u8>::zeros(stream.device(), 1 << 20)?;
            let (graph, zeros) = stream.capture(|stream| stream.zeros::<u8>(1 << 20))?;
            stream.replay(&graph)?;
            stream.download(&zeros).map(drop)
        })
    })
}
