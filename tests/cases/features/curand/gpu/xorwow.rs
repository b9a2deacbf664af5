//! `Algorithm::Xorwow`, against cuRAND as cudarc 0.19 sets it up.

use cuda_rt::curand::{Algorithm, Generator};
use cuda_rt::{DeviceBuffer, Loan, Result, Stream};
use cuda_sys::curand::*;
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, call, cases, create};

use crate::checks::fill_behind_a_gate;
use crate::support::assert_same;

pub fn cases() -> Vec<Case> {
    cases![
        the_numbers_are_cudarcs,
        a_long_fill_is_one_sequence.alone(),
        fills_never_block.unsanitized()
    ]
}

const SEED: u64 = 0x0123_4567_89ab_cdef;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Bits,
    Uniform,
    UniformDouble,
    Normal,
    NormalDouble,
    LogNormal,
}
use Kind::*;

const FILLS: [Kind; 5] = [Bits, Uniform, UniformDouble, Normal, NormalDouble];

impl Kind {
    /// The 32-bit words in a number.
    fn width(self) -> usize {
        if matches!(self, UniformDouble | NormalDouble) { 2 } else { 1 }
    }
}

/// The words that each draw gives from a generator with the calls of `CudaRng::new`, and no others.
fn as_cudarc(stream: &Stream, draws: &[(Kind, usize)]) -> Result<Vec<DeviceBuffer<u32>>> {
    let raw = stream.lend([], |raw_stream, []| {
        let raw = create!(curandCreateGenerator(curandRngType::CURAND_RNG_PSEUDO_DEFAULT));
        call!(curandSetStream(raw, raw_stream));
        call!(curandSetPseudoRandomGeneratorSeed(raw, SEED));
        raw
    })?;
    let mut results = Vec::new();
    for &(kind, len) in draws {
        // cuRAND refuses an odd count of normal numbers, so its users round up.
        let even = len.next_multiple_of(2);
        let mut out = stream.alloc::<u32>(even * kind.width())?;
        stream.lend([Loan::write(&mut out)], |_, [out]| match kind {
            Bits => call!(curandGenerate(raw, out as _, len)),
            Uniform => call!(curandGenerateUniform(raw, out as _, len)),
            UniformDouble => call!(curandGenerateUniformDouble(raw, out as _, len)),
            Normal => call!(curandGenerateNormal(raw, out as _, even, 1.0, 2.0)),
            NormalDouble => call!(curandGenerateNormalDouble(raw, out as _, even, 1.0, 2.0)),
            LogNormal => call!(curandGenerateLogNormal(raw, out as _, len, 1.0, 2.0)),
        })?;
        results.push(out);
    }
    stream.synchronize()?;
    stream.lend([], |_, []| call!(curandDestroyGenerator(raw)))?;
    Ok(results)
}

/// Draws `len` numbers into `buffer`, after its first `start` numbers.
fn draw(
    generator: &mut Generator,
    stream: &Stream,
    kind: Kind,
    buffer: &mut DeviceBuffer<u32>,
    start: usize,
    len: usize,
) -> Result<()> {
    let out = buffer.slice_mut(start * kind.width()..(start + len) * kind.width())?;
    match kind {
        Bits => generator.bits(stream, out),
        Uniform => generator.uniform::<f32>(stream, out.cast()?),
        UniformDouble => generator.uniform::<f64>(stream, out.cast()?),
        Normal => generator.normal::<f32>(stream, out.cast()?, 1.0, 2.0),
        NormalDouble => generator.normal::<f64>(stream, out.cast()?, 1.0, 2.0),
        LogNormal => generator.lend(stream, [Loan::write(out)], |raw, [out]| {
            call!(curandGenerateLogNormal(raw, out as _, len, 1.0, 2.0));
        }),
    }
}

fn the_numbers_are_cudarcs() -> Outcome {
    let (device, streams, _) = rig()?;
    let mut draws = Vec::new();
    for len in [6, 1, 10_001, 20_000] {
        draws.extend(FILLS.map(|kind| (kind, len)));
        draws.push((LogNormal, 4));
    }
    let expected = as_cudarc(&streams[0], &draws)?;
    let mut generator = Generator::with_algorithm(&device, Algorithm::Xorwow, SEED)?;
    for round in 0..2 {
        for (index, &(kind, len)) in draws.iter().enumerate() {
            let stream = &streams[index % 2];
            let start = if matches!(kind, LogNormal) { 0 } else { round };
            let mut buffer = stream.zeros((start + len + 1) * kind.width())?;
            draw(&mut generator, stream, kind, &mut buffer, start, len)?;

            let mut words = vec![0; start * kind.width()];
            words.extend(stream.download(expected[index].slice(..len * kind.width())?)?);
            words.resize(buffer.len(), 0);
            assert_same(&stream.download(&buffer)?, &words, (round, index, kind, len));
        }
        generator.set_seed(SEED)?;
    }
    Ok(())
}

/// A fill of this length takes two calls of cuRAND.
fn a_long_fill_is_one_sequence() -> Outcome {
    const LEN: usize = (1 << 28) + 10_000;
    let (device, [stream, _], _) = rig()?;
    let draws = [(Uniform, LEN), (Normal, LEN)];
    let expected = as_cudarc(&stream, &draws)?;
    let mut generator = Generator::with_algorithm(&device, Algorithm::Xorwow, SEED)?;
    let mut out = stream.alloc(LEN)?;
    for ((kind, len), expected) in draws.into_iter().zip(&expected) {
        draw(&mut generator, &stream, kind, &mut out, 0, len)?;
        let end = LEN - 20_000..LEN;
        let got = stream.download(out.slice(end.clone())?)?;
        assert_same(&got, &stream.download(expected.slice(end)?)?, kind);
    }
    Ok(())
}

fn fills_never_block() -> Outcome {
    let (device, [stream, _], _) = rig()?;
    let mut generator = Generator::with_algorithm(&device, Algorithm::Xorwow, SEED)?;
    let mut out = stream.zeros(1 << 20)?;
    let mut count = 0;
    Ok(fill_behind_a_gate(&stream, || {
        count += 1;
        let len = [4, 100_001, 400_000][count % 3];
        draw(&mut generator, &stream, FILLS[count % 5], &mut out, count % 2, len)
    })?)
}
