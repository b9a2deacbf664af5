//! The source of the generator's kernels, as PTX that the driver compiles. No FFI here.
//!
//! Each thread computes one Philox block of four 32-bit words in `%w0` to `%w3`, turns them into four
//! 32-bit or two 64-bit numbers in the same registers, and stores the words that are in the output.

use std::f64::consts::{LN_2, TAU};

use super::position::SUBSEQUENCES;

/// What a kernel writes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Output {
    Bits,
    Uniform(Real),
    Normal(Real),
}

#[derive(Clone, Copy, Debug)]
pub enum Real {
    F32,
    F64,
}

impl Output {
    pub(super) const ALL: [Self; 5] = [
        Self::Bits,
        Self::Uniform(Real::F32),
        Self::Uniform(Real::F64),
        Self::Normal(Real::F32),
        Self::Normal(Real::F64),
    ];

    /// Its place in [`Self::ALL`].
    pub(super) fn index(self) -> usize {
        match self {
            Self::Bits => 0,
            Self::Uniform(real) => 1 + real as usize,
            Self::Normal(real) => 3 + real as usize,
        }
    }

    pub(super) fn kernel_name(self) -> String {
        match self {
            Self::Bits => "cuda_rt_random_bits".into(),
            Self::Uniform(real) => format!("cuda_rt_uniform_{}", real.name()),
            Self::Normal(real) => format!("cuda_rt_normal_{}", real.name()),
        }
    }

    /// The words in one number.
    pub(super) fn width(self) -> u64 {
        match self {
            Self::Bits | Self::Uniform(Real::F32) | Self::Normal(Real::F32) => 1,
            Self::Uniform(Real::F64) | Self::Normal(Real::F64) => 2,
        }
    }
}

impl Real {
    fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
        }
    }

    /// How many fit in a Philox block.
    fn per_block(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F64 => 2,
        }
    }

    /// How many terms of each series reach this type's precision.
    fn terms(self) -> u32 {
        match self {
            Self::F32 => 7,
            Self::F64 => 12,
        }
    }

    /// A constant in PTX's exact notation.
    fn constant(self, value: f64) -> String {
        match self {
            Self::F32 => format!("0f{:08X}", (value as f32).to_bits()),
            Self::F64 => format!("0d{:016X}", value.to_bits()),
        }
    }
}

/// A module with a kernel for each [`Output`].
pub(super) fn source() -> String {
    let kernels = Output::ALL.map(kernel).concat();
    format!(".version 7.0\n.target sm_50\n.address_size 64\n{kernels}")
}

