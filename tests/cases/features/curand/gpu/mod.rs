//! `cuda_rt::curand`.

mod xorwow;

use std::collections::HashSet;
use std::sync::Mutex;

use cuda_rt::ErrorKind::{Capture, InvalidInput, WouldDeadlock};
use cuda_rt::curand::{Float, Generator};
use cuda_rt::partition::Partition;
use cuda_rt::{Loan, Result, Stream};
use cuda_sys::curand::*;
use cuda_tests::{Case, Outcome, call, cases, create};

use crate::checks::stream;
use crate::checks::*;
use crate::support::{Gpu, assert_same, refused};

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        bits_are_those_of_the_host_generator,
        floats_are_those_of_the_host_generator,
        distributions_fill_any_length_and_no_more,
        normal_numbers_do_not_depend_on_where_the_view_starts,
        no_random_word_is_used_twice,
        a_new_seed_starts_its_sequence_and_waits_for_nothing.unsanitized(),
        fills_count_past_31_bits.needs_hardware(has_12_gib).alone(),
        threads_and_streams_continue_one_sequence,
        a_capture_is_refused_and_left_intact,
        generating_never_blocks_or_breaks_a_foreign_capture.unsanitized(),
    ];
    cases.extend(xorwow::cases());
    cases.into_iter().map(|case| crate::checks::using(cuda_sys::Library::Curand, case)).collect()
}

fn bits(generator: &mut Generator, stream: &Stream, len: usize) -> Result<Vec<u32>> {
    let mut out = stream.alloc(len)?;
    generator.bits(stream, &mut out)?;
    stream.download(&out)
}

fn bits_are_those_of_the_host_generator() -> Outcome {
    let (stream, mut expected) = (stream()?, vec![0; 100_001]);
    let host = create!(curandCreateGeneratorHost(curandRngType::CURAND_RNG_PSEUDO_PHILOX4_32_10));
    call!(curandSetPseudoRandomGeneratorSeed(host, 7));
    call!(curandGenerate(host, expected.as_mut_ptr(), expected.len()));
    call!(curandDestroyGenerator(host));
    let mut generator = Generator::new(stream.device(), 7)?;
    assert_same(&bits(&mut generator, &stream, expected.len())?, &expected, "seed 7");
    assert_ne!(bits(&mut Generator::new(stream.device(), 8)?, &stream, 4)?, expected[..4]);

    let mut counts = stream.alloc::<u32>(10_000)?;
    generator.lend(&stream, [Loan::write(&mut counts)], |raw, [counts]| {
        call!(curandGenerateLogNormal(raw, counts as _, 10_000, 0.0, 1.0));
    })?;
    let above_one =
        stream.download(counts.view().cast::<f32>()?)?.into_iter().filter(|&it| it > 1.0);
    assert!((4700..5300).contains(&above_one.count()));
    Ok(())
}

/// The first numbers of cuRAND's host generator.
fn on_host<T: Number>(
    seed: u64,
    len: usize,
    generate: impl Fn(curandGenerator_t, *mut T),
) -> Vec<f64> {
    let mut numbers = vec![T::of(0.0); len];
    let host = create!(curandCreateGeneratorHost(curandRngType::CURAND_RNG_PSEUDO_PHILOX4_32_10));
    call!(curandSetPseudoRandomGeneratorSeed(host, seed));
    generate(host, numbers.as_mut_ptr());
    call!(curandDestroyGenerator(host));
    numbers.into_iter().map(T::get).collect()
}

