//! A CUDA stream that is released by an OpenCL event.
//!
//! `cargo run --release --features opencl --example opencl_gate`

use std::error::Error;
use std::ptr::{null, null_mut};
use std::time::Duration;

use cuda_rt::opencl::{Event, UserEvent};
use cuda_rt::{Device, ExecutionStatus, Stream};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, get_all_devices};
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_WRITE_ONLY};
use opencl3::program::Program;

const SOURCE: &str = "kernel void answer(global uint* out) { *out = 6 * 7; }";

fn main() -> Result<(), Box<dyn Error>> {
    let stream = Stream::new(&Device::new(0)?)?;
    let mut numbers = stream.zeros::<u32>(4)?;
    stream.synchronize()?;

    // An OpenCL kernel, made with any OpenCL library. A user event keeps it from starting.
    let devices = [CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL].map(get_all_devices);
    let device = devices.into_iter().flatten().flatten().next().ok_or("OpenCL has no device")?;
    let context = Context::from_device(&device.into())?;
    let queue = CommandQueue::create_default(&context, 0)?;
    let program = Program::create_and_build_from_source(&context, SOURCE, "")?;
    let kernel = Kernel::create(&program, "answer")?;
    // SAFETY: the context is alive, and the buffer has no host memory.
    let (start, out) = unsafe {
        let out = Buffer::<u32>::create(&context, CL_MEM_WRITE_ONLY, 1, null_mut())?;
        (UserEvent::new(context.get())?, out)
    };
    // SAFETY: the kernel writes one word, and its event and queue are alive.
    let answered = unsafe {
        kernel.set_arg(0, &out)?;
        let after = [start.event().as_raw()];
        let theirs = queue.enqueue_nd_range_kernel(kernel.get(), 1, null(), &1, null(), &after)?;
        Event::from_raw(theirs.get())?
    };

    // CUDA work behind a gate, which opens when the OpenCL kernel ends. An async task would
    // `.await` the event in place of this thread.
    let gate = stream.gate()?.into_send();
    let (fill, ()) = stream.track(|stream| stream.fill(&mut numbers, 7))?;
    let release = std::thread::spawn({
        let answered = answered.clone();
        move || answered.wait().inspect(|()| gate.open())
    });

    std::thread::sleep(Duration::from_millis(50));
    let report = |when: &str, expected| {
        let (opencl, cuda) = (answered.status(), fill.status());
        println!("{when}: OpenCL is {opencl}, CUDA is {cuda}");
        assert_eq!((opencl, cuda), (expected, expected));
    };
    report("held", ExecutionStatus::Queued);

    start.complete()?;
    fill.wait_timeout(Duration::from_secs(10))?;
    report("released", ExecutionStatus::Complete);
    release.join().expect("the thread does not panic")?;

    let mut answer = [0];
    // SAFETY: the read blocks, and both sides have one word.
    unsafe { queue.enqueue_read_buffer(&out, opencl3::types::CL_BLOCKING, 0, &mut answer, &[]) }?;
    assert_eq!((answer, stream.download(&numbers)?), ([42], vec![7; 4]));
    Ok(())
}
