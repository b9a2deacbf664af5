//! The driver's stream: from its creation, through its last handle, to the end of its work.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use cuda_sys::driver::CUstream;
use rustc_hash::FxHashMap;

use super::guard::State;
use super::{Position, Timeline};
use crate::cleanup::{Owner, deferred};
use crate::device::{Context, Green, Slots};
use crate::error::{Result, driver};
use crate::process::{self, Raw};
use crate::sync::{Mutex, Rank};
use crate::track::FINAL;

/// A stream of the driver. It is dropped once it has no handle and its work has ended.
#[derive(Debug)]
pub(crate) struct Queue {
    pub(super) state: Mutex<State>,
    raw: Raw<CUstream>,
    timeline: Arc<Timeline>,
    context: Context,
    /// How many [`QueueHandle`]s there are.
    handles: AtomicUsize,
    origin: Origin,
}

#[derive(Debug)]
enum Origin {
    Created { slots: Slots, partition: Option<Arc<Green>> },
    Adopted { _owner: Owner },
}

impl Queue {
    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.raw.get()
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    pub(crate) fn partition(&self) -> Option<&Arc<Green>> {
        match &self.origin {
            Origin::Created { partition, .. } => partition.as_ref(),
            Origin::Adopted { .. } => None,
        }
    }

    pub(super) fn expose(&self) -> CUstream {
        self.timeline.expose();
        self.raw()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Origin::Created { slots, .. } = &self.origin {
            let (raw, slots) = (self.raw, slots.clone());
            // SAFETY: the stream is ours, and this is its last use.
            self.context
                .release_slots(slots, move || unsafe { driver!(cuStreamDestroy_v2(raw.get())) });
        }
    }
}

/// Keeps a stream open for more work. Unlike a `Stream`, it does not keep the `Device` open.
#[derive(Debug)]
pub(crate) struct QueueHandle(Arc<Queue>);

impl QueueHandle {
    pub(crate) fn create(context: &Context, call: &'static str, priority: i32) -> Result<Self> {
        Self::create_in(context, None, call, priority)
    }

    pub(crate) fn create_in(
        context: &Context,
        partition: Option<Arc<Green>>,
        call: &'static str,
        priority: i32,
    ) -> Result<Self> {
        let reserve = partition.as_ref().map_or(context.reserve(), |green| &green.reserve);
        let (raw, slots) =
            context.with_slots(call, &[reserve], 1, || reserve.create_stream(priority))?;
        Ok(Self::new(context, raw, Origin::Created { slots, partition }))
    }

    /// # Safety
    /// `raw` is a stream of `context` for as long as `owner` lives.
    pub(crate) unsafe fn adopt(context: &Context, raw: CUstream, owner: Owner) -> Self {
        Self::new(context, Raw::new(raw), Origin::Adopted { _owner: owner })
    }

    fn new(context: &Context, raw: Raw<CUstream>, origin: Origin) -> Self {
        let is_adopted = matches!(origin, Origin::Adopted { .. });
        let queue = Arc::new(Queue {
            state: Mutex::new(Rank::Stream, State::new()),
            raw,
            timeline: Arc::new(Timeline::new(context.ordinal(), is_adopted)),
            context: context.clone(),
            handles: AtomicUsize::new(1),
            origin,
        });
        queue.timeline.set_queue(Some(queue.clone()));
        context.streams().0.lock().insert(queue.timeline.id(), Arc::downgrade(&queue));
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
    if queue.try_lock_for_cleanup().is_none_or(|guard| guard.finish().is_err()) {
        return deferred::retry(move || retire(queue));
    }
    let timeline = queue.timeline.clone();
    deferred::after(Position { timeline, stamp: FINAL }, move || {
        queue.context.streams().0.lock().remove(&queue.timeline.id());
    });
}

/// The streams of a context that have handles or unfinished work.
#[derive(Debug)]
pub(crate) struct LiveStreams(Mutex<FxHashMap<u64, Weak<Queue>>>);

impl LiveStreams {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, FxHashMap::default()))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Queue>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}
