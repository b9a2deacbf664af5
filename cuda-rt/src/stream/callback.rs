//! Host code that runs in stream order.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use super::{Stream, capture};
use crate::device::chores;
use crate::device::obstacle::{Kind, Obstacle};
use crate::error::{Result, driver};
use crate::process::{self, lock};

type Slot = Mutex<Option<Box<dyn FnOnce() + Send>>>;

unsafe extern "C" fn run(slot: *mut c_void) {
    // SAFETY: this is the count that `Stream::callback` gave the driver, which calls at most once.
    let slot = unsafe { Arc::from_raw(slot.cast::<Slot>()) };
    let callback = lock(&slot).take();
    callback.into_iter().for_each(process::run_callback);
}

impl Stream {
    /// Runs `callback` on a thread of the driver when the stream reaches it. Later work waits
    /// until it returns.
    ///
    /// It may not call CUDA: our calls fail there, and handles dropped there are released later.
    /// A panic ends the callback only. After a device fault it is dropped without running, so to
    /// learn that work has ended, await an [`Event`](crate::Event) instead.
    #[doc(alias = "cuLaunchHostFunc", alias = "cudaLaunchHostFunc", alias = "cuStreamAddCallback")]
    pub fn callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        self.boxed_callback(Box::new(callback))
    }

    fn boxed_callback(&self, callback: Box<dyn FnOnce() + Send>) -> Result<()> {
        const CALL: &str = "Stream::callback";
        let _current = self.0.context().enter(CALL)?;
        capture::refuse(CALL, "a callback runs once, so add one after each replay")?;
        let slot: Arc<Slot> = Arc::new(Mutex::new(Some(callback)));
        // The callback may wait for this thread, so no drop may wait for the callback.
        let obstacle = Obstacle::raise(self.device().ordinal(), CALL, Kind::Wait)?;
        let mut turn = self.0.turn(CALL)?;
        let given = Arc::into_raw(slot.clone());
        // SAFETY: `run` takes back the count in `given`; if it will never be called, we do.
        unsafe {
            driver!(cuLaunchHostFunc(turn.raw(), Some(run), given.cast_mut().cast()))
                .inspect_err(|_| drop(Arc::from_raw(given)))?;
        }
        let behind = turn.record(false);
        drop(turn);
        // After a fault the driver never calls. Only the empty slot is leaked then.
        if let Ok(behind) = behind {
            obstacle.until(behind.clone());
            chores::after(vec![behind], move || {
                let never_ran = lock(&slot).take();
                drop(never_ran);
            });
        }
        Ok(())
    }
}
