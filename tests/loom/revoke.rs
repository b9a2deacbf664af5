//! Of two conflicting pieces of work, exactly one waits for the other, however their threads meet.

use std::sync::Arc;

use loom::thread;

use crate::track::Stamp;
use crate::track::rules::access::Access::{self, Read, Write};
use crate::track::rules::access::ByteRange;
use crate::track::rules::usage::{Request, Usage, acquire};
use crate::{Timeline, timelines};

const PART: ByteRange = ByteRange { start: 0, end: 8 };

type Resources = Arc<[Usage<Timeline>; 2]>;

#[derive(Clone)]
struct Work {
    timeline: Arc<Timeline>,
    /// Each has the index of a resource, in ascending order.
    uses: Vec<(usize, ByteRange, Access)>,
    graph: Option<u64>,
}

/// The stamp that work got, and the greatest of the other stream's that it waits for.
struct Submitted {
    stamp: Stamp,
    waits_for: Stamp,
}

impl Work {
    /// Does what `submit` does.
    fn submit(&self, resources: &Resources, mut stamp: Stamp) -> Submitted {
        let request =
            |&(at, range, access): &(usize, _, _)| Request { usage: &resources[at], range, access };
        let requests = Vec::from_iter(self.uses.iter().map(request));
        let is_granted = |stamp| {
            let mut stamper = self.timeline.0.stamper(stamp);
            match self.graph {
                Some(version) => stamper.try_replay(version),
                None => requests.iter().all(|request| request.try_repeat(&mut stamper)),
            }
        };
        if is_granted(stamp) {
            return Submitted { stamp, waits_for: 0 };
        }
        let mut dependencies = Vec::new();
        for request in &requests {
            if self.graph.is_none() && request.access == Write && request.range.is_all() {
                stamp += 1;
                dependencies.extend(request.usage.try_take_over(&self.timeline, stamp));
            }
        }
        stamp += 1;
        if dependencies.is_empty() || !is_granted(stamp) {
            stamp += 1;
            dependencies.extend(
                acquire(&self.timeline, stamp, &requests, self.graph).unwrap().dependencies,
            );
        }
        Submitted { stamp, waits_for: dependencies.iter().map(|on| on.stamp).max().unwrap_or(0) }
    }
}

type Uses = &'static [(usize, ByteRange, Access)];

/// Each stream makes its `warm` uses, and then both make their `racing` ones at once.
fn race(warm: [Uses; 2], racing: [Uses; 2], graph: Option<u64>) {
    let mut model = loom::model::Builder::new();
    // With two resources on each side there are too many interleavings to try them all.
    model.preemption_bound = (racing[1].len() > 1).then_some(4);
    model.check(move || {
        let resources: Resources = Arc::new([Usage::new(None), Usage::new(None)]);
        let timelines = timelines::<2>();
        let work = |at: usize, uses: Uses| Work {
            timeline: timelines[at].clone(),
            uses: uses.to_vec(),
            graph: graph.filter(|_| at == 0),
        };
        (0..2).for_each(|at| _ = work(at, warm[at]).submit(&resources, 1));
        let other = thread::spawn({
            let (work, resources) = (work(1, racing[1]), resources.clone());
            move || work.submit(&resources, 10)
        });
        let (first, second) = (work(0, racing[0]).submit(&resources, 10), other.join().unwrap());
        assert_ne!(
            first.waits_for >= second.stamp,
            second.waits_for >= first.stamp,
            "a race or a deadlock"
        );
    });
}

#[test]
fn an_owner_races_a_reader() {
    const WRITE: Uses = &[(0, ByteRange::ALL, Write)];
    race([WRITE, &[]], [WRITE, &[(0, ByteRange::ALL, Read)]], None);
}

#[test]
fn a_granted_read_races_a_writer() {
    const READ: Uses = &[(0, PART, Read)];
    race([READ, &[]], [READ, &[(0, ByteRange::ALL, Write)]], None);
}

#[test]
fn a_replay_races_a_reader_of_one_of_its_buffers() {
    const GRAPH: Uses = &[(0, ByteRange::ALL, Read), (1, PART, Write)];
    race([GRAPH, &[]], [GRAPH, &[(1, ByteRange::ALL, Read)]], Some(1));
}

#[test]
fn two_owners_each_want_the_others_buffer() {
    const BOTH: Uses = &[(0, ByteRange::ALL, Write), (1, ByteRange::ALL, Write)];
    race([&[(0, ByteRange::ALL, Write)], &[(1, ByteRange::ALL, Write)]], [BOTH, BOTH], None);
}

#[test]
fn a_mapping_races_a_replay() {
    loom::model(|| {
        let (usage, [timeline]) = (Arc::new(Usage::new(None)), timelines());
        let request = [Request { usage: &*usage, range: ByteRange::ALL, access: Write }];
        acquire(&timeline, 1, &request, Some(1)).unwrap();
        let mapping = thread::spawn({
            let usage = usage.clone();
            move || usage.map(ByteRange::ALL)[0].stamp
        });
        let is_replayed = timeline.0.stamper(2).try_replay(1);
        let is_replayed = is_replayed || acquire(&timeline, 2, &request, Some(1)).is_some();
        assert_eq!(mapping.join().unwrap() == 2, is_replayed);
    });
}
