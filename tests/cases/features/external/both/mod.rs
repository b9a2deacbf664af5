//! Frames that go to another API and back.

pub mod files;
pub mod peer;
pub mod vulkan;

use cuda_rt::external::{Memory, MemoryHandle, import_buffer};
use cuda_rt::texture::{Part, Sampler, Surface, Texture};
use cuda_rt::{Device, ErrorKind, LaunchConfig, Loan, Module, Result, Stream, nvrtc};
use cuda_tests::rig::{A_WHILE, finish, is_held, rig};
use cuda_tests::sequence::Kernels;
use cuda_tests::{Case, Outcome, cases};
use peer::Which::{BinaryFromCuda, BinaryToCuda, Timeline};
use peer::{Peer, Storage, WIDTH, frame_len, height, peer};

pub fn cases() -> Vec<Case> {
    cases![
        a_buffer_goes_both_ways_over_three_streams,
        an_image_goes_both_ways_with_binary_semaphores,
        a_wait_holds_its_memory_and_outlives_every_handle,
        imports_and_signals_return_behind_a_gate,
        threads_pass_frames_beside_captures_and_gates,
        file_descriptors_are_closed_once,
    ]
}

/// Long enough for work that should have waited to overtake.
const DELAY_CYCLES: u32 = 2_000_000;

pub fn frame(number: u32) -> Vec<u32> {
    (0..frame_len() as u32).map(|index| index ^ (number << 20)).collect()
}

/// What the kernel `stir` makes of a frame.
fn stirred(frame: &[u32], salt: u32) -> Vec<u32> {
    frame.iter().map(|texel| texel.wrapping_mul(5).wrapping_add(salt)).collect()
}

#[track_caller]
fn assert_frame(got: &[u32], expected: &[u32], what: &str) {
    assert_eq!(got.len(), expected.len(), "{what}");
    let wrong = Vec::from_iter((0..got.len()).filter(|&index| got[index] != expected[index]));
    if let Some(&first) = wrong.first() {
        let values = format!("{:#x} and not {:#x}", got[first], expected[first]);
        panic!("{what}: {} texels are wrong, and texel {first} is {values}", wrong.len());
    }
}

/// Only the frame's uses order the three streams.
fn a_buffer_goes_both_ways_over_three_streams() -> Outcome {
    let (device, [waiting, working], kernels) = rig()?;
    let signalling = Stream::new(&device)?;
    let mut peer = peer(&device, Storage::Buffer);
    let mut shared = peer.buffer(&device)?;
    let turn = peer.semaphore(&device, Timeline)?;
    for number in 0..20 {
        let sent = 2 * u64::from(number) + 1;
        waiting.wait_semaphore(&turn, sent, &[Loan::write(&mut shared)])?;
        kernels.dawdle(&working, DELAY_CYCLES)?;
        kernels.stir(&working, shared.view_mut(), number)?;
        signalling.signal_semaphore(&turn, sent + 1, &[Loan::read(&shared)])?;

        peer.send(&frame(number), Timeline, sent);
        let received = peer.receive(Timeline, sent + 1);
        assert_frame(&received, &stirred(&frame(number), number), &format!("frame {number}"));
    }
    Ok(device.synchronize()?)
}

const STIR_SURFACE: &str = r#"extern "C" __global__ void stir(cudaSurfaceObject_t s, unsigned salt) {
    int x = threadIdx.x * sizeof(unsigned), y = blockIdx.x;
    surf2Dwrite(surf2Dread<unsigned>(s, x, y) * 5 + salt, s, x, y);
}"#;

fn an_image_goes_both_ways_with_binary_semaphores() -> Outcome {
    let (device, [passing, working], kernels) = rig()?;
    let mut peer = peer(&device, Storage::Image);
    let mut image = peer.array(&device)?;
    let ready = peer.semaphore(&device, BinaryToCuda)?;
    let done = peer.semaphore(&device, BinaryFromCuda)?;
    let texture = Texture::new(&image, Sampler::new())?;
    let mut surface = Surface::new(&mut image)?;
    // The stand-in has no kernel for surfaces.
    let mut stir_surface = None;
    if !cuda_tests::is_on_stand_in() {
        let compiled = nvrtc::Program::new(STIR_SURFACE).compile(&device)?;
        stir_surface = Some(Module::load(&device, compiled.as_ref())?.kernel("stir")?);
    }
    let mut first_row = working.alloc(WIDTH)?;
    let mut copy = working.alloc(frame_len())?;

    for number in 0..8 {
        let sent = frame(number);
        peer.send(&sent, BinaryToCuda, 0);
        passing.wait_semaphore(&ready, 0, &[Loan::from(&mut image)])?;
        kernels.fetch(&working, first_row.view_mut(), &texture)?;
        working.copy_from_array(&mut copy, &image, Part::ALL)?;
        assert_frame(&working.download(&copy)?, &sent, &format!("the copy of image {number}"));
        assert_frame(&working.download(&first_row)?, &sent[..WIDTH], "the texture");

        kernels.dawdle(&working, DELAY_CYCLES)?;
        if let Some(kernel) = stir_surface.as_ref().filter(|_| number % 2 == 1) {
            let config = LaunchConfig::new(height(), WIDTH);
            // SAFETY: the kernel has one thread for each texel.
            unsafe { working.launch(kernel, config, (&mut surface, number)) }?;
        } else {
            kernels.stir(&working, copy.view_mut(), number)?;
            working.copy_to_array(&mut image, &copy, Part::ALL)?;
        }
        passing.signal_semaphore(&done, 0, &[Loan::from(&image)])?;
        let received = peer.receive(BinaryFromCuda, 0);
        assert_frame(&received, &stirred(&sent, number), &format!("image {number}"));
    }
    Ok(device.synchronize()?)
}

