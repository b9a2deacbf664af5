//! Products and vector operations against the host's, and what is refused.

use cuda_rt::ErrorKind::{InvalidInput, Unsupported};
use cuda_rt::cublas::{
    Activation, Blas, F8E4M3, F8E5M2, Float, Layout, Matrix, MatrixMut, Precision, Product, Scalar,
};
use cuda_rt::half::{bf16, f16};
use cuda_rt::{Loan, Result, Stream};
use cuda_sys::cublas::cublasSswap;
use cuda_tests::{Case, Outcome, call, cases};
use fastrand::Rng;

use super::open;
use crate::checks::{Number, assert_close, download, has_12_gib, random, upload};
use crate::support::{assert_same, hopper_or_later, refused};

pub fn cases() -> Vec<Case> {
    cases![
        a_zero_alpha_keeps_the_bias_and_the_activation,
        empty_products_and_long_batches_are_right,
        each_start_and_stride_may_be_odd_alone,
        heads_are_written_side_by_side,
        precision_is_what_was_asked_for,
        fp8_products_are_scaled.needs_hardware(hopper_or_later),
        fp8_products_into_f32_keep_every_bit_of_the_bias.needs_hardware(hopper_or_later),
        vector_operations_match_the_host,
        vector_operations_keep_special_values,
        empty_sums_are_captured_with_no_copy,
        vectors_count_past_32_bits_or_are_refused.needs_hardware(has_12_gib).alone(),
        bad_shapes_and_types_are_refused,
        the_handle_is_lent_on_its_stream,
    ]
}

fn a_zero_alpha_keeps_the_bias_and_the_activation() -> Outcome {
    let (blas, stream) = open()?;
    let nans = stream.upload(&vec![f32::NAN; 64 * 4096])?;
    for [m, n, k] in [[16, 16, 16], [1, 4096, 64], [300, 1, 16], [1, 1, 16], [1, 64, 0], [64, 1, 0]]
    {
        let bias = stream.upload(&vec![10.0_f32; n])?;
        let keep = Product::new(Precision::F32).alpha(0.0).beta(1.0);
        for (product, expected) in
            [(keep.bias(&bias), 9.0), (keep.activation(Activation::Relu), 0.0)]
        {
            let mut out = stream.upload(&vec![-1.0_f32; m * n])?;
            blas.matmul(
                &stream,
                MatrixMut::new(&mut out, Layout::row_major(m, n))?,
                Matrix::new(&nans, Layout::row_major(m, k))?,
                Matrix::new(&nans, Layout::row_major(k, n))?,
                product,
            )?;
            assert_same(&stream.download(&out)?, &vec![expected; m * n], ([m, n, k], product));
        }
    }
    Ok(())
}

