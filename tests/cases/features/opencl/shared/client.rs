//! An ordinary user of the `opencl3` crate, whose events the cases adopt.

use std::error::Error;
use std::ptr;

use cuda_rt::opencl::{Event, UserEvent};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device};
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_COPY_HOST_PTR};
use opencl3::platform::{Platform, get_platforms};
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SOURCE: &str = "
    kernel void increment(global uint* word) { *word += 1; }
    kernel void spin(global volatile uint* word) { while (*word == 0) {} }";

/// The first platform with `name` in its name.
pub fn platform(name: &str) -> std::result::Result<Platform, String> {
    let mut platforms = get_platforms().unwrap_or_default().into_iter();
    platforms
        .find(|platform| platform.name().is_ok_and(|it| it.contains(name)))
        .ok_or(format!("needs the OpenCL platform {name:?}"))
}

pub struct Client {
    pub queue: CommandQueue,
    pub context: Context,
    pub is_nvidia: bool,
}

impl Client {
    pub fn new(platform_name: &str) -> Result<Self> {
        let devices = platform(platform_name)?.get_devices(CL_DEVICE_TYPE_ALL)?;
        let context = Context::from_device(&Device::new(devices[0]))?;
        let queue = CommandQueue::create_default(&context, 0)?;
        Ok(Self { queue, context, is_nvidia: platform_name == "NVIDIA" })
    }

    pub fn user_event(&self) -> cuda_rt::Result<UserEvent> {
        // SAFETY: the context is alive.
        unsafe { UserEvent::new(self.context.get()) }
    }

    /// One zero word.
    pub fn word(&self) -> Result<Buffer<u32>> {
        let zero = (&mut 0_u32 as *mut u32).cast();
        // SAFETY: `zero` is one word, which is copied at once.
        Ok(unsafe { Buffer::create(&self.context, CL_MEM_COPY_HOST_PTR, 1, zero) }?)
    }

    /// Queues a kernel behind `after`, with no flush, and releases the client's own event.
    pub fn launch(&self, name: &str, word: &Buffer<u32>, after: &[&Event]) -> Result<Event> {
        let program = Program::create_and_build_from_source(&self.context, SOURCE, "")?;
        let kernel = Kernel::create(&program, name)?;
        let after: Vec<_> = after.iter().map(|event| event.as_raw()).collect();
        let (queue, none) = (&self.queue, ptr::null());
        // SAFETY: each kernel takes one word, and the event and its queue are alive.
        unsafe {
            kernel.set_arg(0, word)?;
            let theirs = queue.enqueue_nd_range_kernel(kernel.get(), 1, none, &1, none, &after)?;
            Ok(Event::from_raw(theirs.get())?)
        }
    }

    /// Reads through a new queue, which does not wait for the commands of the first.
    pub fn read(&self, word: &Buffer<u32>) -> Result<u32> {
        let queue = CommandQueue::create_default(&self.context, 0)?;
        let mut value = [0];
        // SAFETY: the read blocks, and both sides have one word.
        unsafe { queue.enqueue_read_buffer(word, CL_BLOCKING, 0, &mut value, &[]) }?;
        Ok(value[0])
    }
}
