//! What a graph keeps alive, and that it gives all of it back.

use cuda_rt::{ErrorKind, LaunchConfig, ManagedBuffer, Result, Stream};
use cuda_tests::{Case, Outcome, cases};

use super::{Rig, mixed, stirred_by};
use crate::support::{SLOW, load, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        buffers_module_and_graph_may_be_dropped_at_any_time,
        a_mapped_managed_buffer_refuses_a_replay,
        memory_stays_flat_over_100_000_replays.alone(),
        memory_stays_flat_over_1_000_captures.alone(),
    ]
}

fn buffers_module_and_graph_may_be_dropped_at_any_time() -> Outcome {
    const LEN: usize = 1 << 18;
    let rig = Rig::new()?;
    let (origin, before) = (rig.new_stream()?, rig.bytes_in_use()?);
    let module = load(&rig.device, include_str!("../../../harness/kernels.cu"))?;
    let (stir, mut input) = (module.kernel("stir")?, origin.upload(&vec![2u32; LEN])?);
    let (graph, out) = origin.capture(|stream| {
        let config = LaunchConfig::for_elements(LEN);
        // SAFETY: the arguments have the kernel's types, and it stays below `LEN`.
        unsafe { stream.launch(&stir, config, (&mut input, 3u32, LEN as u32)) }?;
        rig.mix(stream, &input, &stream.upload(&vec![4; LEN])?)
    })?;
    drop((module, stir, input, origin));
    rig.device.synchronize()?;

    // These take and overwrite whatever has been freed too early.
    let scribble = |stream: &Stream| -> Result<Vec<_>> {
        (0..8).map(|_| stream.upload(&vec![u32::MAX; LEN])).collect()
    };
    let scribbles = scribble(&rig.stream)?;
    rig.stream.replay(&graph)?;
    assert!(rig.stream.download(&out)? == vec![mixed(stirred(2, 3), 4); LEN]);

    rig.spin(&rig.stream, SLOW)?;
    rig.stream.replay(&graph)?;
    drop(graph);
    let more = scribble(&rig.new_stream()?)?;
    assert!(rig.stream.download(&out)? == vec![mixed(stirred_by(2, [3, 3]), 4); LEN]);
    drop((out, scribbles, more));
    assert_eq!(rig.bytes_in_use()?, before);
    Ok(())
}

fn a_mapped_managed_buffer_refuses_a_replay() -> Outcome {
    let rig = Rig::new()?;
    let mut managed = ManagedBuffer::<u32>::zeros(&rig.device, 4)?;
    let (graph, ()) = rig.stream.capture(|stream| rig.stir(stream, managed.view_mut(), 1))?;
    rig.spin(&rig.stream, SLOW)?;
    rig.stream.replay(&graph)?;
    let mut mapping = managed.map()?;
    assert_eq!(*mapping, [stirred(0, 1); 4]);
    refused(rig.stream.replay(&graph), ErrorKind::InUse, &["drop the mapping"]);
    mapping.fill(7);
    drop(mapping);
    rig.stream.replay(&graph)?;
    assert_eq!(*managed.map()?, [stirred(7, 1); 4]);
    Ok(())
}

/// Runs `step` a tenth as often to warm the driver's caches, and then `count` times.
fn assert_flat(rig: &Rig, count: u32, mut step: impl FnMut(u32) -> Result<()>) -> Outcome {
    let measure = || Ok::<_, cuda_rt::Error>((rig.bytes_in_use()?, rig.device.memory()?.free));
    (0..count / 10).try_for_each(&mut step)?;
    let (used, free) = measure()?;
    (0..count).try_for_each(&mut step)?;
    let (used_after, free_after) = measure()?;
    println!("free device memory went from {free} to {free_after} bytes");
    assert_eq!(used_after, used);
    // The driver takes memory in pieces of 2 MiB.
    assert!(free_after + (2 << 20) >= free);
    Ok(())
}

fn memory_stays_flat_over_100_000_replays() -> Outcome {
    let rig = Rig::new()?;
    let (streams, mut state) = ([rig.new_stream()?, rig.new_stream()?], rig.stream.zeros(256)?);
    let (graph, ()) = rig.stream.capture(|stream| {
        let temporary = rig.mix(stream, &state, &state)?;
        rig.stir(stream, state.view_mut(), 1)?;
        drop(temporary);
        Ok(())
    })?;
    assert_flat(&rig, 100_000, |at| streams[at as usize / 100 % 2].replay(&graph))?;
    assert_eq!(rig.stream.download(&state)?, [stirred_by(0, (0..110_000).map(|_| 1)); 256]);
    Ok(())
}

fn memory_stays_flat_over_1_000_captures() -> Outcome {
    let rig = Rig::new()?;
    let input = rig.stream.zeros::<u32>(1 << 18)?;
    assert_flat(&rig, 1000, |at| {
        let (graph, out) = rig.stream.capture(|stream| {
            let mut out = rig.mix(stream, &input, &input)?;
            stream.upload_into(out.slice_mut(..1)?, &[at])?;
            if at % 10 == 0 {
                stream.run_if(input.slice(..1)?, |stream| rig.stir(stream, out.view_mut(), 1))?;
            }
            Ok(out)
        })?;
        rig.stream.replay(&graph)?;
        drop(graph);
        assert_eq!(rig.stream.download(out.slice(..2)?)?, [at, mixed(0, 0)]);
        Ok(())
    })
}
