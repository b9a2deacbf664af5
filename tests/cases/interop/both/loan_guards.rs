//! Loans with a guard, which is dropped early, late, elsewhere or never.
//!
//! The foreign work is a copy. Where a case checks an order, `dawdle` delays the copy on a GPU, and
//! the stand-in objects to any race.

use std::mem::forget;

use cuda_rt::host::HostBuffer;
use cuda_rt::{DeviceBuffer, ErrorKind, Loan, Result, SharedBuffer, Stream};

use cuda_tests::raw::foreign_copy;
use cuda_tests::rig::{ROOM, busy, finish, is_held, rig};
use cuda_tests::{Case, Outcome, cases, raw_ok};

const SLOW: u32 = 20_000_000;

pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        a_write_through_a_shared_view_is_ordered_however_its_guard_ends,
        another_stream_follows_a_loan_that_is_still_open,
        an_ended_loan_holds_up_no_other_stream.unsanitized(),
        a_mapping_waits_for_a_forgotten_loan,
        a_free_follows_work_that_comes_after_the_guard.unsanitized(),
        a_temporary_is_not_reused_beside_work_that_comes_after_the_guard,
        a_capture_takes_in_a_loan_that_is_open,
        a_loan_may_outlast_the_capture_that_it_was_made_in,
        a_branch_follows_a_loan_that_is_still_open,
        a_loan_lasts_through_a_conditional_and_may_end_in_eagerly.alone(),
        a_stream_with_a_forgotten_loan_can_be_captured,
        loans_cross_a_gate_and_take_room_behind_it.unsanitized(),
    ];
    cases.into_iter().map(Case::cached).collect()
}

/// Copies `from` to an address, by foreign work.
fn copy_to(stream: &Stream, address: u64, from: &DeviceBuffer<u32>) -> Result<()> {
    let lent = stream.loan(Loan::read(from))?;
    foreign_copy(stream, address, lent.address(), from.len())
}

fn a_write_through_a_shared_view_is_ordered_however_its_guard_ends() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    for ending in ["dropped", "dropped on another thread", "forgotten"] {
        let from = b.upload(&[1u32, 2])?;
        let to = b.zeros::<u32>(3)?;
        let lent = a.loan(Loan::write_shared(to.slice(1..)?))?;
        assert_eq!(lent.address(), to.as_raw() + 4);
        // This checkpoint comes before the foreign work, so it must not stand for the loan.
        a.record()?.wait()?;
        kernels.dawdle(&a, SLOW)?;
        copy_to(&a, lent.address(), &from)?;
        match ending {
            "dropped" => drop(lent),
            "forgotten" => forget(lent),
            _ => std::thread::scope(|scope| _ = scope.spawn(move || drop(lent))),
        }
        assert_eq!(b.download(&to)?, [0, 1, 2], "{ending}");
    }
    Ok(())
}

fn another_stream_follows_a_loan_that_is_still_open() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let from = a.upload(&[5u32])?;
    let shared = SharedBuffer::from(a.zeros::<u32>(1)?);
    let lent = a.loan(Loan::write(shared.view_mut()))?;
    a.record()?.wait()?;
    kernels.dawdle(&a, SLOW)?;
    copy_to(&a, lent.address(), &from)?;
    let add = || kernels.add(&b, shared.view_mut(), 1);
    std::thread::scope(|scope| scope.spawn(add).join()).expect("no panic")?;
    drop(lent);
    assert_eq!(a.download(&shared)?, [6]);
    Ok(())
}

fn an_ended_loan_holds_up_no_other_stream() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let mut ended = a.zeros::<u32>(1)?;
    let read = a.zeros::<u32>(1)?;
    let mut copy = b.alloc::<u32>(1)?;
    drop(a.loan(Loan::write(&mut ended))?);
    let _only_reads = a.loan(Loan::read(&read))?;
    a.synchronize()?;
    let _busy = busy(&a)?;
    b.copy(&mut copy, &read)?;
    b.fill(&mut ended, 1)?;
    Ok(finish(&b)?)
}

fn a_mapping_waits_for_a_forgotten_loan() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let from = a.upload(&[9u32])?;
    let mut on_host = HostBuffer::<u32>::zeros(&device, 1)?;
    let to = a.loan(Loan::write(&mut on_host))?;
    let lent = a.loan(Loan::read(&from))?;
    a.synchronize()?;
    kernels.dawdle(&a, SLOW)?;
    let copy = |raw, []: [u64; 0]| raw_ok!(cuMemcpyAsync(to.address(), lent.address(), 4, raw));
    a.lend([], copy)?;
    forget(to);
    assert_eq!(*on_host.map()?, [9]);
    Ok(())
}

fn a_free_follows_work_that_comes_after_the_guard() -> Outcome {
    const LEN: usize = 1 << 16;
    let (_device, [a, b], _) = rig()?;
    let mut out = a.zeros::<u32>(LEN)?;
    for is_used_elsewhere in [false, true] {
        let mut buffer = a.alloc::<u32>(LEN)?;
        let address = a.loan(Loan::write(&mut buffer))?.address();
        if is_used_elsewhere { &b } else { &a }.fill(&mut buffer, 7)?;
        b.synchronize()?;
        a.synchronize()?;

        let busy = busy(&a)?;
        foreign_copy(&a, a.loan(Loan::write(&mut out))?.address(), address, LEN)?;
        drop(buffer);
        // These would get its bytes, if the free followed only the uses that were declared.
        let others = [b.zeros::<u32>(LEN)?, b.zeros(LEN)?];
        assert!(others.iter().all(|other| other.as_raw() != address));
        assert!(is_held(&a)?);
        drop(busy);
        a.synchronize()?;
        assert!(a.download(&out)?.iter().all(|&word| word == 7));
    }
    Ok(())
}

