//! Buffers and signals that a second process shares.

use std::fs::File;
use std::io::{Read, Write, stdin};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use cuda_rt::ipc::{self, Handle};
use cuda_rt::{DeviceBuffer, ErrorKind, HostSignal, MemOp, Result, Signal, Stream, Until};

use cuda_tests::rig::{A_WHILE, PATIENCE, finish, rig};
use cuda_tests::{Case, Outcome, again, cases, role};

pub fn cases() -> Vec<Case> {
    let cases: Vec<Case> = cases![
        two_processes_take_turns_by_signals.unsanitized(),
        a_second_process_sees_and_changes_a_buffer,
        the_importer_outlives_a_killed_exporter.unsanitized(),
        threads_export_and_import_beside_gates_and_captures.unsanitized(),
        wrong_handles_are_refused.plants_faults(),
        a_socket_reports_silence_rubbish_and_its_end,
    ];
    cases.into_iter().map(Case::cached).collect()
}

/// Starts a program, with a socket for its standard input.
pub fn connect(mut command: Command) -> std::io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    Ok((command.stdin(OwnedFd::from(theirs)).spawn()?, ours))
}

fn socket_to_parent() -> std::io::Result<UnixStream> {
    Ok(stdin().as_fd().try_clone_to_owned()?.into())
}

struct Shared {
    numbers: DeviceBuffer<u32>,
    turn: Signal<u32>,
    done: HostSignal<u64>,
}

impl Shared {
    fn export(stream: &Stream, socket: &UnixStream) -> Result<Self> {
        let (numbers, first) = ipc::buffer(stream.device(), 1000)?;
        let (mut turn, second) = ipc::signals(stream.device(), 3)?;
        let (mut done, third) = ipc::host_signals(stream.device(), 100)?;
        [first, second, third].iter().try_for_each(|handle| handle.send(socket))?;
        Ok(Self { numbers, turn: turn.remove(2), done: done.remove(99) })
    }

    fn import(stream: &Stream, socket: &UnixStream) -> Result<Self> {
        let (device, next) = (stream.device(), || Handle::receive(socket));
        // SAFETY: `export` sent these, and nothing relies on their values.
        unsafe {
            Ok(Self {
                numbers: next()?.import_buffer(device)?,
                turn: next()?.import_signals(device)?.remove(2),
                done: next()?.import_host_signals(device)?.remove(99),
            })
        }
    }
}

/// Each side queues all its rounds at once, the parent as replays of a graph.
fn two_processes_take_turns_by_signals() -> Outcome {
    const ROUNDS: u32 = 20;
    let (_device, [a, b], kernels) = rig()?;
    let round = |shared: &mut Shared, side: u32| {
        a.mem_op(MemOp::wait(&shared.turn, Until::Equal(side)))?;
        kernels.stir(&a, shared.numbers.view_mut(), side + 1)?;
        a.mem_op(MemOp::write(&shared.turn, 1 - side))
    };
    if role().is_some() {
        let mut shared = Shared::import(&a, &socket_to_parent()?)?;
        (0..ROUNDS).try_for_each(|_| round(&mut shared, 1))?;
        a.mem_op(MemOp::write(&shared.done, 1 << 40))?;
        return Ok(finish(&a)?);
    }
    let (mut child, socket) = connect(again("importer")?)?;
    let mut shared = Shared::export(&a, &socket)?;
    let (graph, ()) = a.capture(|_| round(&mut shared, 0))?;
    (0..ROUNDS).try_for_each(|_| b.replay(&graph))?;
    shared.done.wait_timeout(Until::Equal(1 << 40), 2 * PATIENCE)?;
    let stir = |value: u32, turn| value.wrapping_mul(5).wrapping_add(turn % 2 + 1);
    assert_eq!(a.download(&shared.numbers)?, [(0..2 * ROUNDS).fold(0, stir); 1000]);
    assert!(child.wait()?.success());
    Ok(())
}

fn a_second_process_sees_and_changes_a_buffer() -> Outcome {
    let (_device, [a, _], kernels) = rig()?;
    if role().is_some() {
        let mut shared = Shared::import(&a, &socket_to_parent()?)?;
        shared.done.wait_timeout(Until::Equal(1), PATIENCE)?;
        kernels.add(&a, shared.numbers.view_mut(), 4)?;
        return Ok(a.synchronize()?);
    }
    let (mut child, socket) = connect(again("importer")?)?;
    let mut shared = Shared::export(&a, &socket)?;
    a.fill(shared.numbers.slice_mut(500..)?, 3)?;
    a.mem_op(MemOp::write(&shared.done, 1))?;
    a.synchronize()?;
    assert!(child.wait()?.success());
    assert_eq!(a.download(&shared.numbers)?, [[4; 500], [7; 500]].concat());
    Ok(())
}

