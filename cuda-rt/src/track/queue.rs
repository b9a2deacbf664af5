//! The driver's stream: from its creation, through its last handle, to the end of its work.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use cuda_sys::driver::{CU_STREAM_PER_THREAD, CUstream};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::blocker::{self, DeviceWait};
use super::default_streams::{self, BoundThread};
use super::deferred::{Owner, When, defer};
use super::guard::StreamState;
use super::{FINAL, Position, Timeline};
use crate::base::error::{Result, driver};
use crate::base::process::{self, Raw};
use crate::base::sync::{Mutex, Rank};
use crate::driver::{Context, Green, StreamSource};

/// The streams that have handles or unfinished work, by their timelines' ids.
static LIVE: Mutex<FxHashMap<u64, Weak<Queue>>> =
    Mutex::new(Rank::Leaf, FxHashMap::with_hasher(FxBuildHasher));

/// The streams of one device, or of all, that have handles or unfinished work.
pub(crate) fn live_queues(ordinal: Option<usize>) -> Vec<Arc<Queue>> {
    let mut queues = Vec::from_iter(LIVE.lock().values().filter_map(Weak::upgrade));
    queues.retain(|queue| ordinal.is_none_or(|ordinal| queue.context.ordinal() == ordinal));
    queues
}

/// A stream of the driver. It is dropped once it has no handle and its work has ended.
#[derive(Debug)]
pub(crate) struct Queue {
    pub(super) state: Mutex<StreamState>,
    raw: Raw<CUstream>,
    pub(super) thread: BoundThread,
    timeline: Arc<Timeline>,
    context: Context,
    /// How many [`QueueHandle`]s there are.
    handles: AtomicUsize,
    /// The stream has a setting that a new stream would lack.
    is_customised: AtomicBool,
    origin: StreamOrigin,
}

#[derive(Debug)]
enum StreamOrigin {
    Created { partition: Option<Arc<Green>>, priority: i32 },
    Adopted { _owner: Owner },
}

fn source_of<'a>(context: &'a Context, partition: Option<&'a Arc<Green>>) -> &'a StreamSource {
    partition.map_or(context.streams(), |green| &green.streams)
}

impl Queue {
    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The handle to pass to the driver on this thread. See [`default_streams`].
    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.thread.handle_for(self.raw.get())
    }

    /// The handle that the queue was made of.
    #[inline]
    pub(super) fn own_handle(&self) -> CUstream {
        self.raw.get()
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    pub(crate) fn partition(&self) -> Option<&Arc<Green>> {
        match &self.origin {
            StreamOrigin::Created { partition, .. } => partition.as_ref(),
            StreamOrigin::Adopted { .. } => None,
        }
    }

    /// The raw stream, for another library to keep.
    pub(crate) fn expose(&self) -> CUstream {
        self.timeline.expose();
        self.raw()
    }

    /// Keeps the driver's stream from being reused, after one of its attributes was set.
    pub(crate) fn note_customised(&self) {
        self.is_customised.store(true, Ordering::Relaxed);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let StreamOrigin::Created { partition, priority } = &self.origin else { return };
        let raw = self.raw;
        let is_like_new = !*self.is_customised.get_mut() && !self.timeline.is_exposed();
        let source = source_of(&self.context, partition.as_ref());
        // SAFETY: the stream came from this source, its work has ended, and no other library has it.
        if is_like_new && !process::forked() && unsafe { source.try_keep(raw, *priority) } {
            return;
        }
        // SAFETY: this queue created the stream, and nothing uses it afterwards.
        self.context.destroy(move || unsafe { driver!(cuStreamDestroy_v2(raw.get())) });
    }
}

/// Keeps a stream open for more work. Unlike a `Stream`, it does not keep the `Device` open.
#[derive(Debug)]
pub(crate) struct QueueHandle(Arc<Queue>);

impl QueueHandle {
    /// A stream of the whole device or of a partition. The priority is clamped to the device's range.
    pub(crate) fn create(
        context: &Context,
        partition: Option<&Arc<Green>>,
        call: &'static str,
        priority: i32,
    ) -> Result<Self> {
        let _current = context.enter(call)?;
        let priorities = context.stream_priorities()?;
        let priority = priority.max(*priorities.start()).min(*priorities.end());
        let source = source_of(context, partition);
        let raw = match source.take_spare(priority) {
            Some(spare) => spare,
            None => blocker::with_device_wait(context.ordinal(), call, DeviceWait::Seldom, || {
                source.create(priority)
            })?,
        };
        blocker::top_up_spare_streams(context, call);
        Ok(Self::new(
            context,
            raw,
            StreamOrigin::Created { partition: partition.cloned(), priority },
        ))
    }

    /// # Safety
    /// `context` is current, and `raw` is a stream of it for as long as `owner` lives.
    pub(crate) unsafe fn adopt(
        context: &Context,
        call: &'static str,
        raw: CUstream,
        owner: Owner,
    ) -> Result<Self> {
        let handle = Self::new(context, Raw::new(raw), StreamOrigin::Adopted { _owner: owner });
        if raw == CU_STREAM_PER_THREAD {
            default_streams::finish_at_thread_exit(call, &handle.0)?;
        }
        Ok(handle)
    }

    fn new(context: &Context, raw: Raw<CUstream>, origin: StreamOrigin) -> Self {
        let is_adopted = matches!(origin, StreamOrigin::Adopted { .. });
        let queue = Arc::new(Queue {
            state: Mutex::new(Rank::Stream, StreamState::new()),
            raw,
            thread: BoundThread::of(raw.get()),
            timeline: Arc::new(Timeline::new(context.ordinal(), is_adopted)),
            context: context.clone(),
            handles: AtomicUsize::new(1),
            is_customised: AtomicBool::new(false),
            origin,
        });
        queue.timeline.recent_work.register(context.raw());
        queue.timeline.set_queue(Some(queue.clone()));
        LIVE.lock().insert(queue.timeline.id(), Arc::downgrade(&queue));
        Self(queue)
    }
}

impl Deref for QueueHandle {
    type Target = Queue;

    #[inline]
    fn deref(&self) -> &Queue {
        &self.0
    }
}

impl Clone for QueueHandle {
    fn clone(&self) -> Self {
        self.handles.fetch_add(1, Ordering::Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for QueueHandle {
    fn drop(&mut self) {
        if self.handles.fetch_sub(1, Ordering::AcqRel) == 1 && !process::forked() {
            retire(self.0.clone());
        }
    }
}

/// Ends the timeline with a last checkpoint, and lets go of the stream once the device is there.
fn retire(queue: Arc<Queue>) {
    // The timeline of a per-thread stream ends with its thread, if that comes first.
    let is_finished = queue.timeline.queue().is_none()
        || queue.try_lock_for_cleanup().is_some_and(|guard| guard.finish().is_ok());
    if !is_finished {
        return defer(When::Soon, move || retire(queue));
    }
    let end = Position { timeline: queue.timeline.clone(), stamp: FINAL };
    defer(When::After(vec![end.into()]), move || {
        LIVE.lock().remove(&queue.timeline.id());
        drop(queue);
    });
}
