//! Real work in the middle of a capture.

use cuda_rt::host::HostBuffer;
use cuda_rt::{GraphPool, Stream};

use super::survivors::{assert_refused, scribble};
use cuda_tests::rig::rig;
use cuda_tests::{Case, Outcome, cases};

const ADVICE: &str = "move that work into `Stream::eagerly`";

pub fn cases() -> Vec<Case> {
    cases![
        what_eagerly_fills_is_there_in_every_replay,
        eagerly_refuses_to_overtake_captured_work,
        eagerly_refuses_to_map_what_the_capture_writes,
        eagerly_shares_a_module_until_the_capture_writes_a_global,
    ]
}

fn what_eagerly_fills_is_there_in_every_replay() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let mut out = a.zeros::<u32>(2)?;
    let mut work = |a: &Stream| {
        scribble(a)?;
        let mut dropped = a.alloc(1)?;
        a.eagerly(|_| b.upload_into(&mut dropped, &[41]).and_then(|()| b.synchronize()))?;
        a.copy(out.slice_mut(..1)?, &dropped)?;
        drop(dropped);
        scribble(a)?;
        let mut table = a.alloc(1)?;
        a.eagerly(|now| now.upload_into(&mut table, &[42]))?;
        a.copy(out.slice_mut(1..)?, &table)?;
        Ok(table)
    };
    let in_pool = GraphPool::new(a.device()).capture(&a, &mut work);
    assert_refused(in_pool, "allocate it inside `Stream::eagerly`");
    let (graph, table) = a.capture(work)?;
    for _ in 0..2 {
        assert_eq!(a.download(&table)?, [42]);
        a.replay(&graph)?;
        assert_eq!(a.download(&out)?, [41, 42]);
    }
    Ok(())
}

fn eagerly_refuses_to_overtake_captured_work() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let mut read = b.upload(&[1u32, 2])?;
    let mut written = b.zeros::<u32>(1)?;
    // The launch below would need no ordering on this stream.
    kernels.stir(&b, written.view_mut(), 0)?;
    let (graph, ()) = a.capture(|a| {
        let mut uploaded = a.upload(&[3u32])?;
        a.copy(&mut written, read.slice(..1)?)?;
        a.eagerly(|now| {
            assert_refused(kernels.stir(&b, written.view_mut(), 1), ADVICE);
            assert_refused(now.download(&written), ADVICE);
            assert_refused(now.download(&uploaded), ADVICE);
            assert_refused(now.fill(&mut uploaded, 4), ADVICE);
            assert_refused(now.fill(&mut read, 5), ADVICE);
            assert_eq!(now.download(&read)?, [1, 2]);
            now.fill(read.slice_mut(1..)?, 6)
        })
    })?;
    a.replay(&graph)?;
    assert_eq!([a.download(&read)?, a.download(&written)?], [vec![1, 6], vec![1]]);
    Ok(())
}

fn eagerly_refuses_to_map_what_the_capture_writes() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let mut on_host = HostBuffer::<u32>::zeros(&device, 1)?;
    let from = a.upload(&[5])?;
    let (graph, ()) = a.capture(|a| {
        a.copy(on_host.view_mut(), &from)?;
        assert_refused(a.eagerly(|_| on_host.map().map(|words| words[0])), ADVICE);
        Ok(())
    })?;
    a.replay(&graph)?;
    assert_eq!(*on_host.map()?, [5]);
    Ok(())
}

fn eagerly_shares_a_module_until_the_capture_writes_a_global() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let mut global = kernels.module.global::<u32>("table")?;
    let (graph, ()) = a.capture(|a| {
        kernels.dawdle(a, 1)?;
        a.eagerly(|now| now.fill(&mut global, 1).and_then(|()| kernels.dawdle(now, 1)))?;
        a.fill(global.slice_mut(..1)?, 2)?;
        assert_refused(a.eagerly(|now| now.download(&global)), ADVICE);
        assert_refused(a.eagerly(|now| kernels.dawdle(now, 1)), ADVICE);
        Ok(())
    })?;
    a.replay(&graph)?;
    assert_eq!(a.download(global.slice(..2)?)?, [2, 1]);
    Ok(())
}
