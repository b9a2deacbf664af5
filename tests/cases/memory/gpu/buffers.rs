//! Buffers, views, fills and copies on the device.

use std::ops::Bound;

use bytemuck::Pod;
use cuda_rt::ErrorKind::{InvalidInput, OutOfMemory};
use cuda_rt::{Device, ManagedBuffer, PinnedBuffer, Rows, Stream};
use cuda_tests::{Case, Outcome, cases};

use crate::support::{Gpu, SLOW, assert_same, random, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        views_reach_only_their_own_elements,
        casts_keep_the_bytes_or_are_refused,
        fills_are_exact_for_every_width_and_offset,
        zeros_are_zero_in_reused_memory,
        rectangles_are_copied_and_nothing_else,
        offsets_past_four_gibibytes_are_exact,
        empty_buffers_work_everywhere,
        sizes_that_overflow_or_differ_are_refused,
        managed_memory_is_mapped_after_its_work,
    ]
}

fn open() -> cuda_rt::Result<Stream> {
    Stream::new(&Device::new(0)?)
}

fn views_reach_only_their_own_elements() -> Outcome {
    let gpu = Gpu::new()?;
    let stream = &gpu.stream;
    let mut buffer = stream.upload(&[0u32, 1, 2, 3, 4, 5, 6, 7])?;
    assert_eq!(stream.download(buffer.slice(2..)?.slice(1..=2)?)?, [3, 4]);
    assert_eq!(buffer.slice(3..)?.as_raw(), buffer.as_raw() + 12);

    let (front, mut back) = buffer.slice_mut(1..7)?.split_at(2)?;
    stream.copy(back.view_mut().slice(..2)?, &front)?;
    gpu.stir(stream, back.view_mut().slice(2..3)?, 9)?;
    stream.upload_into(back.slice(3..)?, &[60])?;
    stream.fill(front, 8)?;
    assert_eq!(stream.download(&buffer)?, [0, 8, 8, 1, 2, stirred(5, 9), 60, 7]);
    Ok(())
}

fn casts_keep_the_bytes_or_are_refused() -> Outcome {
    let (stream, host) = (open()?, random(24, 1));
    let mut bytes = stream.upload(&host)?;
    let words = stream.download(bytes.slice(4..20)?.cast::<u32>()?)?;
    assert_eq!(bytemuck::cast_slice::<_, u8>(&words), &host[4..20]);
    refused(bytes.slice(1..5)?.cast::<u32>(), InvalidInput, &["aligned to 4"]);
    refused(bytes.slice(..6)?.cast::<u32>(), InvalidInput, &["6 bytes", "4-byte"]);
    refused(bytes.view().cast::<()>(), InvalidInput, &[]);

    stream.fill(bytes.view_mut().cast::<f32>()?, 1.5)?;
    let bytes = bytes.cast::<[u8; 5]>().expect_err("24 bytes are no array of five");
    let bytes = bytes.into_value().expect("a refused cast gives the buffer back");
    let words = bytes.cast::<u32>().expect("24 bytes are six words");
    assert_eq!(stream.download(&words)?, [1.5f32.to_bits(); 6]);
    Ok(())
}

/// Fills many stretches of one buffer of random bytes, with gaps between them.
fn check_fills<const WIDTH: usize>(stream: &Stream) -> Outcome
where
    [u8; WIDTH]: Pod,
{
    let mut model = random(6 << 20, WIDTH as u64);
    let mut buffer = stream.upload(&model)?;
    let seed = (16 << 10) / WIDTH;
    let mut end = 0usize;
    // Patterns that repeat after 1, 2 and 4 bytes have a driver call of their own.
    for period in [1, 2, 4, 251] {
        let value: [u8; WIDTH] = std::array::from_fn(|at| (at % period + 1) as u8);
        for misalignment in 0..4 {
            for count in [1, 3, seed - 1, seed, seed + 1, seed * 2, seed * 5 + 1] {
                let start = (end + 1).next_multiple_of(16) + misalignment;
                end = start + count * WIDTH;
                stream.fill(buffer.slice_mut(start..end)?.cast()?, value)?;
                model[start..end].copy_from_slice(&value.repeat(count));
            }
        }
    }
    assert_same(&stream.download(&buffer)?, &model, WIDTH);
    Ok(())
}

