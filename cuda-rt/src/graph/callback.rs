//! Host code that a graph runs at each replay.
//!
//! A node knows its closure only by a number. After a device fault a graph counts as finished while
//! its callback may still be running, so a pointer could dangle.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::capture;
use crate::cleanup::Owner;
use crate::error::{Result, driver};
use crate::process::{self, lock};
use crate::stream::Stream;
use crate::submit::{Operation, submit};
use crate::track::{Access, Resource, Use};

type Callback = Arc<Mutex<dyn FnMut() + Send>>;

static CALLBACKS: Mutex<FxHashMap<usize, Callback>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// A key of [`CALLBACKS`], whose drop removes the entry.
struct Registered(usize);

impl Drop for Registered {
    fn drop(&mut self) {
        let _dropped_unlocked = lock(&CALLBACKS).remove(&self.0);
    }
}

extern "C" fn run(key: *mut c_void) {
    let callback = lock(&CALLBACKS).get(&key.addr()).cloned();
    process::run_callback(|| callback.into_iter().for_each(|callback| lock(&callback)()));
}

impl Stream {
    /// Like [`Stream::callback`], and it can be captured. The graph then keeps `callback`, and runs
    /// it at each replay, also after it has panicked.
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
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Capture`](crate::ErrorKind::Capture) in a conditional's body.
    #[doc(alias = "cuGraphAddHostNode", alias = "cudaGraphAddHostNode")]
    pub fn repeatable_callback(&self, callback: impl FnMut() + Send + 'static) -> Result<()> {
        match capture::is_active() {
            true => self.capture_callback(Arc::new(Mutex::new(callback))),
            false => self.callback(callback),
        }
    }

    fn capture_callback(&self, callback: Callback) -> Result<()> {
        const CALL: &str = "Stream::repeatable_callback";
        static NEXT_KEY: AtomicUsize = AtomicUsize::new(1);
        process::check(CALL)?;
        if capture::in_conditional() {
            let why = "CUDA allows no callback in a conditional's body; add it after the node";
            return Err(capture::error(CALL, why));
        }
        let key = NEXT_KEY.fetch_add(1, Relaxed);
        lock(&CALLBACKS).insert(key, callback);
        let kept = Arc::new(Resource::owning(self.device(), 0, Owner::new(Registered(key))));
        let operation = Operation { may_wait: true, ..Operation::new(CALL) };
        // SAFETY: the stream is alive, and `run` takes any number.
        submit(self, operation, [Use::whole(&kept, Access::Read)], |guard| unsafe {
            driver!(cuLaunchHostFunc(guard.raw(), Some(run), std::ptr::without_provenance_mut(key)))
        })
    }
}
