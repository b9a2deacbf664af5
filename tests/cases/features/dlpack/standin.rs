//! DLPack in both directions, against a producer and a consumer written from its C layout.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cuda_rt::dlpack::{DataType, Tensor};
use cuda_rt::{Device, ErrorKind, Stream};
use cuda_tests::{Case, Outcome, cases, raw_new, raw_ok};

use crate::driver::{self, Pace};

pub fn cases() -> Vec<Case> {
    cases![
        an_import_is_used_in_place_and_deleted_once_after_our_work,
        an_export_is_ordered_before_the_consumer_and_freed_after_it,
        bad_tensors_are_refused_and_deleted_once,
        unusual_dense_tensors_are_accepted,
        a_buffer_must_match_its_description,
        a_tensor_survives_a_round_trip_in_either_form,
        neither_direction_works_in_a_capture,
        a_consumer_may_ask_for_no_hand_over,
    ]
}

#[derive(Clone, Copy)]
#[repr(C)]
struct DLTensor {
    data: u64,
    device: [i32; 2],
    ndim: i32,
    dtype: DataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: DLTensor,
}

#[repr(C)]
struct Legacy {
    tensor: DLTensor,
    manager: *mut c_void,
    deleter: Deleter,
}

static DELETIONS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count_deletion(_: *mut c_void) {
    DELETIONS.fetch_add(1, SeqCst);
}

fn deletions() -> usize {
    DELETIONS.swap(0, SeqCst)
}

/// A stream, and a foreign 2 by 3 tensor of `u32` that starts 8 bytes into its allocation.
fn start() -> cuda_rt::Result<(Stream, DLTensor)> {
    let stream = Stream::new(&Device::new(0)?)?;
    let data = stream.lend([], |_, []| raw_new!(cuMemAlloc_v2(32)))?;
    let tensor = DLTensor {
        data,
        device: [2, 0],
        ndim: 2,
        dtype: DataType::U32,
        shape: [2, 3].as_ptr(),
        strides: [3, 1].as_ptr(),
        byte_offset: 8,
    };
    Ok((stream, tensor))
}

fn versioned(tensor: DLTensor) -> Versioned {
    let deleter: Deleter = Some(count_deletion);
    Versioned { version: [1, 3], manager: null_mut(), deleter, flags: 0, tensor }
}

fn import(managed: Versioned, stream: &Stream) -> cuda_rt::Result<Tensor> {
    // SAFETY: the managed tensor and its memory are never freed.
    unsafe { Tensor::from_raw(stream, Box::into_raw(Box::new(managed)).cast()) }
}

fn import_legacy(tensor: DLTensor, stream: &Stream) -> cuda_rt::Result<Tensor> {
    let managed = Legacy { tensor, manager: null_mut(), deleter: Some(count_deletion) };
    // SAFETY: the managed tensor and its memory are never freed.
    unsafe { Tensor::from_raw_legacy(stream, Box::into_raw(Box::new(managed)).cast()) }
}

/// Queues a foreign read of six words, behind nothing but the stream's own work.
fn foreign_read(stream: &Stream, from: u64) -> cuda_rt::Result<cuda_rt::DeviceBuffer<u32>> {
    let mut copy = stream.alloc(6)?;
    stream.lend([cuda_rt::Loan::write(&mut copy)], |stream, [to]| {
        raw_ok!(cuMemcpyDtoDAsync_v2(to, from, 24, stream));
    })?;
    Ok(copy)
}

