//! Sizes that overflow, differ or are zero.

use cuda_rt::{ErrorKind, ManagedBuffer, PinnedBuffer, Rows};
use cuda_tests::{Case, Outcome, cases};

use crate::driver;
use crate::rig::{failure, rig};

pub fn cases() -> Vec<Case> {
    cases![bad_sizes_are_refused_before_any_driver_call, length_zero_succeeds_and_queues_nothing]
}

fn bad_sizes_are_refused_before_any_driver_call() -> Outcome {
    let (device, [a, _, _], _) = rig()?;
    let (mut four, five) = (a.zeros::<u32>(4)?, a.zeros::<u32>(5)?);
    let pinned = PinnedBuffer::<u32>::zeros(&device, 3)?;
    let huge = usize::MAX / 2;
    let before = driver::calls("");
    let results = [
        a.alloc::<u32>(huge).map(drop),
        a.zeros::<u32>(huge).map(drop),
        PinnedBuffer::<u32>::zeros(&device, huge).map(drop),
        ManagedBuffer::<u32>::zeros(&device, huge).map(drop),
        five.slice(1..=usize::MAX).map(drop),
        five.slice(6..).map(drop),
        five.view().cast::<u64>().map(drop),
        a.copy(&mut four, &five),
        a.upload_into(&mut four, &[0; 5]),
        a.download_into(&mut [0; 4], &five),
        a.download_async(pinned, &five).map(drop).map_err(Into::into),
        a.copy_2d(
            &mut four,
            &five,
            Rows { count: 3, width: 1, to_stride: huge + 1, from_stride: 1 },
        ),
    ];
    results.into_iter().for_each(|result| _ = failure(ErrorKind::InvalidInput, result));
    assert_eq!(driver::calls(""), before);
    Ok(())
}

fn length_zero_succeeds_and_queues_nothing() -> Outcome {
    let (device, [a, b, _], kernels) = rig()?;
    let (mut to, from) = (a.zeros::<u32>(0)?, a.upload::<u32>(&[])?);
    b.copy(&mut to, from.slice(..)?)?;
    b.fill(&mut to, 1)?;
    kernels.stir(&b, to.view_mut(), 1)?;
    assert!(b.download(&to)?.is_empty());
    assert!(b.download_async(PinnedBuffer::zeros(&device, 0)?, &to)?.wait()?.is_empty());
    assert_eq!(driver::calls("cuMem") + driver::calls("cuLaunch"), 0);
    Ok(())
}
