//! OpenCL events from a real platform. The host suite runs these on PoCL, the GPU suite on NVIDIA's.

pub mod client;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use client::Client;
use cuda_rt::ExecutionStatus::{self, Complete, Queued, Submitted};
use cuda_rt::opencl::{Event, UserEvent};
use cuda_rt::{ErrorCode, ErrorKind};
use cuda_tests::{Case, Outcome, block_on};
use opencl3::command_queue::{CL_QUEUE_PROFILING_ENABLE, CommandQueue};

/// Long enough for a waiter to have gone to sleep.
const MOMENT: Duration = Duration::from_millis(30);

/// The cases, on the platform with `platform` in its name.
pub fn on(platform: &'static str) -> Vec<Case> {
    macro_rules! with_client {
        ($($function:ident),* $(,)?) => {
            vec![$(Case::new(concat!("opencl::", stringify!($function)), move || {
                $function(Client::new(platform)?)
            })),*]
        };
    }
    with_client![
        a_held_kernel_is_queued_then_moves_only_forwards,
        a_command_that_nobody_flushed_completes,
        status_wait_and_await_report_a_failure_and_its_code,
        a_failure_ends_the_future_of_a_command_behind_it,
        a_dropped_user_event_fails,
        a_wait_times_out_and_can_be_repeated,
        adoption_takes_one_reference_and_gives_it_back,
        bad_arguments_are_refused,
        profiling_times_are_the_platforms,
        tokio_awaits_thousands_of_events_with_no_thread_each,
        a_panicking_waker_harms_no_other_future,
        cancelled_and_forgotten_futures_leave_the_event_working,
    ]
}

/// Runs `action` on another thread once this one has started to wait.
fn soon<T: Send + 'static>(action: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::spawn(|| {
        thread::sleep(MOMENT);
        action()
    })
}

fn a_held_kernel_is_queued_then_moves_only_forwards(client: Client) -> Outcome {
    let (hold, word) = (client.user_event()?, client.word()?);
    let kernel = client.launch("increment", &word, &[hold.event()])?;
    thread::sleep(MOMENT);
    assert_eq!(hold.event().status(), Submitted);
    let mut seen = vec![kernel.status()];
    assert_eq!(seen, [Queued]);
    assert!(!kernel.is_complete()?);

    hold.complete()?;
    while seen.last() < Some(&Complete) {
        seen.push(kernel.status());
        seen.dedup();
    }
    assert!(seen.is_sorted() && seen.ends_with(&[Complete]), "{seen:?}");
    assert!(kernel.is_complete()?);
    assert_eq!(client.read(&word)?, 1);
    Ok(())
}

fn a_command_that_nobody_flushed_completes(client: Client) -> Outcome {
    let word = client.word()?;
    client.launch("increment", &word, &[])?.wait()?;
    assert_eq!(client.read(&word)?, 1);
    block_on(client.launch("increment", &word, &[])?)?;
    assert_eq!(client.read(&word)?, 2);
    Ok(())
}

fn status_wait_and_await_report_a_failure_and_its_code(client: Client) -> Outcome {
    for code in [-5, i32::MIN] {
        let user = client.user_event()?;
        let event = user.event().clone();
        let failing = soon(move || user.fail(code));
        let awaited = block_on(&event).err();
        failing.join().unwrap()?;
        assert_eq!(event.status(), ExecutionStatus::Error);
        for error in [awaited, event.wait().err(), event.is_complete().err()] {
            let error = error.ok_or("a failure was reported as success")?;
            assert_eq!(error.code(), Some(ErrorCode::OpenCl(code)));
            assert!(error.to_string().contains(&code.to_string()), "{error}");
        }
    }
    Ok(())
}

fn a_failure_ends_the_future_of_a_command_behind_it(client: Client) -> Outcome {
    let (hold, word) = (client.user_event()?, client.word()?);
    let kernel = client.launch("increment", &word, &[hold.event()])?;
    let failing = soon(|| hold.fail(-5));
    let error = block_on(&kernel).unwrap_err();
    failing.join().unwrap()?;
    assert!(matches!(error.code(), Some(ErrorCode::OpenCl(..0))));
    assert_eq!(kernel.status(), ExecutionStatus::Error);
    assert_eq!(kernel.wait().unwrap_err().code(), error.code());
    Ok(())
}

fn a_dropped_user_event_fails(client: Client) -> Outcome {
    let event = client.user_event()?.event().clone();
    let code = event.wait().unwrap_err().code();
    let expected = opencl3::error_codes::CL_INVALID_OPERATION;
    assert_eq!(code, Some(ErrorCode::OpenCl(expected)));
    Ok(())
}

