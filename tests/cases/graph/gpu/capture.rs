//! What a capture takes in, and the graph that it makes.

use std::collections::HashSet;

use cuda_rt::{DeviceBuffer, ErrorKind, HostSignal, Loan, MemOp, Result, Rows, Stream, Until};
use cuda_tests::{Case, Outcome, cases, raw_ok};

use super::{Rig, assert_nodes, mixed, stirred_by};
use crate::support::{A_WHILE, PATIENCE};
use crate::support::{SLOW, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        one_function_gives_the_same_results_eagerly_and_replayed,
        tracking_adds_no_nodes_and_nothing_runs_before_a_replay,
        a_captured_batch_waits_and_writes_on_each_replay,
        forks_by_events_and_by_buffers_are_parallel_branches,
        dropped_temporaries_are_reused,
        a_replay_is_ordered_against_other_streams,
    ]
}

/// Uses each kind of work that can be captured.
fn everything(rig: &Rig, stream: &Stream, input: &DeviceBuffer<u32>) -> Result<DeviceBuffer<u32>> {
    let mut constants = vec![10, 20, 30, 40];
    let table = stream.upload(&constants)?;
    constants.fill(0);
    let mut out = stream.zeros::<u32>(16)?;
    let mixed = rig.mix(stream, input, &table)?;
    stream.copy(out.slice_mut(..4)?, &mixed)?;
    stream.fill(out.slice_mut(4..6)?, 0x0102_0304)?;
    stream.fill(out.slice_mut(6..10)?.cast::<[u32; 2]>()?, [5, 6])?;
    let column = Rows { count: 2, width: 1, to_stride: 1, from_stride: 2 };
    stream.copy_2d(out.slice_mut(10..12)?, input, column)?;
    stream.lend(
        [Loan::write(out.slice_mut(12..15)?), Loan::read(&table)],
        |stream, [to, from]| {
            raw_ok!(cuMemcpyDtoDAsync_v2(to, from, 12, stream));
        },
    )?;
    drop((table, mixed));
    rig.stir(stream, out.view_mut(), 1)?;
    Ok(out)
}

fn one_function_gives_the_same_results_eagerly_and_replayed() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.stream;
    let mut input = stream.zeros::<u32>(4)?;
    let (graph, replayed) = stream.capture(|stream| everything(&rig, stream, &input))?;
    for [a, b, c, d] in [[1, 2, 3, 4], [9, 8, 7, 6], [u32::MAX, 0, 5, 5]] {
        stream.upload_into(&mut input, &[a, b, c, d])?;
        stream.replay(&graph)?;
        let eager = everything(&rig, stream, &input)?;
        let mixes = [mixed(a, 10), mixed(b, 20), mixed(c, 30), mixed(d, 40)];
        let rest = [0x0102_0304, 0x0102_0304, 5, 6, 5, 6, a, c, 10, 20, 30, 0];
        let expected: Vec<_> = mixes.into_iter().chain(rest).map(|x| stirred(x, 1)).collect();
        assert_eq!(stream.download(&eager)?, expected);
        assert_eq!(stream.download(&replayed)?, expected);
    }
    Ok(())
}

fn tracking_adds_no_nodes_and_nothing_runs_before_a_replay() -> Outcome {
    let rig = Rig::new()?;
    let (stream, other) = (&rig.stream, rig.new_stream()?);
    let (mut a, b) = (other.upload(&[1u32; 4])?, other.upload(&[2u32; 4])?);
    assert!(!cuda_rt::Graph::is_capturing());
    let (graph, out) = stream.capture(|stream| {
        assert!(cuda_rt::Graph::is_capturing());
        rig.stir(stream, a.view_mut(), 3)?;
        rig.stir(stream, a.slice_mut(..0)?, 4)?;
        stream.hand_over(&a)?;
        let mut out = rig.mix(stream, &a, &b)?;
        let zero = stream.zeros(1)?;
        stream.copy(out.slice_mut(3..)?, &zero)?;
        Ok(out)
    })?;
    assert_nodes(&graph, [2, 1, 1, 0, 0]);
    assert_eq!(graph.kernels().map(|kernel| kernel.name()).collect::<Vec<_>>(), ["stir", "mix"]);
    assert_eq!(other.download(&a)?, [1; 4]);
    stream.replay(&graph)?;
    let value = mixed(stirred(1, 3), 2);
    assert_eq!(other.download(&out)?, [value, value, value, 0]);

    let (empty, ()) = stream.capture(|_| Ok(()))?;
    assert_nodes(&empty, [0; 5]);
    stream.replay(&empty)?;
    Ok(stream.synchronize()?)
}

