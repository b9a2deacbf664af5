//! Each job is taken exactly once, and never before its stamp is complete.

use std::sync::Arc;

use loom::thread;

use crate::queues::Queues;
use crate::track::Stamp;
use crate::{Timeline, timelines};

/// A job is its timeline and stamp. The device has come as far as `reached`.
fn collect(queues: &Queues<Timeline, (Arc<Timeline>, Stamp)>, reached: Stamp) -> Vec<Stamp> {
    let poll = |timeline: &Arc<Timeline>, stamp: Stamp| {
        timeline.0.advance_completed(stamp.min(reached));
        stamp <= reached
    };
    let checked = |(timeline, stamp): (Arc<Timeline>, Stamp)| {
        assert!(timeline.0.completed() >= stamp, "a job was taken early");
        stamp
    };
    queues.take_due(usize::MAX, poll).into_iter().map(checked).collect()
}

#[test]
fn two_collectors_race_a_new_job() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (queues, [first, second]) = (Arc::new(Queues::new()), timelines());
        queues.push(&first, 1, (first.clone(), 1));
        queues.push(&second, 4, (second.clone(), 4));
        let collectors = [2, 3].map(|reached| {
            let queues = queues.clone();
            thread::spawn(move || collect(&queues, reached))
        });
        queues.push(&first, 3, (first.clone(), 3));
        let mut taken =
            Vec::from_iter(collectors.into_iter().flat_map(|collector| collector.join().unwrap()));
        assert!(taken.contains(&1) && !taken.contains(&4), "{taken:?}");
        taken.extend(collect(&queues, 4));
        taken.sort_unstable();
        assert_eq!(taken, [1, 3, 4]);
        assert!(queues.tails().is_empty());
    });
}
