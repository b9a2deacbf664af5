//! The page bookkeeping against a model of the device, which knows each page and each last use.

use std::collections::BTreeMap;

use super::*;

const MIB: usize = 1 << 20;
const DEVICE_BYTES: usize = 80 << 30;
const STREAMS: usize = 3;

struct Buffer {
    place: Place,
    addresses: Range<u64>,
}

/// Each page is new memory and is mapped once, so buffers share a physical byte only if they share an address.
struct Model {
    space: Space,
    next_range: u64,
    /// The end of each mapped page, and of each live buffer, by its start.
    pages: BTreeMap<u64, u64>,
    live: BTreeMap<u64, u64>,
    /// The freed memory that work may still use.
    unfinished: Vec<(Range<u64>, LastUse)>,
    reserved: usize,
    peak_reserved: usize,
}

fn overlap(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start < second.end && second.start < first.end
}

fn any_overlaps(ends: &BTreeMap<u64, u64>, range: &Range<u64>) -> bool {
    ends.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start)
}

impl Model {
    fn new() -> Self {
        Self {
            space: Space::new(),
            next_range: PAGE as u64,
            pages: BTreeMap::new(),
            live: BTreeMap::new(),
            unfinished: Vec::new(),
            reserved: 0,
            peak_reserved: 0,
        }
    }

    fn plan(&mut self, growth: Growth, owner: u64) -> PageRun {
        self.space.plan(growth, owner).unwrap_or_else(|| {
            let bytes = growth.ample_range_bytes(DEVICE_BYTES);
            self.space.add_range(growth, self.next_range, bytes);
            // Ranges may touch, and need not be aligned to large pages.
            self.next_range += bytes as u64;
            self.space.plan(growth, owner).expect("the new range has room")
        })
    }

    fn grow(&mut self, owner: u64, bytes: usize) -> Found {
        let growth = Growth::options(bytes).next().unwrap();
        let run = self.plan(growth, owner);
        assert!(!any_overlaps(&self.pages, &run.addresses), "{run:?} is mapped already");
        assert_eq!(run.bytes() % growth.page_bytes(), 0);
        for start in run.addresses.clone().step_by(growth.page_bytes()) {
            self.pages.insert(start, start + growth.page_bytes() as u64);
        }
        self.reserved += run.bytes();
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        self.space.add_mapped(run, owner, bytes).expect("nothing came between")
    }

    fn allocate(&mut self, owner: u64, bytes: usize) -> Buffer {
        let found = self.space.take(owner, bytes).unwrap_or_else(|| self.grow(owner, bytes));
        let addresses = found.address..found.address + bytes as u64;
        assert!(!any_overlaps(&self.live, &addresses), "{addresses:?} is another buffer's");
        let mut mapped_to = addresses.start;
        while mapped_to < addresses.end {
            let (&start, &end) = self.pages.range(..=mapped_to).next_back().expect("no page");
            assert!(end > mapped_to, "{mapped_to:#x} is not mapped");
            assert!((end - start) as usize <= PAGE.max(bytes), "a page is too large for {bytes}");
            assert!(!is_small(bytes) || end >= addresses.end, "a small buffer is on two pages");
            mapped_to = end;
        }
        for (_, last) in self.unfinished.iter().filter(|(range, _)| overlap(range, &addresses)) {
            assert!(last.owner == owner && last.stamp <= found.last_use, "{last:?} is not ordered");
        }
        self.live.insert(addresses.start, addresses.end);
        Buffer { place: found.place, addresses }
    }

    /// The last use follows the allocation, and so stands for the earlier ones too.
    fn free(&mut self, buffer: Buffer, last_use: LastUse) {
        self.live.remove(&buffer.addresses.start);
        self.space.free(buffer.place, last_use);
        if last_use != LastUse::NONE {
            self.unfinished.push((buffer.addresses, last_use));
        }
    }

