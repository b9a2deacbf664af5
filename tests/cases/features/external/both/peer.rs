//! The other API, as a case sees it: Vulkan on a GPU, and files on the stand-in.

use std::os::fd::OwnedFd;

use cuda_rt::external::{
    Image, Memory, MemoryHandle, Semaphore, SemaphoreHandle, import_array, import_buffer,
};
use cuda_rt::texture::{Array, Shape};
use cuda_rt::{Device, DeviceBuffer, Result};

use super::files::Files;
use super::vulkan::VulkanPeer;

/// No power of two, so that a wrong tiling shows.
pub const WIDTH: usize = 200;
/// Where the frame starts in a buffer's memory.
pub const BUFFER_OFFSET: usize = 1024;

/// The stand-in's arrays have one row.
pub fn height() -> usize {
    if cuda_tests::is_on_stand_in() { 1 } else { 120 }
}

pub fn frame_len() -> usize {
    WIDTH * height()
}

/// What holds a peer's frame of `u32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Buffer,
    /// One that Vulkan could render to, in a dedicated allocation.
    Image,
}

/// One of a peer's semaphores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Which {
    Timeline,
    BinaryToCuda,
    BinaryFromCuda,
}

pub trait Peer: Send {
    /// A new handle of the frame's memory, and that memory's size.
    fn export_memory(&self) -> (OwnedFd, usize);

    /// A new handle of a semaphore.
    fn export_semaphore(&self, which: Which) -> OwnedFd;

    /// Writes the frame, and then signals. That may happen after the call has returned.
    fn send(&mut self, frame: &[u32], signal: Which, value: u64);

    /// Waits for a semaphore, and then reads the frame.
    fn receive(&mut self, wait: Which, value: u64) -> Vec<u32>;

    fn timeline_value(&self) -> u64;
}

pub fn peer(device: &Device, storage: Storage) -> Box<dyn Peer> {
    if cuda_tests::is_on_stand_in() {
        Box::new(Files::new(storage))
    } else {
        Box::new(VulkanPeer::new(device.uuid(), storage))
    }
}

/// Each case keeps the promises of these imports: it uses the frame only in its turn.
impl dyn Peer {
    pub fn memory(&self) -> Memory {
        let (fd, bytes) = self.export_memory();
        Memory::new(MemoryHandle::OpaqueFd(fd), bytes)
    }

    pub fn buffer(&self, device: &Device) -> Result<DeviceBuffer<u32>> {
        // SAFETY: the peer has exported this memory, on this device.
        unsafe { import_buffer(device, self.memory(), BUFFER_OFFSET, frame_len()) }
    }

    pub fn array(&self, device: &Device) -> Result<Array<u32>> {
        let image = Image::new(Shape::D2 { width: WIDTH, height: height() }).color_attachment();
        // SAFETY: the peer has exported such an image, on this device.
        unsafe { import_array(device, self.memory().dedicated(), image) }
    }

    pub fn semaphore(&self, device: &Device, which: Which) -> Result<Semaphore> {
        let fd = self.export_semaphore(which);
        let handle = match which {
            Which::Timeline => SemaphoreHandle::TimelineFd(fd),
            Which::BinaryToCuda | Which::BinaryFromCuda => SemaphoreHandle::BinaryFd(fd),
        };
        // SAFETY: the peer has exported such a semaphore, on this device.
        unsafe { Semaphore::import(device, handle) }
    }
}
