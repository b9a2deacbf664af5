//! Pinned memory that is ordered like a buffer, and managed memory in parts.

use std::sync::{Arc, mpsc};

use cuda_rt::host::{Advice, HostBuffer, Location, ReadOnlyBuffer};
use cuda_rt::{
    ErrorKind, LaunchConfig, ManagedBuffer, PinnedBuffer, Result, Rows, Stream, ViewMut,
};

use cuda_tests::rig::{A_WHILE, busy, finish, is_held, rig};
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        parts_are_copied_each_way_and_kernels_use_them_directly,
        rows_are_copied_to_and_from_the_host,
        a_graph_copies_parts_and_is_refused_during_a_mapping,
        a_callback_reads_each_replays_result,
        writes_and_mappings_wait_for_a_callback_that_reads,
        threads_share_the_parts_of_one_buffer,
        no_use_blocks_behind_a_gate.unsanitized(),
        mapping_a_part_waits_only_for_that_part.unsanitized(),
        a_dropped_buffer_is_not_reused_before_its_copy_ends.unsanitized(),
        an_owner_is_dropped_after_its_last_use.unsanitized(),
        neighbours_in_one_page_are_registered_apart,
        a_slice_that_runs_past_registered_memory_is_uploaded,
        empty_buffers_and_bad_ranges,
        managed_parts_take_hints_and_keep_their_values,
    ];
    cases.into_iter().map(Case::cached).collect()
}

fn parts_are_copied_each_way_and_kernels_use_them_directly() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    for mut host in [HostBuffer::zeros(&device, 6)?, HostBuffer::register(&device, vec![0; 6])?] {
        host.map_slice(1..3)?.copy_from_slice(&[1u32, 2]);
        let mut buffer = a.alloc(2)?;
        kernels.dawdle(&a, 2_000_000)?;
        a.copy(&mut buffer, host.slice(1..3)?)?;
        kernels.add(&b, host.slice_mut(..3)?, 10)?;
        a.copy(host.slice_mut(4..)?, &buffer)?;
        let (front, back) = host.view_mut().split_at(3)?;
        b.copy(back.slice(..1)?, front.slice(2..)?)?;
        assert_eq!(*host.map()?, [10, 11, 12, 12, 1, 2]);

        a.fill(host.slice_mut(..2)?, 9)?;
        b.upload_into(host.slice_mut(5..)?, &[8])?;
        let add = kernels.module.typed_kernel::<fn(*mut u32, u32, u32)>("add")?;
        // SAFETY: the kernel stays below 6.
        unsafe { add.launch(&a, LaunchConfig::new(1, 32), (&mut host, 1, 6)) }?;
        assert_eq!(b.download(&host)?, [10, 10, 13, 13, 2, 9]);
    }
    let mut wide = HostBuffer::zeros(&device, 5000)?;
    a.fill(&mut wide, [1u32, 2, 3])?;
    assert_eq!(*wide.map()?, [[1, 2, 3]; 5000]);
    Ok(())
}

fn rows_are_copied_to_and_from_the_host() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let image = ReadOnlyBuffer::register(&device, Vec::from_iter(0..12u16))?;
    let (mut tile, mut out) = (a.alloc(4)?, HostBuffer::zeros(&device, 6)?);
    let rows = Rows { count: 2, width: 2, to_stride: 2, from_stride: 4 };
    a.copy_2d(&mut tile, image.view().slice(5..)?, rows)?;
    b.copy_2d(out.slice_mut(1..)?, &tile, Rows { to_stride: 3, from_stride: 2, ..rows })?;
    assert_eq!(*out.map()?, [0, 5, 6, 0, 9, 10]);
    a.copy_2d(&mut out, &image, Rows { to_stride: 4, ..rows })?;
    assert_eq!((&*out.map()?, image[11]), (&[0, 1, 6, 0, 4, 5][..], 11));
    Ok(())
}

fn a_graph_copies_parts_and_is_refused_during_a_mapping() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let mut host = HostBuffer::<u32>::zeros(&device, 4)?;
    let (graph, ()) = a.capture(|a| {
        assert_eq!(host.map().unwrap_err().kind(), ErrorKind::Capture);
        let mut temporary = a.alloc(2)?;
        a.copy(&mut temporary, host.slice(..2)?)?;
        kernels.add(a, temporary.view_mut(), 100)?;
        b.copy(host.slice_mut(2..)?, &temporary)
    })?;
    for round in 0..3 {
        let mut input = host.map_slice(..2)?;
        input.fill(round);
        assert_eq!(b.replay(&graph).unwrap_err().kind(), ErrorKind::InUse);
        drop(input);
        b.replay(&graph)?;
        assert_eq!(*host.map_slice(2..)?, [100 + round; 2]);
    }
    drop(host);
    a.replay(&graph)?;
    Ok(a.synchronize()?)
}

