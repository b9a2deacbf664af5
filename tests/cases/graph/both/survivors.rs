//! Buffers that are allocated in a capture and outlive it.

use std::fmt::Debug;
use std::ptr::null_mut;

use cuda_rt::scatter::Piece;
use cuda_rt::texture::{Sampler, Texture};
use cuda_rt::{
    DeviceBuffer, ErrorKind, Graph, GraphPool, GraphUpdate, LaunchConfig, Result, Stream,
};

use cuda_tests::rig::rig;
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases, raw_ok};

const MIB: usize = 1 << 20;

type Buffer = DeviceBuffer<u32>;

pub fn cases() -> Vec<Case> {
    cases![
        an_input_keeps_what_the_host_wrote,
        state_lasts_from_one_replay_to_the_next,
        a_lazy_cache_keeps_the_rows_of_every_graph,
        a_kernel_that_writes_a_part_leaves_the_rest,
        branches_that_first_use_a_survivor_all_find_its_contents,
        a_survivor_lasts_through_updates_and_nested_replays,
        a_survivor_costs_copies_only_where_its_contents_could_be_lost,
        a_texture_that_the_capture_made_of_a_survivor_stays_valid,
        set_launch_refuses_a_survivor_where_a_temporary_has_its_bytes,
        a_table_of_addresses_shares_no_bytes_with_a_survivor,
        a_survivor_is_captured_and_replayed_behind_a_gate.unsanitized(),
        a_graph_that_rebinds_its_state_is_replayed_only_once,
        an_empty_write_overwrites_nothing,
        a_returned_result_replaces_no_input,
        a_dropped_workspace_is_not_state,
        a_dropped_table_waits_for_its_set_up,
    ]
}

/// No pool, and then a pool.
pub(super) fn pools(stream: &Stream) -> [Option<GraphPool>; 2] {
    [None, Some(GraphPool::new(stream.device()))]
}

pub(super) fn capture<R>(
    pool: &Option<GraphPool>,
    stream: &Stream,
    work: impl FnOnce(&Stream) -> Result<R>,
) -> Result<(Graph, R)> {
    match pool {
        Some(pool) => pool.capture(stream, work),
        None => stream.capture(work),
    }
}

/// Leaves bytes that the graph overwrites, for the next allocation to get.
pub(super) fn scribble(stream: &Stream) -> Result<()> {
    stream.fill(&mut stream.alloc::<u32>(128)?, 666)
}

/// A new buffer with four times each element.
pub(super) fn times_four(kernels: &Kernels, stream: &Stream, x: &Buffer) -> Result<Buffer> {
    let mut y = stream.alloc(x.len())?;
    kernels.mix(stream, y.view_mut(), [x.view(); 2], 0)?;
    Ok(y)
}

#[track_caller]
pub(super) fn assert_refused<T: Debug>(outcome: Result<T>, advice: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Capture, "{error}");
    assert!(error.to_string().contains(advice), "{error}");
}

fn an_input_keeps_what_the_host_wrote() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    for pool in pools(&a) {
        let (graph, (mut x, y)) = capture(&pool, &a, |a| {
            scribble(a)?;
            let x = a.alloc(1)?;
            let y = times_four(&kernels, a, &x)?;
            Ok((x, y))
        })?;
        for input in [100, 7] {
            b.upload_into(&mut x, &[input])?;
            a.replay(&graph)?;
            a.replay(&graph)?;
            assert_eq!([b.download(&x)?, b.download(&y)?], [[input], [input * 4]], "{pool:?}");
        }
    }
    Ok(())
}

fn state_lasts_from_one_replay_to_the_next() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    for pool in pools(&a) {
        let (graph, mut count) = capture(&pool, &a, |a| {
            scribble(a)?;
            let mut count = a.alloc(2)?;
            kernels.add(a, count.view_mut(), 1)?;
            Ok(count)
        })?;
        let (other, ()) = capture(&pool, &a, scribble)?;
        a.upload_into(&mut count, &[10, 20])?;
        for _ in 0..3 {
            a.replay(&graph)?;
            b.replay(&other)?;
        }
        assert_eq!(b.download(&count)?, [13, 23], "{pool:?}");
    }
    Ok(())
}

