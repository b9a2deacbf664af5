//! Many small copies in one call.

use cuda_rt::host::HostBuffer;
use cuda_rt::scatter::Piece;
use cuda_rt::{ErrorKind, SharedBuffer, Stream, View, ViewMut};
use fastrand::Rng;

use cuda_tests::rig::{busy, finish, is_held, rig};
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        random_pieces_match_the_model_in_each_direction,
        pages_move_within_one_buffer_in_a_graph,
        bad_pieces_are_refused_with_nothing_queued,
        only_the_pieces_are_ordered.unsanitized(),
        a_source_is_reused_before_later_work_ends.unsanitized(),
        after_the_first_call_none_waits_behind_a_gate.unsanitized(),
    ];
    cases.into_iter().map(Case::cached).collect()
}

const BYTES: usize = 400_000;

fn piece(to: usize, from: usize, len: usize) -> Piece {
    Piece { to, from, len }
}

/// Each has its own thread, so the first calls race to load the kernel.
fn random_pieces_match_the_model_in_each_direction() -> Outcome {
    let (device, ..) = rig()?;
    let run = |way: usize| -> cuda_rt::Result<()> {
        let stream = Stream::new(&device)?;
        let (mut to_device, mut from_device) = (stream.alloc(BYTES)?, stream.alloc(BYTES)?);
        let mut to_host = HostBuffer::zeros(&device, BYTES)?;
        let mut from_host = HostBuffer::zeros(&device, BYTES)?;
        let to = if way & 1 == 0 { to_device.view_mut() } else { to_host.view_mut() };
        let from = if way & 2 == 0 { from_device.view_mut() } else { from_host.view_mut() };
        compare_with_model(&stream, to, from, &mut Rng::with_seed(way as u64))
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|way| scope.spawn(move || run(way)));
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?)
    })
}

fn compare_with_model(
    stream: &Stream,
    mut to: ViewMut<'_, u8>,
    mut from: ViewMut<'_, u8>,
    rng: &mut Rng,
) -> cuda_rt::Result<()> {
    let (mut model, mut source) = (vec![0; BYTES], vec![0; BYTES]);
    rng.fill(&mut source);
    stream.upload_into(&mut to, &model)?;
    stream.upload_into(&mut from, &source)?;
    for (longest, align) in [(40, 1), (3000, 1), (3000, 2), (9000, 4), (9000, 16), (200_000, 1)] {
        let (mut pieces, mut end) = (Vec::new(), 0);
        while end + 2 * longest <= BYTES && pieces.len() < 600 {
            let [gap, len, start] =
                [longest, longest, BYTES - longest].map(|most| rng.usize(..most) / align * align);
            model[end + gap..][..len].copy_from_slice(&source[start..][..len]);
            pieces.push(piece(end + gap, start, len));
            end += gap + len;
        }
        rng.shuffle(&mut pieces);
        stream.copy_many(&mut to, &from, &pieces)?;
        assert!(stream.download(&to)? == model, "up to {longest} bytes, aligned to {align}");
    }
    Ok(())
}

fn pages_move_within_one_buffer_in_a_graph() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    let pages = SharedBuffer::from(a.upload(&[1u32, 2, 0, 0, 0, 0])?);
    let (graph, ()) = a.capture(|a| {
        kernels.add(&b, pages.slice(..2)?.view_mut(), 10)?;
        a.copy_many(pages.view_mut(), &pages, &[piece(4, 0, 2), piece(2, 1, 1)])?;
        a.copy_many(pages.view_mut(), &pages, &[piece(3, 4, 1)])
    })?;
    for base in [10, 20] {
        b.replay(&graph)?;
        assert_eq!(a.download(&pages)?, [1, 2, 2, 1, 1, 2].map(|element| element + base));
    }
    Ok(())
}

fn bad_pieces_are_refused_with_nothing_queued() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let (to, from) = (SharedBuffer::from(a.zeros::<u32>(8)?), a.upload(&[1; 4])?);
    let refused = |from: View<'_, u32>, bad, words| {
        let error = a.copy_many(to.view_mut(), from, &[piece(0, 2, 2), bad]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(words), "{error}");
    };
    refused(from.view(), piece(7, 0, 2), "destination's 8 elements");
    refused(from.view(), piece(4, 3, 2), "source's 4 elements");
    refused(from.view(), piece(4, 1, usize::MAX), "piece 1");
    refused(from.view(), piece(1, 0, 1), "pieces 0 and 1 overlap");
    refused(to.view(), piece(3, 6, 1), "piece 1 overlaps the source of piece 0");
    a.copy_many(to.view_mut(), &from, &[piece(8, 4, 0)])?;
    assert_eq!(a.download(&to)?, [0; 8]);
    Ok(())
}

fn only_the_pieces_are_ordered() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let (mut pages, mut swap) = (a.upload(&[1u32, 2, 3])?, HostBuffer::zeros(&device, 3)?);
    b.copy_many(&mut swap, &pages, &[])?;
    a.synchronize()?;
    let earlier_work = busy(&a)?;
    a.fill(pages.slice_mut(1..2)?, 9)?;
    b.copy_many(&mut swap, &pages, &[piece(0, 2, 1), piece(2, 0, 1)])?;
    finish(&b)?;
    b.copy_many(&mut swap, &pages, &[piece(1, 1, 1)])?;
    assert!(is_held(&b)?);
    assert_eq!(*swap.map_slice(..1)?, [3]);
    drop(earlier_work);
    assert_eq!(*swap.map()?, [3, 9, 1]);
    Ok(())
}

fn a_source_is_reused_before_later_work_ends() -> Outcome {
    const LEN: usize = 8 << 20;
    let (_device, [a, b], _) = rig()?;
    let (mut to, from) = (a.zeros::<u8>(1)?, a.zeros(LEN)?);
    a.copy_many(&mut to, &from, &[piece(0, 0, 1)])?;
    a.synchronize()?;
    let _gate = a.gate()?;
    // Taking the address with `as_raw` would delay the reuse too.
    let address = format!("{from:?}");
    drop(from);
    assert_eq!(format!("{:?}", b.alloc::<u8>(LEN)?), address);
    Ok(())
}

fn after_the_first_call_none_waits_behind_a_gate() -> Outcome {
    let (_device, [a, _], _) = rig()?;
    let (mut to, from) = (a.zeros::<u32>(5000)?, a.upload(&Vec::from_iter(0..5000))?);
    let reverse = Vec::from_iter((0..5000).map(|at| piece(at, 4999 - at, 1)));
    let gate = a.gate()?;
    let first = a.copy_many(&mut to, &from, &reverse);
    assert_eq!(first.unwrap_err().kind(), ErrorKind::WouldDeadlock);
    gate.open();
    a.copy_many(&mut to, &from, &[])?;
    let gate = a.gate()?;
    a.copy_many(&mut to, &from, &reverse)?;
    drop(from);
    gate.open();
    assert!(a.download(&to)?.into_iter().eq((0..5000).rev()));
    Ok(())
}
