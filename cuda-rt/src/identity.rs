//! Handles as keys of maps and sets.

use std::hash::{Hash, Hasher};

use crate::{Device, Event, Kernel, Module, Stream};

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.ordinal().hash(state);
    }
}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // `as_raw` would mark the stream as known to another library.
        self.queue().raw().hash(state);
    }
}

macro_rules! by_raw_handle {
    ($($handle:ty),*) => {$(
        /// Equal if they have the same driver handle, as clones do.
        impl PartialEq for $handle {
            fn eq(&self, other: &Self) -> bool {
                self.as_raw() == other.as_raw()
            }
        }

        impl Eq for $handle {}

        impl Hash for $handle {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.as_raw().hash(state);
            }
        }
    )*};
}

by_raw_handle!(Event, Kernel, Module);
