//! Imports that are refused or fail, and waits that cannot be right.

use cuda_rt::external::{Image, Memory, MemoryHandle, import_array, import_buffer};
use cuda_rt::texture::Shape;
use cuda_rt::{Device, ErrorKind, Loan, Stream};
use cuda_sys::driver::CUresult;
use cuda_tests::{Case, Outcome, cases, raw};

use super::both::files::zeroed_file;
use super::both::peer::Which::{BinaryToCuda, Timeline};
use super::both::peer::{Storage, WIDTH, peer};
use super::both::{frame, open_files};
use crate::driver;
use crate::rig::{assert_mentions, failure, rig};

pub fn cases() -> Vec<Case> {
    cases![
        bad_imports_are_refused_and_closed,
        a_failure_at_any_step_leaves_nothing,
        a_mipmap_lies_at_its_offset,
        bad_waits_and_signals_queue_nothing,
        a_capture_refuses_semaphores_and_keeps_memory,
        a_signal_for_writing_follows_readers,
        a_wait_is_refused_where_launches_block.env("CUDA_LAUNCH_BLOCKING", "1"),
    ]
}

fn memory(bytes: usize) -> Memory {
    Memory::new(MemoryHandle::OpaqueFd(zeroed_file(bytes).into()), bytes)
}

fn bad_imports_are_refused_and_closed() -> Outcome {
    let device = Device::new(0)?;
    // The first wait makes an event, which the device keeps.
    device.synchronize()?;
    let before = (open_files(), driver::live());
    for (bytes, offset, len, word) in [
        (0, 0, 0, "0 bytes"),
        (64, 0, 17, "not within"),
        (64, 4, 16, "not within"),
        (64, usize::MAX, 1, "not within"),
        (64, 0, usize::MAX, "overflow"),
        (64, 2, 1, "not aligned"),
    ] {
        // SAFETY: nothing else uses the file.
        let result = unsafe { import_buffer::<u32>(&device, memory(bytes), offset, len) };
        assert_mentions(&failure(ErrorKind::InvalidInput, result), &[word]);
    }
    let row = |width| Image::new(Shape::D2 { width, height: 1 });
    for (image, word) in [
        (row(0), "empty"),
        (row(17), "not within"),
        (row(16).offset(4), "not within"),
        (row(16).levels(2), "not within"),
        (row(4).levels(0), "levels"),
        (row(4).levels(4), "levels"),
    ] {
        // SAFETY: nothing else uses the file.
        let result = unsafe { import_array::<u32>(&device, memory(64), image) };
        assert_mentions(&failure(ErrorKind::InvalidInput, result), &[word]);
    }
    device.synchronize()?;
    assert_eq!((open_files(), driver::live()), before);
    Ok(())
}

fn a_failure_at_any_step_leaves_nothing() -> Outcome {
    let device = Device::new(0)?;
    let buffer_peer = peer(&device, Storage::Buffer);
    let image_peer = peer(&device, Storage::Image);
    let files_before = open_files();
    for step in [
        "cuImportExternalMemory",
        "cuExternalMemoryGetMappedBuffer",
        "cuExternalMemoryGetMappedMipmappedArray",
        "cuMipmappedArrayGetLevel",
        "cuImportExternalSemaphore",
    ] {
        driver::fail(step, 1, CUresult::CUDA_ERROR_OPERATING_SYSTEM);
        let errors = [
            buffer_peer.buffer(&device).err(),
            image_peer.array(&device).err(),
            buffer_peer.semaphore(&device, Timeline).err(),
        ];
        assert_eq!(driver::stop_failing().as_deref(), Some(step));
        assert_eq!(errors.iter().flatten().count(), 1, "{step}");
        device.synchronize()?;
        assert_eq!(open_files(), files_before, "{step}");
        assert_eq!(driver::live().allocations, 0, "{step}");
    }
    Ok(())
}

