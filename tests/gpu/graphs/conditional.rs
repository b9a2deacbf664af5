//! `if` and `while` on the device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_rt::{DeviceBuffer, ErrorKind, HostSignal, MemOp, Result, Stream, Until};
use cuda_tests::{Case, Outcome, cases};

use super::{Rig, assert_nodes, mixed, stirred_by};
use crate::support::{refused, stirred};

pub fn cases() -> Vec<Case> {
    let cases = cases![
        an_if_body_runs_only_when_its_flag_is_set,
        a_while_body_runs_until_its_flag_is_clear,
        conditionals_nest_and_fork,
        a_later_conditional_is_captured_and_dropped_behind_a_gate.unsanitized(),
        a_failed_body_fails_the_capture_and_nothing_else,
        a_memory_operation_in_a_body_is_refused_and_the_capture_survives,
    ];
    // Under compute-sanitizer 13.0, a conditional node can fault if another process shares the GPU.
    cases.into_iter().map(Case::alone).collect()
}

/// Runs `work(stream, data, input)` on a `data` of 1, eagerly and as one graph, for each input.
fn check_both_ways(
    rig: &Rig,
    work: impl Fn(&Stream, &mut DeviceBuffer<u32>, &DeviceBuffer<u32>) -> Result<()>,
    nodes: [usize; 5],
    expected: &[(u32, u32)],
) -> Outcome {
    let stream = &rig.stream;
    let (mut data, mut input) = (stream.zeros(4)?, stream.zeros(1)?);
    let (graph, ()) = stream.capture(|stream| work(stream, &mut data, &input))?;
    assert_nodes(&graph, nodes);
    for &(value, result) in expected {
        stream.fill(&mut input, value)?;
        stream.fill(&mut data, 1)?;
        work(stream, &mut data, &input)?;
        assert_eq!(stream.download(&data)?, [result; 4], "eagerly, with {value}");
        stream.fill(&mut data, 1)?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&data)?, [result; 4], "replayed, with {value}");
    }
    Ok(())
}

fn duplicate(stream: &Stream, from: &DeviceBuffer<u32>) -> Result<DeviceBuffer<u32>> {
    let mut to = stream.alloc(from.len())?;
    stream.copy(&mut to, from).map(|()| to)
}

fn an_if_body_runs_only_when_its_flag_is_set() -> Outcome {
    let rig = Rig::new()?;
    let (taken, skipped) = (stirred_by(1, [2, 3, 4]), stirred_by(1, [2, 4]));
    check_both_ways(
        &rig,
        |stream, data, flag| {
            refused(stream.run_if(&*data, |_| Ok(())), ErrorKind::InvalidInput, &["4 elements"]);
            rig.stir(stream, data.view_mut(), 2)?;
            stream.run_if(flag, |stream| rig.stir(stream, data.view_mut(), 3))?;
            stream.run_if(flag, |_| Ok(()))?;
            rig.stir(stream, data.view_mut(), 4)
        },
        [5, 0, 0, 0, 2],
        &[(1, taken), (0, skipped), (1 << 31, taken), (0, skipped)],
    )
}

fn a_while_body_runs_until_its_flag_is_clear() -> Outcome {
    let rig = Rig::new()?;
    let after = |rounds| stirred((0..rounds).fold(1, |x, _| mixed(mixed(x, 7), 0)), 2);
    check_both_ways(
        &rig,
        |stream, data, rounds| {
            let mut sevens = Some(stream.upload(&[7; 4])?);
            stream.run_while(&mut duplicate(stream, rounds)?, |stream, left| {
                let first = rig.mix(stream, data, sevens.as_ref().expect("captured once"))?;
                // Every round needs the sevens, so the zeros may not take their place.
                sevens.take_if(|_| cuda_rt::Graph::is_capturing());
                let second = rig.mix(stream, &first, &stream.zeros(4)?)?;
                stream.copy(&mut *data, &second)?;
                rig.count_down(stream, left)
            })?;
            rig.stir(stream, data.view_mut(), 2)
        },
        [6, 3, 1, 0, 1],
        &[3, 0, 1, 50].map(|rounds| (rounds, after(rounds))),
    )
}

