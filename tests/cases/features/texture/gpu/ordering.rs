//! Textures among streams, threads, graphs and gates.

use std::thread;

use cuda_rt::args::{ArgList, Reaching};
use cuda_rt::host::HostBuffer;
use cuda_rt::texture::{Array, Part, Sampler, Shape, Surface, Texture};
use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{ErrorKind, LaunchConfig, Loan, Result};
use cuda_tests::{Case, Outcome, cases};

use super::{D2, FETCH, Rig, SHAPES, centres, doubled_up, first_channels, ramp};
use crate::signal::gpu::gates::fill_queue;
use crate::support::{SLOW, assert_same, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        samples_and_writes_on_other_streams_take_turns,
        handles_in_a_struct_or_a_list_are_ordered_and_kept,
        a_graph_keeps_its_textures_and_sees_new_texels,
        a_texture_and_a_changed_launch_outlast_a_shrink,
        threads_make_share_and_drop_textures_beside_captures,
        textures_are_made_used_and_dropped_behind_a_gate.unsanitized(),
        a_full_queue_of_array_copies_is_refused.unsanitized(),
        a_full_queue_of_deep_or_captured_array_copies_is_refused.unsanitized(),
        a_conditionals_body_samples_but_does_not_copy.alone(),
    ]
}

const SHAPE: Shape = SHAPES[D2 as usize];

fn samples_and_writes_on_other_streams_take_turns() -> Outcome {
    let rig = Rig::new()?;
    let (writer, reader, texels) = (rig.new_stream()?, rig.new_stream()?, ramp(SHAPE, 1));
    let mut array = rig.stream.upload_array(SHAPE, &texels)?;
    let (texture, mut surface) = (Texture::new(&array, Sampler::new())?, Surface::new(&mut array)?);
    rig.spin(&writer, SLOW)?;
    rig.double_up(&writer, &mut surface, SHAPE)?;
    let after_write = rig.queue_samples(&rig.stream, &texture, D2, &centres(SHAPE))?;
    rig.spin(&reader, SLOW * 2)?;
    let before_copy = rig.queue_samples(&reader, &texture, D2, &centres(SHAPE))?;
    writer.copy_to_array(&mut array, &writer.zeros(texels.len())?, Part::ALL)?;
    drop((array, texture, surface));
    // This would take the place of a texture that had been destroyed too early.
    let _other = Texture::new(&rig.stream.upload_array(SHAPE, &texels)?, Sampler::new())?;
    for samples in [after_write, before_copy] {
        assert_same(
            &first_channels(rig.stream.download(&samples)?),
            &doubled_up(&texels),
            "samples",
        );
    }
    Ok(())
}

fn handles_in_a_struct_or_a_list_are_ordered_and_kept() -> Outcome {
    let rig = Rig::new()?;
    let (copy_scene, slow, texels) =
        (rig.kernels.kernel("copy_scene")?, rig.new_stream()?, ramp(SHAPE, 1));
    let (mut to, [width, height, _]) = (Array::<f32>::new(&rig.device, SHAPE)?, SHAPE.extent());
    let texture = Texture::new(&rig.stream.upload_array(SHAPE, &texels)?, Sampler::new())?;
    let (mut surface, config) = (Surface::new(&mut to)?, LaunchConfig::new((width, height), 1));
    let scene = [texture.as_raw(), surface.as_raw()];
    rig.spin(&slow, SLOW)?;
    let loans = [Loan::from(&texture), Loan::from(&mut surface)];
    // SAFETY: the struct has those two handles, and there is a block for each texel.
    unsafe { slow.launch(&copy_scene, config, Reaching((scene,), &loans)) }?;
    let mut list = ArgList::new();
    list.push(&mut surface).push(D2);
    // SAFETY: there is a block for each texel.
    unsafe { rig.stream.launch(&rig.double_up, config, &list) }?;
    drop(list);
    drop((texture, surface));
    let _other = Texture::new(&to, Sampler::new())?;
    let idle = rig.new_stream()?;
    assert_eq!(idle.lend([Loan::from(&to)], |_, [handle]| handle)?, to.as_raw() as u64);
    idle.synchronize()?;
    assert!(slow.is_idle()?, "the loan did not wait for the array's writes");
    assert_same(&idle.download_array(&to)?, &doubled_up(&texels), "the copy");
    Ok(())
}

