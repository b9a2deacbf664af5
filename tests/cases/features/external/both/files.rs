//! The stand-in's other API, whose memory and semaphores are files.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use cuda_tests::rig::PATIENCE;

use super::peer::{BUFFER_OFFSET, Peer, Storage, Which, frame_len};

pub struct Files {
    memory: File,
    offset: usize,
    /// For each [`Which`].
    semaphores: [File; 3],
}

pub fn zeroed_file(bytes: usize) -> File {
    let file = tempfile::tempfile().unwrap();
    file.set_len(bytes as u64).unwrap();
    file
}

impl Files {
    pub fn new(storage: Storage) -> Self {
        let offset = if storage == Storage::Buffer { BUFFER_OFFSET } else { 0 };
        let memory = zeroed_file(offset + 4 * frame_len());
        Self { memory, offset, semaphores: std::array::from_fn(|_| zeroed_file(8)) }
    }

    fn load(&self, which: Which) -> u64 {
        let mut bytes = [0; 8];
        self.semaphores[which as usize].read_exact_at(&mut bytes, 0).unwrap();
        u64::from_ne_bytes(bytes)
    }

    fn store(&self, which: Which, value: u64) {
        self.semaphores[which as usize].write_all_at(&value.to_ne_bytes(), 0).unwrap();
    }
}

impl Peer for Files {
    fn export_memory(&self) -> (OwnedFd, usize) {
        (self.memory.try_clone().unwrap().into(), self.offset + 4 * frame_len())
    }

    fn export_semaphore(&self, which: Which) -> OwnedFd {
        self.semaphores[which as usize].try_clone().unwrap().into()
    }

    fn send(&mut self, frame: &[u32], signal: Which, value: u64) {
        self.memory.write_all_at(bytemuck::cast_slice(frame), self.offset as u64).unwrap();
        self.store(signal, if signal == Which::Timeline { value } else { 1 });
    }

    fn receive(&mut self, wait: Which, value: u64) -> Vec<u32> {
        let start = Instant::now();
        while self.load(wait) < value.max(1) {
            assert!(start.elapsed() < PATIENCE, "{wait:?} was not signalled with {value}");
            std::thread::sleep(Duration::from_micros(200));
        }
        if wait != Which::Timeline {
            self.store(wait, 0);
        }
        let mut frame = vec![0; frame_len()];
        let bytes = bytemuck::cast_slice_mut(&mut frame);
        self.memory.read_exact_at(bytes, self.offset as u64).unwrap();
        frame
    }

    fn timeline_value(&self) -> u64 {
        self.load(Which::Timeline)
    }
}