    fn complete(&mut self, ended: LastUse) {
        self.unfinished.retain(|(_, last)| last.owner != ended.owner || last.stamp > ended.stamp);
        self.space.settle(ended);
    }

    fn release(&mut self, bytes: usize) {
        let available = self.space.idle_page_bytes();
        let before = self.reserved;
        for run in self.space.take_idle_pages(bytes) {
            assert!(!any_overlaps(&self.live, &run.addresses), "{run:?} holds a buffer");
            assert!(self.unfinished.iter().all(|(range, _)| !overlap(range, &run.addresses)));
            let mut start = run.addresses.start;
            while start < run.addresses.end {
                start = self.pages.remove(&start).expect("a run is whole pages");
            }
            assert_eq!(start, run.addresses.end);
            self.reserved -= run.bytes();
            let _ = self.space.add_unmapped(run);
        }
        assert!((bytes.min(available)..=available).contains(&(before - self.reserved)));
    }
}

#[test]
fn no_byte_is_shared_and_no_page_is_reused_or_unmapped_too_early() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut model = Model::new();
        let mut buffers = Vec::new();
        let mut stamps = [0; STREAMS + 1];
        for _ in 0..3000 {
            let stream = random.usize(1..=STREAMS);
            let owner = stream as u64;
            let most_bytes = 1 << random.u32(8..=31);
            let bytes = random.usize(1..most_bytes);
            match random.u8(..20) {
                0..9 => buffers.push((model.allocate(owner, bytes), stream)),
                9..16 if !buffers.is_empty() => {
                    let (buffer, stream) = buffers.swap_remove(random.usize(..buffers.len()));
                    stamps[stream] += 1;
                    model.free(buffer, LastUse { owner: stream as u64, stamp: stamps[stream] });
                }
                16 => {
                    // A mapping that fails.
                    let run = model.plan(Growth::options(bytes).last().unwrap(), owner);
                    let _ = model.space.add_unmapped(run);
                }
                17 => {
                    if random.bool() {
                        model.space.disown_idle_parts();
                    }
                    model.release(bytes);
                }
                _ => model.complete(LastUse { owner, stamp: random.u64(..=stamps[stream]) }),
            }
        }
        for owner in 1..=STREAMS as u64 {
            model.complete(LastUse { owner, stamp: Stamp::MAX });
        }
        model.release(usize::MAX);
        for (&start, &end) in &model.pages {
            assert!(any_overlaps(&model.live, &(start..end)), "an empty page is left, seed {seed}");
        }
        for (buffer, _) in buffers {
            model.free(buffer, LastUse::NONE);
        }
        model.release(usize::MAX);
        assert_eq!((model.reserved, model.space.free_bytes()), (0, 0), "seed {seed}");
    }
}

#[test]
fn survivors_between_dropped_larger_buffers_keep_little_else() {
    let sizes =
        [2 * MIB, 5 * MIB / 2, 7 * MIB, 17 * MIB, 70 * MIB, 600 * MIB].map(|size| size + 512);
    for (kept_bytes, factor) in
        sizes.into_iter().flat_map(|size| [2, 3, 12].map(|factor| (size, factor)))
    {
        let mut model = Model::new();
        let mut dropped = Vec::new();
        for _ in 0..40 {
            dropped.push(model.allocate(1, kept_bytes * factor));
            model.allocate(1, kept_bytes);
        }
        for buffer in dropped {
            model.free(buffer, LastUse::NONE);
        }
        model.release(usize::MAX);
        assert!(
            model.reserved <= 50 * kept_bytes,
            "{} for {kept_bytes} x {factor}",
            model.reserved
        );
    }
}

#[test]
fn growing_buffers_take_as_much_as_the_largest() {
    let mut model = Model::new();
    for bytes in (16 * MIB..64 * MIB).step_by(100_000) {
        let buffer = model.allocate(1, bytes);
        model.free(buffer, LastUse::NONE);
    }
    assert_eq!(model.peak_reserved, 64 * MIB);
}
