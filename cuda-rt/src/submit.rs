//! The one way by which work reaches a stream.
//!
//! An operation describes itself, and [`submit`] does the rest in this order: it checks that the
//! stream can reach the memory and that no output overlaps another operand, hands the work to an open
//! capture, refuses to read what failed work wrote, raises a blocker, makes the context current, waits
//! for room, records a checkpoint that is due, orders the uses, counts the work against closed gates,
//! and spreads taints. Only a warm launch, replay or allocation goes round it, through
//! `Queue::lock_if_warm`.

use std::time::Duration;

use crate::capture;
use crate::cleanup::blocker::{self, Kind, Scope, SyncBlocker};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{check_reach, give_back};
use crate::overlap;
use crate::process;
use crate::stream::{CaptureBlock, Position, QueueLoad, Stream, StreamGuard};
use crate::taint;
pub(crate) use crate::taint::Effect;
use crate::track::{self, Access, Stamp, Stamper, Use, merge_uses};

/// A stream with a full queue that stands still for this long counts as held, and gets more work
/// all the same, since this thread may be the one to release it. The first applies while some work
/// on the device is known to wait for the host.
const PATIENCE_WHEN_BLOCKED: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(10);
/// A submission waits for room this often at most, so that other threads cannot starve it.
const MOST_THROTTLES: usize = 4;

/// What [`submit`] has to know of a piece of work.
#[derive(Clone, Copy)]
pub(crate) struct Operation {
    /// The public function, for errors.
    pub(crate) call: &'static str,
    pub(crate) load: QueueLoad,
    /// How many hardware queues it starts on.
    pub(crate) branches: usize,
    /// The least that it advances the stream's stamp by.
    pub(crate) least_stamps: Stamp,
    /// If it cannot be captured, what to do instead.
    pub(crate) instead_of_capture: Option<&'static str>,
    /// On the device, it may wait for the host or for a peer.
    pub(crate) may_wait: bool,
    /// The caller goes on to wait for it, so it is refused behind a gate of this thread.
    pub(crate) is_awaited: bool,
    /// Another stream or the host is likely to wait for exactly this work.
    pub(crate) wants_checkpoint: bool,
    /// No event of ours should come between it and the work before. A long run of such work still
    /// gets one now and then, which throttling needs.
    pub(crate) follows_directly: bool,
    /// It needs no peer access to use another device's memory.
    pub(crate) reaches_any_device: bool,
    /// Its uses may share bytes: the user answers for them, or it has called `overlap::check` itself.
    pub(crate) may_overlap: bool,
    /// What it does to the bytes that it declares as written.
    pub(crate) effect: Effect,
    /// Foreign code has queued the work already, so it is too late to refuse its inputs.
    pub(crate) is_queued: bool,
    /// If memory runs out, the caller gives some back and tries again.
    pub(crate) is_retried: bool,
    /// The version of the graph or batch whose uses these are.
    pub(crate) graph: Option<u64>,
}

impl Operation {
    /// Work that takes one entry of the queue, can be captured, and waits for nothing.
    #[inline]
    pub(crate) const fn new(call: &'static str) -> Self {
        Self {
            call,
            load: QueueLoad::ONE,
            branches: 1,
            least_stamps: 1,
            instead_of_capture: None,
            may_wait: false,
            is_awaited: false,
            wants_checkpoint: false,
            follows_directly: false,
            reaches_any_device: false,
            may_overlap: false,
            effect: Effect::Updates,
            is_queued: false,
            is_retried: false,
            graph: None,
        }
    }

    /// Like [`Self::new`], for what runs nothing on the device: an event, an allocation, or only
    /// the ordering of some uses.
    #[inline]
    pub(crate) const fn marker(call: &'static str) -> Self {
        Self {
            load: QueueLoad::NONE,
            branches: 0,
            may_overlap: true,
            effect: Effect::Nothing,
            ..Self::new(call)
        }
    }