fn a_graph_keeps_its_textures_and_sees_new_texels() -> Outcome {
    let rig = Rig::new()?;
    let (fork, mut input) = (rig.new_stream()?, rig.stream.upload(&ramp(SHAPE, 0))?);
    let (graph, samples) = rig.stream.capture(|stream| {
        let mut array = Array::new(stream.device(), SHAPE)?;
        stream.copy_to_array(&mut array, &input, Part::ALL)?;
        rig.double_up(&fork, &mut Surface::new(&mut array)?, SHAPE)?;
        refused(stream.download_array(&array), ErrorKind::Capture, &["after a replay"]);
        rig.queue_samples(stream, &Texture::new(&array, Sampler::new())?, D2, &centres(SHAPE))
    })?;
    rig.device.synchronize()?;
    let _other = Texture::new(&Array::<f32>::new(&rig.device, SHAPE)?, Sampler::new())?;
    for first in [5, 900] {
        fork.upload_into(&mut input, &ramp(SHAPE, first))?;
        rig.stream.replay(&graph)?;
        assert_same(
            &first_channels(fork.download(&samples)?),
            &doubled_up(&ramp(SHAPE, first)),
            first,
        );
    }
    Ok(())
}

fn a_texture_and_a_changed_launch_outlast_a_shrink() -> Outcome {
    let rig = Rig::new()?;
    let (stream, mut first) = (&rig.stream, rig.stream.zeros::<u32>(1)?);
    let mut texels = GrowableBuffer::<f32>::with_capacity(&rig.device, 1)?;
    let mut words = GrowableBuffer::<u32>::with_capacity(&rig.device, 1)?;
    texels.resize(1).and_then(|()| stream.fill(&mut texels, 2.5))?;
    words.resize(1).and_then(|()| stream.fill(&mut words, 1))?;
    let texture = Texture::linear(&texels, Sampler::new())?;
    let (mut graph, ()) = stream.capture(|stream| rig.stir(stream, first.view_mut(), 0))?;
    // SAFETY: the kernel writes one element, and the graph has no other node.
    unsafe { graph.set_launch(0, LaunchConfig::new(1, 1), (&mut words, 3u32, 1u32)) }?;
    texels.resize(0).and_then(|()| words.resize(0))?;
    rig.device.synchronize()?;
    stream.replay(&graph)?;
    assert_eq!(rig.values(&texture, FETCH, &[[0.0; 4]])?, [2.5]);
    words.resize(1)?;
    assert_eq!(stream.download(&words)?, [stirred(1, 3)]);
    Ok(())
}

fn threads_make_share_and_drop_textures_beside_captures() -> Outcome {
    let rig = Rig::new()?;
    let shared = Texture::new(&rig.stream.upload_array(SHAPE, &ramp(SHAPE, 0))?, Sampler::new())?;
    let serve = |id: usize| -> Result<()> {
        let stream = rig.new_stream()?;
        for round in 0..20 {
            let texels = ramp(SHAPE, id * 100 + round);
            let work = |stream: &cuda_rt::Stream| {
                let mut array = stream.upload_array(SHAPE, &texels)?;
                rig.double_up(stream, &mut Surface::new(&mut array)?, SHAPE)?;
                let sample = |texture| rig.queue_samples(stream, texture, D2, &centres(SHAPE));
                Ok([sample(&Texture::new(&array, Sampler::new())?)?, sample(&shared)?])
            };
            let [own, common] = match (id + round) % 2 {
                0 => work(&stream)?,
                _ => stream
                    .capture(work)
                    .and_then(|(graph, out)| stream.replay(&graph).map(|()| out))?,
            };
            assert_same(&first_channels(stream.download(&own)?), &doubled_up(&texels), (id, round));
            assert_same(&first_channels(stream.download(&common)?), &ramp(SHAPE, 0), (id, round));
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..8).map(|id| scope.spawn(move || serve(id))));
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?)
    })
}

