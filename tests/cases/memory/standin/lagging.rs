//! The allocator beside streams that never catch up, and captures near the hard limit.

use std::time::{Duration, Instant};

use cuda_rt::{HostSignal, MemOp, Until};
use cuda_tests::{Case, Outcome, cases};

use crate::driver;
use crate::rig::rig;

const MIB: usize = 1 << 20;

pub fn cases() -> Vec<Case> {
    let cases = cases![
        unused_memory_goes_back_beside_a_stream_that_always_has_work.limit(Duration::from_secs(90)),
        buffers_that_were_consumed_do_not_count_behind_a_held_one,
        a_capture_near_the_limit_maps_only_what_it_needs,
    ];
    cases.into_iter().map(Case::cached).collect()
}

fn unused_memory_goes_back_beside_a_stream_that_always_has_work() -> Outcome {
    let (device, [stream, _, _], _) = rig()?;
    let released = HostSignal::new(&device, 0u32)?;
    drop(stream.alloc::<u8>(120 * MIB)?);
    let start = Instant::now();
    let mut previous = stream.record()?;
    let mut round = 0;
    while device.pool().usage()?.reserved > 16 * MIB {
        assert!(start.elapsed() < Duration::from_secs(30), "{:?}", device.pool().usage()?);
        round += 1;
        stream.mem_op(MemOp::wait(&released, Until::AtLeast(round)))?;
        // Its block joins all the unused memory again, and ends only in the next round.
        let mut temporary = stream.alloc::<u8>(8 * MIB)?;
        stream.fill(temporary.slice_mut(..4)?, 1)?;
        drop(temporary);
        let end = stream.record()?;
        released.store(round - 1);
        std::mem::replace(&mut previous, end).wait()?;
        std::thread::sleep(Duration::from_millis(50));
    }
    released.store(round);
    device.synchronize()?;
    device.pool().trim()?;
    assert_eq!(device.pool().usage()?.reserved, 0);
    Ok(())
}

fn buffers_that_were_consumed_do_not_count_behind_a_held_one() -> Outcome {
    let (device, [producer, held, consumer], _) = rig()?;
    let released = HostSignal::new(&device, 0u32)?;
    held.mem_op(MemOp::wait(&released, Until::Equal(1)))?;
    held.fill(&mut producer.alloc::<u8>(4)?, 1)?;
    for _ in 0..10 {
        consumer.fill(producer.alloc::<u8>(32 * MIB)?.slice_mut(..4)?, 1)?;
        consumer.synchronize()?;
    }
    let before = driver::calls("cuEventQuery");
    let _on_new_pages = producer.alloc::<u8>(100 * MIB)?;
    let queries = driver::calls("cuEventQuery") - before;
    released.store(1);
    assert!(queries < 20, "the allocation waited for the held stream, with {queries} queries");
    Ok(())
}

fn a_capture_near_the_limit_maps_only_what_it_needs() -> Outcome {
    let (device, [stream, _, _], _) = rig()?;
    device.pool().set_hard_limit(Some(258 * MIB))?;
    let _graph = stream.capture(|stream| {
        let _large = stream.alloc::<u8>(256 * MIB)?;
        stream.alloc::<u8>(2 * MIB).map(drop)
    })?;
    assert_eq!(device.pool().usage()?.reserved, 258 * MIB);
    Ok(())
}
