//! The libraries' first calls, on a device whose only free memory is in the cache.

use cuda_rt::cublas::{Blas, Layout, Matrix, MatrixMut, Precision, Product};
use cuda_rt::cufft::{Complex, Direction, Fft};
use cuda_rt::curand::Generator;
use cuda_rt::{Result, Stream};
use cuda_sys::Library::{Cublas, Cufft, Curand};
use cuda_tests::rig::fill_the_device;
use cuda_tests::{Case, Outcome, cases};

use crate::checks::{stream, using};

const MIB: usize = 1 << 20;

pub fn cases() -> Vec<Case> {
    let cases = cases![a_product_finds_room, a_transform_finds_room, a_generator_finds_room];
    let with_library = |(case, library): (Case, _)| {
        using(library, case.alone().cached().unsanitized().counts_memory())
    };
    cases.into_iter().zip([Cublas, Cufft, Curand]).map(with_library).collect()
}

/// Runs `call` while the cache has 960 MiB, and live buffers have all the rest.
fn with_only_the_cache_free<T>(stream: &Stream, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let cached = stream.alloc::<u8>(960 * MIB)?;
    let _live = fill_the_device(stream)?;
    drop(cached);
    let usage = stream.device().pool().usage()?;
    assert!(usage.reserved - usage.used >= 960 * MIB, "{usage:?}");
    let value = call()?;
    stream.synchronize()?;
    Ok(value)
}

fn a_product_finds_room() -> Outcome {
    let stream = stream()?;
    let layout = Layout::row_major(512, 512);
    let ones = stream.upload(&vec![1.0f32; 512 * 512])?;
    let mut out = stream.alloc::<f32>(512 * 512)?;
    let blas = with_only_the_cache_free(&stream, || Blas::new(stream.device()))?;
    with_only_the_cache_free(&stream, || {
        let ones = Matrix::new(&ones, layout)?;
        let out = MatrixMut::new(&mut out, layout)?;
        blas.matmul(&stream, out, ones, ones, Product::new(Precision::F32))
    })?;
    assert!(stream.download(&out)?.iter().all(|&sum| sum == 512.0));
    Ok(())
}

fn a_transform_finds_room() -> Outcome {
    // A prime length needs tables.
    const POINTS: usize = 1_000_003;
    let stream = stream()?;
    let mut data = stream.zeros(POINTS)?;
    stream.upload_into(data.slice_mut(..1)?, &[Complex::new(1.0f32, 0.0)])?;
    let fft = with_only_the_cache_free(&stream, || Fft::<f32>::new(stream.device(), &[POINTS], 1))?;
    with_only_the_cache_free(&stream, || {
        fft.transform_in_place(&stream, &mut data, Direction::Forward)
    })?;
    assert!(stream.download(&data)?.iter().all(|point| (point.re - 1.0).abs() < 1e-3));
    Ok(())
}

fn a_generator_finds_room() -> Outcome {
    let stream = stream()?;
    let mut out = stream.zeros::<f32>(1000)?;
    let mut generator = with_only_the_cache_free(&stream, || Generator::new(stream.device(), 1))?;
    with_only_the_cache_free(&stream, || generator.uniform(&stream, &mut out))?;
    assert!(stream.download(&out)?.iter().all(|&number| number > 0.0));
    Ok(())
}
