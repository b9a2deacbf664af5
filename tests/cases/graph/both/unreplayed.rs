//! What may use a buffer from a capture before the graph has run.

use cuda_rt::Loan;

use super::survivors::{assert_refused, capture, pools, times_four};
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, cases, raw_ok};

pub fn cases() -> Vec<Case> {
    cases![
        a_buffer_is_not_read_before_its_graph_has_run,
        a_raw_launch_counts_as_a_replay,
        a_refused_call_leaves_its_output_unreadable,
        a_write_of_one_part_leaves_the_rest_unreadable,
        an_update_in_place_reads_its_buffer,
        state_is_not_updated_before_the_graph_that_sets_it_up_has_run,
        any_graph_that_overwrites_a_buffer_or_nests_its_graph_fills_it,
        a_lazy_cache_takes_eager_writes_before_any_replay,
        an_overwrite_in_parts_counts_as_one_of_the_whole,
    ]
}

fn a_buffer_is_not_read_before_its_graph_has_run() -> Outcome {
    const ADVICE: &str = "replay that graph first";
    let (_device, [a, b], kernels) = rig()?;
    for pool in pools(&a) {
        let (first, table) = capture(&pool, &a, |a| a.upload(&[3u32]))?;
        let (second, out) = capture(&pool, &a, |a| times_four(&kernels, a, &table))?;
        assert_refused(b.replay(&second), ADVICE);
        assert_refused(b.download(&table), ADVICE);
        assert_refused(b.download(&out), ADVICE);
        a.replay(&first)?;
        b.replay(&second)?;
        assert_eq!(a.download(&out)?, [12]);
    }

    let mut left_behind = None;
    let failed = a.capture(|a| {
        left_behind = Some(a.upload(&[3u32])?);
        a.synchronize()
    });
    assert!(failed.is_err());
    let mut table = left_behind.expect("allocated");
    assert_refused(times_four(&kernels, &a, &table), ADVICE);
    a.fill(&mut table, 4)?;
    assert_eq!(a.download(&table)?, [4]);
    Ok(())
}

fn a_raw_launch_counts_as_a_replay() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let (graph, out) = a.capture(|a| a.upload(&[3u32]))?;
    device.synchronize()?;
    let no_loans: [Loan; 0] = [];
    a.lend(no_loans, |raw, []| raw_ok!(cuGraphLaunch(graph.as_raw(), raw)))?;
    a.synchronize()?;
    assert_eq!(a.download(&out)?, [3]);
    Ok(())
}

fn a_refused_call_leaves_its_output_unreadable() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let (_graph, (table, mut out)) = a.capture(|a| Ok((a.upload(&[3u32])?, a.upload(&[4u32])?)))?;
    assert_refused(kernels.mix(&a, out.view_mut(), [table.view(); 2], 0), "replay that graph");
    assert_refused(a.download(&out), "replay that graph");
    Ok(())
}

fn a_write_of_one_part_leaves_the_rest_unreadable() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let (_graph, mut table) = a.capture(|a| a.upload(&[3u32, 4]))?;
    assert_refused(a.fill(table.slice_mut(..1)?, 9), "overwrite the whole");
    assert_refused(a.download(&table), "replay that graph");
    Ok(())
}

fn an_update_in_place_reads_its_buffer() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let mut state = None;
    let failed = a.capture(|a| {
        state = Some(a.upload(&[3u32])?);
        a.synchronize()
    });
    assert!(failed.is_err());
    let mut state = state.expect("allocated");
    assert_refused(kernels.add(&a, state.view_mut(), 1), "replay that graph");
    Ok(())
}

fn state_is_not_updated_before_the_graph_that_sets_it_up_has_run() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    for pool in pools(&a) {
        let (set_up, mut state) = capture(&pool, &a, |a| a.upload(&[3u32]))?;
        let (step, ()) = capture(&pool, &a, |a| kernels.add(a, state.view_mut(), 1))?;
        assert_refused(a.replay(&step), "replay that graph");
        a.replay(&set_up)?;
        a.replay(&step)?;
        assert_eq!(a.download(&state)?, [4]);
    }
    Ok(())
}

fn any_graph_that_overwrites_a_buffer_or_nests_its_graph_fills_it() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    for pool in pools(&a) {
        let (_never_run, mut out) = capture(&pool, &a, |a| a.upload(&[3u32]))?;
        let (overwrite, ()) = a.capture(|a| a.fill(&mut out, 5))?;
        a.replay(&overwrite)?;
        assert_eq!(a.download(&out)?, [5]);

        let (inner, mut state) = capture(&pool, &a, |a| a.upload(&[3u32]))?;
        let (outer, ()) = a.capture(|a| {
            a.replay(&inner)?;
            kernels.add(a, state.view_mut(), 1)
        })?;
        a.replay(&outer)?;
        assert_eq!(a.download(&state)?, [4]);
    }
    Ok(())
}

fn a_lazy_cache_takes_eager_writes_before_any_replay() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    for pool in pools(&a) {
        let (graph, mut cache) = capture(&pool, &a, |a| {
            let mut cache = a.alloc::<u32>(2)?;
            kernels.add(a, cache.slice_mut(1..)?, 1)?;
            Ok(cache)
        })?;
        a.fill(cache.slice_mut(..1)?, 5)?;
        a.fill(cache.slice_mut(1..)?, 7)?;
        a.replay(&graph)?;
        assert_eq!(a.download(&cache)?, [5, 8]);
    }
    Ok(())
}

fn an_overwrite_in_parts_counts_as_one_of_the_whole() -> Outcome {
    // More than one staging buffer holds, and a pattern that no memset can write.
    const LENGTH: usize = 3 << 20;
    let (_device, [a, _], _) = rig()?;
    let (_graph, (mut uploaded, mut filled)) =
        a.capture(|a| Ok((a.zeros::<u64>(LENGTH)?, a.zeros::<u64>(LENGTH)?)))?;
    let expected = vec![7; LENGTH];
    a.upload_into(&mut uploaded, &expected)?;
    a.fill(&mut filled, 7)?;
    assert!(a.download(&uploaded)? == expected);
    assert!(a.download(&filled)? == expected);
    Ok(())
}
