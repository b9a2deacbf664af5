//! The handles of cuDNN, cuSOLVER and cuSPARSE. The work here is a fill on the stream that a handle names.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use cuda_rt::cudnn::Dnn;
use cuda_rt::cusolver::Solver;
use cuda_rt::cusparse::Sparse;
use cuda_rt::{Device, DeviceBuffer, Error, ErrorKind, Loan, Result, Stream};
use cuda_sys::Library;
use cuda_sys::cudnn::{cudnnBackendFinalize, cudnnGetStream};
use cuda_sys::cusolver::cusolverDnGetStream;
use cuda_sys::cusparse::cusparseGetStream;
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, call, case, raw_ok};

/// Each case, with the library that it needs.
pub fn cases() -> Vec<(Library, Case)> {
    let mut cases = vec![(Library::Cudnn, case!(an_error_of_cudnn_has_its_line_and_its_reason))];
    cases.extend(cases_of::<Dnn>());
    cases.extend(cases_of::<Solver>());
    cases.extend(cases_of::<Sparse>());
    cases
}

fn cases_of<H: Handle>() -> [(Library, Case); 3] {
    let case = |name, run: fn() -> Outcome| {
        (H::LIBRARY, Case::in_module(module_path!(), name, run).variant(H::LIBRARY).unsanitized())
    };
    [
        case("open_loans_never_share_a_handle", open_loans_never_share_a_handle::<H>),
        case("a_gate_refuses_only_a_new_handle", a_gate_refuses_only_a_new_handle::<H>),
        case("a_graph_outlives_its_handle", a_graph_outlives_its_handle::<H>),
    ]
}

pub trait Handle: Sized + Sync + 'static {
    const LIBRARY: Library;

    fn open(device: &Device) -> Result<Self>;

    /// Fills `out` in a loan, and then calls `meanwhile` with the raw handle's address.
    fn fill<R>(
        &self,
        stream: &Stream,
        out: &mut DeviceBuffer<u32>,
        value: u32,
        meanwhile: impl FnOnce(usize) -> R,
    ) -> Result<R>;
}

macro_rules! handle {
    ($type:ty, $library:ident, $get_stream:ident) => {
        impl Handle for $type {
            const LIBRARY: Library = Library::$library;

            fn open(device: &Device) -> Result<Self> {
                Self::new(device)
            }

            fn fill<R>(
                &self,
                stream: &Stream,
                out: &mut DeviceBuffer<u32>,
                value: u32,
                meanwhile: impl FnOnce(usize) -> R,
            ) -> Result<R> {
                let expected = stream.as_raw();
                let len = out.len();
                self.lend(stream, [Loan::write(out)], |handle, [out]| {
                    let mut bound = std::ptr::null_mut();
                    call!($get_stream(handle, &mut bound));
                    assert_eq!(bound, expected, "the handle's stream");
                    raw_ok!(cuMemsetD32Async(out, value, len, bound));
                    meanwhile(handle as usize)
                })
            }
        }
    };
}
handle!(Dnn, Cudnn, cudnnGetStream);
handle!(Solver, Cusolver, cusolverDnGetStream);
handle!(Sparse, Cusparse, cusparseGetStream);

fn open_loans_never_share_a_handle<H: Handle>() -> Outcome {
    const THREADS: u32 = 3;
    let (device, [reader, _], _) = rig()?;
    let handle = H::open(&device)?;
    let all_are_open = Barrier::new(THREADS as usize);
    let borrow = |value| -> Result<usize> {
        let stream = Stream::new(&device)?;
        let mut out = stream.alloc(4)?;
        let raw = handle.fill(&stream, &mut out, value, |raw| {
            all_are_open.wait();
            raw
        })?;
        assert_eq!(reader.download(&out)?, [value; 4]);
        Ok(raw)
    };
    let round = || -> Result<HashSet<usize>> {
        std::thread::scope(|scope| {
            let threads =
                Vec::from_iter((0..THREADS).map(|value| scope.spawn(move || borrow(value))));
            threads.into_iter().map(|thread| thread.join().expect("no panic")).collect()
        })
    };
    let first = round()?;
    assert_eq!(first.len(), THREADS as usize);
    assert_eq!(round()?, first, "handles are reused, though their streams are gone");

    let mut out = reader.alloc(4)?;
    let mut spoiled = 0;
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        handle.fill(&reader, &mut out, 1, |raw| {
            spoiled = raw;
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(panicked.is_err() && first.contains(&spoiled));
    assert!(!round()?.contains(&spoiled), "a handle is not reused after a panic");
    Ok(())
}

fn a_gate_refuses_only_a_new_handle<H: Handle>() -> Outcome {
    let (device, [gated, free], _) = rig()?;
    let handle = H::open(&device)?;
    let mut late = gated.alloc(4)?;
    let mut early = free.alloc(4)?;
    handle.fill(&gated, &mut late, 1, drop)?;
    handle.fill(&free, &mut early, 1, drop)?;

    let gate = gated.gate()?;
    handle.fill(&gated, &mut late, 2, drop)?;
    handle.fill(&free, &mut early, 3, drop)?;
    assert_eq!(free.download(&early)?, [3; 4], "the handle does not tie its streams together");
    assert_eq!(H::open(&device).err().map(|error| error.kind()), Some(ErrorKind::WouldDeadlock));
    drop(handle);
    drop(H::open(&device)?);
    gate.open();
    assert_eq!(free.download(&late)?, [2; 4]);
    Ok(())
}

fn a_graph_outlives_its_handle<H: Handle>() -> Outcome {
    let (device, [stream, other], _) = rig()?;
    let mut out = stream.zeros(4)?;
    let (graph, ()) = stream.capture(|stream| H::open(&device)?.fill(stream, &mut out, 7, drop))?;
    assert_eq!(stream.download(&out)?, [0; 4], "the work was captured, and not run");
    other.replay(&graph)?;
    assert_eq!(stream.download(&out)?, [7; 4]);
    Ok(())
}

fn an_error_of_cudnn_has_its_line_and_its_reason() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let dnn = Dnn::new(stream.device())?;
    // SAFETY: cuDNN refuses a null descriptor.
    let status =
        dnn.lend(&stream, [], |_, []| unsafe { cudnnBackendFinalize(std::ptr::null_mut()) })?;
    let place = format!("raw call at {}:{}: CUDNN_STATUS_BAD_PARAM", file!(), line!() + 1);
    let error = status.result().map_err(Error::from).unwrap_err();
    assert!(error.to_string().starts_with(&place), "{error}");
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let reason = error.log().ok_or("the error has no reason")?;
    assert!(error.to_string().contains(reason.trim_end()), "{error}");
    Ok(())
}