fn threads_share_the_parts_of_one_buffer() -> Outcome {
    let (device, _, kernels) = rig()?;
    let mut host = HostBuffer::<u32>::zeros(&device, 4 * 100)?;
    let count = |mut part: ViewMut<'_, u32>, amount| {
        let stream = Stream::new(&device)?;
        (0..30).try_for_each(|_| {
            let mut page = stream.alloc(100)?;
            stream.copy(&mut page, &part)?;
            kernels.add(&stream, page.view_mut(), amount)?;
            stream.copy(&mut part, &page)
        })
    };
    let (front, back) = host.view_mut().split_at(200)?;
    let ((first, second), (third, fourth)) = (front.split_at(100)?, back.split_at(100)?);
    std::thread::scope(|scope| {
        let parts = [(first, 1), (second, 2), (third, 3), (fourth, 4)];
        let threads = parts.map(|(part, amount)| scope.spawn(move || count(part, amount)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    assert_eq!(*host.map()?, [[30; 100], [60; 100], [90; 100], [120; 100]].concat());
    Ok(())
}

fn no_use_blocks_behind_a_gate() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let (mut host, mut buffer) = (HostBuffer::<u32>::zeros(&device, 8)?, a.zeros(2)?);
    let gate = a.gate()?;
    let mut registered = HostBuffer::register(&device, vec![3u32; 2])?;
    a.copy(&mut buffer, &registered)?;
    kernels.add(&a, registered.view_mut(), 1)?;
    b.copy(host.slice_mut(..2)?, &buffer)?;
    a.copy(host.slice_mut(2..4)?, &registered)?;
    let rows = Rows { count: 2, width: 1, to_stride: 1, from_stride: 1 };
    a.copy_2d(host.slice_mut(4..6)?, &registered, rows)?;
    a.upload_into(host.slice_mut(6..7)?, &[5])?;
    a.fill(host.slice_mut(7..)?, 6)?;
    drop(registered);
    assert_eq!(host.map().unwrap_err().kind(), ErrorKind::WouldDeadlock);
    gate.open();
    assert_eq!(*host.map()?, [3, 3, 4, 4, 4, 4, 5, 6]);
    Ok(())
}

fn mapping_a_part_waits_only_for_that_part() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let (mut host, ones) = (HostBuffer::<u32>::zeros(&device, 4)?, a.upload(&[1, 1])?);
    a.copy(host.slice_mut(..2)?, &ones)?;
    let later_work = busy(&a)?;
    a.copy(host.slice_mut(2..)?, &ones)?;
    assert_eq!(*host.map_slice(..2)?, [1, 1]);
    assert!(is_held(&a)?);
    drop(later_work);
    assert_eq!(*host.map_slice(1..3)?, [1, 1]);
    Ok(())
}

fn a_dropped_buffer_is_not_reused_before_its_copy_ends() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let (mut host, mut buffer) = (HostBuffer::<u32>::zeros(&device, 2)?, a.alloc(2)?);
    host.map()?.fill(7);
    let earlier_work = busy(&a)?;
    a.copy(&mut buffer, &host)?;
    drop(host);
    let _successor = PinnedBuffer::from_slice(&device, &[8u32; 2])?;
    drop(earlier_work);
    assert_eq!(a.download(&buffer)?, [7, 7]);
    Ok(())
}

fn an_owner_is_dropped_after_its_last_use() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let (owner, mut buffer) = (Arc::<[u32]>::from([4, 5]), a.alloc(2)?);
    a.synchronize()?;
    drop(ReadOnlyBuffer::register(&device, owner.clone())?);
    assert_eq!(Arc::strong_count(&owner), 1);

    let host = ReadOnlyBuffer::register(&device, owner.clone())?;
    let (graph, ()) = a.capture(|a| a.copy(&mut buffer, &host))?;
    let earlier_work = busy(&a)?;
    a.replay(&graph)?;
    drop((host, graph));
    finish(&b)?;
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(earlier_work);
    assert_eq!(a.download(&buffer)?, [4, 5]);
    device.synchronize()?;
    a.synchronize()?;
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}

fn neighbours_in_one_page_are_registered_apart() -> Outcome {
    let (device, [a, _], kernels) = rig()?;
    let [first, second, unregistered] = Box::leak(Box::new([[1u32; 4], [2; 4], [3; 4]]));
    let first = ReadOnlyBuffer::register(&device, first)?;
    let mut second = HostBuffer::register(&device, second)?;
    kernels.add(&a, second.view_mut(), 1)?;
    assert_eq!(a.download(&first)?, [1; 4]);
    drop(first);
    device.synchronize()?;
    kernels.add(&a, second.view_mut(), 5)?;
    a.download_into(unregistered, &second)?;
    assert_eq!(*unregistered, [8; 4]);
    Ok(())
}

