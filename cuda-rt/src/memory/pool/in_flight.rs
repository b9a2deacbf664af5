//! Keeping a producer from running away with the device.
//!
//! A buffer that one stream fills and a slower one reads cannot be reused until that read has ended. The
//! host runs far ahead of both, so each round would take new memory. Instead the producer's
//! allocations wait for the consumer, once enough of its dropped buffers are *in flight* there.
//! Only that stream's allocations wait, and only when they would need new pages.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::base::sync::{Mutex, Rank};
use crate::base::time::{LONG_PATIENCE, PATIENCE};
use crate::track::Position;
use crate::track::blocker::{self, Scope};

/// So many bytes of one producer may be in flight, or twice its largest buffer if that is more.
const MOST_BYTES: usize = 512 << 20;

/// A dropped buffer whose last use is on another stream than its allocation.
struct Flight {
    last_use: Position,
    bytes: usize,
}

#[derive(Default)]
struct Producer {
    /// Oldest first.
    flights: VecDeque<Flight>,
    bytes: usize,
    /// Since there were no flights.
    largest: usize,
    /// A wait for the oldest flight has given up, so none is made until that has ended.
    is_stalled: bool,
}

impl Producer {
    /// Moves the oldest flights that are known to have ended into `ended`.
    fn remove_ended(&mut self, ended: &mut Vec<Flight>) {
        while self.flights.front().is_some_and(|oldest| oldest.last_use.is_known_reached())
            && let Some(oldest) = self.flights.pop_front()
        {
            self.bytes -= oldest.bytes;
            self.is_stalled = false;
            ended.push(oldest);
        }
        if self.flights.is_empty() {
            self.largest = 0;
        }
    }

    /// Like [`Self::remove_ended`], also for flights behind an unfinished one on another consumer.
    fn remove_all_ended(&mut self, ended: &mut Vec<Flight>) {
        self.remove_ended(ended);
        for flight in std::mem::take(&mut self.flights) {
            if flight.last_use.is_known_reached() {
                self.bytes -= flight.bytes;
                ended.push(flight);
            } else {
                self.flights.push_back(flight);
            }
        }
    }

    fn has_too_many(&self, most_bytes: usize) -> bool {
        !self.is_stalled && self.bytes > most_bytes.max(2 * self.largest)
    }
}

pub(super) struct InFlight {
    /// By their timelines' ids.
    producers: Mutex<FxHashMap<u64, Producer>>,
    /// Whether `producers` has any, for a look without its lock.
    has_producers: AtomicBool,
    most_bytes: usize,
}

impl InFlight {
    pub(super) fn new(device_bytes: usize) -> Self {
        Self {
            producers: Mutex::new(Rank::Leaf, FxHashMap::default()),
            has_producers: AtomicBool::new(false),
            most_bytes: MOST_BYTES.min(device_bytes / 8),
        }
    }

    pub(super) fn add(&self, producer: u64, last_use: Position, bytes: usize) {
        // Dropped after the lock, since a flight may hold the last reference to its timeline.
        let mut ended = Vec::new();
        let mut producers = self.producers.lock();
        let producer = producers.entry(producer).or_default();
        producer.remove_ended(&mut ended);
        producer.flights.push_back(Flight { last_use, bytes });
        producer.bytes += bytes;
        producer.largest = producer.largest.max(bytes);
        self.has_producers.store(true, Relaxed);
    }

    /// Forgets the producers that have nothing in flight.
    pub(super) fn prune(&self) {
        let mut ended = Vec::new();
        let mut producers = self.producers.lock();
        producers.retain(|_, producer| {
            producer.remove_all_ended(&mut ended);
            !producer.flights.is_empty()
        });
        self.has_producers.store(!producers.is_empty(), Relaxed);
    }

    /// The oldest flight of a producer that has too many.
    fn oldest_if_too_many(&self, producer: u64) -> Option<Position> {
        let mut ended = Vec::new();
        let mut producers = self.producers.lock();
        let producer = producers.get_mut(&producer)?;
        producer.remove_ended(&mut ended);
        if producer.has_too_many(self.most_bytes) {
            producer.remove_all_ended(&mut ended);
        }
        if !producer.has_too_many(self.most_bytes) {
            return None;
        }
        Some(producer.flights.front()?.last_use.clone())
    }

    /// If a producer has too much in flight, waits for its oldest flight. True if that has now ended.
    pub(super) fn wait_if_too_many(&self, call: &'static str, producer: u64) -> bool {
        if !self.has_producers.load(Relaxed) {
            return false;
        }
        let Some(oldest) = self.oldest_if_too_many(producer) else { return false };
        // The consumer may be held by something that only this thread can end.
        let may_be_held = || !blocker::is_clear(Scope::Device(oldest.timeline.ordinal()));
        let gives_up = |waited| waited > LONG_PATIENCE || waited > PATIENCE && may_be_held();
        let has_ended = oldest.poll(call, gives_up).unwrap_or(false);
        if !has_ended && let Some(producer) = self.producers.lock().get_mut(&producer) {
            producer.is_stalled = true;
        }
        has_ended
    }
}