fn textures_are_made_used_and_dropped_behind_a_gate() -> Outcome {
    let rig = Rig::new()?;
    let (stream, texels) = (&rig.stream, ramp(SHAPE, 3));
    let idle = Array::<f32>::mipmapped(&rig.device, SHAPE, 3)?;
    let gate = stream.gate()?;
    drop(idle);
    let mut array = stream.upload_array(SHAPE, &texels)?;
    rig.double_up(stream, &mut Surface::new(&mut array)?, SHAPE)?;
    // More than the driver's table of textures holds at first.
    let textures =
        (0..10_000).map(|_| Texture::new(&array, Sampler::new())).collect::<Result<Vec<_>>>()?;
    let samples = rig.queue_samples(stream, &textures[9_999], D2, &centres(SHAPE))?;
    refused(stream.download_array(&array), ErrorKind::WouldDeadlock, &["gate"]);
    drop((array, textures));
    gate.open();
    assert_same(&first_channels(stream.download(&samples)?), &doubled_up(&texels), "samples");
    Ok(())
}

fn a_full_queue_of_array_copies_is_refused() -> Outcome {
    let rig = Rig::new()?;
    for shape in SHAPES.into_iter().chain([Shape::Layered2D { width: 8, height: 8, layers: 100 }]) {
        let (mut array, texels) = (Array::new(&rig.device, shape)?, ramp(shape, 1));
        let buffer = rig.stream.upload(&texels)?;
        fill_queue(&rig.stream, &format!("{shape:?}"), || {
            rig.stream.copy_to_array(&mut array, &buffer, Part::ALL)
        })?;
        assert_same(&rig.stream.download_array(&array)?, &texels, shape);
    }
    Ok(())
}

fn a_full_queue_of_deep_or_captured_array_copies_is_refused() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.stream;
    for shape in [SHAPE, Shape::D3 { width: 5, height: 3, depth: 100 }] {
        let (mut array, texels) = (Array::new(&rig.device, shape)?, ramp(shape, 1));
        let (on_device, mut on_host) =
            (stream.upload(&texels)?, HostBuffer::zeros(&rig.device, texels.len())?);
        stream.copy(&mut on_host, &on_device)?;
        for from in [on_device.view(), on_host.view()] {
            let mut copy =
                |stream: &cuda_rt::Stream| stream.copy_to_array(&mut array, from, Part::ALL);
            fill_queue(stream, "copies", || copy(stream))?;
            let (graph, ()) = stream.capture(|stream| copy(stream).and_then(|()| copy(stream)))?;
            fill_queue(stream, "replays", || stream.replay(&graph))?;
        }
        assert_same(&stream.download_array(&array)?, &texels, shape);
    }
    Ok(())
}

fn a_conditionals_body_samples_but_does_not_copy() -> Outcome {
    let rig = Rig::new()?;
    let (stream, texels) = (&rig.stream, ramp(SHAPE, 1));
    let (mut array, flag, buffer) =
        (stream.upload_array(SHAPE, &texels)?, stream.upload(&[1])?, stream.upload(&texels)?);
    let (graph, ()) = stream.capture(|stream| {
        stream.run_if(&flag, |stream| {
            refused(
                stream.copy_to_array(&mut array, &buffer, Part::ALL),
                ErrorKind::Capture,
                &["surface"],
            );
            rig.double_up(stream, &mut Surface::new(&mut array)?, SHAPE)
        })
    })?;
    stream.replay(&graph)?;
    assert_same(&stream.download_array(&array)?, &doubled_up(&texels), "the array");
    Ok(())
}
