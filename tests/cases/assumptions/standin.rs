//! The stand-in itself: it must object to each kind of misuse, and to nothing else.

use cuda_sys::driver::{CUdeviceptr, CUresult, CUstream};
use cuda_tests::raw::*;
use cuda_tests::{Case, Outcome, cases, raw, raw_new, raw_ok};

use crate::driver::{self, Pace};

pub fn cases() -> Vec<Case> {
    let mut cases = cases![
        unordered_writes_race_even_when_one_has_already_run,
        a_write_races_with_an_unordered_read,
        a_free_races_with_an_unordered_use,
        a_use_races_with_an_unordered_allocation,
        branches_of_a_graph_race,
        events_signals_and_the_host_each_order_work,
        reads_and_disjoint_writes_do_not_race,
        a_blocking_free_behind_a_closed_wait_is_reported,
        stale_handles_and_stray_addresses_are_reported,
        held_work_runs_when_told,
    ];
    cases.extend(
        crate::assumptions::both::cases()
            .into_iter()
            .map(|fact| fact.first(driver::expect_objections)),
    );
    cases
}

fn fill(address: CUdeviceptr, stream: CUstream) {
    raw_ok!(cuMemsetD32Async(address, 7, 4, stream));
}

fn read(address: CUdeviceptr, stream: CUstream) {
    let to = raw_new!(cuMemAlloc_v2(16));
    raw_ok!(cuMemcpyDtoDAsync_v2(to, address, 16, stream));
}

#[track_caller]
fn objects(words: &str, misuse: impl FnOnce([CUstream; 2], CUdeviceptr)) -> Outcome {
    let streams = start();
    driver::expect_objections();
    misuse(streams, raw_new!(cuMemAlloc_v2(32)));
    driver::run();
    let objection = driver::objection().expect("the stand-in should object");
    assert!(objection.contains(words), "{objection}");
    Ok(())
}

fn unordered_writes_race_even_when_one_has_already_run() -> Outcome {
    objects("race", |[a, b], memory| {
        fill(memory, a);
        driver::run();
        fill(memory + 12, b);
    })
}

fn a_write_races_with_an_unordered_read() -> Outcome {
    objects("race", |[a, b], memory| {
        read(memory, a);
        fill(memory, b);
    })
}

fn a_free_races_with_an_unordered_use() -> Outcome {
    objects("race", |[a, b], _| {
        let memory = pooled(16, a);
        raw_ok!(cuStreamSynchronize(a));
        read(memory, b);
        raw_ok!(cuMemFreeAsync(memory, a));
    })
}

fn a_use_races_with_an_unordered_allocation() -> Outcome {
    objects("race", |[a, b], _| fill(pooled(16, a), b))
}

fn branches_of_a_graph_race() -> Outcome {
    objects("race", |[a, b], memory| {
        begin_capture(a);
        raw_ok!(cuStreamWaitEvent(b, record(a), 0));
        fill(memory, a);
        fill(memory, b);
        raw_ok!(cuStreamWaitEvent(a, record(b), 0));
        _ = end_capture(a);
    })
}

fn events_signals_and_the_host_each_order_work() -> Outcome {
    let [a, b] = start();
    let memory = raw_new!(cuMemAlloc_v2(32));
    fill(memory, a);
    raw_ok!(cuStreamWaitEvent(b, record(a), 0));
    fill(memory, b);
    assert_eq!(wait_value(a, memory + 16, 1), CUresult::CUDA_SUCCESS);
    fill(memory, a);
    assert_eq!(write_value(b, memory + 16, 1, 1), CUresult::CUDA_SUCCESS);
    raw_ok!(cuStreamSynchronize(a));
    let mut words = [0_u32; 4];
    raw_ok!(cuMemcpyDtoHAsync_v2(words.as_mut_ptr().cast(), memory, 16, b));
    assert_eq!(words, [7; 4]);
    Ok(())
}

fn reads_and_disjoint_writes_do_not_race() -> Outcome {
    let [a, b] = start();
    driver::expect_objections();
    let memory = raw_new!(cuMemAlloc_v2(48));
    for (stream, offset) in [(a, 16), (b, 32)] {
        read(memory, stream);
        fill(memory + offset, stream);
    }
    driver::run();
    assert_eq!((driver::pending(), driver::objection()), (0, None));
    Ok(())
}

fn a_blocking_free_behind_a_closed_wait_is_reported() -> Outcome {
    objects("would block", |[a, _], memory| {
        _ = wait_value(a, memory, 1);
        let unrelated = raw_new!(cuMemAlloc_v2(4));
        _ = raw!(cuMemFree_v2(unrelated));
    })
}

fn stale_handles_and_stray_addresses_are_reported() -> Outcome {
    objects("out of bounds", |[a, _], memory| _ = raw!(cuMemsetD32Async(memory, 0, 9, a)))?;
    objects("destroyed handle", |[a, _], _| {
        raw_ok!(cuStreamDestroy_v2(a));
        _ = raw!(cuStreamQuery(a));
    })?;
    objects("not a live allocation", |_, memory| {
        raw_ok!(cuMemFree_v2(memory));
        _ = raw!(cuMemFree_v2(memory));
    })
}

fn held_work_runs_when_told() -> Outcome {
    let [a, _] = start();
    driver::pace(Pace::Held);
    fill(raw_new!(cuMemAlloc_v2(16)), a);
    for _ in 0..3 {
        assert_eq!(raw!(cuStreamQuery(a)), CUresult::CUDA_ERROR_NOT_READY);
    }
    driver::run();
    raw_ok!(cuStreamQuery(a));
    Ok(())
}
