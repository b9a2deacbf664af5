//! Changing one launch of a graph. A change goes into the source first, and `executable` says how it
//! gets further. Nothing here takes time for the graph's other launches.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_sys::driver::{CUDA_KERNEL_NODE_PARAMS, CUgraphNode};

use super::executable::{Executable, Route};
use super::{Captured, Graph, node_params};
use crate::base::error::{Error, Result, driver};
use crate::device::{KeptUse, Use, merge_uses};
use crate::driver::Green;
use crate::driver::settings::SETTINGS;
use crate::kernel::{Args, Argument, Kernel, LaunchConfig};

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
    /// On an error the graph is unchanged, unless the driver also fails to take the old parameters back.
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
            unsafe { self.make_change(index, change, &arguments[..pointers.len()]) }
        })
    }

    /// # Safety
    /// `change` was checked for the launch at `index`. It points to `arguments`, which keep the promises
    /// of [`Graph::set_launch`].
    unsafe fn make_change(
        &mut self,
        index: usize,
        change: Change,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        self.captured.may_wait |= change.takes_signal;
        // SAFETY: it is this thread's turn at the source, and the node's kernel takes these arguments.
        let save = |_| unsafe { node_params::Saved::read(change.node, arguments) };
        let saved = self.captured.source.in_turn(save)?;
        // SAFETY: the caller's promise.
        unsafe { self.set_in_source(&change, &change.params) }?;
        // SAFETY: the caller's promise.
        let applied = unsafe { self.pass_to_executable(&change) };
        if applied.is_err() {
            // SAFETY: the node had these parameters, and the graph still has their buffers.
            let undone = saved.restore(|params| unsafe { self.set_in_source(&change, params) });
            if undone.is_ok() {
                return applied;
            }
        }

        let kept = &mut self.captured.launches[index].uses;
        let has_same_uses =
            kept.iter().map(KeptUse::as_use).eq(change.uses.iter().map(KeptUse::as_use));
        // If even the undoing has failed, the source has the new buffers and the executable the old.
        if applied.is_ok() {
            kept.clear();
        }
        kept.extend(change.uses);
        if !has_same_uses {
            self.note_changed_uses();
        }
        applied
    }

    /// Gives `params` to the node of `change`.
    ///
    /// # Safety
    /// They are valid for that node.
    unsafe fn set_in_source(
        &self,
        change: &Change,
        params: &CUDA_KERNEL_NODE_PARAMS,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and this is called in this thread's turn at the source.
        let set = || unsafe { driver!(cuGraphKernelNodeSetParams_v2(change.node, params)) };
        self.captured.source.in_turn(|_| change.in_nodes_context(&set))
    }

    /// Sends a change that the source has along the executable's [`Route`].
    ///
    /// # Safety
    /// As for [`Self::make_change`].
    unsafe fn pass_to_executable(&mut self, change: &Change) -> Result<()> {
        match self.executable.route {
            Route::Node => {
                let raw = self.executable.raw.get();
                // SAFETY: the caller's promise, and the executable was instantiated from the node's graph.
                let set = || unsafe {
                    driver!(cuGraphExecKernelNodeSetParams_v2(raw, change.node, &change.params))
                };
                self.captured.source.in_turn(|_| change.in_nodes_context(&set))
            }
            Route::SourceNow => self.apply_source(),
            Route::SourceLater => {
                self.executable.fall_behind();
                self.end_warm_replays();
                Ok(())
            }
        }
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
            params: node_params::new(kernel, &shape, pointers),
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
        let context = unsafe { node_params::of(node) }?.ctx;
        Ok(self.partitions.iter().find(|partition| partition.context.get() == context).cloned())
    }
}