fn a_lazy_cache_keeps_the_rows_of_every_graph() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    for pool in pools(&a) {
        let mut cache: Option<Buffer> = None;
        let mut write_row = |row: usize| {
            capture(&pool, &a, |a| {
                scribble(a)?;
                let cache = match &mut cache {
                    Some(cache) => cache,
                    empty => empty.insert(a.alloc(2)?),
                };
                a.fill(cache.slice_mut(row..row + 1)?, row as u32 + 1)
            })
        };
        let graphs = [write_row(0)?.0, write_row(1)?.0];
        for row in [1, 0, 1, 0] {
            a.replay(&graphs[row])?;
        }
        assert_eq!(a.download(&cache.expect("allocated"))?, [1, 2], "{pool:?}");
    }
    Ok(())
}

fn a_kernel_that_writes_a_part_leaves_the_rest() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let short = a.upload(&[5u32])?;
    for pool in pools(&a) {
        let (graph, mut out) = capture(&pool, &a, |a| {
            scribble(a)?;
            let mut out = a.alloc(3)?;
            kernels.mix(a, out.view_mut(), [short.view(); 2], 0)?;
            Ok(out)
        })?;
        a.fill(&mut out, 9)?;
        a.replay(&graph)?;
        assert_eq!(a.download(&out)?, [20, 9, 9], "{pool:?}");
    }
    Ok(())
}

fn branches_that_first_use_a_survivor_all_find_its_contents() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let c = Stream::new(&device)?;
    for pool in pools(&a) {
        let (graph, mut halves) = capture(&pool, &a, |a| {
            kernels.dawdle(&c, 1000)?;
            scribble(a)?;
            a.hand_over(&a.alloc::<u32>(0)?)?;
            // The allocation comes after two nodes, and neither is the temporary's.
            kernels.dawdle(a, 1_000_000)?;
            a.wait_for(&c.record()?)?;
            let mut halves = a.alloc(2)?;
            kernels.add(&b, halves.slice_mut(..1)?, 1)?;
            kernels.add(&c, halves.slice_mut(1..)?, 2)?;
            Ok(halves)
        })?;
        a.upload_into(&mut halves, &[10, 20])?;
        a.replay(&graph)?;
        a.replay(&graph)?;
        assert_eq!(a.download(&halves)?, [12, 24], "{pool:?}");
    }
    Ok(())
}

fn a_survivor_lasts_through_updates_and_nested_replays() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let new_count = |stream: &Stream| {
        scribble(stream)?;
        let mut count = stream.alloc(1)?;
        kernels.add(stream, count.view_mut(), 1)?;
        Ok(count)
    };
    for pool in pools(&a) {
        let (mut graph, mut first) = capture(&pool, &a, new_count)?;
        a.fill(&mut first, 10)?;
        let (twice, ()) = a.capture(|a| {
            a.replay(&graph)?;
            scribble(a)?;
            b.replay(&graph)
        })?;
        a.replay(&twice)?;

        let (how, mut second) = graph.update(&a, new_count)?;
        assert_eq!(how, GraphUpdate::InPlace);
        a.fill(&mut second, 20)?;
        b.replay(&graph)?;
        a.replay(&twice)?;
        b.replay(&graph)?;
        assert_eq!([a.download(&first)?, a.download(&second)?], [[14], [22]], "{pool:?}");
    }
    Ok(())
}

fn a_survivor_costs_copies_only_where_its_contents_could_be_lost() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let [none, pool] = pools(&a);
    let copies = |pool, work: &dyn Fn(&Stream) -> Result<Buffer>| -> Result<usize> {
        Ok(capture(pool, &a, work)?.0.node_counts()?.copies)
    };
    let unshared = |a: &Stream| a.alloc(4);
    let overwritten = |a: &Stream| scribble(a).and_then(|()| a.zeros(4));
    let shared = |a: &Stream| scribble(a).and_then(|()| a.alloc(4));
    assert_eq!([copies(&none, &unshared)?, copies(&none, &overwritten)?], [0, 0]);
    assert_eq!(copies(&none, &shared)?, 2);
    assert_eq!([copies(&pool, &overwritten)?, copies(&pool, &shared)?], [1, 2]);

    drop(pool);
    let _kept = a.capture(|a| {
        a.zeros::<u8>(2 * MIB)?;
        a.alloc::<u8>(40 * MIB)
    })?;
    a.synchronize()?;
    assert_eq!(device.pool().usage()?.used, 42 * MIB, "only the shared bytes are set aside");
    Ok(())
}

