//! Raw CUDA bindings.

mod library;

pub use library::{Library, LoadError, Loaded, SkipReason, Skipped, Version, include_dirs};
