//! A buffer that grows and shrinks in place.

use std::sync::RwLock;

use cuda_rt::args::Unordered;
use cuda_rt::texture::{Sampler, Texture};
use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{ErrorKind, LaunchConfig, Result, Rows, Stream};

use cuda_tests::rig::{busy, finish, is_held, rig};
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        elements_and_the_address_stay_put,
        a_shrink_keeps_at_most_an_eighth_more,
        a_shrink_waits_for_no_work_and_unmaps_after_it.unsanitized(),
        an_earlier_shrink_spares_what_has_been_used_since.unsanitized(),
        resizing_and_dropping_behind_a_gate_return_at_once.unsanitized(),
        a_graph_keeps_what_it_was_captured_with,
        a_graph_keeps_what_a_changed_launch_uses,
        an_updated_graph_keeps_only_what_it_now_uses,
        an_outer_graph_keeps_what_its_inner_graph_was_given,
        a_texture_keeps_its_texels,
        strided_work_spans_chunks,
        an_unordered_graph_reaches_new_pages_and_holds_none,
        a_whole_use_in_a_graph_is_ordered_against_new_elements.unsanitized(),
        threads_write_while_another_resizes,
        a_failed_resize_changes_nothing.plants_faults(),
    ];
    cases.into_iter().map(Case::cached).collect()
}

const GRANULE_BYTES: usize = 2 << 20;
/// In elements.
const GRANULE: usize = GRANULE_BYTES / 4;

fn granules(stream: &Stream, count: usize) -> Result<GrowableBuffer<u32>> {
    let mut buffer = GrowableBuffer::with_capacity(stream.device(), 1 << 38)?;
    buffer.resize(count * GRANULE).map(|()| buffer)
}

fn mapped(buffer: &GrowableBuffer<u32>) -> usize {
    buffer.mapped_bytes() / GRANULE_BYTES
}

fn elements_and_the_address_stay_put() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let mut buffer = granules(&a, 0)?;
    let (address, mut model) = (buffer.as_raw(), Vec::new());
    for (round, len) in (1..).zip([3, GRANULE + 1, 3 * GRANULE, 5, 2 * GRANULE - 1, 0, 7]) {
        let old = buffer.len().min(len);
        buffer.resize(len)?;
        a.fill(buffer.slice_mut(old..)?, round)?;
        kernels.stir(&b, buffer.view_mut(), round)?;
        model.resize(len, round);
        model.iter_mut().for_each(|element| *element = *element * 5 + round);
        assert!(a.download(&buffer)? == model, "round {round}");
        assert_eq!((buffer.as_raw(), mapped(&buffer)), (address, len.div_ceil(GRANULE)));
    }
    Ok(())
}

fn a_shrink_keeps_at_most_an_eighth_more() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let mut buffer = granules(&a, 64)?;
    for count in (0..=64).rev() {
        buffer.resize(count * GRANULE)?;
        assert!((count..=count + count / 8).contains(&mapped(&buffer)), "{count}: {buffer:?}");
    }
    Ok(())
}

fn a_shrink_waits_for_no_work_and_unmaps_after_it() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let (mut buffer, mut last) = (granules(&a, 3)?, a.alloc(1)?);
    a.fill(&mut buffer, 1)?;
    let earlier_work = busy(&b)?;
    kernels.stir(&b, buffer.slice_mut(GRANULE..)?, 2)?;
    b.copy(&mut last, buffer.slice(3 * GRANULE - 1..)?)?;
    buffer.resize(1)?;
    finish(&a)?;
    assert_eq!(mapped(&buffer), 3);
    drop(earlier_work);
    assert_eq!((b.download(&last)?, mapped(&buffer)), (vec![7], 1));
    Ok(())
}

fn an_earlier_shrink_spares_what_has_been_used_since() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let (mut buffer, mut last) = (granules(&a, 4)?, a.alloc(1)?);
    let (first, second) = (busy(&a)?, busy(&b)?);
    a.fill(buffer.slice_mut(3 * GRANULE..)?, 1)?;
    buffer.resize(0)?;
    buffer.resize(2 * GRANULE)?;
    b.fill(buffer.slice_mut(GRANULE..)?, 2)?;
    b.copy(&mut last, buffer.slice(2 * GRANULE - 1..)?)?;
    buffer.resize(0)?;
    drop(first);
    a.synchronize()?;
    assert_eq!(mapped(&buffer), 2);
    drop(second);
    assert_eq!((b.download(&last)?, mapped(&buffer)), (vec![2], 0));
    Ok(())
}