/// The parameters are those of `kernels::Fill`.
fn kernel(output: Output) -> String {
    let name = output.kernel_name();
    let width = output.width();
    // The driver's compiler does not turn a 64-bit division into a shift.
    let width_bits = width.ilog2();
    let subsequence_bits = SUBSEQUENCES.ilog2();
    let (real, conversion) = match output {
        Output::Bits => (Real::F32, String::new()),
        Output::Uniform(real) => (real, to_uniform(real) + &to_words(real)),
        Output::Normal(real) => (real, to_uniform(real) + &to_normal(real) + &to_words(real)),
    };
    let real = real.name();
    let rounds = PHILOX_ROUND.repeat(10);
    let single_stores = [0, 1, 2, 3].map(store_if_inside).concat();
    format!(
        "
.visible .entry {name}(
    .param .u64 out, .param .u64 words, .param .u64 seed, .param .u64 first_round,
    .param .u64 first_word, .param .f64 mean, .param .f64 deviation)
{{
    .reg .pred %yes;
    .reg .b32 %w<4>, %key<2>, %high<2>, %low<2>, %shift;
    .reg .b64 %block, %first_word, %at, %words, %counter, %place, %address, %a, %b;
    .reg .f32 %single;
    .reg .f64 %double;
    .reg .{real} %x<4>, %halvings, %ratio, %square, %sum, %radius, %angle, %mean, %deviation;

    // The block's number in the run, and where its first word goes. That may be before the output.
    mov.u32 %w0, %ctaid.x;
    mov.u32 %w1, %ntid.x;
    mov.u32 %w2, %tid.x;
    cvt.u64.u32 %block, %w2;
    mad.wide.u32 %block, %w0, %w1, %block;
    ld.param.u64 %first_word, [first_word];
    shr.u64 %a, %first_word, 2;
    add.u64 %block, %block, %a;
    mul.lo.u64 %at, %block, 4;
    sub.u64 %at, %at, %first_word;

    // The subsequences take turns, and each gives four numbers.
    ld.param.u64 %counter, [first_round];
    shr.u64 %a, %block, {width_bits} + {subsequence_bits};
    mad.lo.u64 %counter, %a, {width}, %counter;
    and.b64 %a, %block, {width} - 1;
    add.u64 %counter, %counter, %a;
    mov.b64 {{%w0, %w1}}, %counter;
    shr.u64 %a, %block, {width_bits};
    and.b64 %a, %a, {SUBSEQUENCES} - 1;
    mov.b64 {{%w2, %w3}}, %a;
    ld.param.u64 %a, [seed];
    mov.b64 {{%key0, %key1}}, %a;
{rounds}
{conversion}

    ld.param.u64 %words, [words];
    ld.param.u64 %address, [out];
    mad.lo.u64 %address, %at, 4, %address;
    and.b64 %a, %address, 15;
    setp.eq.u64 %yes, %a, 0;
    setp.ge.and.s64 %yes, %at, 0, %yes;
    add.u64 %place, %at, 4;
    setp.le.and.s64 %yes, %place, %words, %yes;
    @%yes st.global.v4.b32 [%address], {{%w0, %w1, %w2, %w3}};
    @%yes ret;
{single_stores}
    ret;
}}
"
    )
}

/// One round of Philox 4x32, by Salmon, Moraes, Dror and Shaw.
const PHILOX_ROUND: &str = "
    mul.wide.u32 %a, %w0, 0xD2511F53;
    mul.wide.u32 %b, %w2, 0xCD9E8D57;
    mov.b64 {%low0, %high0}, %a;
    mov.b64 {%low1, %high1}, %b;
    xor.b32 %w0, %high1, %w1;
    xor.b32 %w0, %w0, %key0;
    mov.b32 %w1, %low1;
    xor.b32 %w2, %high0, %w3;
    xor.b32 %w2, %w2, %key1;
    mov.b32 %w3, %low0;
    add.u32 %key0, %key0, 0x9E3779B9;
    add.u32 %key1, %key1, 0xBB67AE85;";

/// A place before the output is a very large unsigned number.
fn store_if_inside(word: usize) -> String {
    format!(
        "
    add.u64 %place, %at, {word};
    setp.lt.u64 %yes, %place, %words;
    @%yes st.global.b32 [%address + 4 * {word}], %w{word};"
    )
}

/// From the words to numbers above 0 and up to 1, in `%x0` and on.
fn to_uniform(real: Real) -> String {
    let number = |x: usize| match real {
        Real::F32 => {
            let step = real.constant(0.5_f64.powi(32));
            let half_step = real.constant(0.5_f64.powi(33));
            format!(
                "
    cvt.rn.f32.u32 %x{x}, %w{x};
    fma.rn.f32 %x{x}, %x{x}, {step}, {half_step};"
            )
        }
        Real::F64 => {
            let step = real.constant(0.5_f64.powi(53));
            let half_step = real.constant(0.5_f64.powi(54));
            let low = 2 * x;
            let high = low + 1;
            format!(
                "
    cvt.u64.u32 %a, %w{low};
    cvt.u64.u32 %b, %w{high};
    shl.b64 %b, %b, 21;
    xor.b64 %a, %a, %b;
    cvt.rn.f64.u64 %x{x}, %a;
    fma.rn.f64 %x{x}, %x{x}, {step}, {half_step};"
            )
        }
    };
    (0..real.per_block()).map(number).collect()
}

fn to_words(real: Real) -> String {
    let number = |x: usize| match real {
        Real::F32 => format!("\n    mov.b32 %w{x}, %x{x};"),
        Real::F64 => format!("\n    mov.b64 {{%w{}, %w{}}}, %x{x};", 2 * x, 2 * x + 1),
    };
    (0..real.per_block()).map(number).collect()
}

