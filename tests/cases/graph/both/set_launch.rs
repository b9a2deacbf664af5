//! Changing many launches of a graph whose executable takes only the whole source: one that has been
//! updated in place, or has conditionals.

use cuda_rt::{DeviceBuffer, Graph, GraphUpdate, LaunchConfig, Result, Stream};
use cuda_tests::rig::{finish, rig};
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    let cases = cases![
        each_replay_runs_the_launches_as_they_were_set_before_it,
        gathered_changes_reach_a_replay_behind_a_gate,
        threads_that_replay_at_once_all_run_the_changed_launches,
    ];
    cases.into_iter().map(Case::alone).collect()
}

pub const LAUNCHES: usize = 20;

/// Why a graph's executable does not know the nodes of its source.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Updated,
    Conditional,
}

pub const KINDS: [Kind; 2] = [Kind::Updated, Kind::Conditional];

/// A graph that stirs `data` [`LAUNCHES`] times, with a salt of 0.
pub fn stirring(
    kind: Kind,
    stream: &Stream,
    kernels: &Kernels,
    data: &mut DeviceBuffer<u32>,
) -> Result<Graph> {
    let mut stir_all = |stream: &Stream| {
        for _ in 0..LAUNCHES {
            kernels.stir(stream, data.view_mut(), 0)?;
        }
        Ok(())
    };
    match kind {
        Kind::Updated => {
            let (mut graph, ()) = stream.capture(&mut stir_all)?;
            assert_eq!(graph.update(stream, stir_all)?.0, GraphUpdate::InPlace);
            Ok(graph)
        }
        Kind::Conditional => {
            let flag = stream.upload(&[1])?;
            Ok(stream.capture(|stream| stream.run_if(&flag, stir_all))?.0)
        }
    }
}

/// Makes every launch of a [`stirring`] graph stir the first element of `data` with `salt`.
pub fn set_all(graph: &mut Graph, data: &mut DeviceBuffer<u32>, salt: u32) -> Result<()> {
    for index in 0..LAUNCHES {
        // SAFETY: `stir` stays below the length, which is 1, and the graph has one branch.
        unsafe { graph.set_launch(index, LaunchConfig::new(1, 1), (&mut *data, salt, 1_u32)) }?;
    }
    Ok(())
}

/// What eager code makes of a 0, in one round of [`LAUNCHES`] stirs for each of `salts`.
pub fn eager_result(stream: &Stream, kernels: &Kernels, salts: &[u32]) -> Result<Vec<u32>> {
    let mut data = stream.zeros(1)?;
    for &salt in salts {
        for _ in 0..LAUNCHES {
            kernels.stir(stream, data.view_mut(), salt)?;
        }
    }
    stream.download(&data)
}

fn each_replay_runs_the_launches_as_they_were_set_before_it() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    for kind in KINDS {
        let mut first = a.zeros(1)?;
        let mut graph = stirring(kind, &a, &kernels, &mut first)?;
        // The buffer stays the same, and the second replay of each round is warm.
        for salt in [1, 2] {
            set_all(&mut graph, &mut first, salt)?;
            a.replay(&graph)?;
            a.replay(&graph)?;
        }
        let mut second = a.zeros(1)?;
        set_all(&mut graph, &mut second, 3)?;
        a.replay(&graph)?;
        assert_eq!(a.download(&first)?, eager_result(&a, &kernels, &[1, 1, 2, 2])?, "{kind:?}");
        assert_eq!(a.download(&second)?, eager_result(&a, &kernels, &[3])?, "{kind:?}");
    }
    Ok(())
}

fn gathered_changes_reach_a_replay_behind_a_gate() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    for kind in KINDS {
        let mut data = a.zeros(1)?;
        let mut graph = stirring(kind, &a, &kernels, &mut data)?;
        a.replay(&graph)?;
        set_all(&mut graph, &mut data, 1)?;
        let gate = a.gate()?;
        a.replay(&graph)?;
        gate.open();
        finish(&a)?;
        assert_eq!(a.download(&data)?, eager_result(&a, &kernels, &[0, 1])?, "{kind:?}");
    }
    Ok(())
}

fn threads_that_replay_at_once_all_run_the_changed_launches() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    for kind in KINDS {
        let mut data = a.zeros(1)?;
        let mut graph = stirring(kind, &a, &kernels, &mut data)?;
        for salt in [1, 2] {
            set_all(&mut graph, &mut data, salt)?;
            std::thread::scope(|scope| {
                let other = scope.spawn(|| b.replay(&graph));
                a.replay(&graph)?;
                other.join().unwrap()
            })?;
        }
        assert_eq!(a.download(&data)?, eager_result(&a, &kernels, &[1, 1, 2, 2])?, "{kind:?}");
    }
    Ok(())
}
