//! Each wait that orders work is there, is needed, and is the only one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cuda_rt::{
    DeviceBuffer, HostSignal, Loan, ManagedBuffer, MemOp, Result, Signal, Stream, Until,
};
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases, raw_ok};

use crate::driver::{self, Pace};
use crate::rig::rig;

type Scene = fn(&[Stream; 3], &Kernels, DeviceBuffer<u32>) -> Result<()>;

/// Each gets a buffer just written on its first stream, and needs so many waits.
const SCENES: [(&str, u64, Scene); 12] = [
    ("read_after_write", 1, |[_, b, _], _, x| read(b, &x).map(|()| std::mem::forget(x))),
    ("write_after_write", 1, |[_, b, _], _, mut x| b.fill(&mut x, 1)),
    ("write_after_read", 2, |[a, b, _], _, mut x| read(b, &x).and_then(|()| a.fill(&mut x, 1))),
    ("free_after_read", 2, |[_, b, _], _, x| read(b, &x)),
    ("free_after_two_reads", 4, |[_, b, c], _, x| read(b, &x).and_then(|()| read(c, &x))),
    ("write_after_a_mark", 1, |[a, b, _], _, mut x| {
        a.hand_over(&x).and_then(|()| b.fill(&mut x, 1))
    }),
    ("write_after_a_stale_mark", 1, |[a, b, _], _, mut x| {
        a.hand_over(&x)?;
        a.fill(&mut x, 1)?;
        b.fill(&mut x, 2)
    }),
    ("launch_after_write", 1, |[_, b, _], kernels, mut x| kernels.stir(b, x.view_mut(), 1)),
    ("replay_between_writes", 2, |[a, b, _], _, mut x| {
        let (graph, ()) = a.capture(|a| a.fill(&mut x, 1))?;
        b.replay(&graph)?;
        a.fill(&mut x, 2)
    }),
    ("loan_after_write", 1, |[_, b, _], _, mut x| {
        b.lend([Loan::write(&mut x)], |b, [x]| raw_ok!(cuMemsetD32Async(x, 1, 4, b)))
    }),
    ("untracked_use_after_an_event", 1, |[a, b, _], _, x| {
        b.wait_for(&a.record()?)?;
        raw_ok!(cuMemsetD32Async(x.as_raw(), 1, 4, b.as_raw()));
        b.synchronize()
    }),
    ("uses_of_a_global", 2, |[a, b, _], kernels, mut x| {
        let mut table = kernels.module.global::<u32>("table")?;
        a.fill(&mut table, 1)?;
        b.fill(&mut table, 2)?;
        a.copy(&mut x, table.slice(..4)?)
    }),
];

pub fn cases() -> Vec<Case> {
    let mut cases = cases![
        a_warm_launch_makes_no_heap_allocation_and_no_event_call,
        a_mark_lets_another_stream_overtake_later_work,
        a_branch_of_a_graph_waits_for_the_write_that_it_reads,
        a_drop_while_other_streams_read_never_waits_for_the_device,
        many_readers_are_all_followed,
        a_signal_holds_its_first_value_on_every_stream,
        a_signals_word_is_not_reused_until_its_operations_have_passed,
        mapping_a_managed_buffer_waits_for_each_stream,
    ];
    cases.extend(SCENES.map(|(name, waits, scene)| {
        Case::in_module(module_path!(), "each_wait_is_needed", move || {
            each_wait_is_needed(waits, scene)
        })
        .variant(name)
    }));
    cases
}

fn read(stream: &Stream, from: &DeviceBuffer<u32>) -> Result<()> {
    stream.copy(&mut stream.alloc(from.len())?, from)
}

/// Plays a scene as it is, and then once for each of its waits with the driver ignoring that one.
fn each_wait_is_needed(waits: u64, scene: Scene) -> Outcome {
    driver::pace(Pace::OnDemand);
    for ignored in (0..=waits).rev() {
        let (device, streams, kernels) = rig()?;
        crate::rig::keep_no_spares(&device)?;
        let buffer = streams[0].zeros(4)?;
        driver::expect_objections();
        driver::ignore_waits(ignored, 1);
        let before = driver::calls("cuStreamWaitEvent");
        scene(&streams, &kernels, buffer)?;
        assert_eq!(driver::calls("cuStreamWaitEvent") - before, waits);
        device.synchronize()?;
        match driver::objection() {
            Some(objection) => {
                assert!(ignored < waits && objection.starts_with("race"), "{objection}")
            }
            None => assert_eq!(ignored, waits, "nothing objects to the loss of wait {ignored}"),
        }
    }
    Ok(())
}

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn a_warm_launch_makes_no_heap_allocation_and_no_event_call() -> Outcome {
    let (_device, [a, b, _], kernels) = rig()?;
    // One input lives on another stream, as shared weights do.
    let (mut out, own, shared) = (a.alloc(64)?, a.zeros(64)?, b.zeros(64)?);
    let mut count = |launches| {
        let calls = || (driver::calls("Event"), driver::calls(""));
        let (calls_before, allocations_before) = (calls(), ALLOCATIONS.get());
        (0..launches).try_for_each(|salt| {
            kernels.mix(&a, out.view_mut(), [own.view(), shared.view()], salt)
        })?;
        let (allocations, calls) = (ALLOCATIONS.get() - allocations_before, calls());
        Ok::<_, cuda_rt::Error>((allocations, calls.0 - calls_before.0, calls.1 - calls_before.1))
    };
    let (allocations, event_calls, _) = count(1)?;
    assert!(
        allocations > 0 && event_calls > 0,
        "the first launch should show that both are counted"
    );
    // Each is `cuCtxGetCurrent` and `cuLaunchKernel`.
    assert_eq!(count(1000)?, (0, 0, 2000));
    Ok(())
}

