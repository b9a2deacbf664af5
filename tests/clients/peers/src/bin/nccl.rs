//! NCCL, through cudarc, runs an all-reduce of one rank on our buffers and our stream.

use std::error::Error;

use cuda_rt::{Device, Loan, Stream};
use cudarc::nccl::result::{self as nccl, NcclError};
use cudarc::nccl::sys::ncclDataType_t::ncclFloat32;
use cudarc::nccl::sys::ncclRedOp_t::ncclSum;

const LEN: usize = 1 << 20;

fn explain(error: NcclError) -> String {
    format!("NCCL failed with {:?}; NCCL_DEBUG=WARN says why", error.0)
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::new(0)?;
    let (stream, other) = (Stream::new(&device)?, Stream::new(&device)?);
    let mut ranks = std::ptr::null_mut();
    // SAFETY: there is one output for the one device.
    unsafe { nccl::comm_init_all(&mut ranks, 1, &0) }.map_err(explain)?;

    let mut ballast = other.alloc::<u8>(1 << 30)?;
    for step in 1..=2 {
        let expected: Vec<_> = (0..LEN).map(|i| (i * step) as f32).collect();
        let staged = other.upload(&expected)?;
        let (mut part, mut sum) = (other.zeros::<f32>(LEN)?, stream.zeros::<f32>(LEN)?);
        // The input is written late and on another stream, so NCCL must wait for it.
        (0..100).try_for_each(|_| other.fill(&mut ballast, 0))?;
        other.copy(&mut part, &staged)?;

        let loans = [Loan::write(&mut sum), Loan::read(&part)];
        // SAFETY: the communicator is live, and both buffers have `LEN` floats.
        let queued = stream.lend_waiting(loans, |stream, [sum, part]| unsafe {
            nccl::all_reduce(part as _, sum as _, LEN, ncclFloat32, ncclSum, ranks, stream.cast())
        })?;
        queued.map_err(explain)?;
        drop(part);
        assert!(other.download(&sum)? == expected, "the sum of step {step} is wrong");
    }
    println!("NCCL's all-reduce of one rank gives its input");

    // SAFETY: the communicator's work has ended, and it is not used again.
    unsafe { nccl::comm_destroy(ranks) }.map_err(explain)?;
    Ok(())
}
