//! `if`, `switch` and `while` on the device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_rt::{DeviceBuffer, ErrorKind, HostSignal, MemOp, Result, Stream, Until};
use cuda_tests::{Case, Outcome, cases};

use super::{Rig, assert_nodes, mixed, stirred_by};
use crate::support::{refused, stirred};

pub fn cases() -> Vec<Case> {
    let cases = cases![
        an_if_body_runs_only_when_its_flag_is_set,
        a_while_body_runs_until_its_flag_is_clear,
        one_of_two_branches_runs,
        a_switch_runs_one_case_or_none,
        a_body_takes_an_inner_graph_unless_cuda_forbids_its_nodes,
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

fn one_of_two_branches_runs() -> Outcome {
    let rig = Rig::new()?;
    let fork = rig.new_stream()?;
    check_both_ways(
        &rig,
        |stream, data, flag| {
            stream.run_if_else(flag, |stream, is_set| match is_set {
                true => rig.stir(stream, data.view_mut(), 2),
                false => rig.mix(stream, data, data).and_then(|mix| fork.copy(&mut *data, &mix)),
            })?;
            rig.stir(&fork, data.view_mut(), 4)
        },
        [4, 1, 0, 0, 1],
        &[(7, stirred_by(1, [2, 4])), (0, stirred(mixed(1, 1), 4))],
    )
}

fn a_switch_runs_one_case_or_none() -> Outcome {
    let rig = Rig::new()?;
    let after = |salts: &[u32]| stirred(stirred_by(1, salts.iter().copied()), 9);
    check_both_ways(
        &rig,
        |stream, data, index| {
            for cases in [0, 1025] {
                refused(
                    stream.run_switch(index, cases, |_, _| Ok(())),
                    ErrorKind::InvalidInput,
                    &["1024"],
                );
            }
            stream.run_switch(index, 4, |stream, case| match case {
                1 => Ok(()),
                2 => stream.run_switch(index, 3, |stream, case| {
                    rig.stir(stream, data.view_mut(), 20 + case as u32)
                }),
                _ => rig.stir(stream, data.view_mut(), case as u32),
            })?;
            rig.stir(stream, data.view_mut(), 9)
        },
        [8, 0, 0, 0, 2],
        &[
            (3, after(&[3])),
            (0, after(&[0])),
            (1, after(&[])),
            (2, after(&[22])),
            (4, after(&[])),
            (u32::MAX, after(&[])),
        ],
    )
}

fn a_body_takes_an_inner_graph_unless_cuda_forbids_its_nodes() -> Outcome {
    let rig = Rig::new()?;
    let (stream, mut data, index) =
        (&rig.stream, rig.stream.upload(&[1u32])?, rig.stream.upload(&[1023u32])?);
    let (inner, ()) = stream.capture(|stream| rig.stir(stream, data.view_mut(), 2))?;
    let (calling, ()) = stream.capture(|stream| stream.repeatable_callback(|| ()))?;
    let (graph, ()) = stream.capture(|stream| {
        stream.run_switch(&index, 1024, |stream, case| {
            refused(stream.repeatable_callback(|| ()), ErrorKind::Capture, &["body"]);
            refused(stream.replay(&calling), ErrorKind::Capture, &["body"]);
            if case % 100 == 23 { stream.replay(&inner) } else { Ok(()) }
        })
    })?;
    refused(stream.capture(|stream| stream.replay(&graph)), ErrorKind::Capture, &["conditionals"]);
    stream.replay(&graph)?;
    assert_eq!(stream.download(&data)?, [stirred(1, 2)]);
    Ok(())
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
    let gate = stream.gate()?.into_send();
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