#[track_caller]
fn assert_refused<T>(result: cuda_rt::Result<T>, words: &str) {
    let error = result.err().unwrap_or_else(|| panic!("accepted, but expected: {words}"));
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn an_import_is_used_in_place_and_deleted_once_after_our_work() -> Outcome {
    let (stream, theirs) = start()?;
    let (other, address) = (Stream::new(stream.device())?, theirs.data + 8);
    for legacy in [false, true] {
        driver::pace(Pace::Held);
        // The producer's write, which ours on another stream must follow.
        stream.lend([], |stream, []| raw_ok!(cuMemsetD32Async(address, 1, 6, stream)))?;
        let tensor = match legacy {
            true => import_legacy(theirs, &stream)?,
            false => import(versioned(theirs), &stream)?,
        };
        assert_eq!((tensor.shape(), tensor.data_type()), (&[2, 3][..], DataType::U32));
        let mut buffer = tensor.into_buffer::<u32>(DataType::U32)?;
        assert_eq!((buffer.as_raw(), buffer.len()), (address, 6));
        other.fill(buffer.slice_mut(2..)?, 7)?;
        drop(buffer);
        assert_eq!(deletions(), 0);

        driver::pace(Pace::Running);
        other.synchronize()?;
        assert_eq!(deletions(), 1);
        assert_eq!(stream.download(&foreign_read(&stream, address)?)?, [1, 1, 7, 7, 7, 7]);
    }
    drop((stream, other));
    assert_eq!(deletions(), 0);
    Ok(())
}

fn an_export_is_ordered_before_the_consumer_and_freed_after_it() -> Outcome {
    let device = Device::new(0)?;
    let (ours, consumer) = (Stream::new(&device)?, Stream::new(&device)?);
    for legacy in [false, true] {
        driver::pace(Pace::Held);
        let mut buffer = ours.alloc::<u32>(6)?;
        ours.fill(&mut buffer, 9)?;
        let address = buffer.as_raw();
        let tensor = Tensor::new(buffer, DataType::U32, &[3, 1, 2])?;
        let raw =
            if legacy { tensor.into_raw_legacy(&consumer) } else { tensor.into_raw(&consumer) }?;
        // SAFETY: the pointer is a live managed tensor of that form, with three dimensions.
        let (view, deleter, arrays) = unsafe {
            let (view, deleter) = if legacy {
                let managed = &*raw.cast::<Legacy>();
                (managed.tensor, managed.deleter)
            } else {
                let managed = &*raw.cast::<Versioned>();
                assert_eq!((managed.version[0], managed.flags), (1, 0));
                (managed.tensor, managed.deleter)
            };
            (view, deleter, [view.shape, view.strides].map(|array| *array.cast::<[i64; 3]>()))
        };
        assert_eq!((view.data + view.byte_offset, view.device), (address, [2, 0]));
        assert_eq!((view.ndim, view.dtype, arrays), (3, DataType::U32, [[3, 1, 2], [2, 2, 1]]));

        // The stand-in ends the process if this read races with the fill or with the free.
        let copy = foreign_read(&consumer, address)?;
        let (raw, deleter) = (raw as usize, deleter.ok_or("there is no deleter")?);
        // SAFETY: this is the one call of the deleter.
        std::thread::spawn(move || unsafe { deleter(raw as *mut c_void) }).join().unwrap();
        ours.fill(&mut ours.alloc::<u32>(6)?, 0)?;
        driver::pace(Pace::Running);
        assert_eq!(consumer.download(&copy)?, [9; 6]);
    }
    drop((device, ours, consumer));
    assert_eq!(driver::live(), driver::Live::default());
    Ok(())
}

fn bad_tensors_are_refused_and_deleted_once() -> Outcome {
    let (stream, good) = start()?;
    for (tensor, words) in [
        (DLTensor { device: [1, 0], ..good }, "on the CPU"),
        (DLTensor { device: [10, 0], ..good }, "device type is 10"),
        (DLTensor { device: [2, 1], ..good }, "on device 1"),
        (DLTensor { ndim: -1, ..good }, "-1 dimensions"),
        (DLTensor { ndim: 65, ..good }, "65 dimensions"),
        (DLTensor { shape: null(), ..good }, "shape is null"),
        (DLTensor { shape: [2, -3].as_ptr(), ..good }, "negative"),
        (DLTensor { shape: [i64::MAX, 3].as_ptr(), ..good }, "too many"),
        (DLTensor { shape: [i64::MAX / 3, 3].as_ptr(), ..good }, "overflow"),
        (DLTensor { strides: [1, 2].as_ptr(), ..good }, "contiguous"),
        (DLTensor { strides: [0, 1].as_ptr(), ..good }, "contiguous"),
        (DLTensor { strides: [-3, 1].as_ptr(), ..good }, "contiguous"),
        (DLTensor { data: 0, ..good }, "data is null"),
        (DLTensor { byte_offset: u64::MAX, ..good }, "overflow"),
        (DLTensor { dtype: DataType { code: 17, bits: 4, lanes: 1 }, ..good }, "whole number"),
        (DLTensor { dtype: DataType { lanes: 0, ..DataType::U32 }, ..good }, "whole number"),
    ] {
        assert_refused(import(versioned(tensor), &stream), words);
        assert_refused(import_legacy(tensor, &stream), words);
        assert_eq!(deletions(), 2, "{words}");
    }
    assert_refused(import(Versioned { version: [2, 0], ..versioned(good) }, &stream), "DLPack 2.0");
    assert_refused(import(Versioned { flags: 1, ..versioned(good) }, &stream), "read-only");
    // SAFETY: null is allowed.
    assert_refused(unsafe { Tensor::from_raw(&stream, null_mut()) }, "null");
    assert_eq!(deletions(), 2);

    let tensor = |tensor| import(versioned(tensor), &stream);
    assert_refused(
        tensor(good)?.into_buffer::<f32>(DataType::F32).map_err(Into::into),
        "holds uint32, not float32",
    );
    assert_refused(
        tensor(good)?.into_buffer::<u64>(DataType::U32).map_err(Into::into),
        "`u64` has 8 bytes",
    );
    let odd = tensor(DLTensor { byte_offset: 2, ..good })?;
    assert_refused(odd.into_buffer::<u32>(DataType::U32).map_err(Into::into), "not aligned");
    stream.synchronize()?;
    assert_eq!(deletions(), 3);
    Ok(())
}

fn unusual_dense_tensors_are_accepted() -> Outcome {
    let (stream, good) = start()?;
    for (tensor, len) in [
        (DLTensor { strides: null(), ..good }, 6),
        (DLTensor { ndim: 0, shape: null(), strides: null(), ..good }, 1),
        (DLTensor { shape: [1, 3].as_ptr(), strides: [99, 1].as_ptr(), ..good }, 3),
        (DLTensor { data: 0, shape: [4, 0].as_ptr(), ..good }, 0),
    ] {
        let tensor = import(Versioned { deleter: None, flags: 2, ..versioned(tensor) }, &stream)?;
        let mut buffer = tensor.into_buffer::<u32>(DataType::U32)?;
        stream.fill(&mut buffer, 5)?;
        assert_eq!(stream.download(&buffer)?, vec![5; len]);
    }
    Ok(())
}

fn a_buffer_must_match_its_description() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    for (len, data_type, shape, words) in [
        (6, DataType::F32, &[2, 2][..], "has 4 elements, and the buffer 6"),
        (6, DataType::F16, &[6], "not one element of float16"),
        (0, DataType::F32, &[usize::MAX, 0], "too many"),
        (1, DataType::F32, &[1; 65], "limit of 64"),
    ] {
        assert_refused(
            Tensor::new(stream.alloc::<f32>(len)?, data_type, shape).map_err(Into::into),
            words,
        );
    }
    Ok(())
}