fn fills_are_exact_for_every_width_and_offset() -> Outcome {
    let stream = open()?;
    let widths = [
        check_fills::<1>,
        check_fills::<2>,
        check_fills::<3>,
        check_fills::<4>,
        check_fills::<6>,
        check_fills::<8>,
        check_fills::<12>,
        check_fills::<16>,
        check_fills::<4096>,
    ];
    widths.iter().try_for_each(|check| check(&stream))?;

    // One element that is larger than a piece of staging memory.
    let value: [[u64; 4096]; 5] = bytemuck::pod_read_unaligned(&random(5 << 15, 2));
    let mut buffer = stream.alloc(3)?;
    stream.fill(&mut buffer, value)?;
    assert!(stream.download(&buffer)?.iter().all(|element| *element == value));
    Ok(())
}

fn zeros_are_zero_in_reused_memory() -> Outcome {
    let (stream, dirt) = (open()?, vec![0xffu8; 100_001]);
    let used = stream.upload(&dirt)?.as_raw();
    let zeros = stream.zeros::<u8>(dirt.len())?;
    assert_eq!(zeros.as_raw(), used, "the pool should reuse the memory");
    assert_same(&stream.download(&zeros)?, &vec![0; dirt.len()], "device memory");

    let pinned = PinnedBuffer::from_slice(stream.device(), &dirt)?;
    assert_same(&pinned, &dirt, "the pinned copy");
    let used = pinned.as_ptr();
    drop(pinned);
    let zeros = PinnedBuffer::<u8>::zeros(stream.device(), dirt.len())?;
    assert_eq!(zeros.as_ptr(), used, "the pinned pages should be reused");
    assert_same(&zeros, &vec![0; dirt.len()], "pinned memory");
    Ok(())
}

fn rectangles_are_copied_and_nothing_else() -> Outcome {
    let stream = open()?;
    let pixels =
        |len: usize, seed| bytemuck::cast_slice::<_, [u8; 3]>(&random(len * 3, seed)).to_vec();
    for (count, width, to_stride, from_stride) in
        [(7, 5, 9, 11), (3, 512, 512, 1024), (70_000, 1, 2, 3), (2, 70_000, 70_001, 70_003)]
    {
        // Each buffer ends with its last row, short of a whole stride.
        let source = pixels(2 + (count - 1) * from_stride + width, 1);
        let mut model = pixels(1 + (count - 1) * to_stride + width, 2);
        let (mut to, from) = (stream.upload(&model)?, stream.upload(&source)?);
        let rows = Rows { count, width, to_stride, from_stride };
        stream.copy_2d(to.slice_mut(1..)?, from.slice(2..)?, rows)?;
        for (to, from) in model[1..].chunks_mut(to_stride).zip(source[2..].chunks(from_stride)) {
            to[..width].copy_from_slice(&from[..width]);
        }
        assert_same(&stream.download(&to)?, &model, rows);
        let late = stream.copy_2d(to.slice_mut(2..)?, &from, rows);
        refused(late, InvalidInput, &["destination"]);
        refused(stream.copy_2d(&mut to, from.slice(3..)?, rows), InvalidInput, &["source"]);
    }

    let (mut to, from) = (stream.zeros::<u32>(4)?, stream.upload(&[1, 2, 3, 4])?);
    let lone = Rows { count: 1, width: 3, to_stride: usize::MAX, from_stride: usize::MAX };
    stream.copy_2d(&mut to, &from, lone)?;
    assert_eq!(stream.download(&to)?, [1, 2, 3, 0]);
    refused(stream.copy_2d(&mut to, &from, Rows { count: 2, ..lone }), InvalidInput, &["fit"]);
    let overlapping = Rows { count: 2, width: 2, to_stride: 1, from_stride: 2 };
    refused(stream.copy_2d(&mut to, &from, overlapping), InvalidInput, &["width 2"]);
    Ok(())
}

fn offsets_past_four_gibibytes_are_exact() -> Outcome {
    const EDGE: usize = 1 << 32;
    let stream = open()?;
    let mut buffer = stream.zeros::<u8>(EDGE + 8)?;
    stream.fill(buffer.slice_mut(1..EDGE + 2)?, 7)?;
    stream.upload_into(buffer.slice_mut(EDGE + 3..EDGE + 5)?, &[8, 9])?;
    assert_eq!(stream.download(buffer.slice(..5)?)?, [0, 7, 7, 7, 7]);
    assert_eq!(stream.download(buffer.slice(EDGE - 1..EDGE + 6)?)?, [7, 7, 7, 0, 8, 9, 0]);

    // A column whose stride is more than the driver's greatest pitch.
    let mut column = stream.alloc(2)?;
    let rows = Rows { count: 2, width: 1, to_stride: 1, from_stride: EDGE + 2 };
    stream.copy_2d(&mut column, buffer.slice(1..)?, rows)?;
    assert_eq!(stream.download(&column)?, [7, 8]);
    Ok(())
}