fn floats_are_those_of_the_host_generator() -> Outcome {
    const SEED: u64 = 0x0123_4567_89ab_cdef;
    const LEN: usize = 600_000;

    fn compare<T: Float + Number>(stream: &Stream, uniform: &[f64], normal: &[f64]) -> Result<()> {
        let mut generator = Generator::new(stream.device(), SEED)?;
        let mut out = stream.alloc::<T>(LEN)?;
        for part in [0..1, 1..7, 7..300_001, 300_001..LEN] {
            generator.uniform(stream, out.slice_mut(part)?)?;
        }
        assert_same(&download(stream, &out)?, uniform, "uniform numbers");
        generator.set_seed(SEED)?;
        for part in [0..2, 2..300_002, 300_002..LEN] {
            generator.normal(stream, out.slice_mut(part)?, T::of(1.0), T::of(2.0))?;
        }
        assert_close::<T>(&download(stream, &out)?, normal, 200.0 * T::EPSILON, "normal numbers");
        Ok(())
    }

    let stream = stream()?;
    compare::<f32>(
        &stream,
        &on_host(SEED, LEN, |host, out| call!(curandGenerateUniform(host, out, LEN))),
        &on_host(SEED, LEN, |host, out| call!(curandGenerateNormal(host, out, LEN, 1.0, 2.0))),
    )?;
    compare::<f64>(
        &stream,
        &on_host(SEED, LEN, |host, out| call!(curandGenerateUniformDouble(host, out, LEN))),
        &on_host(SEED, LEN, |host, out| {
            call!(curandGenerateNormalDouble(host, out, LEN, 1.0, 2.0))
        }),
    )?;
    Ok(())
}

fn check_distributions<T: Float + Number>(
    generator: &mut Generator,
    stream: &Stream,
) -> Result<()> {
    const GUARD: f64 = -1000.0;
    let mut seen = Vec::new();
    for (offset, len) in
        [0, 1, 2, 3].into_iter().flat_map(|at| [0, 1, 2, 3, 200_001].map(|len| (at, len)))
    {
        for is_normal in [false, true] {
            let mut buffer = upload::<T>(stream, &vec![GUARD; offset + len + 2])?;
            let out = buffer.slice_mut(offset..offset + len)?;
            match is_normal {
                true => generator.normal(stream, out, T::of(3.0), T::of(2.0)),
                false => generator.uniform(stream, out),
            }?;
            let mut rest = download(stream, &buffer)?;
            let got = Vec::from_iter(rest.drain(offset..offset + len));
            assert_eq!(rest, vec![GUARD; offset + 2]);
            let (range, mean, variance) =
                if is_normal { (-17.0..=23.0, 3.0, 4.0) } else { (1e-30..=1.0, 0.5, 1.0 / 12.0) };
            assert!(got.iter().all(|it| range.contains(it)), "{len} at {offset}");
            if len < 100 {
                seen.extend(got);
                continue;
            }
            // Of a standard normal, and of a uniform of variance 1. Each limit is over 5 errors.
            let moment = |power| {
                got.iter().map(|it| ((it - mean) / f64::sqrt(variance)).powi(power)).sum::<f64>()
                    / len as f64
            };
            let fourth = if is_normal { 3.0 } else { 1.8 };
            let errors = [moment(1), moment(2) - 1.0, (moment(4) - fourth) / 6.0];
            assert!(errors.iter().all(|error| error.abs() < 0.02), "{errors:?} at {offset}");
        }
    }
    seen.sort_by(f64::total_cmp);
    assert!(seen.is_sorted_by(|a, b| a < b), "a number came twice");
    Ok(())
}

fn distributions_fill_any_length_and_no_more() -> Outcome {
    let stream = stream()?;
    let mut generator = Generator::new(stream.device(), 1)?;
    check_distributions::<f32>(&mut generator, &stream)?;
    check_distributions::<f64>(&mut generator, &stream)?;
    let mut out = stream.alloc::<f32>(2)?;
    refused(generator.normal(&stream, &mut out, 0.0, -1.0), InvalidInput, &["-1"]);
    refused(generator.normal(&stream, &mut out, f32::NAN, 1.0), InvalidInput, &["NaN"]);
    Ok(())
}

