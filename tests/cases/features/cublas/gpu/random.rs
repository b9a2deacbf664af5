//! Products with random shapes, layouts, options and special values, against the host's.

use cuda_rt::cublas::{
    Activation, Blas, Element, Float, Layout, Matrix, MatrixMut, Precision, Product,
};
use cuda_rt::half::{bf16, f16};
use cuda_rt::{Result, Stream};
use cuda_tests::{Case, Outcome, cases};
use fastrand::Rng;

use super::open;
use crate::checks::{Number, assert_close, download, random, upload};

pub fn cases() -> Vec<Case> {
    cases![
        products_match_the_host,
        nans_and_infinities_reach_only_their_own_elements,
        products_match_the_host_in_each_partition,
    ]
}

/// What the matrices hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Values {
    Finite,
    /// A few are NaN or infinite.
    Special,
}

/// A random layout, at a random offset, with its data on the host.
struct Operand {
    layout: Layout,
    offset: usize,
    is_row_major: bool,
    /// From one matrix, row and column to the next.
    steps: [usize; 3],
    values: Vec<f64>,
}

impl Operand {
    fn new<T: Number>(rng: &mut Rng, shape: [usize; 3], is_odd: bool, values: Values) -> Self {
        let [batch, rows, columns] = shape;
        let is_row_major = rng.bool();
        let (lines, line) = if is_row_major { (rows, columns) } else { (columns, rows) };
        let [offset, gap, batch_gap] = [0; 3].map(|_| rng.usize(..4) * if is_odd { 1 } else { 8 });
        let stride = line + gap;
        let step = if batch > 1 { lines * stride + batch_gap } else { 0 };
        let (layout, steps) = match is_row_major {
            true => (Layout::row_major(rows, columns), [step, stride, 1]),
            false => (Layout::column_major(rows, columns), [step, 1, stride]),
        };
        let len = offset + (batch - 1) * step + lines.saturating_sub(1) * stride + line;
        let layout = layout.stride(stride).batch(batch, step);
        Self { layout, offset, is_row_major, steps, values: numbers::<T>(rng, len, values) }
    }

    fn place(&self, index: [usize; 3]) -> usize {
        self.offset + index.iter().zip(self.steps).map(|(at, step)| at * step).sum::<usize>()
    }
}

fn numbers<T: Number>(rng: &mut Rng, len: usize, values: Values) -> Vec<f64> {
    let mut numbers = random::<T>(rng, len);
    if values == Values::Special && len > 0 {
        for special in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0] {
            if rng.bool() {
                numbers[rng.usize(..len)] = special;
            }
        }
    }
    numbers
}

fn activate(activation: Option<Activation>, x: f64) -> f64 {
    let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
    match activation {
        Some(Activation::Relu) if x.is_nan() => x,
        Some(Activation::Relu) => x.max(0.0),
        Some(_) => 0.5 * x * (1.0 + inner.tanh()),
        None => x,
    }
}

/// A factor of 0 hides even a NaN.
fn times(factor: f64, x: f64) -> f64 {
    if factor == 0.0 { 0.0 } else { factor * x }
}

/// cuBLAS loads aligned words of up to 16 bytes, so it may read the rest of an input's last word.
/// NaNs there show that it does not use them, and the sanitizer still sees any read beyond.
fn padded_to_a_word<T>(values: &[f64]) -> Vec<f64> {
    let mut padded = values.to_vec();
    padded.resize(values.len().next_multiple_of(16 / size_of::<T>()), f64::NAN);
    padded
}

