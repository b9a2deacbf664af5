//! The L2 window, cluster occupancy, the profiler, contexts for closures, sleeping waits and hashes.

use std::collections::HashSet;
use std::ptr::null_mut;
use std::time::Duration;

use cuda_rt::ErrorKind::{InvalidInput, WouldDeadlock};
use cuda_rt::{Device, DeviceAttribute, LaunchConfig, Limit, PeerAttribute, Stream};
use cuda_sys::driver::{
    CUaccessPolicyWindow, CUcontext, CUlaunchAttributeID, CUlaunchAttributeValue,
};
use cuda_tests::{Case, Outcome, cases, raw_new, raw_ok};

use crate::support::{Gpu, hopper_or_later, refused, stirred};

pub fn cases() -> Vec<Case> {
    let cases = cases![
        the_l2_window_is_set_captured_and_cleared.needs_hardware(hopper_or_later),
        as_many_clusters_as_the_occupancy_says_run_at_once.needs_hardware(hopper_or_later).alone(),
        hints_and_the_profiler_disturb_no_gate_or_capture
            .needs_hardware(hopper_or_later)
            .unsanitized(),
        a_closure_gets_the_context_and_the_old_one_returns,
        handles_are_keys,
    ];
    #[cfg(target_os = "linux")]
    let cases = [cases, cases![a_wait_with_no_limit_sleeps.unsanitized()]].concat();
    cases
}

fn window_of(stream: &Stream) -> CUaccessPolicyWindow {
    let (id, mut value) = (
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
        CUlaunchAttributeValue::default(),
    );
    raw_ok!(cuStreamGetAttribute(stream.as_raw(), id, &mut value));
    // SAFETY: the driver has written that field.
    unsafe { value.accessPolicyWindow }
}

fn the_l2_window_is_set_captured_and_cleared() -> Outcome {
    let gpu = Gpu::new()?;
    let (stream, mut table) = (&gpu.stream, gpu.stream.zeros::<u32>(1 << 18)?);
    gpu.device.set_limit(Limit::PersistingL2CacheSize, 1 << 20)?;
    stream.set_l2_window(table.slice(1024..)?, 0.5)?;
    let window = window_of(stream);
    assert_eq!(
        (window.base_ptr as u64, window.num_bytes, window.hitRatio),
        (table.as_raw() + 4096, (1 << 20) - 4096, 0.5)
    );
    gpu.stir(stream, table.view_mut(), 1)?;
    let (mut graph, ()) = stream.capture(|stream| {
        stream.set_l2_window(&table, 1.0)?;
        gpu.stir(stream, table.view_mut(), 2)?;
        stream.clear_l2_window()
    })?;
    assert_eq!(window_of(stream).num_bytes, 0);
    let (mut node, mut value) = (null_mut(), CUlaunchAttributeValue::default());
    raw_ok!(cuGraphGetNodes(graph.source_as_raw(), &mut node, &mut 1));
    raw_ok!(cuGraphKernelNodeGetAttribute(
        node,
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
        &mut value
    ));
    // SAFETY: the driver has written that field.
    assert_eq!(unsafe { value.accessPolicyWindow }.num_bytes, 1 << 20);
    stream.replay(&graph)?;
    gpu.device.reset_persisting_l2()?;
    assert!(stream.download(&table)?.iter().all(|&element| element == stirred(1, 2)));

    for ratio in [-0.1, 1.1, f32::NAN] {
        refused(stream.set_l2_window(&table, ratio), InvalidInput, &["hit ratio"]);
    }
    let most =
        gpu.device.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE)?;
    refused(
        stream.set_l2_window(&stream.alloc::<u8>(most as usize + 1)?, 1.0),
        InvalidInput,
        &[&most.to_string()],
    );
    Ok(())
}

/// Counts the blocks that are running at the moment when the first gives up on the rest.
const GATHER: &str = r#"
extern "C" __global__ void gather(unsigned *counts) {
    atomicAdd(&counts[0], 1);
    for (long long start = clock64(); clock64() - start < 100000000;) {}
    atomicCAS(&counts[1], 0, atomicAdd(&counts[0], 0));
}"#;

