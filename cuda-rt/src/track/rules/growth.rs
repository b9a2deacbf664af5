//! What a use costs must not grow with the uses that came before it.

use std::sync::Arc;

use super::access::{Access, ByteRange, StreamUse};
use super::exhaustive::Timeline;
use super::grant::{Progress, Stamp};
use super::ranges::UseSet;
use super::usage::{Request, Usage, acquire};

fn timeline(id: u64, is_adopted: bool) -> Arc<Timeline> {
    Arc::new(Timeline(Progress::new(id, is_adopted)))
}

fn row(index: u64) -> ByteRange {
    ByteRange { start: 16 * index, end: 16 * index + 16 }
}

/// Writes `range`, and returns how many other streams that has to wait for.
fn write(
    usage: &Usage<Timeline>,
    on: &Arc<Timeline>,
    stamp: Stamp,
    range: ByteRange,
    graph: Option<u64>,
) -> usize {
    let requests = [Request { usage, range, access: Access::Write }];
    acquire(on, stamp, &requests, graph).expect("it is not mapped").dependencies.len()
}

#[test]
fn a_search_finds_what_a_scan_does() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut set = UseSet::default();
    let mut all = Vec::<(ByteRange, u32)>::new();
    for id in 0..5000 {
        let start = random.u64(..10_000);
        let longest = 1 << random.u32(..8);
        let range = match random.u8(..250) {
            0 => ByteRange::ALL,
            _ => ByteRange { start, end: start + random.u64(1..=longest) },
        };
        let stays = |other: u32| !(other + id).is_multiple_of(8);
        let mut found = Vec::new();
        set.retain_overlapping(range, |entry| {
            found.push(entry.when);
            stays(entry.when)
        });
        found.sort_unstable();
        let overlapping = all.iter().filter(|(other, _)| other.overlaps(range));
        assert_eq!(found, Vec::from_iter(overlapping.map(|&(_, id)| id)));
        all.retain(|&(other, id)| !other.overlaps(range) || stays(id));
        set.add(StreamUse { range, when: id, is_followed: false });
        all.push((range, id));
        assert_eq!(set.len(), all.len());
    }
    assert!(all.len() > 500, "only {} uses were ever kept", all.len());
}

#[test]
fn rows_of_an_adopted_stream_are_joined_and_still_followed() {
    let adopted = timeline(1, true);
    let other = timeline(2, false);
    let usage = Usage::new(None);
    for index in (0..20_000).filter(|&index| index != 7) {
        write(&usage, &adopted, index + 1, row(index), None);
        assert!(usage.tracked_uses() <= 1024, "{} at row {index}", usage.tracked_uses());
    }
    assert_eq!(write(&usage, &other, 1, row(7), None), 0);
    assert_eq!(write(&usage, &other, 2, row(8), None), 1);
}

#[test]
fn each_of_many_graphs_keeps_its_grant_until_its_version_goes() {
    let stream = timeline(1, true);
    let usage = Usage::new(None);
    for version in 1..=2000 {
        write(&usage, &stream, version, ByteRange::ALL, Some(version));
        stream.0.advance_completed(version);
    }
    assert!((1..=2000).all(|version| stream.0.stamper(2000).try_replay(version)));

    for version in 1..=10_000 {
        usage.revoke_version(version);
        assert!(!stream.0.stamper(version + 2000).try_replay(version));
        if version >= 2000 {
            write(&usage, &stream, version + 2000, ByteRange::ALL, Some(version + 1));
        }
    }
    assert!(usage.tracked_uses() <= 32, "{}", usage.tracked_uses());
}