fn conditionals_nest_and_fork() -> Outcome {
    let rig = Rig::new()?;
    let fork = rig.new_stream()?;
    let after = |rounds: u32| {
        let round = |left| (0..left).map(|_| 2).chain((left > 0).then_some(3));
        stirred_by(1, [1].into_iter().chain((0..rounds).rev().flat_map(round)).chain([4]))
    };
    check_both_ways(
        &rig,
        |stream, data, rounds| {
            rig.stir(&fork, data.view_mut(), 1)?;
            stream.run_while(&mut duplicate(stream, rounds)?, |stream, mut left| {
                rig.count_down(stream, left.view_mut())?;
                let mut inner = stream.alloc(1)?;
                stream.copy(&mut inner, &left)?;
                stream.run_while(&mut inner, |stream, inner| {
                    rig.stir(&fork, data.view_mut(), 2)?;
                    rig.count_down(stream, inner)
                })?;
                fork.run_if(&left, |fork| rig.stir(fork, data.view_mut(), 3))
            })?;
            rig.stir(&fork, data.view_mut(), 4)
        },
        [11, 2, 0, 0, 3],
        &[4, 0, 1, 2].map(|rounds| (rounds, after(rounds))),
    )
}

fn a_failed_body_fails_the_capture_and_nothing_else() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.stream;
    let (mut data, flag) = (stream.upload(&[1u32; 4])?, stream.upload(&[1u32])?);
    let before = rig.bytes_in_use()?;
    let failing = |stream: &Stream| {
        stream.run_if(&flag, |stream| stream.download(&rig.mix(stream, &data, &data)?).map(drop))
    };
    refused(stream.capture(failing), ErrorKind::Capture, &["Stream::download"]);
    let ignoring = stream.capture(|stream| Ok(failing(stream).is_err()));
    refused(ignoring, ErrorKind::Capture, &["incomplete"]);
    let panicking = || stream.capture(|stream| stream.run_if(&flag, |_| panic!("on purpose")));
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    assert_eq!(rig.bytes_in_use()?, before);

    let (graph, ()) = stream
        .capture(|stream| stream.run_if(&flag, |stream| rig.stir(stream, data.view_mut(), 2)))?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&data)?, [stirred(1, 2); 4]);
    Ok(())
}

fn a_memory_operation_in_a_body_is_refused_and_the_capture_survives() -> Outcome {
    let rig = Rig::new()?;
    let (mut data, flag) = (rig.stream.upload(&[1u32])?, rig.stream.upload(&[1u32])?);
    let signal = HostSignal::new(&rig.device, 0u32)?;
    let (graph, ()) = rig.stream.capture(|stream| {
        stream.run_if(&flag, |stream| {
            for op in [MemOp::write(&signal, 1), MemOp::wait(&signal, Until::Equal(1))] {
                refused(stream.mem_op(op), ErrorKind::Capture, &["conditional", "kernel"]);
            }
            rig.stir(stream, data.view_mut(), 2)
        })?;
        stream.mem_op(MemOp::write(&signal, 2))
    })?;
    rig.stream.replay(&graph)?;
    assert_eq!(rig.stream.download(&data)?, [stirred(1, 2)]);
    assert_eq!(signal.load(), 2);
    Ok(())
}

fn a_later_conditional_is_captured_and_dropped_behind_a_gate() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.stream;
    let (flag, mut data) = (stream.upload(&[1u32])?, stream.zeros::<u32>(1)?);
    let mut capture = || stream.capture(|s| s.run_if(&flag, |s| rig.stir(s, data.view_mut(), 1)));
    capture()?;
    let gate = stream.gate()?;
    // To destroy such a graph, the driver waits for the whole device.
    let mut graph = capture()?.0;
    for _ in 0..8 {
        graph = capture()?.0;
    }
    gate.open();
    stream.replay(&graph)?;
    assert_eq!(stream.download(&data)?, [stirred_by(0, [1])]);
    Ok(())
}