fn a_captured_batch_waits_and_writes_on_each_replay() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.stream;
    let (go, progress) = (HostSignal::new(&rig.device, 0u32)?, HostSignal::new(&rig.device, 0u32)?);
    let mut data = stream.zeros::<u32>(1)?;
    let (graph, ()) = stream.capture(|stream| {
        let writes = (1..=300).map(|value| MemOp::write(&progress, value));
        stream.mem_ops(&mut writes.chain([MemOp::wait(&go, Until::Equal(1))]).collect())?;
        rig.stir(stream, data.view_mut(), 1)?;
        stream.mem_op(MemOp::write(&go, 0))
    })?;
    assert_nodes(&graph, [1, 0, 0, 3, 0]);
    assert_eq!(progress.load(), 0);
    for _ in 0..2 {
        progress.store(0);
        let managed = cuda_rt::ManagedBuffer::<u8>::zeros(&rig.device, 1)?;
        stream.replay(&graph)?;
        progress.wait_timeout(Until::Equal(300), PATIENCE)?;
        // Freeing this would block behind the graph's wait.
        drop(managed);
        refused(stream.record()?.wait_timeout(A_WHILE), ErrorKind::TimedOut, &[]);
        go.store(1);
        stream.synchronize()?;
        assert_eq!(go.load(), 0);
    }
    assert_eq!(stream.download(&data)?, [stirred_by(0, [1, 1])]);
    Ok(())
}

fn forks_by_events_and_by_buffers_are_parallel_branches() -> Outcome {
    let rig = Rig::new()?;
    let (stream, fork, folder) = (&rig.stream, rig.new_stream()?, tempfile::tempdir()?);
    let path = folder.path().join("diamond.dot");
    for by_events in [true, false] {
        let mut top = stream.upload(&[1u32; 4])?;
        let (graph, bottom) = stream.capture(|stream| {
            rig.stir(stream, top.view_mut(), 2)?;
            if by_events {
                fork.wait_for(&stream.record()?)?;
            }
            let right = rig.mix(&fork, &top, &top)?;
            let left = rig.mix(stream, &top, &top)?;
            if by_events {
                stream.wait_for(&fork.record()?)?;
            }
            rig.mix(stream, &left, &right)
        })?;
        assert_nodes(&graph, [4, 0, 0, 0, 0]);
        graph.write_dot(&path)?;
        let dot = std::fs::read_to_string(&path)?;
        assert!(dot.contains("digraph") && dot.contains("stir") && dot.contains("mix"), "{dot}");
        assert_eq!(dot.matches("->").count(), 4, "a chain has three edges, a diamond four: {dot}");
        refused(graph.write_dot(path.join("below_a_file")), ErrorKind::Io, &["below_a_file"]);
        stream.replay(&graph)?;
        let side = mixed(stirred(1, 2), stirred(1, 2));
        assert_eq!(fork.download(&bottom)?, [mixed(side, side); 4]);
    }

    // Here only the events order the write, and only the capture's end joins the fork.
    let (first, mut second) = (HostSignal::new(&rig.device, 0u32)?, stream.zeros::<u32>(1)?);
    let (graph, ()) = stream.capture(|stream| {
        rig.spin(stream, A_WHILE)?;
        stream.mem_op(MemOp::write(&first, 7))?;
        fork.wait_for(&stream.record()?)?;
        fork.lend([Loan::write(&mut second)], |fork, [to]| {
            raw_ok!(cuMemcpyAsync(to, first.as_raw(), 4, fork));
        })
    })?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&second)?, [7]);
    Ok(())
}

fn dropped_temporaries_are_reused() -> Outcome {
    const LEN: usize = 1 << 18;
    let rig = Rig::new()?;
    let input = rig.stream.upload(&vec![1u32; LEN])?;
    let (before, mut addresses) = (rig.bytes_in_use()?, HashSet::new());
    let (graph, (kept, last)) = rig.stream.capture(|stream| {
        let kept = rig.mix(stream, &input, &input)?;
        let mut last = rig.mix(stream, &kept, &input)?;
        for _ in 0..98 {
            last = rig.mix(stream, &last, &input)?;
            addresses.insert(last.as_raw());
        }
        Ok((kept, last))
    })?;
    // `last` lies in a temporary's bytes, so the graph sets its contents aside and puts them back.
    assert_nodes(&graph, [100, 2, 0, 0, 0]);
    assert_eq!(addresses.len(), 2);
    // Four buffers, and the rest of a chunk that is at most a page.
    assert!((4 * LEN * 4..=5 * LEN * 4).contains(&(rig.bytes_in_use()? - before)));
    for _ in 0..2 {
        rig.stream.replay(&graph)?;
        assert!(rig.stream.download(&kept)? == vec![mixed(1, 1); LEN]);
        assert!(rig.stream.download(&last)? == vec![(0..100).fold(1, |x, _| mixed(x, 1)); LEN]);
    }
    Ok(())
}

fn a_replay_is_ordered_against_other_streams() -> Outcome {
    let rig = Rig::new()?;
    let [first, second, third] = [rig.new_stream()?, rig.new_stream()?, rig.new_stream()?];
    let (mut input, mut state) = (first.zeros::<u32>(4)?, first.zeros::<u32>(4)?);
    let (graph, out) = rig.stream.capture(|stream| {
        rig.spin(stream, A_WHILE)?;
        rig.stir(stream, state.view_mut(), 1)?;
        rig.mix(stream, &input, &state)
    })?;
    rig.spin(&first, SLOW)?;
    first.fill(&mut input, 5)?;
    second.replay(&graph)?;
    rig.stir(&first, state.view_mut(), 2)?;
    third.replay(&graph)?;
    second.fill(&mut input, 6)?;
    assert_eq!(first.download(&out)?, [mixed(5, stirred_by(0, [1, 2, 1])); 4]);
    Ok(())
}
