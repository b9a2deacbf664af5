//! Every operation against the host's sums: eagerly, in graphs, from threads and behind gates.

use std::time::Duration;

use cuda_rt::ErrorKind::{InvalidInput, WouldDeadlock};
use cuda_rt::half::{bf16, f16};
use cuda_rt::nccl::{Communicator, Element, Op, Reduce, UniqueId};
use cuda_rt::vmm::GrowableBuffer;
use cuda_rt::{DeviceBuffer, Loan, Result, SharedBuffer, Stream};
use cuda_sys::nccl::{ncclAllReduce, ncclDataType_t, ncclRedOp_t, ncclResult_t};
use cuda_tests::{Case, Outcome, cases};

use super::closing::await_closing;
use super::{BLOCKING, Rank, await_release, blocking, meet, patience};
use crate::checks::{beside_a_foreign_capture, fill_behind_a_gate, on_threads};
use crate::support::{assert_same, refused};

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = cases![
        bad_lengths_and_ranks_are_refused.unsanitized(),
        several_communicators_work_from_threads_that_come_and_go.unsanitized(),
        a_captured_receive_stays_within_its_buffer_whatever_is_sent.unsanitized(),
        collectives_queue_behind_gates_and_spare_a_foreign_capture.unsanitized(),
    ];
    let name = "every_operation_matches_the_hosts_sums";
    // An exit during the closing would have the sanitizer report NCCL's memory as leaked.
    let one = Case::in_module(module_path!(), name, || check_all(1).map(|()| await_closing()));
    // NCCL takes the sanitizer half a minute to start, which peers would wait out.
    let all = |ranks| {
        Case::in_module(module_path!(), name, move || check_all(ranks)).variant(ranks).unsanitized()
    };
    cases.extend([one.variant(1), all(4), all(2), blocking(all(2))]);
    cases
}

/// What `rank` puts in at an index. The sums over ranks are exact in every type.
fn value(rank: usize, at: usize, salt: usize) -> u8 {
    (((rank + 1) * (at + 3) + at / 7 + salt) % 29) as u8
}

/// The inputs and outputs of one of each operation. Each has `len` elements for each rank.
struct Buffers<T> {
    input: DeviceBuffer<T>,
    outs: [DeviceBuffer<T>; 11],
    len: usize,
}

impl<T: Element + From<u8> + PartialEq + std::fmt::Debug> Buffers<T> {
    fn new(rank: &Rank, len: usize) -> Result<Self> {
        let buffer = || rank.stream.zeros(len * rank.world.ranks());
        let outs = (0..11).map(|_| buffer()).collect::<Result<Vec<_>>>()?;
        Ok(Self { input: buffer()?, outs: outs.try_into().expect("11"), len })
    }

    fn set(&mut self, rank: &Rank, salt: usize) -> Result<()> {
        let values = (0..self.input.len()).map(|at| value(rank.world.rank(), at, salt).into());
        rank.stream.upload_into(&mut self.input, &Vec::<T>::from_iter(values))
    }

    /// Every output starts as a copy of the input.
    fn queue(&mut self, world: &Communicator, streams: [&Stream; 2]) -> Result<()> {
        let (input, len, rank, ranks) = (&self.input, self.len, world.rank(), world.ranks());
        self.outs.iter_mut().try_for_each(|out| streams[1].copy(out, input))?;
        let ([a, b, c, d, e, f, g, h, i, j, k], root) = (&mut self.outs, ranks - 1);
        let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        world.run(streams[0], [Op::all_reduce(a, input, Reduce::Sum)])?;
        world.run(streams[1], [Op::all_reduce_in_place(b, Reduce::Max)])?;
        let group = [
            Op::reduce(c, input, Reduce::Min, root),
            Op::reduce_in_place(d, Reduce::Sum, root),
            Op::broadcast(e, input, root),
            Op::broadcast_in_place(f, root),
            Op::all_gather(g, input.slice(..len)?),
            Op::all_gather_in_place(h),
            Op::reduce_scatter(i.slice_mut(..len)?, input, Reduce::Sum),
            Op::reduce_scatter_in_place(j, Reduce::Sum),
        ];
        world.run(streams[0], group)?;
        world.run(streams[1], [Op::send(input, next), Op::receive(k, previous)])
    }

    fn check(&self, rank: &Rank, salt: usize) -> Result<()> {
        let (own, ranks, len) = (rank.world.rank(), rank.world.ranks(), self.len);
        let (root, of) = (ranks - 1, |rank, at| value(rank, at, salt));
        let all = |at| (0..ranks).map(move |rank| of(rank, at));
        for (index, out) in self.outs.iter().enumerate() {
            let expected = |at: usize| match index {
                0 => all(at).sum(),
                1 => all(at).max().unwrap(),
                2 if own == root => all(at).min().unwrap(),
                3 if own == root => all(at).sum(),
                4 | 5 => of(root, at),
                6 => of(at / len, at % len),
                7 => of(at / len, at),
                8 if at < len => all(own * len + at).sum(),
                9 if at / len == own => all(at).sum(),
                10 => of((own + ranks - 1) % ranks, at),
                _ => of(own, at),
            };
            let expected = Vec::<T>::from_iter((0..out.len()).map(|at| expected(at).into()));
            let what = (std::any::type_name::<T>(), "rank", own, "output", index);
            assert_same(&rank.stream.download(out)?, &expected, what);
        }
        Ok(())
    }

