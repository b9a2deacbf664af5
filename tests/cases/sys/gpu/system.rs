//! Communication, linking and management.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use cuda_rt::{Device, LaunchConfig, Loan, Module, Stream};
use cuda_sys::driver::{CUuuid, cuDeviceGetUuid_v2};
use cuda_sys::nccl::*;
use cuda_sys::nvml::*;
use cuda_tests::libraries::{CALLEE, CALLER, link};
use cuda_tests::{Outcome, call, create};

use crate::checks::stream;

/// A plain sum over one rank would be only a copy, so the sum has a factor.
pub fn nccl_scales_and_reduces() -> Outcome {
    let stream = stream()?;
    let (input, mut output) = (stream.upload(&[1.0_f32, 2.0, 3.0, 4.0])?, stream.zeros::<f32>(4)?);
    let loans = [Loan::read(&input), Loan::write(&mut output)];
    let communicator = stream.lend(loans, |raw, [input, output]| {
        let (id, mut config) = (create!(ncclGetUniqueId()), NCCL_CONFIG_INITIALIZER);
        let communicator = create!(ncclCommInitRankConfig(1, id, 0, &mut config));
        let (float, mut factor) = (ncclDataType_t::ncclFloat32, 3.0_f32);
        let (factor, on_host) = (&raw mut factor, ncclScalarResidence_t::ncclScalarHostImmediate);
        let sum = create!(ncclRedOpCreatePreMulSum(factor.cast(), float, on_host, communicator));
        call!(ncclAllReduce(input as _, output as _, 4, float, sum, communicator, raw));
        communicator
    })?;
    assert_eq!(stream.download(&output)?, [3.0, 6.0, 9.0, 12.0]);
    call!(ncclCommDestroy(communicator));
    Ok(())
}

pub fn nvjitlink_links_a_kernel_that_runs() -> Outcome {
    let device = Device::new(0)?;
    let (major, minor) = device.compute_capability();
    let cubin = link(&format!("sm_{major}{minor}"), &[CALLER, CALLEE])?;
    let (kernel, stream) = (Module::load(&device, &cubin)?.kernel("store")?, Stream::new(&device)?);
    let mut output = stream.zeros::<u32>(1)?;
    // SAFETY: the kernel takes a pointer to one 32-bit word.
    unsafe { stream.launch(&kernel, LaunchConfig::new(1, 1), (&mut output,)) }?;
    assert_eq!(stream.download(&output)?, [42]);
    Ok(())
}

pub fn nvml_describes_the_drivers_device() -> Outcome {
    let device = Device::new(0)?;
    let uuid: CUuuid = create!(cuDeviceGetUuid_v2(0));
    let mut text = uuid.bytes.map(|byte| format!("{byte:02x}")).concat();
    [20, 16, 12, 8].into_iter().for_each(|place| text.insert(place, '-'));

    call!(nvmlInit());
    let (uuid, mut gpu) = (CString::new(format!("GPU-{text}"))?, null_mut());
    call!(nvmlDeviceGetHandleByUUID(uuid.as_ptr(), &mut gpu));
    let mut name = [0_u8; NVML_DEVICE_NAME_V2_BUFFER_SIZE as usize];
    call!(nvmlDeviceGetName(gpu, name.as_mut_ptr().cast(), name.len() as _));
    assert_eq!(CStr::from_bytes_until_nul(&name)?.to_str()?, device.name());

    // The library refuses this unless `version` holds the struct's true size.
    let mut memory = nvmlMemory_v2_t { version: nvmlMemory_v2, ..Default::default() };
    call!(nvmlDeviceGetMemoryInfo_v2(gpu, &mut memory));
    let usable = device.memory()?.total as u64;
    assert!((usable..usable + usable / 10).contains(&memory.total), "{memory:?}, and {usable}");
    call!(nvmlShutdown());
    Ok(())
}