fn empty_products_and_long_batches_are_right() -> Outcome {
    let (blas, stream) = open()?;
    let (none, mut out) = (stream.alloc::<f32>(0)?, stream.upload(&[2.0_f32, 4.0, 6.0, 8.0])?);
    let mut multiply = |[m, n, k]: [usize; 3], product: Product<'_, f32>| {
        let [a, b] = [(m, k), (k, n)].map(|it| Matrix::new(&none, Layout::row_major(it.0, it.1)));
        blas.matmul(&stream, MatrixMut::new(&mut out, Layout::row_major(m, n))?, a?, b?, product)?;
        stream.download(&out)
    };
    let plain = Product::new(Precision::F32);
    assert_eq!(multiply([0, 2, 0], plain)?, [2.0, 4.0, 6.0, 8.0]);
    assert_eq!(multiply([2, 2, 0], plain.beta(0.5))?, [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(multiply([1, 2, 0], plain)?, [0.0, 0.0, 3.0, 4.0]);
    let bias = stream.upload(&[1.0_f32, -5.0])?;
    let biased = plain.beta(1.0).bias(&bias).activation(Activation::Relu);
    assert_eq!(multiply([2, 2, 0], biased)?, [1.0, 0.0, 4.0, 0.0]);

    // More than a grid's third dimension holds, over an output of NaNs.
    let count = 70_000;
    let squares = Vec::from_iter((0..count).flat_map(|at| [at as f32, 0.0, 0.0, 1.0]));
    let (a, mut out) = (stream.upload(&squares)?, stream.upload(&vec![f32::NAN; 4 * count])?);
    let (one, twice) = (Layout::row_major(2, 2), stream.upload(&[2.0_f32, 0.0, 0.0, 2.0])?);
    let (a, b) = (Matrix::new(&a, one.batch(count, 4))?, Matrix::new(&twice, one)?);
    blas.matmul(&stream, MatrixMut::new(&mut out, one.batch(count, 4))?, a, b, plain)?;
    assert!(stream.download(&out)?.into_iter().eq(squares.iter().map(|it| 2.0 * it)));
    Ok(())
}

/// With all else aligned, cuBLAS could choose a kernel that faults on the one odd address.
fn check_odd_alone<T: Float + Number>(blas: &Blas, stream: &Stream, side: usize) -> Result<()> {
    let len = 2 * (side + 1) * (side + 1);
    let ones = upload::<T>(stream, &vec![1.0; len])?;
    let precision = match size_of::<T>() {
        8 => Precision::F64,
        4 => Precision::Tf32,
        _ => Precision::F32,
    };
    // The start, the stride and the batch stride of each matrix, and then the start of the bias.
    for (odd, is_transposed) in (0..10).flat_map(|odd| [(odd, false), (odd, true)]) {
        let extra = |at| usize::from(at == odd);
        let stride = |matrix: usize| side + extra(3 * matrix + 1);
        let step = |matrix: usize| side * stride(matrix) + extra(3 * matrix + 2);
        let [a, b, c] =
            [0, 1, 2].map(|at| Layout::row_major(side, side).stride(stride(at)).batch(2, step(at)));
        let (b, mut out) =
            (if is_transposed { b.transposed() } else { b }, stream.zeros::<T>(len)?);
        let (plain, bias) = (Product::new(precision), ones.slice(1..=side)?);
        blas.matmul(
            stream,
            MatrixMut::new(out.slice_mut(extra(6)..)?, c)?,
            Matrix::new(ones.slice(extra(0)..)?, a)?,
            Matrix::new(ones.slice(extra(3)..)?, b)?,
            if odd == 9 { plain.bias(bias) } else { plain },
        )?;
        let mut expected = vec![0.0; len];
        for row in 0..2 * side {
            let start = extra(6) + row / side * step(2) + row % side * stride(2);
            expected[start..start + side].fill((side + extra(9)) as f64);
        }
        let what = (std::any::type_name::<T>(), side, odd, is_transposed);
        assert_same(&download(stream, &out)?, &expected, what);
    }
    Ok(())
}

fn each_start_and_stride_may_be_odd_alone() -> Outcome {
    let (blas, stream) = open()?;
    for side in [16, 128] {
        check_odd_alone::<bf16>(&blas, &stream, side)?;
        check_odd_alone::<f32>(&blas, &stream, side)?;
        check_odd_alone::<f64>(&blas, &stream, side)?;
    }
    Ok(())
}

/// Attention's second product, from and into `[tokens, heads, width]`.
fn heads_are_written_side_by_side() -> Outcome {
    let ((blas, stream), rng) = (open()?, &mut Rng::with_seed(3));
    let (tokens, heads, width) = (19, 4, 16);
    let scores = random::<bf16>(rng, heads * tokens * tokens);
    let values = random::<bf16>(rng, tokens * heads * width);
    let element = |at: usize| {
        let (token, head, column) =
            (at / (heads * width), at / width % heads, at % (heads * width));
        let row = &scores[(head * tokens + token) * tokens..][..tokens];
        row.iter().enumerate().map(|(l, score)| score * values[l * heads * width + column]).sum()
    };
    let expected = Vec::from_iter((0..values.len()).map(element));
    let (scores, values) = (upload::<bf16>(&stream, &scores)?, upload::<bf16>(&stream, &values)?);
    let mut out = stream.alloc::<bf16>(values.len())?;
    let by_head = Layout::row_major(tokens, width).stride(heads * width).batch(heads, width);
    blas.matmul(
        &stream,
        MatrixMut::new(&mut out, by_head)?,
        Matrix::new(&scores, Layout::row_major(tokens, tokens).batch(heads, tokens * tokens))?,
        Matrix::new(&values, by_head)?,
        Product::new(Precision::F32),
    )?;
    assert_close::<bf16>(&download(&stream, &out)?, &expected, 1e-5, "heads");
    Ok(())
}

fn precision_is_what_was_asked_for() -> Outcome {
    let (blas, stream) = open()?;
    // TF32 rounds this to 1.
    let (n, value) = (512, 1.0 + 2.0_f32.powi(-14));
    let (a, b) = (stream.upload(&vec![value; n * n])?, stream.upload(&vec![1.0_f32; n * n])?);
    let (square, mut out) = (Layout::row_major(n, n), stream.alloc::<f32>(n * n)?);
    let (a, b) = (Matrix::new(&a, square)?, Matrix::new(&b, square)?);
    let rounded = if stream.device().compute_capability().0 >= 8 { 1.0 } else { value };
    for (precision, input) in [(Precision::F32, value), (Precision::Tf32, rounded)] {
        blas.matmul(&stream, MatrixMut::new(&mut out, square)?, a, b, Product::new(precision))?;
        assert_eq!(stream.download(&out)?[7], n as f32 * input, "{precision:?}");
    }

    // A long sum is split. Its parts overflow `f16`, and the whole does not.
    let (n, k) = (16, 1 << 16);
    let halves = (0..n * k).map(|at| if at % k < k / 2 { 128.0 } else { -128.0 });
    let a = upload::<f16>(&stream, &Vec::from_iter(halves))?;
    let (b, wide) = (upload::<f16>(&stream, &vec![2.0; n * k])?, Layout::row_major(n, k));
    let (a, b) = (Matrix::new(&a, wide)?, Matrix::new(&b, wide.transposed())?);
    let (square, mut out) = (Layout::row_major(n, n), stream.alloc::<f16>(n * n)?);
    blas.matmul(&stream, MatrixMut::new(&mut out, square)?, a, b, Product::new(Precision::F32))?;
    assert_eq!(download(&stream, &out)?, vec![0.0; n * n]);
    Ok(())
}

/// Random normal 8-bit floats with `mantissa` bits, and their values.
fn random_fp8(rng: &mut Rng, len: usize, mantissa: u8) -> (Vec<u8>, Vec<f64>) {
    let bias = (1 << (6 - mantissa)) - 1;
    let one = |_| {
        let (sign, exponent, fraction) = (rng.u8(..2), bias - rng.u8(..3), rng.u8(..1 << mantissa));
        let size = 1.0 + f64::from(fraction) / f64::from(1 << mantissa);
        let value = (1.0 - 2.0 * f64::from(sign)) * size / f64::from(1 << (bias - exponent));
        (sign << 7 | exponent << mantissa | fraction, value)
    };
    (0..len).map(one).unzip()
}

fn fp8_products_are_scaled() -> Outcome {
    let ((blas, stream), rng) = (open()?, &mut Rng::with_seed(4));
    let (n, k, scales) = (48, 64, stream.upload(&[[0.5_f32; 4], [3.0; 4], [0.25; 4]].concat())?);
    // The same plan meets other scales.
    for (m, first, scale) in [(5, 0, 1.5), (5, 4, 0.75), (64, 0, 1.5)] {
        let ((x, x_values), (w, w_values)) = (random_fp8(rng, m * k, 2), random_fp8(rng, n * k, 3));
        let bias = random::<bf16>(rng, n);
        let sum = |at| (0..k).map(move |l| (at / n * k + l, at % n * k + l));
        let sum = |at| sum(at).map(|(x, w): (usize, usize)| x_values[x] * w_values[w]).sum::<f64>();
        let expected = Vec::from_iter((0..m * n).map(|at| scale * sum(at) + bias[at % n]));

        let (x, w, bias) =
            (stream.upload(&x)?, stream.upload(&w)?, upload::<bf16>(&stream, &bias)?);
        let x = Matrix::new(x.view().cast::<F8E5M2>()?, Layout::row_major(m, k))?;
        let w = w.view().cast::<F8E4M3>()?;
        let (x_scale, w_scale) =
            (scales.slice(first..=first)?, scales.slice(first + 4..first + 5)?);
        let product = Product::new(Precision::F32).scales(x_scale, w_scale).bias(&bias);
        let mut out = stream.alloc::<bf16>(m * n)?;
        let mut multiply = |layout, product| {
            let out = MatrixMut::new(&mut out, Layout::row_major(m, n))?;
            blas.matmul(&stream, out, x, Matrix::new(w, layout)?, product)
        };
        multiply(Layout::column_major(k, n), product)?;
        let odd = product.scales(x_scale, scales.slice(1..2)?);
        refused(multiply(Layout::column_major(k, n), odd), InvalidInput, &["16 bytes"]);
        if stream.device().compute_capability().0 == 9 {
            refused(multiply(Layout::row_major(k, n), product), Unsupported, &["8-bit"]);
        }
        assert_close::<bf16>(&download(&stream, &out)?, &expected, 0.02, "fp8");
    }
    Ok(())
}

fn fp8_products_into_f32_keep_every_bit_of_the_bias() -> Outcome {
    const ONE: F8E4M3 = F8E4M3(0x38);
    const N: usize = 32;
    let (blas, stream) = open()?;
    let ones = stream.upload(&[ONE; N * N])?;
    let scales = stream.upload(&[0.5_f32; 8])?;
    // `bf16` holds none of these.
    let bias_values = Vec::from_iter((0..N).map(|column| 2.0_f32.powi(-12) - column as f32 - 1.0));
    let bias = stream.upload(&bias_values)?;
    let plain = Product::new(Precision::F32).scales(scales.slice(..1)?, scales.slice(4..5)?);
    for (m, k, batch) in [(N, N, 1), (1, N, 1), (5, 16, 3), (N, 0, 1)] {
        for (beta, has_relu) in [(0.0, false), (0.0, true), (2.0, true)] {
            let mut product = plain.beta(f64::from(beta)).bias(&bias);
            if has_relu {
                product = product.activation(Activation::Relu);
            }
            let mut out = stream.upload(&vec![3.0_f32; batch * m * N])?;
            let (graph, ()) = stream.capture(|stream| {
                blas.matmul(
                    stream,
                    MatrixMut::new(&mut out, Layout::row_major(m, N).batch(batch, m * N))?,
                    Matrix::new(&ones, Layout::row_major(m, k).batch(batch, m * k))?,
                    Matrix::new(&ones, Layout::column_major(k, N))?,
                    product,
                )
            })?;
            stream.replay(&graph)?;
            let element = |bias: &f32| {
                let sum = k as f32 / 4.0 + beta * 3.0 + bias;
                if has_relu { sum.max(0.0) } else { sum }
            };
            let expected = Vec::from_iter(bias_values.iter().map(element)).repeat(batch * m);
            assert_same(&stream.download(&out)?, &expected, (m, k, product));
        }
    }
    Ok(())
}

fn vector_operations_keep_special_values() -> Outcome {
    let (blas, stream) = open()?;
    let values = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 2.0];
    let x = upload::<f32>(&stream, &values)?;
    for factor in [0.0, 1.0, -2.0, f32::INFINITY, f32::NAN] {
        let on_device = stream.upload(&[factor])?;
        for alpha in [Scalar::from(factor), Scalar::from(on_device.view())] {
            let what = format!("{factor} as {alpha:?}");
            let scaled = values.map(|value| f64::from(factor) * value);
            let mut y = upload::<f32>(&stream, &values)?;
            blas.scale(&stream, &mut y, alpha)?;
            assert_close::<f32>(&download(&stream, &y)?, &scaled, 0.0, &format!("scale by {what}"));

            let mut y = stream.zeros::<f32>(values.len())?;
            blas.axpy(&stream, &mut y, alpha, &x)?;
            let expected = if factor == 0.0 { [0.0; 4] } else { scaled };
            assert_close::<f32>(
                &download(&stream, &y)?,
                &expected,
                0.0,
                &format!("axpy of {what}"),
            );
        }
    }
    // The squares of the last two pairs are out of `f32`'s range.
    let mut norm = stream.alloc::<f32>(1)?;
    for [a, b] in [[f64::NAN, 1.0], [f64::NEG_INFINITY, 1.0], [3e30, 4e30], [3e-30, 4e-30]] {
        blas.norm(&stream, &mut norm, &upload(&stream, &[a, b])?)?;
        let expected = a.hypot(b);
        assert_close::<f32>(&download(&stream, &norm)?, &[expected], expected * 1e-6, "a norm");
    }
    Ok(())
}

