//! `cuda_rt::cufft`.

use std::f64::consts::TAU;
use std::sync::Mutex;

use cuda_rt::ErrorKind::{Capture, InvalidInput, WouldDeadlock};
use cuda_rt::cufft::{Complex, Direction, Fft, Float, RealFft};
use cuda_rt::partition::Partition;
use cuda_rt::{DeviceBuffer, Loan, Result, SharedBuffer, Stream};
use cuda_sys::cufft::{CUFFT_FORWARD, cufftExecD2Z, cufftExecZ2D, cufftExecZ2Z};
use cuda_tests::{Case, Outcome, call, cases};
use fastrand::Rng;

use crate::checks::stream;
use crate::checks::*;
use crate::support::{assert_same, refused};

pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        both_precisions_match_the_host,
        the_signals_of_a_batch_do_not_affect_each_other,
        bad_shapes_and_views_are_refused,
        a_transform_is_in_place_or_apart,
        large_transforms_leave_their_input_alone,
        threads_and_graphs_share_a_plan,
        a_plan_is_lent_with_its_stream_and_workspace,
        transforms_never_block_or_break_a_foreign_capture.unsanitized(),
    ];
    cases.into_iter().map(|case| crate::checks::using(cuda_sys::Library::Cufft, case)).collect()
}

/// Each with a batch. Primes above 127 take another algorithm.
const SHAPES: [(&[usize], usize); 10] = [
    (&[1], 2),
    (&[64], 3),
    (&[45], 3),
    (&[257], 2),
    (&[262], 3),
    (&[3, 11], 3),
    (&[2, 3, 22], 2),
    (&[7, 10], 3),
    (&[131, 3], 1),
    (&[3, 4, 5], 2),
];
/// A prime so large that it takes a workspace and several kernels.
const LONG: usize = 100_003;

/// The forward transform of each signal, by its definition. Complex numbers are pairs.
fn on_host(shape: &[usize], data: &[f64]) -> Vec<f64> {
    let points: usize = shape.iter().product();
    let turns = |mut a: usize, mut b: usize| {
        let of = |&len: &usize| {
            let part = ((a % len) * (b % len) % len) as f64 / len as f64;
            (a, b) = (a / len, b / len);
            part
        };
        shape.iter().rev().map(of).sum::<f64>()
    };
    let bin = |signal: &[f64], to| {
        let term = |(from, x): (usize, &[f64])| {
            let (sin, cos) = (-TAU * turns(from, to)).sin_cos();
            Complex::new(x[0], x[1]) * Complex::new(cos, sin)
        };
        let sum: Complex<f64> = signal.chunks(2).enumerate().map(term).sum();
        [sum.re, sum.im]
    };
    data.chunks(2 * points)
        .flat_map(|signal| (0..points).flat_map(move |to| bin(signal, to)))
        .collect()
}

fn pairs<T: Float + Number>(stream: &Stream, data: &DeviceBuffer<Complex<T>>) -> Result<Vec<f64>> {
    download(stream, data.view().cast::<T>()?)
}

fn check_shapes<T: Float + Number>() -> Outcome {
    let (stream, rng) = (stream()?, &mut Rng::with_seed(1));
    for (shape, batch) in SHAPES {
        let (points, what) = (shape.iter().product::<usize>(), format!("{shape:?}"));
        let error = 20.0 * points as f64 * T::EPSILON;
        let scaled = |data: &[f64]| Vec::from_iter(data.iter().map(|it| it * points as f64));

        let (fft, values) =
            (Fft::<T>::new(stream.device(), shape, batch)?, random::<T>(rng, 2 * batch * points));
        let (input, mut out) = (upload::<T>(&stream, &values)?, stream.alloc(batch * points)?);
        fft.transform(&stream, &mut out, input.view().cast()?, Direction::Forward)?;
        assert_close::<T>(&pairs(&stream, &out)?, &on_host(shape, &values), error, &what);
        assert_eq!(download(&stream, &input)?, values);
        fft.transform_in_place(&stream, &mut out, Direction::Inverse)?;
        assert_close::<T>(&pairs(&stream, &out)?, &scaled(&values), error, &what);

        let (fft, values) =
            (RealFft::<T>::new(stream.device(), shape, batch)?, &values[..batch * points]);
        let whole = on_host(shape, &Vec::from_iter(values.iter().flat_map(|&it| [it, 0.0])));
        let last = shape[shape.len() - 1];
        let half = whole.chunks(2 * last).flat_map(|row| &row[..2 * (last / 2 + 1)]).copied();
        let (input, mut out) = (upload::<T>(&stream, values)?, stream.alloc(fft.spectrum_len())?);
        fft.forward(&stream, &mut out, &input)?;
        assert_close::<T>(&pairs(&stream, &out)?, &Vec::from_iter(half), error, &what);
        assert_eq!(download(&stream, &input)?, values);
        let mut back = stream.alloc(values.len())?;
        fft.inverse(&stream, &mut back, &mut out)?;
        assert_close::<T>(&download(&stream, &back)?, &scaled(values), error, &what);
    }
    Ok(())
}

