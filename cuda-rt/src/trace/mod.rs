//! The trace: what each stream did, what waited for what, and how much memory was in use.
//!
//! The problem is to look without disturbing. So the program's threads only record events and post notes,
//! and no failure of the trace reaches their calls. A thread of the trace does all the rest.
//!
//! | Module | Job |
//! |---|---|
//! | [`work`] | What is known of a piece of work, and of a wait |
//! | [`rows`] | What a stream's next submission has to know of the earlier ones |
//! | [`notes`] | What the program's threads hand to the writer |
//! | [`writer`] | Reading the device's times, and turning notes into records |
//! | [`clock`] | Turning timing events into the host's time |
//! | [`host`] | Calls that block |
//! | [`events`] | The records of Chrome's trace format |
//! | [`mod@file`] | The file, which is valid JSON after each write |
//!
//! `stream::traced` records the timing events, and decides where it may.

mod clock;
mod events;
mod file;
mod host;
mod notes;
mod rows;
mod work;
mod writer;

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use file::is_recording;
use file::{LIMIT_VARIABLE, TraceFile};
pub(crate) use host::blocked;
pub(crate) use notes::note_memory;
pub(crate) use rows::{Row, Rows, with_rows};
pub(crate) use work::{RowId, Submitted, Timing, Touched, Wait, Work};
use writer::with_writer;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::time::{self, PATIENCE, SHORT_PATIENCE, TRACE_TICK};
use crate::base::{modes, process};

const VARIABLE: &str = "CUDA_RT_TRACE";

/// The number of the trace that is being written, or 0.
static RUNNING: AtomicU64 = AtomicU64::new(0);
/// The number of the trace that [`VARIABLE`] asks for. Those from code have greater ones.
const FROM_VARIABLE: u64 = 1;
/// In [`RUNNING`], this keeps other traces from beginning or ending while one ends.
const ENDING: u64 = u64::MAX;

/// A trace of the whole process, in the format that Perfetto and Chrome open. It ends when dropped.
///
/// It has a row for each stream with the device's own times, an arrow for each wait between streams, the
/// calls that blocked the host, and the memory in use. `CUDA_RT_TRACE=file.json` gives the same with no code.
///
/// ```no_run
/// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
/// let trace = cuda_rt::Trace::start("step.json")?;
/// let zeros = stream.zeros::<f32>(1 << 20)?;
/// stream.synchronize()?;
/// trace.finish()?;
/// # assert!(std::fs::read_to_string("step.json").unwrap().contains("zeros"));
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a trace ends when it is dropped"]
pub struct Trace {
    number: u64,
}

impl Trace {
    /// Begins a trace in a new file, which replaces any at `path`. A trace from `CUDA_RT_TRACE` ends here.
    ///
    /// The file stops growing at 128 MiB, or at the bytes in `CUDA_RT_TRACE_LIMIT`.
    ///
    /// # Errors
    /// [`Io`](ErrorKind::Io) if the file cannot be written, [`InUse`](ErrorKind::InUse) while another
    /// `Trace` lives, and [`InvalidInput`](ErrorKind::InvalidInput) for a bad `CUDA_RT_TRACE_LIMIT`.
    pub fn start(path: impl AsRef<Path>) -> Result<Self> {
        const CALL: &str = "Trace::start";
        static NEXT: AtomicU64 = AtomicU64::new(FROM_VARIABLE + 1);
        process::check(CALL)?;
        let _ = end(FROM_VARIABLE);
        let number = NEXT.fetch_add(1, Relaxed);
        begin(CALL, number, path.as_ref())?;
        Ok(Self { number })
    }

    /// Ends the trace. Work that is still unfinished a quarter of a second later appears with no times, so
    /// wait for the streams first.
    ///
    /// # Errors
    /// [`Io`](ErrorKind::Io) if a write to the file has failed.
    pub fn finish(self) -> Result<()> {
        end(self.number)
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = end(self.number);
    }
}

/// Begins the trace that [`VARIABLE`] asks for, once, unless one from code is running.
pub(crate) fn start_from_environment() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        let name = std::env::var_os(VARIABLE).unwrap_or_default();
        if name.is_empty() || RUNNING.load(Relaxed) != 0 {
            return Ok(());
        }
        let path = match name.to_str() {
            Some(text) => text.replace("%p", &std::process::id().to_string()).into(),
            None => name,
        };
        begin(VARIABLE, FROM_VARIABLE, Path::new(&path))
    };
    OUTCOME.get_or_init(start).clone()
}

fn begin(call: &'static str, number: u64, path: &Path) -> Result<()> {
    let limit = file::limit().ok_or_else(|| {
        Error::invalid(call, format!("{LIMIT_VARIABLE} must be a number of bytes, from 4096 up"))
    })?;
    if RUNNING.compare_exchange(0, number, Relaxed, Relaxed).is_err() {
        let why = "a trace is being written already; finish that one first";
        return Err(Error::new(ErrorKind::InUse, call, why));
    }
    let file = TraceFile::create(call, path, limit).inspect_err(|_| RUNNING.store(0, Relaxed))?;
    process::watch_forks();
    process::exit::before_exit(end_at_exit);
    // Time 0 is no later than this.
    clock::now();
    notes::open();
    rows::open();
    writer::open();
    file.install();
    modes::set_tracing(true);
    // With no thread, `help_the_writer` and the trace's end write the file.
    let _ = std::thread::Builder::new().name("cuda-rt-trace".into()).spawn(move || {
        while RUNNING.load(Relaxed) == number && is_recording() {
            writer::write_ended();
            std::thread::sleep(TRACE_TICK);
        }
    });
    Ok(())
}

/// Does nothing unless that trace is the running one.
fn end(number: u64) -> Result<()> {
    if process::forked() || RUNNING.compare_exchange(number, ENDING, Relaxed, Relaxed).is_err() {
        return Ok(());
    }
    modes::set_tracing(false);
    write_all(|_| true);
    let outcome = file::close();
    rows::close();
    notes::close();
    writer::close();
    RUNNING.store(0, Relaxed);
    outcome
}

/// The process must not end in the middle of a write.
fn end_at_exit() {
    match RUNNING.load(Relaxed) {
        0 => {}
        ENDING => _ = time::poll_until(PATIENCE, || RUNNING.load(Relaxed) != ENDING),
        number => _ = end(number),
    }
}

/// Writes out all work of a device, and lets go of its events, which keep the context retained.
pub(crate) fn close_device(ordinal: usize) {
    if RUNNING.load(Relaxed) != 0 && !process::forked() {
        write_all(|found| found == ordinal);
        with_rows(|rows| rows.forget_device(ordinal));
    }
}

/// Writes all work of the devices whose ordinals pass the test, after a short wait for it to end.
fn write_all(is_meant: impl Fn(usize) -> bool) {
    let has_all_ended = |writer: &mut writer::Writer| {
        writer.pass(&|_| false);
        !writer.has_pending(&is_meant)
    };
    if process::may_call() {
        time::poll_until(SHORT_PATIENCE, || with_writer(has_all_ended).unwrap_or(true));
    }
    with_writer(|writer| writer.pass(&is_meant));
}

/// Keeps notes from piling up, by doing the writer's work if that has fallen behind. No lock may be held.
pub(crate) fn help_the_writer() {
    if process::may_call() && notes::are_too_many() {
        writer::write_ended();
    }
}

static_assertions::assert_impl_all!(Trace: Send, Sync);
