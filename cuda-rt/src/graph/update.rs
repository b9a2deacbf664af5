//! Changing a graph that is already executable.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_sys::driver::CUDA_KERNEL_NODE_PARAMS;

use super::clusters::clusters_of;
use super::executable::Executable;
use super::inspect::context_of;
use super::{Captured, Graph, OwnError, ReplayCount};
use crate::base::error::{Error, Result, driver};
use crate::device::{KeptUse, Use, merge_uses};
use crate::kernel::{Args, Argument, Kernel, LaunchConfig};
use crate::stream::Stream;

/// How [`Graph::update`] went about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GraphUpdate {
    /// The shape was the same, so only parameters changed. This is the fast way.
    InPlace,
    /// The shape or a cluster size differed, so the graph was instantiated anew.
    Reinstantiated,
}

impl Graph {
    /// Replaces the graph's work by capturing again, as [`Stream::capture`] does.
    ///
    /// Replays that are already queued run the old work. On an error the graph is unchanged.
    ///
    /// # Errors
    /// Those of [`Stream::capture`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) for a
    /// stream of another device.
    #[doc(alias = "cuGraphExecUpdate", alias = "cudaGraphExecUpdate")]
    pub fn update<R>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<(GraphUpdate, R)> {
        const CALL: &str = "Graph::update";
        self.check_stream(CALL, stream)?;
        let (captured, value) = Captured::run(stream, CALL, self.captured.pool.as_ref(), work)?;
        let count = ReplayCount::of(&captured)?;
        let clusters = clusters_of(&captured)?;
        let old_clusters = self.clusters.take().map_or_else(|| clusters_of(&self.captured), Ok)?;
        if clusters == old_clusters && self.executable.update(&captured)? {
            (self.captured, self.clusters) = (captured, Some(clusters));
            self.count = count;
            self.same_nodes = false;
            *self.has_run.get_mut() = false;
            self.note_changed_uses();
            Ok((GraphUpdate::InPlace, value))
        } else {
            *self = Self::new(captured, CALL)?;
            Ok((GraphUpdate::Reinstantiated, value))
        }
    }

    /// Like [`Graph::update`], for a closure that fails with an error type of your own.
    ///
    /// # Errors
    /// Those of `work` as they are, and the others of [`Graph::update`] converted.
    pub fn try_update<R, E: From<Error>>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(GraphUpdate, R), E> {
        let mut own = OwnError(None);
        let outcome = self.update(stream, |stream| own.keep(work(stream)));
        own.restore(outcome)
    }

    /// The kernel of each captured [`Stream::launch`], in the order of the calls. A launch of an
    /// empty grid is not among them.
    pub fn kernels(&self) -> impl ExactSizeIterator<Item = &Kernel> {
        self.captured.launches.iter().map(|(launch, _)| &launch.kernel)
    }

    /// Changes the sizes and arguments of the launch at `index` in [`Graph::kernels`], for later
    /// replays. They are checked as a launch's are. The graph keeps the new buffers alive, and lets
    /// go of those that it no longer uses.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) as for [`Stream::launch`], and if there is
    /// no such launch, the grid is empty, the cooperative, cluster or dependent mode would change,
    /// or a buffer was allocated in the graph's capture, in a pool or in the bytes of an earlier
    /// temporary. In the last case a launch that was captured with the buffer may keep it.
    ///
    /// # Safety
    /// As for [`Stream::launch`]. The graph's edges stay as they are, so the launch must not write
    /// a buffer that a parallel branch uses, nor read one that such a branch writes.
    #[doc(alias = "cuGraphExecKernelNodeSetParams", alias = "cudaGraphExecKernelNodeSetParams")]
    pub unsafe fn set_launch(
        &mut self,
        index: usize,
        config: LaunchConfig,
        args: impl Args,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        args.with(|arguments, pointers| unsafe {
            self.set_params(index, &config, arguments, pointers)
        })
    }

    unsafe fn set_params(
        &mut self,
        index: usize,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
        pointers: &mut [*mut c_void],
    ) -> Result<()> {
        const CALL: &str = "Graph::set_launch";
        let _current = self.device().context().enter(CALL)?;
        let count = self.captured.launches.len();
        let is_elsewhere = |each: Use<'_>| {
            self.captured.displaced.iter().any(|displaced| {
                Arc::ptr_eq(&displaced.resource, each.resource)
                    && !displaced.launches.contains(&index)
            })
        };
        if arguments.iter().filter_map(|argument| Some(argument.loan?.uses)).any(is_elsewhere) {
            let why = "a buffer was allocated in this graph's capture, and may not be at its address \
                when this launch runs; allocate it before the capture";
            return Err(Error::invalid(CALL, why));
        }
        let Some((launch, old_uses)) = self.captured.launches.get_mut(index) else {
            return Err(Error::invalid(
                CALL,
                format!("there is no launch {index}; the graph has {count}"),
            ));
        };
        let (kernel, node) = (&launch.kernel, launch.node.get());
        let shape = kernel.prepare(CALL, &self.captured.device, config, arguments, pointers)?;
        if shape.is_empty() || shape.mode != launch.mode {
            let why = "the grid cannot become empty, nor the cooperative, cluster or dependent mode change; use `Graph::update`";
            return Err(Error::invalid(CALL, why));
        }
        self.captured.may_wait |= arguments.iter().any(|argument| argument.is_signal);
        let node_params = CUDA_KERNEL_NODE_PARAMS {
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
        };
        let uses: Vec<_> = kernel.uses(arguments).collect();
        let uses: Vec<_> = merge_uses(uses).into_iter().map(Use::keep_mapped).collect();
        // The driver moves the node to the current context, so that must be its partition's.
        let partitions = &self.captured.partitions;
        // SAFETY: it is a kernel node of the source.
        let context = (!partitions.is_empty()).then(|| unsafe { context_of(node) }).transpose()?;
        let green = partitions.iter().find(|green| Some(green.context.get()) == context);
        green.map_or(Ok(()), |green| kernel.check_fits_partition(CALL, green, &shape))?;
        let in_partition =
            |set: &dyn Fn() -> Result<()>| green.map_or_else(set, |green| green.while_current(set));
        // SAFETY: the node is in the source, and the caller vouches for the arguments.
        in_partition(&|| unsafe { driver!(cuGraphKernelNodeSetParams_v2(node, &node_params)) })?;

        let unchanged = uses.iter().map(KeptUse::as_use).eq(old_uses.iter().map(KeptUse::as_use));
        let applied = if self.same_nodes && self.captured.bodies.is_empty() {
            // SAFETY: the executable was instantiated from the node's graph.
            in_partition(&|| unsafe {
                driver!(cuGraphExecKernelNodeSetParams_v2(
                    self.executable.raw.get(),
                    node,
                    &node_params
                ))
            })
        } else {
            self.apply_source()
        };
        if !unchanged {
            let kept = &mut self.captured.launches[index].1;
            // After a failure the source has the new buffers, and the executable the old.
            if applied.is_ok() {
                kept.clear();
            }
            kept.extend(uses);
            self.note_changed_uses();
        }
        applied
    }

    fn apply_source(&mut self) -> Result<()> {
        if !self.executable.update(&self.captured)? {
            self.executable = Executable::new(&mut self.captured, "Graph::set_launch")?;
            self.same_nodes = true;
            self.note_changed_uses();
        }
        Ok(())
    }
}