fn a_slice_that_runs_past_registered_memory_is_uploaded() -> Outcome {
    let (device, [a, _], _) = rig()?;
    for has_staging in [true, false] {
        if !has_staging {
            let mut staging = device.staging()?;
            staging.max_bytes = 0;
            device.set_staging(staging)?;
        }
        for len in [1000, 100_000, 1_500_000] {
            let all: &[u8] = Vec::from_iter((0..3 * len).map(|at| (at % 251) as u8)).leak();
            let _middle = ReadOnlyBuffer::register(&device, &all[len..2 * len])?;
            for part in [&all[len / 2..][..len], &all[len + len / 2..][..len], all] {
                a.synchronize()?;
                assert!(a.download(&a.upload(part)?)? == part, "{len} bytes differ");
            }
        }
    }
    Ok(())
}

fn empty_buffers_and_bad_ranges() -> Outcome {
    let (device, [a, _], _) = rig()?;
    for mut empty in [HostBuffer::<u64>::zeros(&device, 0)?, HostBuffer::register(&device, [])?] {
        a.copy(&mut empty, &a.alloc(0)?)?;
        assert!(empty.map()?.is_empty());
        assert_eq!(empty.map_slice(..1).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(HostBuffer::<()>::zeros(&device, 3)?.map_slice(1..)?.len(), 2);
    let huge = HostBuffer::<u64>::zeros(&device, usize::MAX);
    assert_eq!(huge.unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

fn managed_parts_take_hints_and_keep_their_values() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let (mut managed, gpu) = (ManagedBuffer::<u32>::zeros(&device, 4)?, Location::Device(&device));
    for advice in [
        Advice::ReadMostly(true),
        Advice::ReadMostly(false),
        Advice::PreferredLocation(Some(gpu)),
        Advice::PreferredLocation(None),
        Advice::AccessedBy(Location::Host, true),
        Advice::AccessedBy(Location::Host, false),
    ] {
        managed.advise(.., advice)?;
        a.prefetch(managed.slice(1..)?, gpu)?;
        kernels.add(&b, managed.slice_mut(2..)?, 1)?;
        a.prefetch(&managed, Location::Host)?;
    }
    let refusal = |result: Result<()>| result.unwrap_err().kind();
    assert_eq!(refusal(managed.advise(..5, Advice::ReadMostly(true))), ErrorKind::InvalidInput);
    a.capture(|a| {
        assert_eq!(refusal(a.prefetch(&managed, gpu)), ErrorKind::Capture);
        Ok(())
    })?;
    assert_eq!(*managed.map()?, [0, 0, 6, 6]);
    Ok(())
}

fn a_callback_reads_each_replays_result() -> Outcome {
    let (device, [a, b], kernels) = rig()?;
    let mut counter = a.zeros::<u32>(1)?;
    let mut host = HostBuffer::<u32>::zeros(&device, 1)?;
    let (sender, receiver) = mpsc::channel();
    let (graph, ()) = a.capture(|a| {
        kernels.dawdle(a, 2_000_000)?;
        kernels.add(a, counter.view_mut(), 1)?;
        a.copy(&mut host, &counter)?;
        b.read_in_callback(&host, move |count| _ = sender.send(count[0]))?;
        a.fill(&mut host, 0)
    })?;
    let mapping = host.map()?;
    assert_eq!(a.replay(&graph).unwrap_err().kind(), ErrorKind::InUse);
    drop(mapping);
    drop(host);
    for stream in [&a, &b, &a] {
        stream.replay(&graph)?;
    }
    drop(graph);
    a.synchronize()?;
    assert_eq!(Vec::from_iter(receiver.try_iter()), [1, 2, 3]);
    Ok(())
}

fn writes_and_mappings_wait_for_a_callback_that_reads() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let mut host = HostBuffer::register(&device, vec![0u32; 2])?;
    let (sender, receiver) = mpsc::channel();
    let read_slowly = move |elements: &[u32]| {
        std::thread::sleep(A_WHILE);
        _ = sender.send(elements.to_vec());
    };
    b.fill(&mut host, 1)?;
    a.read_in_callback(&host, read_slowly.clone())?;
    b.fill(&mut host, 2)?;
    a.read_in_callback(&host, read_slowly.clone())?;
    host.map()?.fill(3);
    a.read_in_callback(&host, read_slowly.clone())?;
    a.read_in_callback(&HostBuffer::zeros(&device, 0)?, read_slowly)?;
    drop(host);
    a.synchronize()?;
    assert_eq!(Vec::from_iter(receiver.try_iter()), [&[1, 1][..], &[2, 2], &[3, 3], &[]]);
    Ok(())
}
