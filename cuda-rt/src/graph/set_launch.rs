//! Changing one launch of a graph. A change goes into the source first, and `executable` says how it
//! gets further. Nothing here takes time for the graph's other launches.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_sys::driver::{CUDA_KERNEL_NODE_PARAMS, CUgraphNode};

use super::executable::{Executable, Route};
use super::inspect::context_of;
use super::{Captured, Graph};
use crate::base::error::{Error, Result, driver};
use crate::device::{KeptUse, Use, merge_uses};
use crate::driver::Green;
use crate::driver::settings::SETTINGS;
use crate::kernel::{Args, Argument, Kernel, LaunchConfig, Shape};

const CALL: &str = "Graph::set_launch";

/// New parameters for a kernel node, which have passed a launch's checks.
struct Change {
    node: CUgraphNode,
    /// Points to the caller's arguments.
    params: CUDA_KERNEL_NODE_PARAMS,
    partition: Option<Arc<Green>>,
    uses: Vec<KeptUse>,
    takes_signal: bool,
}

impl Change {
    /// The driver moves a node to the context that is current when its parameters are set. So a node
    /// of a partition is set with that partition's context.
    fn in_nodes_context(&self, set: &dyn Fn() -> Result<()>) -> Result<()> {
        match &self.partition {
            Some(partition) => partition.while_current(set),
            None => set(),
        }
    }
}

impl Graph {
    /// The kernel of each captured [`Stream::launch`](crate::Stream::launch), in the order of the
    /// calls. A launch of an empty grid is not among them.
    pub fn kernels(&self) -> impl ExactSizeIterator<Item = &Kernel> {
        self.captured.launches.iter().map(|launch| &launch.captured.kernel)
    }

    /// Changes the sizes and arguments of the launch at `index` in [`Graph::kernels`], for later
    /// replays. They are checked as a launch's are. The graph keeps the new buffers alive, and lets
    /// go of those that it no longer uses.
    ///
    /// After an [`update`](Graph::update), or with conditionals, the driver takes changes only for the
    /// whole graph. They are then gathered, and applied by the next replay, upload or [`Graph::as_raw`].
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) as for
    /// [`Stream::launch`](crate::Stream::launch), and if there is no such launch, the grid is empty,
    /// the cooperative, cluster or dependent mode would change, or a buffer was allocated in the
    /// graph's capture, in a pool or in the bytes of an earlier temporary. In the last case a launch
    /// that was captured with the buffer may keep it.
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind a gate of this thread, if the driver
    /// has to make the graph anew.
    ///
    /// A change that fails those checks of its input leaves the graph as it was. After any other error,
    /// set that launch again, since a change to another launch may bring this one in.
    ///
    /// # Safety
    /// As for [`Stream::launch`](crate::Stream::launch). The graph's edges stay as they are, so the
    /// launch must not write a buffer that a parallel branch uses, nor read one that such a branch
    /// writes. After [`Stream::capture_in_parallel`](crate::Stream::capture_in_parallel), such a branch
    /// may be any work that shared no bytes with the launch as it was captured.
    #[doc(alias = "cuGraphExecKernelNodeSetParams", alias = "cudaGraphExecKernelNodeSetParams")]
    pub unsafe fn set_launch(
        &mut self,
        index: usize,
        config: LaunchConfig,
        args: impl Args,
    ) -> Result<()> {
        let _current = self.device().context().enter(CALL)?;
        args.with(|arguments, pointers| {
            let change = self.captured.check_change(index, &config, arguments, pointers)?;
            // SAFETY: the arguments are still borrowed, and the caller vouches for them.
            unsafe { self.make_change(index, change) }
        })
    }

    /// # Safety
    /// `change` was checked for the launch at `index`. The arguments that it points to are alive, and
    /// keep the promises of [`Graph::set_launch`].
    unsafe fn make_change(&mut self, index: usize, change: Change) -> Result<()> {
        self.captured.may_wait |= change.takes_signal;
        let source = &self.captured.source;
        let in_turn =
            |set: &dyn Fn() -> Result<()>| source.in_turn(|_| change.in_nodes_context(set));
        // SAFETY: the caller's promise, and it is this thread's turn at the source.
        in_turn(&|| unsafe {
            driver!(cuGraphKernelNodeSetParams_v2(change.node, &change.params))
        })?;
        let executable = self.executable.raw.get();
        let applied = match self.executable.route {
            // SAFETY: the caller's promise, and the executable was instantiated from the node's graph.
            Route::Node => in_turn(&|| unsafe {
                driver!(cuGraphExecKernelNodeSetParams_v2(executable, change.node, &change.params))
            }),
            Route::SourceNow => self.apply_source(),
            Route::SourceLater => {
                self.executable.fall_behind();
                self.end_warm_replays();
                Ok(())
            }
        };

        let kept = &mut self.captured.launches[index].uses;
        let has_same_uses =
            kept.iter().map(KeptUse::as_use).eq(change.uses.iter().map(KeptUse::as_use));
        // After a failure the source has the new buffers and the executable the old, so keep both.
        if applied.is_ok() {
            kept.clear();
        }
        kept.extend(change.uses);
        if !has_same_uses {
            self.note_changed_uses();
        }
        applied
    }

    /// Brings the executable up to the source now: in place if the driver can, or else by making it anew.
    fn apply_source(&mut self) -> Result<()> {
        if self.executable.update(&self.captured, CALL)? {
            self.executable.route = Route::SourceLater;
        } else {
            self.executable = Executable::new(&self.captured, CALL)?;
            self.note_changed_uses();
        }
        Ok(())
    }
}

