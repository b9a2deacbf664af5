//! Asynchronous copies of pinned buffers.

use std::pin::Pin;
use std::task::{Context, Waker};

use cuda_rt::ErrorKind::InvalidInput;
use cuda_rt::PinnedBuffer;
use cuda_tests::{Case, Outcome, block_on, cases};

use crate::support::{Gpu, SLOW, assert_same, random, refused};

/// Small copies can come out right by luck.
const LEN: usize = 32 << 20;

pub fn cases() -> Vec<Case> {
    cases![
        transfers_return_at_once_and_give_their_buffers_back.unsanitized(),
        a_refused_transfer_gives_its_buffer_back,
        a_shortened_buffer_copies_only_its_length,
        a_dropped_or_cancelled_upload_still_delivers,
        a_dropped_download_writes_to_no_later_buffer,
        a_forgotten_transfer_only_leaks.plants_faults(),
    ]
}

fn transfers_return_at_once_and_give_their_buffers_back() -> Outcome {
    let (gpu, data) = (Gpu::new()?, random(LEN, 1));
    let (other, mut buffer) = (gpu.new_stream()?, gpu.stream.zeros(LEN + 1)?);
    let from = PinnedBuffer::from_slice(&gpu.device, &data)?;
    let to = PinnedBuffer::zeros(&gpu.device, LEN)?;
    let addresses = (from.as_ptr(), to.as_ptr());
    let latch = gpu.latch(&gpu.stream)?;
    let upload = gpu.stream.upload_async(buffer.slice_mut(1..)?, from)?;
    let download = other.download_async(to, buffer.slice(1..)?)?;
    drop(buffer);
    assert!(!upload.event().is_complete()? && !download.event().is_complete()?);
    latch.release();

    let (to, from) = (block_on(download)?, upload.wait()?);
    assert_eq!((from.as_ptr(), to.as_ptr()), addresses);
    assert_same(&to, &data, "the download");
    Ok(())
}

fn a_refused_transfer_gives_its_buffer_back() -> Outcome {
    let gpu = Gpu::new()?;
    let (mut four, three) =
        (gpu.stream.zeros(4)?, PinnedBuffer::from_slice(&gpu.device, &[1u8; 3])?);
    let failed = gpu.stream.upload_async(&mut four, three).expect_err("the lengths differ");
    assert_eq!(failed.error().kind(), InvalidInput);
    let three = failed.into_value().ok_or("the buffer is lost")?;
    assert_eq!(*three, [1; 3]);
    refused(gpu.stream.download_async(three, &four), InvalidInput, &["has 3", "source 4"]);
    Ok(())
}

fn a_shortened_buffer_copies_only_its_length() -> Outcome {
    let gpu = Gpu::new()?;
    let mut host = PinnedBuffer::from_slice(&gpu.device, &[1u8; 4])?;
    host.set_len(2)?;
    let mut host = gpu.stream.download_async(host, &gpu.stream.upload(&[7, 8])?)?.wait()?;
    refused(host.set_len(5), InvalidInput, &["capacity of 4"]);
    host.set_len(host.capacity())?;
    assert_eq!(*host, [7, 8, 1, 1]);
    Ok(())
}

fn a_dropped_or_cancelled_upload_still_delivers() -> Outcome {
    let gpu = Gpu::new()?;
    for polled in [false, true] {
        let (data, mut buffer) = (random(LEN, 2 + u64::from(polled)), gpu.stream.zeros(LEN)?);
        let pinned = PinnedBuffer::from_slice(&gpu.device, &data)?;
        gpu.spin(&gpu.stream, SLOW * 2)?;
        let mut transfer = gpu.stream.upload_async(&mut buffer, pinned)?;
        if polled {
            drop(Pin::new(&mut transfer).poll(&mut Context::from_waker(Waker::noop())));
        }
        drop(transfer);
        // This would wipe the source, had it gone back to the pool already.
        let _heir = PinnedBuffer::<u8>::zeros(&gpu.device, LEN)?;
        assert_same(&gpu.stream.download(&buffer)?, &data, polled);
    }
    Ok(())
}

fn a_dropped_download_writes_to_no_later_buffer() -> Outcome {
    let gpu = Gpu::new()?;
    let (ones, pinned) =
        (gpu.stream.upload(&vec![1u8; LEN])?, PinnedBuffer::zeros(&gpu.device, LEN)?);
    let address = pinned.as_ptr();
    gpu.spin(&gpu.stream, SLOW * 2)?;
    drop(gpu.stream.download_async(pinned, &ones)?);
    let heir = PinnedBuffer::<u8>::zeros(&gpu.device, LEN)?;
    gpu.stream.synchronize()?;
    assert_same(&heir, &vec![0; LEN], "the later buffer");
    let reused = PinnedBuffer::<u8>::zeros(&gpu.device, LEN)?;
    assert!([heir.as_ptr(), reused.as_ptr()].contains(&address), "the pages were leaked");
    Ok(())
}

fn a_forgotten_transfer_only_leaks() -> Outcome {
    let (gpu, data) = (Gpu::new()?, random(LEN, 4));
    let (mut buffer, pinned) =
        (gpu.stream.zeros(LEN)?, PinnedBuffer::from_slice(&gpu.device, &data)?);
    gpu.spin(&gpu.stream, SLOW * 2)?;
    std::mem::forget(gpu.stream.upload_async(&mut buffer, pinned)?);
    let _heir = PinnedBuffer::<u8>::zeros(&gpu.device, LEN)?;
    assert_same(&gpu.new_stream()?.download(&buffer)?, &data, "the upload");
    Ok(())
}
