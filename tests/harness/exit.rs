//! Ending the process while other threads are in calls.

use std::sync::mpsc;
use std::thread;

use crate::Outcome;

/// Starts three threads that repeat a piece of work for ever, and returns once each has done so many
/// `rounds`. Each thread gets its work from `prepare`.
///
/// A thread panics on an error, as most programs' would, so the case should be `silent`.
pub fn keep_busy<Work: FnMut() -> cuda_rt::Result<()>>(
    rounds: usize,
    prepare: impl Fn() -> cuda_rt::Result<Work> + Clone + Send + 'static,
) -> Outcome {
    const THREADS: usize = 3;
    let (sender, receiver) = mpsc::channel();
    for _ in 0..THREADS {
        let sender = sender.clone();
        let prepare = prepare.clone();
        thread::spawn(move || {
            let mut work = prepare().unwrap();
            for _ in 0..rounds {
                work().unwrap();
            }
            sender.send(()).unwrap();
            drop(sender);
            loop {
                work().unwrap();
            }
        });
    }
    drop(sender);
    for _ in 0..THREADS {
        receiver.recv()?;
    }
    Ok(())
}

/// Ends the process from a thread that has made no call, as a handler of Ctrl-C does.
pub fn exit_from_another_thread() -> Outcome {
    thread::spawn(|| std::process::exit(0)).join().map_err(|_| "the thread panicked".into())
}