    /// What it takes of the queue at the guard's position, and how far it advances the stamp.
    fn load_at(&self, guard: &StreamGuard<'_>) -> (QueueLoad, Stamp) {
        let load = guard.load_here(self.load, self.branches);
        (load, load.stamps().max(self.least_stamps))
    }
}

/// Calls `work` to queue an operation, after all that conflicts with its `uses`.
///
/// The guard's position is the end of the operation. `work` must not block, nor drop a resource.
#[inline]
pub(crate) fn submit<'u, T>(
    stream: &Stream,
    operation: Operation,
    uses: impl IntoIterator<Item = Use<'u>, IntoIter: Clone>,
    work: impl FnOnce(&mut StreamGuard<'_>) -> Result<T>,
) -> Result<T> {
    let uses = Cloned(uses.into_iter());
    let mut submission = Submission::begin(stream, &operation, &uses)?;
    let result = work(&mut submission.guard);
    if taint::any_can_fail() {
        let is_unwritten = result.is_err() && operation.effect == Effect::Replaces;
        let effect = if is_unwritten { Effect::WritesPart } else { operation.effect };
        uses.spread_taints(stream, &submission.guard, effect);
    }
    if operation.may_wait && stream.device().holds_work_back() {
        submission.guard.flush();
    }
    drop(submission);
    result.inspect_err(|error| give_back_after(error, stream, &operation))
}

/// Lets the caller's next try succeed, where freed memory was all that stood in the way.
#[cold]
fn give_back_after(error: &Error, stream: &Stream, operation: &Operation) {
    if error.kind() == ErrorKind::OutOfMemory && !operation.is_retried {
        let _ = give_back(stream.device());
    }
}

/// Like [`submit`], for work that is queued afterwards with no guard, or in several parts.
pub(crate) fn submit_unlocked<'s, 'u>(
    stream: &'s Stream,
    operation: Operation,
    uses: impl IntoIterator<Item = Use<'u>, IntoIter: Clone>,
) -> Result<CaptureBlock<'s>> {
    let uses = Cloned(uses.into_iter());
    let Submission { guard, _waiting } = Submission::begin(stream, &operation, &uses)?;
    if taint::any_can_fail() {
        uses.spread_taints(stream, &guard, operation.effect);
    }
    Ok(guard.into_capture_block())
}

/// An operation's uses. This keeps [`Submission::begin`] from being compiled for each caller.
trait Uses<'u> {
    fn check_reach(&self, call: &'static str, device: &Device) -> Result<()>;
    fn check_overlap(&self, call: &'static str) -> Result<()>;
    fn check_taints(&self, effect: Effect) -> Result<()>;
    fn spread_taints(&self, stream: &Stream, guard: &StreamGuard<'_>, effect: Effect);
    fn check_against_captures(&self, operation: &Operation) -> Result<()>;
    fn note_real_uses(&self);
    fn try_take_over(
        &self,
        guard: &mut StreamGuard<'_>,
        call: &'static str,
    ) -> Result<Option<bool>>;
    fn try_repeat(&self, stamper: &mut Stamper<'_>) -> bool;
    fn merged(&self) -> Vec<Use<'u>>;
}

struct Cloned<I>(I);

impl<'u, I: Iterator<Item = Use<'u>> + Clone> Uses<'u> for Cloned<I> {
    fn check_reach(&self, call: &'static str, device: &Device) -> Result<()> {
        self.0.clone().try_for_each(|each| check_reach(call, device, &each.resource.device))
    }

    fn check_against_captures(&self, operation: &Operation) -> Result<()> {
        self.0.clone().try_for_each(|each| capture::check_real_use(operation, each))
    }

    fn note_real_uses(&self) {
        self.0.clone().for_each(capture::note_real_use);
    }

    fn check_overlap(&self, call: &'static str) -> Result<()> {
        overlap::check_uses(call, self.0.clone())
    }

    fn check_taints(&self, effect: Effect) -> Result<()> {
        taint::check(effect, self.0.clone())
    }

    #[inline(never)]
    fn spread_taints(&self, stream: &Stream, guard: &StreamGuard<'_>, effect: Effect) {
        // Captured work spreads its taints at each replay.
        if effect != Effect::Nothing && !guard.is_captured() {
            taint::spread(stream.device(), &guard.position(), effect, self.0.clone());
        }
    }

    fn try_take_over(
        &self,
        guard: &mut StreamGuard<'_>,
        call: &'static str,
    ) -> Result<Option<bool>> {
        try_take_over(guard, call, self.0.clone())
    }

    fn try_repeat(&self, stamper: &mut Stamper<'_>) -> bool {
        self.0.clone().all(|each| each.request().try_repeat(stamper))
    }

    fn merged(&self) -> Vec<Use<'u>> {
        merge_uses(self.0.clone().collect())
    }
}

/// An operation that may be queued now.
struct Submission<'s> {
    guard: StreamGuard<'s>,
    /// Dropped after the guard, when the work has been queued.
    _waiting: Option<Waiting>,
}