fn a_mark_lets_another_stream_overtake_later_work() -> Outcome {
    let (_device, [a, b, _], _) = rig()?;
    let buffer = a.upload(&[1, 2, 3])?;
    a.hand_over(&buffer)?;
    let _gate = a.gate()?;
    assert_eq!(b.download(&buffer)?, [1, 2, 3]);
    Ok(())
}

fn a_branch_of_a_graph_waits_for_the_write_that_it_reads() -> Outcome {
    let (_device, [a, b, _], _) = rig()?;
    let mut buffer = a.zeros::<u32>(4)?;
    let mut capture = || a.capture(|a| a.fill(&mut buffer, 1).and_then(|()| read(&b, &buffer)));
    capture()?;
    driver::expect_objections();
    // The first wait is the fork.
    driver::ignore_waits(1, 1);
    capture()?;
    assert!(driver::objection().is_some_and(|objection| objection.starts_with("race")));
    Ok(())
}

fn a_drop_while_other_streams_read_never_waits_for_the_device() -> Outcome {
    let (device, [a, b, c], _) = rig()?;
    crate::rig::keep_no_spares(&device)?;
    let source = a.upload(&[7_u32; 4])?;
    let mut copies = [b.alloc(4)?, c.alloc(4)?];
    driver::pace(Pace::Held);
    let before = (driver::calls("Synchronize"), driver::device_waits(), driver::live().allocations);
    b.copy(&mut copies[0], &source)?;
    c.copy(&mut copies[1], &source)?;
    drop(source);
    let after =
        (driver::calls("Synchronize"), driver::device_waits(), driver::live().allocations + 1);
    assert_eq!(after, before);

    driver::pace(Pace::OnDemand);
    a.synchronize()?;
    assert_eq!(driver::pending(), 0, "the free should follow both copies");
    assert_eq!([b.download(&copies[0])?, c.download(&copies[1])?], [[7; 4]; 2]);
    Ok(())
}

/// Readers on dropped streams are forgotten once there are many, but only if they have finished.
fn many_readers_are_all_followed() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    driver::pace(Pace::OnDemand);
    let mut source = a.upload(&[7_u32; 4])?;
    let mut copies = Vec::new();
    for _ in 0..40 {
        let reader = Stream::new(&device)?;
        let mut copy = reader.alloc(4)?;
        reader.copy(&mut copy, &source)?;
        copies.push(copy);
    }
    a.fill(&mut source, 0)?;
    a.synchronize()?;
    for copy in &copies {
        assert_eq!(a.download(copy)?, [7; 4]);
    }
    Ok(())
}

fn mapping_a_managed_buffer_waits_for_each_stream() -> Outcome {
    let (device, [a, b, _], _) = rig()?;
    driver::pace(Pace::OnDemand);
    let (mut managed, mut copy) = (ManagedBuffer::<u32>::zeros(&device, 4)?, b.alloc(4)?);
    a.fill(&mut managed, 5)?;
    assert_eq!(*managed.map()?, [5; 4]);
    b.copy(&mut copy, &managed)?;
    managed.map()?.fill(6);
    assert_eq!(b.download(&copy)?, [5; 4]);
    Ok(())
}

fn a_signal_holds_its_first_value_on_every_stream() -> Outcome {
    driver::pace(Pace::OnDemand);
    let (device, [a, _, _], _) = rig()?;
    let signal = Signal::new(&device, 0x1_0000_0002_u64)?;
    let mut value = 0_u64;
    raw_ok!(cuMemcpyDtoHAsync_v2((&raw mut value).cast(), signal.as_raw(), 8, a.as_raw()));
    assert_eq!(value, 0x1_0000_0002);
    Ok(())
}

fn a_signals_word_is_not_reused_until_its_operations_have_passed() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let hold = HostSignal::new(&device, 0_u32)?;
    a.mem_op(MemOp::wait(&hold, Until::Equal(1)))?;
    a.mem_op(MemOp::write(&*HostSignal::new(&device, 0_u32)?, 7))?;
    let next = HostSignal::new(&device, 0_u32)?;
    hold.store(1);
    a.synchronize()?;
    assert_eq!(next.load(), 0);
    Ok(())
}
