//! What the stand-in driver assumes of the real one. Both suites run these same cases.

use std::time::Duration;

use cuda_sys::driver::{CUdeviceptr, CUresult, CUstreamCaptureMode as Mode};

use cuda_tests::raw::*;
use cuda_tests::{Case, Outcome, cases, raw, raw_new, raw_ok};

/// Each provokes an error of the raw driver and checks its code.
pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        value_operations_refuse_pools_long_batches_and_odd_addresses,
        at_least_is_cyclic,
        a_wait_for_uncaptured_work_breaks_a_capture,
        a_query_of_a_captured_event_breaks_its_capture,
        a_stream_query_breaks_its_capture,
        a_device_wide_wait_breaks_a_capture,
        a_fork_must_be_joined,
        an_event_from_before_a_capture_still_works_during_it,
        allocating_on_another_stream_leaves_a_capture_intact,
        only_a_relaxed_thread_may_query_during_a_global_capture,
        a_peer_copy_breaks_a_capture,
    ];
    cases.into_iter().map(Case::plants_faults).collect()
}

const OK: CUresult = CUresult::CUDA_SUCCESS;
const INVALIDATED: CUresult = CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
const UNSUPPORTED: CUresult = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;

fn word() -> CUdeviceptr {
    raw_new!(cuMemAlloc_v2(8))
}

fn value_operations_refuse_pools_long_batches_and_odd_addresses() -> Outcome {
    let [stream, _] = start();
    let (word, invalid) = (word(), CUresult::CUDA_ERROR_INVALID_VALUE);
    assert_eq!(write_value(stream, word, 1, 255), OK);
    assert_eq!(write_value(stream, word, 1, 256), invalid);
    assert_eq!(write_value(stream, word + 1, 1, 1), invalid);
    assert_eq!(write_value(stream, pooled(8, stream), 1, 1), invalid);
    Ok(())
}

fn at_least_is_cyclic() -> Outcome {
    let [waiter, writer] = start();
    let word = word();
    assert_eq!(write_value(waiter, word, 0xffff_fff0, 1), OK);
    raw_ok!(cuStreamSynchronize(waiter));
    assert_eq!(wait_value(waiter, word, 5), OK);
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(raw!(cuStreamQuery(waiter)), CUresult::CUDA_ERROR_NOT_READY);
    assert_eq!(write_value(writer, word, 5, 1), OK);
    raw_ok!(cuStreamSynchronize(waiter));
    Ok(())
}

fn a_wait_for_uncaptured_work_breaks_a_capture() -> Outcome {
    let [stream, other] = start();
    raw_ok!(cuMemsetD32Async(word(), 0, 1, other));
    let event = record(other);
    begin_capture(stream);
    let code = raw!(cuStreamWaitEvent(stream, event, 0));
    assert_eq!(code, CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    assert_eq!(end_capture(stream), INVALIDATED);
    Ok(())
}

fn a_query_of_a_captured_event_breaks_its_capture() -> Outcome {
    let [stream, _] = start();
    begin_capture(stream);
    let event = record(stream);
    assert_eq!(raw!(cuEventQuery(event)), CUresult::CUDA_ERROR_CAPTURED_EVENT);
    assert_eq!(end_capture(stream), INVALIDATED);
    Ok(())
}

fn a_stream_query_breaks_its_capture() -> Outcome {
    let [stream, _] = start();
    begin_capture(stream);
    assert_eq!(raw!(cuStreamQuery(stream)), UNSUPPORTED);
    assert_eq!(end_capture(stream), INVALIDATED);
    Ok(())
}

fn a_device_wide_wait_breaks_a_capture() -> Outcome {
    let [stream, _] = start();
    begin_capture(stream);
    assert_eq!(raw!(cuCtxSynchronize()), UNSUPPORTED);
    assert_eq!(end_capture(stream), INVALIDATED);
    Ok(())
}

fn a_fork_must_be_joined() -> Outcome {
    let [stream, fork] = start();
    let word = word();
    begin_capture(stream);
    let event = record(stream);
    raw_ok!(cuStreamWaitEvent(fork, event, 0));
    raw_ok!(cuMemsetD32Async(word, 0, 1, fork));
    assert_eq!(end_capture(stream), CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    Ok(())
}

fn allocating_on_another_stream_leaves_a_capture_intact() -> Outcome {
    let [stream, other] = start();
    begin_capture(stream);
    let memory = pooled(4, other);
    raw_ok!(cuStreamSynchronize(other));
    raw_ok!(cuMemsetD32Async(memory, 0, 1, stream));
    assert_eq!(end_capture(stream), OK);
    Ok(())
}

fn an_event_from_before_a_capture_still_works_during_it() -> Outcome {
    let [stream, other] = start();
    let event = record(stream);
    begin_capture(stream);
    raw_ok!(cuStreamWaitEvent(other, event, 0));
    raw_ok!(cuStreamSynchronize(other));
    raw_ok!(cuEventQuery(event));
    raw_ok!(cuEventSynchronize(event));
    assert_eq!(end_capture(stream), OK);
    Ok(())
}

fn only_a_relaxed_thread_may_query_during_a_global_capture() -> Outcome {
    let [stream, other] = start();
    let event = record(other) as usize;
    raw_ok!(cuStreamSynchronize(other));
    for (mut mode, end) in [
        (Mode::CU_STREAM_CAPTURE_MODE_RELAXED, OK),
        (Mode::CU_STREAM_CAPTURE_MODE_GLOBAL, INVALIDATED),
    ] {
        raw_ok!(cuStreamBeginCapture_v2(stream, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL));
        let query = std::thread::spawn(move || {
            raw_ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
            raw!(cuEventQuery(event as _))
        });
        assert_eq!((query.join().expect("no panic") == OK, end_capture(stream)), (end == OK, end));
    }
    Ok(())
}

fn a_peer_copy_breaks_a_capture() -> Outcome {
    let [stream, _] = start();
    let (to, from, context) = (word(), word(), raw_new!(cuCtxGetCurrent()));
    begin_capture(stream);
    assert_eq!(raw!(cuMemcpyPeerAsync(to, context, from, context, 8, stream)), UNSUPPORTED);
    assert_eq!(end_capture(stream), INVALIDATED);
    Ok(())
}