fn a_texture_that_the_capture_made_of_a_survivor_stays_valid() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let stride = Texture::row_stride::<u32>(&device, 2)?;
    let mut out = a.alloc(2)?;
    let (graph, (mut texels, texture)) = a.capture(|a| {
        scribble(a)?;
        let texels = a.alloc::<u32>(stride)?;
        let texture = Texture::pitched(&texels, [2, 1], stride, Sampler::new())?;
        kernels.fetch(a, out.view_mut(), &texture)?;
        Ok((texels, texture))
    })?;
    a.fill(&mut texels, 7)?;
    a.replay(&graph)?;
    assert_eq!(a.download(&out)?, [7; 2]);
    a.fill(&mut texels, 8)?;
    kernels.fetch(&a, out.view_mut(), &texture)?;
    assert_eq!(a.download(&out)?, [8; 2]);
    Ok(())
}

fn set_launch_refuses_a_survivor_where_a_temporary_has_its_bytes() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let (mut graph, mut count) = a.capture(|a| {
        kernels.add(a, a.zeros(1)?.view_mut(), 1)?;
        let mut count = a.alloc::<u32>(1)?;
        kernels.add(a, count.view_mut(), 1)?;
        Ok(count)
    })?;
    // SAFETY: these are arguments for `add`, and the graph has one branch.
    let mut add_five_in = |launch| unsafe {
        graph.set_launch(launch, LaunchConfig::new(1, 1), (&mut count, 5u32, 1u32))
    };
    assert_eq!(add_five_in(0).unwrap_err().kind(), ErrorKind::InvalidInput);
    add_five_in(1)?;
    a.fill(&mut count, 10)?;
    a.replay(&graph)?;
    assert_eq!(a.download(&count)?, [15]);
    Ok(())
}

/// A loan of the survivor may race with a replay, which must not let it change the table.
fn a_table_of_addresses_shares_no_bytes_with_a_survivor() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let mut to = a.zeros::<u32>(4)?;
    let from = a.upload(&[1, 2, 3, 4])?;
    let (graph, mut survivor) = a.capture(|a| {
        a.copy_many(&mut to, &from, &[Piece { to: 0, from: 0, len: 4 }])?;
        a.alloc::<u32>(4)
    })?;
    assert_eq!(graph.node_counts()?.copies, 1, "the table's upload, and nothing to set aside");
    a.fill(&mut survivor, 9)?;
    a.replay(&graph)?;
    assert_eq!([a.download(&to)?, a.download(&survivor)?], [[1, 2, 3, 4], [9; 4]]);
    Ok(())
}

fn a_survivor_is_captured_and_replayed_behind_a_gate() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    for pool in pools(&a) {
        let gate = b.gate()?.into_send();
        let (mut graph, mut counts) = capture(&pool, &a, |a| {
            let new_count = |_| {
                scribble(a)?;
                let mut count = a.alloc(1)?;
                kernels.add(a, count.view_mut(), 1)?;
                Ok(count)
            };
            // More than the branches that can be made behind a gate.
            (0..100).map(new_count).collect::<Result<Vec<Buffer>>>()
        })?;
        let mut edges = 0;
        raw_ok!(cuGraphGetEdges(graph.source_as_raw(), null_mut(), null_mut(), &mut edges));
        assert_eq!(edges + 1, graph.node_counts()?.total, "the copies should keep it one chain");
        for count in &mut counts {
            b.fill(count, 10)?;
        }
        a.replay(&graph)?;
        drop(graph);
        gate.open();
        for count in &counts {
            assert_eq!(a.download(count)?, [11], "{pool:?}");
        }
    }
    Ok(())
}