/// The device is closed and opened again between the two.
fn both_precisions_match_the_host() -> Outcome {
    check_shapes::<f32>()?;
    check_shapes::<f64>()
}

/// Transforms a batch both ways, with its first signal quiet, loud and not a number.
fn check_independence<T: Float + Number>(
    stream: &Stream,
    shape: &[usize],
    batch: usize,
) -> Result<()> {
    let fft = RealFft::<T>::new(stream.device(), shape, batch)?;
    let signal_len: usize = shape.iter().product();
    let spectrum_len = 2 * fft.spectrum_len() / batch;
    let input = |len: usize, first: f64| {
        let mut values = random::<T>(&mut Rng::with_seed(3), batch * len);
        values[..len].fill(first);
        upload::<T>(stream, &values)
    };
    let others_beside = |first: f64| -> Result<Vec<f64>> {
        let mut spectra = stream.alloc::<T>(batch * spectrum_len)?;
        let mut signals = stream.alloc::<T>(batch * signal_len)?;
        fft.forward(stream, spectra.view_mut().cast()?, &input(signal_len, first)?)?;
        fft.inverse(stream, &mut signals, input(spectrum_len, first)?.view_mut().cast()?)?;
        let spectra = download(stream, spectra.slice(spectrum_len..)?)?;
        Ok([spectra, download(stream, signals.slice(signal_len..)?)?].concat())
    };
    let expected = others_beside(0.0)?;
    for first in [1e6, f64::NAN] {
        assert_same(&others_beside(first)?, &expected, (shape, batch, first));
    }
    Ok(())
}

fn the_signals_of_a_batch_do_not_affect_each_other() -> Outcome {
    let stream = stream()?;
    let lengths = [1, 2, 400, 401, 802, 1023, 5145, 10_290, 65_536];
    for len in lengths {
        check_independence::<f32>(&stream, &[len], 2)?;
    }
    let shapes: [&[usize]; 4] = [&[33, 131], &[401, 1], &[131, 2], &[3, 5, 64]];
    for shape in shapes {
        check_independence::<f64>(&stream, shape, 3)?;
    }
    Ok(())
}

fn a_transform_is_in_place_or_apart() -> Outcome {
    let stream = stream()?;
    let ones = SharedBuffer::from(stream.upload(&[Complex::new(1.0_f32, 0.0); 44])?);
    let first = ones.slice(..22)?;
    let shifted = ones.slice(1..23)?;
    let complex = Fft::new(stream.device(), &[22], 1)?;
    let outcome = complex.transform(&stream, first.view_mut(), &shifted, Direction::Forward);
    refused(outcome, InvalidInput, &["overlap"]);
    for shape in [[20], [22]] {
        let real = RealFft::<f32>::new(stream.device(), &shape, 2)?;
        let signals = ones.slice(..shape[0])?;
        let spectra = ones.slice(1..=real.spectrum_len())?;
        let outcome = real.forward(&stream, spectra.view_mut(), signals.view().cast()?);
        refused(outcome, InvalidInput, &["overlap"]);
        let outcome = real.inverse(&stream, signals.view_mut().cast()?, spectra.view_mut());
        refused(outcome, InvalidInput, &["overlap"]);
    }
    complex.transform(&stream, first.view_mut(), &first, Direction::Forward)?;
    let peak = Vec::from_iter((0..44).map(|at| if at == 0 { 22.0 } else { 0.0 }));
    assert_close::<f32>(&download(&stream, first.view().cast::<f32>()?)?, &peak, 1e-4, "in place");
    Ok(())
}

