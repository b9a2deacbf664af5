//! Giving the cache's pages back: beyond the limit after a wait, when they have lain unused, when
//! memory runs out, and when the device is closed. None of this waits for the device.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Cache, Mappings};
use crate::base::process;
use crate::memory::pool::Holder;
use crate::memory::pool::retention::Retention;
use crate::memory::pool::space::{Growth, PageRun};
use crate::track::deferred::{When, defer};
use crate::track::{Position, Stamp, Timeline};

const CALL: &str = "MemoryPool";

/// Unused memory up to this much, or up to this share of the cache, is taken for the gaps between a
/// step's buffers. It is not [retired](Cache::retire), since the next step would map it again.
const GAP_BYTES: usize = 64 << 20;
const GAP_SHARE: usize = 8;

/// Pages that have left a shard, and are still mapped.
pub(super) struct Retired {
    shard: usize,
    run: PageRun,
}

fn is_known_reached(timeline: &Arc<Timeline>, stamp: Stamp) -> bool {
    timeline.progress().completed() >= stamp
}

/// Asks the device how far a stream has come, from a thread that is not the user's.
///
/// The user may be starting another library's capture on the stream, which a query of the stream would
/// break. So this only queries checkpoints.
fn ask_quietly(end: &Position) {
    let tail = end.timeline.queue().map(|queue| queue.tail(CALL));
    if tail.is_none_or(|tail| tail.is_ok_and(|tail| tail.stamp >= end.stamp)) {
        end.is_reached();
    }
}

impl Cache {
    pub(in crate::memory::pool) fn retained_limit(&self) -> usize {
        self.retention.lock().limit
    }

    pub(in crate::memory::pool) fn set_retained_limit(&self, limit: usize) {
        self.change_retention(|retention| *retention = Retention::fixed(limit));
        self.enforce_limit();
    }

    pub(super) fn change_retention<T>(&self, change: impl FnOnce(&mut Retention) -> T) -> T {
        let mut retention = self.retention.lock();
        let result = change(&mut retention);
        self.most_kept.store(retention.most_kept(), Relaxed);
        result
    }

    /// Unmaps idle pages until they come to `bytes`, or none is left. Returns how many bytes that was.
    /// Retired pages whose last use has ended go besides.
    fn release(&self, bytes: usize) -> usize {
        let mut mappings = self.mappings.lock();
        for Retired { shard, run } in self.retired.take_due(usize::MAX, is_known_reached) {
            self.unmap(&mut mappings, shard, run);
        }
        let mut released = 0;
        for (index, shard) in self.shards_in_use().enumerate() {
            let runs = shard.lock().space.take_idle_pages(bytes.saturating_sub(released));
            for run in runs {
                released += run.bytes();
                self.unmap(&mut mappings, index, run);
            }
        }
        released
    }

    fn unmap(&self, mappings: &mut Mappings, shard: usize, run: PageRun) {
        let mut address = run.addresses.start;
        while address < run.addresses.end
            && let Some(page) = mappings.pages.remove(&address)
        {
            address += page.bytes() as u64;
        }
        self.add_unmapped(mappings, shard, run);
    }

    /// Takes about `bytes` out of the free blocks of streams that go on freeing. Returns how many that was.
    ///
    /// A dropped buffer joins the free memory beside it, which then has that buffer's last use. So beside a
    /// stream that always has work, memory that lies unused would never be found idle.
    fn retire(&self, bytes: usize) -> usize {
        let mut retired = 0;
        for (index, shard) in self.shards_in_use().enumerate() {
            let owners = shard.lock().take_active_owners();
            for owner in owners {
                let taken = shard.lock().take_pages_of(owner, bytes.saturating_sub(retired));
                let Some((end, runs)) = taken else { continue };
                for run in runs {
                    retired += run.bytes();
                    self.retired.push(&end.timeline, end.stamp, Retired { shard: index, run });
                }
            }
        }
        retired
    }

