//! Changing a graph that is already executable.

use cuda_rt::{DeviceBuffer, ErrorKind, Graph, GraphUpdate, LaunchConfig, Result, Stream};
use cuda_tests::{Case, Outcome, cases};

use super::{Rig, assert_nodes, mixed, stirred_by};
use crate::support::{SLOW, hopper_or_later, load, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        an_update_is_in_place_unless_the_shape_changes,
        set_launch_changes_arguments_and_grid_and_checks_them,
        set_launch_works_after_an_update,
        an_update_changes_the_cluster_size.needs_hardware(hopper_or_later),
        an_update_changes_whether_a_launch_starts_early.needs_hardware(hopper_or_later).alone(),
        set_launch_and_update_reach_into_a_conditional_body.alone(),
    ]
}

/// Makes launch `index`, a stir, work on all of `data` with `salt`.
fn set_stir(
    graph: &mut Graph,
    index: usize,
    data: &mut DeviceBuffer<u32>,
    salt: u32,
) -> Result<()> {
    let len = data.len();
    // SAFETY: the arguments have the kernel's types, it stays below `len`, and these graphs have no
    // parallel branches.
    unsafe { graph.set_launch(index, LaunchConfig::for_elements(len), (data, salt, len as u32)) }
}

fn an_update_is_in_place_unless_the_shape_changes() -> Outcome {
    let rig = Rig::new()?;
    let (stream, before) = (&rig.stream, rig.bytes_in_use()?);
    let work = |stream: &Stream, len: usize, salts: &[u32]| {
        let mut out =
            rig.mix(stream, &stream.upload(&vec![salts[0]; len])?, &stream.zeros(len)?)?;
        salts.iter().try_for_each(|&salt| rig.stir(stream, out.view_mut(), salt))?;
        Ok(out)
    };
    let (mut graph, first) = stream.capture(|stream| work(stream, 4, &[1, 2]))?;
    // Each replay is still queued when the graph changes.
    rig.spin(stream, SLOW)?;
    stream.replay(&graph)?;
    let (how, second) = graph.update(stream, |stream| work(stream, 4, &[3, 4]))?;
    assert_eq!(how, GraphUpdate::InPlace);
    stream.replay(&graph)?;
    let (how, third) = graph.update(stream, |stream| work(stream, 1000, &[5, 6, 7]))?;
    assert_eq!(how, GraphUpdate::Reinstantiated);
    let failing = |stream: &Stream| stream.download(&work(stream, 4, &[8])?);
    refused(graph.update(stream, failing), ErrorKind::Capture, &[]);
    assert_nodes(&graph, [4, 1, 1, 0, 0]);
    stream.replay(&graph)?;

    assert_eq!(stream.download(&first)?, [stirred_by(mixed(1, 0), [1, 2]); 4]);
    assert_eq!(stream.download(&second)?, [stirred_by(mixed(3, 0), [3, 4]); 4]);
    assert_eq!(stream.download(&third)?, [stirred_by(mixed(5, 0), [5, 6, 7]); 1000]);
    drop((graph, first, second, third));
    assert_eq!(rig.bytes_in_use()?, before);
    Ok(())
}

fn set_launch_changes_arguments_and_grid_and_checks_them() -> Outcome {
    let rig = Rig::new()?;
    let (stream, other) = (&rig.stream, rig.new_stream()?);
    let mut large = other.zeros::<u32>(1024)?;
    let before = rig.bytes_in_use()?;
    let mut small = stream.zeros::<u32>(4)?;
    let (mut graph, ()) = stream.capture(|stream| rig.stir(stream, small.view_mut(), 1))?;
    rig.spin(stream, SLOW)?;
    stream.replay(&graph)?;
    set_stir(&mut graph, 0, &mut small, 2)?;
    stream.replay(&graph)?;

    let invalid = |result, words| drop(refused(result, ErrorKind::InvalidInput, words));
    let config = LaunchConfig::new(1, 4);
    invalid(set_stir(&mut graph, 1, &mut small, 9), &["no launch 1"]);
    // SAFETY: each is refused.
    unsafe {
        invalid(graph.set_launch(0, config, (&mut small, 9u32)), &["takes 3 arguments"]);
        invalid(graph.set_launch(0, config, (&mut small, 9u64, 4u32)), &["parameter 1"]);
        let empty = LaunchConfig::new(0, 4);
        invalid(graph.set_launch(0, empty, (&mut small, 9u32, 4u32)), &["Graph::update"]);
        let too_wide = LaunchConfig::new(1, 4096);
        assert!(graph.set_launch(0, too_wide, (&mut small, 9u32, 4u32)).is_err());
    }
    stream.replay(&graph)?;
    assert_eq!(stream.download(&small)?, [stirred_by(0, [1, 2, 2]); 4]);

    // The new buffer is ordered like the old, and the old is let go.
    set_stir(&mut graph, 0, &mut large, 3)?;
    drop(small);
    rig.spin(&other, SLOW)?;
    other.fill(&mut large, 7)?;
    stream.replay(&graph)?;
    assert_eq!(other.download(&large)?, [stirred(7, 3); 1024]);
    assert_eq!(rig.bytes_in_use()?, before);
    drop(large);
    assert_eq!(rig.bytes_in_use()?, before);
    Ok(())
}