fn bad_shapes_and_views_are_refused() -> Outcome {
    let stream = stream()?;
    let plan = |shape: &[usize], batch| RealFft::<f32>::new(stream.device(), shape, batch);
    refused(plan(&[], 1), InvalidInput, &["1 to 3"]);
    refused(plan(&[2; 4], 1), InvalidInput, &["1 to 3", "4"]);
    for (shape, batch) in [([4, 0], 1), ([4, 4], 0), ([usize::MAX; 2], 2), ([1 << 20; 2], 1)] {
        refused(plan(&shape, batch), InvalidInput, &["points"]);
    }
    let (fft, data) = (plan(&[8], 1)?, SharedBuffer::from(stream.zeros::<f32>(10)?));
    let mut out = stream.alloc(5)?;
    refused(fft.forward(&stream, &mut out, &data), InvalidInput, &["input has 10", "8"]);
    refused(fft.forward(&stream, &mut out, &data.slice(1..9)?), InvalidInput, &["8 bytes"]);
    let signal = data.slice(..8)?;
    refused(
        fft.forward(&stream, out.slice_mut(1..)?, &signal),
        InvalidInput,
        &["output has 4", "5"],
    );
    refused(fft.forward(&stream, data.view_mut().cast()?, &signal), InvalidInput, &["same memory"]);
    Ok(())
}

/// These take several passes, for which cuFFT could use the input as a workspace.
fn large_transforms_leave_their_input_alone() -> Outcome {
    let stream = stream()?;
    let bits = Vec::from_iter((0..1 << 21).map(|at| (at as f32).to_bits()));
    let input = stream.upload(&bits)?;
    for shape in [&[1 << 20][..], &[LONG], &[2 * LONG], &[1000, 1024], &[131, 137], &[64, 81, 96]] {
        let (device, points) = (stream.device(), shape.iter().product::<usize>());
        let (real, complex) = (RealFft::<f32>::new(device, shape, 1)?, Fft::new(device, shape, 1)?);
        let mut out = stream.alloc(points)?;
        let spectrum = out.slice_mut(..real.spectrum_len())?;
        real.forward(&stream, spectrum, input.slice(..points)?.cast()?)?;
        complex.transform(
            &stream,
            &mut out,
            input.slice(..2 * points)?.cast()?,
            Direction::Inverse,
        )?;
        assert!(stream.download(&input)? == bits, "{shape:?}");
    }
    Ok(())
}

fn a_plan_is_lent_with_its_stream_and_workspace() -> Outcome {
    let stream = stream()?;
    let (device, values) = (stream.device(), random::<f64>(&mut Rng::with_seed(2), LONG + 1));
    let (mut real, mut complex) =
        (RealFft::<f64>::new(device, &[LONG], 1)?, Fft::<f64>::new(device, &[LONG], 1)?);
    let (mut padded, mut ones) =
        (stream.upload(&values)?, stream.upload(&vec![Complex::new(1.0, 0.0); LONG])?);
    let side = Stream::new(device)?;
    let (graph, ()) = stream.capture(|stream| {
        real.lend(stream, Direction::Forward, [Loan::write(&mut padded)], |plan, [data]| {
            call!(cufftExecD2Z(plan, data as _, data as _));
        })?;
        real.lend(&side, Direction::Inverse, [Loan::write(&mut padded)], |plan, [data]| {
            call!(cufftExecZ2D(plan, data as _, data as _));
        })
    })?;
    complex.lend(&side, [Loan::write(&mut ones)], |plan, [data]| {
        call!(cufftExecZ2Z(plan, data as _, data as _, CUFFT_FORWARD));
    })?;
    drop((real, complex));
    let peak = Vec::from_iter((0..2 * LONG).map(|at| if at == 0 { LONG as f64 } else { 0.0 }));
    assert_close::<f64>(&pairs(&stream, &ones)?, &peak, 1e-6, "a constant's spectrum");

    assert_eq!(stream.download(&padded)?, values);
    stream.replay(&graph)?;
    let got = Vec::from_iter(stream.download(&padded)?.iter().map(|it| it / LONG as f64));
    assert_close::<f64>(&got[..LONG], &values[..LONG], 1e-10, "there and back in place");
    Ok(())
}

/// Transforms a batch of signals of [`LONG`] points there and back, and checks the result.
struct RoundTrip {
    signal: DeviceBuffer<f64>,
    spectrum: DeviceBuffer<Complex<f64>>,
}

impl RoundTrip {
    const BATCH: usize = 2;