fn a_wait_times_out_and_can_be_repeated(client: Client) -> Outcome {
    let user = client.user_event()?;
    let event = user.event().clone();
    for timeout in [Duration::ZERO, MOMENT] {
        let error = event.wait_timeout(timeout).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
    let completing = soon(|| user.complete());
    event.wait_timeout(Duration::MAX)?;
    assert_eq!(event.status(), Complete);
    Ok(completing.join().unwrap()?)
}

fn adoption_takes_one_reference_and_gives_it_back(client: Client) -> Outcome {
    let raw = opencl3::event::create_user_event(client.context.get());
    let theirs = opencl3::event::Event::new(raw.map_err(opencl3::error_codes::ClError)?);
    let before = theirs.reference_count()?;
    // SAFETY: `theirs` keeps the event alive.
    let ours = unsafe { Event::from_raw(theirs.get()) }?;
    assert_eq!(ours.as_raw(), theirs.get());
    let future = ours.into_future();
    assert_eq!(theirs.reference_count()?, before + 1);
    drop(future);
    assert_eq!(theirs.reference_count()?, before);
    assert_eq!(opencl3::event::set_user_event_status(theirs.get(), 0), Ok(()));
    Ok(())
}

fn bad_arguments_are_refused(client: Client) -> Outcome {
    let null = std::ptr::null_mut();
    // SAFETY: both take null.
    let (event, user) = unsafe { (Event::from_raw(null), UserEvent::new(null)) };
    for error in [event.err(), user.err(), client.user_event()?.fail(0).err()] {
        assert_eq!(error.map(|it| it.kind()), Some(ErrorKind::InvalidInput));
    }
    Ok(())
}

fn profiling_times_are_the_platforms(mut client: Client) -> Outcome {
    let word = client.word()?;
    let unprofiled = client.launch("increment", &word, &[])?;
    unprofiled.wait()?;
    let message = unprofiled.profile().unwrap_err().to_string();
    assert!(message.contains("CL_QUEUE_PROFILING_ENABLE"), "{message}");

    client.queue = CommandQueue::create_default(&client.context, CL_QUEUE_PROFILING_ENABLE)?;
    let kernel = client.launch("increment", &word, &[])?;
    kernel.wait()?;
    let ours = kernel.profile()?;
    let theirs = std::mem::ManuallyDrop::new(opencl3::event::Event::new(kernel.as_raw()));
    let expected = [
        theirs.profiling_command_queued()?,
        theirs.profiling_command_submit()?,
        theirs.profiling_command_start()?,
        theirs.profiling_command_end()?,
    ];
    let times = [ours.queued, ours.submitted, ours.started, ours.ended];
    assert_eq!(times, expected.map(Duration::from_nanos));
    assert!(ours.queued < ours.ended, "{ours:?}");
    Ok(())
}

fn tokio_awaits_thousands_of_events_with_no_thread_each(client: Client) -> Outcome {
    let threads = || std::fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
    // NVIDIA's `clCreateUserEvent` slows as events pile up: 500 take 4 ms, and 2,000 take 350 ms.
    let users = (0..if client.is_nvidia { 2000 } else { 10_000 }).map(|_| client.user_event());
    let users = users.collect::<Result<Vec<_>, _>>()?;
    let before = threads();
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(async {
        let spawn = |user: &UserEvent| tokio::spawn(user.event().into_future());
        let tasks: Vec<_> = users.iter().map(spawn).collect();
        tokio::task::spawn_blocking(|| thread::sleep(MOMENT * 10)).await?;
        assert!(!tasks.iter().any(|task| task.is_finished()));
        // The poller, and tokio's thread for the sleep.
        assert!(threads() <= before + 2);

        for (index, user) in users.into_iter().enumerate() {
            match index % 2 {
                0 => user.complete()?,
                _ => user.fail(-5)?,
            }
        }
        for (index, task) in tasks.into_iter().enumerate() {
            assert_eq!(task.await?.is_ok(), index % 2 == 0);
        }
        Ok(())
    })
}

/// Polls twice, so that the future is handed to the poller.
fn park(future: &mut (impl Future + Unpin), waker: &Waker) {
    for waker in [Waker::noop(), waker] {
        let polled = Pin::new(&mut *future).poll(&mut Context::from_waker(waker));
        assert!(polled.is_pending());
        thread::sleep(MOMENT);
    }
}

fn a_panicking_waker_harms_no_other_future(client: Client) -> Outcome {
    struct Panics(Sender<()>);
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
            panic!("planted");
        }
    }
    let (first, second) = (client.user_event()?, client.user_event()?);
    let (woken, wakes) = channel();
    let mut future = first.event().into_future();
    park(&mut future, &Arc::new(Panics(woken)).into());
    first.complete()?;
    wakes.recv()?;

    let event = second.event().clone();
    let completing = soon(|| second.complete());
    block_on(event)?;
    Ok(completing.join().unwrap()?)
}

fn cancelled_and_forgotten_futures_leave_the_event_working(client: Client) -> Outcome {
    let user = client.user_event()?;
    let event = user.event().clone();
    for abandon in [drop, std::mem::forget] {
        let mut future = event.clone().into_future();
        park(&mut future, Waker::noop());
        abandon(future);
    }
    assert_eq!(event.status(), Submitted);
    let completing = soon(|| user.complete());
    block_on(event)?;
    Ok(completing.join().unwrap()?)
}
