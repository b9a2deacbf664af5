//! The methods that the buffer types have in common.

use cuda_rt::args::{ArgFor, AsArgument};
use cuda_rt::host::{HostBuffer, ReadOnlyBuffer};
use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{
    Device, DeviceAttribute, ErrorKind, ManagedBuffer, PinnedBuffer, SharedBuffer, Stream, View,
    ViewMut,
};
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    cases![
        every_buffer_has_the_common_methods,
        a_cast_keeps_the_hosts_way_to_the_memory,
        a_cast_of_a_growable_buffer_converts_its_capacity,
    ]
}

const NUMBERS: [u32; 4] = [1, 2, 3, 4];

fn is_argument<Parameter>(_: impl AsArgument + ArgFor<Parameter>) {}

/// Checks the methods that write, and leaves [`NUMBERS`] in a buffer of that length.
macro_rules! check_writes {
    ($stream:ident, $buffer:ident) => {
        $stream.fill(&mut $buffer, 9)?;
        $stream.upload_into($buffer.slice_mut(2..)?, &NUMBERS[2..])?;
        assert_eq!($stream.download(&$buffer)?, [9, 9, 3, 4]);
        $stream.upload_into($buffer.view_mut(), &NUMBERS)?;
        assert_eq!($buffer.slice_mut(5..).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(ViewMut::from(&mut $buffer).len(), 4);
        is_argument::<*mut u32>(&mut $buffer);
    };
}

/// Checks the other methods, on a buffer that holds [`NUMBERS`].
macro_rules! check_reads {
    ($stream:ident, $buffer:ident, $name:literal) => {
        assert_eq!($buffer.len(), 4);
        assert!(!$buffer.is_empty());
        assert_eq!($buffer.device(), $stream.device());
        assert_eq!($buffer.slice(1..)?.as_raw(), $buffer.as_raw() + 4);
        assert_eq!($buffer.slice(5..).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!($stream.download($buffer.view())?, NUMBERS);
        assert_eq!($stream.download(&$buffer.slice(2..)?)?, [3, 4]);
        assert_eq!(View::from(&mut $buffer).len(), 4);
        is_argument::<*const u32>(&$buffer);
        let address = $buffer.as_raw();
        let description = format!("{}([u32; 4] at {address:#x} on device 0)", $name);
        assert_eq!(format!("{:?}", $buffer), description);
        let pairs = $buffer.cast::<[u32; 2]>()?;
        assert_eq!($stream.download(&pairs)?, [[1, 2], [3, 4]]);
        assert!(pairs.cast::<[u32; 3]>().is_err());
    };
}

fn every_buffer_has_the_common_methods() -> Outcome {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;

    let mut on_device = stream.alloc::<u32>(4)?;
    check_writes!(stream, on_device);
    check_reads!(stream, on_device, "DeviceBuffer");

    let mut shared = SharedBuffer::from(stream.alloc::<u32>(4)?);
    check_writes!(stream, shared);
    check_reads!(stream, shared, "SharedBuffer");

    let mut on_host = HostBuffer::<u32>::zeros(&device, 4)?;
    check_writes!(stream, on_host);
    check_reads!(stream, on_host, "HostBuffer");

    let mut read_only = ReadOnlyBuffer::<u32>::register(&device, NUMBERS.to_vec())?;
    check_reads!(stream, read_only, "ReadOnlyBuffer");

    let mut growable = GrowableBuffer::<u32>::with_capacity(&device, 100)?;
    growable.resize(4)?;
    check_writes!(stream, growable);
    check_reads!(stream, growable, "GrowableBuffer");

    if device.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? != 0 {
        let mut managed = ManagedBuffer::<u32>::zeros(&device, 4)?;
        check_writes!(stream, managed);
        check_reads!(stream, managed, "ManagedBuffer");
    }

    assert_eq!(PinnedBuffer::from_slice(&device, &NUMBERS)?.device(), &device);
    Ok(())
}

fn a_cast_keeps_the_hosts_way_to_the_memory() -> Outcome {
    let device = Device::new(0)?;
    let on_host = HostBuffer::<u32>::register(&device, NUMBERS.to_vec())?;
    let refusal = on_host.cast::<[u32; 3]>().unwrap_err();
    let mut pairs = refusal.into_value().ok_or("the buffer is lost")?.cast::<[u32; 2]>()?;
    assert_eq!(*pairs.map_slice(1..)?, [[3, 4]]);

    // An empty `Vec<u8>` has an odd address.
    let empty = ReadOnlyBuffer::<u8>::register(&device, Vec::new())?.cast::<u64>()?;
    assert!(empty.as_ptr().is_aligned());
    Ok(())
}

fn a_cast_of_a_growable_buffer_converts_its_capacity() -> Outcome {
    let mut bytes = GrowableBuffer::<u8>::with_capacity(&Device::new(0)?, 23)?;
    bytes.resize(8)?;
    let mut words = bytes.cast::<u32>()?;
    assert_eq!([words.len(), words.capacity()], [2, 5]);
    words.resize(5)?;
    assert_eq!(words.resize(6).unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}