fn resizing_and_dropping_behind_a_gate_return_at_once() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let (mut idle, mut last) = (granules(&a, 2)?, a.alloc(1)?);
    let gate = a.gate()?;
    idle.resize(1)?;
    assert_eq!(mapped(&idle), 1);
    let mut buffer = granules(&a, 2)?;
    a.fill(&mut buffer, 3)?;
    b.copy(&mut last, buffer.slice(2 * GRANULE - 1..)?)?;
    buffer.resize(1)?;
    drop((idle, buffer));
    gate.open();
    assert_eq!(b.download(&last)?, [3]);
    Ok(())
}

fn a_graph_keeps_what_it_was_captured_with() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let (mut buffer, mut last) = (granules(&a, 1)?, a.alloc(1)?);
    let (graph, ()) = a.capture(|a| {
        buffer.resize(2 * GRANULE)?;
        a.fill(&mut buffer, 4)?;
        a.copy(&mut last, buffer.slice(2 * GRANULE - 1..)?)?;
        buffer.resize(1)
    })?;
    for count in [5, 0] {
        buffer.resize(count * GRANULE)?;
        a.fill(&mut last, 0)?;
        b.replay(&graph)?;
        assert_eq!((a.download(&last)?, mapped(&buffer)), (vec![4], count.max(2)));
    }
    b.replay(&graph)?;
    drop(graph);
    buffer.resize(0)?;
    b.synchronize()?;
    assert_eq!(mapped(&buffer), 0);
    Ok(())
}

fn a_graph_keeps_what_a_changed_launch_uses() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let (mut buffer, mut other) = (granules(&a, 3)?, a.zeros(1)?);
    let (mut graph, ()) = a.capture(|a| kernels.add(a, other.view_mut(), 1))?;
    a.fill(&mut buffer, 1)?;
    let arguments = (buffer.slice_mut(GRANULE..=GRANULE)?, 5u32, 1u32);
    // SAFETY: the kernel adds to that one element.
    unsafe { graph.set_launch(0, LaunchConfig::for_elements(1), arguments) }?;
    buffer.resize(0)?;
    a.synchronize()?;
    assert_eq!(mapped(&buffer), 2);
    b.replay(&graph)?;
    buffer.resize(GRANULE + 1)?;
    assert_eq!(a.download(buffer.slice(GRANULE..)?)?, [6]);
    Ok(())
}

fn an_updated_graph_keeps_only_what_it_now_uses() -> Outcome {
    let (device, [stream, _], _) = rig()?;
    let mut buffer = granules(&stream, 8)?;
    let (mut graph, ()) = stream.capture(|stream| stream.fill(&mut buffer, 1))?;
    let mut counts = Vec::new();
    for len in [1000, 999] {
        buffer.resize(len)?;
        graph.update(&stream, |stream| stream.fill(&mut buffer, 2))?;
        stream.replay(&graph)?;
        device.synchronize()?;
        counts.push(mapped(&buffer));
    }
    assert_eq!(counts, [8, 1]);
    assert_eq!(stream.download(&buffer)?, [2; 999]);
    Ok(())
}

fn an_outer_graph_keeps_what_its_inner_graph_was_given() -> Outcome {
    let (device, [stream, _], _) = rig()?;
    let mut buffer = granules(&stream, 3)?;
    let (inner, ()) = stream.capture(|stream| stream.fill(&mut buffer, 7))?;
    buffer.resize(1)?;
    let (outer, ()) = stream.capture(|stream| stream.replay(&inner))?;
    drop(inner);
    buffer.resize(2)?;
    device.synchronize()?;
    assert_eq!(mapped(&buffer), 3);
    stream.replay(&outer)?;
    assert_eq!(stream.download(&buffer)?, [7; 2]);
    Ok(())
}