/// One product with random shapes, layouts and options. The gaps in its output must not change.
pub fn check_product<A: Element + Number, T: Float + Number>(
    blas: &Blas,
    stream: &Stream,
    rng: &mut Rng,
    precision: Precision,
    values: Values,
) -> Result<()> {
    let is_odd = rng.bool();
    let batch = if rng.bool() { 1 } else { 3 };
    let [m, n, k] = [0; 3].map(|_| match (rng.u8(..6), is_odd) {
        (0, _) => 1,
        (_, true) => rng.usize(2..70),
        (_, false) => rng.usize(1..9) * 8,
    });
    let k = if rng.u8(..10) == 0 { 0 } else { k };
    let a_batch = if rng.bool() { batch } else { 1 };
    let a = Operand::new::<A>(rng, [a_batch, m, k], is_odd, values);
    let b = Operand::new::<A>(rng, [batch, k, n], is_odd, values);
    let out = Operand::new::<T>(rng, [batch, m, n], is_odd, values);
    let alpha = [0.0, 1.0, 1.5, -1.0][rng.usize(..4)];
    let beta = [0.0, 1.0, -0.5][rng.usize(..3)];
    let activation = [None, None, Some(Activation::Relu), Some(Activation::Gelu)][rng.usize(..4)];
    let is_row_major = out.is_row_major;
    let bias_len = if is_row_major { n } else { m };
    let bias = rng.bool().then(|| numbers::<T>(rng, out.offset + bias_len, values));

    let mut expected = out.values.clone();
    for [at, i, j] in (0..batch * m * n).map(|it| [it / (m * n), it / n % m, it % n]) {
        let term = |l| a.values[a.place([at, i, l])] * b.values[b.place([at, l, j])];
        let bias =
            bias.as_ref().map_or(0.0, |it| it[out.offset + if is_row_major { j } else { i }]);
        let element = &mut expected[out.place([at, i, j])];
        let sum = times(alpha, (0..k).map(term).sum()) + times(beta, *element) + bias;
        *element = activate(activation, sum);
    }

    let left = upload::<A>(stream, &padded_to_a_word::<A>(&a.values))?;
    let right = upload::<A>(stream, &padded_to_a_word::<A>(&b.values))?;
    let mut result = upload::<T>(stream, &out.values)?;
    let bias = bias.map(|bias| upload::<T>(stream, &bias)).transpose()?;
    let mut product = Product::new(precision).alpha(alpha).beta(beta);
    product = activation.map_or(product, |activation| product.activation(activation));
    if let Some(bias) = &bias {
        product = product.bias(bias.slice(out.offset..)?);
    }
    let types = std::any::type_name::<(A, T)>();
    let what = format!("{types}: {} by {} into {}, {product:?}", a.layout, b.layout, out.layout);
    let outcome = blas.matmul(
        stream,
        MatrixMut::new(result.slice_mut(out.offset..)?, out.layout)?,
        Matrix::new(left.slice(a.offset..a.values.len())?, a.layout)?,
        Matrix::new(right.slice(b.offset..b.values.len())?, b.layout)?,
        product,
    );
    if let Err(error) = outcome {
        panic!("{what}: {error}");
    }
    let sums = match precision {
        Precision::F64 => 1e-13,
        // Each term may be rounded, or the sum after it.
        Precision::F16 => 2.0 * k as f64 * <f16 as Number>::EPSILON,
        Precision::Bf16 => k as f64 * <bf16 as Number>::EPSILON / 2.0,
        _ => 2e-5,
    };
    // Some kernels round before the epilogue, and GELU's `tanh` is approximate.
    let has_epilogue = beta == 1.0 || bias.is_some() || activation.is_some();
    let epilogue = if has_epilogue { 4.0 * T::EPSILON } else { 0.0 };
    let gelu = if activation == Some(Activation::Gelu) { 2e-3 } else { 0.0 };
    let got = download(stream, &result)?;
    if activation == Some(Activation::Relu) {
        // Some kernels make a NaN 0.
        for (expected, &got) in expected.iter_mut().zip(&got) {
            if expected.is_nan() && got == 0.0 {
                *expected = 0.0;
            }
        }
    }
    assert_close::<T>(&got, &expected, sums + epilogue + gelu, &what);
    Ok(())
}

fn check_each_type(blas: &Blas, stream: &Stream, rounds: usize, values: Values) -> Result<()> {
    let rng = &mut Rng::with_seed(rounds as u64);
    for _ in 0..rounds {
        check_product::<f16, f16>(blas, stream, rng, Precision::F32, values)?;
        check_product::<bf16, bf16>(blas, stream, rng, Precision::F32, values)?;
        check_product::<f16, f32>(blas, stream, rng, Precision::F32, values)?;
        check_product::<bf16, f32>(blas, stream, rng, Precision::F32, values)?;
        check_product::<f32, f32>(blas, stream, rng, Precision::F32, values)?;
        check_product::<f64, f64>(blas, stream, rng, Precision::F64, values)?;
    }
    Ok(())
}

fn products_match_the_host() -> Outcome {
    let (blas, stream) = open()?;
    Ok(check_each_type(&blas, &stream, 120, Values::Finite)?)
}

fn nans_and_infinities_reach_only_their_own_elements() -> Outcome {
    let (blas, stream) = open()?;
    Ok(check_each_type(&blas, &stream, 100, Values::Special)?)
}

fn products_match_the_host_in_each_partition() -> Outcome {
    let (blas, stream) = open()?;
    for part in super::partitioned::smallest_and_largest(stream.device())? {
        check_each_type(&blas, &part.stream()?, 25, Values::Finite)?;
    }
    Ok(())
}