fn check_vectors<T: Float<Compute: Number> + Number>(blas: &Blas, stream: &Stream) -> Result<()> {
    let (rng, name) = (&mut Rng::with_seed(5), std::any::type_name::<T>());
    let compute = T::Compute::EPSILON;
    for len in [0, 1, 37, 100_003] {
        let (x_values, y_values) = (random::<T>(rng, len + 1), random::<T>(rng, len));
        let (x, mut y) = (upload::<T>(stream, &x_values)?, upload::<T>(stream, &y_values)?);
        let (x, x_values, what) = (x.slice(1..)?, &x_values[1..], format!("{len} of {name}"));
        let dot = |y: &[f64]| x_values.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();

        let mut results = upload::<T>(stream, &[7.0, 7.0])?;
        blas.dot(stream, results.slice_mut(..1)?, x, &y)?;
        blas.norm(stream, results.slice_mut(1..)?, x)?;
        let (expected, sums) = ([dot(&y_values), dot(x_values).sqrt()], 50.0 * (len as f64).sqrt());
        assert_close::<T>(&download(stream, &results)?, &expected, sums * compute, &what);

        let on_device = upload::<T::Compute>(stream, &[-0.5])?;
        blas.scale(stream, &mut y, T::Compute::of(4.0))?;
        blas.scale(stream, &mut y, on_device.view())?;
        blas.axpy(stream, &mut y, T::Compute::of(2.0), x)?;
        blas.axpy(stream, &mut y, on_device.view(), x)?;
        let expected =
            Vec::from_iter(x_values.iter().zip(&y_values).map(|(x, y)| 1.5 * x - 2.0 * y));
        assert_close::<T>(&download(stream, &y)?, &expected, 4.0 * T::EPSILON, &what);
    }

    let (rows, columns, stride) = (33, 71, 75);
    let (a, x) = (random::<T>(rng, rows * stride), random::<T>(rng, columns));
    let row = |row: &[f64]| row.iter().zip(&x).map(|(a, x)| a * x).sum();
    let expected = Vec::from_iter(a.chunks(stride).map(row));
    let (a, x, mut y) = (upload::<T>(stream, &a)?, upload(stream, &x)?, stream.alloc::<T>(rows)?);
    let a = Matrix::new(&a, Layout::row_major(rows, columns).stride(stride))?;
    let precision = if size_of::<T>() == 8 { Precision::F64 } else { Precision::F32 };
    blas.matvec(stream, &mut y, a, &x, Product::new(precision))?;
    assert_close::<T>(&download(stream, &y)?, &expected, 100.0 * compute, name);
    Ok(())
}

