//! Identity, settings, peers and resets.

use std::any::Any;
use std::time::Duration;

use cuda_rt::ErrorKind::{InUse, InvalidInput, NoDevice, Unsupported, UnsupportedLimit};
use cuda_rt::{
    CacheConfig, Device, DeviceAttribute, LaunchConfig, Limit, ManagedBuffer, PinnedBuffer, Result,
    Stream,
};
use cuda_sys::driver::CUuuid;
use cuda_tests::{Case, Outcome, cases, raw_new, raw_ok};

use crate::support::{Gpu, SLOW, hopper_or_later, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        identity_matches_the_driver,
        hidden_devices_count_as_none.env("CUDA_VISIBLE_DEVICES", "-1"),
        a_setting_reads_back_as_granted,
        a_refused_limit_is_named_and_unchanged.needs_hardware(hopper_or_later),
        any_one_handle_keeps_a_reset_away.limit(Duration::from_secs(90)).unsanitized(),
        a_reset_follows_dropped_work_and_restores_limits,
        buffers_cross_to_a_second_device.needs_hardware(two_devices),
    ]
}

fn two_devices() -> Result<(), String> {
    if Device::count().is_ok_and(|count| count > 1) { Ok(()) } else { Err("needs two GPUs".into()) }
}

pub fn reset() -> Result<()> {
    // SAFETY: no other library in this process uses the device.
    unsafe { Device::reset(0) }
}

fn identity_matches_the_driver() -> Outcome {
    let (device, count) = (Device::new(0)?, Device::count()?);
    assert_eq!(count as i32, raw_new!(cuDeviceGetCount()));
    assert_eq!((device.ordinal(), &device), (0, &Device::new(0)?));
    for ordinal in [count, 1 << 32, usize::MAX] {
        refused(Device::new(ordinal), NoDevice, &[&format!("no device {ordinal}")]);
    }

    let mut name = [0u8; 256];
    raw_ok!(cuDeviceGetName(name.as_mut_ptr().cast(), 256, 0));
    assert_eq!(device.name(), std::ffi::CStr::from_bytes_until_nul(&name)?.to_str()?);
    let uuid: CUuuid = raw_new!(cuDeviceGetUuid_v2(0));
    assert_eq!(device.uuid(), bytemuck::cast::<_, [u8; 16]>(uuid.bytes));
    let major = device.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = device.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    assert_eq!(device.compute_capability(), (major as u32, minor as u32));
    assert_eq!(device.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE)?, 32);
    let unknown = cuda_sys::driver::CUdevice_attribute(100_000);
    refused(device.attribute(unknown), InvalidInput, &["cuDeviceGetAttribute"]);

    let memory = device.memory()?;
    assert!(0 < memory.free && memory.free < memory.total, "{memory:?}");
    refused(device.enable_peer_access(&device), Unsupported, &["no peer"]);
    Ok(())
}

fn hidden_devices_count_as_none() -> Outcome {
    assert_eq!(Device::count()?, 0);
    refused(Device::new(0), NoDevice, &["CUDA_VISIBLE_DEVICES"]);
    Ok(())
}

fn a_setting_reads_back_as_granted() -> Outcome {
    let device = Device::new(0)?;
    for (limit, asked) in [
        (Limit::StackSize, 2049),
        (Limit::PrintfFifoSize, 3_000_001),
        (Limit::MallocHeapSize, 20_000_001),
    ] {
        let granted = device.set_limit(limit, asked)?;
        assert!(asked < granted && granted < asked * 2, "{limit:?} is {granted}");
        assert_eq!(device.limit(limit)?, granted);
    }
    use CacheConfig::*;
    assert_eq!(device.cache_config()?, PreferNone);
    for config in [PreferShared, PreferL1, PreferEqual, PreferNone] {
        device.set_cache_config(config)?;
        assert_eq!(device.cache_config()?, config);
    }
    Ok(())
}

fn a_refused_limit_is_named_and_unchanged() -> Outcome {
    let gpu = Gpu::new()?;
    let stack = gpu.device.limit(Limit::StackSize)?;
    let too_much = gpu.device.set_limit(Limit::StackSize, 1 << 30);
    refused(too_much, InvalidInput, &["StackSize", "1073741824"]);
    assert_eq!(gpu.device.limit(Limit::StackSize)?, stack);
    refused(gpu.device.set_limit(Limit::DevRuntimeSyncDepth, 4), UnsupportedLimit, &["SyncDepth"]);

    let source = r#"__device__ void *volatile kept;
        extern "C" __global__ void use_heap() { kept = malloc(16); free(kept); }"#;
    let use_heap = gpu.kernel(source, "use_heap")?;
    // SAFETY: the kernel has no parameters, and touches only its own memory.
    unsafe { gpu.stream.launch(&use_heap, LaunchConfig::new(1, 1), ()) }?;
    gpu.stream.synchronize()?;
    refused(gpu.device.set_limit(Limit::MallocHeapSize, 64 << 20), InvalidInput, &["MallocHeap"]);
    Ok(())
}

