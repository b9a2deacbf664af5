//! A lost peer and a module's globals.

use cuda_rt::ErrorKind::PeerLost;
use cuda_tests::{Case, Outcome, cases};

use crate::rig::{failure, rig};

use super::{abandoned, give_up, on_another_thread, sum};

pub fn cases() -> Vec<Case> {
    cases![
        a_global_that_a_kernel_may_have_written_is_refused,
        an_overwritten_global_can_be_read,
        a_module_works_once_its_global_is_overwritten,
        setting_a_constant_does_not_fail_a_new_stream,
        globals_that_share_no_byte_can_be_copied,
    ]
}

fn a_global_that_a_kernel_may_have_written_is_refused() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut global = kernels.module.global::<u32>("table")?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    kernels.add(&a, data.view_mut(), 1)?;
    give_up(world);
    failure(PeerLost, a.download(&global));
    // The module's kernels, and uploads of its constants, still work.
    a.fill(&mut global, 1)?;
    let mut fresh = a.zeros::<u32>(4)?;
    kernels.add(&a, fresh.view_mut(), 2)?;
    assert_eq!(a.download(&fresh)?, [2; 4]);
    Ok(())
}

fn an_overwritten_global_can_be_read() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut global = kernels.module.global::<u32>("table")?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    kernels.add(&a, data.view_mut(), 1)?;
    give_up(world);
    failure(PeerLost, a.synchronize());
    a.fill(&mut global, 1)?;
    assert_eq!(a.download(&global)?[0], 1);
    Ok(())
}

fn a_module_works_once_its_global_is_overwritten() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut global = kernels.module.global::<u32>("table")?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    a.copy(global.slice_mut(..1)?, data.slice(..1)?)?;
    give_up(world);
    failure(PeerLost, a.synchronize());
    a.fill(&mut global, 1)?;
    Ok(kernels.add(&a, a.zeros::<u32>(4)?.view_mut(), 1)?)
}

fn setting_a_constant_does_not_fail_a_new_stream() -> Outcome {
    let (_device, [a, b, _], kernels) = rig()?;
    let mut global = kernels.module.global::<u32>("table")?;
    let world = abandoned(&a)?;
    let mut data = a.zeros(4)?;
    sum(&world, &a, &mut data)?;
    kernels.add(&a, data.view_mut(), 1)?;
    give_up(world);
    failure(PeerLost, a.synchronize());
    a.fill(&mut data, 0)?;
    Ok(on_another_thread(|| b.fill(&mut global, 1).and_then(|()| b.synchronize()))?)
}

fn globals_that_share_no_byte_can_be_copied() -> Outcome {
    let (_device, [a, _, _], kernels) = rig()?;
    let mut to = kernels.module.global::<u32>("table")?;
    let from = kernels.module.global::<u32>("table")?;
    a.fill(to.slice_mut(1..2)?, 9)?;
    a.copy(to.slice_mut(..1)?, from.slice(1..2)?)?;
    assert_eq!(a.download(from.slice(..2)?)?, [9, 9]);
    Ok(())
}
