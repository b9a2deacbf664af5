//! Under each of CUDA's own variables, a program with a gate or a signal ends: with its result, or
//! with an error that names the variable. The time limit is these cases' check too.

use std::time::Duration;

use cuda_rt::{Device, ErrorKind, HostSignal, LaunchConfig, MemOp, Result, Signal, Stream, Until};
use cuda_tests::rig::{ROOM, creations_wait, rig};
use cuda_tests::{Case, Outcome, case};

use super::room::{ROUNDS, fill_room};

const BLOCKING: &str = "CUDA_LAUNCH_BLOCKING";
const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const SCALE: &str = "CUDA_SCALE_LAUNCH_QUEUES";

struct Program {
    name: &'static str,
    run: fn() -> Result<()>,
    /// The variables under which it is refused.
    refused_under: &'static [&'static str],
}

/// Names a [`Program`] after its function.
macro_rules! program {
    ($run:ident, refused under $refused_under:expr) => {
        Program { name: stringify!($run), run: $run, refused_under: &$refused_under }
    };
}

static PROGRAMS: [Program; 5] = [
    program!(each_kind_of_work_fills_a_gates_room, refused under [BLOCKING]),
    program!(a_kernel_takes_a_signal, refused under [BLOCKING]),
    program!(a_bystander_downloads_beside_a_gate, refused under [BLOCKING, CONNECTIONS]),
    program!(a_signal_is_made_beside_a_gate, refused under [BLOCKING, CONNECTIONS]),
    program!(a_wait_is_queued_before_its_write, refused under [BLOCKING, CONNECTIONS]),
];

pub fn cases() -> Vec<Case> {
    let mut cases = vec![case!(eight_gates_may_hold_a_ninth_stream).env_remove(CONNECTIONS)];
    for program in &PROGRAMS {
        for (variable, value) in [(BLOCKING, "1"), (CONNECTIONS, "1"), (SCALE, "0.25x")] {
            let case =
                Case::in_module(module_path!(), program.name, move || check(program, variable));
            let case = case.env_remove(BLOCKING).env_remove(CONNECTIONS).env_remove(SCALE);
            cases.push(case.env(variable, value).variant(variable).limit(Duration::from_secs(60)));
        }
    }
    cases.into_iter().map(creations_wait).collect()
}

fn check(program: &Program, variable: &str) -> Outcome {
    // This keeps the context open between the program's parts.
    let device = Device::new(0)?;
    let outcome = (program.run)();
    if program.refused_under.contains(&variable) {
        let error = outcome.expect_err("it should be refused");
        assert!(
            matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::WouldDeadlock),
            "{error}"
        );
        assert!(error.to_string().contains(variable), "{error}");
    } else {
        outcome?;
    }
    // Nothing that was refused is left waiting on the device.
    Ok(device.synchronize()?)
}

fn each_kind_of_work_fills_a_gates_room() -> Result<()> {
    let is_scaled = std::env::var_os(SCALE).is_some();
    for round in &ROUNDS {
        let refusal = fill_room(round, if is_scaled { ROOM / 4 } else { ROOM })?;
        assert_eq!(refusal.to_string().contains(SCALE), is_scaled, "{refusal}");
    }
    Ok(())
}

fn a_kernel_takes_a_signal() -> Result<()> {
    let (device, [stream, _], kernels) = rig()?;
    let signal = HostSignal::new(&device, 2u32)?;
    let add = kernels.module.kernel("add")?;
    // SAFETY: the kernel adds to one word.
    unsafe { stream.launch(&add, LaunchConfig::new(1, 1), (&signal, 5u32, 1u32)) }?;
    stream.synchronize()?;
    assert_eq!(signal.load(), 7);
    Ok(())
}

fn a_bystander_downloads_beside_a_gate() -> Result<()> {
    let (_device, [held, free], kernels) = rig()?;
    let mut late = held.zeros(1)?;
    let mut early = free.zeros(1)?;
    let gate = held.gate()?;
    kernels.stir(&held, late.view_mut(), 1)?;
    kernels.stir(&free, early.view_mut(), 2)?;
    assert_eq!(free.download(&early)?, [2]);
    gate.open();
    assert_eq!(held.download(&late)?, [1]);
    Ok(())
}

fn a_signal_is_made_beside_a_gate() -> Result<()> {
    let (device, [held, _], _) = rig()?;
    let gate = held.gate()?;
    let signal = Signal::new(&device, 3u32)?;
    gate.open();
    held.mem_op(MemOp::wait(&signal, Until::Equal(3)))?;
    held.synchronize()
}

/// The example of `Signal`.
fn a_wait_is_queued_before_its_write() -> Result<()> {
    let device = Device::new(0)?;
    let producer = Stream::new(&device)?;
    let consumer = Stream::new(&device)?;
    let ready = Signal::new(&device, 0u32)?;
    consumer.mem_op(MemOp::wait(&ready, Until::AtLeast(1)))?;
    producer.mem_op(MemOp::write(&ready, 1))?;
    consumer.synchronize()
}

fn eight_gates_may_hold_a_ninth_stream() -> Outcome {
    let device = Device::new(0)?;
    let ninth = Stream::new(&device)?;
    let buffer = ninth.upload(&[7u32])?;
    let held = (0..8).map(|_| Stream::new(&device)).collect::<Result<Vec<_>>>()?;
    let gates = held.iter().map(Stream::gate).collect::<Result<Vec<_>>>()?;
    let error = ninth.download(&buffer).expect_err("every hardware queue may be held");
    assert_eq!(error.kind(), ErrorKind::WouldDeadlock, "{error}");
    assert!(error.to_string().contains(CONNECTIONS), "{error}");
    drop(gates);
    assert_eq!(ninth.download(&buffer)?, [7]);
    Ok(())
}
