//! What the cases of the safe libraries share.

use std::ptr::null_mut;

use cuda_rt::half::{bf16, f16};
use cuda_rt::{DeviceBuffer, ErrorKind, Result, Stream, View};
use cuda_sys::driver::CUstreamCaptureMode;
use cuda_tests::{Outcome, raw_ok};
use fastrand::Rng;

use crate::support::refused;

/// An element whose results are compared with the host's, in `f64`.
pub trait Number: bytemuck::Pod + std::fmt::Debug + Send + Sync {
    /// The distance from 1 to the next value.
    const EPSILON: f64;
    fn of(value: f64) -> Self;
    fn get(self) -> f64;
}

macro_rules! number {
    ($($type:ty: $of:expr),*) => {$(
        impl Number for $type {
            const EPSILON: f64 = 2.0 / (1_u64 << <$type>::MANTISSA_DIGITS) as f64;
            fn of(value: f64) -> Self {
                $of(value)
            }
            fn get(self) -> f64 {
                self.into()
            }
        }
    )*};
}
number!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |it| it as f32, f64: |it| it);

/// Numbers between -1 and 1 that `T` holds exactly.
pub fn random<T: Number>(rng: &mut Rng, len: usize) -> Vec<f64> {
    (0..len).map(|_| T::of(rng.f64() * 2.0 - 1.0).get()).collect()
}

pub fn upload<T: Number>(stream: &Stream, values: &[f64]) -> Result<DeviceBuffer<T>> {
    stream.upload(&Vec::from_iter(values.iter().copied().map(T::of)))
}

pub fn download<'a, T: Number>(stream: &Stream, view: impl Into<View<'a, T>>) -> Result<Vec<f64>> {
    Ok(stream.download(view)?.into_iter().map(T::get).collect())
}

/// Each element may be off by `absolute`, and by one rounding to `T`. A NaN or an infinity must match.
#[track_caller]
pub fn assert_close<T: Number>(got: &[f64], expected: &[f64], absolute: f64, what: &str) {
    assert_eq!(got.len(), expected.len(), "{what}");
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        let is_close = if expected.is_finite() {
            (got - expected).abs() <= absolute + expected.abs() * T::EPSILON
        } else {
            got == expected || got.is_nan() && expected.is_nan()
        };
        assert!(is_close, "{what}: element {at} is {got}, and should be {expected}");
    }
}

/// For [`cuda_tests::Case::needs_hardware`], in cases that count past 32 bits. It opens no context.
pub fn has_12_gib() -> Result<(), String> {
    let bytes: usize = cuda_tests::raw_new!(cuDeviceTotalMem_v2(0));
    if bytes >= 12 << 30 { Ok(()) } else { Err("needs 12 GiB on the device".into()) }
}

/// Runs `work` on several threads at once, each with its index.
pub fn on_threads(count: u64, work: impl Fn(u64) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter((0..count).map(|index| scope.spawn(move || work(index))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })
}

/// Runs `work` on another thread while this one captures in global mode, which must survive.
pub fn beside_a_foreign_capture(stream: &Stream, work: impl Fn() -> Result<()> + Sync) -> Outcome {
    let (foreign, mut graph) = (Stream::new(stream.device())?, null_mut());
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    raw_ok!(cuStreamBeginCapture_v2(foreign.as_raw(), mode));
    on_threads(1, |_| work())?;
    raw_ok!(cuStreamEndCapture(foreign.as_raw(), &mut graph));
    raw_ok!(cuGraphDestroy(graph));
    Ok(())
}

/// Repeats `work` behind a gate until its room is used up, which must be a refusal and not a hang.
pub fn fill_behind_a_gate(stream: &Stream, mut work: impl FnMut() -> Result<()>) -> Result<()> {
    let gate = stream.gate()?;
    let mut queued = 0;
    let error = loop {
        match work() {
            Ok(()) => queued += 1,
            Err(error) => break error,
        }
    };
    refused(Err::<(), _>(error), ErrorKind::WouldDeadlock, &["gate has room for"]);
    // The largest call, a transform in three dimensions, takes nearly a third of the room.
    assert!(queued >= 2, "only {queued} were queued");
    gate.open();
    stream.synchronize()
}

/// Makes a case need a library, and say which file of it is loaded.
pub fn using(library: cuda_sys::Library, case: cuda_tests::Case) -> cuda_tests::Case {
    // A file that is there but is refused must fail the case, so nothing is loaded to decide this.
    let is_installed = move || match library.files().is_empty() {
        true => {
            library.load().map(drop).map_err(|error| format!("needs {library}. {}", error.advice()))
        }
        false => Ok(()),
    };
    let say_which = move || match library.load() {
        Ok(loaded) => println!("{library} {:?} in {:?}", loaded.version(), loaded.path()),
        Err(error) => panic!("{error}"),
    };
    case.needs(is_installed).first(say_which).limit(std::time::Duration::from_secs(90))
}

/// A stream on the first device.
pub fn stream() -> cuda_rt::Result<Stream> {
    Stream::new(&cuda_rt::Device::new(0)?)
}