fn set_launch_works_after_an_update() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.stream;
    let mut data = stream.zeros::<u32>(4)?;
    let (mut graph, ()) = stream.capture(|stream| rig.stir(stream, data.view_mut(), 1))?;
    for (salts, expected) in [([2, 3], GraphUpdate::Reinstantiated), ([4, 5], GraphUpdate::InPlace)]
    {
        let (how, ()) = graph.update(stream, |stream| {
            salts.into_iter().try_for_each(|salt| rig.stir(stream, data.view_mut(), salt))
        })?;
        assert_eq!(how, expected);
        set_stir(&mut graph, 1, &mut data, 9)?;
        stream.replay(&graph)?;
    }
    assert_eq!(stream.download(&data)?, [stirred_by(0, [2, 9, 4, 9]); 4]);
    Ok(())
}

fn set_launch_and_update_reach_into_a_conditional_body() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.stream;
    let mut data = stream.zeros::<u32>(4)?;
    let work = |stream: &Stream, data: &mut DeviceBuffer<u32>, rounds: u32, salt: u32| {
        stream.run_while(&mut stream.upload(&[rounds])?, |stream, left| {
            rig.count_down(stream, left)?;
            rig.stir(stream, data.view_mut(), salt)
        })
    };
    let (mut graph, ()) = stream.capture(|stream| work(stream, &mut data, 2, 1))?;
    assert_eq!(graph.kernels().map(|kernel| kernel.name()).collect::<Vec<_>>(), ["add", "stir"]);
    stream.replay(&graph)?;
    set_stir(&mut graph, 1, &mut data, 2)?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&data)?, [stirred_by(0, [1, 1, 2, 2]); 4]);

    graph.update(stream, |stream| work(stream, &mut data, 1, 3))?;
    stream.replay(&graph)?;
    set_stir(&mut graph, 1, &mut data, 4)?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&data)?, [stirred_by(0, [1, 1, 2, 2, 3, 4]); 4]);
    Ok(())
}

fn an_update_changes_the_cluster_size() -> Outcome {
    const SOURCE: &str = r#"
extern "C" __global__ void CLUSTER size(unsigned *out) {
    asm("mov.u32 %0, %%cluster_nctaid.x;" : "=r"(*out));
}"#;
    let rig = Rig::new()?;
    let (stream, mut out) = (&rig.stream, rig.stream.zeros::<u32>(1)?);
    let kernel = |dims| rig.kernel(&SOURCE.replace("CLUSTER", dims), "size");
    let (any, two, four) =
        (kernel("")?, kernel("__cluster_dims__(2)")?, kernel("__cluster_dims__(4)")?);
    let grid = LaunchConfig::new(8, 1);
    let steps = [
        (&any, grid.cluster(4), 4),
        (&any, grid.cluster(2), 2),
        (&any, grid, 1),
        (&four, grid, 4),
        (&two, grid, 2),
        (&any, grid.cluster(8), 8),
    ];
    for is_nested in [false, true] {
        let (mut graph, ()) = stream.capture(|_| Ok(()))?;
        for (kernel, config, size) in steps {
            // SAFETY: the kernel writes one word.
            let mut launch =
                |stream: &Stream| unsafe { stream.launch(kernel, config, (&mut out,)) };
            let (inner, ()) = stream.capture(&mut launch)?;
            let mut work =
                |stream: &Stream| if is_nested { stream.replay(&inner) } else { launch(stream) };
            graph.update(stream, &mut work)?;
            assert_eq!(graph.update(stream, &mut work)?.0, GraphUpdate::InPlace);
            stream.replay(&graph)?;
            assert_eq!(stream.download(&out)?, [size], "{config:?}, nested: {is_nested}");
        }
    }
    Ok(())
}

fn an_update_changes_whether_a_launch_starts_early() -> Outcome {
    let rig = Rig::new()?;
    let (stream, module) =
        (&rig.stream, load(&rig.device, include_str!("../../../harness/gpu/kernels.cu"))?);
    let (leader, follower) = (module.kernel("leader")?, module.kernel("follower")?);
    let (mut out, plain) = (stream.zeros::<u32>(1)?, LaunchConfig::new(1, 1));
    let (mut graph, ()) = stream.capture(|_| Ok(()))?;
    for (config, expected) in [(plain.programmatic_dependent(), 20), (plain, 10)] {
        // SAFETY: each kernel uses one word, and the follower waits before it does.
        let mut work = |stream: &Stream| unsafe {
            stream.launch(&leader, plain, (&mut out,))?;
            stream.launch(&follower, config, (&mut out,))
        };
        graph.update(stream, &mut work)?;
        assert_eq!(graph.update(stream, &mut work)?.0, GraphUpdate::InPlace);
        stream.replay(&graph)?;
        assert_eq!(stream.download(&out)?, [expected], "{config:?}");
    }
    Ok(())
}
