//! Making arrays, copying parts of them, and writing them through surfaces.

use cuda_rt::ErrorKind::{InvalidInput, OutOfMemory};
use cuda_rt::texture::{Array, Part, Shape, Surface};
use cuda_rt::{Device, DeviceAttribute, Stream};
use cuda_tests::{Case, Outcome, cases};

use super::{Rig, SHAPES, doubled_up, ramp};
use crate::support::{assert_same, random, refused};

pub fn cases() -> Vec<Case> {
    cases![
        every_shape_is_read_and_written_through_a_surface,
        every_level_of_every_shape_keeps_its_own_texels,
        random_boxes_match_a_model,
        bad_shapes_and_parts_are_refused,
        an_array_that_is_too_large_runs_out_of_memory.alone(),
    ]
}

fn every_shape_is_read_and_written_through_a_surface() -> Outcome {
    let rig = Rig::new()?;
    for shape in SHAPES {
        let mut array = rig.stream.upload_array(shape, &ramp(shape, 7))?;
        rig.double_up(&rig.new_stream()?, &mut Surface::new(&mut array)?, shape)?;
        assert_same(&rig.stream.download_array(&array)?, &doubled_up(&ramp(shape, 7)), shape);
    }
    Ok(())
}

fn every_level_of_every_shape_keeps_its_own_texels() -> Outcome {
    let rig = Rig::new()?;
    for shape in SHAPES {
        let mipmap = Array::<f32>::mipmapped(&rig.device, shape, shape.max_levels())?;
        for at in 0..mipmap.levels() {
            let mut level = mipmap.level(at)?;
            let (shape, texels) = (level.shape(), rig.stream.upload(&ramp(level.shape(), at))?);
            rig.stream.copy_to_array(&mut level, &texels, Part::ALL)?;
            rig.double_up(&rig.stream, &mut Surface::new(&mut level)?, shape)?;
        }
        for at in 0..mipmap.levels() {
            let level = mipmap.level(at)?;
            assert_same(
                &rig.stream.download_array(&level)?,
                &doubled_up(&ramp(level.shape(), at)),
                &level,
            );
        }
        assert_eq!(mipmap.level(mipmap.levels() - 1)?.shape().extent()[..2], [1, 1]);
    }
    Ok(())
}

fn random_boxes_match_a_model() -> Outcome {
    let device = Device::new(0)?;
    let (streams, mut rng) =
        ([Stream::new(&device)?, Stream::new(&device)?], fastrand::Rng::with_seed(1));
    for shape in SHAPES {
        let whole @ [width, height, depth] = shape.extent();
        let mut model = random(width * height * depth, 0);
        let mut array = streams[0].upload_array(shape, &model)?;
        for seed in 1..40 {
            let origin = whole.map(|size| rng.usize(..size));
            let extent = [0, 1, 2].map(|axis| rng.usize(1..=whole[axis] - origin[axis]));
            let (stride, skipped) = (extent[0] + rng.usize(..3), rng.usize(..3));
            let (part, stream) =
                (Part::new(origin, extent).row_stride(stride), &streams[rng.usize(..2)]);
            let mut host = random(skipped + stride * extent[1] * extent[2], seed);
            let (mut buffer, is_write) = (stream.upload(&host)?, rng.bool());
            for (row, in_buffer) in host[skipped..].chunks_mut(stride).enumerate() {
                let (y, z) = (origin[1] + row % extent[1], origin[2] + row / extent[1]);
                let in_array = &mut model[(z * height + y) * width + origin[0]..][..extent[0]];
                match is_write {
                    true => in_array.copy_from_slice(&in_buffer[..extent[0]]),
                    false => in_buffer[..extent[0]].copy_from_slice(in_array),
                }
            }
            if is_write {
                stream.copy_to_array(&mut array, buffer.slice(skipped..)?, part)?;
            } else {
                stream.copy_from_array(buffer.slice_mut(skipped..)?, &array, part)?;
                assert_same(&stream.download(&buffer)?, &host, (shape, part));
            }
        }
        assert_same(&streams[0].download_array(&array)?, &model, shape);
    }
    Ok(())
}

fn bad_shapes_and_parts_are_refused() -> Outcome {
    let device = Device::new(0)?;
    let (stream, shape) = (Stream::new(&device)?, Shape::D2 { width: 4, height: 4 });
    let widest =
        device.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH)? as usize;
    let new = |shape| Array::<u8>::new(&device, shape);
    assert_eq!(new(Shape::D2 { width: widest, height: 1 })?.shape().extent(), [widest, 1, 1]);
    refused(new(Shape::D2 { width: widest + 1, height: 1 }), InvalidInput, &[&widest.to_string()]);
    refused(new(Shape::D3 { width: 1, height: 0, depth: 1 }), InvalidInput, &["empty"]);
    refused(new(Shape::LayeredCubemap { width: 1, layers: usize::MAX }), InvalidInput, &["allows"]);
    refused(Array::<[[u8; 4]; 2]>::new(&device, shape), InvalidInput, &["8 bytes"]);
    for levels in [0, 4] {
        refused(Array::<u8>::mipmapped(&device, shape, levels), InvalidInput, &["1 to 3 levels"]);
    }
    refused(stream.upload_array(shape, &[0u8; 15]), InvalidInput, &["16 texels"]);

    let (mut array, buffer) = (stream.upload_array(shape, &[1u8; 16])?, stream.zeros::<u8>(15)?);
    refused(array.level(1), InvalidInput, &["no level 1"]);
    for (part, words) in [
        (Part::ALL, "16 texels"),
        (Part::ALL.row_stride(4), "do not fit"),
        (Part::ALL.row_stride(3), "exceeds"),
        (Part::ALL.row_stride(usize::MAX), "do not fit"),
        (Part::new([1, 0, 0], [4, 1, 1]), "not within"),
        (Part::new([0, 0, usize::MAX], [1, 1, 1]), "not within"),
    ] {
        refused(stream.copy_to_array(&mut array, &buffer, part), InvalidInput, &[words]);
    }
    stream.copy_to_array(&mut array, buffer.slice(..0)?, Part::new([4, 0, 0], [0, 4, 1]))?;
    assert_eq!(stream.download_array(&array)?, [1; 16]);
    Ok(())
}

fn an_array_that_is_too_large_runs_out_of_memory() -> Outcome {
    let device = Device::new(0)?;
    let terabyte = Shape::D3 { width: 4096, height: 4096, depth: 4096 };
    refused(Array::<[f32; 4]>::new(&device, terabyte), OutOfMemory, &[&(1u64 << 40).to_string()]);
    let stream = Stream::new(&device)?;
    assert_eq!(stream.download_array(&stream.upload_array(Shape::D1 { width: 1 }, &[3u8])?)?, [3]);
    Ok(())
}