fn check_normal_at_each_start<T: Float + Number>(stream: &Stream) -> Result<()> {
    let mut generator = Generator::new(stream.device(), 7)?;
    for len in [1, 4, 5, 300_000] {
        let mut buffer = stream.alloc::<T>(len + 1)?;
        let mut from = |start: usize| -> Result<_> {
            generator.set_seed(7)?;
            generator.normal(
                stream,
                buffer.slice_mut(start..start + len)?,
                T::of(0.0),
                T::of(1.0),
            )?;
            let numbers = stream.download(buffer.slice(start..start + len)?)?;
            Ok((numbers, bits(&mut generator, stream, 4)?))
        };
        let (even, next_after_even) = from(0)?;
        let (odd, next_after_odd) = from(1)?;
        let [even, odd] = [&even, &odd].map(|numbers| bytemuck::cast_slice::<T, u32>(numbers));
        assert_same(odd, even, len);
        assert_eq!(next_after_odd, next_after_even);
    }
    Ok(())
}

fn normal_numbers_do_not_depend_on_where_the_view_starts() -> Outcome {
    let stream = stream()?;
    check_normal_at_each_start::<f32>(&stream)?;
    Ok(check_normal_at_each_start::<f64>(&stream)?)
}

fn no_random_word_is_used_twice() -> Outcome {
    let stream = stream()?;
    let mut generator = Generator::new(stream.device(), 1)?;
    let mut doubles = Vec::new();
    let mut words = Vec::new();
    for (word_count, double_count) in
        [(3, 4), (1, 300_000), (300_002, 5), (6, 1), (140_000, 140_001)]
    {
        words.push(bits(&mut generator, &stream, word_count)?);
        let mut out = stream.alloc::<f64>(double_count)?;
        generator.uniform(&stream, &mut out)?;
        doubles.extend(stream.download(&out)?);
        if double_count < 5 {
            generator.lend(&stream, [Loan::write(&mut out)], |raw, [out]| {
                call!(curandGenerateUniformDouble(raw, out as _, double_count));
            })?;
            doubles.extend(stream.download(&out)?);
        }
    }
    // This is how cuRAND makes a double of two words. So many bits do not agree by chance.
    let as_double = |pair: &[u32]| {
        let integer = u64::from(pair[0]) ^ u64::from(pair[1]) << 21;
        (integer as f64 + 0.5) / (1_u64 << 53) as f64
    };
    doubles.extend(words.iter().flat_map(|words| words.windows(2)).map(as_double));
    let distinct = HashSet::<u64>::from_iter(doubles.iter().map(|double| double.to_bits()));
    assert_eq!(distinct.len(), doubles.len());
    Ok(())
}

fn a_new_seed_starts_its_sequence_and_waits_for_nothing() -> Outcome {
    let gpu = Gpu::new()?;
    let stream = &gpu.stream;
    let expected = bits(&mut Generator::new(&gpu.device, 9)?, stream, 1001)?;
    let mut generator = Generator::new(&gpu.device, 9)?;
    let mut before = stream.alloc(1001)?;
    let mut between = stream.alloc::<f64>(3)?;
    let mut after = stream.alloc(1001)?;
    let other = gpu.new_stream()?;

    let latch = gpu.latch(stream)?;
    generator.bits(stream, &mut before)?;
    generator.set_seed(10)?;
    generator.uniform(&other, &mut between)?;
    generator.set_seed(9)?;
    generator.bits(&other, &mut after)?;
    latch.release();
    assert_same(&stream.download(&before)?, &expected, "the fill that was queued");
    assert_same(&stream.download(&after)?, &expected, "the fill after reseeding");
    Ok(())
}

