//! OpenCL events on PoCL.

#[path = "../cases/features/opencl/shared/mod.rs"]
mod shared;

use std::sync::atomic::{AtomicU32, Ordering};

use cuda_rt::ExecutionStatus;
use cuda_tests::{Case, Outcome, case};
use opencl3::memory::{Buffer, CL_MEM_USE_HOST_PTR};
use shared::client::{Client, platform};

const POCL: &str = "Portable Computing Language";

pub fn cases() -> Vec<Case> {
    let mut cases = shared::on(POCL);
    cases.push(case!(an_event_is_seen_in_each_of_the_five_states));
    let needs_pocl = |case: Case| case.needs(|| platform(POCL).map(drop));
    cases.into_iter().map(needs_pocl).collect()
}

fn an_event_is_seen_in_each_of_the_five_states() -> Outcome {
    /// PoCL's kernels use aligned host memory in place, so this can stop one that is running.
    #[repr(align(4096))]
    struct Page(AtomicU32);
    static STOP: Page = Page(AtomicU32::new(0));

    let client = Client::new(POCL)?;
    let address = STOP.0.as_ptr().cast();
    // SAFETY: the word is static.
    let stop = unsafe { Buffer::create(&client.context, CL_MEM_USE_HOST_PTR, 1, address) }?;
    let hold = client.user_event()?;
    let kernel = client.launch("spin", &stop, &[hold.event()])?;
    let mut seen = vec![kernel.status(), hold.event().status()];

    hold.complete()?;
    while kernel.status() < ExecutionStatus::Running {
        std::thread::yield_now();
    }
    seen.push(kernel.status());

    STOP.0.store(1, Ordering::SeqCst);
    kernel.wait()?;
    seen.push(kernel.status());

    let hold = client.user_event()?;
    let doomed = client.launch("spin", &stop, &[hold.event()])?;
    hold.fail(-5)?;
    assert!(doomed.wait().is_err());
    seen.push(doomed.status());

    assert_eq!(seen, ExecutionStatus::ALL);
    Ok(())
}
