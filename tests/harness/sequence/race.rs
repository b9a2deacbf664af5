//! A replay writes its buffers without borrowing them, so no lock of the user's keeps it apart from
//! other uses.

use std::sync::Barrier;

use cuda_rt::{Device, Result, Stream};

use super::Kernels;

const LEN: usize = 256;

/// Two threads replay graphs that add to a buffer, while a third adds to it and reads it.
///
/// If any two of these overlap, an addition is lost or a read is torn.
pub fn replays_race_other_threads(device: &Device, kernels: &Kernels, rounds: u32) -> Result<()> {
    let streams = [Stream::new(device)?, Stream::new(device)?];
    let mut counts = streams[0].zeros::<u32>(LEN)?;
    let mut capture =
        |amount| streams[0].capture(|stream| kernels.add(stream, counts.view_mut(), amount));
    let graphs = [capture(1)?.0, capture(2)?.0];
    let start = Barrier::new(graphs.len() + 1);

    let mut snapshots = Vec::new();
    std::thread::scope(|scope| {
        let replayers = graphs.each_ref().map(|graph| {
            scope.spawn(|| {
                let stream = Stream::new(device);
                start.wait();
                let stream = stream?;
                (0..rounds).try_for_each(|_| {
                    std::thread::yield_now();
                    stream.replay(graph)
                })
            })
        });
        start.wait();
        for round in 0..rounds as usize {
            kernels.add(&streams[0], counts.view_mut(), 4)?;
            let reader = &streams[round / 8 % 2];
            let mut snapshot = reader.alloc(LEN)?;
            reader.copy(&mut snapshot, &counts)?;
            snapshots.push(snapshot);
            std::thread::yield_now();
        }
        replayers.into_iter().try_for_each(|replayer| replayer.join().unwrap())
    })?;

    assert_eq!(streams[1].download(&counts)?, [rounds * 7; LEN]);
    let mut before = 0;
    for snapshot in &snapshots {
        let snapshot = streams[1].download(snapshot)?;
        assert!(
            snapshot[0] >= before + 4 && snapshot == [snapshot[0]; LEN],
            "{before}, then {snapshot:?}"
        );
        before = snapshot[0];
    }
    Ok(())
}
