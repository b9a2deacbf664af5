//! The freed blocks that a stream keeps, and clean-up in programs that never synchronise.

use std::sync::Arc;

use cuda_rt::{DeviceBuffer, ManagedBuffer};
use cuda_tests::{Case, Outcome, block_on, cases};

use crate::driver::{self, Pace};
use crate::rig::rig;

pub fn cases() -> Vec<Case> {
    cases![
        a_warm_allocation_makes_no_allocator_call,
        a_spare_block_is_reused_only_after_its_readers,
        spare_blocks_are_bounded_and_given_back,
        awaiting_alone_releases_owners_and_managed_memory,
        a_drop_does_not_wait_for_a_pending_callback,
        a_reset_waits_for_a_buffer_that_was_dropped_behind_a_callback,
    ]
}

fn a_warm_allocation_makes_no_allocator_call() -> Outcome {
    let (_device, [a, b, _], _) = rig()?;
    let address = a.alloc::<u8>(1 << 16)?.as_raw();
    let before = driver::calls("cuMem");
    assert_eq!(a.alloc::<u8>(1 << 16)?.as_raw(), address);
    assert_eq!(driver::calls("cuMem"), before);
    assert_ne!(b.alloc::<u8>(1 << 16)?.as_raw(), address, "another stream is not ordered after it");
    Ok(())
}

fn a_spare_block_is_reused_only_after_its_readers() -> Outcome {
    let (_device, [a, b, _], _) = rig()?;
    driver::pace(Pace::OnDemand);
    let (source, mut copy) = (a.upload(&[7_u32; 4])?, b.alloc(4)?);
    let address = source.as_raw();
    b.copy(&mut copy, &source)?;
    drop(source);
    let next = a.zeros::<u32>(4)?;
    assert_eq!(next.as_raw(), address);
    assert_eq!([a.download(&next)?, b.download(&copy)?], [[0; 4], [7; 4]]);
    Ok(())
}

fn spare_blocks_are_bounded_and_given_back() -> Outcome {
    let (device, [a, ..], _) = rig()?;
    (1..100).try_for_each(|len| a.alloc::<u8>(len).map(drop))?;
    a.synchronize()?;
    assert_eq!(driver::live().allocations, 8);
    let most = device.pool().retained_limit()? / 256;
    drop([a.alloc::<u8>(most)?, a.alloc(most)?, a.alloc(most + 1)?]);
    a.synchronize()?;
    assert_eq!(driver::live().allocations, 1);
    device.pool().trim()?;
    assert_eq!(driver::live().allocations, 0);
    Ok(())
}

fn awaiting_alone_releases_owners_and_managed_memory() -> Outcome {
    let (device, [a, ..], _) = rig()?;
    let (memory, owner) = (a.alloc::<u32>(4)?, Arc::new(()));
    for _ in 0..100 {
        // SAFETY: `memory` outlives every use, and is used through this buffer alone.
        let mut adopted = unsafe { DeviceBuffer::from_raw(&a, memory.as_raw(), 4, owner.clone()) }?;
        let mut managed = ManagedBuffer::zeros(&device, 4)?;
        let gate = a.gate()?;
        a.fill(&mut adopted, 1_u32)?;
        a.fill(&mut managed, 1_u32)?;
        drop((adopted, managed, gate));
        block_on(a.record()?.into_future())?;
        assert_eq!(Arc::strong_count(&owner), 1);
    }
    let live = driver::live().allocations;
    assert!(live < 30, "{live} allocations are parked");
    Ok(())
}

fn a_drop_does_not_wait_for_a_pending_callback() -> Outcome {
    let (device, [a, ..], _) = rig()?;
    let managed = ManagedBuffer::<u32>::zeros(&device, 4)?;
    let (go, wait) = std::sync::mpsc::channel();
    a.callback(move || wait.recv().unwrap_or(()))?;
    let before = driver::device_waits();
    drop(managed);
    assert_eq!(driver::device_waits(), before);
    go.send(())?;
    a.synchronize()?;
    assert_eq!(driver::live().allocations, 0);
    Ok(())
}

fn a_reset_waits_for_a_buffer_that_was_dropped_behind_a_callback() -> Outcome {
    {
        let (_device, [a, b, _], _) = rig()?;
        let (source, mut copy) = (a.upload(&[7_u32])?, b.alloc(1)?);
        b.callback(|| std::thread::sleep(std::time::Duration::from_millis(400)))?;
        b.copy(&mut copy, &source)?;
    }
    // SAFETY: no other library is here.
    unsafe { cuda_rt::Device::reset(0) }?;
    assert_eq!(driver::live().contexts, 0);
    Ok(())
}
