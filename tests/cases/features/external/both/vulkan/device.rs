//! A headless Vulkan device, and the objects that a peer makes on it. None is destroyed, since each case
//! has a process of its own.

use std::sync::{Mutex, OnceLock};

use ash::{khr, vk};

pub const MEMORY_HANDLE: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD;
pub const SEMAPHORE_HANDLE: vk::ExternalSemaphoreHandleTypeFlags =
    vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD;

pub struct Vulkan {
    _loader: ash::Entry,
    pub device: ash::Device,
    pub memory_fds: khr::external_memory_fd::Device,
    pub semaphore_fds: khr::external_semaphore_fd::Device,
    pub family: u32,
    pub queue: Mutex<vk::Queue>,
    memory_types: Vec<vk::MemoryType>,
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub memory: vk::DeviceMemory,
    pub bytes: u64,
}

pub fn load() -> Result<ash::Entry, String> {
    // SAFETY: the Vulkan loader's initialisers are sound.
    unsafe { ash::Entry::load() }.map_err(|error| format!("needs the Vulkan loader: {error}"))
}

fn find_gpu(instance: &ash::Instance, uuid: [u8; 16]) -> vk::PhysicalDevice {
    let mut seen = Vec::new();
    // SAFETY: the instance is alive.
    for gpu in unsafe { instance.enumerate_physical_devices() }.expect("Vulkan's devices") {
        let mut id = vk::PhysicalDeviceIDProperties::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut id);
        // SAFETY: the device is this instance's.
        unsafe { instance.get_physical_device_properties2(gpu, &mut properties) };
        if id.device_uuid == uuid {
            return gpu;
        }
        seen.push(id.device_uuid);
    }
    panic!("CUDA's device is {uuid:x?}, and Vulkan has only {seen:x?}; set VK_DRIVER_FILES");
}