/// Leaves a blocker standing until the device has passed the work, even if queueing it failed.
struct Waiting(Option<(SyncBlocker, Position)>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|(blocker, end)| blocker.until(end));
    }
}

impl<'s> Submission<'s> {
    fn begin(stream: &'s Stream, operation: &Operation, uses: &dyn Uses<'_>) -> Result<Self> {
        let (call, device) = (operation.call, stream.device());
        if !operation.reaches_any_device {
            uses.check_reach(call, device)?;
        }
        if !operation.may_overlap {
            uses.check_overlap(call)?;
        }
        if capture::is_active() {
            operation.instead_of_capture.map_or(Ok(()), |advice| capture::refuse(call, advice))?;
            let guard = capture::order(stream, operation, uses.merged())?;
            return Ok(Self { guard, _waiting: None });
        }
        uses.check_against_captures(operation)?;
        if taint::any_can_fail() && operation.effect != Effect::Nothing && !operation.is_queued {
            process::check(call)?;
            uses.check_taints(operation.effect)?;
        }
        let raise = || SyncBlocker::raise(device.ordinal(), call, Kind::Wait);
        let blocker = operation.may_wait.then(raise).transpose()?;
        let guard = lock_and_order(stream, operation, uses)?;
        uses.note_real_uses();
        let waiting = blocker.map(|blocker| Waiting(Some((blocker, guard.position()))));
        Ok(Self { guard, _waiting: waiting })
    }
}

fn lock_and_order<'s>(
    stream: &'s Stream,
    operation: &Operation,
    uses: &dyn Uses<'_>,
) -> Result<StreamGuard<'s>> {
    let call = operation.call;
    loop {
        let mut guard = if operation.follows_directly && operation.load == QueueLoad::NONE {
            stream.queue().lock(call)?
        } else {
            let mut guard = lock_with_room(stream, operation)?;
            if !operation.follows_directly || guard.is_checkpoint_overdue() {
                guard.checkpoint_if_due(call, operation.load_at(&guard).1, operation.may_wait)?;
            }
            guard
        };
        // Refused before its uses are ordered, a call leaves nothing behind the gate.
        if operation.is_awaited {
            guard.gates().check(call)?;
        }
        guard.gates().check_room(call, operation.load_at(&guard).0)?;
        let wants_checkpoint = order(&mut guard, operation, uses)?;
        let (load, stamps) = operation.load_at(&guard);
        let full_gate = match guard.admit(call, load) {
            Ok(None) => {
                if operation.may_wait {
                    guard.note_wait();
                }
                guard.advance(
                    stamps,
                    wants_checkpoint || operation.wants_checkpoint || operation.may_wait,
                );
                return Ok(guard);
            }
            Ok(Some(gate)) => Ok(gate),
            Err(error) => Err(error),
        };
        // The uses have their stamp, which now stands for no work.
        guard.advance(1, false);
        drop(guard);
        full_gate?.await_opening();
    }
}

