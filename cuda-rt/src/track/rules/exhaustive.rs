//! Every short sequence of uses, against a model that knows what each stream is ordered after.

use std::sync::Arc;

use super::access::{Access, ByteRange};
use super::grant::{Progress, Stamp};
use super::usage::{Dependency, Request, Usage, acquire};

pub(super) struct Timeline(pub(super) Progress);

impl AsRef<Progress> for Timeline {
    fn as_ref(&self) -> &Progress {
        &self.0
    }
}

const FRONT: ByteRange = ByteRange { start: 0, end: 2 };
const BACK: ByteRange = ByteRange { start: 2, end: 4 };
const MIDDLE: ByteRange = ByteRange { start: 1, end: 3 };
const GRAPH_USES: [(ByteRange, Access); 2] = [(FRONT, Access::Write), (BACK, Access::Read)];

#[derive(Clone, Copy, Debug)]
enum Step {
    Use(ByteRange, Access),
    Replay,
    /// The host waits for the stream.
    Synchronize,
    HandOver,
}

/// A set of steps, by their places in the sequence. A step's stamp is its place plus 1.
type Steps = u32;

struct Model {
    usage: Usage<Timeline>,
    timelines: [Arc<Timeline>; 3],
    /// For each step so far: its stream, and the steps that have ended when it has.
    history: Vec<(usize, Steps)>,
    uses: Vec<(usize, ByteRange, Access)>,
    /// The steps that the host has seen end.
    seen: Steps,
    has_handed_over: bool,
    /// Whether writes try `Usage::try_take_over` first.
    takes_over: bool,
}

impl Model {
    fn new(takes_over: bool) -> Self {
        let timelines = [1, 2, 3].map(|id| Arc::new(Timeline(Progress::new(id, false))));
        Self {
            usage: Usage::new(None),
            timelines,
            history: Vec::new(),
            uses: Vec::new(),
            seen: 0,
            has_handed_over: false,
            takes_over,
        }
    }

    fn tail(&self, stream: usize) -> Steps {
        self.history.iter().rfind(|&&(on, _)| on == stream).map_or(0, |&(_, steps)| steps)
    }

    fn covered(&self, dependencies: &[Dependency<Timeline>]) -> Steps {
        let steps = |of: &Dependency<_>| {
            of.stamp.checked_sub(1).map_or(0, |at| self.history[at as usize].1)
        };
        dependencies.iter().map(steps).fold(0, |all, steps| all | steps)
    }

    /// Does what `submit` does, and returns the dependencies.
    fn submit(
        &self,
        stream: usize,
        uses: &[(ByteRange, Access)],
        graph: Option<u64>,
    ) -> Vec<Dependency<Timeline>> {
        let timeline = &self.timelines[stream];
        let stamp = self.history.len() as Stamp + 1;
        let requests = Vec::from_iter(uses.iter().map(|&(range, access)| Request {
            usage: &self.usage,
            range,
            access,
        }));
        let mut stamper = timeline.0.stamper(stamp);
        let is_granted = match graph {
            Some(version) => stamper.try_replay(version),
            None => requests.iter().all(|request| request.try_repeat(&mut stamper)),
        };
        drop(stamper);
        if is_granted {
            return Vec::new();
        }
        if uses == [(ByteRange::ALL, Access::Write)]
            && self.takes_over
            && let Some(earlier) = self.usage.try_take_over(timeline, stamp)
        {
            return Vec::from_iter(Some(earlier).filter(|earlier| !earlier.is_over()));
        }
        acquire(timeline, stamp, &requests, graph).unwrap().dependencies
    }

