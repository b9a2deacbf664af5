//! Locks with ranks. A debug build panics where one is taken out of order, or is held around a
//! call that may block.

use std::ops::{Deref, DerefMut};
pub(crate) use std::sync::Condvar;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{PoisonError, TryLockError};
use std::time::Duration;

/// A thread takes locks in this order. It holds at most one of each rank, except where a rank says
/// otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// The right to add work to a stream.
    Stream,
    /// An object that one thread at a time may use, such as a graph's description or a library's handle.
    Object,
    /// A resource's record of its uses. Several are taken in the order of their addresses.
    Resource,
    /// A timeline's checkpoints, or its grants.
    Timeline,
    /// A pool or a list, under which no other lock is taken.
    Leaf,
}

#[cfg(debug_assertions)]
const RANKS: [Rank; 5] = [Rank::Stream, Rank::Object, Rank::Resource, Rank::Timeline, Rank::Leaf];

/// A lock with a [`Rank`]. It ignores poisoning, since no user code runs while the state is half changed.
#[derive(Debug)]
pub(crate) struct Mutex<T> {
    rank: Rank,
    inner: std::sync::Mutex<T>,
}

pub(crate) struct MutexGuard<'a, T> {
    inner: std::sync::MutexGuard<'a, T>,
    _counted: Counted,
}

impl<T> Mutex<T> {
    pub(crate) const fn new(rank: Rank, value: T) -> Self {
        Self { rank, inner: std::sync::Mutex::new(value) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        // Only resources are locked several at a time.
        Counted::assert_none_from(if self.rank == Rank::Resource {
            Rank::Timeline
        } else {
            self.rank
        });
        let inner = self.inner.lock().unwrap_or_else(PoisonError::into_inner);
        MutexGuard { inner, _counted: Counted::new(self.rank) }
    }

    /// This cannot deadlock, so it is allowed in any order.
    #[inline]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let inner = match self.inner.try_lock() {
            Ok(inner) => inner,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(MutexGuard { inner, _counted: Counted::new(self.rank) })
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> MutexGuard<'_, T> {
    /// Unlocks, sleeps until `changed` is notified or `limit` has passed, and locks again. It may
    /// also wake for no reason.
    pub(crate) fn wait(self, changed: &Condvar, limit: Duration) -> Self {
        let Self { inner, _counted } = self;
        let (inner, _) = changed.wait_timeout(inner, limit).unwrap_or_else(PoisonError::into_inner);
        Self { inner, _counted }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// A lock with a [`Rank`], for a warm path whose sections are a few instructions long. A waiter yields
/// and never sleeps, so an unlock is a plain store. That saves an atomic operation, of about 10 ns.
#[derive(Debug)]
pub(crate) struct SpinLock<T> {
    rank: Rank,
    inner: spin::mutex::SpinMutex<T, spin::Yield>,
}

pub(crate) struct SpinGuard<'a, T> {
    inner: spin::mutex::SpinMutexGuard<'a, T>,
    _counted: Counted,
}

impl<T> SpinLock<T> {
    pub(crate) const fn new(rank: Rank, value: T) -> Self {
        Self { rank, inner: spin::mutex::SpinMutex::new(value) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, T> {
        Counted::assert_none_from(self.rank);
        SpinGuard { inner: self.inner.lock(), _counted: Counted::new(self.rank) }
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// The right to call a C object that allows one caller at a time, and whose calls may block.
///
/// It guards no data of ours, so it keeps no other call waiting. Like any wait, taking it needs
/// the thread to hold no lock.
#[derive(Debug)]
pub(crate) struct Turn(std::sync::Mutex<()>);

impl Turn {
    pub(crate) const fn new() -> Self {
        Self(std::sync::Mutex::new(()))
    }

    /// The turn lasts until the result is dropped.
    #[must_use]
    pub(crate) fn take(&self) -> impl Sized {
        assert_unlocked();
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` while another thread has its turn.
    #[must_use]
    pub(crate) fn try_take(&self) -> Option<impl Sized> {
        match self.0.try_lock() {
            Ok(turn) => Some(turn),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// Comes before each call that may wait for the device, and before the user's code.
#[inline]
#[track_caller]
pub(crate) fn assert_unlocked() {
    Counted::assert_none_from(Rank::Stream);
}

/// Counts a lock among those that this thread has taken, in a debug build.
struct Counted(#[cfg(debug_assertions)] Rank);

#[cfg(debug_assertions)]
thread_local!(static LOCKS_TAKEN: [std::cell::Cell<usize>; RANKS.len()] = const { [const { std::cell::Cell::new(0) }; RANKS.len()] });

#[cfg(debug_assertions)]
impl Counted {
    fn new(rank: Rank) -> Self {
        LOCKS_TAKEN.with(|counts| counts[rank as usize].update(|count| count + 1));
        Self(rank)
    }

    /// Panics if this thread holds a lock of the rank `first`, or of a later one.
    #[track_caller]
    fn assert_none_from(first: Rank) {
        for &rank in &RANKS[first as usize..] {
            let is_taken = LOCKS_TAKEN.with(|counts| counts[rank as usize].get() > 0);
            assert!(!is_taken, "a lock of rank {rank:?} must not be held here");
        }
    }
}

#[cfg(debug_assertions)]
impl Drop for Counted {
    fn drop(&mut self) {
        LOCKS_TAKEN.with(|counts| counts[self.0 as usize].update(|count| count - 1));
    }
}

#[cfg(not(debug_assertions))]
impl Counted {
    #[inline]
    fn new(_: Rank) -> Self {
        Self()
    }

    #[inline]
    fn assert_none_from(_: Rank) {}
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "rank Resource must not be held"]
    fn a_stream_cannot_be_locked_after_a_resource() {
        let [stream, first, second] =
            [Rank::Stream, Rank::Resource, Rank::Resource].map(|rank| Mutex::new(rank, ()));
        let _resources = (first.lock(), second.lock());
        drop(stream.lock());
    }

    #[test]
    #[should_panic = "rank Leaf must not be held"]
    fn nothing_may_block_under_a_lock() {
        let leaf = Mutex::new(Rank::Leaf, ());
        let _guard = leaf.lock();
        assert_unlocked();
    }
}
