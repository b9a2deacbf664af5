//! Counting the buffers that are made and dropped in a conditional's body. `graph::body` says why.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{CALL, is_open, with};
use crate::device::Resource;

/// The buffers, clones and slices that this thread has made and dropped in one body.
#[derive(Default)]
pub(super) struct Handles {
    /// For each resource, how many handles were made and not dropped. The keys are only compared.
    made: FxHashMap<*const Resource, usize>,
    has_dropped_older: bool,
}

impl Handles {
    /// Whether a handle that was made before the body has been dropped in it.
    pub(super) fn has_dropped_older(&self) -> bool {
        self.has_dropped_older
    }

    fn note_made(&mut self, resource: &Arc<Resource>) {
        *self.made.entry(Arc::as_ptr(resource)).or_default() += 1;
    }

    fn note_dropped(&mut self, resource: &Arc<Resource>) {
        match self.made.get_mut(&Arc::as_ptr(resource)) {
            Some(count) if *count > 0 => *count -= 1,
            _ => self.has_dropped_older = true,
        }
    }
}

#[inline]
pub(crate) fn note_handle_made(resource: &Arc<Resource>) {
    if is_open() {
        note_in_open_bodies(Handles::note_made, resource);
    }
}

#[inline]
pub(crate) fn note_handle_dropped(resource: &Arc<Resource>) {
    if is_open() {
        note_in_open_bodies(Handles::note_dropped, resource);
    }
}

#[cold]
fn note_in_open_bodies(note: fn(&mut Handles, &Arc<Resource>), resource: &Arc<Resource>) {
    let _ = with(CALL, |session| {
        for handles in session.handles_of_open_bodies() {
            note(handles, resource);
        }
        Ok(())
    });
}