    /// Returns how many waits it took.
    fn step(&mut self, stream: usize, step: Step) -> Result<usize, &'static str> {
        let at = self.history.len();
        let timeline = &self.timelines[stream];
        let mut before = self.tail(stream);
        let (uses, graph): (&[_], _) = match step {
            Step::Use(range, access) => (&[(range, access)], None),
            Step::Replay => (&GRAPH_USES, Some(1)),
            Step::Synchronize => {
                timeline.0.advance_completed(at as Stamp + 1);
                self.seen |= before | 1 << at;
                (&[], None)
            }
            Step::HandOver => {
                self.usage.hand_over(timeline, at as Stamp + 1);
                self.has_handed_over = true;
                (&[], None)
            }
        };
        let conflicts = |&&(_, range, access): &&(usize, ByteRange, Access)| {
            uses.iter().any(|new| new.0.overlaps(range) && new.1.max(access) == Access::Write)
        };
        let conflicts = self.uses.iter().filter(conflicts).fold(0, |all, &(at, ..)| all | 1 << at);
        let dependencies = self.submit(stream, uses, graph);
        for dependency in &dependencies {
            if dependency.is_over()
                || conflicts >> (dependency.stamp - 1) & 1 == 0 && !self.has_handed_over
            {
                return Err("a false wait");
            }
        }
        before |= self.covered(&dependencies);
        if conflicts & !(before | self.seen) != 0 {
            return Err("a race");
        }
        self.history.push((stream, before | 1 << at));
        self.uses.extend(uses.iter().map(|&(range, access)| (at, range, access)));
        Ok(dependencies.len())
    }

    fn finish(mut self) -> Result<(), &'static str> {
        let last_uses = self.usage.finish().into_vec();
        let ended = self.covered(&last_uses) | self.seen;
        if self.uses.iter().any(|&(at, ..)| ended >> at & 1 == 0) {
            return Err("a free that overtakes a use");
        }
        let has_grant = |timeline: &Arc<Timeline>| timeline.0.stamper(0).try_replay(1);
        if self.timelines.iter().any(has_grant) {
            Err("a grant that outlives its resource")
        } else {
            Ok(())
        }
    }
}

/// Returns how many waits the steps took.
fn check(steps: &[(usize, Step)]) -> usize {
    let [waits, with_short_cut] = [false, true].map(|takes_over| {
        let mut model = Model::new(takes_over);
        let waits: Result<usize, _> =
            steps.iter().map(|&(stream, step)| model.step(stream, step)).sum();
        waits
            .and_then(|waits| model.finish().map(|()| waits))
            .unwrap_or_else(|fault| panic!("{fault} in {steps:?}"))
    });
    assert_eq!(waits, with_short_cut, "{steps:?}");
    waits
}

/// Streams are alike, so they appear in the order of their numbers.
fn check_all(steps: &mut Vec<(usize, Step)>, len: usize, choices: &[Step]) {
    if steps.len() == len {
        check(steps);
        return;
    }
    let streams = steps.iter().map(|&(stream, _)| stream + 2).max().unwrap_or(1).min(3);
    for next in (0..streams).flat_map(|stream| choices.iter().map(move |&step| (stream, step))) {
        steps.push(next);
        check_all(steps, len, choices);
        steps.pop();
    }
}

fn uses(ranges: &[ByteRange]) -> impl Iterator<Item = Step> {
    ranges
        .iter()
        .flat_map(|&range| [Step::Use(range, Access::Read), Step::Use(range, Access::Write)])
}

#[test]
fn every_four_steps_of_any_kind_on_three_streams_are_ordered_with_no_false_wait() {
    let others = [Step::Replay, Step::Synchronize, Step::HandOver];
    let choices = Vec::from_iter(uses(&[ByteRange::ALL, FRONT, BACK, MIDDLE]).chain(others));
    check_all(&mut Vec::new(), 4, &choices);
}

#[test]
fn every_six_steps_on_a_whole_buffer_are_ordered_with_no_false_wait() {
    check_all(
        &mut Vec::new(),
        6,
        &Vec::from_iter(uses(&[ByteRange::ALL]).chain([Step::Synchronize])),
    );
}

/// These are long enough for finished uses to be pruned.
#[test]
fn long_random_sequences_are_ordered_with_no_false_wait() {
    let mut random = 1u64;
    let mut below = |limit: u64| {
        random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (random >> 33) % limit
    };
    for _ in 0..3000 {
        let step = |_| {
            let start = below(40);
            let step = match below(12) {
                0 => Step::Synchronize,
                1 => Step::Replay,
                kind => {
                    let access = if kind < 5 { Access::Write } else { Access::Read };
                    Step::Use(ByteRange { start, end: start + 1 + below(3) }, access)
                }
            };
            (below(3) as usize, step)
        };
        check(&Vec::from_iter((0..Steps::BITS).map(step)));
    }
}

#[test]
fn only_the_first_read_on_another_stream_waits() {
    let [write, read, other] = [(0, Access::Write), (0, Access::Read), (1, Access::Read)]
        .map(|(stream, access)| (stream, Step::Use(ByteRange::ALL, access)));
    assert_eq!(check(&[write, read, write, read]), 0);
    assert_eq!(check(&[write, other, other, read, other]), 1);
}