fn a_tensor_survives_a_round_trip_in_either_form() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    let pairs = DataType { lanes: 2, ..DataType::BF16 };
    for (data, shape) in
        [(&[[1_u16, 2], [3, 4]][..], &[1, 2][..]), (&[[5, 6]], &[]), (&[], &[0, 3])]
    {
        let tensor = Tensor::new(stream.upload(data)?, pairs, shape)?;
        // SAFETY: each managed tensor is new, and ready on the stream.
        let tensor = unsafe {
            let tensor = Tensor::from_raw(&stream, tensor.into_raw(&stream)?)?;
            Tensor::from_raw_legacy(&stream, tensor.into_raw_legacy(&stream)?)?
        };
        assert_eq!(tensor.shape(), shape);
        assert_eq!(stream.download(&tensor.into_buffer::<[u16; 2]>(pairs)?)?, data);
    }
    stream.synchronize()?;
    drop(stream);
    assert_eq!(driver::live(), driver::Live::default());
    Ok(())
}

fn neither_direction_works_in_a_capture() -> Outcome {
    let (stream, theirs) = start()?;
    let ours = Tensor::new(stream.zeros::<u8>(1)?, DataType::BOOL, &[])?;
    let (_graph, kinds) = stream.capture(|stream| {
        let errors =
            [ours.into_raw(stream).err().map(Into::into), import(versioned(theirs), stream).err()];
        Ok(errors.map(|error| error.map(|error| error.kind())))
    })?;
    assert_eq!(kinds, [Some(ErrorKind::Capture); 2]);
    stream.synchronize()?;
    assert_eq!(deletions(), 1);
    Ok(())
}

fn a_consumer_may_ask_for_no_hand_over() -> Outcome {
    let stream = Stream::new(&Device::new(0)?)?;
    // SAFETY: none of these numbers is taken for a handle.
    let (consumer, bad, as_handle) = unsafe {
        let consumer = |number| cuda_rt::dlpack::consumer_stream(stream.device(), Some(number));
        (consumer(-1)?, consumer(-2), Stream::from_raw(stream.device(), usize::MAX as _, ()))
    };
    crate::rig::failure(ErrorKind::InvalidInput, bad);
    crate::rig::assert_mentions(
        &crate::rig::failure(ErrorKind::InvalidInput, as_handle),
        &["consumer_stream"],
    );
    let exported =
        Tensor::new(stream.upload(&[7u32])?, DataType::U32, &[1])?.into_raw(&consumer)?;
    stream.synchronize()?;
    // SAFETY: the host has waited for the tensor, which is given up here.
    let buffer =
        unsafe { Tensor::from_raw(&stream, exported) }?.into_buffer::<u32>(DataType::U32)?;
    assert_eq!(stream.download(&buffer)?, [7]);
    Ok(())
}