/// From uniform numbers to normal ones, pair by pair.
fn to_normal(real: Real) -> String {
    let convert = match real {
        Real::F32 => "cvt.rn.f32.f64",
        Real::F64 => "mov.f64",
    };
    let pairs: String = (0..real.per_block()).step_by(2).map(|x| box_muller(real, x)).collect();
    format!(
        "
    ld.param.f64 %double, [mean];
    {convert} %mean, %double;
    ld.param.f64 %double, [deviation];
    {convert} %deviation, %double;{pairs}"
    )
}

/// Replaces the pair `(u, v)` at `first` with `sqrt(-2 ln u)` times the sine and the cosine of `2πv`.
///
/// PTX has only rough logarithms and sines, and none for `f64`. So these are sums of series.
fn box_muller(real: Real, first: usize) -> String {
    let u = format!("%x{first}");
    let v = format!("%x{}", first + 1);
    let t = real.name();
    let to_single = match real {
        Real::F32 => "mov.f32",
        Real::F64 => "cvt.rn.f32.f64",
    };
    let [one, minus_half, two, minus_four] = [1.0, -0.5, 2.0, -4.0].map(|x| real.constant(x));
    let two_ln_2 = real.constant(2.0 * LN_2);
    let tau = real.constant(TAU);
    let factorial = |n: u32| (1..=n).map(f64::from).product::<f64>();
    let sign = |k: u32| if k.is_multiple_of(2) { 1.0 } else { -1.0 };
    let atanh_series = series(real, |k| 1.0 / f64::from(2 * k + 1));
    let sine_series = series(real, |k| sign(k) / factorial(2 * k + 1));
    let cosine_series = series(real, |k| sign(k) / factorial(2 * k));
    format!(
        "
    // Double u until it is near 1. Then ln u = 2 atanh((u - 1) / (u + 1)) - halvings * ln 2.
    {to_single} %single, {u};
    lg2.approx.f32 %single, %single;
    neg.f32 %single, %single;
    cvt.rni.u32.f32 %shift, %single;
    cvt.rn.{t}.u32 %halvings, %shift;
    shl.b64 %a, 1, %shift;
    cvt.rn.{t}.u64 %sum, %a;
    mul.rn.{t} {u}, {u}, %sum;
    sub.rn.{t} %ratio, {u}, {one};
    add.rn.{t} %sum, {u}, {one};
    div.rn.{t} %ratio, %ratio, %sum;
    mul.rn.{t} %square, %ratio, %ratio;{atanh_series}
    mul.rn.{t} %sum, %sum, %ratio;
    mul.rn.{t} %radius, %halvings, {two_ln_2};
    fma.rn.{t} %radius, %sum, {minus_four}, %radius;
    sqrt.rn.{t} %radius, %radius;

    // Take whole half turns out of v. An odd number of them changes both signs.
    mul.rn.{t} %sum, {v}, {two};
    cvt.rni.{t}.{t} %sum, %sum;
    setp.eq.{t} %yes, %sum, {one};
    @%yes neg.{t} %radius, %radius;
    fma.rn.{t} %angle, %sum, {minus_half}, {v};
    mul.rn.{t} %angle, %angle, {tau};
    mul.rn.{t} %square, %angle, %angle;{sine_series}
    mul.rn.{t} %sum, %sum, %angle;
    mul.rn.{t} %sum, %sum, %radius;
    fma.rn.{t} {u}, %sum, %deviation, %mean;{cosine_series}
    mul.rn.{t} %sum, %sum, %radius;
    fma.rn.{t} {v}, %sum, %deviation, %mean;"
    )
}

/// Sets `%sum` to the sum of `coefficient(k)` times the `k`th power of `%square`, by Horner's rule.
fn series(real: Real, coefficient: impl Fn(u32) -> f64) -> String {
    let t = real.name();
    let last = real.terms() - 1;
    let mut text = format!("\n    mov.{t} %sum, {};", real.constant(coefficient(last)));
    for k in (0..last).rev() {
        text +=
            &format!("\n    fma.rn.{t} %sum, %sum, %square, {};", real.constant(coefficient(k)));
    }
    text
}
