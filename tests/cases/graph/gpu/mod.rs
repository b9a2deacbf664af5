//! Graphs.

mod capture;
mod conditional;
mod failures;
mod lifetime;
mod nodes;
mod survivors;
mod update;

use std::ops::Deref;

use cuda_rt::{DeviceBuffer, Graph, Kernel, LaunchConfig, Result, Stream, ViewMut};
use cuda_tests::Case;

use crate::support::{Gpu, stirred};

pub fn cases() -> Vec<Case> {
    [
        capture::cases(),
        conditional::cases(),
        failures::cases(),
        lifetime::cases(),
        nodes::cases(),
        survivors::cases(),
        update::cases(),
    ]
    .concat()
}

/// The shared fixture, with two more of its kernels.
struct Rig {
    gpu: Gpu,
    add: Kernel,
    mix: Kernel,
}

impl Rig {
    fn new() -> Result<Self> {
        let gpu = Gpu::new()?;
        Ok(Self { add: gpu.module.kernel("add")?, mix: gpu.module.kernel("mix")?, gpu })
    }

    /// Takes 1 from a counter.
    fn count_down(&self, stream: &Stream, counter: ViewMut<'_, u32>) -> Result<()> {
        let len = counter.len() as u32;
        // SAFETY: the arguments have the kernel's types, and it stays below `len`.
        unsafe { stream.launch(&self.add, LaunchConfig::new(1, 1), (counter, u32::MAX, len)) }
    }

    /// A new buffer of [`mixed`] elements.
    fn mix(
        &self,
        stream: &Stream,
        a: &DeviceBuffer<u32>,
        b: &DeviceBuffer<u32>,
    ) -> Result<DeviceBuffer<u32>> {
        let len = a.len().min(b.len());
        let (mut out, config) = (stream.alloc(len)?, LaunchConfig::for_elements(len));
        // SAFETY: the arguments have the kernel's types, and it stays below `len`.
        unsafe { stream.launch(&self.mix, config, (&mut out, a, b, 1u32, len as u32)) }?;
        Ok(out)
    }

    /// The bytes in buffers, once all that was dropped has been freed.
    fn bytes_in_use(&self) -> Result<usize> {
        self.device.pool().trim()?;
        Ok(self.device.pool().usage()?.used)
    }
}

impl Deref for Rig {
    type Target = Gpu;

    fn deref(&self) -> &Gpu {
        &self.gpu
    }
}

fn mixed(a: u32, b: u32) -> u32 {
    a.wrapping_mul(3).wrapping_add(b).wrapping_add(1)
}

/// What one stir with each salt makes of `start`.
fn stirred_by(start: u32, salts: impl IntoIterator<Item = u32>) -> u32 {
    salts.into_iter().fold(start, stirred)
}

/// Checks the numbers of kernels, copies, fills, batches and conditionals, and that there is no
/// other node.
#[track_caller]
fn assert_nodes(graph: &Graph, expected: [usize; 5]) {
    let nodes = graph.node_counts().unwrap();
    assert_eq!(
        [nodes.kernels, nodes.copies, nodes.fills, nodes.mem_ops, nodes.conditionals],
        expected
    );
    assert_eq!(nodes.total, expected.iter().sum());
}
