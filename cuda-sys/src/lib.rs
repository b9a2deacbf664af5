//! Raw CUDA bindings.
