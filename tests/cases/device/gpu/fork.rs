//! A child that is forked while CUDA is in use.

use std::ptr::read;

use cuda_rt::ErrorKind::Forked;
use cuda_rt::nvrtc::Program;
use cuda_rt::{Device, PinnedBuffer};
use cuda_tests::{Case, Outcome, cases};

use crate::support::{Gpu, SLOW, refused, stirred};

pub fn cases() -> Vec<Case> {
    cases![
        a_child_is_refused_and_the_parent_goes_on.unsanitized(),
        a_child_of_a_process_that_compiled_works_or_is_told_why_not.unsanitized()
    ]
}

fn a_child_is_refused_and_the_parent_goes_on() -> Outcome {
    let gpu = Gpu::new()?;
    let (mut buffer, pinned) = (gpu.stream.upload(&[3u32])?, PinnedBuffer::zeros(&gpu.device, 1)?);
    gpu.spin(&gpu.stream, SLOW)?;
    gpu.stir(&gpu.stream, buffer.view_mut(), 1)?;
    let (transfer, event) = (gpu.stream.download_async(pinned, &buffer)?, gpu.stream.record()?);

    in_child(|| {
        for result in [
            Device::new(0).map(drop),
            gpu.new_stream().map(drop),
            gpu.stream.synchronize(),
            gpu.stream.download(&buffer).map(drop),
            gpu.stream.upload(&[1u8]).map(drop),
            gpu.stir(&gpu.stream, buffer.view_mut(), 2),
            PinnedBuffer::<u8>::zeros(&gpu.device, 1).map(drop),
            event.wait(),
            cuda_tests::block_on(&event),
        ] {
            refused(result, Forked, &["fork"]);
        }
        // SAFETY: the child ends without dropping the originals.
        drop(unsafe { (read(&buffer), read(&transfer), read(&event), read(&gpu)) });
    });
    assert_eq!(*transfer.wait()?, [stirred(3, 1)]);
    Ok(())
}

/// NVRTC starts the driver from 12.9 on.
fn a_child_of_a_process_that_compiled_works_or_is_told_why_not() -> Outcome {
    Program::new("__global__ void nothing() {}").compile("sm_90")?;
    in_child(|| match Device::new(0) {
        Ok(device) => assert!(!device.name().is_empty()),
        refusal => drop(refused(refusal, Forked, &["fork before compiling"])),
    });
    Ok(Device::new(0).map(drop)?)
}

/// Runs `work` in a forked child, which must end well.
fn in_child(work: impl FnOnce()) {
    // SAFETY: only the driver has other threads, and the child takes none of its locks.
    let child = unsafe { libc::fork() };
    if child == 0 {
        work();
        // SAFETY: it ends the process.
        unsafe { libc::_exit(0) };
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child's wait status");
}