fn empty_buffers_work_everywhere() -> Outcome {
    let gpu = Gpu::new()?;
    let stream = &gpu.stream;
    let (mut empty, other) = (stream.zeros::<u32>(0)?, stream.upload::<u32>(&[])?);
    stream.fill(&mut empty, 1)?;
    stream.copy(&mut empty, &other)?;
    stream.copy_2d(
        &mut empty,
        &other,
        Rows { count: 0, width: 9, to_stride: 9, from_stride: 9 },
    )?;
    gpu.stir(stream, empty.slice_mut(0..0)?, 1)?;
    stream.hand_over(&empty)?;
    let pinned = stream.upload_async(&mut empty, PinnedBuffer::zeros(&gpu.device, 0)?)?.wait()?;
    assert!(stream.download_async(pinned, &empty)?.wait()?.is_empty());
    assert!(empty.is_empty() && stream.download(&empty)?.is_empty());
    assert!(ManagedBuffer::<u64>::zeros(&gpu.device, 0)?.map()?.is_empty());

    let mut one = stream.upload(&[5u32])?;
    stream.fill(one.slice_mut(1..)?, 6)?;
    assert_eq!(stream.download(&one)?, [5]);

    let mut units = stream.upload(&[(); 3])?;
    stream.fill(&mut units, ())?;
    assert_eq!(stream.download(&units)?.len(), 3);
    Ok(())
}

fn sizes_that_overflow_or_differ_are_refused() -> Outcome {
    let stream = open()?;
    let device = stream.device();
    // Times eight, this wraps round to 8.
    let wraps = usize::MAX / 8 + 2;
    let (mut three, four) = (stream.upload(&[1u64, 2, 3])?, stream.zeros::<u64>(4)?);
    let errors = [
        refused(stream.alloc::<u64>(wraps), InvalidInput, &["overflow"]),
        refused(stream.zeros::<u8>(usize::MAX), InvalidInput, &["overflow"]),
        refused(PinnedBuffer::<u64>::zeros(device, wraps), InvalidInput, &["overflow"]),
        refused(ManagedBuffer::<u64>::zeros(device, wraps), InvalidInput, &["overflow"]),
        refused(PinnedBuffer::<u8>::zeros(device, 1 << 60), OutOfMemory, &["host memory"]),
        refused(three.slice(..4), InvalidInput, &["0..4", "3 elements"]),
        refused(three.slice(..=usize::MAX), InvalidInput, &[]),
        refused(three.slice(wraps..), InvalidInput, &[]),
        refused(three.slice((Bound::Excluded(usize::MAX), Bound::Unbounded)), InvalidInput, &[]),
        refused(three.view_mut().split_at(4), InvalidInput, &[]),
        refused(stream.copy(&mut three, &four), InvalidInput, &["has 3", "source 4"]),
        refused(stream.upload_into(&mut three, &[0; 2]), InvalidInput, &["has 3", "source 2"]),
        refused(stream.download_into(&mut [0; 4], &three), InvalidInput, &["has 4", "source 3"]),
    ];
    assert!(errors.iter().all(|error| error.code().is_none()), "{errors:?}");
    assert_eq!(stream.download(&three)?, [1, 2, 3]);
    Ok(())
}

fn managed_memory_is_mapped_after_its_work() -> Outcome {
    let gpu = Gpu::new()?;
    let mut managed = ManagedBuffer::<u32>::zeros(&gpu.device, 1000)?;
    assert_eq!(*managed.map()?, [0; 1000]);
    managed.map()?.fill(3);
    gpu.spin(&gpu.stream, SLOW)?;
    gpu.stir(&gpu.stream, managed.view_mut(), 1)?;
    assert_eq!(*managed.map()?, [stirred(3, 1); 1000]);

    // The host's write must also follow a reader, and so must the free.
    let (reader, mut seen) = (gpu.new_stream()?, gpu.stream.alloc(2000)?);
    for half in [0..1000, 1000..2000] {
        managed.map()?.fill(half.end as u32);
        gpu.spin(&reader, SLOW)?;
        reader.copy(seen.slice_mut(half)?, &managed)?;
    }
    drop(managed);
    assert_eq!(reader.download(&seen)?, [[1000; 1000], [2000; 1000]].concat());
    Ok(())
}
