//! A gate or a wait holds only the work that depends on it. A call that it holds wrongly never
//! returns, so the time limit is these cases' check too.

use std::thread;

use cuda_rt::{ErrorKind, HostSignal, MemOp, Result, Signal, Stream, Until};

use cuda_tests::rig::{A_WHILE, GATE_PATIENCE, busy, finish, rig};
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    cases![
        a_gate_is_made_while_another_thread_waits_for_the_device,
        the_maker_of_a_send_gate_goes_on_while_other_threads_wait_for_it,
        an_unstaged_upload_behind_a_gate_holds_no_new_signal,
        a_refused_call_leaves_its_buffer_and_its_stream_free,
        work_before_an_inherited_signal_wait_is_not_held,
    ]
}

fn a_gate_is_made_while_another_thread_waits_for_the_device() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let first = busy(&a)?;
    let waiter = thread::spawn(move || device.synchronize());
    thread::sleep(A_WHILE);
    let second = busy(&b)?;
    drop(first);
    thread::sleep(A_WHILE);
    a.gate()?.open();
    drop(second);
    waiter.join().expect("no panic")?;
    Ok(finish(&a)?)
}

/// As an executor's thread must, so that the task with the gate gets its turn.
fn the_maker_of_a_send_gate_goes_on_while_other_threads_wait_for_it() -> Outcome {
    let (device, [held, free], kernels) = rig()?;
    thread::scope(|scope| {
        let gate = held.gate()?.into_send();
        let load = scope.spawn(|| kernels.reload());
        thread::sleep(GATE_PATIENCE + A_WHILE * 4);
        let _spares = (0..12).map(|_| Stream::new(&device)).collect::<Result<Vec<_>>>()?;
        kernels.dawdle(&free, 1)?;
        finish(&free)?;
        assert!(!load.is_finished());
        gate.open();
        Ok(load.join().expect("no panic").map(drop)?)
    })
}

fn an_unstaged_upload_behind_a_gate_holds_no_new_signal() -> Outcome {
    let (device, [a, _], _) = rig()?;
    let mut staging = device.staging()?;
    staging.max_bytes = 0;
    device.set_staging(staging)?;
    let (mut buffer, values) = (a.zeros::<u32>(1 << 18)?, vec![7; 1 << 18]);
    let earlier_work = busy(&a)?;
    thread::scope(|scope| {
        let upload = scope.spawn(|| a.upload_into(&mut buffer, &values));
        thread::sleep(A_WHILE);
        let gate = a.gate()?;
        drop(earlier_work);
        thread::sleep(A_WHILE);
        Signal::new(&device, 0u32)?;
        gate.open();
        upload.join().expect("no panic")
    })?;
    assert!(a.download(&buffer)? == values);
    Ok(())
}

fn a_refused_call_leaves_its_buffer_and_its_stream_free() -> Outcome {
    let (_device, [held, free], _) = rig()?;
    let (mut large, values) = (free.zeros::<u32>(2 << 20)?, vec![7; 2 << 20]);
    let _gate = held.gate()?;
    let late = held.zeros::<u32>(4)?;
    for refused in [held.upload_into(&mut large, &values), free.download(&late).map(drop)] {
        assert_eq!(refused.expect_err("behind the gate").kind(), ErrorKind::WouldDeadlock);
    }
    free.upload_into(&mut large, &values)?;
    assert!(free.download(&large)? == values);
    Ok(())
}

fn work_before_an_inherited_signal_wait_is_not_held() -> Outcome {
    let (device, [a, b], _) = rig()?;
    let c = Stream::new(&device)?;
    let (signal, mut copy) = (HostSignal::new(&device, 0u32)?, c.alloc(4)?);
    let earlier = b.zeros::<u32>(4)?;
    a.mem_op(MemOp::wait(&signal, Until::Equal(1)))?;
    b.wait_for(&a.record()?)?;
    c.copy(&mut copy, &earlier)?;
    c.mem_op(MemOp::write(&signal, 1))?;
    finish(&c)?;
    assert_eq!(b.download(&copy)?, [0; 4]);
    Ok(())
}