fn any_one_handle_keeps_a_reset_away() -> Outcome {
    let gpu = Gpu::new()?;
    let stream = &gpu.stream;
    let buffer = stream.upload(&[7u32])?;
    refused(reset(), InUse, &["device 0", "drop them"]);
    assert_eq!(stream.download(&buffer)?, [7]);
    drop((buffer, gpu));

    type Make = fn(&Gpu) -> Result<Box<dyn Any>>;
    let makers: [(&str, Make); 9] = [
        ("device", |gpu| Ok(Box::new(gpu.device.clone()))),
        ("stream", |gpu| Ok(Box::new(gpu.new_stream()?))),
        ("event", |gpu| Ok(Box::new(gpu.stream.record()?))),
        ("buffer", |gpu| Ok(Box::new(gpu.stream.upload(&[1u8])?))),
        ("pinned", |gpu| Ok(Box::new(PinnedBuffer::<u8>::zeros(&gpu.device, 1)?))),
        ("managed", |gpu| Ok(Box::new(ManagedBuffer::<u8>::zeros(&gpu.device, 1)?))),
        ("kernel", |gpu| Ok(Box::new(gpu.module.kernel("stir")?))),
        ("global", |gpu| Ok(Box::new(gpu.module.global::<u32>("table")?))),
        ("transfer", |gpu| {
            let (to, from) = (PinnedBuffer::zeros(&gpu.device, 1)?, gpu.stream.zeros::<u8>(1)?);
            Ok(Box::new(gpu.stream.download_async(to, &from)?))
        }),
    ];
    for (name, make) in makers {
        let handle = make(&Gpu::new()?)?;
        assert_eq!(reset().map_err(|error| error.kind()), Err(InUse), "with a {name}");
        drop(handle);
        reset().map_err(|error| format!("after the {name}: {error}"))?;
    }
    Ok(())
}

fn a_reset_follows_dropped_work_and_restores_limits() -> Outcome {
    let stack = {
        let gpu = Gpu::new()?;
        let stack = gpu.device.limit(Limit::StackSize)?;
        gpu.device.set_limit(Limit::StackSize, stack * 2)?;
        let buffer = gpu.stream.upload(&vec![1u8; 9 << 20])?;
        let (other, pinned) = (gpu.new_stream()?, PinnedBuffer::zeros(&gpu.device, 9 << 20)?);
        gpu.spin(&other, SLOW)?;
        drop(other.download_async(pinned, &buffer)?);
        other.callback(|| ())?;
        stack
    };
    reset()?;
    let gpu = Gpu::new()?;
    assert_eq!(gpu.device.limit(Limit::StackSize)?, stack);
    let mut buffer = gpu.stream.upload(&[3u32])?;
    gpu.stir(&gpu.stream, buffer.view_mut(), 1)?;
    assert_eq!(gpu.stream.download(&buffer)?, [stirred(3, 1)]);
    Ok(())
}

fn buffers_cross_to_a_second_device() -> Outcome {
    let (gpu, second) = (Gpu::new()?, Device::new(1)?);
    let there = Stream::new(&second)?;
    let (mut near, mut far) = (gpu.stream.upload(&[3u32; 100])?, there.alloc(100)?);
    gpu.spin(&gpu.stream, SLOW)?;
    gpu.stir(&gpu.stream, near.view_mut(), 1)?;
    there.copy(&mut far, &near)?;
    assert_eq!(there.download(&far)?, [stirred(3, 1); 100]);

    refused(gpu.stir(&there, far.view_mut(), 2), InvalidInput, &["loaded on device 0"]);
    refused(gpu.stir(&gpu.stream, far.view_mut(), 2), InvalidInput, &["peer access"]);
    if gpu.device.can_access_peer(&second)? {
        gpu.device.enable_peer_access(&second)?;
        gpu.stir(&gpu.stream, far.view_mut(), 2)?;
        assert_eq!(there.download(&far)?, [stirred(stirred(3, 1), 2); 100]);
    } else {
        refused(gpu.device.enable_peer_access(&second), Unsupported, &["no peer"]);
    }
    Ok(())
}