    /// Asks the device which freed memory is idle by now.
    fn refresh(&self) {
        self.collect(Timeline::has_reached);
        for end in self.awaited_work() {
            if !end.is_reached() {
                end.timeline.refresh();
            }
        }
        self.settle();
    }

    /// Like [`Self::refresh`], when memory is short. It also finds what has joined a held stream's blocks.
    fn find_all_idle(&self) {
        self.refresh();
        for shard in self.shards_in_use() {
            shard.lock().space.disown_idle_parts();
        }
    }

    /// Makes room for the pages of one buffer.
    pub(super) fn release_for(&self, buffer_bytes: usize) {
        self.find_all_idle();
        self.release(
            Growth::options(buffer_bytes).map(Growth::least_range_bytes).max().unwrap_or(0),
        );
    }

    pub(in crate::memory::pool) fn release_all(&self) {
        self.find_all_idle();
        let released = self.release(usize::MAX);
        self.change_retention(|retention| retention.note_aged_out(released));
    }

    /// Gives back what exceeds the retained limit. It follows each wait of the host.
    #[inline]
    pub(in crate::memory::pool) fn enforce_limit(&self) {
        self.collect(is_known_reached);
        let most_kept = self.most_kept.load(Relaxed);
        if self.ledger.held_by(Holder::Cache) > most_kept && self.ledger.unused() > most_kept {
            self.refresh();
            self.release_excess();
        }
    }

    fn release_excess(&self) {
        let releasable =
            self.shards_in_use().map(|shard| shard.lock().space.idle_page_bytes()).sum();
        let excess = self.retention.lock().excess(self.ledger.unused(), releasable);
        if excess > 0 {
            let released = self.release(excess);
            self.change_retention(|retention| retention.note_given_back(released));
        }
    }

    /// The janitor's job.
    pub(super) fn tick(&self) {
        let mut least_free = 0;
        let mut is_busy = false;
        for shard in self.shards_in_use() {
            let activity = shard.lock().take_activity();
            least_free += activity.least_free;
            is_busy |= activity.is_busy;
        }
        // A busy program learns by itself how far its streams have come.
        if !is_busy {
            self.awaited_work().iter().for_each(ask_quietly);
        }
        self.collect(is_known_reached);
        self.settle();
        self.in_flight.prune();
        // The host may have queued a long step and be waiting for it. Its memory is not lying unused.
        if !is_busy && !self.awaited_work().is_empty() {
            least_free = least_free
                .min(self.shards_in_use().map(|shard| shard.lock().space.idle_page_bytes()).sum());
        }
        let unused = self.change_retention(|retention| retention.tick(least_free));
        let released = self.release(unused);
        let overdue = unused.saturating_sub(released);
        let gaps = GAP_BYTES.max(self.ledger.held_by(Holder::Cache) / GAP_SHARE);
        let retired = self.retire(if overdue > gaps { overdue } else { 0 });
        self.change_retention(|retention| retention.note_aged_out(released + retired));
        self.release_excess();
    }

    /// Called when the device's last handle has gone, and so every buffer.
    pub(in crate::memory::pool) fn close(self: &Arc<Self>) {
        if process::forked() {
            // The janitor is not in this process, and may have held any of the locks.
            return std::mem::forget(self.clone());
        }
        self.janitor.stop();
        let cache = self.clone();
        defer(When::Soon, move || cache.drop_when_idle());
    }

    /// Keeps the pages mapped until all work on them has ended.
    fn drop_when_idle(self: Arc<Self>) {
        self.collect(is_known_reached);
        let ends = self.awaited_work();
        if !ends.is_empty() {
            defer(When::After(ends.into_iter().map(Into::into).collect()), move || {
                self.drop_when_idle()
            });
        } else if Arc::strong_count(&self) > 1 {
            // A deferred job has yet to free a block, and may then add work to wait for.
            defer(When::Soon, move || self.drop_when_idle());
        }
    }
}
