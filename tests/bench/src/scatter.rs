//! Many small copies in one call, against a loop of raw calls.

use cuda_rt::host::HostBuffer;
use cuda_rt::scatter::Piece;
use cuda_rt::sys::driver as sys;

use crate::All;
use crate::libraries::{Library, ok};
use crate::measure::{Contender, compare, time};

const COUNT: usize = 1000;
/// Each buffer has twice as many places of this size as there are pieces.
const PLACE: usize = 64 << 10;

/// Pieces of 16 to 64 KiB in steps of 256 bytes, between random places.
fn pieces(rng: &mut fastrand::Rng) -> Vec<Piece> {
    let [to, from] = [(); 2].map(|()| {
        let mut places = Vec::from_iter((0..2 * COUNT).map(|place| place * PLACE));
        rng.shuffle(&mut places);
        places
    });
    let piece = |(to, from)| Piece { to, from, len: rng.usize(64..=256) * 256 };
    to.into_iter().zip(from).take(COUNT).map(piece).collect()
}

/// Each round has new pieces, and is timed until the data has arrived.
pub fn run(all: &All) {
    let (stream, bytes) = (all.ours.stream(), 2 * COUNT * PLACE);
    let (mut first, mut second) =
        (stream.zeros::<u8>(bytes).unwrap(), stream.zeros(bytes).unwrap());
    let mut host = HostBuffer::zeros(&all.ours.device, bytes).unwrap();
    for way in ["on the device", "from pinned memory", "to pinned memory"] {
        let (mut to, from) = match way {
            "on the device" => (first.view_mut(), second.view()),
            "from pinned memory" => (second.view_mut(), host.view()),
            _ => (host.view_mut(), first.view()),
        };
        let (target, source, stream) = (to.as_raw(), from.as_raw(), &stream);
        let [mut raw_rng, mut rng] = [1; 2].map(fastrand::Rng::with_seed);
        let raw = || {
            let (pieces, raw) = (pieces(&mut raw_rng), stream.as_raw());
            time(1, || {
                for piece in &pieces {
                    let (to, from) = (target + piece.to as u64, source + piece.from as u64);
                    // SAFETY: each piece lies within both buffers, which only this stream uses.
                    ok(unsafe { sys::cuMemcpyAsync(to, from, piece.len, raw) });
                }
                stream.synchronize().unwrap();
            })
        };
        let ours = || {
            let pieces = pieces(&mut rng);
            time(1, || {
                stream.copy_many(&mut to, from, &pieces).unwrap();
                stream.synchronize().unwrap();
            })
        };
        let contenders: Vec<Contender<'_>> =
            vec![("raw", Box::new(raw)), ("cuda-rt", Box::new(ours))];
        compare(&format!("{COUNT} copies of 16-64 KiB {way}"), 41, None, contenders);
    }
}