    fn check_eagerly(rank: &Rank, side: &Stream, len: usize) -> Result<()> {
        let mut buffers = Self::new(rank, len)?;
        buffers.set(rank, len)?;
        buffers.queue(&rank.world, [&rank.stream, side])?;
        buffers.check(rank, len)
    }
}

fn check_all(ranks: usize) -> Outcome {
    let (rank, peers) = Rank::join(ranks)?;
    let (stream, own) = (&rank.stream, rank.world.rank());
    let side = Stream::new(stream.device())?;

    // The first use of each route is in the capture.
    let mut captured = Buffers::<bf16>::new(&rank, 1001)?;
    let (graph, ()) = stream.capture(|stream| captured.queue(&rank.world, [stream, &side]))?;
    for salt in 0..2 {
        captured.set(&rank, salt)?;
        stream.replay(&graph)?;
        captured.check(&rank, salt)?;
    }
    Buffers::<f32>::check_eagerly(&rank, &side, 100_003)?;
    Buffers::<u8>::check_eagerly(&rank, &side, 7)?;
    Buffers::<f16>::check_eagerly(&rank, &side, 1)?;
    Buffers::<i64>::check_eagerly(&rank, &side, 0)?;

    let [mut mean, mut product, mut lent] =
        [0; 3].map(|_| stream.upload(&[own as f64 + 1.0]).unwrap());
    let in_place = Op::all_reduce_in_place;
    rank.world.run(
        stream,
        [in_place(&mut mean, Reduce::Mean), in_place(&mut product, Reduce::Product)],
    )?;
    rank.world.lend(stream, [Loan::write(&mut lent)], |comm, on, [data]| {
        let (double, max) = (ncclDataType_t::ncclDouble, ncclRedOp_t::ncclMax);
        // SAFETY: the buffer has one double.
        let status = unsafe { ncclAllReduce(data as _, data as _, 1, double, max, comm, on) };
        let has_a_thread = ranks > 1 && std::env::var_os(BLOCKING).is_none();
        assert_eq!(status == ncclResult_t::ncclInProgress, has_a_thread, "{status:?}");
        status
    })?;
    let got =
        [stream.download(&mean)?[0], stream.download(&product)?[0], stream.download(&lent)?[0]];
    let factorial = (1..=ranks).product::<usize>() as f64;
    assert_eq!(got, [(ranks + 1) as f64 / 2.0, factorial, ranks as f64]);

    // Any thread's call may meet any other's on the peers, so all are alike.
    on_threads(3, |_| {
        let own = Stream::new(stream.device())?;
        (0..3).try_for_each(|_| meet(&rank.world, &own))
    })?;

    // The even ranks in reverse order, and none for the odd ones.
    let part = rank.world.split((own % 2 == 0).then_some(7), -(own as i32))?;
    assert_eq!(part.is_some(), own % 2 == 0);
    if let Some(part) = part {
        let count = ranks.div_ceil(2);
        assert_eq!((part.rank(), part.ranks()), (count - 1 - own / 2, count));
        let (mine, mut all) = (stream.upload(&[own as u32])?, stream.alloc(count)?);
        part.run(stream, [Op::all_gather(&mut all, &mine)])?;
        assert!(stream.download(&all)?.into_iter().eq((0..ranks as u32).step_by(2).rev()));
    }

    // The graph keeps the communicator.
    captured.set(&rank, 0)?;
    captured.outs.iter_mut().try_for_each(|out| stream.fill(out, bf16::ZERO))?;
    let Rank { world, stream } = rank;
    drop(world);
    stream.replay(&graph)?;
    drop(graph);
    let sum = |at| (0..ranks).map(|rank| value(rank, at, 0)).sum::<u8>().into();
    let expected = Vec::<bf16>::from_iter((0..captured.input.len()).map(sum));
    assert_same(&stream.download(&captured.outs[0])?, &expected, "after the drop");
    peers.finish()
}

