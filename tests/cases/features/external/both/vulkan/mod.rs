//! A peer that moves frames with Vulkan's queue, between host memory and an exported buffer or image.

pub mod device;

use std::os::fd::{FromRawFd, OwnedFd};

use ash::vk;
use cuda_tests::rig::PATIENCE;
use device::{Allocation, MEMORY_HANDLE, SEMAPHORE_HANDLE, Vulkan};

use super::peer::{BUFFER_OFFSET, Peer, Storage, WIDTH, Which, frame_len, height};

const EXTERNAL: u32 = vk::QUEUE_FAMILY_EXTERNAL;
const ALL_COMMANDS: vk::PipelineStageFlags = vk::PipelineStageFlags::ALL_COMMANDS;
const LAYOUT: vk::ImageLayout = vk::ImageLayout::GENERAL;

/// The exported frame.
#[derive(Clone, Copy)]
enum Frame {
    Buffer(vk::Buffer),
    Image(vk::Image),
}

/// What a barrier does to the frame, besides ordering all memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Handover {
    /// Vulkan takes the frame without its contents.
    Discard,
    ToCuda,
    FromCuda,
}

pub struct VulkanPeer {
    vulkan: &'static Vulkan,
    allocation: Allocation,
    /// For each [`Which`].
    semaphores: [vk::Semaphore; 3],
    outgoing: *mut u32,
    incoming: *mut u32,
    send: vk::CommandBuffer,
    receive: vk::CommandBuffer,
    received: vk::Fence,
}

// SAFETY: only this value uses its mapped memory.
unsafe impl Send for VulkanPeer {}

fn extent() -> vk::Extent3D {
    vk::Extent3D { width: WIDTH as u32, height: height() as u32, depth: 1 }
}

fn whole_image() -> [vk::BufferImageCopy; 1] {
    let layers = vk::ImageSubresourceLayers::default()
        .aspect_mask(vk::ImageAspectFlags::COLOR)
        .layer_count(1);
    [vk::BufferImageCopy::default().image_subresource(layers).image_extent(extent())]
}

/// Each method records commands. `commands` is being recorded, and `host` holds one frame.
impl Frame {
    fn barrier(self, vulkan: &Vulkan, commands: vk::CommandBuffer, handover: Handover) {
        let [from, to] = match handover {
            Handover::Discard => [vk::QUEUE_FAMILY_IGNORED; 2],
            Handover::ToCuda => [vulkan.family, EXTERNAL],
            Handover::FromCuda => [EXTERNAL, vulkan.family],
        };
        let any = vk::AccessFlags::MEMORY_READ | vk::AccessFlags::MEMORY_WRITE;
        let mut buffers = Vec::new();
        let mut images = Vec::new();
        match self {
            Self::Buffer(buffer) => buffers.push(vk::BufferMemoryBarrier {
                src_access_mask: any,
                dst_access_mask: any,
                src_queue_family_index: from,
                dst_queue_family_index: to,
                buffer,
                size: vk::WHOLE_SIZE,
                ..Default::default()
            }),
            Self::Image(image) => images.push(vk::ImageMemoryBarrier {
                src_access_mask: any,
                dst_access_mask: any,
                old_layout: if handover == Handover::Discard {
                    vk::ImageLayout::UNDEFINED
                } else {
                    LAYOUT
                },
                new_layout: LAYOUT,
                src_queue_family_index: from,
                dst_queue_family_index: to,
                image,
                subresource_range: vk::ImageSubresourceRange::default()
                    .aspect_mask(vk::ImageAspectFlags::COLOR)
                    .level_count(1)
                    .layer_count(1),
                ..Default::default()
            }),
        }
        let flags = vk::DependencyFlags::empty();
        // SAFETY: the commands are being recorded, and the frame is alive.
        unsafe {
            let device = &vulkan.device;
            device.cmd_pipeline_barrier(
                commands,
                ALL_COMMANDS,
                ALL_COMMANDS,
                flags,
                &[],
                &buffers,
                &images,
            );
        }
    }

    fn write(self, vulkan: &Vulkan, commands: vk::CommandBuffer, host: vk::Buffer) {
        let device = &vulkan.device;
        let part =
            vk::BufferCopy::default().dst_offset(BUFFER_OFFSET as u64).size(4 * frame_len() as u64);
        self.barrier(vulkan, commands, Handover::Discard);
        // SAFETY: the commands are being recorded, and both sides hold a frame.
        unsafe {
            match self {
                Self::Buffer(buffer) => device.cmd_copy_buffer(commands, host, buffer, &[part]),
                Self::Image(image) => {
                    device.cmd_copy_buffer_to_image(commands, host, image, LAYOUT, &whole_image());
                }
            }
        }
        self.barrier(vulkan, commands, Handover::ToCuda);
    }

