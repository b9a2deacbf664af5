//! Host code that a graph runs at each replay.
//!
//! A node knows its closure only by a number. After a device fault a graph counts as finished while
//! its callback may still be running, so a pointer could dangle.
//!
//! As in `signal/callback.rs`, a fill before the node sets a flag. Without the flag the closure is
//! skipped, so it does not run after a fault.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::base::error::{Error, Result, driver};
use crate::base::process;
use crate::base::source_line::SourceLine;
use crate::base::sync::{Mutex, Rank};
use crate::device::{Resource, Use};
use crate::signal::Flag;
use crate::stream::{Operation, Stream, capture, submit};
use crate::track::Access;
use crate::track::deferred::Owner;

struct Callback {
    /// Set by the device when it gets to the node.
    is_due: Flag,
    /// `None` while the closure runs, which it does under no lock.
    closure: Mutex<Option<Box<dyn FnMut() + Send>>>,
}

static CALLBACKS: Mutex<FxHashMap<usize, Arc<Callback>>> =
    Mutex::new(Rank::Leaf, FxHashMap::with_hasher(FxBuildHasher));

/// A key of [`CALLBACKS`], whose drop removes the entry.
struct Registered(usize);

impl Drop for Registered {
    fn drop(&mut self) {
        let callback = CALLBACKS.lock().remove(&self.0);
        // The closure's drop is the user's code, so it comes after the unlock.
        drop(callback);
    }
}

extern "C" fn run(key: *mut c_void) {
    let Some(callback) = CALLBACKS.lock().get(&key.addr()).cloned() else { return };
    process::run_callback(move || {
        if callback.is_due.word().swap(0, AcqRel) == 0 {
            return;
        }
        // Replays take turns, so no other thread has the closure.
        let Some(mut closure) = callback.closure.lock().take() else { return };
        process::contain(&mut closure);
        *callback.closure.lock() = Some(closure);
    });
}

impl Stream {
    /// Like [`Stream::callback`], and it can be captured. The graph then keeps `callback`, and runs
    /// it at each replay, also after it has panicked. To read a result there, use
    /// `Stream::read_in_callback`, of the `host` feature.
    ///
    /// ```no_run
    /// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
    /// let mut steps = 0;
    /// let (graph, ()) = stream.capture(|stream| {
    ///     stream.repeatable_callback(move || {
    ///         steps += 1;
    ///         println!("step {steps} has ended");
    ///     })
    /// })?;
    /// stream.replay(&graph)?;
    /// stream.synchronize()?;
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Capture`](crate::ErrorKind::Capture) in a conditional's body.
    #[doc(alias = "cuGraphAddHostNode", alias = "cudaGraphAddHostNode")]
    #[track_caller]
    pub fn repeatable_callback(&self, callback: impl FnMut() + Send + 'static) -> Result<()> {
        let _line = SourceLine::enter();
        self.repeatable_callback_on(Box::new(callback), &[], "Stream::repeatable_callback")
    }

    /// [`Stream::repeatable_callback`], for a closure that makes these `uses`.
    pub(crate) fn repeatable_callback_on(
        &self,
        closure: Box<dyn FnMut() + Send>,
        uses: &[Use<'_>],
        call: &'static str,
    ) -> Result<()> {
        if !capture::is_active() {
            return self.boxed_callback(Box::new(closure), uses);
        }
        static NEXT_KEY: AtomicUsize = AtomicUsize::new(1);
        process::check(call)?;
        if capture::in_conditional() {
            let why = "CUDA allows no callback in a conditional's body; add it after the node";
            return Err(Error::capture(call, why));
        }
        let key = NEXT_KEY.fetch_add(1, Relaxed);
        let is_due = Flag::new(self.device(), call)?;
        let callback =
            Arc::new(Callback { is_due, closure: Mutex::new(Rank::Leaf, Some(closure)) });
        CALLBACKS.lock().insert(key, callback.clone());
        let kept = Arc::new(Resource::owning(self.device(), 0, Owner::new(Registered(key))));
        let operation = Operation { may_wait: true, ..Operation::new(call) };
        // The use is a write, so that graphs that nest this one take turns at the flag.
        let uses = [Use::whole(&kept, Access::Write)].into_iter().chain(uses.iter().copied());
        // SAFETY: the stream is alive, the graph keeps the flag, and `run` takes any number.
        submit(self, operation, uses, |guard| unsafe {
            callback.is_due.queue_write(guard.raw(), 1)?;
            driver!(cuLaunchHostFunc(guard.raw(), Some(run), std::ptr::without_provenance_mut(key)))
        })
    }
}
