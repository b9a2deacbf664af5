//! What a kernel reads from each kind of texture, with each setting.

use cuda_rt::texture::{
    Addressing, Array, Channel, Filter, Part, Sampler, Shape, Surface, Texel, Texture,
};
use cuda_rt::{ErrorKind::InvalidInput, LaunchConfig, ManagedBuffer, Result};
use cuda_tests::{Case, Outcome, cases};

use super::{CUBEMAP, D1, D2, FETCH, Float4, GATHER, GRADIENT, LEVEL, Rig, SHAPES, centres, ramp};
use crate::support::{assert_same, refused};

pub fn cases() -> Vec<Case> {
    cases![
        every_shape_gives_each_texel_at_its_centre,
        addressing_and_filters_match_the_cpu,
        every_channel_type_is_read_as_asked,
        a_mipmap_is_built_level_by_level_and_blended,
        a_seamless_cubemap_blends_across_faces,
        buffers_are_sampled_in_place,
        every_allocation_is_aligned_for_a_texture,
        what_the_driver_would_ignore_or_overrun_is_refused,
    ]
}

#[track_caller]
fn assert_near(got: &[f32], expected: &[f32], tolerance: f32) {
    let is_near =
        got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() <= tolerance);
    assert!(is_near && got.len() == expected.len(), "{got:?} should be {expected:?}");
}

fn along_x(places: &[f32]) -> Vec<Float4> {
    places.iter().map(|&x| [x, 0.5, 0.0, 0.0]).collect()
}

fn every_shape_gives_each_texel_at_its_centre() -> Outcome {
    let rig = Rig::new()?;
    for (way, shape) in (0..).zip(SHAPES) {
        let texels = ramp(shape, 1);
        let texture = Texture::new(&rig.stream.upload_array(shape, &texels)?, Sampler::new())?;
        assert_same(&rig.values(&texture, way, &centres(shape))?, &texels, shape);
    }
    Ok(())
}

