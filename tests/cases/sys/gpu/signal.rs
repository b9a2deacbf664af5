//! Transforms, noise and convolution.

use std::f32::consts::TAU;
use std::ptr::from_ref;

use cuda_rt::Loan;
use cuda_rt::cudnn::Dnn;
use cuda_sys::cudnn::*;
use cuda_sys::cufft::*;
use cuda_sys::curand::*;
use cuda_tests::{Outcome, call, create};

use crate::checks::stream;

pub fn cufft_finds_a_waves_frequency() -> Outcome {
    let stream = stream()?;
    let angles = (0..64).map(|i| TAU * (5 * i % 64) as f32 / 64.0);
    let mut data = stream.upload(&Vec::from_iter(angles.map(|it| [it.cos(), it.sin()])))?;
    stream.lend([Loan::write(&mut data)], |raw, [data]| {
        let plan = create!(cufftPlan1d(64, cufftType::CUFFT_C2C, 1));
        call!(cufftSetStream(plan, raw));
        call!(cufftExecC2C(plan, data as _, data as _, CUFFT_FORWARD));
    })?;
    for (bin, [real, imaginary]) in stream.download(&data)?.into_iter().enumerate() {
        let expected = if bin == 5 { 64.0 } else { 0.0 };
        assert!((real - expected).hypot(imaginary) < 1e-3, "bin {bin} is {real} + {imaginary}i");
    }
    Ok(())
}

pub fn curand_agrees_with_its_host_generator() -> Outcome {
    const COUNT: usize = 10_000;
    let kind = curandRngType_t::CURAND_RNG_PSEUDO_XORWOW;
    let generate = |generator, output| {
        call!(curandSetPseudoRandomGeneratorSeed(generator, 1234));
        call!(curandGenerate(generator, output, COUNT));
    };
    let mut on_host = vec![0_u32; COUNT];
    generate(create!(curandCreateGeneratorHost(kind)), on_host.as_mut_ptr());
    let ones: u32 = on_host.iter().map(|word| word.count_ones()).sum();
    assert!(ones.abs_diff(16 * COUNT as u32) < 2000, "{ones} bits are set");

    let stream = stream()?;
    let mut on_device = stream.zeros::<u32>(COUNT)?;
    stream.lend([Loan::write(&mut on_device)], |raw, [output]| {
        let generator = create!(curandCreateGenerator(kind));
        call!(curandSetStream(generator, raw));
        generate(generator, output as _);
    })?;
    let first = stream
        .download(&on_device)?
        .into_iter()
        .zip(on_host)
        .enumerate()
        .find(|(_, (a, b))| a != b);
    assert_eq!(first, None, "(index, (device, host))");
    Ok(())
}

#[allow(deprecated, reason = "the graph API would take a page for one convolution")]
pub fn cudnn_convolves() -> Outcome {
    let stream = stream()?;
    let image: Vec<_> = (0..64).map(|i| (i * i % 11) as f32).collect();
    let weights = [1.0_f32, 2.0, 3.0, 0.0, -1.0, 0.0, 4.0, 0.0, -2.0];
    let (x, w) = (stream.upload(&image)?, stream.upload(&weights)?);
    let (mut y, mut work) = (stream.zeros::<f32>(36)?, stream.zeros::<u8>(1 << 24)?);
    let loans = [Loan::read(&x), Loan::read(&w), Loan::write(&mut y), Loan::write(&mut work)];
    Dnn::new(stream.device())?.lend(&stream, loans, |handle, [x, w, y, work]| {
        let (nchw, float) =
            (cudnnTensorFormat_t::CUDNN_TENSOR_NCHW, cudnnDataType_t::CUDNN_DATA_FLOAT);
        let [input, output] = [8, 6].map(|side| {
            let tensor = create!(cudnnCreateTensorDescriptor());
            call!(cudnnSetTensor4dDescriptor(tensor, nchw, float, 1, 1, side, side));
            tensor
        });
        let filter = create!(cudnnCreateFilterDescriptor());
        call!(cudnnSetFilter4dDescriptor(filter, float, nchw, 1, 1, 3, 3));
        let convolution = create!(cudnnCreateConvolutionDescriptor());
        let mode = cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        call!(cudnnSetConvolution2dDescriptor(convolution, 0, 0, 1, 1, 1, 1, mode, float));
        let how = cudnnConvolutionFwdAlgo_t::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
        let [one, zero] = [&1.0_f32, &0.0].map(|scalar| from_ref(scalar).cast());
        let (x, w, y, work) = (x as _, w as _, y as _, work as _);
        call!(cudnnConvolutionForward(
            handle,
            one,
            input,
            x,
            filter,
            w,
            convolution,
            how,
            work,
            1 << 24,
            zero,
            output,
            y
        ));
    })?;
    let pixel =
        |i: usize| (0..9).map(|k| weights[k] * image[(i / 6 + k / 3) * 8 + i % 6 + k % 3]).sum();
    assert_eq!(stream.download(&y)?, (0..36).map(pixel).collect::<Vec<f32>>());
    Ok(())
}