fn a_temporary_is_not_reused_beside_work_that_comes_after_the_guard() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let mut out = a.zeros::<u32>(4)?;
    let to = a.loan(Loan::write(&mut out))?;
    let capture = a.begin_capture()?;
    let temporary = a.upload(&[7u32; 4])?;
    let address = a.loan(Loan::read(&temporary))?.address();
    // From here on `b` follows every declared use of the temporary.
    b.copy(&mut b.alloc::<u32>(4)?, &temporary)?;
    kernels.dawdle(&a, SLOW)?;
    foreign_copy(&a, to.address(), address, 4)?;
    drop(temporary);
    let _others = [b.zeros::<u32>(4)?, b.zeros(4)?, b.zeros(4)?];
    let graph = capture.finish()?;
    drop(to);
    a.replay(&graph)?;
    assert_eq!(a.download(&out)?, [7; 4]);
    Ok(())
}

fn a_capture_takes_in_a_loan_that_is_open() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    for root in [&a, &b] {
        let mut out = a.zeros::<u32>(1)?;
        let mut input = a.zeros::<u32>(1)?;
        let to = a.loan(Loan::write(&mut out))?;
        let from = a.loan(Loan::read(&input))?;
        let capture = root.begin_capture()?;
        kernels.dawdle(&a, SLOW)?;
        foreign_copy(&a, to.address(), from.address(), 1)?;
        drop(to);
        let graph = capture.finish()?;
        drop(from);

        a.fill(&mut input, 3)?;
        // The graph keeps the input, and its replay is ordered for both buffers.
        drop(input);
        let _other = a.zeros::<u32>(1)?;
        b.replay(&graph)?;
        assert_eq!(a.download(&out)?, [3]);
    }
    Ok(())
}

fn a_loan_may_outlast_the_capture_that_it_was_made_in() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let from = a.upload(&[4u32])?;
    a.synchronize()?;
    let used = device.pool().usage()?.used;
    let capture = a.begin_capture()?;
    let mut result = a.alloc::<u32>(1)?;
    let to = a.loan(Loan::write(&mut result))?;
    copy_to(&a, to.address(), &from)?;
    let graph = capture.finish()?;
    let next = a.begin_capture()?;
    drop(to);
    assert_eq!(next.finish()?.node_counts()?.total, 0);

    // The late drop has not made the result count as written.
    assert_eq!(a.download(&result).unwrap_err().kind(), ErrorKind::Capture);
    b.replay(&graph)?;
    assert_eq!(a.download(&result)?, [4]);
    drop((graph, result));
    device.synchronize()?;
    assert_eq!(device.pool().usage()?.used, used);
    Ok(())
}

fn a_branch_follows_a_loan_that_is_still_open() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let from = a.upload(&[2u32])?;
    let middle = a.zeros::<u32>(1)?;
    let mut out = a.zeros::<u32>(1)?;
    let (graph, ()) = a.capture(|a| {
        let to = a.loan(Loan::write_shared(&middle))?;
        b.wait_for(&a.record()?)?;
        b.copy(&mut out, &middle)?;
        a.wait_for(&b.record()?)?;
        kernels.dawdle(a, SLOW)?;
        copy_to(a, to.address(), &from)?;
        forget(to);
        b.copy(&mut out, &middle)
    })?;
    a.replay(&graph)?;
    assert_eq!(a.download(&out)?, [2]);
    Ok(())
}

fn a_loan_lasts_through_a_conditional_and_may_end_in_eagerly() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let mut flag = a.zeros::<u32>(1)?;
    let input = a.upload(&[6u32])?;
    let mut out = a.zeros::<u32>(1)?;
    let (graph, ()) = a.capture(|a| {
        let to = b.loan(Loan::write(&mut out))?;
        let from = b.loan(Loan::read(&input))?;
        a.run_if(&flag, |_| {
            // Only the open loans bring `b` into the body.
            raw_ok!(cuMemcpyDtoDAsync_v2(to.address(), from.address(), 4, b.as_raw()));
            drop(to);
            Ok(())
        })?;
        a.eagerly(|_| {
            drop(from);
            Ok(())
        })
    })?;
    for (is_set, expected) in [(0, 0), (1, 6)] {
        a.fill(&mut flag, is_set)?;
        a.replay(&graph)?;
        assert_eq!(b.download(&out)?, [expected]);
    }
    Ok(())
}

fn a_stream_with_a_forgotten_loan_can_be_captured() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let mut out = a.zeros::<u32>(1)?;
    a.synchronize()?;
    let used = device.pool().usage()?.used;
    for _ in 0..100 {
        forget(a.loan(Loan::write(&mut a.alloc::<u32>(1000)?))?);
        forget(a.loan(Loan::write(&mut out))?);
    }
    let (graph, ()) = a.capture(|a| a.fill(&mut out, 8))?;
    a.replay(&graph)?;
    assert_eq!(a.download(&out)?, [8]);
    device.synchronize()?;
    assert_eq!(device.pool().usage()?.used, used, "the dropped buffers should have been freed");
    Ok(())
}

fn loans_cross_a_gate_and_take_room_behind_it() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let from = a.upload(&[3u32])?;
    let mut out = a.zeros::<u32>(1)?;
    let to = a.loan(Loan::write(&mut out))?;
    let gate = a.gate()?;
    copy_to(&a, to.address(), &from)?;
    drop(to);
    assert_eq!(b.download(&out).unwrap_err().kind(), ErrorKind::WouldDeadlock);
    let refusal = (0..=ROOM).find_map(|_| a.loan(Loan::read(&from)).err());
    assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::WouldDeadlock));
    gate.open();
    assert_eq!(b.download(&out)?, [3]);
    Ok(())
}
