//! Counting the buffers that are made and dropped in a conditional's body. `graph::body` says why.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{is_open, with};
use crate::device::Resource;

/// The buffers, clones and slices that this thread has made and dropped in one body.
#[derive(Default)]
pub(crate) struct Handles {
    /// For each resource, how many were made and not dropped. The keys are only compared.
    made: FxHashMap<*const Resource, usize>,
    /// One that was made before the body has been dropped in it.
    pub(crate) has_dropped_older: bool,
}

#[inline]
pub(crate) fn note_handle_made(resource: &Arc<Resource>) {
    if is_open() {
        in_open_bodies(&|handles| *handles.made.entry(Arc::as_ptr(resource)).or_default() += 1);
    }
}

#[inline]
pub(crate) fn note_handle_dropped(resource: &Arc<Resource>) {
    if is_open() {
        in_open_bodies(&|handles| match handles.made.get_mut(&Arc::as_ptr(resource)) {
            Some(count) if *count > 0 => *count -= 1,
            _ => handles.has_dropped_older = true,
        });
    }
}

#[cold]
fn in_open_bodies(change: &dyn Fn(&mut Handles)) {
    let _ = with("Stream::capture", |session| {
        session.open_bodies.iter_mut().for_each(change);
        Ok(())
    });
}