fn vector_operations_match_the_host() -> Outcome {
    let (blas, stream) = open()?;
    check_vectors::<f16>(&blas, &stream)?;
    check_vectors::<bf16>(&blas, &stream)?;
    check_vectors::<f32>(&blas, &stream)?;
    Ok(check_vectors::<f64>(&blas, &stream)?)
}

fn empty_sums_are_captured_with_no_copy() -> Outcome {
    let (blas, stream) = open()?;
    let (none, mut out) = (stream.alloc::<f64>(0)?, stream.upload(&[7.0; 3])?);
    let (graph, ()) = stream.capture(|stream| {
        blas.dot(stream, out.slice_mut(..1)?, &none, &none)?;
        blas.norm(stream, out.slice_mut(1..2)?, &none)?;
        let a = Matrix::new(&none, Layout::row_major(1, 0))?;
        blas.matvec(stream, out.slice_mut(2..)?, a, &none, Product::new(Precision::F64))
    })?;
    assert_eq!(graph.node_counts()?.copies, 0);
    stream.replay(&graph)?;
    assert_eq!(stream.download(&out)?, [0.0; 3]);
    Ok(())
}

fn vectors_count_past_32_bits_or_are_refused() -> Outcome {
    let (blas, stream) = open()?;
    let (len, most) = ((1 << 32) + 1, i32::MAX as usize);
    let (mut x, mut sums) = (stream.zeros::<bf16>(len)?, stream.alloc(2)?);
    for at in [most - 1, len - 1] {
        stream.fill(x.slice_mut(at..=at)?, bf16::ONE)?;
    }
    blas.scale(&stream, &mut x, 3.0)?;
    blas.dot(&stream, sums.slice_mut(..1)?, &x, &x)?;
    blas.norm(&stream, sums.slice_mut(1..)?, x.slice(..most)?)?;
    assert_eq!(download(&stream, &sums)?, [18.0, 3.0]);
    refused(blas.norm(&stream, sums.slice_mut(1..)?, &x), InvalidInput, &["2147483647"]);
    Ok(())
}