fn the_importer_outlives_a_killed_exporter() -> Outcome {
    let (_device, [a, b], kernels) = rig()?;
    if role().is_some() {
        let mut socket = socket_to_parent()?;
        let mut shared = Shared::export(&a, &socket)?;
        a.fill(&mut shared.numbers, 6)?;
        a.mem_op(MemOp::write(&shared.done, 1))?;
        a.synchronize()?;
        return Ok(socket.read_exact(&mut [0])?);
    }
    let (mut child, socket) = connect(again("exporter")?)?;
    let Shared { mut numbers, turn, done } = Shared::import(&a, &socket)?;
    done.wait_timeout(Until::Equal(1), PATIENCE)?;
    a.mem_op(MemOp::wait(&done, Until::Equal(2)))?;
    a.mem_op(MemOp::wait(&turn, Until::Equal(1)))?;
    kernels.add(&a, numbers.view_mut(), 1)?;
    child.kill()?;
    child.wait()?;

    let times_out = |wait: Result<()>| assert_eq!(wait.unwrap_err().kind(), ErrorKind::TimedOut);
    times_out(done.wait_timeout(Until::Equal(2), A_WHILE));
    times_out(a.record()?.wait_timeout(A_WHILE));
    done.store(2);
    times_out(a.record()?.wait_timeout(A_WHILE));
    b.mem_op(MemOp::write(&turn, 1))?;
    drop((turn, done));
    assert_eq!(a.download(&numbers)?, [7; 1000]);
    Ok(())
}

fn threads_export_and_import_beside_gates_and_captures() -> Outcome {
    let (device, ..) = rig()?;
    let run = |value: u32| {
        let (stream, (near, far)) = (Stream::new(&device)?, UnixStream::pair().unwrap());
        let (graph, mut exported) = stream.capture(|stream| {
            let mut exported = Shared::export(stream, &near)?;
            stream.fill(&mut exported.numbers, value).map(|()| exported)
        })?;
        let gate = stream.gate()?;
        stream.replay(&graph)?;
        stream.fill(exported.numbers.slice_mut(..1)?, 0)?;
        let imported = Shared::import(&stream, &far)?;
        drop((exported, graph));
        gate.open();
        assert_eq!(stream.download(imported.numbers.slice(..3)?)?, [0, value, value]);
        Result::<()>::Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3].map(|value| scope.spawn(move || run(value)));
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?)
    })
}

fn wrong_handles_are_refused() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let (_, memory) = ipc::buffer::<u8>(&device, 4 << 20)?;
    let (_, words) = ipc::host_signals::<u32>(&device, 1)?;
    let file = Handle::new(File::open("/dev/null")?.into(), 64);
    let resized =
        |handle: &Handle, bytes| Handle::new(handle.as_fd().try_clone_to_owned().unwrap(), bytes);
    // SAFETY: the crate or the driver refuses each of these before any use.
    unsafe {
        for wrong in [&file, &words, &resized(&memory, 6 << 20), &resized(&memory, usize::MAX)] {
            let error = wrong.import_buffer::<u8>(&device).unwrap_err();
            assert!(!error.is_fatal() && error.to_string().contains("bytes"), "{error}");
        }
        let odd = memory.import_buffer::<[u8; 3]>(&device);
        assert_eq!(odd.unwrap_err().kind(), ErrorKind::InvalidInput);
        for wrong in [&file, &memory, &resized(&words, 8192), &resized(&words, 0)] {
            let error = wrong.import_host_signals::<u32>(&device).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        }
    }
    for count in [0, usize::MAX] {
        assert_eq!(
            ipc::signals::<u32>(&device, count).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    assert!(File::from(words.as_fd().try_clone_to_owned()?).set_len(0).is_err());
    // SAFETY: this is the exporter's own handle.
    assert!(a.download(&unsafe { memory.import_buffer::<u64>(&device) }?)? == vec![0; 1 << 19]);
    Ok(())
}

fn a_socket_reports_silence_rubbish_and_its_end() -> Outcome {
    let (near, mut far) = UnixStream::pair()?;
    let kind = || Handle::receive(&near).unwrap_err().kind();
    near.set_read_timeout(Some(A_WHILE))?;
    assert_eq!(kind(), ErrorKind::TimedOut);
    far.write_all(&[1; 8])?;
    assert_eq!(kind(), ErrorKind::Io);
    drop(far);
    assert_eq!(kind(), ErrorKind::Io);
    let handle = Handle::new(File::open("/dev/null")?.into(), 1);
    assert_eq!(handle.send(&near).unwrap_err().kind(), ErrorKind::Io);
    Ok(())
}