fn fills_count_past_31_bits() -> Outcome {
    let stream = stream()?;
    let (mut generator, len) = (Generator::new(stream.device(), 2)?, (1 << 31) + 4096);
    let (mut words, mut seen) = (stream.alloc::<u32>(len)?, HashSet::new());
    for kind in 0..4 {
        stream.fill(&mut words, 0)?;
        match kind {
            0 => generator.bits(&stream, &mut words),
            1 => generator.uniform::<f32>(&stream, words.view_mut().cast()?),
            2 => generator.normal::<f32>(&stream, words.slice_mut(1..)?.cast()?, 0.0, 1.0),
            _ => generator.normal::<f64>(&stream, words.view_mut().cast()?, 0.0, 1.0),
        }?;
        // Both sides of each place at which the fill may have been split, and its end.
        for end in (1..=16).map(|part| (part << 27) + 4).chain([len]) {
            let sample = stream.download(words.slice(end - 8..end)?)?;
            assert!(!sample.contains(&0) && seen.insert(sample), "kind {kind}, before {end}");
        }
    }
    Ok(())
}

fn threads_and_streams_continue_one_sequence() -> Outcome {
    let (stream, len) = (stream()?, 300_001);
    let shared = Mutex::new((Generator::new(stream.device(), 3)?, Vec::new()));
    let parts = Partition::split(stream.device(), &[8])?;
    on_threads(4, |thread| {
        let own = if thread == 0 { parts[0].stream() } else { Stream::new(stream.device()) }?;
        let mut apart = Generator::new(stream.device(), 4)?;
        for _ in 0..5 {
            let (mut out, mut shared) = (own.alloc(len)?, shared.lock().unwrap());
            apart.bits(&own, &mut out)?;
            shared.0.bits(&own, &mut out)?;
            shared.1.push(out);
        }
        Ok(())
    })?;
    let (outs, mut alone) = (shared.into_inner()?.1, Generator::new(stream.device(), 3)?);
    for (index, out) in outs.iter().enumerate() {
        assert_same(&stream.download(out)?, &bits(&mut alone, &stream, len)?, index);
    }
    Ok(())
}

fn a_capture_is_refused_and_left_intact() -> Outcome {
    let stream = stream()?;
    let (mut generator, mut noise) = (Generator::new(stream.device(), 5)?, stream.zeros::<f32>(3)?);
    let (graph, out) = stream.capture(|stream| {
        refused(generator.normal(stream, &mut noise, 0.0, 1.0), Capture, &["same numbers"]);
        refused(generator.lend(stream, [], |_, []| ()), Capture, &["same numbers"]);
        let mut out = stream.alloc(3)?;
        stream.copy(&mut out, &noise).map(|()| out)
    })?;
    let mut replay = || {
        generator.uniform(&stream, &mut noise)?;
        stream.replay(&graph).and_then(|()| stream.download(&out))
    };
    assert_ne!(replay()?, replay()?);
    Ok(())
}

fn generating_never_blocks_or_breaks_a_foreign_capture() -> Outcome {
    let stream = stream()?;
    let (mut generator, mut out) =
        (Generator::new(stream.device(), 6)?, stream.zeros::<f64>(1 << 20)?);
    let mut kind = 0;
    fill_behind_a_gate(&stream, || {
        kind += 1;
        let out = out.slice_mut(kind % 2..if kind % 3 == 0 { 1 << 20 } else { 4 })?;
        match kind % 5 {
            0 => generator.bits(&stream, out.cast()?),
            1 => generator.uniform::<f32>(&stream, out.cast()?),
            2 => generator.normal::<f32>(&stream, out.cast()?, 0.0, 1.0),
            3 => generator.uniform(&stream, out),
            _ => generator.normal(&stream, out, 0.0, 1.0),
        }
    })?;

    let (spare, gate) = (Generator::new(stream.device(), 6)?, stream.gate()?);
    refused(Generator::new(stream.device(), 6), WouldDeadlock, &["gate"]);
    drop(spare);
    gate.open();

    let generator = Mutex::new(Some(generator));
    beside_a_foreign_capture(&stream, || {
        let mut generator = generator.lock().unwrap().take().unwrap();
        assert_ne!(bits(&mut generator, &stream, 4)?, [0; 4]);
        Ok(())
    })
}