fn a_graph_that_rebinds_its_state_is_replayed_only_once() -> Outcome {
    const ADVICE: &str = "copy the result into the old buffer";
    let (_device, [a, _], kernels) = rig()?;
    for pool in pools(&a) {
        let mut x = a.upload(&[1u32])?;
        let mut step = |a: &Stream| times_four(&kernels, a, &x).map(|next| x = next);
        let (mut graph, ()) = capture(&pool, &a, &mut step)?;
        assert_refused(a.capture(|a| a.replay(&graph)), ADVICE);
        a.replay(&graph)?;
        assert_refused(a.replay(&graph), ADVICE);
        graph.update(&a, step)?;
        a.replay(&graph)?;
        assert_eq!(a.download(&x)?, [16]);

        // A step that also returns something, such as a loss.
        let owned = String::from("step");
        let state = &mut a.upload(&[1u32])?;
        let borrowed_kernels = &kernels;
        let (with_loss, _loss) = capture(&pool, &a, move |a| {
            drop(owned);
            *state = times_four(borrowed_kernels, a, state)?;
            a.zeros::<f32>(3)
        })?;
        a.replay(&with_loss)?;
        assert_refused(a.replay(&with_loss), ADVICE);
        let mut x = a.upload(&[1u32])?;
        let (with_text, _text) = capture(&pool, &a, |a| {
            x = times_four(&kernels, a, &x)?;
            Ok(String::from("done"))
        })?;
        a.replay(&with_text)?;
        assert_refused(a.replay(&with_text), ADVICE);

        // Neither a consumed input nor an upload's constant is state.
        let input = a.upload(&[2u32])?;
        let kernels = &kernels;
        let (consuming, y) = capture(&pool, &a, move |a| times_four(kernels, a, &input))?;
        let mut z = None;
        let (uploading, ()) = capture(&pool, &a, |a| a.upload(&[3u32]).map(|new| z = Some(new)))?;
        for graph in [&consuming, &uploading, &consuming, &uploading] {
            a.replay(graph)?;
        }
        assert_eq!([a.download(&y)?, a.download(&z.expect("allocated"))?], [[8], [3]]);
    }
    Ok(())
}

fn an_empty_write_overwrites_nothing() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let source = a.upload(&[1u32, 2])?;
    let mut results = Vec::new();
    for pool in pools(&a) {
        for way in 0..3 {
            let (graph, mut count) = capture(&pool, &a, |a| {
                scribble(a)?;
                let mut count = a.alloc::<u32>(2)?;
                match way {
                    0 => a.copy(count.slice_mut(..0)?, source.slice(..0)?)?,
                    1 => a.upload_into(count.slice_mut(..0)?, &[0u32; 0])?,
                    _ => a.copy_many(count.slice_mut(..0)?, &source, &[])?,
                }
                kernels.add(a, count.view_mut(), 1)?;
                Ok(count)
            })?;
            a.fill(&mut count, 10)?;
            a.replay(&graph)?;
            results.push(a.download(&count)?);
        }
    }
    assert_eq!(results, [[11, 11]; 6]);
    Ok(())
}

fn a_returned_result_replaces_no_input() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let input = a.upload(&[2u32])?;
    let (graph, output) = a.capture(|a| {
        let output = times_four(&kernels, a, &input)?;
        drop(input);
        Ok(output)
    })?;
    a.replay(&graph)?;
    a.replay(&graph)?;
    assert_eq!(a.download(&output)?, [8]);
    Ok(())
}

fn a_dropped_workspace_is_not_state() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let x = a.upload(&[2u32])?;
    let mut output = None;
    // The dropped buffer is only written, so no replay can read an old value from it.
    let mut workspace = a.alloc::<u32>(1)?;
    let (graph, ()) = a.capture(|a| {
        a.copy(&mut workspace, &x)?;
        output = Some(times_four(&kernels, a, &x)?);
        drop(workspace);
        Ok(())
    })?;
    a.replay(&graph)?;
    a.replay(&graph)?;
    assert_eq!(a.download(&output.expect("allocated"))?, [8]);
    Ok(())
}

fn a_dropped_table_waits_for_its_set_up() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let (graph, out) = a.capture(|a| {
        scribble(a)?;
        let mut table = a.alloc::<u32>(1)?;
        a.eagerly(|now| {
            kernels.dawdle(now, 100_000_000)?;
            now.fill(&mut table, 5)
        })?;
        times_four(&kernels, a, &table)
    })?;
    for _ in 0..2 {
        a.replay(&graph)?;
        assert_eq!(a.download(&out)?, [20]);
    }
    Ok(())
}