fn addressing_and_filters_match_the_cpu() -> Outcome {
    use Addressing::*;
    const BORDER: f32 = -64.0;
    let rig = Rig::new()?;
    let texels = Vec::from_iter((0..16).map(|at| (at * at) as f32));
    let array = rig.stream.upload_array(Shape::D2 { width: 4, height: 4 }, &texels)?;
    let index = |mode, at: i32| match mode {
        Clamp => Some(at.clamp(0, 3)),
        Wrap => Some(at.rem_euclid(4)),
        Mirror => Some(at.rem_euclid(8).min(7 - at.rem_euclid(8))),
        _ => (0..4).contains(&at).then_some(at),
    };
    // In texels. No place lies between two, and each weight is a whole number of 256ths.
    let steps = || (-9..18).map(|step| step as f32 * 0.5 + 0.25);
    let places = Vec::from_iter(steps().flat_map(|y| steps().map(move |x| [x, y])));
    for modes @ [along, down] in [[Clamp, Wrap], [Wrap, Mirror], [Mirror, Border], [Border, Clamp]]
    {
        let texel = |x: f32, y: f32| {
            let at = index(along, x.floor() as i32).zip(index(down, y.floor() as i32));
            at.map_or(BORDER, |(x, y)| texels[(y * 4 + x) as usize])
        };
        let blend = |at: f32, of: &dyn Fn(f32) -> f32| {
            let weight = (at - 0.5).rem_euclid(1.0);
            of(at - 0.5) * (1.0 - weight) + of(at + 0.5) * weight
        };
        for filter in [Filter::Point, Filter::Linear] {
            let expected = Vec::from_iter(places.iter().map(|&[x, y]| match filter {
                Filter::Point => texel(x, y),
                _ => blend(y, &|y| blend(x, &|x| texel(x, y))),
            }));
            let sampler =
                Sampler::new().normalized_coordinates().filter(filter).border([BORDER; 4]);
            let texture = Texture::new(&array, sampler.addressing_by_axis([along, down, Clamp]))?;
            let scaled = Vec::from_iter(places.iter().map(|[x, y]| [x / 4.0, y / 4.0, 0.0, 0.0]));
            assert_same(&rig.values(&texture, D2, &scaled)?, &expected, (modes, filter));
        }
    }
    let gathered =
        rig.channels(&Texture::new(&array, Sampler::new())?, GATHER, &[[2.0, 1.0, 0.0, 0.0]])?;
    assert_eq!(gathered, [[5, 6, 2, 1].map(|at| texels[at])]);
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Half(u16);

// SAFETY: it is a `u16`.
unsafe impl bytemuck::Zeroable for Half {}
// SAFETY: it is a `u16`.
unsafe impl bytemuck::Pod for Half {}

impl Texel for Half {
    const CHANNEL: Channel = Channel::F16;
}

fn every_channel_type_is_read_as_asked() -> Outcome {
    fn read<T: Texel>(rig: &Rig, texel: T, sampler: Sampler, x: f32) -> Result<Float4> {
        let array = rig.stream.upload_array(Shape::D1 { width: 1 }, &[texel])?;
        Ok(rig.channels(&Texture::new(&array, sampler)?, D1, &along_x(&[x]))?[0])
    }
    let (rig, plain) = (Rig::new()?, Sampler::new());
    let integers = |bits: Float4| bits.map(|channel| channel.to_bits().cast_signed());
    assert_eq!(integers(read(&rig, [1u8, 2, 3, 255], plain, 0.5)?), [1, 2, 3, 255]);
    assert_eq!(integers(read(&rig, [-1i8, 2], plain, 0.5)?)[..2], [-1, 2]);
    assert_eq!(integers(read(&rig, [65535u16, 2], plain, 0.5)?)[..2], [65535, 2]);
    assert_eq!(integers(read(&rig, -300i16, plain, 0.5)?)[0], -300);
    assert_eq!(integers(read(&rig, [1u32 << 30; 4], plain, 0.5)?), [1 << 30; 4]);
    assert_eq!(integers(read(&rig, i32::MIN, plain, 0.5)?)[0], i32::MIN);
    assert_eq!(read(&rig, [0.5f32, -2.0], plain, 0.5)?[..2], [0.5, -2.0]);
    assert_eq!(read(&rig, [Half(0x3c00), Half(0xc100)], plain, 0.5)?[..2], [1.0, -2.5]);
    assert_eq!(read(&rig, cuda_rt::half::f16::from_f32(0.75), plain, 0.5)?[0], 0.75);

    let normalized = plain.normalized_values();
    assert_near(&read(&rig, [0u8, 51, 102, 255], normalized, 0.5)?, &[0.0, 0.2, 0.4, 1.0], 1e-6);
    assert_near(&read(&rig, [-32767i16, 32767], normalized, 0.5)?[..2], &[-1.0, 1.0], 1e-6);
    assert_near(
        &read(&rig, [0u8, 128, 255, 51], plain.srgb(), 0.5)?,
        &[0.0, 0.2159, 1.0, 0.2],
        2e-3,
    );

    let bordered = plain.addressing(Addressing::Border);
    assert_eq!(
        integers(read(&rig, [0u8; 4], bordered.border([1.0, 2.0, 3.0, 200.0]), 9.0)?),
        [1, 2, 3, 200]
    );
    assert_eq!(integers(read(&rig, 0i32, bordered.border([-7.0; 4]), 9.0)?)[0], -7);
    let grey = bordered.normalized_values().border([0.2; 4]);
    assert_near(&read(&rig, [0u8; 4], grey, 9.0)?, &[0.2; 4], 2e-3);
    Ok(())
}

fn a_mipmap_is_built_level_by_level_and_blended() -> Outcome {
    let rig = Rig::new()?;
    let (shape, streams) =
        (Shape::D2 { width: 8, height: 8 }, [rig.new_stream()?, rig.new_stream()?]);
    let shrink = rig.kernels.typed_kernel::<fn(Surface, Texture)>("shrink")?;
    let mut mipmap = Array::<f32>::mipmapped(&rig.device, shape, shape.max_levels())?;
    rig.stream.copy_to_array(&mut mipmap, &rig.stream.upload(&ramp(shape, 0))?, Part::ALL)?;
    let sampler = Sampler::new().normalized_coordinates();
    for level in 1..mipmap.levels() {
        let from = Texture::new(&mipmap.level(level - 1)?, sampler.filter(Filter::Linear))?;
        let (mut to, width) = (Surface::new(&mut mipmap.level(level)?)?, 8 >> level);
        // SAFETY: there is a block for each texel of the level.
        unsafe {
            shrink.launch(
                &streams[level % 2],
                LaunchConfig::new((width, width), 1),
                (&mut to, &from),
            )
        }?;
    }
    // The first texel of each level is the mean of those under it.
    let corner = |level| [0.01, 0.01, level, 0.0];
    let nearest = Texture::new(&mipmap, sampler)?;
    assert_eq!(
        rig.values(&nearest, LEVEL, &[0.0, 1.0, 2.0, 3.0, 9.0].map(corner))?,
        [0.0, 4.5, 13.5, 31.5, 31.5]
    );
    let blended = Texture::new(&mipmap, sampler.level_filter(Filter::Linear))?;
    assert_eq!(rig.values(&blended, LEVEL, &[0.5, 1.25].map(corner))?, [2.25, 6.75]);
    let by_gradient = |sampler, x, y| {
        rig.values(&Texture::new(&mipmap, sampler)?, GRADIENT, &[[0.01, 0.01, x, y]])
    };
    assert_eq!(by_gradient(sampler, 0.25, 0.25)?, [4.5]);
    assert_eq!(by_gradient(sampler.level_bias(1.0), 0.25, 0.25)?, [13.5]);
    // A long, thin footprint takes a coarse level, unless several samples of a fine one are allowed.
    let smooth = sampler.filter(Filter::Linear);
    assert_eq!(by_gradient(smooth, 0.5, 0.125)?, [13.5]);
    assert!(by_gradient(smooth.anisotropy(4), 0.5, 0.125)?[0] < 4.5);
    assert_eq!(rig.stream.download_array(&mipmap.level(3)?)?, [31.5]);
    Ok(())
}

fn a_seamless_cubemap_blends_across_faces() -> Outcome {
    let rig = Rig::new()?;
    let faces = Vec::from_iter((0..24).map(|at| (at / 4) as f32));
    let cubemap = rig.stream.upload_array(Shape::Cubemap { width: 2 }, &faces)?;
    // On the face +x, at its edge with +z.
    let (linear, edge) = (Sampler::new().filter(Filter::Linear), [[1.0, 0.0, 0.999, 0.0]]);
    assert_eq!(rig.values(&Texture::new(&cubemap, linear)?, CUBEMAP, &edge)?, [0.0]);
    assert_near(
        &rig.values(&Texture::new(&cubemap, linear.seamless())?, CUBEMAP, &edge)?,
        &[2.0],
        0.05,
    );
    Ok(())
}

fn buffers_are_sampled_in_place() -> Outcome {
    let rig = Rig::new()?;
    let (shape, stream) = (Shape::D2 { width: 37, height: 11 }, &rig.stream);
    let stride = Texture::row_stride::<f32>(&rig.device, 37)?;
    let padded = ramp(Shape::D2 { width: stride, height: 11 }, 1);
    let mut buffer = stream.upload(&padded[..stride * 10 + 37])?;
    let rows = Texture::pitched(&buffer, [37, 11], stride, Sampler::new())?;
    let expected = Vec::from_iter(padded.chunks(stride).flat_map(|row| &row[..37]).copied());
    assert_same(&rig.values(&rows, D2, &centres(shape))?, &expected, "rows");

    let part = Texture::linear(buffer.slice(128..200)?, Sampler::new())?;
    let places = along_x(&[0.0, 71.0, 72.0, -1.0]);
    assert_eq!(rig.values(&part, FETCH, &places)?, [129.0, 200.0, 0.0, 0.0]);
    rig.new_stream()?.fill(&mut buffer, 5.0)?;
    drop(buffer);
    assert_eq!(rig.values(&part, FETCH, &places)?, [5.0, 5.0, 0.0, 0.0]);

    let mut managed = ManagedBuffer::<u8>::zeros(&rig.device, 4)?;
    let bytes = Texture::linear(&managed, Sampler::new().normalized_values())?;
    let mut mapping = managed.map()?;
    mapping[0] = 255;
    refused(rig.values(&bytes, FETCH, &places), cuda_rt::ErrorKind::InUse, &["mapped"]);
    drop(mapping);
    assert_eq!(rig.values(&bytes, FETCH, &places)?, [1.0, 0.0, 0.0, 0.0]);
    Ok(())
}

fn every_allocation_is_aligned_for_a_texture() -> Outcome {
    let rig = Rig::new()?;
    let make = |stream: &cuda_rt::Stream| -> Result<Vec<_>> {
        (1..200)
            .map(|len| Texture::linear(&stream.upload(&vec![len as f32; len])?, Sampler::new()))
            .collect()
    };
    let (eager, (graph, captured)) = (make(&rig.stream)?, rig.stream.capture(make)?);
    rig.stream.replay(&graph)?;
    for (len, texture) in (1..).zip(&eager).chain((1..).zip(&captured)) {
        assert_eq!(rig.values(texture, FETCH, &along_x(&[len as f32 - 1.0]))?, [len as f32]);
    }
    Ok(())
}

fn what_the_driver_would_ignore_or_overrun_is_refused() -> Outcome {
    let rig = Rig::new()?;
    let (plain, shape) = (Sampler::new(), SHAPES[1]);
    let (floats, bytes) =
        (Array::<f32>::new(&rig.device, shape)?, Array::<u8>::new(&rig.device, shape)?);
    let (buffer, mipmap) =
        (rig.stream.zeros::<f32>(1024)?, Array::<f32>::mipmapped(&rig.device, shape, 2)?);
    for (texture, words) in [
        (Texture::new(&floats, plain.addressing(Addressing::Wrap)), "normalized_coordinates"),
        (Texture::new(&mipmap, plain), "normalized_coordinates"),
        (Texture::new(&bytes, plain.filter(Filter::Linear)), "normalized_values"),
        (Texture::new(&floats, plain.normalized_values()), "F32"),
        (Texture::new(&floats, plain.srgb()), "U8"),
        (Texture::new(&floats, plain.seamless()), "cubemap"),
        (Texture::new(&floats, plain.anisotropy(17)), "1 to 16"),
        (Texture::new(&floats, plain.level_bias(f32::NAN)), "finite"),
        (Texture::linear(&buffer, plain.filter(Filter::Linear)), "Texture::pitched"),
        (Texture::linear(buffer.slice(1..)?, plain), "aligned"),
        (Texture::linear(buffer.slice(..0)?, plain), "0 texels"),
        (Texture::pitched(&buffer, [32, 33], 32, plain), "1024 elements"),
        (Texture::pitched(&buffer, [33, 2], 33, plain), "Texture::row_stride"),
        (Texture::pitched(&buffer, [64, 2], 32, plain), "Texture::row_stride"),
        (Texture::pitched(&buffer, [usize::MAX; 2], usize::MAX, plain), "the device allows"),
        (Texture::pitched(buffer.slice(8..)?, [8, 2], 32, plain), "aligned"),
    ] {
        refused(texture, InvalidInput, &[words]);
    }
    refused(Texture::row_stride::<u8>(&rig.device, usize::MAX), InvalidInput, &["overflows"]);
    Ok(())
}
