//! Captures with a guard, which is finished, dropped or forgotten in any place.

use std::cell::RefCell;
use std::thread;

use cuda_rt::{Capture, GraphPool, GraphUpdate, Loan, Stream};

use super::survivors::{assert_refused, times_four};
use cuda_tests::guards::forget_a_capture;
use cuda_tests::raw::foreign_copy;
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    cases![
        a_guard_captures_and_updates_in_a_pool,
        a_dropped_guard_runs_nothing,
        a_second_capture_is_refused_and_leaves_the_first_intact,
        rebinding_an_input_is_refused_at_the_second_replay,
        a_thread_that_exits_gives_its_streams_back,
        a_guard_in_a_thread_local_outlives_its_capture,
        a_capture_cannot_end_in_eagerly_or_a_loans_closure,
        a_capture_cannot_end_in_a_body.alone(),
        a_capture_may_begin_in_another_streams_loan,
    ]
}

fn a_guard_captures_and_updates_in_a_pool() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let pool = GraphPool::new(&device);
    let inputs = [a.upload(&[1u32])?, a.upload(&[2])?];
    let sixteen_times = |input| times_four(&kernels, &b, &times_four(&kernels, &a, input)?);

    let capture = pool.begin_capture(&a)?;
    let result = sixteen_times(&inputs[0])?;
    let mut graph = capture.finish()?;
    a.replay(&graph)?;
    assert_eq!(b.download(&result)?, [16]);

    let bytes = pool.bytes();
    assert!(bytes > 0);
    let capture = graph.begin_update(&a)?;
    let result = sixteen_times(&inputs[1])?;
    assert_eq!(capture.finish_update(&mut graph)?, GraphUpdate::InPlace);
    a.replay(&graph)?;
    assert_eq!(b.download(&result)?, [32]);
    assert_eq!(pool.bytes(), bytes);
    Ok(())
}

fn a_dropped_guard_runs_nothing() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    let (graph, ()) = a.capture(|a| a.fill(&mut buffer, 1))?;
    let capture = graph.begin_update(&a)?;
    b.fill(&mut buffer, 2)?;
    drop(capture);
    assert_eq!(b.download(&buffer)?, [0]);
    b.replay(&graph)?;
    assert_eq!(a.download(&buffer)?, [1]);
    Ok(device.synchronize()?)
}

fn a_second_capture_is_refused_and_leaves_the_first_intact() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    let capture = a.begin_capture()?;
    assert_refused(b.begin_capture(), "capturing already");
    assert_refused(a.eagerly(Stream::begin_capture), "capturing already");
    a.fill(&mut buffer, 3)?;
    a.replay(&capture.finish()?)?;
    assert_eq!(a.download(&buffer)?, [3]);
    Ok(())
}

fn rebinding_an_input_is_refused_at_the_second_replay() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let mut x = a.upload(&[1u32])?;
    let capture = a.begin_capture()?;
    x = times_four(&kernels, &a, &x)?;
    let graph = capture.finish()?;
    a.replay(&graph)?;
    assert_eq!(a.download(&x)?, [4]);
    assert_refused(a.replay(&graph), "keep the old buffer");
    Ok(())
}

fn a_thread_that_exits_gives_its_streams_back() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    forget_a_capture(&a, || b.copy(&mut buffer, &a.upload(&[5])?))?;
    device.synchronize()?;
    assert_eq!([a.download(&buffer)?, b.download(&buffer)?], [[0], [0]]);
    Ok(())
}

/// The crate's own destructor may run before the thread-local's, or after it.
fn a_guard_in_a_thread_local_outlives_its_capture() -> Outcome {
    thread_local!(static OPEN: RefCell<Option<Capture>> = const { RefCell::new(None) });
    let (_device, [a, _], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    for is_registered_first in [true, false] {
        let leave_open = || {
            if is_registered_first {
                OPEN.set(None);
            }
            OPEN.set(Some(a.begin_capture()?));
            a.fill(&mut buffer, 1)
        };
        thread::scope(|scope| scope.spawn(leave_open).join()).expect("no panic")?;
        assert_eq!(a.download(&buffer)?, [0]);
    }
    Ok(())
}

fn a_capture_cannot_end_in_eagerly_or_a_loans_closure() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    let capture = a.begin_capture()?;
    a.fill(&mut buffer, 1)?;
    assert_refused(a.eagerly(|_| capture.finish()), "finish it after");
    assert_eq!(a.download(&buffer)?, [0]);

    let capture = a.begin_capture()?;
    a.lend([], |_, []| {
        assert_refused(capture.finish(), "finish it after");
        // The rest of the closure still belongs to the abandoned capture.
        a.fill(&mut buffer, 2)
    })??;
    assert_eq!(a.download(&buffer)?, [0]);
    Ok(())
}

fn a_capture_cannot_end_in_a_body() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let mut buffer = a.zeros::<u32>(1)?;
    let mut flag = a.upload(&[1u32])?;
    let mut capture = Some(a.begin_capture()?);
    a.run_while(&mut flag, |a, flag| {
        assert_refused(capture.take().expect("one call").finish(), "finish it after");
        assert_refused(a.begin_capture(), "capturing already");
        a.fill(&mut buffer, 1)?;
        a.fill(flag, 0)
    })?;
    let mut capture = Some(a.begin_capture()?);
    a.run_if_else(&flag, |a, _| {
        capture = None;
        a.fill(&mut buffer, 2)
    })?;
    assert_eq!([a.download(&buffer)?, a.download(&flag)?], [[0], [1]]);
    Ok(())
}

fn a_capture_may_begin_in_another_streams_loan() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let from = a.upload(&[7u32])?;
    let mut to = a.zeros::<u32>(1)?;
    let capture = a.lend([Loan::write(&mut to), Loan::read(&from)], |_, [to, from]| {
        a.synchronize()?;
        kernels.dawdle(&a, 20_000_000)?;
        foreign_copy(&a, to, from, 1)?;
        assert_refused(a.begin_capture(), "lent");
        b.begin_capture()
    })??;
    assert_eq!(capture.finish()?.node_counts()?.total, 0);
    assert_eq!(b.download(&to)?, [7]);
    Ok(())
}