fn bad_lengths_and_ranks_are_refused() -> Outcome {
    let (rank, peers) = Rank::join(2)?;
    let Rank { world, stream } = &rank;
    let (input, mut out) = (stream.zeros::<f32>(4)?, stream.zeros::<f32>(5)?);
    let refuse =
        |op: Op<'_>, words: &[&str]| drop(refused(world.run(stream, [op]), InvalidInput, words));
    refuse(Op::all_reduce(&mut out, &input, Reduce::Sum), &["4", "5"]);
    refuse(Op::reduce(&mut out, &input, Reduce::Sum, world.rank()), &["4", "5"]);
    refuse(Op::broadcast(&mut out, &input, world.rank()), &["4", "5"]);
    refuse(Op::all_gather(out.slice_mut(..4)?, &input), &["2 ranks", "4"]);
    refuse(Op::reduce_scatter(out.slice_mut(..4)?, &input, Reduce::Sum), &["2 ranks", "4"]);
    refuse(Op::all_gather_in_place(&mut out), &["5", "equal parts"]);
    refuse(Op::reduce_scatter_in_place(&mut out, Reduce::Sum), &["5", "equal parts"]);
    refuse(Op::broadcast_in_place(&mut out, 2), &["no rank 2"]);
    refuse(Op::receive(&mut out, usize::MAX), &["no rank"]);
    refuse(Op::send(&input, world.rank()), &["itself"]);
    let shared = SharedBuffer::from(stream.zeros::<f32>(5)?);
    let (front, back) = (shared.slice(..4)?, shared.slice(1..)?);
    refuse(Op::all_reduce(back.view_mut(), &front, Reduce::Sum), &["overlap"]);
    let blank = UniqueId::from_bytes([0; 128]);
    refused(Communicator::new(stream.device(), blank, 2, 2, patience()), InvalidInput, &["rank 2"]);
    assert!(Communicator::new(stream.device(), blank, 0, 2, patience()).is_err());
    meet(world, stream)?;
    peers.finish()
}

fn several_communicators_work_from_threads_that_come_and_go() -> Outcome {
    let (Rank { world, stream }, peers) = Rank::join(2)?;
    let mut id = stream.upload(&UniqueId::new()?.to_bytes())?;
    world.run(&stream, [Op::broadcast_in_place(&mut id, 0)])?;
    let id = UniqueId::from_bytes(stream.download(&id)?.try_into().expect("128 bytes"));
    let second = Communicator::new(stream.device(), id, world.rank(), 2, patience())?;
    let split = world.split(Some(0), 0)?.expect("it has a color");
    for communicator in [&world, &second, &split, &world, &split, &second] {
        on_threads(1, |_| meet(communicator, &stream))?;
        meet(communicator, &stream)?;
    }
    peers.finish()
}

/// Rank 1 sends twice what rank 0 receives, from memory that NCCL could register.
fn a_captured_receive_stays_within_its_buffer_whatever_is_sent() -> Outcome {
    const LEN: usize = 4 << 20;
    assert_eq!(std::env::var("NCCL_GRAPH_REGISTER")?, "0");
    let (Rank { world, stream }, mut peers) = Rank::join(2)?;
    let mut memory = GrowableBuffer::<u8>::with_capacity(stream.device(), 2 * LEN)?;
    memory.resize(2 * LEN)?;
    stream.fill(memory.view_mut(), 1 + world.rank() as u8)?;
    let (graph, ()) = stream.capture(|stream| {
        if world.rank() == 0 {
            world.run(stream, [Op::receive(memory.view_mut().slice(..LEN)?, 1)])
        } else {
            world.run(stream, [Op::send(memory.view(), 0)])
        }
    })?;
    world.set_timeout(Duration::from_secs(2));
    stream.replay(&graph)?;
    println!("rank {}: {:?}", world.rank(), stream.synchronize());
    if world.rank() == 0 {
        let beyond = stream.download(memory.view().slice(LEN..)?)?;
        assert!(beyond.iter().all(|&byte| byte == 1));
        peers.release();
    } else {
        await_release();
    }
    drop((world, graph));
    peers.finish()
}

fn collectives_queue_behind_gates_and_spare_a_foreign_capture() -> Outcome {
    let (rank, peers) = Rank::join(2)?;
    let Rank { world, stream } = &rank;
    let mut data = stream.upload(&[world.rank() as u32 + 1])?;
    let max = |stream: &Stream, data: &mut DeviceBuffer<u32>| {
        world.run(stream, [Op::all_reduce_in_place(data, Reduce::Max)])
    };
    let gate = stream.gate()?;
    refused(world.split(Some(0), 0), WouldDeadlock, &["gate"]);
    refused(max(stream, &mut data), WouldDeadlock, &["first call"]);
    gate.open();
    max(stream, &mut data)?;
    assert_eq!(stream.download(&data)?, [2]);
    fill_behind_a_gate(stream, || max(stream, &mut data))?;

    // This comes before the graph. NCCL learns only some time later that a graph is gone.
    meet(world, stream)?;
    beside_a_foreign_capture(stream, || meet(world, stream))?;

    let graph = stream.capture(|stream| max(stream, &mut data))?;
    fill_behind_a_gate(stream, || max(stream, &mut data))?;
    fill_behind_a_gate(stream, || stream.replay(&graph.0))?;
    drop(graph);
    meet(world, stream)?;
    peers.finish()
}