    fn read(self, vulkan: &Vulkan, commands: vk::CommandBuffer, host: vk::Buffer) {
        let device = &vulkan.device;
        let part =
            vk::BufferCopy::default().src_offset(BUFFER_OFFSET as u64).size(4 * frame_len() as u64);
        let to_host = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::TRANSFER_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ);
        self.barrier(vulkan, commands, Handover::FromCuda);
        // SAFETY: the commands are being recorded, and both sides hold a frame.
        unsafe {
            match self {
                Self::Buffer(buffer) => device.cmd_copy_buffer(commands, buffer, host, &[part]),
                Self::Image(image) => {
                    device.cmd_copy_image_to_buffer(commands, image, LAYOUT, host, &whole_image());
                }
            }
            let flags = vk::DependencyFlags::empty();
            let stage = vk::PipelineStageFlags::HOST;
            device.cmd_pipeline_barrier(commands, ALL_COMMANDS, stage, flags, &[to_host], &[], &[]);
        }
    }
}

impl VulkanPeer {
    pub fn new(uuid: [u8; 16], storage: Storage) -> Self {
        use vk::SemaphoreType as Kind;

        let vulkan = Vulkan::get(uuid);
        let (frame, allocation) = match storage {
            Storage::Buffer => {
                let (buffer, memory) = vulkan.exportable_buffer(BUFFER_OFFSET + 4 * frame_len());
                (Frame::Buffer(buffer), memory)
            }
            Storage::Image => {
                let (image, memory) = vulkan.exportable_image(extent());
                (Frame::Image(image), memory)
            }
        };
        let (outgoing_buffer, outgoing) = vulkan.host_buffer(frame_len());
        let (incoming_buffer, incoming) = vulkan.host_buffer(frame_len());
        Self {
            vulkan,
            allocation,
            semaphores: [Kind::TIMELINE, Kind::BINARY, Kind::BINARY]
                .map(|kind| vulkan.exportable_semaphore(kind)),
            outgoing,
            incoming,
            send: vulkan.commands(|commands| frame.write(vulkan, commands, outgoing_buffer)),
            receive: vulkan.commands(|commands| frame.read(vulkan, commands, incoming_buffer)),
            // SAFETY: the description is complete.
            received: unsafe { vulkan.device.create_fence(&Default::default(), None) }.unwrap(),
        }
    }

    fn submit(&self, info: vk::SubmitInfo<'_>, fence: vk::Fence) {
        let queue = self.vulkan.queue.lock().unwrap();
        // SAFETY: the queue is locked. Cases send and receive in turn, so the commands are not pending.
        unsafe { self.vulkan.device.queue_submit(*queue, &[info], fence) }.expect("vkQueueSubmit");
    }
}

impl Peer for VulkanPeer {
    fn export_memory(&self) -> (OwnedFd, usize) {
        let Allocation { memory, bytes } = self.allocation;
        let info = vk::MemoryGetFdInfoKHR::default().memory(memory).handle_type(MEMORY_HANDLE);
        // SAFETY: the memory is exportable, and each export is a new file descriptor.
        unsafe {
            let fd = self.vulkan.memory_fds.get_memory_fd(&info).expect("vkGetMemoryFdKHR");
            (OwnedFd::from_raw_fd(fd), bytes as usize)
        }
    }

    fn export_semaphore(&self, which: Which) -> OwnedFd {
        let info = vk::SemaphoreGetFdInfoKHR::default()
            .semaphore(self.semaphores[which as usize])
            .handle_type(SEMAPHORE_HANDLE);
        // SAFETY: the semaphore is exportable, and each export is a new file descriptor.
        unsafe {
            let fd = self.vulkan.semaphore_fds.get_semaphore_fd(&info);
            OwnedFd::from_raw_fd(fd.expect("vkGetSemaphoreFdKHR"))
        }
    }

    fn send(&mut self, frame: &[u32], signal: Which, value: u64) {
        assert_eq!(frame.len(), frame_len());
        // SAFETY: the mapping holds a frame, and the last one has been received.
        unsafe { self.outgoing.copy_from_nonoverlapping(frame.as_ptr(), frame.len()) };
        let commands = [self.send];
        let semaphores = [self.semaphores[signal as usize]];
        let values = [value];
        let mut values =
            vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default()
            .command_buffers(&commands)
            .signal_semaphores(&semaphores)
            .push_next(&mut values);
        self.submit(info, vk::Fence::null());
    }

    fn receive(&mut self, wait: Which, value: u64) -> Vec<u32> {
        let commands = [self.receive];
        let semaphores = [self.semaphores[wait as usize]];
        let values = [value];
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&values);
        let info = vk::SubmitInfo::default()
            .command_buffers(&commands)
            .wait_semaphores(&semaphores)
            .wait_dst_stage_mask(&[ALL_COMMANDS])
            .push_next(&mut values);
        self.submit(info, self.received);
        let device = &self.vulkan.device;
        // SAFETY: only this value uses the fence. Once it has passed, the mapping holds a frame.
        unsafe {
            let waited = device.wait_for_fences(&[self.received], true, PATIENCE.as_nanos() as u64);
            assert_eq!(waited, Ok(()), "Vulkan waits for {wait:?} to be signalled with {value}");
            device.reset_fences(&[self.received]).unwrap();
            std::slice::from_raw_parts(self.incoming, frame_len()).to_vec()
        }
    }

    fn timeline_value(&self) -> u64 {
        let timeline = self.semaphores[Which::Timeline as usize];
        // SAFETY: it is a timeline semaphore of this device.
        unsafe { self.vulkan.device.get_semaphore_counter_value(timeline) }.unwrap()
    }
}