fn a_mipmap_lies_at_its_offset() -> Outcome {
    let (device, [stream, ..], _) = rig()?;
    let mut peer = peer(&device, Storage::Image);
    let sent = frame(1);
    peer.send(&sent, Timeline, 1);
    let image = Image::new(Shape::D2 { width: 8, height: 1 }).levels(2).offset(64);
    // SAFETY: the peer has finished with the memory.
    let mipmap = unsafe { import_array::<u32>(&device, peer.memory(), image) }?;
    assert_eq!(stream.download_array(&mipmap)?, sent[16..24]);
    let second = mipmap.level(1)?;
    drop(mipmap);
    device.synchronize()?;
    assert_eq!(stream.download_array(&second)?, sent[24..28]);
    Ok(())
}

fn bad_waits_and_signals_queue_nothing() -> Outcome {
    let (device, [stream, ..], _) = rig()?;
    let peer = peer(&device, Storage::Buffer);
    let binary = peer.semaphore(&device, BinaryToCuda)?;
    let elsewhere = Stream::new(&Device::new(1)?)?;
    for (stream, value, word) in [(&stream, 1, "binary"), (&elsewhere, 0, "device 1")] {
        let waited = stream.wait_semaphore(&binary, value, &[]);
        assert_mentions(&failure(ErrorKind::InvalidInput, waited), &[word]);
        let signalled = stream.signal_semaphore(&binary, value, &[]);
        assert_mentions(&failure(ErrorKind::InvalidInput, signalled), &[word]);
    }
    assert_eq!(driver::calls("ExternalSemaphoresAsync"), 0);
    Ok(())
}

fn a_capture_refuses_semaphores_and_keeps_memory() -> Outcome {
    let (device, [stream, lent, _], _) = rig()?;
    let mut peer = peer(&device, Storage::Buffer);
    let turn = peer.semaphore(&device, Timeline)?;
    let refuses = |stream: &Stream| {
        failure(ErrorKind::Capture, stream.wait_semaphore(&turn, 1, &[]));
        failure(ErrorKind::Capture, stream.signal_semaphore(&turn, 1, &[]));
    };
    let (graph, ()) = stream.capture(|stream| {
        refuses(stream);
        stream.fill(&mut peer.buffer(&device)?, 9)
    })?;

    let foreign = lent.as_raw();
    device.with_context(|| raw::begin_capture(foreign))?;
    refuses(&lent);
    assert_eq!(device.with_context(|| raw::end_capture(foreign))?, CUresult::CUDA_SUCCESS);

    device.synchronize()?;
    stream.replay(&graph)?;
    stream.signal_semaphore(&turn, 1, &[])?;
    assert_eq!(peer.receive(Timeline, 1), [9; WIDTH]);
    Ok(())
}

fn a_signal_for_writing_follows_readers() -> Outcome {
    let (device, [reading, signalling, _], _) = rig()?;
    let peer = peer(&device, Storage::Buffer);
    let mut shared = peer.buffer(&device)?;
    let turn = peer.semaphore(&device, Timeline)?;
    let mut copy = reading.alloc(WIDTH)?;
    let gate = reading.gate()?;
    reading.copy(&mut copy, &shared)?;

    signalling.signal_semaphore(&turn, 1, &[Loan::read(&shared)])?;
    signalling.signal_semaphore(&turn, 2, &[Loan::write(&mut shared)])?;
    driver::run();
    assert_eq!(peer.timeline_value(), 1);
    gate.open();
    signalling.synchronize()?;
    assert_eq!(peer.timeline_value(), 2);
    Ok(())
}

fn a_wait_is_refused_where_launches_block() -> Outcome {
    let (device, [stream, ..], _) = rig()?;
    let turn = peer(&device, Storage::Buffer).semaphore(&device, Timeline)?;
    let error = failure(ErrorKind::Unsupported, stream.wait_semaphore(&turn, 1, &[]));
    assert_mentions(&error, &["CUDA_LAUNCH_BLOCKING"]);
    Ok(())
}