    fn plan(stream: &Stream) -> Result<RealFft<f64>> {
        RealFft::new(stream.device(), &[LONG], Self::BATCH)
    }

    fn new(stream: &Stream) -> Result<Self> {
        let signal = stream.zeros(Self::BATCH * LONG)?;
        Ok(Self { signal, spectrum: stream.alloc(Self::BATCH * (LONG / 2 + 1))? })
    }

    fn queue(&mut self, fft: &RealFft<f64>, streams: [&Stream; 2]) -> Result<()> {
        fft.forward(streams[0], &mut self.spectrum, &self.signal)?;
        fft.inverse(streams[1], &mut self.signal, &mut self.spectrum)
    }

    fn check(
        &mut self,
        stream: &Stream,
        seed: u64,
        run: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let values = random::<f64>(&mut Rng::with_seed(seed), self.signal.len());
        stream.upload_into(&mut self.signal, &values)?;
        run(self)?;
        let got = Vec::from_iter(stream.download(&self.signal)?.iter().map(|it| it / LONG as f64));
        assert_close::<f64>(&got, &values, 1e-10, "there and back");
        Ok(())
    }
}

fn threads_and_graphs_share_a_plan() -> Outcome {
    let stream = stream()?;
    let (fft, mut kept) = (RoundTrip::plan(&stream)?, RoundTrip::new(&stream)?);
    let (graph, ()) = stream.capture(|stream| {
        refused(Fft::<f32>::new(stream.device(), &[LONG], 1), Capture, &["before the capture"]);
        kept.queue(&fft, [stream; 2])
    })?;
    on_threads(4, |thread| {
        let streams = [Stream::new(stream.device())?, Stream::new(stream.device())?];
        // This one waits for the other threads' captures.
        let (own, mut trip) = (RoundTrip::plan(&stream)?, RoundTrip::new(&streams[0])?);
        for (round, fft) in [&fft, &own, &fft].into_iter().enumerate() {
            let (graph, ()) = streams[0].capture(|_| trip.queue(fft, streams.each_ref()))?;
            let seed = thread * 10 + round as u64;
            trip.check(&streams[0], seed, |trip| trip.queue(fft, streams.each_ref()))?;
            trip.check(&streams[0], seed + 5, |_| streams[1].replay(&graph))?;
        }
        Ok(())
    })?;
    let confined = Partition::split(stream.device(), &[8])?[0].stream()?;
    kept.check(&confined, 98, |trip| trip.queue(&fft, [&confined; 2]))?;
    drop(fft);
    stream.synchronize()?;
    Ok(kept.check(&stream, 99, |_| stream.replay(&graph))?)
}

fn transforms_never_block_or_break_a_foreign_capture() -> Outcome {
    let stream = stream()?;
    for shape in [&[LONG][..], &[1 << 22], &[131, 137, 139], &[96, 250]] {
        let (real, complex) =
            (RealFft::<f64>::new(stream.device(), shape, 1)?, Fft::new(stream.device(), shape, 1)?);
        let points = shape.iter().product();
        let (mut signal, mut spectrum) =
            (stream.zeros(points)?, stream.zeros(real.spectrum_len())?);
        let (mut data, mut out) = (stream.zeros::<Complex<f32>>(points)?, stream.zeros(points)?);
        let mut kind = 0;
        fill_behind_a_gate(&stream, || {
            kind += 1;
            match kind % 4 {
                0 => real.forward(&stream, &mut spectrum, &signal),
                1 => real.inverse(&stream, &mut signal, &mut spectrum),
                2 => complex.transform(&stream, &mut out, &data, Direction::Inverse),
                _ => complex.transform_in_place(&stream, &mut data, Direction::Forward),
            }
        })?;
        let (graph, ()) =
            stream.capture(|stream| real.inverse(stream, &mut signal, &mut spectrum))?;
        let counts = graph.node_counts()?;
        assert_eq!(counts.total, counts.kernels, "{counts:?}");
        let gate = stream.gate()?;
        refused(Fft::<f32>::new(stream.device(), shape, 1), WouldDeadlock, &["gate"]);
        drop((real, complex, graph));
        gate.open();
    }
    let fft = Mutex::new(Some(RoundTrip::plan(&stream)?));
    beside_a_foreign_capture(&stream, || {
        let fft = fft.lock().unwrap().take().unwrap();
        RoundTrip::new(&stream)?.check(&stream, 1, |trip| trip.queue(&fft, [&stream; 2]))
    })
}
