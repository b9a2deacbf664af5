//! Buffers that outlive a capture or a conditional's body, where the device decides what runs.

use cuda_rt::{DeviceBuffer, Result, SharedBuffer, Stream};

use super::survivors::{assert_refused, capture, pools, scribble, times_four};
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, cases};

const ADVICE: &str = "allocate the buffer before the conditional";

pub fn cases() -> Vec<Case> {
    let cases = cases![
        rebinding_in_a_body_is_refused,
        a_survivor_that_a_skipped_body_fills_keeps_its_contents,
        a_buffer_that_could_be_wrong_may_not_outlive_a_branch,
        state_that_a_branch_allocates_lasts_whichever_branch_runs,
    ];
    cases.into_iter().map(Case::alone).collect()
}

fn rebinding_in_a_body_is_refused() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let looped = |a: &Stream, rebinds: bool| {
        let mut x = a.upload(&[1u32])?;
        a.run_while(&mut a.upload(&[3u32])?, |a, rounds| {
            let next = times_four(&kernels, a, &x)?;
            if rebinds {
                x = next;
            } else {
                a.copy(&mut x, &next)?;
            }
            kernels.add(a, rounds, u32::MAX)
        })?;
        Ok(x)
    };
    let skipped = |a: &Stream| {
        let mut x = a.upload(&[7u32])?;
        a.run_if(&a.zeros(1)?, |a| times_four(&kernels, a, &x).map(|next| x = next))?;
        Ok(x)
    };
    assert_eq!([a.download(&looped(&a, true)?)?, a.download(&skipped(&a)?)?], [[64], [7]]);
    for pool in pools(&a) {
        assert_refused(capture(&pool, &a, |a| looped(a, true)), ADVICE);
        assert_refused(capture(&pool, &a, skipped), ADVICE);
        assert_refused(capture(&pool, &a, |a| Ok(skipped(a).is_ok())), "incomplete");
        let (graph, x) = capture(&pool, &a, |a| looped(a, false))?;
        a.replay(&graph)?;
        assert_eq!(a.download(&x)?, [64]);
    }
    Ok(())
}

fn a_survivor_that_a_skipped_body_fills_keeps_its_contents() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let mut flag = a.zeros::<u32>(1)?;
    for pool in pools(&a) {
        let (graph, mut x) = capture(&pool, &a, |a| {
            a.run_if(&flag, scribble)?;
            scribble(a)?;
            let mut x = a.alloc::<u32>(1)?;
            a.run_if(&flag, |a| a.fill(&mut x, 5))?;
            Ok(x)
        })?;
        a.fill(&mut x, 7)?;
        for (is_taken, expected) in [(0, 7), (1, 5), (0, 5)] {
            a.fill(&mut flag, is_taken)?;
            a.replay(&graph)?;
            assert_eq!(a.download(&x)?, [expected], "{pool:?}");
        }
    }
    Ok(())
}

fn a_buffer_that_could_be_wrong_may_not_outlive_a_branch() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let flag = a.zeros::<u32>(1)?;
    let assert_body_refused = |body: &mut dyn FnMut(&Stream) -> Result<()>| {
        assert_refused(a.capture(|a| a.run_if(&flag, body)), ADVICE);
    };
    // The old value is a clone that the capture never uses.
    let original = SharedBuffer::from(a.zeros::<u32>(3)?);
    let mut clone = original.clone();
    assert_body_refused(&mut |a| a.zeros(1).map(|new| clone = new.into()));

    // The old value is kept.
    let mut x = a.zeros::<u32>(2)?;
    let mut history = Vec::new();
    assert_body_refused(&mut |a| {
        let next = times_four(&kernels, a, &x)?;
        history.push(std::mem::replace(&mut x, next));
        Ok(())
    });

    let mut out: Option<DeviceBuffer<u32>> = None;
    assert_body_refused(&mut |a| scribble(a).and_then(|()| a.alloc(1)).map(|new| out = Some(new)));
    out = None;
    let both = |a: &Stream| a.run_if_else(&flag, |a, _| a.zeros(1).map(|new| out = Some(new)));
    assert_refused(a.capture(both), ADVICE);
    Ok(())
}

fn state_that_a_branch_allocates_lasts_whichever_branch_runs() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let mut index = a.zeros::<u32>(1)?;
    let yes = a.upload(&[1u32])?;
    for pool in pools(&a) {
        let mut counts = Vec::new();
        let (graph, ()) = capture(&pool, &a, |a| {
            a.fill(&mut a.alloc::<u32>(1024)?, 666)?;
            a.run_switch(&index, 2, |a, _| {
                a.run_if(&yes, |a| {
                    let count = SharedBuffer::from(a.alloc::<u32>(2)?);
                    kernels.add(a, count.slice(..1)?.view_mut(), 1)?;
                    counts.push(count);
                    Ok(())
                })
            })?;
            scribble(a)
        })?;
        for count in &counts {
            a.fill(count.view_mut(), 10)?;
        }
        for case in [1, 0, 2, 1] {
            a.fill(&mut index, case)?;
            a.replay(&graph)?;
        }
        assert_eq!([a.download(&counts[0])?, a.download(&counts[1])?], [[11, 10], [12, 10]]);
    }
    Ok(())
}