impl Vulkan {
    /// The one device of this process, on the GPU that has this UUID.
    pub fn get(uuid: [u8; 16]) -> &'static Self {
        static VULKAN: OnceLock<Vulkan> = OnceLock::new();
        VULKAN.get_or_init(|| Self::new(uuid))
    }

    fn new(uuid: [u8; 16]) -> Self {
        let loader = load().unwrap();
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        // SAFETY: the description is complete, and the loader is kept.
        let instance = unsafe { loader.create_instance(&info, None) }
            .expect("a Vulkan instance; if no driver is found, set VK_DRIVER_FILES");
        let gpu = find_gpu(&instance, uuid);
        // SAFETY: the device is this instance's.
        let families = unsafe { instance.get_physical_device_queue_family_properties(gpu) };
        let can_draw = |family: &vk::QueueFamilyProperties| {
            family.queue_flags.contains(vk::QueueFlags::GRAPHICS)
        };
        let family = families.iter().position(can_draw).expect("a graphics queue") as u32;

        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&[1.0])];
        let extensions =
            [khr::external_memory_fd::NAME.as_ptr(), khr::external_semaphore_fd::NAME.as_ptr()];
        let mut features = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .push_next(&mut features);
        // SAFETY: the description is complete, and has that one queue.
        unsafe {
            let device = instance.create_device(gpu, &info, None).expect("a Vulkan device");
            let memory = instance.get_physical_device_memory_properties(gpu);
            Self {
                _loader: loader,
                memory_fds: khr::external_memory_fd::Device::new(&instance, &device),
                semaphore_fds: khr::external_semaphore_fd::Device::new(&instance, &device),
                family,
                queue: Mutex::new(device.get_device_queue(family, 0)),
                memory_types: memory.memory_types_as_slice().to_vec(),
                device,
            }
        }
    }

    fn allocate(
        &self,
        needs: vk::MemoryRequirements,
        flags: vk::MemoryPropertyFlags,
        info: vk::MemoryAllocateInfo<'_>,
    ) -> Allocation {
        let suits = |index: &usize| {
            let is_allowed = needs.memory_type_bits & (1 << index) != 0;
            is_allowed && self.memory_types[*index].property_flags.contains(flags)
        };
        let index = (0..self.memory_types.len()).find(suits).expect("a type of memory");
        let info = info.allocation_size(needs.size).memory_type_index(index as u32);
        // SAFETY: the description is complete.
        let memory = unsafe { self.device.allocate_memory(&info, None) }.expect("Vulkan memory");
        Allocation { memory, bytes: needs.size }
    }

    fn buffer_info<'a>(bytes: usize) -> vk::BufferCreateInfo<'a> {
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        vk::BufferCreateInfo::default().size(bytes as u64).usage(usage)
    }

    /// A buffer, and its elements on the host.
    pub fn host_buffer(&self, len: usize) -> (vk::Buffer, *mut u32) {
        let flags = vk::MemoryPropertyFlags::HOST_VISIBLE | vk::MemoryPropertyFlags::HOST_COHERENT;
        // SAFETY: the memory is made to the buffer's requirements, and the host can map it.
        unsafe {
            let buffer = self.device.create_buffer(&Self::buffer_info(4 * len), None).unwrap();
            let needs = self.device.get_buffer_memory_requirements(buffer);
            let Allocation { memory, bytes } = self.allocate(needs, flags, Default::default());
            self.device.bind_buffer_memory(buffer, memory, 0).unwrap();
            let start = self.device.map_memory(memory, 0, bytes, Default::default()).unwrap();
            (buffer, start.cast())
        }
    }

    pub fn exportable_buffer(&self, bytes: usize) -> (vk::Buffer, Allocation) {
        let mut external =
            vk::ExternalMemoryBufferCreateInfo::default().handle_types(MEMORY_HANDLE);
        let info = Self::buffer_info(bytes).push_next(&mut external);
        let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(MEMORY_HANDLE);
        let memory_info = vk::MemoryAllocateInfo::default().push_next(&mut export);
        // SAFETY: the memory is made to the buffer's requirements.
        unsafe {
            let buffer = self.device.create_buffer(&info, None).expect("an exportable buffer");
            let needs = self.device.get_buffer_memory_requirements(buffer);
            let allocation =
                self.allocate(needs, vk::MemoryPropertyFlags::DEVICE_LOCAL, memory_info);
            self.device.bind_buffer_memory(buffer, allocation.memory, 0).unwrap();
            (buffer, allocation)
        }
    }

    /// An image of `u32` that could be rendered to, in a dedicated allocation.
    pub fn exportable_image(&self, extent: vk::Extent3D) -> (vk::Image, Allocation) {
        use vk::ImageUsageFlags as Usage;

        let mut external = vk::ExternalMemoryImageCreateInfo::default().handle_types(MEMORY_HANDLE);
        let info = vk::ImageCreateInfo::default()
            .image_type(vk::ImageType::TYPE_2D)
            .format(vk::Format::R32_UINT)
            .extent(extent)
            .mip_levels(1)
            .array_layers(1)
            .samples(vk::SampleCountFlags::TYPE_1)
            .tiling(vk::ImageTiling::OPTIMAL)
            .usage(
                Usage::TRANSFER_SRC
                    | Usage::TRANSFER_DST
                    | Usage::STORAGE
                    | Usage::COLOR_ATTACHMENT,
            )
            .push_next(&mut external);
        // SAFETY: the memory is made to the image's requirements, and for that image.
        unsafe {
            let image = self.device.create_image(&info, None).expect("an exportable image");
            let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(MEMORY_HANDLE);
            let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().image(image);
            let info =
                vk::MemoryAllocateInfo::default().push_next(&mut export).push_next(&mut dedicated);
            let needs = self.device.get_image_memory_requirements(image);
            let allocation = self.allocate(needs, vk::MemoryPropertyFlags::DEVICE_LOCAL, info);
            self.device.bind_image_memory(image, allocation.memory, 0).unwrap();
            (image, allocation)
        }
    }

    pub fn exportable_semaphore(&self, kind: vk::SemaphoreType) -> vk::Semaphore {
        let mut export = vk::ExportSemaphoreCreateInfo::default().handle_types(SEMAPHORE_HANDLE);
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(kind);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut export).push_next(&mut kind);
        // SAFETY: the description is complete.
        unsafe { self.device.create_semaphore(&info, None) }.expect("an exportable semaphore")
    }

    /// Commands that may be submitted many times. `record` adds them.
    pub fn commands(&self, record: impl FnOnce(vk::CommandBuffer)) -> vk::CommandBuffer {
        let pool_info = vk::CommandPoolCreateInfo::default().queue_family_index(self.family);
        // SAFETY: only this thread has the pool and its one buffer.
        unsafe {
            let pool = self.device.create_command_pool(&pool_info, None).unwrap();
            let info =
                vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            let commands = self.device.allocate_command_buffers(&info).unwrap()[0];
            self.device.begin_command_buffer(commands, &Default::default()).unwrap();
            record(commands);
            self.device.end_command_buffer(commands).unwrap();
            commands
        }
    }
}
