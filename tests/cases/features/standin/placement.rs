//! Host, growable and shared memory with two devices, and with a device that lacks a capability.
//! Also partitions and tensor maps on newer drivers and devices.

use cuda_rt::host::HostBuffer;
use cuda_rt::partition::Partition;
use cuda_rt::scatter::Piece;
use cuda_rt::tensor_map::{Element, TensorMap, Tiling};
use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{Device, DeviceAttribute as Attribute, ErrorKind, PinnedBuffer, Stream};
use cuda_sys::driver::CUresult;
use cuda_tests::{Case, Outcome, cases};

use crate::driver::{self, Pace};
use crate::rig::{failure, rig};

pub fn cases() -> Vec<Case> {
    cases![
        a_peer_reaches_chunks_from_before_and_after_it_was_enabled,
        another_device_copies_a_host_buffer_in_a_graph,
        a_transfer_refuses_a_host_buffer,
        a_growth_that_fails_halfway_gives_its_chunks_back,
        shrunk_memory_is_found_before_running_out,
        unused_pinned_memory_makes_room_for_a_registration,
        missing_capabilities_are_named,
        partitions_cover_the_device_on_a_driver_that_keeps_the_remainder_apart,
        only_small_tensor_maps_on_blackwell_lose_bit_85,
        a_tensor_maps_sizes_end_at_two_to_the_31,
    ]
}

const MIB: usize = 1 << 20;

fn a_peer_reaches_chunks_from_before_and_after_it_was_enabled() -> Outcome {
    let (owner, user) = (Device::new(0)?, Stream::new(&Device::new(1)?)?);
    let (mut buffer, mut ends) = (GrowableBuffer::with_capacity(&owner, 8 * MIB)?, user.alloc(2)?);
    buffer.resize(1)?;
    failure(ErrorKind::InvalidInput, user.fill(&mut buffer, 1u8));
    failure(ErrorKind::InvalidInput, user.copy_many(&mut ends, &buffer, &[]));
    user.device().enable_peer_access(&owner)?;
    buffer.resize(5 * MIB)?;
    user.fill(&mut buffer, 1)?;
    let pieces = [Piece { to: 0, from: 0, len: 1 }, Piece { to: 1, from: 5 * MIB - 1, len: 1 }];
    user.copy_many(&mut ends, &buffer, &pieces)?;
    assert_eq!(user.download(&ends)?, [1, 1]);
    Ok(())
}

fn another_device_copies_a_host_buffer_in_a_graph() -> Outcome {
    let (mut host, other) =
        (HostBuffer::zeros(&Device::new(0)?, 2)?, Stream::new(&Device::new(1)?)?);
    let numbers = other.upload(&[1, 2])?;
    other.replay(&other.capture(|other| other.copy(&mut host, &numbers))?.0)?;
    assert_eq!(*host.map()?, [1, 2]);
    other.upload_into(&mut host, &[3, 4])?;
    assert_eq!(other.download(&host)?, [3, 4]);
    Ok(())
}

fn a_transfer_refuses_a_host_buffer() -> Outcome {
    let (device, [stream, ..], _) = rig()?;
    let (host, pinned) = (HostBuffer::<u8>::zeros(&device, 1)?, PinnedBuffer::zeros(&device, 1)?);
    let refusal = stream.download_async(pinned, &host).unwrap_err();
    assert_eq!(refusal.error().kind(), ErrorKind::InvalidInput);
    assert!(refusal.into_value().is_some());
    Ok(())
}