/// Waits, with no lock held, until the driver can take the operation without blocking.
///
/// A call that blocks in the driver stalls other threads' events and frees on that stream, and
/// `cuGraphLaunch` crashes if the device faults meanwhile.
fn lock_with_room<'s>(stream: &'s Stream, operation: &Operation) -> Result<StreamGuard<'s>> {
    let call = operation.call;
    let mut guard = stream.queue().lock(call)?;
    for _ in 0..MOST_THROTTLES {
        let Some(needed) = guard.throttle(operation.load_at(&guard).1) else { break };
        drop(guard);
        needed.timeline.refresh();
        let is_blocked = || !blocker::is_clear(Scope::Device(stream.device().ordinal()));
        let is_held = |waited| waited > PATIENCE || waited > PATIENCE_WHEN_BLOCKED && is_blocked();
        let has_room = needed.poll(call, is_held);
        guard = stream.queue().lock(call)?;
        if !has_room? {
            guard.note_stall(needed.stamp);
        }
    }
    Ok(guard)
}

/// Like [`order`], for buffers that pass whole from one writing stream to the next, which needs no
/// list. `None` if that was not all that the stream lacked.
#[inline]
pub(crate) fn try_take_over<'u>(
    guard: &mut StreamGuard<'_>,
    call: &'static str,
    uses: impl Iterator<Item = Use<'u>> + Clone,
) -> Result<Option<bool>> {
    let mut has_taken = false;
    for each in uses.clone().filter(|each| each.access == Access::Write && each.range.is_all()) {
        has_taken |= take_over(guard, call, each)?;
    }
    let repeat =
        |stamper: &mut Stamper<'_>| uses.into_iter().all(|each| each.request().try_repeat(stamper));
    Ok(if has_taken { guard.try_repeat(repeat) } else { None })
}

/// Makes the stream the owner, by a write that queues nothing but a wait for the last owner.
fn take_over(guard: &mut StreamGuard<'_>, call: &'static str, write: Use<'_>) -> Result<bool> {
    let usage = &write.resource.usage;
    let Some(earlier) = usage.try_take_over(guard.timeline(), guard.next_stamp()) else {
        return Ok(false);
    };
    let followed = if earlier.is_over() { Ok(()) } else { guard.follow(call, &earlier, false) };
    if followed.is_err() {
        usage.add_unordered(&earlier.timeline, earlier.stamp);
    }
    guard.advance(1, false);
    followed.map(|()| true)
}

/// Stamps the uses with the guard's next stamp, and makes the stream wait for what they conflict
/// with. Returns whether they want a checkpoint.
fn order(guard: &mut StreamGuard<'_>, operation: &Operation, uses: &dyn Uses<'_>) -> Result<bool> {
    let repeated = guard.try_repeat(|stamper| match operation.graph {
        Some(version) => stamper.try_replay(version),
        None => uses.try_repeat(stamper),
    });
    let repeated = match repeated {
        None if operation.graph.is_none() && !operation.is_awaited => {
            uses.try_take_over(guard, operation.call)?
        }
        repeated => repeated,
    };
    if let Some(wants_checkpoint) = repeated {
        return Ok(wants_checkpoint);
    }
    let uses = uses.merged();
    let requests: Vec<_> = uses.iter().map(|each| each.request()).collect();
    let timeline = guard.timeline();
    let Some(acquired) = track::acquire(timeline, guard.next_stamp(), &requests, operation.graph)
    else {
        let why = "a buffer that this uses is mapped on the host; drop the mapping first";
        return Err(Error::new(ErrorKind::InUse, operation.call, why));
    };
    for (at, dependency) in acquired.dependencies.iter().enumerate() {
        if let Err(error) = guard.follow(operation.call, dependency, operation.is_awaited) {
            for missed in &acquired.dependencies[at..] {
                uses.iter().for_each(|each| {
                    each.resource.usage.add_unordered(&missed.timeline, missed.stamp)
                });
            }
            guard.advance(1, false);
            return Err(error);
        }
    }
    Ok(acquired.wants_checkpoint)
}
