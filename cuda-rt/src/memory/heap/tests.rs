//! Random histories, against a model that knows the state of every granule.

use super::{GRANULE, Heap, LastUse, Taken};

const STREAMS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Granule {
    Absent,
    Live,
    /// With the stream and the stamp of its last use.
    Free(Option<(usize, u64)>),
}

#[derive(Default)]
struct Model {
    heap: Heap,
    granules: Vec<Granule>,
    live: Vec<Taken>,
    /// Each stream's last stamp.
    stamps: [u64; STREAMS],
    /// When each stream came to follow each other's stamp: its own stamp, the other, and that stamp.
    waits: [Vec<(u64, usize, u64)>; STREAMS],
    finished: [u64; STREAMS],
}

fn owner(stream: usize) -> u64 {
    stream as u64 + 1
}

impl Model {
    fn granules(&mut self, block: Taken) -> &mut [Granule] {
        &mut self.granules[block.address as usize / GRANULE..]
            [..self.heap.block(block.id).bytes / GRANULE]
    }

    /// Whether all that follows `last_use` follows this stamp of a stream.
    fn covers(&self, last_use: LastUse, (stream, stamp): (usize, u64)) -> bool {
        let through_waits = |&(at, other, up_to): &(u64, usize, u64)| {
            at <= last_use.stamp
                && self.covers(LastUse { owner: owner(other), stamp: up_to }, (stream, stamp))
        };
        let is_direct = self.finished[stream] >= stamp
            || last_use.owner == owner(stream) && last_use.stamp >= stamp;
        let of_owner = (last_use.owner as usize).checked_sub(1).map(|at| &self.waits[at]);
        let latest = |other| of_owner?.iter().rfind(|it| it.0 <= last_use.stamp && it.1 == other);
        is_direct || (0..STREAMS).filter_map(latest).any(through_waits)
    }

    /// Checks a block that the heap has handed out, and marks it.
    fn check(&mut self, block: Taken, becomes: Granule) {
        for granule in self.granules(block).to_vec() {
            let Granule::Free(last) = granule else { panic!("{block:?} has {granule:?} memory") };
            assert!(
                last.is_none_or(|last| self.covers(block.last_use, last)),
                "{block:?} {last:?}"
            );
        }
        self.granules(block).fill(becomes);
    }

    fn allocate(&mut self, stream: usize, bytes: usize, extends: bool) {
        let block = self.heap.take(owner(stream), bytes).unwrap_or_else(|| {
            self.granules.extend((!extends).then_some(Granule::Absent));
            let end = (self.granules.len() * GRANULE) as u64;
            let added = (bytes - self.heap.room_at_end(end, owner(stream))).div_ceil(GRANULE) + 2;
            self.granules.extend(vec![Granule::Free(None); added]);
            self.heap.extend(end, added * GRANULE, owner(stream));
            self.heap.take(owner(stream), bytes).expect("room was added")
        });
        assert!([0, owner(stream)].contains(&block.last_use.owner));
        assert_eq!(self.heap.block(block.id).bytes, bytes.next_multiple_of(GRANULE));
        self.check(block, Granule::Live);
        self.live.push(block);
    }

    fn tick(&mut self, stream: usize) -> u64 {
        self.stamps[stream] += 1;
        self.stamps[stream]
    }

    /// The stream writes the block, which orders it after the block's earlier uses.
    fn free(&mut self, at: usize, stream: usize) {
        let (block, stamp) = (self.live.swap_remove(at), self.tick(stream));
        self.granules(block).fill(Granule::Free(Some((stream, stamp))));
        self.heap.free(block.id, LastUse { owner: owner(stream), stamp });
    }

    fn follow(&mut self, stream: usize, other: usize) {
        let (up_to, stamp) = (self.stamps[other], self.tick(stream));
        self.waits[stream].push((stamp, other, up_to));
        let [up_to, to] = [(other, up_to), (stream, stamp)];
        let [up_to, to] = [up_to, to].map(|(of, stamp)| LastUse { owner: owner(of), stamp });
        self.heap.transfer(up_to, to);
    }

    fn finish(&mut self, stream: usize, stamp: u64) {
        for (at, other, up_to) in self.waits[stream].clone() {
            if at <= stamp && self.finished[other] < up_to {
                self.finish(other, up_to);
            }
        }
        self.finished[stream] = self.finished[stream].max(stamp);
        self.waits[stream].retain(|&(at, ..)| at > stamp);
        self.heap.transfer(LastUse { owner: owner(stream), stamp }, LastUse::NONE);
    }

    fn remove_segment(&mut self) -> bool {
        let Some((id, addresses)) = self.heap.unused().next() else { return false };
        let bytes = (addresses.end - addresses.start) as usize;
        let segment = self.heap.take_from(id, bytes);
        self.check(segment, Granule::Absent);
        self.heap.free(id, segment.last_use);
        self.heap.remove_unused(id);
        let start = segment.address as usize / GRANULE;
        let neighbours = [start.wrapping_sub(1), start + bytes / GRANULE];
        assert!(
            neighbours
                .iter()
                .all(|&at| self.granules.get(at).is_none_or(|it| *it == Granule::Absent))
        );
        true
    }
}

#[test]
fn blocks_never_overlap_and_are_reused_only_after_their_last_use() {
    for seed in 0..100 {
        let (mut rng, mut model) = (fastrand::Rng::with_seed(seed), Model::default());
        for _ in 0..600 {
            let stream = rng.usize(..STREAMS);
            match rng.usize(..16) {
                0..6 => model.allocate(stream, rng.usize(1..12 * GRANULE), rng.bool()),
                6..12 if !model.live.is_empty() => {
                    model.free(rng.usize(..model.live.len()), stream)
                }
                12 => model.follow(stream, (stream + rng.usize(1..STREAMS)) % STREAMS),
                13 => model.finish(stream, rng.u64(..=model.stamps[stream])),
                14 => _ = model.remove_segment(),
                _ => {}
            }
            let free = model.granules.iter().filter(|it| matches!(it, Granule::Free(_))).count();
            assert_eq!(model.heap.free_bytes(), free * GRANULE, "seed {seed}");
        }
        while !model.live.is_empty() {
            model.free(0, rng.usize(..STREAMS));
        }
        (0..STREAMS).for_each(|stream| model.finish(stream, model.stamps[stream]));
        while model.remove_segment() {}
        assert_eq!((model.heap.free_bytes(), model.heap.unused().count()), (0, 0), "seed {seed}");
    }
}

#[test]
fn the_smallest_block_that_fits_is_taken() {
    let mut heap = Heap::default();
    for (address, granules, owner) in [(0, 8, 1), (1 << 20, 4, 0), (2 << 20, 3, 2), (3 << 20, 6, 1)]
    {
        heap.add_segment(address, granules * GRANULE, LastUse { owner, stamp: 0 });
    }
    let addresses = [3, 5, 8, 2].map(|size| heap.take(1, size * GRANULE).map(|it| it.address));
    assert_eq!(addresses, [Some(1 << 20), Some(3 << 20), Some(0), None]);
}