fn a_texture_keeps_its_texels() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let (mut buffer, mut out) = (granules(&a, 3)?, a.alloc(2)?);
    let stride = Texture::row_stride::<u32>(&device, 2)?;
    let texture = Texture::pitched(buffer.slice(GRANULE..)?, [2, 1], stride, Sampler::new())?;
    a.fill(&mut buffer, 7)?;
    buffer.resize(0)?;
    a.synchronize()?;
    assert_eq!(mapped(&buffer), 2);
    kernels.fetch(&b, out.view_mut(), &texture)?;
    drop(texture);
    buffer.resize(0)?;
    assert_eq!((b.download(&out)?, mapped(&buffer)), (vec![7, 7], 0));
    Ok(())
}

fn strided_work_spans_chunks() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let (buffer, mut out) = (granules(&a, 3)?, a.alloc(3)?);
    a.fill(buffer.view_mut().cast()?, [1u32, 2, 3])?;
    b.copy_2d(&mut out, &buffer, Rows { count: 3, width: 1, to_stride: 1, from_stride: GRANULE })?;
    assert_eq!(a.download(&out)?, [0, 1, 2].map(|row| (row * GRANULE % 3 + 1) as u32));
    Ok(())
}

fn an_unordered_graph_reaches_new_pages_and_holds_none() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    let (mut buffer, stir) = (granules(&a, 3)?, kernels.module.kernel("stir")?);
    let config = LaunchConfig::for_elements(2 * GRANULE);
    // SAFETY: the graph is replayed only while there are that many elements, on the one stream.
    let (graph, ()) = a.capture(|a| unsafe {
        a.launch(&stir, config, (Unordered::new(&buffer), 1u32, 2 * GRANULE as u32))
    })?;
    buffer.resize(0)?;
    assert_eq!(mapped(&buffer), 0);
    buffer.resize(2 * GRANULE)?;
    a.fill(&mut buffer, 1)?;
    a.replay(&graph)?;
    assert!(a.download(&buffer)?.iter().all(|&element| element == 6));
    Ok(())
}

fn a_whole_use_in_a_graph_is_ordered_against_new_elements() -> Outcome {
    let (_device, [a, b], _) = rig()?;
    let mut buffer = granules(&a, 1)?;
    let (graph, ()) = a.capture(|a| a.fill(&mut buffer, 1))?;
    buffer.resize(GRANULE + 1)?;
    let earlier_work = busy(&b)?;
    b.fill(buffer.slice_mut(GRANULE..)?, 2)?;
    a.replay(&graph)?;
    assert!(is_held(&a)?);
    drop(earlier_work);
    assert_eq!(a.download(buffer.slice(GRANULE - 1..)?)?, [1, 2]);
    Ok(())
}

fn threads_write_while_another_resizes() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let shared = RwLock::new(granules(&a, 1)?);
    a.fill(shared.read().unwrap().slice_mut(..3)?, 0)?;
    let write = |id: usize| {
        let stream = Stream::new(&device)?;
        (0..40).try_for_each(|_| {
            let buffer = shared.read().unwrap();
            let (own, far) = (id..=id, buffer.len() - 1 - id..buffer.len() - id);
            stream.copy(buffer.slice_mut(far.clone())?, buffer.slice(own.clone())?)?;
            kernels.add(&stream, buffer.slice_mut(far.clone())?, 1)?;
            stream.copy(buffer.slice_mut(own)?, buffer.slice(far)?)?;
            drop(buffer);
            shared.write().unwrap().resize(fastrand::usize(6..4 * GRANULE))
        })
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|id| scope.spawn(move || write(id)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    assert_eq!(a.download(shared.read().unwrap().slice(..3)?)?, [40; 3]);
    Ok(())
}

fn a_failed_resize_changes_nothing() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let mut buffer = granules(&a, 1)?;
    a.fill(&mut buffer, 1)?;
    let capacity = buffer.capacity();
    assert_eq!(buffer.resize(capacity).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(buffer.resize(capacity + 1).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!((buffer.len(), mapped(&buffer)), (GRANULE, 1));
    assert_eq!(buffer.slice(..=GRANULE).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(a.download(buffer.slice(GRANULE - 1..)?)?, [1]);
    let huge = GrowableBuffer::<u8>::with_capacity(&device, 1 << 62).unwrap_err();
    assert!([ErrorKind::OutOfMemory, ErrorKind::InvalidInput].contains(&huge.kind()), "{huge}");
    Ok(())
}
