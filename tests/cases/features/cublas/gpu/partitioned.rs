//! Products on the streams of partitions, which are smaller than the device that cuBLAS plans for.

use cuda_rt::cublas::{Layout, Matrix, MatrixMut, Precision, Product};
use cuda_rt::half::bf16;
use cuda_rt::partition::Partition;
use cuda_rt::{Device, Result, Stream};
use cuda_tests::{Case, Outcome, cases};

use crate::support::assert_same;

pub fn cases() -> Vec<Case> {
    cases![products_run_and_replay_in_each_partition]
}

/// The smallest and the largest first partition, and the rest that each leaves. The rest of the largest
/// has only those multiprocessors that fit no group, on a device that has some.
pub fn smallest_and_largest(device: &Device) -> Result<Vec<Partition>> {
    let smallest = Partition::split(device, &[1])?;
    let total = smallest.iter().map(Partition::multiprocessors).sum();
    let largest = (1..total).rev().find_map(|count| Partition::split(device, &[count]).ok());
    Ok([smallest, largest.expect("a count of 1 has worked")].concat())
}

fn products_run_and_replay_in_each_partition() -> Outcome {
    let (blas, plain) = super::open()?;
    let parts = smallest_and_largest(plain.device())?;
    // A decoding step, a long sum that is split among blocks, and many tiles.
    let usual = [[1, 4096, 4096], [64, 32768, 64], [1024, 1024, 1024]];
    let mut rng = fastrand::Rng::with_seed(1);
    let random = (0..30).map(|_| [0; 3].map(|_| rng.usize(1..12) << rng.u8(3..8)));
    for [rows, inner, columns] in usual.into_iter().chain(random) {
        let ones = plain.upload(&vec![bf16::ONE; rows * inner])?;
        let by_column = |at: usize| (at % columns % 7) as f32;
        let weights = Vec::from_iter((0..inner * columns).map(|at| bf16::from_f32(by_column(at))));
        let weights = plain.upload(&weights)?;
        let expected = Vec::from_iter((0..rows * columns).map(|at| by_column(at) * inner as f32));
        let multiply = |stream: &Stream| {
            let mut product = stream.zeros::<f32>(rows * columns)?;
            blas.matmul(
                stream,
                MatrixMut::new(&mut product, Layout::row_major(rows, columns))?,
                Matrix::new(&ones, Layout::row_major(rows, inner))?,
                Matrix::new(&weights, Layout::row_major(inner, columns))?,
                Product::new(Precision::F32),
            )?;
            Ok(product)
        };
        for part in &parts {
            let stream = part.stream()?;
            let (eager, (graph, replayed)) = (multiply(&stream)?, stream.capture(multiply)?);
            plain.replay(&graph)?;
            for product in [eager, replayed] {
                assert_same(&plain.download(&product)?, &expected, (part, rows, inner, columns));
            }
        }
    }
    Ok(())
}