fn bad_shapes_and_types_are_refused() -> Outcome {
    let (blas, stream) = open()?;
    let (input, mut out) = (stream.zeros::<f32>(24)?, stream.upload(&[5.0_f32; 24])?);
    let (rows, plain) = (Layout::row_major, Product::new(Precision::F32));
    refused(Matrix::new(&input, rows(5, 5)), InvalidInput, &["5x5", "25", "24"]);
    refused(Matrix::new(&input, rows(2, 5).stride(4)), InvalidInput, &["stride", "5"]);
    refused(MatrixMut::new(&mut out, rows(2, 2).batch(2, 3)), InvalidInput, &["overlap"]);
    let mut multiply = |[c, a, b]: [Layout; 3], product, words: &[&str]| -> Result<()> {
        let (a, b) = (Matrix::new(&input, a)?, Matrix::new(&input, b)?);
        let outcome = blas.matmul(&stream, MatrixMut::new(&mut out, c)?, a, b, product);
        refused(outcome, InvalidInput, words);
        Ok(())
    };
    let (good, one) = ([rows(2, 4), rows(2, 3), rows(3, 4)], input.slice(..1)?);
    multiply([good[0], good[1], rows(2, 4)], plain, &["2x3", "2x4"])?;
    multiply([rows(4, 2), good[1], good[2]], plain, &["4x2"])?;
    multiply([good[0], good[1].batch(2, 6), good[2]], plain, &["batch of 2"])?;
    multiply(good, plain.bias(one), &["bias", "needs 4"])?;
    multiply(good, plain.scales(one, one), &["8-bit"])?;
    multiply(good, Product::new(Precision::F64), &["F32", "F64"])?;
    refused(blas.axpy(&stream, &mut out, 1.0, one), InvalidInput, &["24", "1"]);
    refused(blas.scale(&stream, &mut out, input.view()), InvalidInput, &["factor", "24"]);
    refused(blas.norm(&stream, &mut out, &input), InvalidInput, &["result", "24"]);
    assert_eq!(stream.download(&out)?, [5.0; 24]);
    Ok(())
}

fn the_handle_is_lent_on_its_stream() -> Outcome {
    let (blas, stream) = open()?;
    let (mut x, mut y) = (stream.upload(&[1.0_f32, 2.0])?, stream.upload(&[3.0_f32, 4.0])?);
    let (graph, ()) = stream.capture(|stream| {
        blas.lend(stream, [Loan::write(&mut x), Loan::write(&mut y)], |handle, [x, y]| {
            call!(cublasSswap(handle, 2, x as _, 1, y as _, 1));
        })
    })?;
    drop(blas);
    assert_eq!(stream.download(&x)?, [1.0, 2.0]);
    stream.replay(&graph)?;
    assert_eq!([stream.download(&x)?, stream.download(&y)?], [[3.0, 4.0], [1.0, 2.0]]);
    Ok(())
}