impl Captured {
    /// Checks new sizes and arguments for the launch at `index`, and points `pointers` at `arguments`.
    /// The context must be current.
    fn check_change(
        &self,
        index: usize,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
        pointers: &mut [*mut c_void],
    ) -> Result<Change> {
        let mut loans = arguments.iter().filter_map(|argument| argument.loan);
        if loans.any(|loan| self.displaced.may_be_elsewhere(loan.uses.resource, index)) {
            let why = "a buffer was allocated in this graph's capture, and may not be at its address \
                when this launch runs; allocate it before the capture";
            return Err(Error::invalid(CALL, why));
        }
        let Some(launch) = self.launches.get(index) else {
            let why = format!("there is no launch {index}; the graph has {}", self.launches.len());
            return Err(Error::invalid(CALL, why));
        };
        let kernel = &launch.captured.kernel;
        let node = launch.captured.node.get();
        let shape = kernel.prepare(CALL, &self.device, config, arguments, pointers)?;
        if shape.is_empty() || shape.mode != launch.captured.mode {
            let why = "the grid cannot become empty, nor the cooperative, cluster or dependent mode \
                change; use `Graph::update`";
            return Err(Error::invalid(CALL, why));
        }
        let takes_signal = arguments.iter().any(|argument| argument.is_signal);
        if takes_signal {
            SETTINGS.check_launches_return(CALL)?;
        }
        // SAFETY: it is a kernel node of the source, and this thread's turn there.
        let partition = self.source.in_turn(|_| unsafe { self.partition_of(node) })?;
        if let Some(partition) = &partition {
            kernel.check_fits_partition(CALL, partition, &shape)?;
        }
        let uses = merge_uses(kernel.uses(arguments).collect());
        Ok(Change {
            node,
            params: node_params(kernel, &shape, pointers),
            partition,
            uses: uses.into_iter().map(Use::keep_mapped).collect(),
            takes_signal,
        })
    }

    /// # Safety
    /// `node` is a kernel node of the source, and no other thread uses the source.
    unsafe fn partition_of(&self, node: CUgraphNode) -> Result<Option<Arc<Green>>> {
        if self.partitions.is_empty() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let context = unsafe { context_of(node) }?;
        Ok(self.partitions.iter().find(|partition| partition.context.get() == context).cloned())
    }
}

/// The result points to `pointers`.
fn node_params(
    kernel: &Kernel,
    shape: &Shape,
    pointers: &mut [*mut c_void],
) -> CUDA_KERNEL_NODE_PARAMS {
    CUDA_KERNEL_NODE_PARAMS {
        func: kernel.as_raw(),
        gridDimX: shape.grid[0],
        gridDimY: shape.grid[1],
        gridDimZ: shape.grid[2],
        blockDimX: shape.block[0],
        blockDimY: shape.block[1],
        blockDimZ: shape.block[2],
        sharedMemBytes: shape.shared_bytes,
        kernelParams: pointers.as_mut_ptr(),
        ..Default::default()
    }
}
