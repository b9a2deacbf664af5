//! Captures beside other threads.

use std::thread;

use cuda_rt::{Device, Stream};

use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    cases![an_event_of_an_open_capture_goes_to_no_other_thread, captures_race_records]
}

/// The driver crashes if another thread records such an event.
fn an_event_of_an_open_capture_goes_to_no_other_thread() -> Outcome {
    let device = Device::new(0)?;
    let (captured, other) = (Stream::new(&device)?, Stream::new(&device)?);
    captured.capture(|stream| {
        let dropped = stream.record()?.as_raw() as usize;
        let record = || other.record().map(|event| event.as_raw() as usize);
        let recorded = thread::scope(|scope| scope.spawn(record).join()).expect("no panic")?;
        assert_ne!(recorded, dropped);
        Ok(())
    })?;
    Ok(())
}

fn captures_race_records() -> Outcome {
    let device = Device::new(0)?;
    let (captured, other) = (Stream::new(&device)?, Stream::new(&device)?);
    thread::scope(|scope| {
        let capturing = scope.spawn(|| {
            (0..5000).try_for_each(|_| {
                let (graph, ()) = captured.capture(|_| Ok(()))?;
                graph.node_counts().map(|counts| assert_eq!(counts.total, 0))
            })
        });
        for _ in (0..100_000).take_while(|_| !capturing.is_finished()) {
            other.record()?;
        }
        Ok(capturing.join().expect("no panic")?)
    })
}