fn as_many_clusters_as_the_occupancy_says_run_at_once() -> Outcome {
    let gpu = Gpu::new()?;
    let gather = gpu.kernel(GATHER, "gather")?;
    let config = |blocks: usize| LaunchConfig::new(blocks, 1).shared_memory(150 << 10);
    let size = gather.max_cluster_size(config(1024))?;
    assert!(size >= 8, "{size}");
    for size in [2, size] {
        let clusters = gather.cluster_occupancy(config(1024).cluster(size))?;
        let mut counts = gpu.stream.zeros::<u32>(2)?;
        // SAFETY: the kernel uses two words.
        unsafe {
            gpu.stream.launch(&gather, config((clusters + 1) * size).cluster(size), (&mut counts,))
        }?;
        assert_eq!(
            gpu.stream.download(&counts)?[1] as usize,
            clusters * size,
            "in clusters of {size}"
        );
    }
    refused(gather.cluster_occupancy(config(8).cluster(0)), InvalidInput, &["empty"]);
    let fixed = gpu.kernel(&GATHER.replace("void", "void __cluster_dims__(4)"), "gather")?;
    let in_fours = gather.cluster_occupancy(config(8).cluster(4))?;
    assert_eq!(fixed.cluster_occupancy(config(8))?, in_fours);
    refused(fixed.cluster_occupancy(config(8).cluster(2)), InvalidInput, &["gather"]);
    Ok(())
}

fn hints_and_the_profiler_disturb_no_gate_or_capture() -> Outcome {
    let gpu = Gpu::new()?;
    let (held, mut data) = (gpu.new_stream()?, gpu.stream.zeros::<u32>(1)?);
    let gate = held.gate()?.into_send();
    held.set_l2_window(&data, 1.0)?;
    let (graph, ()) = gpu.stream.capture(|stream| {
        gpu.device.start_profiler()?;
        gpu.stir(stream, data.view_mut(), 3)?;
        gpu.device.reset_persisting_l2()?;
        gpu.device.stop_profiler()
    })?;
    held.replay(&graph)?;
    gate.open();
    assert_eq!(held.download(&data)?, [3]);
    let rank = PeerAttribute::CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK;
    refused(gpu.device.peer_attribute(&gpu.device, rank), InvalidInput, &["itself"]);
    Ok(())
}

fn a_closure_gets_the_context_and_the_old_one_returns() -> Outcome {
    let device = Device::new(0)?;
    let current = || -> CUcontext { raw_new!(cuCtxGetCurrent()) };
    let foreign: CUcontext = raw_new!(cuCtxCreate_v2(0, 0));
    assert_eq!(device.with_context(current)?, device.as_raw());
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(
            || device.with_context(|| panic!("on purpose"))
        ))
        .is_err()
    );
    assert_eq!(current(), foreign);
    raw_ok!(cuCtxDestroy_v2(foreign));
    Ok(())
}

#[cfg(target_os = "linux")]
fn a_wait_with_no_limit_sleeps() -> Outcome {
    let gpu = Gpu::new()?;
    let seconds_on_a_core = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let gate = gpu.stream.gate()?;
    gpu.spin(&gpu.stream, Duration::from_secs(1))?;
    let end = gpu.stream.record()?;
    refused(end.wait_timeout(Duration::MAX), WouldDeadlock, &["gate"]);
    gate.open();
    let before = seconds_on_a_core();
    end.wait_timeout(Duration::MAX)?;
    let busy = seconds_on_a_core() - before;
    assert!(end.is_complete()? && busy < 0.3, "{busy} s on a core");
    Ok(())
}

#[allow(clippy::mutable_key_type, reason = "a handle's hash never changes")]
fn handles_are_keys() -> Outcome {
    fn distinct<T: std::hash::Hash + Eq>(handles: [T; 3]) -> usize {
        HashSet::from(handles).len()
    }
    let (gpu, other) = (Gpu::new()?, Gpu::new()?);
    let (event, kernel) = (gpu.stream.record()?, |name| gpu.module.kernel(name));
    assert_eq!(distinct([&gpu.device, &other.device, &Device::new(0)?]), 1);
    assert_eq!(distinct([&gpu.stream, &gpu.stream.clone(), &other.stream]), 2);
    assert_eq!(distinct([&gpu.module, &gpu.module.clone(), &other.module]), 2);
    assert_eq!(distinct([&event, &event.clone(), &gpu.stream.record()?]), 2);
    assert_eq!(distinct([kernel("stir")?, kernel("stir")?, kernel("add")?]), 2);
    Ok(())
}
