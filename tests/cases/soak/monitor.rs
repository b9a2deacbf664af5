//! The watchdog for hangs, and the record of memory over time.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use cuda_rt::Result;

use super::Server;
use super::flatness::Sample;
use super::requests::KINDS;

/// A client that serves no request for this long hangs.
pub(super) const LONGEST_STALL: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_millis(100);
/// A shorter run ends before the pools have filled.
const SHORTEST_FLAT_RUN: Duration = Duration::from_secs(30);

/// Ends the process, since the clients that hang cannot be joined.
fn report_hang(server: &Server, has_ended: &dyn Fn(usize) -> bool) -> ! {
    for (id, (served, kind)) in server.progress.iter().enumerate().filter(|&(id, _)| !has_ended(id))
    {
        println!(
            "client {id} is in {:?}, after {served:?} requests",
            KINDS[kind.load(SeqCst) as usize]
        );
    }
    println!("a client hangs");
    std::process::abort()
}

/// Watches the clients for `length`, or until one ends, and samples the memory all along.
pub(super) fn watch(
    server: &Server,
    length: Duration,
    has_ended: &dyn Fn(usize) -> bool,
) -> Result<Vec<Sample>> {
    let start = Instant::now();
    let mut last_seen = server.progress.each_ref().map(|_| (0, start));
    let (mut samples, mut reports) = (Vec::new(), 0);
    while start.elapsed() < length && !(0..last_seen.len()).any(has_ended) {
        std::thread::sleep(TICK);
        for ((served, _), (before, since)) in server.progress.iter().zip(&mut last_seen) {
            if std::mem::replace(before, served.load(SeqCst)) != *before {
                *since = Instant::now();
            } else if since.elapsed() > LONGEST_STALL {
                report_hang(server, has_ended);
            }
        }
        let now = Sample::take(&server.device)?;
        samples.push(now);
        if start.elapsed() >= length * (reports + 1) / 6 {
            reports += 1;
            let served: u64 = last_seen.iter().map(|&(served, _)| served).sum();
            let Sample { host, pool, other } = now;
            println!(
                "{:.0?}: {served} requests, host {host} MiB, pool {pool} MiB, other {other} MiB",
                start.elapsed()
            );
        }
    }
    Ok(if length >= SHORTEST_FLAT_RUN && !cuda_tests::is_on_stand_in() {
        samples
    } else {
        Vec::new()
    })
}

pub(super) fn await_end(server: &Server, has_ended: &dyn Fn(usize) -> bool) {
    let start = Instant::now();
    while !(0..server.progress.len()).all(has_ended) {
        if start.elapsed() > LONGEST_STALL {
            report_hang(server, has_ended);
        }
        std::thread::sleep(TICK / 10);
    }
}