/// Each drop here would block behind the wait, if that were no blocker.
fn a_wait_holds_its_memory_and_outlives_every_handle() -> Outcome {
    let (device, [waiting, working], kernels) = rig()?;
    let mut peer = peer(&device, Storage::Buffer);
    let mut shared = peer.buffer(&device)?;
    let turn = peer.semaphore(&device, Timeline)?;
    let unused = (peer.buffer(&device)?, peer.semaphore(&device, Timeline)?, kernels.reload()?);

    waiting.wait_semaphore(&turn, 1, &[Loan::write(&mut shared)])?;
    kernels.stir(&working, shared.view_mut(), 7)?;
    working.signal_semaphore(&turn, 2, &[Loan::read(&shared)])?;
    drop((unused, shared, turn));
    // This runs every free that can run.
    device.pool().trim()?;
    assert!(is_held(&working)?);
    assert_eq!(peer.timeline_value(), 0);

    peer.send(&frame(1), Timeline, 1);
    assert_frame(&peer.receive(Timeline, 2), &stirred(&frame(1), 7), "the frame");
    Ok(device.synchronize()?)
}

fn imports_and_signals_return_behind_a_gate() -> Outcome {
    let (device, [stream, _], _) = rig()?;
    let buffer_peer = peer(&device, Storage::Buffer);
    let image_peer = peer(&device, Storage::Image);
    let gate = stream.gate()?;
    println!("importing a buffer");
    drop(buffer_peer.buffer(&device)?);
    println!("importing an array");
    drop(image_peer.array(&device)?);
    println!("importing a semaphore");
    let turn = buffer_peer.semaphore(&device, Timeline)?;

    println!("filling the room behind the gate");
    let mut last = 0;
    let error = loop {
        match stream.signal_semaphore(&turn, last + 1, &[]) {
            Ok(()) => last += 1,
            Err(error) => break error,
        }
        if let Err(error) = stream.wait_semaphore(&turn, last, &[]) {
            break error;
        }
    };
    assert_eq!(error.kind(), ErrorKind::WouldDeadlock, "{error}");
    assert!(last >= 8, "only {last} signals were queued");
    std::thread::sleep(A_WHILE);
    assert_eq!(buffer_peer.timeline_value(), 0);
    gate.open();
    finish(&stream)?;
    assert_eq!(buffer_peer.timeline_value(), last);
    Ok(device.synchronize()?)
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Launch,
    BehindAGate,
    OneGraph,
    NewGraphs,
}

fn threads_pass_frames_beside_captures_and_gates() -> Outcome {
    let (device, _, kernels) = rig()?;
    let ways = [Way::Launch, Way::BehindAGate, Way::OneGraph, Way::NewGraphs];
    let peers = ways.map(|way| (way, peer(&device, Storage::Buffer)));
    std::thread::scope(|scope| {
        let device = &device;
        let kernels = &kernels;
        let threads =
            peers.map(|(way, peer)| scope.spawn(move || pass_frames(device, kernels, peer, way)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    Ok(device.synchronize()?)
}

/// The peers share one Vulkan queue, so each signal is submitted before its wait.
fn pass_frames(
    device: &Device,
    kernels: &Kernels,
    mut peer: Box<dyn Peer>,
    way: Way,
) -> Result<()> {
    const SALT: u32 = 3;
    let stream = Stream::new(device)?;
    let mut shared = peer.buffer(device)?;
    let turn = peer.semaphore(device, Timeline)?;
    let (mut graph, ()) = stream.capture(|stream| kernels.stir(stream, shared.view_mut(), SALT))?;
    for number in 0..25 {
        let sent = 2 * u64::from(number) + 1;
        if matches!(way, Way::NewGraphs) {
            (graph, ()) = stream.capture(|stream| kernels.stir(stream, shared.view_mut(), SALT))?;
        }
        peer.send(&frame(number), Timeline, sent);
        let gate = if matches!(way, Way::BehindAGate) { Some(stream.gate()?) } else { None };
        stream.wait_semaphore(&turn, sent, &[Loan::write(&mut shared)])?;
        match way {
            Way::Launch | Way::BehindAGate => kernels.stir(&stream, shared.view_mut(), SALT)?,
            Way::OneGraph | Way::NewGraphs => stream.replay(&graph)?,
        }
        stream.signal_semaphore(&turn, sent + 1, &[Loan::read(&shared)])?;
        drop(gate);
        let received = peer.receive(Timeline, sent + 1);
        assert_frame(&received, &stirred(&frame(number), SALT), &format!("{way:?} {number}"));
    }
    Ok(())
}

pub fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn file_descriptors_are_closed_once() -> Outcome {
    const BYTES: usize = 4096;
    const ROUNDS: usize = 8;
    let device = Device::new(0)?;
    let buffer_peer = peer(&device, Storage::Buffer);
    let image_peer = peer(&device, Storage::Image);
    let import_each = || -> Result<()> {
        buffer_peer.buffer(&device)?;
        image_peer.array(&device)?;
        buffer_peer.semaphore(&device, Timeline)?;
        buffer_peer.semaphore(&device, BinaryToCuda)?;
        let no_memory = Memory::new(MemoryHandle::OpaqueFd(files::zeroed_file(0).into()), BYTES);
        // SAFETY: the driver refuses an empty file.
        unsafe { import_buffer::<u8>(&device, no_memory, 0, BYTES) }.unwrap_err();
        device.synchronize()
    };

    // The drivers may open files of their own at the first import.
    import_each()?;
    let before = open_files();
    for _ in 0..ROUNDS {
        import_each()?;
    }
    let after = open_files();
    assert!(
        after < before + ROUNDS,
        "{ROUNDS} rounds took the open files from {before} to {after}"
    );
    Ok(())
}