fn a_growth_that_fails_halfway_gives_its_chunks_back() -> Outcome {
    let device = Device::new(0)?;
    let mut buffer = GrowableBuffer::<u8>::with_capacity(&device, 64 * MIB)?;
    buffer.resize(1)?;
    let free = device.memory()?.free;
    driver::fail_repeatedly("cuMemCreate", 3, 100, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    failure(ErrorKind::OutOfMemory, buffer.resize(10 * MIB));
    assert_eq!((buffer.len(), buffer.mapped_bytes(), device.memory()?.free), (1, 2 * MIB, free));
    Ok(())
}

fn shrunk_memory_is_found_before_running_out() -> Outcome {
    let (device, [stream, ..], _) = rig()?;
    driver::pace(Pace::OnDemand);
    let mut buffer = GrowableBuffer::<u8>::with_capacity(&device, 8 * MIB)?;
    buffer.resize(8 * MIB)?;
    stream.fill(&mut buffer, 1)?;
    buffer.resize(0)?;
    assert_eq!(buffer.mapped_bytes(), 8 * MIB);
    driver::fail("cuMemCreate", 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    GrowableBuffer::<u8>::with_capacity(&device, 1)?.resize(1)?;
    assert_eq!(buffer.mapped_bytes(), 0);
    Ok(())
}

fn unused_pinned_memory_makes_room_for_a_registration() -> Outcome {
    let device = Device::new(0)?;
    drop(PinnedBuffer::<u8>::zeros(&device, MIB)?);
    assert_eq!(driver::live().pinned, 1);
    driver::fail("cuMemHostRegister_v2", 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    let _registered = HostBuffer::register(&device, vec![0u8; 8])?;
    assert_eq!(driver::live().pinned, 1);
    Ok(())
}

fn missing_capabilities_are_named() -> Outcome {
    let device = Device::new(0)?;
    #[cfg(target_os = "linux")]
    {
        driver::attribute(
            Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
            0,
        );
        cuda_rt::ipc::buffer::<u8>(&device, 1)?;
        driver::attribute(
            Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            0,
        );
        failure(ErrorKind::Unsupported, cuda_rt::ipc::buffer::<u8>(&device, 1));
    }
    driver::attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 0);
    failure(ErrorKind::Unsupported, GrowableBuffer::<u8>::with_capacity(&device, 1));
    Ok(())
}

fn partitions_cover_the_device_on_a_driver_that_keeps_the_remainder_apart() -> Outcome {
    driver::version(13010);
    driver::attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 9);
    let device = Device::new(0)?;
    let splits: [(&[usize], &[usize]); 4] =
        [(&[], &[9]), (&[2], &[2, 7]), (&[1, 3], &[2, 4, 3]), (&[8], &[8, 1])];
    for (counts, expected) in splits {
        let parts = Partition::split(&device, counts)?;
        assert_eq!(Vec::from_iter(parts.iter().map(Partition::multiprocessors)), expected);
    }
    Ok(())
}

fn only_small_tensor_maps_on_blackwell_lose_bit_85() -> Outcome {
    const STRIDE: usize = 1024;
    for (major, is_blackwell) in [(9, false), (10, true), (11, true), (12, true), (13, false)] {
        driver::attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, major);
        let buffer = Stream::new(&Device::new(0)?)?.alloc::<u8>(MIB)?;
        // These span 16 bytes less than 128 KiB, and exactly that.
        for (columns, is_small) in [(STRIDE - 16, true), (STRIDE, false)] {
            let tiling = Tiling::new(Element::U8, &[columns, 128], &[16, 16]).strides(&[STRIDE]);
            let cleared = !TensorMap::tiled(&buffer, &tiling)?.as_raw().opaque[1];
            let expected = if is_blackwell && is_small { 1 << (85 - 64) } else { 0 };
            assert_eq!(cleared, expected, "{columns} columns on compute capability {major}");
        }
    }
    Ok(())
}

fn a_tensor_maps_sizes_end_at_two_to_the_31() -> Outcome {
    let buffer = Stream::new(&Device::new(0)?)?.alloc::<u8>(16)?;
    let refusal = |size: usize| {
        let tiling = Tiling::new(Element::U8, &[size], &[16]);
        TensorMap::tiled(&buffer, &tiling).unwrap_err().to_string()
    };
    assert!(refusal(1 << 31).contains("the view has 16"));
    assert!(refusal((1 << 31) + 1).contains("from 1 to 2147483648"));
    Ok(())
}
